"""Finds, by trials that approach a limit from below, the cheapest way that fits one batch."""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from typing import TYPE_CHECKING, Callable, Hashable, Iterator, Mapping, NamedTuple, Sequence

import mxnet as mx

from ..slicing import gpu
from ..slicing.layout import Form, Layout, Slice
from ..slicing.rows import Held
from ..slicing.stages import Program
from .ledger import Plan
from .report import MemoryPlan, Need
from .sizes import host_bytes, show_size
from .trial import AT_MOST, CURVES, Curve, Reading, footprint, try_out

if TYPE_CHECKING:
    from .planner import Planner

# How much more Gluon takes than an executor does, in prediction and in training.
_DYNAMIC = 1.6, 1.3
# The states of a GPU's random generators, which no trial touches.
_GENERATORS = 8 << 20
_WINDOW = "kernel", "stride", "dilate", "pad"
# The GPUs on which each set of operators has run.
_WARMED_UP: set[Hashable] = set()


class Way(NamedTuple):
    """How batches of one shape run."""

    recomputes: bool
    #: Each device's slice size, or None for whole shares.
    sizes: tuple[int, ...] | None


class Search:
    """The ways for one form of a planner's batches. Trials run on ``inputs``."""

    def __init__(self, planner: Planner, form: Form, inputs: Mapping[str, Held]) -> None:
        self._account, self._replicas, self._inputs = planner.account, planner.replicas, inputs
        self._devices, self._is_train = planner.options.devices, form.is_train
        for ledger in self._account.ledgers.values():
            ledger.refresh()
        self._lay_out = functools.lru_cache(None)(functools.partial(planner.layout, form))
        self._first = planner.first_way(form)
        chooses = planner.options.recompute == "auto" and form.learns
        self._recomputing = [False, True] if chooses else [self._first.recomputes]
        layout = self._lay_out(self._first)
        self._busy = range(len(layout.shares))
        #: The most rows that each device could run at once.
        self._most = [layout.sizes_on(each)[-1] for each in self._busy]
        graph = layout.program.graph
        self._weights = sum(graph.bytes_of((graph.network.variables[n], 0)) for n in graph.weights)
        outline = [(node.op, node.inputs) for node in graph.nodes], list(graph.weights.values())
        trained = [name in layout.program.requests for name in graph.network.arguments]
        #: Checkpoints know their slice sizes by this.
        self._outline = zlib.crc32(repr((outline, trained)).encode())
        # Other numbers, such as a Reshape's, change with a bucket and show in the footprint.
        attributes = (pair for node in graph.nodes for pair in node.attrs.items())
        settings = [
            (name, text) for name, text in attributes if text.isidentifier() or name in _WINDOW
        ]
        self._variant = hash((*settings, *graph.types.values()))

    def best(self, fair: bool) -> tuple[Plan, Way] | None:
        """The whole share, then the whole share recomputed, and then the largest slices."""
        self.warm_up()
        for way, keep in itertools.product(self._ways(), (True, False)):
            layout = self._lay_out(way)
            if keep and not self._kept(layout, 0):
                continue
            self.explore(way, self._most, self._rooms(layout, fair, keep)[1][0])
            rooms, left = self._rooms(layout, fair, keep)  # Trials leave temporary space behind.
            found = self._sized(way, left) if way.sizes else way
            if all(self._fits(self._lay_out(found), d, left[d]) for d in self._busy):
                readings = [self.estimate(self._lay_out(found), d) for d in self._busy]
                spare = [rooms[d] - self._cost(r, d) for d, r in enumerate(readings)]
                keeps = [int(min(1.1 * self._kept(layout, d), 0.9 * spare[d])) for d in self._busy]
                return Plan(self._lay_out(found), readings, keeps, fair), found
        return None

    def _rooms(self, layout: Layout, fair: bool, keep: bool) -> tuple[list[float], list[float]]:
        """Each device's room, and the part of it that is for executors.

        With ``keep``, arrays between stages stay on a GPU if they leave the slices half of it.
        """
        rooms = [self._account.room(device, fair, layout.keeps) for device in self._busy]
        kept = [self._kept(layout, device) * keep for device in self._busy]
        return rooms, [room - size * (2 * size < room) for room, size in zip(rooms, kept)]

    def _kept(self, layout: Layout, device: int) -> int:
        return layout.kept_bytes(device) * gpu.is_gpu(self._devices[device])

    def warm_up(self, always: bool = False) -> None:
        """cuDNN loads its code at first use, which is no cost of the rows, but leaves less free."""
        operators = frozenset(self._lay_out(self._first).program.graph.network.operators)
        for device in self._busy if self._account.memory_limit == "auto" else [0]:
            key = (ctx := self._devices[device]), operators
            if gpu.is_gpu(ctx) and key not in _WARMED_UP and (always or not self.is_ample()):
                _WARMED_UP.add(key)
                way = Way(self._first.recomputes, None)
                if _needs_all_rows(self._lay_out(way).program):
                    way = way._replace(sizes=(1,))
                layout = self._alone(way, 1)
                # A whole stage runs on all its rows, so even one slice may not fit.
                if 2 * footprint(layout, 0, ctx).sum() > self._account.room(device, False):
                    layout = self._alone(way._replace(recomputes=self._recomputing[-1]), 1)
                self._try(layout, device, math.inf)
                self._account.ledgers[ctx].refresh()

    def _try(self, layout: Layout, device: int, room: float) -> Reading | None:
        own, ctx = self._replicas[device] if self._replicas else None, self._devices[device]
        if gpu.is_gpu(ctx):  # The trial runs beside the executors of earlier batches.
            size = self.estimate(layout, 0).total
            if size + self._account.held[ctx] > min(room, self._account.room(device, False)):
                self._account.clear()
            self._account.clear_others(size)
        return try_out(layout, ctx, own, self._inputs, self._is_train, room)

    def is_ample(self) -> bool:
        layout = self._lay_out(self._first)
        return all(self._fits(layout, d, self._account.room(d, True, True)) for d in self._busy)

    def dynamic_bytes(self, records: bool, hybridized: bool) -> float:
        """What the whole share takes in Gluon, which allocates each array as it goes."""
        self.warm_up()
        layout, room = self._lay_out(self._first), self._account.room(0, fair=False)
        self.explore(self._first, self._most, room)
        if not self._fits(layout, 0, room):
            return math.inf
        reading = self.estimate(layout, 0)
        size = _DYNAMIC[records] * max(self._cost(reading, 0), reading.footprint * records)
        # Without a graph, the engine may allocate every array before it gets to free the first.
        return max(size, reading.footprint * (not hybridized))

    def last_resort(self) -> tuple[Plan, Way]:
        """The way that needs least, if it fits: in the limit, or for "auto" in all that is free."""
        account, ctx, found = self._account, self._devices[0], []
        account.clear()
        account.clear_others(math.inf)
        free = gpu.free_bytes(ctx) if gpu.is_gpu(ctx) else host_bytes()
        for way in self._ways():
            if way.sizes or self._lay_out(way).program.trace.whole or max(self._most) == 1:
                way = way._replace(sizes=way.sizes and (1,) * len(self._devices))
                self.explore(way, [1] if way.sizes else self._most, free, always=True)
                readings = [self.estimate(self._lay_out(way), d) for d in self._busy]
                lacking = max(
                    self._cost(r, d) - account.room(d, False) for d, r in enumerate(readings)
                )
                found.append((lacking, way, readings))
        lacking, way, readings = min(found, key=lambda each: each[0])
        layout = self._lay_out(way)
        updates = sum(account.fixed(ctx)[4:6]) * (not account.updates.begun)
        stretches = account.memory_limit == "auto" and readings[0].total / 1.05 + updates < free
        if lacking <= 0 or stretches:
            for ledger in account.ledgers.values():
                ledger.limit += max(0, lacking + 1)
            return Plan(layout, readings, [0] * len(readings), False), way
        # A larger limit gives cuDNN a larger workspace.
        least = (account.limit + lacking) * 1.03 * (16 / 15 if layout.workspace else 1)
        table = MemoryPlan([self.need(layout, d, r) for d, r in enumerate(readings)])
        whole = sorted(layout.program.trace.whole)[:1]
        causes = [f"{layout.program.graph.nodes[n]} needs all rows at once.\n" for n in whole]
        raise MemoryError(
            f"A memory limit of {show_size(account.limit)} is too small. The least that works is "
            f"{math.ceil(least / 1024)}KiB ({show_size(least)}), for:\n{table}\n{''.join(causes)}"
            "Raise the limit, or shrink the batch, the model or its optimizer's state."
        )

    def need(self, layout: Layout, device: int, reading: Reading) -> Need:
        """A column of the report. Other models under the limit count as parameters."""
        ctx = self._devices[device]
        fixed, ledger = self._account.fixed(ctx), self._account.ledgers[ctx]
        others = sum(each.fixed(ctx).total for each in ledger.accounts) - fixed.total
        shared = reading.own - reading.private
        return fixed._replace(
            rows=max(layout.sizes_on(device), default=0),
            parameters=fixed.parameters + others,
            activations=shared + int(sum(self._account.recorded.values())),
            scratch=int(self._cost(reading, device)) - shared + ledger.overhead,
        )

    def estimate(self, layout: Layout, device: int) -> Reading:
        """What a device's executors are expected to take. Without trials, an upper bound."""
        curve = self._curve(layout)
        size = int(footprint(layout, device, self._devices[device]).sum())
        draws = gpu.is_gpu(self._devices[device]) and any(s.draws for s in layout.program.stages)
        unseen = layout.workspace + _GENERATORS * draws
        if not curve.readings:
            return Reading(size, self._bound(size), size, unseen)
        _, own, private, lasting, on_host = curve.estimate(size)
        # A shorter last slice has executors too, which share only the activations.
        rows = layout.sizes_on(device)
        rest = sum(curve.estimate(size * n // rows[-1]).private for n in rows[:-1])
        more = unseen - min(layout.workspace, lasting)
        return Reading(size, own + rest, private + rest, lasting + more, on_host)

    def _fits(self, layout: Layout, device: int, room: float) -> bool:
        """Beyond the trials, it must fit with much to spare."""
        reading, top = self.estimate(layout, device), self._curve(layout).top
        spare = 1 if reading.footprint <= top else 1.5 if reading.footprint <= 8 * top else 4
        return self._cost(reading, device) * spare <= room

    def explore(self, way: Way, most: Sequence[int], room: float, always: bool = False) -> None:
        """Try more and more rows, up to the most, or to those that are expected to fill the room.

        ``always`` asks for the readings even where they can't change the choice.
        """
        high, ctx = max(most), self._devices[0]
        at = functools.lru_cache(None)(functools.partial(self._alone, way))
        size = functools.lru_cache(None)(lambda rows: int(footprint(at(rows), 0, ctx).sum()))
        program, curve = at(high).program, self._curve(at(high))
        there = self._account.ledgers[ctx].temporary  # It is no part of the room.

        def expected(rows: int) -> int:
            reading = curve.estimate(size(rows))
            return reading.total - min(reading.lasting, there) + self._on_host(reading, 0)

        low = high if program.direct and _needs_all_rows(program) else 1
        while high >= low and (always or not self._fits(at(high), 0, room)):
            if curve.readings:
                rows = largest_where(
                    lambda n: size(n) <= 4 * curve.top and expected(n) <= room, low, high
                )
                hopeless = not way.sizes and curve.estimate(size(high), True).total > 1.5 * room
                near = rows < high and size(rows) < 1.15 * curve.top and expected(rows) <= room
                if curve.has(size(rows)) or near or (hopeless and not always):
                    return
            else:
                rows = largest_where(
                    lambda n: self._bound(size(n)) <= room, low, max(low, high // 4)
                )
            if reading := self._try(at(rows), 0, room):
                curve.add(self._with_temporary(reading))
            else:
                high = rows * 3 // 4

    def _with_temporary(self, reading: Reading) -> Reading:
        """A trial on a GPU shows only by how much it has grown the process's temporary space."""
        ledger = self._account.ledgers[self._devices[0]]
        if not gpu.is_gpu(ledger.ctx):
            return reading
        ledger.temporary += reading.lasting
        return reading._replace(lasting=ledger.temporary)

    def _ways(self) -> Iterator[Way]:
        first, count = self._first, len(self._devices)
        yield from (Way(each, None) for each in self._recomputing if first.sizes is None)
        yield from (Way(each, (max(self._most),) * count) for each in self._recomputing)

    def _sized(self, way: Way, rooms: Sequence[float]) -> Way:
        """With the slices that fit each device. A resumed job keeps those that it had."""
        layout = self._lay_out(way)
        shapes = [desc.shape for desc in layout.program.graph.descs]
        key = repr((self._outline, shapes, layout.shares[-1].stop, way.recomputes, self._is_train))
        earlier = self._account.slices.get(key, [0] * len(rooms))
        sizes = [self._size(way, device, rooms[device], earlier[device]) for device in self._busy]
        self._account.slices[key] = sizes
        return way._replace(sizes=(*sizes, *[1] * (len(self._devices) - len(sizes))))

    def _size(self, way: Way, device: int, room: float, earlier: int) -> int:
        def fits(layout: Layout, device: int) -> bool:
            return self._fits(layout, device, room)

        def layout_of(rows: int) -> Layout:
            return self._lay_out(way._replace(sizes=(rows,) * len(self._devices)))

        most, share = self._most[device], self._lay_out(way).shares[device].rows
        alike = len(self._lay_out(way).spans) > 1 or not device
        best = largest_where(
            lambda n: fits(self._alone(way, n), 0) if alike else fits(layout_of(n), device), 1, most
        )
        divisors = [rows for rows in range(best, int(0.7 * best), -1) if share % rows == 0]
        even = [math.ceil(share / count) for count in range(math.ceil(share / best), share + 1)]
        sizes = [*[most] * (best == most), *divisors, *dict.fromkeys(even)]
        # Smaller slices that fit in the arrays of another bucket save binding both again and again.
        sharing = (
            n for n in sizes if 2 * n >= best and self._account.misfit(layout_of(n), device) < 0.02
        )
        ordered = [
            *[earlier] * (0 < earlier <= most),
            *(sharing if self._account.held else ()),
            *sizes,
        ]
        return next((rows for rows in ordered if fits(layout_of(rows), device)), 1)

    def _alone(self, way: Way, rows: int) -> Layout:
        """One slice on one device. Whole stages get repeats of its rows."""
        layout = self._lay_out(way._replace(sizes=way.sizes and (rows,) * len(self._devices)))
        whole = not layout.direct and any(stage.whole for stage in layout.program.stages)
        span, one = layout.filled or max(each.rows for each in layout.spans), (Slice(0, 0, rows),)
        return layout._replace(
            shares=one, spans=one, slices=one, means_over=(rows,), filled=span * whole, alone=True
        )

    def _curve(self, layout: Layout) -> Curve:
        device_type, error = self._devices[0].device_type, gpu.PAGE * gpu.is_gpu(self._devices[0])
        way = layout.kind, layout.workspace, self._is_train, device_type
        return CURVES.setdefault((self._outline, self._variant, way), Curve(error))

    def _bound(self, size: int) -> int:
        return AT_MOST * size + 4 * self._weights

    def _cost(self, reading: Reading, device: int) -> float:
        """A reading's bytes on one device, less the temporary space that is there already."""
        there = min(reading.lasting, self._account.ledgers[self._devices[device]].temporary)
        return reading.total + self._on_host(reading, device) - there

    def _on_host(self, reading: Reading, device: int) -> int:
        """A CPU context's temporary space counts on ``cpu(0)``, and against the host's memory."""
        counts = self._devices[device] == mx.cpu(0) or self._account.memory_limit == "auto"
        return reading.on_host * counts


def _needs_all_rows(program: Program) -> bool:
    """Whether the uncut graph may fail on fewer rows than a share has."""
    return bool(program.trace.whole) or not program.shapes_for(1)


def largest_where(holds: Callable[[int], bool], low: int, high: int) -> int:
    """The largest number up to ``high`` for which it holds, or else ``low``."""
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if holds(middle) else (low, middle - 1)
    return low
