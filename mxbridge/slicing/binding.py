"""The executors for one layout of a batch. Each is bound when it is first needed."""

from __future__ import annotations

import contextlib
import os
from typing import Callable, Iterator, Mapping, Sequence

import mxnet as mx
from mxnet.executor import Executor
from mxnet.ndarray import NDArray

from .gradients import Gradients, like, overwritten
from .layout import Layout, Slice, in_rounds
from .network import RECOMPUTED, attribute
from .parts import Part
from .replica import Replica
from .shapes import Shape

#: Changes a symbol's use of memory, given its inputs' shapes, and none of its results.
Tune = Callable[[mx.sym.Symbol, Mapping[str, Shape]], mx.sym.Symbol]
_STORAGE = {1: "row_sparse", 2: "csr"}


class Runner:
    """One executor, on a replica's weights and gradients and with inputs of its own."""

    def __init__(
        self,
        binding: Binding,
        replica: Replica,
        part: Part,
        rows: int,
        symbol: mx.sym.Symbol,
        parent: Executor | None,
    ) -> None:
        graph, direct = part.graph, binding.layout.direct
        arrays = {n: replica.weights[n] for n in part.variables if n in graph.weights}
        #: The arrays that a step has to fill.
        self.inputs: dict[str, NDArray] = {}
        for name, (entry, shape) in part.inputs(rows).items():
            kept = replica.states.get(name, replica.weights.get(name))
            # A state without rows is never cut, and otherwise only a whole share can use its own.
            usable = name in graph.unfed and (direct or name not in binding.cut_states)
            if usable and kept is not None and kept.shape == shape:
                arrays[name] = kept
                continue
            node = graph.nodes[entry[0]]
            ctx = (replica.group2ctx or {}).get(node.get("attrs", {}).get("__ctx_group__"))
            stype = _STORAGE.get(attribute(node, "__storage_type__"))
            arrays[name] = mx.nd.zeros(shape, ctx or replica.ctx, graph.types[entry], stype)
            self.inputs[name] = arrays[name]

        requests = {n: r for n, r in replica.requests.items() if n in arrays and r != "null"}
        requests.update((b.name, "write") for b in binding.layout.program.borders if b.learns)
        requests = {name: request for name, request in requests.items() if name in arrays}
        weights = [name for name in requests if name in graph.weights]
        #: The gradients of the inputs that have one.
        self.input_grads = {
            name: mx.nd.zeros(arrays[name].shape, arrays[name].context, arrays[name].dtype)
            for name in requests
            if name not in graph.weights
        }
        if not direct:
            requests.update(dict.fromkeys(self.input_grads, "write"))
            requests.update(dict.fromkeys(weights, "add"))
        gradients = {**{name: replica.gradients[name] for name in weights}, **self.input_grads}

        added = [name for name, request in requests.items() if request == "add"]
        unable = overwritten(graph.nodes, part.nodes.values()) if added else set()
        by_hand = [name for name in added if name in unable or gradients[name].stype != "default"]
        self._sums = Gradients(gradients[name] for name in by_hand)
        self._terms = [like(gradients[name]) for name in by_hand]
        requests.update(dict.fromkeys(by_hand, "write"))
        written = {**gradients, **dict(zip(by_hand, self._terms))}

        self.learns = bool(requests)
        # Without a gradient, MKLDNN would fold BatchNorm into convolutions as for prediction.
        frozen = bool(replica.gradients) and not requests
        with environment(MXNET_SUBGRAPH_BACKEND="NONE" if frozen else None), fusion(
            binding.mirrors
        ):
            self.executor: Executor = symbol.bind(
                replica.ctx, arrays, written, requests, arrays, replica.group2ctx, parent
            )
        #: The executor's own attribute is for the user, and may show a whole share's.
        self.outputs: list[NDArray] = self.executor.outputs
        if by_hand:
            # Whoever reads or zeroes an executor's gradients means the sums.
            self.executor.grad_arrays = list(map(gradients.get, symbol.list_arguments()))
        replica.adopt(self.executor)

    def backward(self, heads: Sequence[NDArray]) -> None:
        if self.learns:
            self.executor.backward(list(heads))
            if self._terms:
                self._sums.add(self._terms)


class Binding:
    """``pools`` has for each device an executor whose memory the trunk may share, or None."""

    def __init__(
        self,
        layout: Layout,
        replicas: Sequence[Replica],
        tune: Tune | None = None,
        recomputes: bool = False,
    ) -> None:
        self.layout, self.replicas, self._tune = layout, replicas, tune
        self.graph = graph = layout.program.graph
        self.mirrors = recomputes or any(RECOMPUTED in n.get("attrs", {}) for n in graph.nodes)
        self.pools: list[Executor | None] = [None] * len(replicas)
        #: It is for a module's bound shapes, which keep their executors unless there is a limit.
        self.pinned = False
        #: Called before the executors go, by whoever still needs their outputs.
        self.on_release: Callable[[], None] | None = None
        #: The axis of each state that has rows.
        self.cut_states = {}
        for name in replicas[0].states:
            rows = layout.program.views.by_shape.values[graph.network.variables[name], 0].rows
            if rows:
                self.cut_states[name] = rows.axis
        #: The gradients of the data, for each busy device, where no one executor holds them.
        self.input_grads: dict[str, list[NDArray]] = {}
        self._symbols: dict[tuple[Part, int, float], mx.sym.Symbol] = {}
        self._runners: dict[tuple[Part, int, int, float], Runner] = {}

    def runner(self, part: Part, rows: Slice) -> Runner:
        weight = rows.weight if rows.weight != 1 and part.means else 1
        key = part, rows.device, rows.stop - rows.start, weight
        if key not in self._runners:
            # The head's activations must outlast the trunk's second pass.
            shares = part is self.layout.program.trunk
            parent = self.pools[rows.device] if shares else None
            symbol = self._symbol(part, rows.rows, weight)
            runner = Runner(self, self.replicas[rows.device], part, rows.rows, symbol, parent)
            if shares and parent is None:
                self.pools[rows.device] = runner.executor
            self._runners[key] = runner
        return self._runners[key]

    def main_runners(self) -> list[Runner]:
        """For each device, the one that runs most of its rows."""
        program, layout = self.layout.program, self.layout
        part = program.trunk or program.head
        assert part is not None
        busy = layout.rounds[0] if program.trunk else in_rounds(layout.spans)[0]
        idle = [busy[-1]._replace(device=device) for device in range(len(busy), len(self.replicas))]
        return [self.runner(part, rows) for rows in busy + idle]

    def release(self) -> bool:
        """Free the executors, and say whether there were any."""
        if self.on_release:
            self.on_release()
        had, self._runners, self.pools = bool(self._runners), {}, [None] * len(self.replicas)
        return had

    def _symbol(self, part: Part, rows: int, weight: float) -> mx.sym.Symbol:
        if (part, rows, weight) not in self._symbols:
            symbol = part.symbol(rows, weight, repeatable=not self.layout.direct)
            if self._tune:
                symbol = self._tune(symbol, part.shapes(rows))
            self._symbols[part, rows, weight] = symbol
        return self._symbols[part, rows, weight]


def fusion(mirrors: bool) -> contextlib.AbstractContextManager[None]:
    """The context in which to bind. A GPU's operator fusion fails on most recomputed graphs."""
    return environment(MXNET_USE_FUSION="0" if mirrors else None)


@contextlib.contextmanager
def environment(**settings: str | None) -> Iterator[None]:
    """Set the variables that aren't None for a while. MXNet reads these anew at each bind."""
    before = {name: os.environ.get(name) for name, value in settings.items() if value is not None}
    os.environ.update({name: str(settings[name]) for name in before})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
