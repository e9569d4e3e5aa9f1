"""Gluon's default batchify, leaving what it can't stack for the stream to name, pad or ignore."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Mapping, Sequence

import mxnet as mx
import numpy as np
from mxnet.gluon.data import dataloader

from ..batch.record import Samples


class SampleError(Exception):
    """Says which sample of a batch failed. The failure itself is its ``__cause__``."""

    def __init__(self, position: int) -> None:
        self.position = position


def each(function: Callable[[Any], Any], samples: Iterable[Any], start: int = 0) -> list[Any]:
    """The function's result for each sample. The first is at position ``start`` in its batch."""
    results = []
    try:
        for sample in samples:
            results.append(function(sample))
    except Exception as error:
        raise SampleError(start + len(results)) from error
    return results


def is_default(batchify_fn: Any) -> bool:
    return batchify_fn in (dataloader.default_batchify_fn, dataloader.default_mp_batchify_fn)


def collate(samples: Sequence[Any]) -> Any:
    first = samples[0]
    if isinstance(first, mx.nd.NDArray):
        # stack() doesn't compare shapes: it fails later, in the engine, or reshapes silently.
        if len({sample.shape for sample in samples}) > 1:
            return Samples(samples)
        return mx.np.stack(samples) if type(first) is mx.np.ndarray else mx.nd.stack(*samples)
    if isinstance(first, tuple):
        _check_alike({len(sample) for sample in samples})
        fields = [collate(column) for column in zip(*samples)]
        return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)
    if isinstance(first, np.ndarray):
        ragged = len({np.shape(s) if type(s) is not np.ndarray else s.shape for s in samples}) > 1
        return Samples(samples) if ragged else np.asarray(samples)
    if isinstance(first, list):
        return collate([_list_to_numpy(sample) for sample in samples])
    if isinstance(first, Mapping):
        _check_alike({frozenset(sample) for sample in samples})
        return {key: collate([sample[key] for sample in samples]) for key in first}
    return np.asarray(samples)


def _list_to_numpy(sample: list[Any]) -> np.ndarray:
    if sample and hasattr(sample[0], "__len__") and len({np.shape(item) for item in sample}) > 1:
        raise ValueError(
            "a sample is a ragged list, whose items differ in shape. Return a sample's fields as a "
            "tuple, each with one shape."
        )
    return np.asarray(sample)


def _check_alike(fields: set[Any]) -> None:
    if len(fields) > 1:
        found = [each if isinstance(each, int) else sorted(map(str, each)) for each in fields]
        raise ValueError(f"every sample must have the same fields, but these have {found}.")
