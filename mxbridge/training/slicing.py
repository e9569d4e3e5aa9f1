"""Decides which device runs which rows of a symbol's batch, and how many at a time."""

from __future__ import annotations

import math
from typing import Mapping, Sequence

import mxnet as mx
from mxnet.io import DataDesc

from ..batch.placing import contexts
from ..batch.shares import fair_shares, work_loads
from .graph import Graph, count_rows, with_rows
from .pieces import check_micro_batch
from .plan import Forecast, limit_in_bytes
from .updates import Updates

_MOST_SHAPES = 256


class Slicer:
    """The user's devices and limits, with a graph and a slice size for each shape of row."""

    def __init__(
        self,
        ctx: mx.Context | Sequence[mx.Context],
        work_load_list: Sequence[float] | None,
        micro_batch: int | None,
        memory_limit: float | str | None,
    ) -> None:
        self.devices = contexts(ctx)
        self.loads = work_loads(len(self.devices), work_load_list)
        self.micro_batch = check_micro_batch(micro_batch)
        self.limit = limit_in_bytes(memory_limit, self.devices)
        self.limited = micro_batch is not None or memory_limit is not None
        self._updates = Updates()
        self._known: dict[tuple[DataDesc, ...], tuple[Graph, list[int]]] = {}

    def start_over(self, updates: Updates) -> None:
        """Forget what was planned, and leave room for these updates from now on."""
        self._updates = updates
        self._known.clear()

    def plan(
        self,
        symbol: mx.sym.Symbol,
        descs: Sequence[DataDesc],
        grad_req: Mapping[str, str],
        other_inputs: Sequence[str] = (),
        usual_rows: int = 0,
    ) -> tuple[Graph, list[int]]:
        """The graph for rows like these, and the most of them that each device runs at once."""
        key = tuple(with_rows(descs, 1))
        if key not in self._known:
            rows = max(count_rows(descs), usual_rows)
            shares = fair_shares(max(rows, len(self.loads)), self.loads)
            share = max(shares)
            most = self.micro_batch or 2**31
            sizes = [min(share, most), share, rows, count_rows(descs), self.micro_batch or rows]
            graph = Graph(symbol, descs, list(dict.fromkeys(sizes)), other_inputs)
            if graph.fixed and graph.rows > most:
                raise ValueError(
                    f"micro_batch is {most}, but the symbol takes only {graph.rows} rows at a "
                    "time. Write -1 or 0 for the batch size in its shapes."
                )
            if self.limited and (name := graph.row_numbers()):
                raise ValueError(
                    f"{name!r} holds each region's image as its number in the batch, which is "
                    "another in a slice. Use a smaller batch, without micro_batch or memory_limit."
                )
            sizes = [graph.rows if graph.fixed else most] * len(shares)
            if self.limit is not None:
                forecast = Forecast(
                    graph, self.devices, grad_req, self.limit, min(share, most), self._updates
                )
                fitting = forecast.slice_rows(sizes if graph.fixed else shares)
                sizes = list(map(min, sizes, fitting))
            if len(self._known) >= _MOST_SHAPES:
                del self._known[next(iter(self._known))]
            self._known[key] = graph, sizes
        return self._known[key]

    def shares(self, graph: Graph, rows: int) -> list[int]:
        """Rows per device. A symbol of a fixed size gets full slices, and one short one at most."""
        if not graph.fixed:
            return fair_shares(rows, self.loads)
        slices = fair_shares(math.ceil(rows / graph.rows), self.loads)
        return fill([count * graph.rows for count in slices], rows)


def fill(places: Sequence[int], rows: int) -> list[int]:
    """Rows per device when each is filled before the next."""
    return [
        min(size, rows - sum(places[:i])) for i, size in enumerate(places) if sum(places[:i]) < rows
    ]
