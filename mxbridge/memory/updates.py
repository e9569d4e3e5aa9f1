"""The memory that the optimizer and the kvstore take on a device."""

from __future__ import annotations

import contextlib
import math
import os
from dataclasses import dataclass, field
from typing import Any, Iterable, NamedTuple, Sequence

import mxnet as mx
import numpy as np

from ..slicing import gpu
from ..slicing.network import Shape
from .meters import Meter, measured

# Bytes of state and temporaries for each byte of weights, for an optimizer that isn't measured.
_AT_MOST = 12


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
    #: The devices that the kvstore joins, where they are more than one account's.
    devices: Sequence[mx.Context] = ()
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
        self,
        weights: Sequence[Weight],
        devices: Sequence[mx.Context],
        ctx: mx.Context,
        slack: float,
    ) -> tuple[int, int]:
        """At most, the bytes of the optimizer's state and of the kvstore's buffers on ``ctx``.

        A state that must be smaller than ``slack`` bytes isn't worth a trial.
        """
        trained = [weight for weight in weights if weight.trained]
        total, count = sum(gpu.taken(weight.size, ctx) for weight in trained), len(devices)
        remote, nccl = "dist" in self.kvstore, "nccl" in self.kvstore
        merges_here = "device" in self.kvstore or (self.kvstore and count == 1 and not remote)
        if merges_here and count > 1 and int(os.environ.get("MXNET_KVSTORE_USETREE", 0)):
            raise ValueError(
                "A memory limit can't plan for the buffers of MXNET_KVSTORE_USETREE. Unset that "
                "variable, or use kvstore='local'."
            )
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
        state = _AT_MOST * total
        if state > slack:
            ratios = [gpu.taken(w.size, ctx) * self._ratio(w.dtype, trained) for w in trained]
            state = int(sum(ratios))
        return int(state * owned / total if self.on_kvstore else state), buffers

    def _ratio(self, dtype: np.dtype, weights: Sequence[Weight]) -> float:
        """Bytes of state and temporaries for each byte of weights.

        The trial is always a child's, on the host: it sees single bytes, and changes nothing here.
        """
        if dtype not in self._ratios:
            # A real weight's name and shape, since the optimizer may keep arrays for each.
            alike = [weight for weight in weights if weight.dtype == dtype]
            probe = min(alike, key=lambda weight: abs(math.log2(weight.size) - 17))
            self._ratios[dtype] = _AT_MOST
            with contextlib.suppress(RuntimeError):  # It may hold arrays that are on a GPU.
                self._ratios[dtype] = measured(mx.cpu(), lambda *on: self._try(probe, *on))
        return self._ratios[dtype]

    def _try(self, probe: Weight, meter: Meter, ctx: mx.Context) -> float:
        # Horovod's wrapper would wait for the other processes.
        optimizer: Any = vars(self.optimizer).get("_optimizer", self.optimizer)
        number = next((key for key, name in optimizer.idx2name.items() if name == probe.name), 0)
        updater, index = (
            mx.optimizer.get_updater(optimizer),
            probe.name if self.on_kvstore else number,
        )
        weight, gradient = (mx.nd.ones(probe.shape, ctx, probe.dtype) for _ in range(2))
        before = meter.held()
        for _ in range(2):
            updater(index, gradient, weight)
            mx.nd.waitall()
        return round((meter.peak() - before) / probe.size, 2)


def _largest_load(weights: Sequence[Weight], devices: int, ctx: mx.Context) -> int:
    """A kvstore that merges on the devices deals out all weights, frozen too, largest first."""
    loads, taken = [0] * devices, [0] * devices
    for weight in sorted(weights, key=lambda weight: -weight.size // weight.dtype.itemsize):
        device = loads.index(min(loads))
        loads[device] += weight.size // weight.dtype.itemsize
        taken[device] += gpu.taken(weight.size, ctx)
    return max(taken)
