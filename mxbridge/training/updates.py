"""The memory that the optimizer and the kvstore take on a device."""

from __future__ import annotations

import copy
import math
import os
import pickle
from typing import Any, Iterable, NamedTuple

import mxnet as mx
import numpy as np

from . import trial


class Updates(NamedTuple):
    """How weights are updated. ``kvstore`` is its type, or empty where there is none."""

    optimizer: mx.optimizer.Optimizer | None = None
    kvstore: str = ""
    on_kvstore: bool = False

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
        self, weights: list[tuple[int, np.dtype]], devices: int, ctx: mx.Context
    ) -> tuple[int, int]:
        """At most, a device's optimizer state and kvstore buffers for weights of these bytes."""
        # A kvstore that merges on the devices deals out the weights, largest first.
        loads = [0] * devices
        for size, _ in sorted(weights, key=lambda weight: -weight[0]):
            loads[loads.index(min(loads))] += size
        remote = "dist" in self.kvstore
        alone = self.kvstore and devices == 1 and not remote
        on_devices = alone or "device" in self.kvstore or "nccl" in self.kvstore
        # Each weight has a buffer for every device's gradient, and a copy of itself.
        buffers = max(loads) * (devices + 1) if on_devices else 0

        on_host = not on_devices and ctx != mx.cpu(0)
        if self.optimizer is None or not weights or (self.on_kvstore and (remote or on_host)):
            return 0, buffers
        state = sum(size * _state_ratio(self.optimizer, dtype) for size, dtype in weights)
        dealt = self.on_kvstore and "device" in self.kvstore
        return int(state * max(loads) / sum(loads) if dealt else state), buffers


def _state_ratio(optimizer: mx.optimizer.Optimizer, dtype: np.dtype) -> float:
    bare = copy.copy(optimizer)
    # None of these changes the memory. Without them it pickles, and equal optimizers share a trial.
    vars(bare).update(lr=0.1, lr_scheduler=None, rescale_grad=1.0, num_update=0, sym_info=())
    vars(bare).update(idx2name={}, lr_mult={}, wd_mult={}, param_dict={})
    vars(bare).update(_index_update_count={}, _all_index_update_counts={0: {}})
    return trial.in_child(trial.measure_optimizer, optimizer=pickle.dumps(bare), dtype=dtype.name)
