"""What each device will need, and how many rows fit a limit."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass
from typing import Any, Mapping, NamedTuple, Sequence

import mxnet as mx
import numpy as np

from ..batch.placing import contexts
from ..batch.shares import fair_shares, work_loads
from . import trial
from .graph import Graph, as_descs, check_symbol, count_rows, with_rows
from .pieces import check_micro_batch
from .updates import Updates

_UNITS = {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12}
_UNITS.update(kib=2**10, mib=2**20, gib=2**30, tib=2**40)
# Room for the profiler's rounding, and for sizes between and beyond those of the trials.
_MARGIN = 1.05


class Need(NamedTuple):
    """One device's bytes while it runs ``rows`` rows at a time."""

    ctx: mx.Context
    rows: int
    parameters: int
    gradients: int
    optimizer_state: int
    kvstore: int
    activations: int
    scratch: int

    @property
    def total(self) -> int:
        return sum(self[2:])


@dataclass(frozen=True, repr=False)
class MemoryPlan:
    """The answer of :func:`plan_memory`. Printing it gives a table."""

    devices: list[Need]
    limit: int | None = None
    #: The largest batch that runs within the limit without slices.
    largest_batch: int | None = None

    @property
    def fits(self) -> bool:
        return self.limit is None or all(need.total <= self.limit for need in self.devices)

    def __repr__(self) -> str:
        table = [["", *(str(need.ctx) for need in self.devices)]]
        table.append(["rows at a time", *(str(need.rows) for need in self.devices)])
        for name in (*Need._fields[2:], "total"):
            sizes = [_size(getattr(need, name)) for need in self.devices]
            table.append([name.replace("_", " "), *sizes])
        lines = [row[0].ljust(15) + "".join(cell.rjust(13) for cell in row[1:]) for row in table]
        if self.limit is not None:
            lines.append(
                f"{'Fits' if self.fits else 'Does not fit'} in {_size(self.limit)} per device."
            )
        if self.largest_batch is not None:
            lines.append(f"The largest batch that fits at once has {self.largest_batch} rows.")
        return "\n".join(lines)


def _size(count: float) -> str:
    power = min(4, int(math.log2(max(count, 1))) // 10)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count:.0f} B"


def limit_in_bytes(limit: float | str | None, devices: Sequence[mx.Context]) -> int | None:
    if limit is None:
        return None
    if limit == "auto":
        if any(ctx.device_type != "gpu" for ctx in devices):
            raise ValueError(
                f"memory_limit='auto' reads what GPUs have free, but the devices are {devices}. "
                "Give a size, such as '6GiB'."
            )
        # The rest is for cuDNN's handles and the allocator's rounding.
        return int(0.9 * min(mx.context.gpu_memory_info(ctx.device_id)[0] for ctx in devices))
    match = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d+)?)\s*([kmgt]i?b|b)?\s*", str(limit).lower())
    count = int(float(match[1]) * _UNITS[match[2] or "b"]) if match else 0
    if count < 1:
        raise ValueError(
            "memory_limit is a positive number of bytes per device, a size such as '6GiB' or "
            f"'500MB', or 'auto', not {limit!r}."
        )
    return count


class Forecast:
    """Each device's memory as a function of its rows, from trials of up to ``rows`` rows."""

    def __init__(
        self,
        graph: Graph,
        devices: Sequence[mx.Context],
        grad_req: Mapping[str, str],
        limit: int | None,
        rows: int,
        updates: Updates,
    ) -> None:
        self.graph, self.devices, self.limit = graph, devices, limit
        symbol = graph.symbol
        types = {d.name: np.dtype(d.dtype) for d in graph.descs}
        args, _, aux = symbol.infer_type_partial(**types)
        names = symbol.list_arguments() + symbol.list_auxiliary_states()
        types = {name: np.dtype(kind or "float32") for name, kind in zip(names, args + aux)}
        sizes = {n: math.prod(shape) * types[n].itemsize for n, shape in graph.weights.items()}
        trained = {name: n for name, n in sizes.items() if grad_req.get(name, "null") != "null"}

        self._weights = sum(sizes.values()), sum(trained.values())
        typed = [(size, types[name]) for name, size in trained.items()]
        self._updates = {ctx: updates.costs(typed, len(devices), ctx) for ctx in devices}

        room = (limit or math.inf) - sum(self._weights)
        self._first = first = graph.rows if graph.fixed else 1
        descs = with_rows(graph.descs, first)
        inputs = sum(math.prod(d.shape) * types[d.name].itemsize for d in descs)
        self._readings = [trial.Reading(first, inputs, 0, 0)]
        if inputs < room:
            gpu = next((ctx.device_id for ctx in devices if ctx.device_type == "gpu"), None)
            # Past the weights' own scratch, growth is linear; but cuDNN's workspace keeps changing.
            enough = max(
                2 * self._weights[0], 64 << 20, room / 4 if limit and gpu is not None else 0
            )
            self._readings = trial.in_child(
                trial.measure_rows,
                symbol=symbol.tojson(),
                inputs=[(d.name, d.shape, types[d.name].name, d.layout) for d in descs],
                shapes=graph.weights,
                types={name: types[name].name for name in symbol.list_arguments()},
                grad_req=dict(grad_req),
                gpu=gpu,
                last=first if graph.fixed else rows,
                room=room,
                enough=enough,
            )

    def need(self, ctx: mx.Context, rows: int) -> Need:
        points = [trial.Reading(0, 0, 0, 0), *self._readings]
        high = next((point for point in points[1:] if point.rows >= rows), points[-1])
        # Two close readings would give a poor slope for going beyond them.
        below = high.rows - 1 if rows <= high.rows else high.rows // 2
        low = [point for point in points if point.rows <= below][-1]
        along = (rows - low.rows) / (high.rows - low.rows)
        activations, scratch, host = (a + max(0, b - a) * along for a, b in zip(low[1:], high[1:]))
        if ctx == mx.cpu(0):
            # Each new executor takes the next of these buffers, and none ever shrinks.
            scratch += host * int(os.environ.get("MXNET_CPU_TEMP_COPY", 4))
        scratch += (activations + scratch) * (_MARGIN - 1)
        return Need(ctx, rows, *self._weights, *self._updates[ctx], int(activations), int(scratch))

    def largest_shares(self) -> list[int]:
        """The most rows that each device can run at once; 0 where there is no such number."""
        shares = []
        for ctx in self.devices:
            low, high = 0, self._first if self.graph.fixed else 2**31
            while low < high:
                middle = (low + high + 1) // 2
                fits = self.need(ctx, middle).total <= (self.limit or math.inf)
                low, high = (middle, high) if fits else (low, middle - 1)
            shares.append(low if low >= self._first else 0)
        return shares

    def slice_rows(self, shares: Sequence[int]) -> list[int]:
        """For each device's share, the size of a few even slices that fit."""
        largest = self.largest_shares()
        if not all(largest):
            least = MemoryPlan([self.need(ctx, self._first) for ctx in self.devices], self.limit)
            raise MemoryError(
                f"memory_limit is too small for even {self._first} row(s) per device, which need "
                f"at least:\n{least}\nRaise the limit, shrink the model or its optimizer's state, "
                "or save activations with mxbridge.recompute."
            )
        return list(map(_even_size, shares, largest))


def _even_size(share: int, most: int) -> int:
    if most >= share:
        return most
    # Slices of two sizes need two executors in every step, so a slightly smaller divisor wins.
    divisors = (size for size in range(most, int(0.7 * most), -1) if share % size == 0)
    return next(divisors, math.ceil(share / math.ceil(share / most)))


def plan_memory(
    symbol: mx.sym.Symbol,
    data_shapes: Any,
    label_shapes: Any = None,
    *,
    ctx: mx.Context | Sequence[mx.Context] | None = None,
    work_load_list: Sequence[float] | None = None,
    optimizer: str | mx.optimizer.Optimizer = "sgd",
    optimizer_params: Any = (),
    kvstore: Any = "local",
    fixed_param_names: Sequence[str] = (),
    for_training: bool = True,
    micro_batch: int | None = None,
    memory_limit: float | str | None = None,
) -> MemoryPlan:
    """What each device will need to train ``symbol``, found without allocating it here.

    :param data_shapes: The whole batch's inputs: ``provide_data``, or a dict of shapes by name.
    :param label_shapes: Likewise. By default, arguments whose names end in ``label``.
    :param micro_batch: Plan for slices of this many rows instead of each device's whole share.
    :param memory_limit: Gives the plan its ``fits`` and ``largest_batch``.

    The other arguments are those of :class:`Module` and its ``fit``; ``ctx`` is ``context``.
    """
    check_symbol(symbol)
    devices = contexts(mx.cpu() if ctx is None else ctx)
    loads = work_loads(len(devices), work_load_list)
    limit = limit_in_bytes(memory_limit, devices)
    descs = as_descs(data_shapes) + as_descs(label_shapes)
    given = [d.name for d in descs]
    rows = count_rows(descs)
    shares = fair_shares(rows, loads)
    most = min(max(shares), check_micro_batch(micro_batch) or rows)
    labels = [n for n in symbol.list_arguments() if n.endswith("label") and n not in given]
    graph = Graph(symbol, descs, [most, max(shares), rows], labels)

    trained = set(graph.weights) - set(fixed_param_names) if for_training else set()
    request = "add" if micro_batch or limit else "write"
    grad_req = {name: request if name in trained else "null" for name in symbol.list_arguments()}
    if isinstance(optimizer, str):
        optimizer = mx.optimizer.create(optimizer, **dict(optimizer_params))
    updates = Updates.of_module(optimizer, kvstore, len(devices), graph.weights.values())
    forecast = Forecast(graph, devices, grad_req, limit, 2**31 if limit else most, updates)
    sizes = [graph.rows if graph.fixed else min(share, most) for share in shares]
    needs = [forecast.need(device, size) for device, size in zip(devices, sizes + [0] * len(loads))]
    if limit is None:
        return MemoryPlan(needs)
    room = forecast.largest_shares()
    bound = min((rows + 1) * sum(loads) / load for rows, load in zip(room, loads))
    largest = int(bound) + len(loads) if all(room) else 0
    while any(share > rows for share, rows in zip(fair_shares(largest, loads), room)):
        largest -= 1
    return MemoryPlan(needs, limit, largest)
