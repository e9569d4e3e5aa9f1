"""The memory of a Gluon loop with sliced blocks: what it holds, and which calls fit as they are."""

from __future__ import annotations

import gc
from typing import Hashable, Mapping, NamedTuple, Sequence

import mxnet as mx
import numpy as np
from mxnet import autograd
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from ..batch.arrays import DENSE
from ..memory.ledger import Account
from ..memory.updates import Weight
from ..slicing import gpu
from .traced import Traced, arrays_in, arrays_of


class Need(NamedTuple):
    """The bytes of a call's outputs, and of the call as plain Gluon: infinite if it can't be."""

    outputs: int
    plain: float
    #: The temporary space that its convolutions may take for good.
    workspace: int = 0
    #: It is a single layer in a larger net. Its stages would save nothing, and hold a gradient.
    is_layer: bool = False


class LoopAccount(Account):
    """The memory of all sliced blocks under one limit, and of the loop around them."""

    #: The bytes of the loop's own arrays.
    _own = 0.0
    #: What each kind of call has left in a GPU's pool, where only arrays of the same size reuse it.
    _pooled: Mapping[Hashable, float] = {}
    #: The bytes of this step's inputs and outputs, of the last step's, and that staging has saved.
    _ends = _last_ends = _saved = 0.0
    #: Every step so far would have fitted as plain Gluon. None before the first has ended.
    _is_roomy: bool | None = None
    #: Another block's weights have yet to be allocated, and their size is unknown.
    _awaits_weights = False

    def room(self, device: int, fair: bool = True, whole: bool = False) -> float:
        """A step's later calls are unknown, so a ``fair`` call leaves them half, or more."""
        if not fair:
            return self._room(device, False) - self.held[self.devices[device]] * self.is_busy
        parts = 4 if self._awaits_weights and self._is_roomy is None else 2
        return (super().room(device) - self.recorded.get("plain", 0) * whole) / parts

    def allocated(self, ctx: mx.Context) -> int:
        return int(super().allocated(ctx) + self._own + self.recorded.get("plain", 0))

    def count_arrays(self, traced: Traced) -> None:
        """Between steps, count the parameters and all other arrays that are on the device."""
        if self._ends or self.is_busy:
            return
        self.clear()
        gc.collect()
        ctx, objects = self.devices[0], gc.get_objects()
        params = [each for each in objects if issubclass(type(each), Parameter)]
        self._awaits_weights = any(p._deferred_init for p in set(params) - set(traced.params))
        params = [param for param in params if param._data]
        weights = [Weight(p.name, p.shape, np.dtype(p.dtype), bool(p._grad)) for p in params]
        self.declare_only([each for each, p in zip(weights, params) if ctx in p.list_ctx()])
        states = [each.states for each in objects if type(each) is mx.optimizer.Updater]
        known = set(map(id, arrays_in([traced.inputs, states, arrays_of(params)])))
        self._own = _bytes_on(ctx, [a for a in objects if type(a) in DENSE and id(a) not in known])
        self.end_step()

    def admits(self, inputs: Sequence[NDArray], need: Need) -> bool:
        """Enter a call's bytes. Return whether it has room to run as plain Gluon."""
        if not self.ledgers:
            return need.plain == 0 or need.is_layer
        ctx, recorded, learns = self.devices[0], self.recorded, autograd.is_recording()
        ends, ledger = _bytes_on(ctx, inputs) + need.outputs * (1 + learns), self.ledgers[ctx]
        self._ends += ends
        recorded["ends"] = max(self._ends, self._last_ends * learns)
        # The next batch arrives before this one goes, and a loss has arrays like the outputs.
        recorded["next"] = max(recorded.get("next", 0), ends)
        room = min(self.room(0, False), self.room(0, learns and not self._is_roomy, True))
        workspace = max(0, need.workspace - ledger.temporary)
        fits = need.plain + workspace <= room or (need.is_layer and self.memory_limit == "auto")
        ledger.temporary += workspace * fits
        size = need.plain if fits else 0
        self._make_way((learns, fits, *(array.shape for array in inputs)), size, ends)
        recorded["plain"] = recorded.get("plain", 0) + size * learns
        self._saved += 0 if fits else need.plain
        return fits

    def _make_way(self, kind: Hashable, size: float, ends: float) -> None:
        """Free what wouldn't fit beside a call of ``size`` bytes, or of 0 for one in stages."""
        ctx = self.devices[0]
        spare = self._room(0, False) - size - max(self.held[ctx], 0 if size else self.room(0))
        left = (
            sum(self._pooled.values()) - self._pooled.get(kind, 0) - self.recorded.get("plain", 0)
        )
        if spare < 0 and size and not self.is_busy:
            self.clear()
        if left > max(0, spare):
            gpu.empty_pool(ctx)
            self._pooled = {}
        self._pooled = {**self._pooled, kind: size + 2 * ends}
        self.clear_others(size)

    def end_step(self, was_backward: bool = False) -> None:
        if was_backward and self.is_busy:  # Each device may have a backward call of its own.
            return
        if was_backward and self._ends:
            if self._is_roomy is None:  # The first step was planned before its size was known.
                self.clear()
            self._last_ends = self._ends
            self._is_roomy = self._is_roomy is not False and self._saved <= self._room(0, False)
        self.recorded, self._ends, self._saved = {"loop": self._own}, 0, 0


def _bytes_on(ctx: mx.Context, arrays: Sequence[NDArray]) -> int:
    """Arrays on ``cpu(0)`` are the host's, and don't count."""
    own = [array for array in arrays if array.context == ctx != mx.cpu(0)]
    return sum(gpu.taken(array.size * np.dtype(array.dtype).itemsize, ctx) for array in own)
