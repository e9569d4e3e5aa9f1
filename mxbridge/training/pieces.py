"""Cuts a batch into slices that run one after another, and puts their results back together."""

from __future__ import annotations

import itertools
from typing import NamedTuple, Sequence

import mxnet as mx
import numpy as np

from ..batch import arrays
from .graph import CONSTANT, MEAN, ROWS, SUM, Value


class Piece(NamedTuple):
    """Rows ``start:stop`` of a batch, and the index of the device that runs them."""

    device: int
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


def schedule(shares: Sequence[int], limits: Sequence[int]) -> list[list[Piece]]:
    """Rounds in which each device runs its share, at most its limit of rows at a time."""
    stops = itertools.accumulate(shares)
    queues = [
        [Piece(device, start, min(start + most, stop)) for start in range(stop - share, stop, most)]
        for device, (share, stop, most) in enumerate(zip(shares, stops, limits))
    ]
    return [[piece for piece in turn if piece] for turn in itertools.zip_longest(*queues)]


def check_micro_batch(micro_batch: int | None) -> int | None:
    if micro_batch is None:
        return None
    if not isinstance(micro_batch, (int, np.integer)) or micro_batch is True or micro_batch < 1:
        raise ValueError(
            f"micro_batch is rows per device at a time, a positive integer, not {micro_batch!r}."
        )
    return int(micro_batch)


def cut(array: mx.nd.NDArray, axis: int, start: int, stop: int) -> mx.nd.NDArray:
    """Rows ``start:stop``; the whole array if it has no batch axis."""
    if axis < 0 or stop - start == array.shape[axis]:
        return array
    return array[start:stop] if axis == 0 else array.slice_axis(axis, start, stop)


def merge(value: Value, size: int, parts: Sequence[tuple[mx.nd.NDArray, int]]) -> mx.nd.NDArray:
    """What one run over the first ``rows`` of each ``(array, rows)`` would have given.

    ``value`` describes the array for ``size`` rows.
    """
    per_row = value.shape[value.axis] // size if value.kind == ROWS else 0
    first, rows = parts[0]
    if len(parts) == 1 and (value.kind != ROWS or first.shape[value.axis] == rows * per_row):
        return first
    if value.kind == ROWS:
        laps, step = value.laps, per_row // value.laps
        before, after = first.shape[: value.axis], first.shape[value.axis + 1 :]
        if laps == 1:
            return arrays.join([(array, 0, rows * step) for array, rows in parts], value.axis)
        unfolded = [(a.reshape((*before, laps, -1, *after)), 0, rows * step) for a, rows in parts]
        return arrays.join(unfolded, value.axis + 1).reshape((*before, -1, *after))
    if value.kind in (SUM, MEAN):
        total = sum(rows for _, rows in parts)
        weights = [rows / total if value.kind == MEAN else 1 for _, rows in parts]
        return sum(array.as_in_context(mx.cpu()) * w for (array, _), w in zip(parts, weights))
    if value.kind == CONSTANT:
        return first
    return arrays.join([(array, 0, array.shape[0]) for array, _ in parts], 0)
