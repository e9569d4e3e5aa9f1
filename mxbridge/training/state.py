"""What a module has learnt, as checkpoints take it and give it back.

Besides the module's job, this file reads only stock's attributes.
"""

from __future__ import annotations

import pickle
from typing import Any, Callable, Mapping

import mxnet as mx
from mxnet.ndarray import NDArray
from mxnet.optimizer import Optimizer, Updater

from ..sources.inspection import kind_of
from . import stock, store

#: In a file of optimizer states, the update counts follow this mark. ``pickle.loads`` stops at the
#: end of the first pickle, so stock Module still opens the file.
_COUNTS = b"\nmxbridge update counts 1\n"


class DefaultScope(str):
    """A ``loss_scope`` that the user has not chosen. Format 1 was saved under another default."""


DEFAULT_SCOPE = DefaultScope("device")


class ModuleState:
    """A view of a Module or a BucketingModule that has its optimizer."""

    def __init__(self, module: mx.mod.BaseModule) -> None:
        self.module, buckets = module, isinstance(module, stock.BucketingModule)
        #: The Module with all the weights: the module itself, or its default bucket's.
        self._holder = holder = module._buckets[module._default_bucket_key] if buckets else module
        self.symbol, self.kvstore, self.device = holder.symbol, holder._kvstore, holder._context[0]
        self.is_horovods = kind_of(holder._optimizer, "horovod", "DistributedOptimizer")
        #: What trials have led to. The module uses what is added here.
        self.slice_sizes: dict[str, list[int]] = module._job.account.slices

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer that counts the updates. Horovod's only forwards to it."""
        return self._holder._optimizer._optimizer if self.is_horovods else self._holder._optimizer

    @property
    def updater(self) -> Updater:
        holder = self._holder
        return holder._kvstore._updater if holder._update_on_kvstore else holder._updater

    def settings(self) -> dict[str, Any]:
        holder, options = self._holder, self.module._job.options
        keywords = "micro_batch", "memory_limit", "loss_scope", "recompute", "batch_norm"
        return {
            "fixed_param_names": sorted(holder._fixed_param_names),
            "the number of devices": len(holder._context),
            "update_on_kvstore": bool(holder._update_on_kvstore),
            "compression_params": holder._compression_params,
            **{name: getattr(options, name) for name in keywords},
        }

    def arrays(self, *kinds: str) -> dict[str, list[NDArray]]:
        """Each device's own array by name, for the kinds ``param``, ``aux`` and ``state``."""
        group = self._holder._exec_group
        lists = ((getattr(group, f"{k}_names"), getattr(group, f"{k}_arrays")) for k in kinds)
        return {name: copies for names, arrays in lists for name, copies in zip(names, arrays)}

    @stock.in_legacy_mode
    def weights(self) -> dict[str, NDArray]:
        """As in a ``.params`` file. ``get_params`` would change last bits, by taking a mean."""
        found = {}
        for name, copies in self.arrays("param").items():
            weight = found[f"arg:{name}"] = copies[0].copyto(mx.cpu())
            if weight.stype == "row_sparse" and self._holder._update_on_kvstore:
                store.pull_rows(self.kvstore, {name: [weight]})
        for name, copies in self.arrays("aux").items():
            found[f"aux:{name}"] = sum(each.copyto(mx.cpu()) for each in copies) / len(copies)
        mx.nd.waitall()
        return found

    @stock.in_legacy_mode
    def set_weights(self, weights: Mapping[str, NDArray]) -> None:
        arguments, auxiliary = (
            {name[4:]: array for name, array in weights.items() if name.startswith(kind)}
            for kind in ("arg:", "aux:")
        )
        self.module.set_params(arguments, auxiliary)

    def update_counts(self) -> bytes:
        """The end of a file of optimizer states: what a schedule and Adam depend on."""
        # An index is counted on the one device that updates it, which may be another next time.
        optimizer = self.optimizer
        devices = optimizer._all_index_update_counts.values()
        by_index = {i: max(each.get(i, 0) for each in devices) for own in devices for i in own}
        # Nadam keeps a running product over its updates.
        totals = {k: v for k, v in vars(optimizer).items() if k in ("num_update", "m_schedule")}
        return _COUNTS + pickle.dumps((by_index, totals), 4)

    def set_update_counts(
        self, states_file: bytes, loads: Callable[..., Any] = pickle.loads, rekeyed: Any = dict
    ) -> None:
        """A file of stock's has no counts, and leaves the optimizer as it is."""
        if (start := states_file.rfind(_COUNTS)) < 0:
            return
        by_index, totals = loads(states_file[start + len(_COUNTS) :])
        optimizer, devices = self.optimizer, {0, *(c.device_id for c in self._holder._context)}
        optimizer._all_index_update_counts = {device: rekeyed(by_index) for device in devices}
        optimizer._set_current_context(0)
        vars(optimizer).update({k: v for k, v in totals.items() if k in vars(optimizer)})
