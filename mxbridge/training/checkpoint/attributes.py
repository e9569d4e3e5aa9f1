"""The numbers that an optimizer, a schedule or a metric keeps in its attributes.

Pickling the objects would fail on a lambda, and would replace those that the user's code holds.
"""

from __future__ import annotations

import inspect
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any, Iterator

import numpy as np
from mxnet.lr_scheduler import LRScheduler
from mxnet.metric import EvalMetric
from mxnet.ndarray import NDArray
from mxnet.optimizer import Optimizer

_SCALARS = (bool, int, float, str, bytes, type(None))
_SEQUENCES = (list, tuple, set, frozenset, deque)
_MAPPINGS = (dict, OrderedDict, Counter, defaultdict)
#: An optimizer's attributes that each process sets for itself.
_NOT_SAVED = ("aggregate_num", "allow_np_array", "idx2name", "param_dict", "sym_info")


def read(thing: Any) -> dict[str, Any]:
    """By dotted name, such as ``lr_scheduler.base_lr``. The values are not copies."""
    return {
        prefix + name: value
        for prefix, part in _parts(thing)
        for name, value in vars(part).items()
        if name not in _NOT_SAVED and _is_data(value)
    }


def write(thing: Any, values: dict[str, Any]) -> None:
    parts = dict(_parts(thing))
    for path, value in values.items():
        name = path.rpartition(".")[2]
        vars(parts[path[: -len(name)]])[name] = value


def classes(thing: Any) -> list[str]:
    return [type(part).__name__ for _, part in _parts(thing)]


def _parts(thing: Any, prefix: str = "", outer: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    yield prefix, thing
    outer = (*outer, id(thing))
    for name, value in vars(thing).items():
        listed = isinstance(value, (list, tuple))
        for number, part in enumerate(value if listed else [value]):
            if _is_part(part, prefix + name) and id(part) not in outer:
                yield from _parts(
                    part, prefix + (f"{name}.{number}." if listed else f"{name}."), outer
                )


def _is_part(value: Any, path: str) -> bool:
    if isinstance(value, (LRScheduler, EvalMetric, Optimizer)):
        return True
    if "lr_scheduler" in path and callable(value):  # MXNet takes any callable for a schedule.
        return hasattr(value, "__dict__") and not (
            inspect.isroutine(value) or inspect.isclass(value)
        )
    return type(value).__module__ == "mxnet.metric"  # F1 and MCC count in a helper class there.


def _is_data(value: Any) -> bool:
    if type(value) in _MAPPINGS:
        # Another factory, such as a lambda, might not pickle.
        factory = getattr(value, "default_factory", None)
        plain = factory in (None, *_SCALARS, *_SEQUENCES, *_MAPPINGS)
        return plain and all(map(_is_data, value.items()))
    if type(value) in _SEQUENCES:
        return all(map(_is_data, value))
    return type(value) in _SCALARS or isinstance(value, (np.generic, np.ndarray, NDArray))
