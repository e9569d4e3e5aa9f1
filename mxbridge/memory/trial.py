"""Runs one part of a graph on some rows to measure its memory, and leaves the model as it was.

MXNet's static plan leaves out operators' scratch and the pool's rounding, so only a run can tell.
"""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, field
from typing import Hashable, Iterator, Mapping, NamedTuple, Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..batch import arrays
from ..slicing.binding import Binding, Runner, Tune
from ..slicing.custom import same_draws_afterwards
from ..slicing.gradients import Gradients, like
from ..slicing.graph import Graph
from ..slicing.joining import cut
from ..slicing.layout import Layout, Shares, Slice
from ..slicing.network import Network, attribute, draws, with_attributes
from ..slicing.parts import Part, Program
from ..slicing.replica import Replica
from ..slicing.shapes import Shape
from ..slicing.statistics import Statistics
from . import gpu
from .meters import Meter


class Reading(NamedTuple):
    """The bytes that one executor takes for a number of rows."""

    rows: int
    total: int
    #: Of those, the activations, which an executor for fewer rows would use too.
    shared: int = 0
    #: Temporary space, which all CPU contexts keep on ``cpu(0)``.
    on_host: int = 0


@dataclass
class Model:
    """What trials run on. Without ``replicas`` they use zeros, and without a ``batch`` ones."""

    requests: Mapping[str, str]
    replicas: Sequence[Replica] = ()
    batch: Mapping[str, NDArray] = field(default_factory=dict)
    #: The gradients may hold something, which a trial must put back.
    in_use: bool = True
    #: What trials have found, which a network that differs only in its constants may take over.
    readings: dict[Hashable, dict[int, Reading]] = field(default_factory=dict)


class Trial:
    def __init__(
        self, program: Program, part: Part, model: Model, tune: Tune, recomputes: bool
    ) -> None:
        self._program, self._part, self._model = program, part, model
        self._tune, self._recomputes = tune, recomputes

    @contextlib.contextmanager
    def replica_on(self, ctx: mx.Context) -> Iterator[Replica]:
        """On a GPU that is the model's own, since a second copy might not fit."""
        graph, model = self._part.graph, self._model
        own = next((replica for replica in model.replicas if replica.ctx == ctx), None)
        if own is None or not gpu.is_gpu(ctx):
            yield _stand_in(graph, model, ctx)
            return
        statistics = Statistics(own, graph.network.auxiliary)
        saved = [(g, g.copyto(mx.cpu())) for g in own.gradients.values() if model.in_use]
        try:
            with same_draws_afterwards():
                yield Replica(ctx, own.requests, own.weights, own.gradients)
        finally:
            statistics.settle()
            for gradient, old in saved:
                old.copyto(gradient)
            if not model.in_use:
                Gradients(own.gradients.values()).zero()

    def read(self, meter: Meter, replica: Replica, rows: int, room: float) -> Reading:
        """What can't be within ``room`` bytes even by the static plan is not run."""
        inputs = self.input_bytes(rows, replica.ctx)
        if inputs > room:
            return Reading(rows, inputs, inputs)
        before = meter.held()
        runner = self._bind(replica, rows)
        planned = inputs + (int(runner.executor.debug_str().split("\n")[-3].split()[1]) << 20)
        if planned > room:
            return Reading(rows, planned, planned)
        self._exercise(runner, rows)
        total = meter.peak() - before
        # An executor that has run keeps private buffers: RNN reserves, MKLDNN's other layouts.
        # The static plan has only what executors can share, but counts in whole MiB.
        shared = planned - inputs if planned - inputs >= 16 << 20 else 0
        if not shared:
            twin = self._bind(replica, rows, runner)
            del runner
            held = meter.held()
            del twin
            shared = held - meter.held() - inputs
        return Reading(rows, total, min(total, max(0, shared)))

    def input_bytes(self, rows: int, ctx: mx.Context) -> int:
        types, inputs = self._part.graph.types, self._part.inputs(rows).values()
        return sum(gpu.taken(math.prod(shape) * types[e].itemsize, ctx) for e, shape in inputs)

    def _bind(self, replica: Replica, rows: int, parent: Runner | None = None) -> Runner:
        def tune(symbol: mx.sym.Symbol, shapes: Mapping[str, Shape]) -> mx.sym.Symbol:
            symbol = self._tune(symbol, shapes)
            return (
                _without_draws(symbol) if self._part.draws and gpu.is_gpu(replica.ctx) else symbol
            )

        first = Slice(0, 0, rows)
        layout = Layout(self._program, Shares([2 * rows]), [[first], [first]], [])
        binding = Binding(layout, [replica], tune, self._recomputes)
        binding.pools = [parent and parent.executor]
        return binding.runner(self._part, first)

    def _exercise(self, runner: Runner, rows: int) -> None:
        random, axes = np.random.RandomState(0), self._part.graph.axes
        for name, target in runner.inputs.items():
            given, axis = self._model.batch.get(name), axes.get(name, -1)
            if given is not None and not gpu.is_gpu(given.context):
                enough = given if axis < 0 else arrays.repeat_rows(given, rows, axis)
                cut(enough, axis, 0, rows).copyto(target)
            elif name in self._part.given.values():
                target[:] = mx.nd.array(random.uniform(size=target.shape), mx.cpu(), target.dtype)
            elif target.stype == "default":
                target[:] = 1  # Valid as a class, an index and a sequence's length.
        # Some buffers appear only in prediction, or only in the training pass after it.
        for is_train in [True, False, True] if runner.learns else [False]:
            outputs = runner.executor.forward(is_train=is_train)
            if is_train:
                runner.backward(outputs)


def _stand_in(graph: Graph, model: Model, ctx: mx.Context) -> Replica:
    if model.replicas and not gpu.is_gpu(model.replicas[0].ctx):
        first = model.replicas[0]
        weights = {name: array.copyto(ctx) for name, array in first.weights.items()}
        gradients = {name: like(array, ctx) for name, array in first.gradients.items()}
    else:
        types = {name: graph.types[graph.network.variables[name], 0] for name in graph.weights}
        weights = {name: mx.nd.zeros(s, ctx, types[name]) for name, s in graph.weights.items()}
        trained = [name for name in weights if model.requests.get(name, "null") != "null"]
        gradients = {name: like(weights[name]) for name in trained}
    return Replica(ctx, model.requests, weights, gradients)


def _without_draws(symbol: mx.sym.Symbol) -> mx.sym.Symbol:
    """The same arrays, from operators that leave the random generators alone."""
    network, edits = Network(symbol), {}
    for number, node in enumerate(network.nodes):
        op = node["op"] if draws(node) else None
        if op in ("Dropout", "RNN"):
            edits[number] = with_attributes(node, p=0)
        elif op == "LeakyReLU":
            edits[number] = with_attributes(node, act_type="leaky")
        elif op and op.endswith("_like"):
            edits[number] = {**node, "op": "zeros_like", "attrs": {}}
        elif op and op.startswith("_random_") and not node["inputs"]:
            dtype = attribute(node, "dtype") or "float32"
            attrs = {"shape": node["attrs"].get("shape", "()"), "dtype": dtype}
            edits[number] = {**node, "op": "_zeros", "attrs": attrs}
    return network.build(network.outputs, edits)
