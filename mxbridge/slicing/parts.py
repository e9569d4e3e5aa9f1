"""Cuts a graph into a trunk, which treats rows apart, and a head, which is the rest."""

from __future__ import annotations

import functools
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

import mxnet as mx

from . import custom
from .call import MEAN, WHOLE
from .graph import Graph
from .network import Entry, Network, Node, attribute, draws, inputs_of, variable, with_attributes
from .operators import FILLERS, LOSSES, NO_GRADIENT, SYNCHRONIZED, TABLE
from .shapes import Shape, with_rows
from .tracing import Trace, Value


class Part:
    """The nodes that compute ``outputs`` from variables, and from the arrays in ``given``.

    No gradient is asked for the last ``blocked`` outputs.
    """

    def __init__(
        self,
        program: Program,
        outputs: Sequence[Entry],
        given: dict[Entry, str],
        blocked: int = 0,
    ) -> None:
        self._views, self._trace, self.graph = program.views, program.trace, program.graph
        self.outputs, self.given, self._blocked = list(outputs), given, blocked
        numbers = {entry[0] for entry in outputs}
        for number in reversed(range(len(self.graph.nodes))):
            if number in numbers:
                numbers.update(e[0] for e in inputs_of(self.graph.nodes[number]) if e not in given)
        self.nodes = {number: self.graph.nodes[number] for number in sorted(numbers)}
        self.variables = [node["name"] for node in self.nodes.values() if node["op"] == "null"]
        self.draws = any(map(draws, self.nodes.values()))
        self.synchronized = any(node["op"] == SYNCHRONIZED for node in self.nodes.values())

    @functools.cached_property
    def means(self) -> list[int]:
        losses = self._views.by_shape.losses
        return [number for number in self.nodes if losses.get(number) == MEAN]

    @functools.cached_property
    def activation_bytes(self) -> list[int]:
        """The size of each array that it computes, for the graph's own number of rows."""
        computed = {number for number, node in self.nodes.items() if node["op"] != "null"}
        return [self.graph.bytes_of(e) for e in self.graph.network.entries if e[0] in computed]

    def inputs(self, rows: int) -> dict[str, tuple[Entry, Shape]]:
        """Each array that is not a weight, with its shape for this many rows."""
        graph = self.graph
        fed = {desc.name: desc.shape for desc in with_rows(graph.descs, rows)}
        names = [name for name in self.variables if name not in graph.weights]
        entries = {name: (graph.network.variables[name], 0) for name in names}
        entries.update((name, entry) for entry, name in self.given.items())
        return {n: (e, fed.get(n) or self._shape(e, rows)) for n, e in entries.items()}

    def shapes(self, rows: int) -> dict[str, Shape]:
        """Of all its variables."""
        weights = self.graph.weights
        shapes = {name: weights[name] for name in self.variables if name in weights}
        return {**shapes, **{name: shape for name, (_, shape) in self.inputs(rows).items()}}

    def accepts(self, rows: int) -> bool:
        try:
            Network(self.symbol(rows, 1, False)).infer(self.shapes(rows))
        except mx.MXNetError:
            return False
        return True

    def symbol(self, rows: int, weight: float, repeatable: bool) -> mx.sym.Symbol:
        """For ``rows`` rows that are the fraction ``weight`` of those that a mean is taken over."""
        network, edits, added = self.graph.network, self.graph.edits_for(rows), []
        for number in self.means if weight != 1 else ():
            edits[number] = _weighted(self.nodes[number], weight)
        for number, node in self.nodes.items():
            if repeatable and node["op"] == "Dropout":
                edits[number] = with_attributes(node, cudnn_off=True)  # It has its own generator.
            elif self._trace and node["op"] in FILLERS:
                # What MXNet would infer its shape from may be in the other part.
                edits[number] = with_attributes(node, shape=self._shape((number, 0), rows))
        if not edits and self._trace is None:
            return network.symbol

        def add(node: Node) -> Entry:
            added.append(node)
            return len(network.nodes) + len(added) - 1, 0

        moved = {entry: add(variable(name)) for entry, name in self.given.items()}
        for number, node in self.nodes.items():
            if not moved.keys().isdisjoint(inputs_of(node)):
                inputs = [[*moved.get(entry, entry), 0] for entry in inputs_of(node)]
                edits[number] = {**edits.get(number, node), "inputs": inputs}
        outputs = self.outputs[: len(self.outputs) - self._blocked]
        for place, entry in enumerate(outputs):
            # Of an output that is listed twice, MXNet would keep only one gradient.
            if self._trace and entry in outputs[:place]:
                outputs[place] = add(
                    {"op": "_copy", "name": f"to_head{place}", "inputs": [[*entry, 0]]}
                )
        for entry in self.outputs[len(outputs) :]:
            name = f"to_head{len(outputs)}"
            outputs.append(add({"op": "BlockGrad", "name": name, "inputs": [[*entry, 0]]}))
        return network.build(outputs, edits, added)

    def _shape(self, entry: Entry, rows: int) -> Shape:
        value = self._trace and self._trace.values[entry]
        if value and value.kind != WHOLE:
            return value.shape_for(rows)
        return (self.graph.shapes_for(rows) or self.graph.shapes)[entry]


class Views:
    """What has been worked out about one graph, each thing when it is first needed."""

    def __init__(self, graph: Graph, requests: Mapping[str, str]) -> None:
        self.graph, self._requests = graph, requests

    @functools.cached_property
    def learning(self) -> set[int]:
        """The nodes whose gradient would reach something that asks for one."""
        found: set[int] = set()
        for number, node in enumerate(self.graph.nodes):
            asks = node["op"] == "null" and self._requests.get(node["name"], "null") != "null"
            passes = node["op"] not in NO_GRADIENT and any(e[0] in found for e in node["inputs"])
            if asks or passes:
                found.add(number)
        return found

    @functools.cached_property
    def by_shape(self) -> Trace:
        return Trace(self.graph, by_shape=True)


class Border(NamedTuple):
    """An array that the trunk hands to the head."""

    name: str
    #: Its place among the trunk's outputs.
    place: int
    #: The head gives a gradient back for it.
    learns: bool


class Program:
    """A graph as a trunk that runs in slices and a head that doesn't. Either may be missing.

    Without a trace, the whole graph is the trunk.
    """

    trunk: Part | None
    head: Part | None

    def __init__(self, views: Views, trace: Trace | None = None) -> None:
        self.views, self.graph, self.trace = views, views.graph, trace
        outputs, nodes = self.graph.network.outputs, self.graph.nodes
        whole = {e[0] for e, v in trace.values.items() if v.kind == WHOLE} if trace else set()
        self.borders: list[Border] = []
        if not whole:
            self.trunk, self.head = Part(self, outputs, {}), None
            #: For each output of the graph, whether the head gives it, and its place in that part.
            self.places = [(False, place) for place in range(len(outputs))]
            return
        #: The first node that needs all the rows.
        self.start = nodes[min(whole)]
        in_head = [entry[0] in whole or nodes[entry[0]]["op"] == "null" for entry in outputs]
        self.places = [(side, in_head[:place].count(side)) for place, side in enumerate(in_head)]
        last = [entry for entry, side in zip(outputs, in_head) if side]
        first = [entry for entry, side in zip(outputs, in_head) if not side]

        read = _read_by(nodes, whole)
        crossing = [e for e in read if e[0] not in whole and nodes[e[0]]["op"] != "null"]
        reached = _read_by(nodes, self._passing_gradients(whole, last))
        learning = [entry for entry in reached if entry[0] in views.learning]
        floats = {entry for entry in learning if self.graph.types[entry].kind == "f"}
        crossing.sort(key=lambda entry: entry not in floats)
        given = {entry: f"from_trunk{place}" for place, entry in enumerate(crossing)}
        self.borders = [
            Border(given[entry], len(first) + place, entry in floats)
            for place, entry in enumerate(crossing)
        ]
        blocked = sum(not border.learns for border in self.borders)
        self.trunk = Part(self, first + crossing, {}, blocked) if first + crossing else None
        self.head = Part(self, last, given)

    @property
    def two_passes(self) -> bool:
        return any(border.learns for border in self.borders)

    def value(self, in_head: bool, place: int) -> Value:
        part = self.head if in_head else self.trunk
        assert part is not None
        trace = self.views.by_shape if in_head or not self.trace else self.trace
        return trace.values[part.outputs[place]]

    def _passing_gradients(self, head: set[int], outputs: list[Entry]) -> set[int]:
        """The head's nodes that may give their inputs a gradient. An unknown one may be a loss."""
        nodes = self.graph.nodes
        losses = [n for n in head if nodes[n]["op"] in LOSSES or nodes[n]["op"] not in TABLE]
        reached = self.graph.network.upstream([*losses, *(e[0] for e in outputs)], NO_GRADIENT)
        return {number for number in reached & head if nodes[number]["op"] not in NO_GRADIENT}


class Programs:
    """The ways to run one graph, whose arguments have these values of ``grad_req``."""

    def __init__(self, graph: Graph, requests: Mapping[str, str]) -> None:
        self.graph, self.views = graph, Views(graph, requests)
        self.whole = Program(self.views)
        self._cuts: dict[bool, Program] = {}

    @functools.cached_property
    def fixed(self) -> bool:
        """Whether the symbol needs its own number of rows, even if its shapes would take others."""
        graph = self.graph
        if graph.fixed or "Custom" not in graph.network.operators:
            return graph.fixed
        return any(custom.needs_its_rows(graph, call) for call in self.views.by_shape.custom_calls)

    def cut(self, rigid: bool) -> Program:
        """``rigid`` says that slices have just the number of rows written into the graph."""
        if rigid not in self._cuts:
            program = Program(self.views, Trace(self.graph, rigid))
            if program.two_passes and program.trunk and unrepeatable(program.trunk):
                program = Program(self.views, Trace(self.graph, rigid, twice=True))
            self._cuts[rigid] = program
        return self._cuts[rigid]


def unrepeatable(part: Part) -> Node | None:
    """A node whose random draws no seed brings back."""
    return next((n for n in part.nodes.values() if n["op"] == "RNN" and draws(n)), None)


def _read_by(nodes: list[Node], numbers: Iterable[int]) -> list[Entry]:
    return sorted({entry for number in numbers for entry in inputs_of(nodes[number])})


def _weighted(loss: Node, weight: float) -> Node:
    scale: Any = attribute(loss, "grad_scale", 1)
    if loss["op"] == "make_loss":  # It ignores its attributes, and MakeLoss is the same otherwise.
        scope = {key: text for key, text in loss.get("attrs", {}).items() if key.startswith("__")}
        loss, scale = {**loss, "op": "MakeLoss", "attrs": scope}, 1
    return with_attributes(loss, grad_scale=scale * weight)
