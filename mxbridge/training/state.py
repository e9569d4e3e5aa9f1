"""What a module has learnt, as checkpoints take it and give it back.

Besides the two hooks of :class:`Resumable`, this file reads only attributes that stock's Module
and its executor group have.
"""

from __future__ import annotations

import logging
import pickle
from typing import Any, Mapping, Protocol

import mxnet as mx
from mxnet.ndarray import NDArray
from mxnet.optimizer import Optimizer, Updater

from ..sources.inspection import kind_of
from . import stock

#: In a file of optimizer states, the update counts follow this mark. ``pickle.loads`` stops at the
#: end of the first pickle, so stock Module still opens the file.
_COUNTS = b"\nmxbridge update counts 1\n"


class DefaultScope(str):
    """A ``loss_scope`` that the user has not chosen. Format 1 was saved under another default."""


DEFAULT_SCOPE = DefaultScope("device")


class Resumable(Protocol):
    logger: logging.Logger
    #: The slice sizes that trials have led to, as any value that JSON can hold. A module that is
    #: given sizes from under other limits ignores them.
    _slice_sizes: Any

    def _settings(self) -> dict[str, Any]:
        """The keywords that mxbridge adds, by name, with their values as given."""

    def set_params(self, arg_params: Any, aux_params: Any) -> None: ...


class ModuleState:
    """A view of a Module or a BucketingModule that has its optimizer."""

    def __init__(self, module: Resumable) -> None:
        self.module = module

    @property
    def _holder(self) -> mx.mod.Module:
        """The Module with all the weights: the module itself, or its default bucket's."""
        module: Any = self.module
        buckets = isinstance(module, stock.BucketingModule)
        return module._buckets[module._default_bucket_key] if buckets else module

    @property
    def symbol(self) -> mx.sym.Symbol:
        return self._holder.symbol

    @property
    def kvstore(self) -> mx.kv.KVStore | None:
        return self._holder._kvstore

    @property
    def is_horovods(self) -> bool:
        return kind_of(self._holder._optimizer, "horovod", "DistributedOptimizer")

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer that counts the updates. Horovod's only forwards to it."""
        return self._holder._optimizer._optimizer if self.is_horovods else self._holder._optimizer

    @property
    def updater(self) -> Updater:
        holder = self._holder
        return holder._kvstore._updater if holder._update_on_kvstore else holder._updater

    def settings(self) -> dict[str, Any]:
        holder = self._holder
        return {
            "fixed_param_names": sorted(holder._fixed_param_names),
            "the number of devices": len(holder._context),
            "update_on_kvstore": bool(holder._update_on_kvstore),
            "compression_params": holder._compression_params,
            **self.module._settings(),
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
            if self._only_in_kvstore(weight):
                rows = mx.nd.arange(weight.shape[0], ctx=mx.cpu(), dtype="int64")
                self._holder._kvstore.row_sparse_pull(name, out=weight, row_ids=rows)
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
        for name, weight in arguments.items():
            if self._only_in_kvstore(weight):
                kvstore, updater = self._holder._kvstore, self.updater
                kvstore._set_updater(lambda key, pushed, stored: pushed.copyto(stored))
                kvstore.push(name, weight)
                kvstore._set_updater(updater)

    def update_counts(self) -> bytes:
        """The end of a file of optimizer states: what a schedule and Adam depend on."""
        # An index is counted on the one device that updates it, which may be another next time.
        optimizer = self.optimizer
        devices = optimizer._all_index_update_counts.values()
        by_index = {i: max(each.get(i, 0) for each in devices) for own in devices for i in own}
        # Nadam keeps a running product over its updates.
        totals = {k: v for k, v in vars(optimizer).items() if k in ("num_update", "m_schedule")}
        return _COUNTS + pickle.dumps((by_index, totals), 4)

    def set_update_counts(self, states_file: bytes) -> None:
        """A file of stock's has no counts, and leaves the optimizer as it is."""
        if (start := states_file.rfind(_COUNTS)) < 0:
            return
        by_index, totals = pickle.loads(states_file[start + len(_COUNTS) :])
        optimizer, devices = self.optimizer, {0, *(c.device_id for c in self._holder._context)}
        optimizer._all_index_update_counts = {device: dict(by_index) for device in devices}
        optimizer._set_current_context(0)
        vars(optimizer).update({k: v for k, v in totals.items() if k in vars(optimizer)})

    def _only_in_kvstore(self, weight: NDArray) -> bool:
        return bool(weight.stype == "row_sparse" and self._holder._update_on_kvstore)
