"""Finds how a batch can run within a limit: whole, recomputed, or in slices of which size."""

from __future__ import annotations

import math
import os
from typing import Mapping, NamedTuple, Sequence

import mxnet as mx

from ..slicing.binding import Tune
from ..slicing.layout import Layout, Shares, lay_out
from ..slicing.network import describe
from ..slicing.parts import Part, Program, Programs
from ..slicing.shapes import Shape, with_rows
from . import gpu
from .curve import Curve
from .recompute import mark
from .report import MemoryPlan, Need
from .sizes import show_size
from .trial import Model, Reading, Trial
from .updates import Updates, Weight


def tuning(recomputes: bool, workspace: int) -> Tune:
    def tune(symbol: mx.sym.Symbol, shapes: Mapping[str, Shape]) -> mx.sym.Symbol:
        symbol = mark(symbol, shapes) if recomputes else symbol
        return gpu.with_workspace(symbol, workspace) if workspace else symbol

    return tune


class Fit(NamedTuple):
    """One way to run a graph, and what each device has left for the trunk that way."""

    recomputes: bool
    trunk: Curve | None
    #: What each device needs without the trunk.
    bases: list[Need]
    rooms: list[float]
    #: The most rows that each device can run at once.
    largest: list[int]
    #: Of each device's base, what goes when the executors do.
    heads: list[int]

    def need(self, device: int, rows: int) -> Need:
        base = self.bases[device]._replace(rows=rows)
        return _with(base, self.trunk.estimate(rows)) if self.trunk and rows else base

    def slice_rows(self, device: int, share: int, wanted: int) -> int:
        """The size of a few slices that fit beside their remainder: ``wanted``, if it does."""
        most = min(wanted, self.largest[device])
        if most >= share:
            return most
        divisors = [size for size in range(most, int(0.7 * most), -1) if share % size == 0]
        even = [math.ceil(share / count) for count in range(math.ceil(share / most), share + 1)]
        sizes = [*[most] * (most == wanted), *divisors, *even]
        return next((s for s in sizes if self.trunk_bytes(share, s) <= self.rooms[device]), 1)

    def trunk_bytes(self, share: int, size: int) -> int:
        """A shorter last slice has an executor too, which shares only the activations."""
        if self.trunk is None:
            return 0
        total = self.trunk.estimate(min(share, size)).total
        if share > size and share % size:
            rest = self.trunk.estimate(share % size)
            total += rest.total - rest.shared
        return total


class Forecast:
    """The needs of one graph, on devices that update its weights as ``updates`` says."""

    def __init__(
        self,
        programs: Programs,
        devices: Sequence[mx.Context],
        model: Model,
        limit: int | None,
        kept: dict[mx.Context, int],
    ) -> None:
        self.programs, self.devices, self.model, self.limit = programs, devices, model, limit
        self.updates, self._kept, graph = Updates(), kept, programs.graph
        #: What other models under the same limit need on each device.
        self.others: dict[mx.Context, int] = {}
        self.on_gpu = any(map(gpu.is_gpu, devices))
        bounded = limit and self.on_gpu and gpu.convolves(graph.network)
        self.workspace = gpu.workspace_for(limit or 0) if bounded else 0
        self._weights = []
        for name in graph.weights:
            entry, trained = (graph.network.variables[name], 0), model.requests.get(name, "null")
            self._weights.append(
                Weight(name, graph.weights[name], graph.types[entry], trained != "null")
            )
        self._curves: dict[tuple[Part, bool, int], Curve] = {}

    def base(self, ctx: mx.Context) -> Need:
        """What a device needs before any executor."""
        auxiliary = set(self.programs.graph.network.auxiliary)
        weights = sum(gpu.taken(weight.size, ctx) for weight in self._weights)
        gradients = sum(gpu.taken(weight.size, ctx) for weight in self._weights if weight.trained)
        updated = [weight for weight in self._weights if weight.name not in auxiliary]
        held = [a for own in self.model.replicas if own.ctx == ctx for a in own.states.values()]
        states = sum(gpu.taken(array.size * array.dtype().itemsize, ctx) for array in held)
        whole = self.programs.whole.trunk
        scratch = self.workspace + gpu.SUNDRIES + gpu.RANDOM_STATES * bool(whole and whole.draws)
        costs = self.updates.costs(updated, self.devices, ctx)
        return Need(
            ctx,
            0,
            weights + self.others.get(ctx, 0),
            gradients,
            *costs,
            states,
            scratch * gpu.is_gpu(ctx),
        )

    def choose(
        self, shares: Shares, wanted: int, scope: str, options: Sequence[bool]
    ) -> tuple[Fit, list[int]]:
        """The best way that fits, and its slices' sizes. ``options`` says whether to recompute."""
        count, graph = len(self.devices), self.programs.graph
        wanted = min(wanted, gpu.most_rows(graph)) if self.on_gpu else wanted
        large = lay_out(self.programs, shares, [wanted] * count, scope)
        sizes = [each.rows for each in large.rounds[0]]
        small = self.smallest(shares, scope)

        def fits(fit: Fit) -> bool:
            return all(size <= most for size, most in zip(sizes, fit.largest))

        for recomputes in options:
            # What has a head can't be tried on fewer rows, so its two parts go first.
            exact = small.program is not large.program and not large.spans
            if exact and not fits(self.fit(small, recomputes, max(sizes))):
                continue
            if fits(fit := self.fit(large, recomputes, max(sizes), exact)):
                fit, found = self._confirmed(fit, shares, wanted)
                if fits(fit):
                    return fit, found
        # The largest slices would run as another program, which has just been found too large.
        most = max(sizes) - (small.program is not large.program)
        for recomputes in options:
            fit = self.fit(small, recomputes, most)
            if all(fit.largest):
                fit, found = self._confirmed(fit, shares, wanted)
                if all(fit.largest):
                    return fit, found
        raise self.too_small(small, fit)

    def smallest(self, shares: Shares, scope: str) -> Layout:
        whole = self.programs.whole.trunk
        least = 2 if whole and whole.synchronized else 1
        return lay_out(self.programs, shares, [least] * len(self.devices), scope)

    def check(self, shares: Shares, scope: str, options: Sequence[bool], run: bool) -> None:
        """Raise if not even the smallest slices fit. Without ``run``, only the weights count."""
        bases = [self.base(ctx) for ctx in self.devices]
        if any(base.total > (self.limit or math.inf) for base in bases):
            raise self.too_small(None, Fit(False, None, bases, [], [], []))
        small = self.smallest(shares, scope)
        for recomputes in options if run else ():
            fit = self.fit(small, recomputes, max(each.rows for each in small.rounds[0]))
            if all(fit.largest):
                return
        if run:
            raise self.too_small(small, fit)

    def fit(self, layout: Layout, recomputes: bool, most: int, exact: bool = False) -> Fit:
        """Try this layout's program on up to ``most`` rows at a time, or on exactly so many."""
        program, limit = layout.program, self.limit or math.inf
        bases, heads = [self.base(ctx) for ctx in self.devices], [0] * len(self.devices)
        for device, rows in {span.device: span.rows for span in layout.spans}.items():
            assert program.head is not None
            head = self._curve(program, program.head, recomputes, rows)
            head.explore(self.devices[device], limit - bases[device].total, rows)
            heads[device] = head.estimate(rows).total
            bases[device] = _with(bases[device], head.estimate(rows))
        rooms = [limit - base.total for base in bases]
        if program.trunk is None:
            return Fit(recomputes, None, bases, rooms, [most * (r >= 0) for r in rooms], heads)

        block = layout.shares.block or self.programs.graph.rows
        rigid = self.programs.graph.fixed and layout.rounds[0][0].rows == block
        most = block if rigid else most
        trunk = self._curve(program, program.trunk, recomputes, most if rigid or exact else 0)
        trunk.explore(self.devices[rooms.index(max(rooms))], max(rooms), most)
        rooms = [room - _host_scratch(b.ctx, trunk.estimate(most)) for room, b in zip(rooms, bases)]
        return Fit(recomputes, trunk, bases, rooms, [trunk.largest(r, most) for r in rooms], heads)

    def too_small(self, layout: Layout | None, fit: Fit) -> MemoryError:
        rows = fit.trunk.first if fit.trunk else 1
        table = MemoryPlan([fit.need(i, rows) for i in range(len(self.devices))], self.limit)
        head = ""
        if layout and layout.spans:
            head = (
                f"From {describe(layout.program.start)} on, the network can't run in slices, and "
                f"takes {show_size(max(fit.heads))} for {layout.spans[0].rows} rows. Use a smaller "
                "batch, or make that part smaller.\n"
            )
        return MemoryError(
            f"memory_limit is too small for even {rows} row(s) per device, which need at least:\n"
            f"{table}\n{head}Raise the limit, shrink the model or its optimizer's state, or save "
            "activations with recompute='auto'."
        )

    def _confirmed(self, fit: Fit, shares: Shares, wanted: int) -> tuple[Fit, list[int]]:
        """Slice sizes for these shares. On a GPU they are run, and chosen anew if too large."""
        while all(fit.largest):
            sizes = sizes_for(fit, shares, wanted)
            if not self.on_gpu or fit.trunk is None:
                return fit, sizes
            runs = [min(size, shares.block or share) for size, share in zip(sizes, shares.counts)]
            for rows in sorted(set(runs)):
                fit.trunk.confirm(rows, max(fit.rooms))
            over = [fit.trunk.estimate(rows).total > room for rows, room in zip(runs, fit.rooms)]
            if not any(over):
                return fit, sizes
            fewer = [fit.trunk.largest(room, rows - 1) for room, rows in zip(fit.rooms, runs)]
            largest = [less if too else most for less, too, most in zip(fewer, over, fit.largest)]
            fit = fit._replace(largest=largest + fit.largest[len(largest) :])
        return fit, []

    def _curve(self, program: Program, part: Part, recomputes: bool, only: int) -> Curve:
        """``only`` is the one number of rows that the part takes, or 0."""
        graph, key = self.programs.graph, (part, recomputes, only)
        if key not in self._curves:

            def takes(rows: int) -> bool:
                return rows == only if only else bool(program.trace or graph.shapes_for(rows))

            trial = Trial(program, part, self.model, tuning(recomputes, self.workspace), recomputes)
            first = only or next(filter(takes, (1, 2, graph.rows)))
            alike = repr(
                (with_rows(graph.descs, 1), part.outputs, len(part.nodes), recomputes, only)
            )
            readings = self.model.readings.setdefault(alike, {})
            self._curves[key] = Curve(part, trial, takes, first, self._kept, readings)
        return self._curves[key]


def sizes_for(fit: Fit, shares: Shares, wanted: int) -> list[int]:
    """Each device's slice size, idle ones included."""
    counts = [shares.block or count for count in shares.counts]
    counts += [1] * (len(fit.largest) - len(counts))
    return [fit.slice_rows(device, count, wanted) for device, count in enumerate(counts)]


def _with(need: Need, reading: Reading) -> Need:
    scratch = reading.total - reading.shared + _host_scratch(need.ctx, reading)
    return need._replace(
        activations=need.activations + reading.shared, scratch=need.scratch + scratch
    )


def _host_scratch(ctx: mx.Context, reading: Reading) -> int:
    # Each new executor takes the next of these buffers, and none ever shrinks.
    copies = int(os.environ.get("MXNET_CPU_TEMP_COPY", 4))
    return max(0, reading.on_host) * copies if ctx == mx.cpu(0) else 0
