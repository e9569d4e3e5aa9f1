"""What a step has computed, in the forms that a module's callers ask for."""

from __future__ import annotations

import itertools
from typing import Sequence

import mxnet as mx
from mxnet.ndarray import NDArray

from ..batch import arrays
from .call import SUM, WHOLE
from .joining import concat, cut, merge, rows_of
from .layout import Layout, Slice
from .tracing import Value


class Results:
    """The outputs of each run of the trunk and of the head. The first ``rows`` rows are real.

    ``apart`` keeps each device's value of an output without rows, as stock Module does.
    """

    def __init__(self, layout: Layout, rows: int, apart: bool) -> None:
        self._layout, self._program, self.rows, self._apart = layout, layout.program, rows, apart
        self.trunk: dict[Slice, list[NDArray]] = {}
        self.head: dict[Slice, list[NDArray]] = {}

    def move_to_host(self) -> None:
        """At once, since a queued copy would keep the executors' memory until some time later."""
        for rows, outputs in self.trunk.items() if self._layout.direct else ():
            self.trunk[rows] = [
                each if 0 in each.shape else arrays.join([(each, 0, len(each))], 0)
                for each in outputs
            ]

    def value(self, index: int) -> Value:
        return self._program.value(*self._program.places[index])

    def whole(self, index: int, ctx: mx.Context | None, filler: int = 0) -> NDArray:
        """For the real rows and ``filler`` repeats. Without ``ctx``, it is where it begins."""
        return self._merged(index, self._runs(index), ctx, filler)

    def per_device(self, index: int, ctx: mx.Context | None, filler: int = 0) -> list[NDArray]:
        """The same for each device that has real rows. The filler goes with the last one."""
        groups = self._by_device(self._runs(index))
        return [self._merged(index, g, ctx, filler * (g is groups[-1])) for g in groups]

    def for_metric(self) -> list[tuple[Slice, list[NDArray]]]:
        """Each device's real rows with their outputs; or all of them, if an output can't be cut."""
        layout, indices = self._layout, range(len(self._program.places))
        shares = [s._replace(stop=min(s.stop, self.rows)) for s in layout.shares.ranges]
        shares = [share for share in shares if share.rows > 0]
        one_head = len(layout.spans) == 1
        if (
            len(shares) == 1
            or one_head
            or not (self._apart or all(self.value(i).rows for i in indices))
        ):
            return [(Slice(0, 0, self.rows), [self.whole(index, None) for index in indices])]
        return list(zip(shares, map(list, zip(*(self.per_device(i, None) for i in indices)))))

    def border(self, place: int, span: Slice) -> NDArray:
        """One of the trunk's outputs, for all the rows of a run of the head."""
        runs = [
            (r, out) for r, out in sorted(self.trunk.items()) if span.start <= r.start < span.stop
        ]
        parts = [(outputs[place], rows.rows) for rows, outputs in runs]
        return merge(self._program.value(False, place), parts, mx.cpu())

    def gradient(self, index: int, whole: NDArray, rows: Slice) -> NDArray:
        """A run's part of the gradient of an output."""
        runs = self._layout.spans if self._program.places[index][0] else self._layout.slices
        if len(runs) == 1 and whole.shape[:1] == (rows.rows,) and rows.rows == self.rows:
            return whole
        value = self.value(index)
        if value.rows:
            stop = min(rows.stop, self.rows)
            if stop <= rows.start:
                return rows_of(value, whole, 0, 1, rows.rows - 1) * 0
            return rows_of(value, whole, rows.start, stop, rows.stop - stop)
        if value.kind == WHOLE or (self._apart and whole.shape != value.shape):
            place, count = runs.index(rows), len(runs)
            if value.kind != WHOLE:
                place, count = rows.device, len(self._layout.shares.counts)
            length = whole.shape[0] // count
            whole = cut(whole, 0, place * length, (place + 1) * length)
        return whole if value.kind in (SUM, WHOLE) else whole * rows.weight

    def _runs(self, index: int) -> list[tuple[Slice, NDArray]]:
        in_head, place = self._program.places[index]
        runs = self.head if in_head else self.trunk
        return [(rows, runs[rows][place]) for rows in sorted(runs) if rows.start < self.rows]

    def _by_device(self, runs: list[tuple[Slice, NDArray]]) -> list[list[tuple[Slice, NDArray]]]:
        return [list(own) for _, own in itertools.groupby(runs, lambda run: run[0].device)]

    def _merged(
        self, index: int, runs: Sequence[tuple[Slice, NDArray]], ctx: mx.Context | None, filler: int
    ) -> NDArray:
        (rows, first), several = runs[0], runs[0][0].device != runs[-1][0].device
        if len(runs) == 1 and not filler and rows.stop <= self.rows:
            return first if ctx is None else first.as_in_context(ctx)
        value, ctx = self.value(index), ctx or first.context
        if self._apart and several and not value.rows:
            return concat(self.per_device(index, ctx), 0, ctx)
        parts = [(array, min(rows.stop, self.rows) - rows.start) for rows, array in runs]
        for array, count in itertools.cycle(parts[:] if value.rows else ()):
            if filler <= 0:
                break
            parts.append((array, min(count, filler)))
            filler -= count
        return merge(value, parts, ctx)
