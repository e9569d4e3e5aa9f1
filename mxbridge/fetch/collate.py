"""Gluon's default batchify, leaving what it can't stack for the stream to name, pad or ignore."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Mapping, Sequence

import mxnet as mx
import numpy as np

from ..batch import arrays
from ..batch.casting import to_ndarray
from ..batch.record import Samples


class SampleError(Exception):
    """Its argument is a failed sample's position in the batch, and its cause is the failure."""


def each(function: Callable[[Any], Any], samples: Iterable[Any], start: int = 0) -> list[Any]:
    """The function's result for each sample. The first is at position ``start`` in its batch."""
    results = []
    try:
        for sample in samples:
            results.append(function(sample))
    except SampleError:
        raise
    except Exception as error:
        raise SampleError(start + len(results)) from error
    return results


def as_input(array: Any) -> mx.nd.NDArray:
    """An array as Gluon's transforms take it in the current NumPy mode."""
    if not isinstance(array, mx.nd.NDArray):
        array = to_ndarray(0, array, None, True)[0]
    return array.as_np_ndarray() if mx.util.is_np_array() else arrays.as_legacy(array)


def collate(samples: Sequence[Any]) -> Any:
    first = samples[0] if len(samples) else None
    if isinstance(first, mx.nd.NDArray):
        # stack() doesn't compare shapes: it fails later, in the engine, or reshapes silently.
        if len({sample.shape for sample in samples}) > 1:
            return Samples(samples)
        return mx.np.stack(samples) if type(first) is mx.np.ndarray else mx.nd.stack(*samples)
    if isinstance(first, (tuple, Mapping)):
        kinds: set[Any] = set(map(len if isinstance(first, tuple) else frozenset, samples))
        if len(kinds) > 1:
            found = [kind if isinstance(kind, int) else sorted(map(str, kind)) for kind in kinds]
            raise ValueError(f"every sample must have the same fields, but these have {found}.")
    if isinstance(first, tuple):
        fields = [collate(column) for column in zip(*samples)]
        return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)
    if isinstance(first, np.ndarray):
        shapes = {s.shape if type(s) is np.ndarray else np.shape(s) for s in samples}
        return Samples(samples) if len(shapes) > 1 else np.asarray(samples)
    if isinstance(first, list):
        return collate([_list_to_numpy(sample) for sample in samples])
    if isinstance(first, Mapping):
        return {key: collate([sample[key] for sample in samples]) for key in first}
    return np.asarray(samples)


def _list_to_numpy(sample: list[Any]) -> np.ndarray:
    if sample and hasattr(sample[0], "__len__") and len({np.shape(item) for item in sample}) > 1:
        raise ValueError(
            "a sample is a ragged list, whose items differ in shape. Return a sample's fields as a "
            "tuple, each with one shape."
        )
    return np.asarray(sample)
