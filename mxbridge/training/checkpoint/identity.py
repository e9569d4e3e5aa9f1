"""What must be the same for a checkpoint to be this job's, as JSON."""

from __future__ import annotations

import itertools
import json
import math
from typing import Any, Mapping

import mxnet as mx
import numpy as np
from mxnet.gluon.data import ArrayDataset
from mxnet.gluon.data.dataset import _LazyTransformDataset

from ...sources.base import len_of
from ..sources import OpenSource
from ..state import DefaultScope, ModuleState
from ..stock import in_legacy_mode
from . import attributes

_SAMPLED_ROWS = 256
_MAY_CHANGE = "memory_limit", "micro_batch", "recompute"


def of_model(model: ModuleState) -> dict[str, Any]:
    optimizer, arrays = model.optimizer, model.arrays("param", "aux").items()
    found = {
        "weights": [f"{name} {a[0].shape} {np.dtype(a[0].dtype)}" for name, a in arrays],
        "operators": _operators(model.symbol),
        **{key: value for key, value in model.settings().items() if key not in _MAY_CHANGE},
        "the optimizer": " with ".join(attributes.classes(optimizer)),
    }
    # Once an optimizer has taken steps, its settings can't be told from its progress.
    if optimizer.num_update == optimizer.begin_num_update:
        for name, value in attributes.read(optimizer).items():
            found[f"the optimizer's {name}"] = value
    return _as_json(found)


@in_legacy_mode
def of_data(train: OpenSource) -> dict[str, Any]:
    """An adapter's own state holds more of its settings."""
    source = train.source
    found: dict[str, Any] = {"the training data": type(source).__name__}
    if train.is_direct:
        found["fields"] = [f"{d.name} {tuple(d.shape)}" for side in train.fields for d in side]
        found["the data's length"] = getattr(source, "num_data", None) or len_of(source)
    for number, array in enumerate(_arrays_in(source)):
        found[f"the mean magnitude of array {number} in the data"] = _magnitude(array)
    return _as_json(found)


def differences(here: Mapping[str, Any], saved: Mapping[str, Any]) -> list[str]:
    """A key that one side lacks is no difference: releases of MXNet vary in their attributes."""
    found = []
    for key in (key for key in here if key in saved):
        ours, theirs = here[key], saved[key]
        if isinstance(ours, list) and isinstance(theirs, list):
            pairs = enumerate(itertools.zip_longest(ours, theirs))
            unequal = [(f"{key}[{number}]", *pair) for number, pair in pairs if not _same(*pair)]
        else:
            unequal = [] if _same(ours, theirs) else [(key, ours, theirs)]
        found += [f"{k} is {a!r} here and {b!r} in the checkpoint" for k, a, b in unequal[:1]]
    return found


def check_scope(model: ModuleState, saved: Mapping[str, Any]) -> None:
    """A checkpoint without ``loss_scope`` is from when its default was "batch" for mean losses."""
    means = (op.startswith("mean(") or "normalization=batch" in op for op in saved["operators"])
    in_doubt = "loss_scope" not in saved and saved["the number of devices"] > 1 and any(means)
    if in_doubt and isinstance(model.settings()["loss_scope"], DefaultScope):
        raise ValueError(
            "the checkpoint was saved when loss_scope had another default, which may have taken "
            "another step. Pass loss_scope='batch' if every loss is a mean, by "
            "normalization='batch' or by mean, and otherwise pass loss_scope='device'."
        )


def _same(ours: Any, theirs: Any) -> bool:
    # Another machine, or another number of workers, may round differently.
    floats = isinstance(ours, float) and isinstance(theirs, float)
    return math.isclose(ours, theirs, rel_tol=1e-6) if floats else bool(ours == theirs)


def _operators(symbol: mx.sym.Symbol) -> list[str]:
    """Without their names, whose numbers depend on what else the process has built."""
    nodes = json.loads(symbol.tojson())["nodes"]
    labels = [node["name"] if node["op"] == "null" else f"#{n}" for n, node in enumerate(nodes)]
    found = []
    for node in (node for node in nodes if node["op"] != "null"):
        inputs = [labels[entry[0]] for entry in node["inputs"]]
        found.append(f"{node['op']}({', '.join(inputs + _settings(node))})")
    return found


def _settings(node: Mapping[str, Any]) -> list[str]:
    # An operator may be given an object, which shows its address.
    settings = sorted(node.get("attrs", {}).items())
    return [f"{k}={v}" for k, v in settings if not k.startswith("__") and " at 0x" not in v]


def _arrays_in(source: Any) -> list[Any]:
    """The rows of a source that is known to hold arrays, where they are the same in any order."""
    if type(source) is mx.io.NDArrayIter:
        held, rows = [array for _, array in source.data + source.label], source.num_data
    else:
        dataset: Any = getattr(source, "_dataset", None)
        while type(dataset) is _LazyTransformDataset:
            dataset = dataset._data
        held, rows = dataset._data if type(dataset) is ArrayDataset else [], _SAMPLED_ROWS
    return [
        array[:rows] if len(array) > rows else array
        for array in held
        if type(array) is mx.nd.NDArray
        or (isinstance(array, np.ndarray) and array.dtype.kind in "biuf")
    ]


def _magnitude(array: Any) -> float:
    total, rows = 0.0, max(1, (1 << 20) * len(array) // max(1, array.size))
    for start in range(0, len(array), rows):
        part = array[start : min(start + rows, len(array))]
        values = np.abs(part.asnumpy() if hasattr(part, "asnumpy") else part, dtype="float64")
        total += float(values.sum(where=np.isfinite(values)))
    return total / max(1, array.size)


def _as_json(found: Mapping[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        return (
            value.tolist() if isinstance(value, (np.generic, np.ndarray)) else type(value).__name__
        )

    return dict(json.loads(json.dumps(found, default=plain, skipkeys=True)))
