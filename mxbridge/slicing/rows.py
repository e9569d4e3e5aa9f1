"""Arrays that a step writes and reads a few rows at a time."""

from __future__ import annotations

import math
from typing import Callable, Sequence

import mxnet as mx
from mxnet.ndarray import NDArray

from ..batch.arrays import with_length
from .layout import Slice
from .network import Shape
from .rules import CONSTANT, MEAN, Rows
from .tracing import Value


def take(array: NDArray, rows: Rows, count: int, start: int, stop: int) -> NDArray:
    """Rows ``start:stop`` of an array that has ``count``. Along axis 0, that is a view."""
    if stop - start == count:
        return array
    shape = array.shape
    step = shape[rows.axis] // count
    if rows == (0, 1):
        dense = type(array) is NDArray
        return array._slice(start * step, stop * step) if dense else array[start:stop]
    part = _by_row(array, rows, count).slice_axis(1, start, stop)
    return part.reshape(with_length(shape, rows.axis, step * (stop - start)))


def join(parts: Sequence[tuple[NDArray, int]], rows: Rows, ctx: mx.Context) -> NDArray:
    """One array on ``ctx`` from each ``(array, number of rows)``."""
    arrays = [array.as_in_context(ctx) for array, _ in parts]
    if len(arrays) == 1:
        return arrays[0]
    if rows.turns == 1:
        return mx.nd.concat(*arrays, dim=rows.axis)
    by_row = [_by_row(array, rows, count) for array, (_, count) in zip(arrays, parts)]
    return mx.nd.concat(*by_row, dim=1).reshape(with_length(arrays[0].shape, rows.axis, -1))


def filled(array: NDArray, rows: Rows, count: int, size: int, zeros: bool = False) -> NDArray:
    """An array of ``count`` rows with ``size``: its own rows over and over, or zeros after them."""
    more = mx.nd.zeros_like(array) if zeros and size > count else array
    counts = [min(count, size - start) for start in range(count, size, count)]
    parts = [(array, count), *((take(more, rows, count, 0, n), n) for n in counts)]
    return join(parts, rows, array.context)


def _by_row(array: NDArray, rows: Rows, count: int) -> NDArray:
    return array.reshape((math.prod(array.shape[: rows.axis]) * rows.turns, count, -1))


class Held:
    """One array of a step, or its gradient, in parts that each cover a range of the batch's rows.

    An array without rows has a part for each span.
    """

    def __init__(self, rows: Rows | None, parts: Sequence[tuple[Slice, NDArray]] = ()) -> None:
        self.rows, self.parts = rows, dict(parts)

    def read(self, wanted: Slice) -> NDArray:
        """These rows, where they lie. Rows from several parts are joined on the host."""
        if wanted in self.parts:
            return self.parts[wanted]
        pieces = []
        for own, array in self.parts.items():
            start, stop = max(wanted.start, own.start), min(wanted.stop, own.stop)
            if start < stop and self.rows is None:
                return array
            if start < stop and self.rows:
                part = take(array, self.rows, own.rows, start - own.start, stop - own.start)
                pieces.append((start, part, stop - start))
        assert self.rows is not None
        parts = [piece[1:] for piece in sorted(pieces, key=lambda piece: piece[0])]
        return parts[0][0] if len(parts) == 1 else join(parts, self.rows, mx.cpu())

    def write(
        self,
        value: Value,
        run: Slice,
        within: Slice,
        array: NDArray,
        allocate: Callable[[Shape], NDArray],
    ) -> None:
        """Copy a run's result. ``within`` is its share, or for a value without rows its span."""
        if self.rows == (0, 1):
            if within not in self.parts:
                self.parts[within] = allocate(value.shape_for(within.rows))
            array.copyto(self.read(run))
        elif self.rows:
            self.parts[run] = array.copyto(mx.cpu())
        elif within not in self.parts or value.kind != CONSTANT:
            term = array.copyto(mx.cpu())
            if value.kind == MEAN and run != within:
                term *= run.rows / within.rows
            self.parts[within] = self.parts[within] + term if within in self.parts else term
