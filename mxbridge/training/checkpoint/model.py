"""What a module has learnt: the files that all workers share, and what each has for itself."""

from __future__ import annotations

import copy
import errno
from pathlib import Path
from typing import Any, Mapping

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..stock import in_legacy_mode
from . import attributes
from .optimizer import append_counts, load_counts, optimizer_of, updater_of

_SYMBOL, _WEIGHTS, _STATES = "model-symbol.json", "model-0000.params", "model-0000.states"
#: An optimizer's attributes that each process sets for itself.
NOT_SAVED = ("aggregate_num", "allow_np_array", "idx2name", "param_dict", "sym_info")


class Model:
    """It is made once the module has its optimizer."""

    def __init__(self, module: Any) -> None:
        self._outer, self._module = module, module._default()
        self._group = self._module._group()

    @in_legacy_mode
    def write(self, folder: Path) -> None:
        weights = self.weights()
        (folder / _SYMBOL).write_text(self._module.symbol.tojson(), encoding="utf-8")
        (folder / _STATES).write_bytes(updater_of(self._module).get_states())
        append_counts(self._module, folder / _STATES)
        try:
            mx.nd.save(str(folder / _WEIGHTS), weights)
            mx.nd.load(str(folder / _WEIGHTS))  # MXNet doesn't check that its last bytes arrived.
        except mx.MXNetError as error:
            raise OSError(errno.EIO, f"{_WEIGHTS} was cut short") from error

    @in_legacy_mode
    def weights(self) -> dict[str, NDArray]:
        """As in a ``.params`` file. ``get_params`` would change last bits, by taking a mean."""
        group, found = self._group, {}
        for name, copies in zip(group.param_names, group.param_arrays):
            weight = found[f"arg:{name}"] = copies[0].copyto(mx.cpu())
            if self._only_in_kvstore(weight):
                rows = mx.nd.arange(weight.shape[0], ctx=mx.cpu(), dtype="int64")
                self._module._kvstore.row_sparse_pull(name, out=weight, row_ids=rows)
        for name, copies in zip(group.aux_names, group.aux_arrays):
            found[f"aux:{name}"] = sum(each.copyto(mx.cpu()) for each in copies) / len(copies)
        mx.nd.waitall()
        return found

    @in_legacy_mode
    def own_state(self) -> dict[str, Any]:
        """This worker's part, which the shared files lack."""
        mx.nd.waitall()  # BatchNorm's backward pass writes its statistics, unknown to the engine.
        group, arrays = self._group, self._on_devices()
        for name in group.param_names:
            # Devices that each run an optimizer such as Nadam or SGLD drift apart.
            if self._module._update_on_kvstore or _all_equal(arrays[name]):
                del arrays[name]
        return {
            "devices": {name: [a.copyto(mx.cpu()) for a in each] for name, each in arrays.items()},
            "optimizer": attributes.read(optimizer_of(self._module), NOT_SAVED),
            "slices": (self._limit(), self._module._job.account.slices),
        }

    @in_legacy_mode
    def set_weights(self, weights: Mapping[str, NDArray]) -> None:
        arguments, auxiliary = (
            {name[4:]: array for name, array in weights.items() if name.startswith(kind)}
            for kind in ("arg:", "aux:")
        )
        self._outer.set_params(arguments, auxiliary)
        for name, weight in arguments.items():
            if self._only_in_kvstore(weight):
                kvstore, updater = self._module._kvstore, updater_of(self._module)
                kvstore._set_updater(lambda key, pushed, stored: pushed.copyto(stored))
                kvstore.push(name, weight)
                kvstore._set_updater(updater)

    @in_legacy_mode
    def restore(self, files: Mapping[str, bytes], own: Mapping[str, Any]) -> None:
        module, updater = self._module, updater_of(self._module)
        self.set_weights(mx.nd.load_frombuffer(files[_WEIGHTS]))
        on_devices = self._on_devices()
        for name, copies in own["devices"].items():
            for saved, array in zip(copies, on_devices[name]):
                if saved.shape == array.shape:  # A state's rows change with the number of workers.
                    saved.copyto(array)
        updater.states = {}  # Two sets might not fit.
        mx.nd.waitall()
        updater.set_states(files[_STATES])
        # A copy, since the steps that are run again would change what is restored after them.
        attributes.write(optimizer_of(module), copy.deepcopy(own["optimizer"]))
        load_counts(module, files[_STATES])
        # BatchNorm's bits depend on the slices, and new trials might choose others.
        limit, slices = own["slices"]
        if limit == self._limit():
            module._job.account.slices.update(slices)

    def _on_devices(self) -> dict[str, list[NDArray]]:
        group = self._group
        names = [*group.param_names, *group.aux_names, *group.state_names]
        return dict(zip(names, [*group.param_arrays, *group.aux_arrays, *group.state_arrays]))

    def _only_in_kvstore(self, weight: NDArray) -> bool:
        return bool(weight.stype == "row_sparse" and self._module._update_on_kvstore)

    def _limit(self) -> Any:
        options = self._module._job.options
        return options.memory_limit, options.most, options.recompute


def _all_equal(copies: list[NDArray]) -> bool:
    return all(np.array_equal(copies[0].asnumpy(), each.asnumpy()) for each in copies[1:])
