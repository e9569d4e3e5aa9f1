"""One batch on its way through a binding, forward and backward."""

from __future__ import annotations

import contextlib
import weakref
from typing import Iterator, Mapping, NamedTuple, Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..batch import arrays
from ..fetch.forking import threads_paused
from .binding import Binding, Runner
from .call import SUM
from .joining import cut, rows_of
from .layout import Slice, in_rounds
from .network import describe
from .operators import LOSSES, NO_GRADIENT
from .parts import Part, unrepeatable
from .results import Results
from .statistics import Statistics, damper, share_statistics


class Facts(NamedTuple):
    """What a step needs to know of its batch, besides the arrays."""

    #: The real rows, and the filler that came after them.
    rows: int
    pad: int = 0
    #: The rows in a slice of a full batch.
    usual: int = 0
    #: Outputs without rows are given for each device.
    apart: bool = False


class Step:
    """``inputs`` have the types that the graph takes, and all the rows that the layout runs.

    ``salt`` must differ from step to step. Each step's seeds come from the last step's, and such a
    chain of 32-bit numbers would start to repeat within a long job.
    """

    def __init__(
        self,
        binding: Binding,
        inputs: Mapping[str, NDArray],
        facts: Facts,
        is_train: bool,
        salt: int = 0,
    ) -> None:
        self.binding, self.inputs, self.facts, self.is_train = binding, inputs, facts, is_train
        self.layout, self._program, self._salt = binding.layout, binding.layout.program, salt
        self.results = Results(self.layout, facts.rows, facts.apart)
        self._axes = {**binding.graph.axes, **binding.cut_states}
        self.ran = False
        #: The executors hold the activations of this step's only round.
        self._warm = False
        #: For each device, the span whose activations its head holds.
        self._in_head: dict[int, Slice] = {}
        self._seeds: dict[Slice, int] = {}
        self._undo: list[Statistics] = []
        self._dampers: list[Statistics] = []
        vacate = weakref.WeakMethod(self._vacate)
        binding.on_release = lambda: (method := vacate()) and method()

    def forward(self) -> None:
        """Compute the outputs. In training, the slices will have to run again for the gradients."""
        trunk, rounds = self._program.trunk, self.layout.rounds
        if trunk and self.is_train and len(rounds) > 1:
            self._prepare_to_repeat(trunk)
        for turn in rounds if trunk else ():
            self._trunk_forward(turn, self.is_train, last=len(rounds) == 1)
        self._head_forward(self.layout.spans, self.is_train)
        self.ran, self._warm = True, len(rounds) == 1

    def backward(self, out_grads: Sequence[NDArray] = ()) -> None:
        """Leave the whole batch's gradient spread over the devices, for the kvstore to add up."""
        layout, trunk = self.layout, self._program.trunk
        if self._program.two_passes and not self.ran:
            self.forward()
        if (
            trunk
            and self.ran
            and self.is_train
            and not self._warm
            and (out_grads or self._program.two_passes)
        ):
            self._refuse_other_draws(trunk)
        while self._undo:
            self._undo.pop().settle()
        for replica in self.binding.replicas[len(layout.rounds[0]) if layout.direct else 0 :]:
            replica.fresh.zero()
        if not layout.direct:
            self._clear_input_grads()

        early = self.ran
        returned = self._head_backward(out_grads) if early else {}
        for turn in layout.rounds if trunk else ():
            if not self._warm:
                self._trunk_forward(turn, self.is_train, last=True)
            assert trunk is not None
            self._backward(trunk, {r: self._trunk_heads(r, out_grads, returned) for r in turn})
            while self._dampers:
                self._dampers.pop().settle()
        if not early:
            self._head_forward(layout.spans, self.is_train)
            self._head_backward(out_grads)
        self.ran = True

    def _refuse_other_draws(self, trunk: Part) -> None:
        """The trunk is about to run again, for gradients that came from its first outputs."""
        if node := unrepeatable(trunk):
            raise ValueError(
                f"backward(out_grads) runs each slice again, and {describe(node)} would draw other "
                "numbers than the outputs had. Put the loss in the symbol, or use Dropout between "
                "layers in place of its p."
            )
        if trunk.draws and not self._seeds:
            raise ValueError(
                "Another module or shape has taken this one's memory between forward and backward, "
                "and its random draws can't be repeated. Raise the memory limit, or set a "
                "micro_batch below a device's share."
            )

    def _vacate(self) -> None:
        self.results.move_to_host()
        self._warm, self._in_head = False, {}

    def _prepare_to_repeat(self, trunk: Part) -> None:
        names = [name for name in trunk.variables if name in trunk.graph.network.auxiliary]
        self._undo = [Statistics(replica, names) for replica in self.binding.replicas]
        if trunk.draws:
            drawn = mx.nd.random.randint(0, 2**31 - 1, 1, ctx=mx.cpu()).asscalar()
            slices = self.layout.slices
            seeds = np.random.SeedSequence([int(drawn), self._salt]).generate_state(len(slices))
            self._seeds = dict(zip(slices, (seeds >> 1).tolist()))

    def _load(self, runner: Runner, rows: Slice) -> None:
        for name, target in runner.inputs.items():
            if name in self.inputs:
                cut(self.inputs[name], self._axes[name], rows.start, rows.stop).copyto(target)

    def _line_up(self, part: Part) -> None:
        """SyncBatchNorm blocks a CPU context's thread, which must have no copy left to make."""
        if part.synchronized and self.binding.replicas[0].ctx.device_type != "gpu":
            mx.nd.waitall()

    def _backward(self, part: Part, heads: dict[Slice, list[NDArray]]) -> None:
        """One round of backward passes, from these gradients of the part's outputs."""
        for rows, own in heads.items() if part.synchronized else ():
            heads[rows] = [h.as_in_context(self.binding.replicas[rows.device].ctx) for h in own]
        self._line_up(part)
        for rows, own in heads.items():
            self.binding.runner(part, rows).backward(own)
        for rows in heads if self.binding.input_grads else ():
            self._collect_input_grads(self.binding.runner(part, rows), rows)

    def _trunk_forward(self, turn: list[Slice], is_train: bool, last: bool) -> None:
        """``last`` says that no other forward pass comes between this and the backward pass."""
        trunk, binding, facts = self._program.trunk, self.binding, self.facts
        assert trunk is not None
        runners = [binding.runner(trunk, rows) for rows in turn]
        for runner, rows in zip(runners, turn):
            self._load(runner, rows)
            replica = binding.replicas[rows.device]
            found = is_train and last and damper(trunk, replica, rows, facts.usual, facts.pad > 0)
            self._dampers += [found] if found else []
        self._line_up(trunk)
        for runner, rows in zip(runners, turn):
            ctx = binding.replicas[rows.device].ctx
            with _seeded(self._seeds[rows], ctx) if self._seeds else _AS_IT_IS:
                outputs = runner.executor.forward(is_train)
            if not self.ran:
                # The next round overwrites them.
                stay = self.layout.direct
                self.results.trunk[rows] = (
                    outputs if stay else [o.copyto(mx.cpu()) for o in outputs]
                )

    def _trunk_heads(
        self, rows: Slice, out_grads: Sequence[NDArray], returned: dict[Slice, dict[str, NDArray]]
    ) -> list[NDArray]:
        """The gradients of a slice's outputs: the caller's, and then those from the head."""
        program, trunk, heads = (
            self._program,
            self._program.trunk,
            self._heads(False, out_grads, rows),
        )
        if not program.two_passes:
            return heads
        assert trunk is not None
        outputs = self.binding.runner(trunk, rows).outputs
        # Every output needs an entry, though a loss or a BlockGrad never reads its own.
        for place, output in list(enumerate(outputs))[len(heads) :]:
            op = trunk.graph.nodes[trunk.outputs[place][0]]["op"]
            unread = op in LOSSES or op in NO_GRADIENT or place >= program.borders[0].place
            heads.append(output if unread else mx.nd.zeros(output.shape, mx.cpu(), output.dtype))
        span = next(span for span in self.layout.spans if span.start <= rows.start < span.stop)
        for name, place, learns in program.borders:
            value = program.value(False, place)
            if learns and value.rows:
                start, stop = rows.start - span.start, rows.stop - span.start
                heads[place] = rows_of(value, returned[span][name], start, stop)
            elif learns:
                heads[place] = returned[span][name] * (
                    1 if value.kind == SUM else rows.rows / span.rows
                )
        return heads

    def _head_forward(self, spans: Sequence[Slice], is_train: bool) -> None:
        head = self._program.head
        for turn in in_rounds(spans) if head else ():
            assert head is not None
            runners = [self.binding.runner(head, span) for span in turn]
            for runner, span in zip(runners, turn):
                self._load(runner, span)
                for border in self._program.borders:
                    self.results.border(border.place, span).copyto(runner.inputs[border.name])
            self._line_up(head)
            for runner, span in zip(runners, turn):
                outputs = runner.executor.forward(is_train)
                self.results.head[span] = [output.copyto(mx.cpu()) for output in outputs]
                self._in_head[span.device] = span

    def _head_backward(self, out_grads: Sequence[NDArray]) -> dict[Slice, dict[str, NDArray]]:
        """Each span's gradients for the trunk, on the host."""
        head, returned = self._program.head, {}
        learning = [border.name for border in self._program.borders if border.learns]
        for turn in in_rounds(self.layout.spans):
            assert head is not None
            if any(self._in_head.get(span.device) != span for span in turn):
                self._head_forward(turn, self.is_train)
            self._backward(head, {span: self._heads(True, out_grads, span) for span in turn})
            for span in turn:
                gradients = self.binding.runner(head, span).input_grads
                returned[span] = {name: gradients[name].copyto(mx.cpu()) for name in learning}
        if head and len(self.layout.spans) < len(self.layout.shares.counts):
            share_statistics(head, self.binding.replicas)
        return returned

    def _heads(self, in_head: bool, out_grads: Sequence[NDArray], rows: Slice) -> list[NDArray]:
        return [
            self.results.gradient(index, whole, rows)
            for index, (whole, place) in enumerate(zip(out_grads, self._program.places))
            if place[0] == in_head
        ]

    def _clear_input_grads(self) -> None:
        graph, kept = self.binding.graph, self.binding.input_grads
        for desc in graph.descs:
            request = self.binding.replicas[0].requests[desc.name]
            if request != "null" and desc.name not in kept:
                dtype = graph.types[graph.network.variables[desc.name], 0]
                counts, axis = self.layout.shares.counts, graph.axes[desc.name]
                shapes = [arrays.with_length(desc.shape, axis, count) for count in counts]
                kept[desc.name] = [mx.nd.zeros(shape, mx.cpu(), dtype) for shape in shapes]
            elif request == "write":
                for array in kept[desc.name]:
                    array[:] = 0

    def _collect_input_grads(self, runner: Runner, rows: Slice) -> None:
        for name, sums in self.binding.input_grads.items():
            if name not in runner.input_grads:
                continue
            term, axis = runner.input_grads[name].copyto(mx.cpu()), self._axes[name]
            if axis < 0:
                sums[rows.device] += term
                continue
            for share in self.layout.shares.ranges:
                start, stop = max(rows.start, share.start), min(rows.stop, share.stop)
                if start < stop:
                    at = (*[slice(None)] * axis, slice(start - share.start, stop - share.start))
                    sums[share.device][at] += cut(term, axis, start - rows.start, stop - rows.start)


_AS_IT_IS = contextlib.nullcontext()


@contextlib.contextmanager
def _seeded(seed: int, ctx: mx.Context) -> Iterator[None]:
    # All CPU contexts share one generator, from which a prefetch thread's transforms draw too.
    with _AS_IT_IS if ctx.device_type == "gpu" else threads_paused():
        mx.random.seed(seed, ctx)
        yield
