"""One batch on its way through the stages, forward and backward."""

from __future__ import annotations

import collections
import itertools
import threading
from typing import Iterable, List, Mapping, Sequence, Tuple

import mxnet as mx
import numpy as np
from mxnet.executor import Executor
from mxnet.ndarray import NDArray

from ..batch import host
from ..batch.casting import to_ndarray
from .binding import Binding, Run
from .layout import Slice, in_turn
from .network import Entry
from .rows import Held, filled, take
from .rules import ROWS, SUM, WHOLE, Rows
from .stages import Stage
from .symbols import gradient_name
from .totals import AddUp, Count, Statistics, Total

#: An array in one part for each share; or, if it has no rows, for each span.
Parts = List[Tuple[Slice, NDArray]]


class Step:
    """``inputs`` have the types that the graph takes. A missing one is zeros.

    :param salt: A number that differs from step to step. Each step's seeds come from the last
        step's, and such a chain of 32-bit numbers would start to repeat within a long job.
    :param add_up: Adds a count over the workers of a distributed job.
    """

    def __init__(
        self,
        binding: Binding,
        inputs: Mapping[str, Held],
        is_train: bool,
        salt: int = 0,
        add_up: AddUp = float,
    ) -> None:
        self._binding: Binding | None = binding
        self.layout, self._program = binding.layout, binding.layout.program
        self.inputs, self.is_train, self._salt, self._add_up = inputs, is_train, salt, add_up
        self._stages, self._nodes = self._program.stages, binding.graph.nodes
        #: The stages that have run forward. Those before ``_known`` have given their results.
        self._done = self._known = 0
        self._kept: dict[Entry, Held] = {}
        self._outputs: dict[Entry, Held] = {}
        #: Each array's gradient, in a term for each stage that reads it.
        self._gradients: dict[Entry, list[Held]] = collections.defaultdict(list)
        self._totals: dict[int, Total] = {}
        self._seeds: np.random.SeedSequence | None = None
        self._token = object()
        self._heads: Mapping[int, Parts] = {}
        #: It holds activations, or arrays between stages, for a backward pass still to come.
        self.pending = False

    @property
    def ran(self) -> bool:
        """Whether the outputs have been computed."""
        return self._known == len(self._stages)

    def forward(self, stop: int | None = None) -> None:
        """Run the stages that haven't run yet, or only those before ``stop``."""
        for stage in self._stages[self._done : stop]:
            self._run_forward(stage)
            self._finish_forward(stage)

    def backward(self, heads: Mapping[int, Parts] = {}) -> None:
        """Leave the whole batch's gradient spread over the devices, for the kvstore to add up.

        :param heads: The gradients of some outputs, by index, in the parts that ``output`` gives.
        """
        last = self._program.last_learning
        # A second pass runs forward again, perhaps with new weights, into the outputs' own arrays.
        outputs = self._outputs.values() if self._is_direct_repeat else ()
        unchanged = Snapshot(array for held in outputs for array in held.parts.values())
        self.forward(last + self._stages[last].keeps)
        self._begin_backward(heads)
        for stage in reversed(self._stages[: last + 1]):
            self._run_backward(stage)
            self.forward()  # The last stage has given its results on the way.
        self._end_backward()
        unchanged.restore()

    def output(self, index: int) -> Parts:
        if not self.ran:
            self.forward()
        entry = self._program.graph.network.outputs[index]
        if self.layout.direct:
            return list(self._outputs[entry].parts.items())
        held = self._outputs[entry]
        return [(own, held.read(own)) for own in self._parts_of(held)]

    def input_gradient(self, name: str) -> Parts:
        """After ``backward``, for an input that asks for one. Empty if none reaches the input."""
        terms = self._gradients[self._program.graph.network.variables[name], 0]
        if self.layout.direct:
            return [part for term in terms for part in term.parts.items()]
        return [(own, _sum(terms, own)) for own in self._parts_of(terms[0])] if terms else []

    def span_outputs(self, index: int) -> list[NDArray]:
        """An output in one array for each span."""
        entry = self._program.graph.network.outputs[index]
        return list(map(Held(self._rows_of(entry), self.output(index)).read, self.layout.spans))

    def whole_input_gradient(self, name: str) -> NDArray | None:
        terms = self._gradients[self._program.graph.network.variables[name], 0]
        return _sum(terms, self.layout.spans[0]) if terms else None

    def executors(self) -> list[Executor]:
        """Each busy device's one executor, if the step is direct and still has them."""
        spans = self.layout.spans if self.layout.direct and self._binding else ()
        return [self.binding.runs[self._stages[0], span, False].executor for span in spans]

    def copy_inputs(self) -> None:
        """For a step that runs after its batch's arrays may have been refilled."""
        for held in self.inputs.values():
            held.parts = {rows: array.copyto(mx.cpu()) for rows, array in held.parts.items()}

    def vacate(self, binding: Binding | None = None) -> None:
        """Let go of the executors, or only of these, unless a backward pass is still to come."""
        if self.pending or self._binding is None or binding not in (None, self._binding):
            return
        if not self.ran:
            self.forward()
        for held in [*self._outputs.values(), *itertools.chain(*self._gradients.values())]:
            held.parts = {rows: array.as_in_context(mx.cpu()) for rows, array in held.parts.items()}
        self._binding = None

    @property
    def binding(self) -> Binding:
        if self._binding is None:
            raise RuntimeError(
                "Another batch has taken this one's memory since its backward pass. Call forward() "
                "again before another backward()."
            )
        return self._binding

    @property
    def _is_direct_repeat(self) -> bool:
        return self.layout.direct and self._done < self._known

    def _run_forward(self, stage: Stage) -> None:
        if self._done < self._known and stage.keeps and stage.draws and self.is_train:
            raise ValueError(
                "The model can't repeat its random draws for a second backward pass. Run it "
                "forward again, or pass all the gradients or losses to one call of backward."
            )
        self._take_over_totals()
        self._draw_seeds(stage)
        for turn in self._turns(stage):
            runs = {rows: self.binding.runs[stage, rows, False] for rows in turn}
            for rows, run in runs.items():
                self._load(stage, run, rows)
            self._line_up(stage)
            for rows, run in runs.items():
                self._execute(stage, run, rows)
                self._save(stage, run, rows)

    def _finish_forward(self, stage: Stage) -> None:
        if self._done == self._known:
            for number in stage.gathers:
                total = self._totals[number]
                total.settle(self._add_up)
                if isinstance(total, Statistics):
                    total.move(in_forward=True)
            self._known += 1
        self._done += 1
        if self._program.last_learning < 0:
            self._drop(stage.reads, self._stages[self._done :])

    def _begin_backward(self, heads: Mapping[int, Parts]) -> None:
        binding, outputs = self.binding, self.binding.graph.network.outputs
        self._take_over_totals()
        binding.fresh.zero()
        for gradients, masters in zip(binding.gradients, binding.masters):
            for name, master in masters.items():
                gradients[name].copyto(master)
        self._gradients.clear()
        self._heads = heads
        for index, parts in heads.items() if not self.layout.direct else ():
            entry = outputs[index]
            self._gradients[entry].append(Held(self._program.trace.values[entry].rows, parts))

    def _run_backward(self, stage: Stage) -> None:
        index = self._stages.index(stage)
        for norm in (self._totals.get(n) for n in stage.gathers if n in self._program.learning):
            if isinstance(norm, Statistics) and index < self._done:
                norm.differentiate(self.binding.gradients)
        if not stage.backward:
            return
        first = index == self._done
        if stage.pulled:  # Another backward pass may follow, with other gradients.
            self._draw_seeds(stage)
        pulls = {entry: self._gradients.pop(entry, []) for entry in stage.pulled}
        found = {entry: Held(self._rows_of(entry)) for entry in stage.learns}
        unmoved = Snapshot(self._moved_in_forward(stage, first))
        for turn in self._turns(stage):
            runs = {rows: self.binding.runs[stage, rows, True] for rows in turn}
            heads = {rows: self._pull(stage, run, rows, pulls) for rows, run in runs.items()}
            self._line_up(stage)
            for rows, run in runs.items():
                if not stage.keeps:
                    self._load(stage, run, rows)
                    self._execute(stage, run, rows)
                if first:
                    self._save(stage, run, rows)
                run.backward(heads[rows], self.is_train)
                for entry, held in found.items():
                    name = run.made.name_of(entry)
                    gradient = run.unloaded(name, run.input_gradients[name])
                    self._write(held, entry, stage, rows, gradient, is_gradient=True)
        unmoved.restore()
        for entry, held in found.items():
            self._gradients[entry].append(held)
        if first:
            self._finish_forward(stage)
        self._drop(stage.reads, [*self._stages[:index], *self._stages[self._done :]])

    def _end_backward(self) -> None:
        self.forward()
        for number, total in reversed(list(self._totals.items())):
            if isinstance(total, Statistics) and number in self._program.learning:
                total.move(in_forward=False)
            elif isinstance(total, Count) and number == self._program.divided_last:
                total.divide(self.binding.gradients)
        if len(self.layout.spans) < len(self.layout.shares):
            self._spread_states()
        if self._seeds is not None:
            # The program's next draws must not be those that followed the first pass.
            for share in self.layout.shares:
                self._seed(len(self._stages), share)
        # The pass has overwritten the activations, so another one must compute them again.
        self.pending, self._heads, self._kept, self._done = False, {}, {}, 0

    def _turns(self, stage: Stage) -> Iterable[Sequence[Slice]]:
        """The stage's runs, in groups that are started together."""
        runs = self.layout.runs_of(stage)
        return [runs] if stage.keeps else ([rows] for rows in in_turn(runs))

    def _line_up(self, stage: Stage) -> None:
        """SyncBatchNorm blocks a CPU context's thread, which must have no copy left to make."""
        if stage.keeps and self.binding.synchronized:
            mx.nd.waitall()

    def _load(self, stage: Stage, run: Run, rows: Slice) -> None:
        # For a repeat, the executor still has the inputs, which the caller may have refilled.
        for entry in () if self._is_direct_repeat else stage.reads:
            name = run.made.name_of(entry)
            held = self._kept.get(entry) or self.inputs.get(name)
            if held is not None and name in run.inputs:
                run.load(name, self._filled(stage, held, held.read(rows), rows))
            elif name in run.inputs:
                run.inputs[name][:] = 0

    def _execute(self, stage: Stage, run: Run, rows: Slice) -> None:
        if stage.draws and self._seeds is not None and not stage.keeps:
            if threading.get_ident() != self.binding.thread:
                raise RuntimeError(
                    "Slices must repeat their random draws in the backward pass, and MXNet's "
                    "generators are per thread. Call forward and backward in the same thread."
                )
            self._seed(self._stages.index(stage), rows)
        run.executor.forward(self.is_train)

    def _draw_seeds(self, stage: Stage) -> None:
        repeats = stage.draws and stage.backward and not stage.keeps
        if repeats and self._seeds is None and not self.layout.alone:
            drawn = int(mx.nd.random.randint(0, 2**31 - 1, 1, ctx=mx.cpu()).asscalar())
            self._seeds = np.random.SeedSequence([drawn, self._salt])

    def _seed(self, index: int, rows: Slice) -> None:
        assert self._seeds is not None
        own = np.random.SeedSequence([*self._seeds.generate_state(2), index, rows.start])
        mx.random.seed(int(own.generate_state(1)[0] >> 1), self.binding.replicas[rows.device].ctx)

    def _save(self, stage: Stage, run: Run, rows: Slice) -> None:
        outputs, is_new = iter(run.outputs), self._done == self._known
        for entry, array in zip(stage.writes, outputs):
            array = run.unloaded(entry, array)
            if entry in self._program.kept:
                held = self._kept.setdefault(entry, Held(self._rows_of(entry)))
                self._write(held, entry, stage, rows, array)
            if is_new and entry in self.binding.graph.network.outputs:
                held = self._outputs.setdefault(entry, Held(self._rows_of(entry)))
                self._write(held, entry, stage, rows, array, lent=False)
        for number in stage.gathers if is_new else ():
            kind = Statistics if self._nodes[number].takes_statistics else Count
            if number not in self._totals:
                self._totals[number] = kind(self.layout, number, self.binding.arrays)
            self._totals[number].gather(rows, [next(outputs) for _ in range(kind.TERMS)])

    def _write(
        self,
        held: Held,
        entry: Entry,
        stage: Stage,
        rows: Slice,
        array: NDArray,
        is_gradient: bool = False,
        lent: bool = True,
    ) -> None:
        if self.layout.direct:
            held.parts[rows] = array
            return
        layout, value = self.layout, self._program.trace.values[entry]
        dtype, ctx = self.binding.graph.types[entry], self.binding.replicas[rows.device].ctx

        def allocate(shape: tuple[int, ...]) -> NDArray:
            if lent:
                return self.binding.workspace.lend(held, shape, ctx, dtype)
            return to_ndarray(entry, host.empty(shape, dtype), None, True)[0]

        in_slices = value.rows and not stage.whole
        within = layout.shares[rows.device] if in_slices else layout.span_of(rows)
        if value.rows and stage.whole and layout.filled:
            array = take(array.copyto(mx.cpu()), value.rows, layout.filled, 0, rows.rows)
        value = value._replace(kind=SUM) if is_gradient else value
        held.write(value, rows, within, array, allocate)

    def _pull(
        self, stage: Stage, run: Run, rows: Slice, pulls: Mapping[Entry, list[Held]]
    ) -> list[NDArray]:
        """Give a run the gradients of its results: as inputs, or else as its executor's heads."""
        if self.layout.direct:
            ctx, index = self.binding.replicas[rows.device].ctx, self.layout.spans.index(rows)
            return [parts[index][1].as_in_context(ctx) for parts in self._heads.values()]
        heads = list(run.outputs)  # The executor reads only those that it needs.
        types = self.binding.graph.types
        for entry, terms in pulls.items():
            if terms:
                pull = self._filled(stage, terms[0], _sum(terms, rows), rows, zeros=True)
            else:
                pull = mx.nd.zeros(run.made.shape_of(entry), mx.cpu(), types[entry])
            if self._program.trace.values[entry].kind not in (ROWS, SUM, WHOLE):
                pull = pull * (rows.rows / self.layout.span_of(rows).rows)
            if stage.keeps:
                heads[stage.writes.index(entry)] = pull
            else:
                run.load(gradient_name(entry), pull)
        return heads if stage.keeps else []

    def _filled(
        self, stage: Stage, held: Held, array: NDArray, rows: Slice, zeros: bool = False
    ) -> NDArray:
        if not (stage.whole and self.layout.filled and held.rows):
            return array
        on_host = array.as_in_context(mx.cpu())
        return filled(on_host, held.rows, rows.rows, self.layout.filled, zeros)

    def _moved_in_forward(self, stage: Stage, first: bool) -> list[NDArray]:
        """The statistics that cuDNN would move a second time, as a BatchNorm runs again."""
        if first or not self.is_train or (stage.keeps and not self.binding.mirrors):
            return []
        norms = [self._nodes[n] for n in stage.nodes if n not in self._program.totals]
        return [
            replica.weights[name]
            for replica in self.binding.replicas[: len(self.layout.shares)]
            for norm in norms
            if norm.takes_statistics and norm.uses_cudnn(replica.ctx)
            for name in self.binding.graph.network.names_read(norm)[3:]
        ]

    def _spread_states(self) -> None:
        """Give all devices the auxiliary states of the whole stages, which ran on the first."""
        first, *others = self.binding.replicas
        used = {self._nodes[n].name for each in self._stages if each.whole for n in each.nodes}
        for name in used.intersection(self.binding.graph.network.auxiliary):
            for other in others:
                after_queued_passes(first.weights[name]).copyto(other.weights[name])

    def _take_over_totals(self) -> None:
        if self.binding.filled_by is not self._token:
            self.binding.filled_by = self._token
            for total in self._totals.values():
                total.restore()

    def _drop(self, entries: Iterable[Entry], readers: Sequence[Stage]) -> None:
        """Free the arrays that none of these stages reads."""
        for entry in entries:
            if entry in self._kept and not any(entry in stage.reads for stage in readers):
                del self._kept[entry]

    def _rows_of(self, entry: Entry) -> Rows | None:
        return None if self.layout.direct else self._program.trace.values[entry].rows

    def _parts_of(self, held: Held) -> Sequence[Slice]:
        return self.layout.shares if held.rows else self.layout.spans


class Snapshot:
    """Arrays such as moving statistics as they are now, kept on the host."""

    def __init__(self, arrays: Iterable[NDArray]) -> None:
        self._saved = [(array, _on_host(array)) for array in arrays]

    def restore(self, keep: float = 0) -> None:
        """Undo their change since then, apart from the fraction ``keep``."""
        for array, old in self._saved:
            (old + (_on_host(array) - old) * keep if keep else old).copyto(array)


def after_queued_passes(state: NDArray) -> NDArray:
    """BatchNorm writes its state in the backward pass, which to the engine is a read.

    So a later read may come first, unless there is a write between them.
    """
    state *= 1
    return state


def _on_host(state: NDArray) -> NDArray:
    return after_queued_passes(state).copyto(mx.cpu())


def _sum(terms: Sequence[Held], rows: Slice) -> NDArray:
    parts = [term.read(rows) for term in terms]
    return parts[0] if len(parts) == 1 else mx.nd.add_n(*(p.as_in_context(mx.cpu()) for p in parts))
