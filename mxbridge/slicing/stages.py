"""Cuts a graph into a list of stages, each of which runs in slices or whole.

Stages have *positions*: even for sliced stages, and odd for whole ones. A node that needs a sum
over the rows of an earlier array, as BatchNorm does, stands two positions after that array.
"""

from __future__ import annotations

import collections
import functools
from dataclasses import dataclass, field
from typing import Collection, Iterable, Mapping

import numpy as np

from .graph import Graph, Shapes
from .network import Entry, Node
from .operators import COUNTED, LOSSES, NO_GRADIENT, TABLE
from .rules import MEAN, SUM
from .tracing import Trace, trace_of

_COSTLY = {"Convolution", "Deconvolution", "FullyConnected", "RNN", "batch_dot", "dot"}


@dataclass(eq=False)
class Stage:
    whole: bool
    #: It keeps its activations for the backward pass. Any other stage runs again there.
    keeps: bool
    #: Its nodes in order, with the constants and the arrays of earlier stages that it recomputes.
    nodes: list[int]
    #: The arrays that it takes from the batch or from earlier stages.
    reads: list[Entry]
    #: The arrays that it gives to later stages, or as outputs.
    writes: list[Entry]
    #: The later nodes whose sums over the rows it gathers, and the array that each is taken from.
    gathers: dict[int, Entry] = field(default_factory=dict)
    #: Of ``writes``, those that get a gradient. Of ``reads``, those that it gives one.
    pulled: list[Entry] = field(default_factory=list)
    learns: list[Entry] = field(default_factory=list)
    #: The nodes that its backward pass runs through, weights included. Empty if it has none.
    backward: set[int] = field(default_factory=set)
    draws: bool = False


class Program:
    """The stages for one graph.

    :param requests: The ``grad_req`` of each argument that has a gradient.
    :param direct: There is one whole stage, as in stock.
    :param norms: The BatchNorms that take their statistics from more rows than a slice has.
    :param once: Each device has one slice and room for all its activations, so none runs again.
    :param twice: As for :class:`Trace`.
    """

    def __init__(
        self,
        graph: Graph,
        requests: Mapping[str, str],
        direct: bool,
        norms: Collection[int] = (),
        once: bool = False,
        twice: bool = False,
    ) -> None:
        self.graph, self.requests, self.direct, self._twice = graph, requests, direct, twice
        self._sizes: dict[Stage, list[int]] = {}
        self.learning = _learning(graph, requests)
        #: The nodes that need a sum over the rows, and the array that it is taken from.
        self.totals: dict[int, Entry] = {}
        if direct:
            network, nodes = graph.network, list(range(len(graph.nodes)))
            reads = [(n, 0) for name, n in network.variables.items() if name not in graph.weights]
            learns = [entry for entry in reads if entry[0] in self.learning]
            self.stages = [Stage(True, True, nodes, reads, network.outputs)]
            self.stages[0].learns, self.stages[0].backward = learns, self.learning
            self.stages[0].draws = any(node.draws for node in graph.nodes)
            return
        trace = self.trace
        for number, node in enumerate(graph.nodes):
            counted = trace.losses.get(number) == COUNTED and number in self.learning
            if counted or (number in norms and number not in trace.whole):
                self.totals[number] = node.inputs[node.op == "SoftmaxOutput"]
        self._readers = collections.defaultdict(list)
        for number, node in enumerate(graph.nodes):
            for entry in node.inputs:
                self._readers[entry].append(number)
        self._home = self._latest(self._earliest())
        self._kept = self._choose_kept()
        self.stages = self._assemble(once)
        self._plan_backward()

    @property
    def trace(self) -> Trace:
        return trace_of(self.graph, self._twice)

    def edits(self, rows: int) -> dict[int, Node]:
        """The nodes to replace for this many rows."""
        sized = rows != self.graph.rows and (self.graph.fixed or not self.direct)
        return {**self.graph.edits_for(rows), **(self.trace.edits(rows) if sized else {})}

    def shapes_for(self, rows: int) -> Shapes | None:
        """Every array's shape, or None if the whole stages can't take this many rows."""
        return self.graph.shapes if rows == self.graph.rows else self.trace.shapes_for(rows)

    @functools.cached_property
    def last_learning(self) -> int:
        """The last stage that has a backward pass, or -1."""
        return max((n for n, stage in enumerate(self.stages) if stage.backward), default=-1)

    @functools.cached_property
    def kept(self) -> list[Entry]:
        """The computed arrays that wait between stages."""
        read = {entry for stage in self.stages for entry in stage.reads}
        return sorted(entry for entry in read if self.graph.nodes[entry[0]].op != "null")

    @functools.cached_property
    def draws(self) -> bool:
        """Whether slices repeat random draws."""
        return any(stage.draws and not stage.keeps for stage in self.stages)

    @functools.cached_property
    def divided_last(self) -> int | None:
        """A counted loss that all gradients come from, if they are the weights' and can be scaled.

        Dividing their sums by its count saves three arrays of the scores' size in each slice.
        """
        graph, requests = self.graph, self.requests
        sources = [number for number in self.learning if self._may_be_loss(number)]
        sources += [entry[0] for entry in graph.network.outputs if self._takes_gradient(entry)]
        fresh = all(how == "write" and name in graph.weights for name, how in requests.items())
        fits = np.dtype("float16") not in graph.types.values()  # An undivided sum might overflow.
        lone = len(sources) == 1 and sources[0] in self.totals.keys() & self.trace.losses.keys()
        # SyncBatchNorm mixes the devices' gradients, and each device may have its own count.
        apart = not any(node.is_synchronized for node in graph.nodes)
        return sources[0] if lone and fresh and fits and apart else None

    def sizes_of(self, stage: Stage) -> list[int]:
        """The bytes of a stage's arrays for the graph's own number of rows, largest first."""
        if stage not in self._sizes:
            graph, own = self.graph, set(stage.nodes)
            own -= set(graph.network.variables.values())
            computed = [entry for entry in graph.network.entries if entry[0] in own]
            arrays = *computed, *stage.reads, *stage.pulled, *stage.learns
            sizes = list(map(graph.bytes_of, arrays))
            for number, index in computed:
                if graph.nodes[number].op == "RNN" and not index:  # Its gates, in each layer.
                    layers = graph.nodes[number].get("num_layers")
                    sizes.append(graph.bytes_of((number, 0)) * 6 * layers)
            self._sizes[stage] = sorted(sizes, reverse=True)
        return self._sizes[stage]

    def has_whole_loss(self) -> bool:
        """Whether a loss needs all the rows at once, so that none can be left out of it."""
        outputs, trace = {entry[0] for entry in self.graph.network.outputs}, self.trace
        joined = {entry[0] for entry, value in trace.values.items() if not value.rows}
        losses = {n for n in trace.whole if self.graph.nodes[n].op in LOSSES}
        return not (trace.whole & self.learning).isdisjoint(outputs | joined | losses)

    def repeats(self, stage: Stage) -> bool:
        """Whether a stage must run forward before its gradients are known, and again for them."""
        last = stage is self.stages[self.last_learning] and not stage.pulled
        return bool(stage.backward) and not stage.keeps and not last

    def _sources(self, number: int) -> Iterable[tuple[Entry, int]]:
        """A node's inputs other than constants, each with the positions that must lie between."""
        trace = self.trace
        for entry in self.graph.nodes[number].inputs:
            if entry[0] in trace.constant:
                continue
            summed = trace.values[entry].kind in (SUM, MEAN) and number not in trace.linear
            if entry == self.totals.get(number):
                yield entry, 2 + (entry[0] in trace.whole)
            elif (entry[0] in trace.whole) != (number in trace.whole):
                yield entry, 1
            else:
                yield entry, 2 * (summed and number not in trace.whole)

    def _earliest(self) -> list[int]:
        positions: list[int] = []
        for number in range(len(self.graph.nodes)):
            after = [positions[entry[0]] + gap for entry, gap in self._sources(number)]
            positions.append(max(after, default=int(number in self.trace.whole)))
        return positions

    def _latest(self, earliest: list[int]) -> list[int]:
        """Sliced nodes run as late as they can, so that their arrays needn't wait for a count."""
        whole = self.trace.whole
        last = max((earliest[number] for number in self.learning - whole), default=0)
        home = list(earliest)
        limits: dict[int, list[int]] = collections.defaultdict(list)
        for number in reversed(range(len(home))):
            if number not in whole:
                home[number] = min(limits[number], default=max(last, earliest[number]))
            for entry, gap in self._sources(number):
                limits[entry[0]].append(home[number] - gap)
        return home

    def _is_read(self, entry: Entry, position: int) -> bool:
        """Whether the stage at ``position`` is given an array, and doesn't compute it."""
        node = self.graph.nodes[entry[0]]
        if node.op == "null":
            return node.name not in self.graph.weights
        return entry in self._kept and self._home[entry[0]] != position

    def _choose_kept(self) -> set[Entry]:
        """All that crosses between stages, but an array that is cheap to get from smaller ones."""
        trace, home, size = self.trace, self._home, self.graph.bytes_of
        crossing = {
            entry
            for entry, readers in self._readers.items()
            if entry[0] not in trace.constant and any(home[n] != home[entry[0]] for n in readers)
        }
        kept = set(crossing)
        for entry in sorted(crossing, reverse=True):
            readers = self._readers[entry]
            if self._is_plain(entry) and trace.whole.isdisjoint(readers):
                sources = self._recipe(entry, crossing)
                # Each reader's stage would compute it again.
                if sum(map(size, sources)) * len(set(readers)) ** 2 < size(entry):
                    kept = (kept - {entry}) | sources
        return kept

    def _is_plain(self, entry: Entry) -> bool:
        """Whether an array can be computed again in another stage, with no other effect."""
        number, trace, node = entry[0], self.trace, self.graph.nodes[entry[0]]
        moves_state = node.takes_statistics and number not in self.totals
        special = node.op == "null" or number in trace.whole or number in trace.losses
        return bool(trace.values[entry].rows) and not (special or moves_state or node.draws)

    def _recipe(self, target: Entry, crossing: set[Entry]) -> set[Entry]:
        """The arrays that give ``target`` through at most one costly operator."""
        sources, seen, queue, spent = set(), {target}, [target], False
        for entry in queue:
            costly = self.graph.nodes[entry[0]].op in _COSTLY
            if entry != target and (
                entry in crossing or not self._is_plain(entry) or (costly and spent)
            ):
                sources.add(entry)
                continue
            spent |= costly
            queue += (new := {source for source, _ in self._sources(entry[0])} - seen)
            seen |= new
        return sources

    def _assemble(self, once: bool) -> list[Stage]:
        trace, home, nodes = self.trace, self._home, self.graph.nodes
        writes = collections.defaultdict(list)
        gathers: dict[int, dict[int, Entry]] = collections.defaultdict(dict)
        for number, entry in self.totals.items():
            given = nodes[entry[0]].op == "null" or entry[0] in trace.whole
            gathers[home[number] - 2 if given else home[entry[0]]][number] = entry
        kept = [entry for entry in sorted(self._kept) if nodes[entry[0]].op != "null"]
        for entry in dict.fromkeys([*self.graph.network.outputs, *kept]):
            writes[home[entry[0]]].append(entry)

        stages = []
        for position in sorted({*writes, *gathers}):
            own, reads = set(), set()
            queue = [*writes[position], *gathers[position].values()]
            for entry in queue:
                if self._is_read(entry, position):
                    reads.add(entry)
                elif entry[0] not in own:
                    own.add(entry[0])
                    queue += nodes[entry[0]].inputs
            whole = position % 2 == 1
            stage = Stage(whole, whole or once, sorted(own), sorted(reads), writes[position])
            stage.gathers, stage.draws = gathers[position], any(nodes[n].draws for n in own)
            stages.append(stage)
        return stages

    def _plan_backward(self) -> None:
        """Follow the gradients from the losses and the outputs, through the stages in reverse."""
        nodes, types = self.graph.nodes, self.graph.types
        wanted = set(self.graph.network.outputs)
        for stage in reversed(self.stages):
            stage.pulled = [e for e in stage.writes if e in wanted and self._takes_gradient(e)]
            pulled_by_norms = [e for n, e in stage.gathers.items() if nodes[n].takes_statistics]
            reached = {*stage.pulled, *filter(self._takes_gradient, pulled_by_norms)}
            reached_nodes = {entry[0] for entry in reached}
            for number in reversed(stage.nodes):
                if number in self.learning and (
                    self._may_be_loss(number) or number in reached_nodes
                ):
                    stage.backward.add(number)
                    reached.update(nodes[number].inputs)
                    reached_nodes.update(entry[0] for entry in nodes[number].inputs)
            stage.learns = [
                entry
                for entry in stage.reads
                if entry in reached and entry[0] in self.learning and types[entry].kind == "f"
            ]
            stage.backward.update(entry[0] for entry in stage.learns)
            wanted.update(stage.learns)

    def _may_be_loss(self, number: int) -> bool:
        """An unknown operator may make a gradient of its own too."""
        op = self.graph.nodes[number].op
        return op in LOSSES or (op not in TABLE and op != "null")

    def _takes_gradient(self, entry: Entry) -> bool:
        own_gradient = self.graph.nodes[entry[0]].op in LOSSES
        floats = self.graph.types[entry].kind == "f"
        return entry[0] in self.learning and floats and not own_gradient


def _learning(graph: Graph, requests: Mapping[str, str]) -> set[int]:
    """The nodes whose gradient would reach something that asks for one."""
    found: set[int] = set()
    for number, node in enumerate(graph.nodes):
        asks = node.op == "null" and node.name in requests
        passes = node.op not in NO_GRADIENT and any(e[0] in found for e in node.inputs)
        if passes and node.op == "SoftmaxOutput" and node.get("out_grad"):
            raise ValueError(
                f"{node} has out_grad=True, but MXNet would ignore the gradient that it is given. "
                "Build the loss from log_softmax and pick, or bind with for_training=False."
            )
        if asks or passes:
            found.add(number)
    return found
