"""Cuts a batch's arrays for its slices, and puts the slices' results back together."""

from __future__ import annotations

from typing import Sequence

import mxnet as mx
from mxnet.ndarray import NDArray

from ..batch import arrays
from .call import CONSTANT, MEAN, SUM
from .tracing import Value


def cut(array: NDArray, axis: int, start: int, stop: int) -> NDArray:
    """Rows ``start:stop``; the whole array if it has no batch axis."""
    if axis < 0 or stop - start == arrays.shape_of(array)[axis]:
        return array
    if axis:
        return array.slice_axis(axis, start, stop)
    return array._slice(start, stop) if type(array) is NDArray else array[start:stop]


def concat(parts: Sequence[NDArray], axis: int, ctx: mx.Context) -> NDArray:
    placed = [part.as_in_context(ctx) for part in parts]
    return placed[0] if len(placed) == 1 else mx.nd.concat(*placed, dim=axis)


def add_zeros(array: NDArray, count: int, axis: int) -> NDArray:
    if not count:
        return array
    zeros = mx.nd.zeros(arrays.with_length(array.shape, axis, count), array.context, array.dtype)
    return mx.nd.concat(array, zeros, dim=axis)


def rows_of(value: Value, array: NDArray, start: int, stop: int, zeros: int = 0) -> NDArray:
    """Rows ``start:stop`` of an array that is laid out as ``value``, and then rows of zeros."""
    assert value.rows is not None
    axis, step = value.rows.axis + (value.rows.turns > 1), _step(value)
    part = add_zeros(
        cut(_unfolded(value, array), axis, start * step, stop * step), zeros * step, axis
    )
    return _folded(value, part)


def merge(value: Value, parts: Sequence[tuple[NDArray, int]], ctx: mx.Context) -> NDArray:
    """What one run over the first ``rows`` of each ``(array, rows)`` would have given."""
    if value.rows:
        axis, step = value.rows.axis + (value.rows.turns > 1), _step(value)
        kept = [cut(_unfolded(value, a), axis, 0, rows * step) for a, rows in parts if rows]
        return _folded(value, concat(kept, axis, ctx))
    if len(parts) == 1 or value.kind == CONSTANT:
        return parts[0][0].as_in_context(ctx)
    if value.kind in (SUM, MEAN):
        total = sum(rows for _, rows in parts)
        terms = [array.as_in_context(ctx) for array, _ in parts]
        if value.kind == MEAN:
            terms = [term * (rows / total) for term, (_, rows) in zip(terms, parts)]
        return mx.nd.add_n(*terms)
    return concat([array for array, _ in parts], 0, ctx)


def _step(value: Value) -> int:
    assert value.rows is not None
    return value.shape[value.rows.axis] // value.size // value.rows.turns


def _unfolded(value: Value, array: NDArray) -> NDArray:
    """With the turns on an axis of their own, if there are several."""
    assert value.rows is not None
    axis, turns = value.rows
    return (
        array.reshape((*array.shape[:axis], turns, -1, *array.shape[axis + 1 :]))
        if turns > 1
        else array
    )


def _folded(value: Value, array: NDArray) -> NDArray:
    assert value.rows is not None
    axis, turns = value.rows
    return (
        array.reshape((*array.shape[:axis], -1, *array.shape[axis + 2 :])) if turns > 1 else array
    )
