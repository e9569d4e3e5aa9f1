"""The memory that the optimizer and the kvstore take on a device."""

from __future__ import annotations

import copy
import math
import os
from dataclasses import dataclass, field
from typing import Any, Iterable, NamedTuple, Sequence

import mxnet as mx
import numpy as np

from ..slicing.custom import same_draws_afterwards
from ..slicing.shapes import Shape
from . import gpu
from .meters import Meter, measured

# The temporary copies of a weight in an update: none where one operator does it all. SGLD is here
# because a trial would use up random numbers.
_TEMPORARIES = dict.fromkeys(["Adam", "FTML", "Ftrl", "NAG", "RMSProp", "SGD", "Signum"], 0)
_TEMPORARIES["SGLD"] = 6


class Weight(NamedTuple):
    name: str
    shape: Shape
    dtype: np.dtype
    trained: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape) * int(self.dtype.itemsize)


@dataclass
class Updates:
    """How weights are updated. ``kvstore`` is its type, or empty where there is none."""

    optimizer: mx.optimizer.Optimizer | None = None
    kvstore: str = ""
    on_kvstore: bool = False
    compressed: bool = False
    #: An update has run, so the memory for it is taken.
    begun: bool = False
    _ratios: dict[np.dtype, float] = field(default_factory=dict)

    @classmethod
    def of_module(
        cls, optimizer: Any, kvstore: Any, devices: int, shapes: Iterable[tuple[int, ...]]
    ) -> Updates:
        """What Module's ``init_optimizer`` would decide, without starting a kvstore."""
        kind = getattr(kvstore, "type", kvstore) or "local"
        if devices == 1 and "dist" not in kind and not hasattr(kvstore, "type"):
            return cls(optimizer)
        huge = kind == "local" and any(math.prod(shape) > 2**24 for shape in shapes)
        return cls(optimizer, kind, not huge and os.environ.get("MXNET_UPDATE_ON_KVSTORE") != "0")

    def costs(
        self, weights: Sequence[Weight], devices: Sequence[mx.Context], ctx: mx.Context
    ) -> tuple[int, int]:
        """At most, the bytes of the optimizer's state and of the kvstore's buffers on ``ctx``."""
        trained = [weight for weight in weights if weight.trained]
        total, count = sum(gpu.taken(weight.size, ctx) for weight in trained), len(devices)
        remote, nccl = "dist" in self.kvstore, "nccl" in self.kvstore
        merges_here = "device" in self.kvstore or (self.kvstore and count == 1 and not remote)
        if nccl:
            owned = total if ctx == devices[0] else 0
            buffers = 2 * owned
        elif merges_here:
            owned = min(total, _largest_load(weights, count, ctx))
            # Each weight has a buffer for every device's gradient, and a copy of itself.
            buffers = owned * (count + 1)
            if self.compressed:
                # Every device keeps what it hasn't sent, and both ends hold the compressed form.
                packed = sum(gpu.taken(weight.size // 16 + 4, ctx) for weight in trained)
                buffers += total + owned + packed + min(packed, owned) * count
        else:
            owned, buffers = total if ctx == mx.cpu(0) and not remote else 0, 0

        if self.optimizer is None or not total or (self.on_kvstore and (remote or not owned)):
            return 0, buffers
        state = sum(gpu.taken(w.size, ctx) * self._ratio(w.dtype, ctx, trained) for w in trained)
        return int(state * owned / total if self.on_kvstore else state), buffers

    def _ratio(self, dtype: np.dtype, ctx: mx.Context, weights: Sequence[Weight]) -> float:
        """Bytes of state and temporaries for each byte of weights."""
        if dtype not in self._ratios:
            # Horovod's wrapper would wait for the other processes.
            optimizer: Any = vars(self.optimizer).get("_optimizer", self.optimizer)
            kind = type(optimizer)
            if kind.__module__.startswith("mxnet.") and kind.__name__ in _TEMPORARIES:
                weight = mx.nd.zeros(64, mx.cpu(), dtype)
                state = _bytes_in(optimizer.create_state_multi_precision(0, weight))
                self._ratios[dtype] = state / _bytes_in(weight) + _TEMPORARIES[kind.__name__]
            else:
                # A real weight's name and shape, since it may keep arrays of its own for each.
                alike = [weight for weight in weights if weight.dtype == dtype]
                probe = min(alike, key=lambda weight: abs(math.log2(weight.size) - 19))
                self._ratios[dtype] = measured(
                    ctx, lambda meter, on: _try(optimizer, meter, on, probe, self.on_kvstore)
                )
        return self._ratios[dtype]


def _largest_load(weights: Sequence[Weight], devices: int, ctx: mx.Context) -> int:
    """A kvstore that merges on the devices deals out all weights, frozen too, largest first."""
    loads, taken = [0] * devices, [0] * devices
    for weight in sorted(weights, key=lambda weight: -weight.size // weight.dtype.itemsize):
        device = loads.index(min(loads))
        loads[device] += weight.size // weight.dtype.itemsize
        taken[device] += gpu.taken(weight.size, ctx)
    return max(taken)


def _bytes_in(state: Any) -> int:
    if isinstance(state, (tuple, list)):
        return sum(map(_bytes_in, state))
    return 0 if state is None else int(state.size * np.dtype(state.dtype).itemsize)


def _try(optimizer: Any, meter: Meter, ctx: mx.Context, probe: Weight, by_name: bool) -> float:
    # Its containers are copied too, so that the trial counts no update in the real one.
    spare = copy.copy(optimizer)
    own = {k: copy.copy(v) for k, v in vars(optimizer).items() if isinstance(v, (dict, list, set))}
    vars(spare).update(own, lr_scheduler=None, _all_index_update_counts={0: {}}, param_dict={})
    vars(spare).update(lr=0.1, _index_update_count={})
    number = next((key for key, name in spare.idx2name.items() if name == probe.name), 0)
    updater, index = mx.optimizer.get_updater(spare), probe.name if by_name else number
    weight, gradient = (mx.nd.ones(probe.shape, ctx, probe.dtype) for _ in range(2))
    before = meter.held()
    with same_draws_afterwards():
        for _ in range(2):
            updater(index, gradient, weight)
            mx.nd.waitall()
    return round((meter.peak() - before) / gpu.taken(probe.size, ctx), 2)
