"""Stacks samples as Gluon's, GluonCV's and GluonNLP's batchify functions do, with fewer copies."""

from __future__ import annotations

import copy
from typing import Any, Callable, Iterable, Mapping, Sequence

import mxnet as mx
import numpy as np

from ..batch import arrays, host
from ..batch.casting import to_ndarray
from ..batch.record import Samples, map_fields

_BATCHIFY_MODULES = ("gluoncv.data.batchify", "gluonnlp.data.batchify.batchify")
# From this many values in a sample, NumPy stacks NDArrays faster than MXNet does.
_LARGE = 1 << 13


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
    return array.as_np_ndarray() if mx.util.is_np_array() else array.as_nd_ndarray()


def collate(samples: Sequence[Any]) -> Any:
    """The default batchify, leaving what it can't stack for the stream to name, pad or ignore."""
    first: Any = samples[0] if len(samples) else None
    if type(first) in arrays.DENSE and first.size >= _LARGE and first.context.device_type != "gpu":
        return _stack([arrays.as_numpy(sample) for sample in samples])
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
    if isinstance(first, list):
        return _stack([_list_to_numpy(sample) for sample in samples])
    if isinstance(first, Mapping):
        return {key: collate([sample[key] for sample in samples]) for key in first}
    return _stack(samples) if isinstance(first, np.ndarray) else np.asarray(samples)


def _stack(samples: Sequence[Any]) -> Any:
    forms = {(x.shape, x.dtype) if type(x) is np.ndarray else (np.shape(x), None) for x in samples}
    if len({shape for shape, _ in forms}) > 1:
        return Samples(samples)
    shape, dtype = forms.pop()
    if forms or dtype not in host.TYPE_CODES:
        return np.asarray(samples)
    batch = host.new_field((len(samples), *shape), dtype)
    if len(shape) == 3 and any(sample.strides[1] < 0 for sample in samples):
        # NumPy copies a mirrored image a pixel at a time, but one channel a row at a time.
        for channel in range(shape[2]):
            batch[..., channel] = [sample[..., channel] for sample in samples]
    else:
        batch[...] = samples
    return batch


def _list_to_numpy(sample: list[Any]) -> np.ndarray:
    if sample and hasattr(sample[0], "__len__") and len({np.shape(item) for item in sample}) > 1:
        raise ValueError(
            "a sample is a ragged list, whose items differ in shape. Return a sample's fields as a "
            "tuple, each with one shape."
        )
    return np.asarray(sample)


def faster(batchify: Any) -> Callable[[Any], Any] | None:
    """The same as a Stack, a Pad or a Tuple of them, in new arrays; None for anything else."""
    name = type(batchify).__name__ if type(batchify).__module__ in _BATCHIFY_MODULES else None
    if name == "Tuple":
        batchify = copy.copy(batchify)
        batchify._fn = [faster(part) for part in batchify._fn]
        return batchify if all(batchify._fn) else None
    if name == "Pad" and batchify._axis == 0 and getattr(batchify, "_num_shards", 1) == 1:
        return lambda samples: _as_pad(batchify, samples)
    return (lambda samples: _as_stack(batchify, samples)) if name == "Stack" else None


def _as_stack(stack: Any, samples: list[Any]) -> Any:
    if isinstance(samples[0], mx.nd.NDArray):
        return collate(samples)
    dtype = getattr(stack, "_dtype", np.float32)  # GluonCV's has no choice of type.
    batch = _stack(samples) if isinstance(samples[0], np.ndarray) else np.asarray(samples)
    return batch if dtype is None or type(batch) is Samples else batch.astype(dtype, copy=False)


def _as_pad(pad: Any, samples: list[Any]) -> Any:
    rows = [arrays.as_numpy(sample) for sample in samples]
    lengths, others = [len(row) for row in rows], {row.shape[1:] for row in rows}
    if len(others) > 1 or not max(lengths) or getattr(pad, "_round_to", None):
        return map_fields(lambda _, field: arrays.as_numpy(field), pad(samples))
    dtype = getattr(pad, "_dtype", None)
    # GluonNLP pads lists in the type of the padding, and then makes them float32.
    untyped = dtype is None and hasattr(pad, "_dtype") and isinstance(samples[0], list)
    dtype = dtype or (np.asarray(pad._pad_val) if untyped else rows[0]).dtype
    batch = host.new_field((len(rows), max(lengths), *others.pop()), dtype)
    batch[...] = np.asarray(pad._pad_val)
    for number, row in enumerate(rows):
        batch[number, : len(row)] = row
    batch = batch.astype(np.float32) if untyped else batch
    return (batch, np.array(lengths, np.int32)) if pad._ret_length else batch
