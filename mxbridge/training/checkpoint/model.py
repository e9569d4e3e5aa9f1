"""What a checkpoint holds of a module: what identifies the job, and what the module has learnt."""

from __future__ import annotations

import functools
import inspect
import itertools
import json
import pickle
import struct
from typing import Any, Iterator, Mapping

import mxnet as mx
import numpy as np
from mxnet.lr_scheduler import LRScheduler
from mxnet.metric import EvalMetric
from mxnet.optimizer import Optimizer

from ..state import ModuleState
from ..stock import in_legacy_mode
from .folder import STATES, SYMBOL, WEIGHTS, Checkpoint, is_plain, loads, mapped

DEVICES = "the number of devices"
#: The settings that decide the slices.
LIMITS = DEVICES, "memory_limit", "micro_batch", "recompute"
#: An optimizer's attributes that each process sets for itself.
_NOT_SAVED = ("aggregate_num", "allow_np_array", "idx2name", "param_dict", "sym_info")


def settings_of(model: ModuleState) -> dict[str, Any]:
    optimizer, arrays = model.optimizer, model.arrays("param", "aux").items()
    found = {
        "weights": [f"{name} {a[0].shape} {np.dtype(a[0].dtype)}" for name, a in arrays],
        "operators": list(_operators(model.symbol)),
        "the optimizer": " with ".join(classes(optimizer)),
        **model.settings(),
    }
    # Once an optimizer has taken steps, its settings can't be told from its progress.
    if optimizer.num_update == optimizer.begin_num_update:
        found.update({f"the optimizer's {k}": v for k, v in attributes(optimizer).items()})

    def as_json(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else type(value).__name__

    return dict(json.loads(json.dumps(found, default=as_json, skipkeys=True)))


@in_legacy_mode
def shared_files(model: ModuleState) -> tuple[dict[str, bytes], bool]:
    """The files that all workers have in common, and whether the trained weights are finite."""
    weights, fixed = model.weights(), model.settings()["fixed_param_names"]
    # As mx.nd.save writes them. That call doesn't notice a full disk, or say why it failed.
    count = struct.pack("<Q", len(weights))
    arrays = [weight.__getstate__()["handle"] for weight in weights.values()]
    names = [struct.pack("<Q", len(name)) + name for name in map(str.encode, weights)]
    files = {
        SYMBOL: model.symbol.tojson().encode(),
        WEIGHTS: b"".join([struct.pack("<QQ", 0x112, 0), count, *arrays, count, *names]),
        STATES: pickle.dumps(_on_host(model.updater.states), 4) + model.update_counts(),
    }
    trained = (weight for name, weight in weights.items() if name[4:] not in fixed)
    return files, all(np.isfinite(weight.asnumpy()).all() for weight in trained)


def own_part(model: ModuleState) -> dict[str, Any]:
    """What one worker has, and the shared files lack."""
    mx.nd.waitall()  # BatchNorm's backward pass writes its statistics, unknown to the engine.
    arrays, optimizer = model.arrays("aux", "state"), attributes(model.optimizer)
    if not model.settings()["update_on_kvstore"]:
        # Devices that each run an optimizer such as Nadam or SGLD drift apart.
        for name, (first, *others) in model.arrays("param").items():
            if not all(np.array_equal(first.asnumpy(), each.asnumpy()) for each in others):
                arrays[name] = [first, *others]
    return {"devices": _on_host(arrays), "optimizer": optimizer, "slices": model.slice_sizes}


@in_legacy_mode
def restore(model: ModuleState, saved: Checkpoint, own: Mapping[str, Any]) -> None:
    """On any number of devices. Another number gets the mean of the auxiliary states."""
    old, new, updater = saved.summary["settings"], model.settings(), model.updater
    model.set_weights(mx.nd.load_frombuffer(saved.files[WEIGHTS]))
    on_devices = model.arrays("param", "aux", "state")
    for name in own["devices"] if old[DEVICES] == new[DEVICES] else ():
        for kept, array in zip(own["devices"][name], on_devices[name]):
            if kept.shape == array.shape:  # A state's rows change with the number of workers.
                kept.copyto(array)
    rekeyed = functools.partial(_rekeyed, list(model.arrays("param")), old, new)
    updater.states = rekeyed(loads(saved.files[STATES], mx.cpu()))
    # Each state is copied to its weight's device at its first update. Stock's move misses dicts.
    updater.states_synced = dict.fromkeys(updater.states, False)
    updater.sync_state_context = lambda state, ctx: mapped(state, lambda array: array.copyto(ctx))
    set_attributes(model.optimizer, own["optimizer"])
    model.set_update_counts(saved.files[STATES], lambda end: loads(end, mx.cpu()), rekeyed)
    # The last bits depend on the slices, and new trials might choose others.
    if all(old.get(name) == new[name] for name in LIMITS):
        model.slice_sizes.update(own["slices"])


def attributes(thing: object) -> dict[str, Any]:
    """The plain values in an optimizer or a metric, by dotted name. The values are not copies."""
    found = ((prefix, *pair) for prefix, part in _parts(thing) for pair in vars(part).items())
    return {p + name: v for p, name, v in found if name not in _NOT_SAVED and is_plain(v)}


def set_attributes(thing: object, values: Mapping[str, Any]) -> None:
    parts = dict(_parts(thing))
    for path, value in values.items():
        name = path.rpartition(".")[2]
        vars(parts[path[: -len(name)]])[name] = value


def classes(thing: object) -> list[str]:
    return [type(part).__name__ for _, part in _parts(thing)]


def _parts(thing: Any, prefix: str = "", outer: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The object, and the schedules, optimizers and metrics inside it."""
    yield prefix, thing
    outer = (*outer, id(thing))
    for name, value in vars(thing).items():
        listed = isinstance(value, (list, tuple))
        for number, part in enumerate(value if listed else [value]):
            if _is_part(part, prefix + name) and id(part) not in outer:
                yield from _parts(part, f"{prefix}{name}." + f"{number}." * listed, outer)


def _is_part(value: Any, path: str) -> bool:
    if isinstance(value, (LRScheduler, EvalMetric, Optimizer)):
        return True
    if "lr_scheduler" in path and callable(value):  # MXNet takes any callable for a schedule.
        is_code = inspect.isroutine(value) or inspect.isclass(value)
        return hasattr(value, "__dict__") and not is_code
    return type(value).__module__ == "mxnet.metric"  # F1 and MCC count in a helper class there.


def _rekeyed(
    names: list[str], old: Mapping[str, Any], new: Mapping[str, Any], by_key: dict[Any, Any]
) -> dict[Any, Any]:
    """A kvstore's optimizer has a key for each weight, and a module's for each device's copy."""

    def keys(settings: Mapping[str, Any], number: int) -> Any:
        numbers = range(number * settings[DEVICES], (number + 1) * settings[DEVICES])
        return [names[number]] if settings["update_on_kvstore"] else numbers

    pairs = (zip(keys(new, n), itertools.cycle(keys(old, n))) for n in range(len(names)))
    return {key: by_key[was] for key, was in itertools.chain(*pairs) if was in by_key}


def _on_host(value: Any) -> Any:
    return mapped(value, lambda array: array.as_in_context(mx.cpu()))


def _operators(symbol: mx.sym.Symbol) -> Iterator[str]:
    """Without their names, whose numbers depend on what else the process has built."""
    nodes = json.loads(symbol.tojson())["nodes"]
    labels = [node["name"] if node["op"] == "null" else f"#{n}" for n, node in enumerate(nodes)]
    for node in (node for node in nodes if node["op"] != "null"):
        arguments, options = [labels[entry[0]] for entry in node["inputs"]], node.get("attrs", {})
        # An operator may be given an object, which shows its address.
        kept = (k for k in sorted(options) if k[:2] != "__" and " at 0x" not in options[k])
        yield f"{node['op']}({', '.join(arguments + [f'{k}={options[k]}' for k in kept])})"
