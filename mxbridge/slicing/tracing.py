"""Follows the rows of a batch through a graph, to find what slices can compute."""

from __future__ import annotations

import collections
from typing import NamedTuple

from ..batch.arrays import with_length
from . import custom
from .call import CONSTANT, MEAN, ROWS, SUM, WHOLE, Answer, Call, Rows
from .graph import Graph
from .network import Entry, Node, draws, inputs_of
from .operators import (
    ADDING,
    FILLERS,
    LOSSES,
    NO_GRADIENT,
    SCALING,
    SHIFTING,
    TABLE,
    counted_labels,
)
from .shapes import Shape


class Value(NamedTuple):
    """An array of ``shape`` for ``size`` rows. ``kind`` says how it follows from its slices."""

    kind: str
    shape: Shape
    size: int
    #: Where its rows lie. A WHOLE value has them too, if its rows only affect each other.
    rows: Rows | None = None

    def shape_for(self, rows: int) -> Shape:
        if not self.rows:
            return self.shape
        axis = self.rows.axis
        return with_length(self.shape, axis, self.shape[axis] // self.size * rows)


class Trace:
    """The value of every array, from the table of operators.

    :param rigid: Slices have just the number of rows that is written into the graph.
    :param twice: Slices run twice, so their random draws must be repeatable.
    :param by_shape: Take an operator's output to keep the rows wherever its shape does. That never
        decides what is sliced, only how results are laid out and which losses count as means.
    """

    def __init__(
        self, graph: Graph, rigid: bool = False, twice: bool = False, by_shape: bool = False
    ) -> None:
        self.graph = graph
        self._rigid, self._twice, self._by_shape = rigid or by_shape, twice, by_shape
        self._wider = None if graph.fixed else graph.shapes_for(graph.rows + 1)
        self._counted = counted_labels(graph.network)
        self.values: dict[Entry, Value] = {}
        #: The loss nodes, each a SUM or a MEAN over the rows, or WHOLE.
        self.losses: dict[int, str] = {}
        self.custom_calls: list[Call] = []
        outputs = collections.defaultdict(list)
        for entry in graph.network.entries:
            outputs[entry[0]].append(entry)
        for entries in outputs.values():
            found = [self._value(entry) for entry in entries]
            if any(value.kind == WHOLE for value in found):
                found = [value._replace(kind=WHOLE) for value in found]
            self.values.update(zip(entries, found))

    def loss_kinds(self) -> set[str]:
        """Also of the outputs that take their gradient from the caller."""
        network, kinds = self.graph.network, set(self.losses.values())
        weights = {network.variables[name] for name in self.graph.weights}
        for entry in network.outputs:
            if weights & network.upstream([entry[0]], {*NO_GRADIENT, *LOSSES}):
                kind = self.values[entry].kind
                kinds.add({ROWS: SUM, CONSTANT: MEAN}.get(kind, kind))
        return kinds

    def _value(self, entry: Entry) -> Value:
        graph, node, shape = self.graph, self.graph.nodes[entry[0]], self.graph.shapes[entry]
        sources = [self.values[source] for source in inputs_of(node)]
        kinds = {source.kind for source in sources} - {CONSTANT}
        shapes, rows = [s.shape for s in sources], [s.rows for s in sources]
        call = Call(node, graph.rows, shapes, rows, entry[1], shape, self._growing(entry))

        if not sources:
            answer = self._of_source(node, call)
        elif not kinds:
            answer = self._of_weights(entry[0], call)
        elif any(rows) and shape and (kinds == {ROWS} or self._by_shape):
            answer = self._of_rows(entry[0], call)
        else:
            answer = _of_totals(call, sources)
        value = self._checked(entry, answer)
        if value.kind == WHOLE and self._by_shape and call.growing is not None:
            value = self._checked(entry, _likely_rows(call, call.growing))
        if any(rows) and kinds != {ROWS}:
            value = value._replace(kind=WHOLE)
        return self._as_loss(entry[0], call, value) if node["op"] in LOSSES else value

    def _of_source(self, node: Node, call: Call) -> Answer:
        axis = self.graph.axes.get(node["name"], -1) if node["op"] == "null" else -1
        if axis >= 0:
            return Rows(axis)
        if call.growing is None:
            return CONSTANT
        # MXNet has inferred the batch size for a state, a label or an RNN's first state.
        alike = node["op"] == "null" or node["op"] in FILLERS
        return Rows(call.growing) if alike and call.output[call.growing] == call.size else None

    def _of_weights(self, number: int, call: Call) -> Answer:
        op = call.node["op"]
        if op == "Custom" and not self._by_shape:
            return custom.probe(self.graph, number, call)
        return None if op in ("IdentityAttachKLSparseReg", "SVMOutput") else CONSTANT

    def _of_rows(self, number: int, call: Call) -> Answer:
        op = call.node["op"]
        if op == "Custom" and not self._by_shape:
            return custom.probe(self.graph, number, call)
        if op == "Custom":
            self.custom_calls.append(call)
        # cuDNN keeps the generator of a fused RNN's dropout to itself.
        if op not in TABLE or (self._twice and op == "RNN" and draws(call.node)):
            return None
        answer = TABLE[op](call)
        return None if call.rigid and not (self._rigid and self.graph.fixed) else answer

    def _as_loss(self, number: int, call: Call, value: Value) -> Value:
        kind: str | None
        if value.kind == ROWS and value.rows:
            kind = LOSSES[call.node["op"]](call, value.rows)
        elif value.kind == CONSTANT:
            kind = MEAN  # A penalty on the weights counts once, however many slices there are.
        else:
            kind = None if call.get("normalization") == "valid" else value.kind
        if number in self._counted and (self.graph.ignores_labels or not self._counted[number]):
            kind = None
        self.losses[number] = kind or WHOLE
        return value if kind else value._replace(kind=WHOLE)

    def _growing(self, entry: Entry) -> int | None:
        shape, wider = self.graph.shapes[entry], (self._wider or self.graph.shapes)[entry]
        axes = [axis for axis, pair in enumerate(zip(shape, wider)) if pair[0] != pair[1]]
        return axes[0] if len(axes) == 1 and len(shape) == len(wider) else None

    def _checked(self, entry: Entry, answer: Answer) -> Value:
        """The answer as a value, provided that the shapes at two batch sizes bear it out."""
        shape, size = self.graph.shapes[entry], self.graph.rows
        if isinstance(answer, Rows):
            value = Value(ROWS, shape, size, answer)
            fits = answer.axis < len(shape) and shape[answer.axis] % (size * answer.turns) == 0
        else:
            value, fits = Value(answer or WHOLE, shape, size), True
        if (
            fits
            and 0 not in shape
            and (not self._wider or value.shape_for(size + 1) == self._wider[entry])
        ):
            return value
        return Value(WHOLE, shape, size)


def _of_totals(call: Call, sources: list[Value]) -> Answer:
    op, kinds = call.node["op"], [source.kind for source in sources]
    if op in ADDING or op in SHIFTING:
        # A constant term comes out once from a mean of slices, but many times from their sum.
        terms = {MEAN if kind == CONSTANT else kind for kind in kinds}
        terms |= {MEAN} if op in SHIFTING else set()
        return terms.pop() if terms in ({SUM}, {MEAN}) else None
    floats = op == "Cast" and str(call.get("dtype")).startswith("float")
    return kinds[0] if (op in SCALING or floats) and kinds[0] in (SUM, MEAN) else None


def _likely_rows(call: Call, axis: int) -> Rows:
    for rows, shape in zip(call.rows, call.shapes):
        if rows and shape[rows.axis] == call.output[axis]:
            return Rows(axis, rows.turns)
    return Rows(axis)
