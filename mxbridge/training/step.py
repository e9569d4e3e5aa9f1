"""One batch on its way through a symbol: what each slice gets, and what came out."""

from __future__ import annotations

import itertools
import math
from typing import Any, Mapping, Sequence

import mxnet as mx
import numpy as np
from mxnet.io import DataDesc
from mxnet.ndarray import NDArray

from ..batch import arrays
from ..batch.casting import to_ndarray
from .graph import MEAN, ROWS, Graph, batch_axis, with_rows
from .pieces import Piece, cut, merge, schedule


class Step:
    """The first ``sum(shares)`` rows of ``inputs``, ``most[i]`` at a time on device i."""

    def __init__(
        self,
        graph: Graph,
        inputs: Mapping[str, NDArray],
        shares: Sequence[int],
        most: Sequence[int],
    ) -> None:
        self.graph = graph
        self.inputs = inputs
        self.rows = sum(shares)
        self.rounds = schedule(shares, most)
        self.outputs: dict[Piece, list[NDArray]] = {}
        self.input_grads: dict[Piece, dict[str, NDArray]] = {}

    def descs(self, piece: Piece) -> list[DataDesc]:
        return with_rows(self.graph.descs, self.graph.rows if self.graph.fixed else piece.rows)

    def weight(self, piece: Piece) -> float:
        """The factor that makes a piece's gradient its part of the batch's."""
        return piece.rows / self.rows if self.graph.loss == MEAN else 1

    def load(self, piece: Piece, targets: Mapping[str, NDArray]) -> None:
        for desc in self.graph.descs:
            if desc.name in self.inputs and desc.name in targets:
                target, axis = targets[desc.name], batch_axis(desc)
                rows = cut(self.inputs[desc.name], axis, piece.start, piece.stop)
                if axis >= 0:
                    rows = arrays.repeat_rows(rows, target.shape[axis], axis)
                if np.dtype(rows.dtype).kind in "iu" and rows.dtype != target.dtype:
                    # copyto() would round without a word.
                    rows = to_ndarray(desc.name, rows, np.dtype(target.dtype), True)[0]
                _shaped(rows, target.shape).copyto(target)

    def real_rows(self, name: str, array: NDArray) -> NDArray:
        """A label without its filler, in the shape that the symbol takes if it is of that size."""
        desc = next(d for d in with_rows(self.graph.descs, self.rows) if d.name == name)
        rows = cut(array, batch_axis(desc), 0, self.rows)
        return _shaped(rows, desc.shape) if rows.size == math.prod(desc.shape) else rows

    def head(self, piece: Piece, index: int, gradient: NDArray) -> NDArray:
        """A piece's part of the gradient of the batch's output."""
        value = self.graph.outputs[index]
        if value.kind != ROWS:
            return gradient
        before, after = value.shape[: value.axis], value.shape[value.axis + 1 :]
        step = value.shape[value.axis] // self.graph.rows // value.laps
        unfolded = gradient.reshape((*before, value.laps, -1, *after))
        part = cut(unfolded, value.axis + 1, piece.start * step, piece.stop * step)
        if self.graph.fixed:
            part = _add_zeros(part, (self.graph.rows - piece.rows) * step, value.axis + 1)
        return part.reshape((*before, -1, *after))

    def merged_outputs(self, pieces: Sequence[Piece] = (), filler: int = 0) -> list[NDArray]:
        """The outputs for the real rows, followed by ``filler`` repeats."""
        parts = [(self.outputs[piece], piece.rows) for piece in pieces or sorted(self.outputs)]
        extra = []
        for outputs, rows in itertools.cycle(parts):
            if filler <= 0:
                break
            extra.append((outputs, min(rows, filler)))
            filler -= rows
        return [
            merge(
                value, self.graph.rows, [(o[i], n) for o, n in parts + extra * (value.kind == ROWS)]
            )
            for i, value in enumerate(self.graph.outputs)
        ]

    def padded_outputs(self, filler: int, merged: bool) -> list[Any]:
        if merged:
            return self.merged_outputs(filler=filler)
        outputs = [self.merged_outputs(*group) for group in self._by_device(filler)]
        return [list(each) for each in zip(*outputs)]

    def input_grad(self, desc: DataDesc, filler: int, merged: bool) -> Any:
        axis = batch_axis(desc)

        def gather(pieces: list[Piece], filler: int) -> NDArray:
            parts = [(self.input_grads[piece][desc.name], 0, piece.rows) for piece in pieces]
            if axis < 0:
                return sum(part[0] for part in parts)
            return _add_zeros(arrays.join(parts, axis), filler, axis)

        if merged:
            return gather(sorted(self.outputs), filler)
        return [gather(*group) for group in self._by_device(filler)]

    def _by_device(self, filler: int) -> list[tuple[list[Piece], int]]:
        """Each busy device's pieces. The filler goes with the last one."""
        groups = [list(g) for _, g in itertools.groupby(sorted(self.outputs), lambda p: p.device)]
        return [(group, filler if group is groups[-1] else 0) for group in groups]


def _shaped(array: NDArray, shape: tuple[int, ...]) -> NDArray:
    # A sparse array can't be reshaped, even to its own shape.
    return array if array.shape == shape else array.reshape(shape)


def _add_zeros(array: NDArray, count: int, axis: int) -> NDArray:
    if not count:
        return array
    shape = arrays.with_length(array.shape, axis, count)
    return mx.nd.concat(array, mx.nd.zeros(shape, array.context, array.dtype), dim=axis)
