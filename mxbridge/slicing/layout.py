"""Decides which device runs which rows of a batch, and how many at a time."""

from __future__ import annotations

import itertools
import math
from typing import Mapping, NamedTuple, Sequence

from ..batch.shares import fair_shares, module_shares
from .graph import Graph, numbers_per_row
from .network import Entry, Shape
from .rules import MEAN, SUM, Rows
from .stages import Program, Stage


class Slice(NamedTuple):
    """Rows ``start:stop`` of a batch, and the index of the device that runs them."""

    device: int
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


class Layout(NamedTuple):
    """All that decides which executors a step needs."""

    program: Program
    #: The rows of each device that has any.
    shares: tuple[Slice, ...]
    #: The rows that a loss sees together: each share, or the whole batch. A whole stage runs once
    #: on each span.
    spans: tuple[Slice, ...]
    #: The runs of a sliced stage. None crosses the end of a share or of a span.
    slices: tuple[Slice, ...]
    #: The rows that a mean loss is taken over, for each share.
    means_over: tuple[int, ...]
    #: The rows that whole stages run on, filler included, if they can't take their spans' own.
    filled: int = 0
    #: Executors keep few activations, and compute the others again in the backward pass.
    recomputes: bool = False
    #: The most bytes for a cuDNN convolution's workspace, or 0 for MXNet's own choice.
    workspace: int = 0
    #: It is a trial's, in which no operator may wait for other devices or draw random numbers.
    alone: bool = False

    @property
    def direct(self) -> bool:
        """Whether each device runs one executor once, as in stock Module."""
        return self.program.direct

    @property
    def keeps(self) -> bool:
        """Whether all its activations stay on the devices until the backward pass."""
        return all(stage.keeps for stage in self.program.stages)

    @property
    def kind(self) -> tuple[int, ...]:
        """Layouts of one kind have the same arrays in other sizes, such as a model's buckets."""
        whole = [stage.whole for stage in self.program.stages]
        learns, gathers = bool(self.program.requests), bool(self.program.totals)
        return self.direct, self.keeps, self.recomputes, learns, gathers, sum(whole)

    def shape_of(self, entry: Entry, rows: int, span: int) -> Shape:
        """An array's shape in a run of ``rows`` rows, within a span of ``span``."""
        program = self.program
        if not self.direct and program.trace.values[entry].rows:
            return program.trace.values[entry].shape_for(rows)
        return (program.shapes_for(self.filled or span) or program.graph.shapes)[entry]

    def runs_of(self, stage: Stage) -> tuple[Slice, ...]:
        return self.spans if stage.whole else self.slices

    def sizes_on(self, device: int) -> list[int]:
        """The different sizes of a device's slices, smallest first."""
        return sorted({each.rows for each in self.slices if each.device == device})

    def span_of(self, rows: Slice) -> Slice:
        return next(span for span in self.spans if span.start <= rows.start < span.stop)

    def kept_bytes(self, device: int) -> int:
        """The arrays that wait between stages, and the gradients of the four largest."""
        program, share = self.program, self.shares[device]
        kept = [entry for entry in program.kept if program.trace.values[entry].rows]
        sizes = [program.graph.bytes_of(entry) * share.rows // program.graph.rows for entry in kept]
        return sum(sizes) + sum(sorted(sizes)[-4:]) * (program.last_learning >= 0)


class Form(NamedTuple):
    """What a batch must have in common with another to run in the same way."""

    graph: Graph
    rows: int
    is_train: bool
    #: A backward pass will follow.
    learns: bool
    #: The rows of all the workers of a distributed job, where the loss is over all of them.
    all_rows: int = 0
    #: It came with filler, so stock would have given no device more rows than usual.
    padded: bool = False


class Arranger:
    """Lays out one model's batches. The arguments are as for Module."""

    def __init__(
        self, loads: Sequence[float], scope: str, batch_norm: str, requests: Mapping[str, str]
    ) -> None:
        self._loads, self._scope, self._batch_norm = loads, scope, batch_norm
        self._requests = requests
        #: The rows of a full batch.
        self.usual = 0
        #: Each row must stay on the device that holds its state.
        self.has_states = False

    def counts(self, rows: int, padded: bool = False) -> list[int]:
        """Stock's shares, unless it has none, or would give a device more rows than usual."""
        stock, usual = module_shares(rows, self._loads), self.usual or rows
        if self.has_states and rows < usual:
            return [each.rows for each in _trimmed(ranges(self.counts(usual)), rows)]
        within = rows >= usual or max(stock) <= max(module_shares(usual, self._loads))
        if len(stock) == len(self._loads) and (within or (self._scope == "device" and not padded)):
            return stock
        return fair_shares(rows, self._loads)

    def program(
        self, graph: Graph, learns: bool, norms: frozenset[int] | None = None, once: bool = False
    ) -> Program:
        """Without ``norms``, the program is direct."""
        key, requests = (learns, norms, once), self._requests if learns else {}
        if key not in graph.derived:
            program = Program(graph, requests, norms is None, norms or (), once)
            repeated = [n for each in program.stages if program.repeats(each) for n in each.nodes]
            if any(graph.nodes[n].op == "RNN" and graph.nodes[n].draws for n in repeated):
                program = Program(graph, requests, False, norms or (), twice=True)
            graph.derived[key] = program
        return graph.derived[key]

    def check_rows(self, form: Form) -> None:
        """Refuse a batch that would have to be filled up for a loss that can't leave rows out."""
        if self._spans(form)[2] and self.program(form.graph, form.learns).has_whole_loss():
            raise ValueError(
                f"The symbol's loss takes only {form.graph.rows} rows at once and mixes them, so "
                f"it would count the filler in a batch of {form.rows}. Give the iterator "
                "last_batch_handle='discard', or the loader last_batch='discard'. Or write -1 or 0 "
                "for the batch size in the symbol's shapes."
            )

    def lay_out(self, form: Form, sizes: Sequence[int] | None) -> Layout:
        """In slices of each device's size, or without ``sizes`` in whole shares."""
        graph, (shares, spans, filled) = form.graph, self._spans(form)
        pieces = shares if len(spans) == 1 else spans
        slices = cut_up(pieces, sizes) if sizes else pieces
        everyone = form.all_rows or form.rows
        means_over = tuple(everyone if self._scope == "batch" else each.rows for each in shares)
        norms = [n for n, node in enumerate(graph.nodes) if form.is_train and node.takes_statistics]
        together = frozenset(n for n in norms if graph.nodes[n].is_synchronized)
        # SyncBatchNorm would wait for ever for a device that is idle.
        if sizes is None and not (
            together and (len(shares) < len(self._loads) or pieces != shares)
        ):
            direct = spans == shares and not filled and everyone == form.rows
            program = self.program(graph, form.learns, None if direct else frozenset(), not direct)
        else:
            least = min(each.rows for each in slices)
            lone = [n for n in norms if least * numbers_per_row(graph, graph.nodes[n]) == 1]
            chosen = together.union(lone if self._batch_norm == "slice" else norms)
            program = self.program(graph, form.learns, chosen)
        if len(spans) > 1 and "RNN" in graph.network.operators:
            _refuse_cut_time(program)
        return Layout(program, shares, spans, slices, means_over, filled)

    def _spans(self, form: Form) -> tuple[tuple[Slice, ...], tuple[Slice, ...], int]:
        """The shares, the spans, and the rows that whole stages are filled to."""
        graph, rows, direct = form.graph, form.rows, self.program(form.graph, form.learns)
        shares, as_one = ranges(self.counts(rows, form.padded)), self._scope == "batch"
        spans = (Slice(0, 0, rows),) if as_one else shares
        if form.all_rows > rows:
            _refuse_other_workers(direct)
        if all(direct.shapes_for(span.rows) for span in spans):
            return shares, spans, 0
        if not as_one or rows > graph.rows:
            if as_one and direct.has_whole_loss():
                raise ValueError(
                    f"loss_scope='batch' shows the loss the whole batch, but the symbol takes only "
                    f"{graph.rows} rows. Write -1 or 0 for the batch size in its shapes, or pass "
                    "loss_scope='device'."
                )
            blocks = fair_shares(math.ceil(rows / graph.rows), self._loads)
            shares = _trimmed(ranges([count * graph.rows for count in blocks]), rows)
            spans = cut_up(shares, [graph.rows] * len(shares))
        return shares, spans, graph.rows * (spans[-1].rows != graph.rows)


def _refuse_cut_time(program: Program) -> None:
    for node in program.graph.nodes if program.graph.rows > 1 else ():
        if node.op == "RNN" and program.trace.values[node.inputs[0]].rows == Rows(0):
            raise ValueError(
                f"The batch's rows reach {node} as its time axis, so each device would "
                "get a part of every sequence. Give each time-major input a layout such as 'TNC', "
                "or use one device."
            )


def _refuse_other_workers(program: Program) -> None:
    trace = program.trace
    totals = [e[0] for e, value in trace.values.items() if value.kind in (SUM, MEAN)]
    readers = [
        n
        for n, node in enumerate(program.graph.nodes)
        if n not in trace.linear and any(e[0] in totals for e in node.inputs)
    ]
    for number in sorted(program.learning.intersection([*trace.whole, *readers]))[:1]:
        raise ValueError(
            "loss_scope='batch' shows the loss all workers' rows, but "
            f"{program.graph.nodes[number]} needs them in one place. "
            "Pass loss_scope='device'."
        )


def _trimmed(shares: Sequence[Slice], rows: int) -> tuple[Slice, ...]:
    return tuple(each._replace(stop=min(each.stop, rows)) for each in shares if each.start < rows)


def ranges(counts: Sequence[int]) -> tuple[Slice, ...]:
    stops = itertools.accumulate(counts)
    return tuple(Slice(i, stop - n, stop) for i, (n, stop) in enumerate(zip(counts, stops)))


def cut_up(spans: Sequence[Slice], most: Sequence[int]) -> tuple[Slice, ...]:
    """Each span in slices of at most its device's number of rows."""
    return tuple(
        Slice(span.device, start, min(start + most[span.device], span.stop))
        for span in spans
        for start in range(span.start, span.stop, most[span.device])
    )


def in_turn(slices: Sequence[Slice]) -> list[Slice]:
    """A slice of each device, and then the next of each, so that no device waits for Python."""
    queues = [list(own) for _, own in itertools.groupby(slices, lambda each: each.device)]
    return [each for turn in itertools.zip_longest(*queues) for each in turn if each]
