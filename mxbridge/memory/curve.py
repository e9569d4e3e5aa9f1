"""One executor's memory as a function of its rows, from trials that approach a limit from below."""

from __future__ import annotations

import math
from typing import Callable, Dict

import mxnet as mx

from ..slicing.parts import Part
from . import gpu
from .meters import Meter, measured
from .trial import Reading, Trial

Readings = Dict[int, Reading]
# Room for the profiler's rounding, for a metric's arrays, and for sizes between the trials'.
_MARGIN = 1.05
# On a GPU, a size that hasn't run may be rounded otherwise than expected.
_UNTRIED_MARGIN = 1.12
_MOST_ROWS = 1 << 16


def largest_where(holds: Callable[[int], bool], low: int, high: int) -> int:
    """The largest number up to ``high`` for which it holds, or else ``low``."""
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if holds(middle) else (low, middle - 1)
    return low


class Curve:
    """``takes`` says which numbers of rows can run. ``kept`` is shared by all of a job's curves.

    It holds the bytes that trials have left on a GPU for good, since temporary space never shrinks.
    """

    def __init__(
        self,
        part: Part,
        trial: Trial,
        takes: Callable[[int], bool],
        first: int,
        kept: dict[mx.Context, int],
        readings: Readings,
    ) -> None:
        self._part, self.trial, self._takes, self.first, self._kept = (
            part,
            trial,
            takes,
            first,
            kept,
        )
        self._readings = readings
        self._ctx = mx.cpu()

    def explore(self, ctx: mx.Context, room: float, wanted: int) -> None:
        """Run more and more rows: up to ``wanted``, or to those expected to fill ``room`` bytes."""
        self._ctx = ctx
        if gpu.is_gpu(ctx) and room == math.inf:
            gpu.empty_pool(ctx)
            room = gpu.free_bytes(ctx) / 4
        self._run(room, lambda: self._next(room, wanted))

    def confirm(self, rows: int, room: float) -> None:
        if rows not in self._readings and self._takes(rows):
            self._run(room, lambda: 0 if rows in self._readings else rows)

    def estimate(self, rows: int) -> Reading:
        """Memory is convex in the rows, so a line between two readings errs on the safe side."""
        points = [Reading(0, 0), *sorted(self._readings.values())]
        high = next((point for point in points[1:] if point.rows >= rows), points[-1])
        # Two close readings would give a poor slope for going beyond them.
        below = high.rows - 1 if rows <= high.rows else high.rows // 2
        low = [point for point in points if point.rows <= below][-1]
        along = (rows - low.rows) / (high.rows - low.rows)

        def line(start: float, stop: float) -> float:
            return start + max(0, stop - start) * along

        total = line(low.total, high.total) * _MARGIN
        if gpu.is_gpu(self._ctx) and rows != high.rows:
            exact = [point.total / self._rounding(point.rows) for point in (low, high)]
            total = line(*exact) * self._rounding(rows) * _UNTRIED_MARGIN
            total = min(total, high.total * _MARGIN) if rows < high.rows else total
        shared = min(total, high.shared * rows / high.rows)
        return Reading(rows, int(total), int(shared), max(point.on_host for point in points))

    def largest(self, room: float, most: int) -> int:
        """The most rows, up to ``most``, that are expected to fit; 0 if there are none."""
        found = largest_where(lambda rows: self.estimate(rows).total <= room, self.first - 1, most)
        return found if found >= self.first else 0

    def _next(self, room: float, wanted: int) -> int:
        if not self._readings:
            return self.first
        top, on_gpu = max(self._readings.values()), gpu.is_gpu(self._ctx)
        # A CPU's trials take long, and past the weights' own scratch the growth is linear.
        weights = sum(map(math.prod, self._part.graph.weights.values())) * 4
        if not on_gpu and len(self._readings) > 1 and top.total > max(2 * weights, 64 << 20):
            return 0
        rows = self.largest(room, min(wanted, _MOST_ROWS, top.rows * (8 if on_gpu else 4)))
        return rows if rows >= 1.5 * top.rows and self._takes(rows) else 0

    def _run(self, room: float, choose: Callable[[], int]) -> None:
        def work(meter: Meter, ctx: mx.Context) -> Readings:
            with self.trial.replica_on(ctx) as replica:
                start, kept = meter.held(), self._kept.get(ctx, 0)
                host = meter.on_host()
                while rows := choose():
                    left = max(0, meter.held() - start) + kept
                    reading = self.trial.read(meter, replica, rows, room)
                    self._readings[rows] = reading._replace(
                        total=reading.total + left, on_host=meter.on_host() - host
                    )
                self._kept[ctx] = max(0, meter.held() - start) + kept
            return self._readings

        if choose():
            self._readings.update(measured(self._ctx, work))

    def _rounding(self, rows: int) -> float:
        """By what factor the pool is expected to enlarge the activations of this many rows."""
        graph = self._part.graph
        sizes = [max(1, size * rows // graph.rows) for size in self._part.activation_bytes]
        return (
            sum(gpu.taken(size, self._ctx) for size in sizes) / sum(sizes) if rows and sizes else 1
        )
