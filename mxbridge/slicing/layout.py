"""Decides which device runs which rows of a batch, and how many at a time."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple, Sequence

from ..batch.shares import fair_shares, module_shares
from .call import WHOLE
from .network import describe
from .operators import SYNCHRONIZED
from .parts import Program, Programs


class Slice(NamedTuple):
    """Rows ``start:stop`` of a batch, and the index of the device that runs them."""

    device: int
    start: int
    stop: int
    #: Their fraction of the rows that a mean loss is taken over.
    weight: float = 1

    @property
    def rows(self) -> int:
        return self.stop - self.start


class Shares(NamedTuple):
    """Rows for each busy device. They may come to more than the batch has, which takes filler."""

    counts: list[int]
    #: The only number of rows that the symbol takes, or 0 if it takes each share as it is.
    block: int = 0

    @property
    def ranges(self) -> list[Slice]:
        return ranges(self.counts)


class Layout(NamedTuple):
    """The trunk runs each round's slices side by side. The head runs once on each span."""

    program: Program
    shares: Shares
    rounds: list[list[Slice]]
    spans: list[Slice]

    @property
    def direct(self) -> bool:
        """Whether each device runs one executor once, as in stock Module."""
        return len(self.rounds) == 1 and not self.spans

    @property
    def slices(self) -> list[Slice]:
        return sorted(itertools.chain.from_iterable(self.rounds))


def split(rows: int, loads: Sequence[float], scope: str, usual: int) -> list[int]:
    """Stock's shares, unless it has none, or a short batch would give a device more than usual."""
    stock, largest = module_shares(rows, loads), max(module_shares(usual, loads))
    if len(stock) == len(loads) and (scope == "device" or rows >= usual or max(stock) <= largest):
        return stock
    return fair_shares(rows, loads)


def share_out(
    programs: Programs, rows: int, loads: Sequence[float], scope: str, usual: int
) -> Shares:
    graph = programs.graph
    if SYNCHRONIZED in graph.network.operators:
        rows = max(rows, len(loads))
    counts = split(rows, loads, scope, usual)
    runs = {rows} if scope == "batch" else set(counts)
    if runs == {graph.rows} or (not programs.fixed and all(map(graph.shapes_for, runs))):
        return Shares(counts)
    if scope == "batch" and rows <= graph.rows:
        return Shares(fair_shares(graph.rows, loads))
    blocks = fair_shares(math.ceil(rows / graph.rows), loads)
    return Shares([count * graph.rows for count in blocks], graph.rows)


def ranges(counts: Sequence[int]) -> list[Slice]:
    stops = itertools.accumulate(counts)
    return [Slice(i, stop - count, stop) for i, (count, stop) in enumerate(zip(counts, stops))]


def cut_up(spans: Sequence[Slice], most: Sequence[int]) -> list[Slice]:
    """Each span in slices of at most its device's number of rows."""
    return [
        Slice(span.device, start, min(start + most[span.device], span.stop))
        for span in spans
        for start in range(span.start, span.stop, most[span.device])
    ]


def in_rounds(slices: Sequence[Slice]) -> list[list[Slice]]:
    queues = [list(own) for _, own in itertools.groupby(slices, lambda each: each.device)]
    return [[each for each in turn if each] for turn in itertools.zip_longest(*queues)]


def lay_out(programs: Programs, shares: Shares, most: Sequence[int], scope: str) -> Layout:
    """``most`` has the largest slice for each device, busy or not."""
    graph, total, whole_shares = programs.graph, sum(shares.counts), shares.ranges
    blocks = cut_up(whole_shares, [shares.block or total] * len(most))
    slices = cut_up(blocks, most)
    synchronized = SYNCHRONIZED in graph.network.operators
    if synchronized and not shares.block:
        slices = _in_step(whole_shares, len(in_rounds(slices)))

    program, spans = programs.whole, [Slice(0, 0, total)] if scope == "batch" else whole_shares
    if spans != slices:
        cut = programs.cut(rigid=bool(shares.block) and slices == blocks)
        if cut.head and shares.block and not all(cut.head.accepts(span.rows) for span in spans):
            _refuse_split_loss(cut, scope)
            spans = blocks
        program = cut if cut.head and spans != slices else program

    def weighted(each: Slice) -> Slice:
        over = total if scope == "batch" else shares.counts[each.device]
        return each._replace(weight=each.rows / over)

    spans = list(map(weighted, spans)) if program.head else []
    layout = Layout(program, shares, in_rounds(list(map(weighted, slices))), spans)
    if synchronized:
        _check_in_step(layout, len(most))
    return layout


def _in_step(shares: list[Slice], rounds: int) -> list[Slice]:
    """The same number of slices on every device."""
    return [
        Slice(share.device, share.start + part.start, share.start + part.stop)
        for share in shares
        for part in ranges(fair_shares(share.rows, [1] * rounds))
    ]


def _check_in_step(layout: Layout, devices: int) -> None:
    head = layout.program.head
    in_head = head and head.synchronized
    if len(layout.rounds[-1]) < devices or (in_head and len(layout.spans) != devices):
        raise ValueError(
            f"SyncBatchNorm waits for all {devices} devices, but with shares of "
            f"{layout.shares.counts} rows not all of them would run it equally often. Use slices "
            "of two rows or more, or loss_scope='device'."
        )


def _refuse_split_loss(program: Program, scope: str) -> None:
    if scope == "batch" and WHOLE in program.views.by_shape.loss_kinds():
        raise ValueError(
            f"loss_scope='batch' shows the loss the whole batch, but from "
            f"{describe(program.start)} on, the symbol takes only {program.graph.rows} rows. "
            "Write -1 or 0 for the batch size in its shapes, or pass loss_scope='device'."
        )
