"""Follows the rows of a batch through a graph, to find which nodes can run in slices."""

from __future__ import annotations

import collections
from typing import NamedTuple

from ..batch.arrays import with_length
from .graph import Graph, Shapes
from .network import Entry, Node, Shape
from .operators import ADDING, FILLERS, LOSSES, SCALING, SHIFTING, TABLE
from .rules import CONSTANT, MEAN, ROWS, SUM, WHOLE, Answer, Call, Rows

# Even on weights alone, these must run once in a step.
_ONCE = {"Custom", "IdentityAttachKLSparseReg", "SVMOutput"}


class Value(NamedTuple):
    """An array of ``shape`` for ``size`` rows. ``kind`` says how it follows from its slices."""

    kind: str
    shape: Shape
    size: int
    #: Where its rows lie, if its kind is ROWS.
    rows: Rows | None = None

    def shape_for(self, rows: int) -> Shape:
        if not self.rows:
            return self.shape
        axis = self.rows.axis
        return with_length(self.shape, axis, self.shape[axis] // self.size * rows)


class Trace:
    """The value of every array, from the table of operators.

    The output of a whole node has rows wherever its shape grows with the batch. Any cut along that
    axis is exact for the nodes that treat it apart, whichever rows the entries came from.

    :param twice: Slices run twice, so their random draws must be repeatable.
    """

    def __init__(self, graph: Graph, twice: bool = False) -> None:
        self.graph, self._twice = graph, twice
        self._wider = None if graph.fixed else graph.shapes_for(graph.rows + 1)
        self.values: dict[Entry, Value] = {}
        #: The nodes that need all the rows at once.
        self.whole: set[int] = set()
        #: The nodes that depend on weights alone, which any stage computes for itself.
        self.constant: set[int] = set()
        #: The nodes that give each slice's term of a sum or a mean from other such terms.
        self.linear: set[int] = set()
        #: The sliced losses, each a SUM or a MEAN over the rows, or COUNTED.
        self.losses: dict[int, str] = {}
        #: A Custom operator has the number of rows written into it, or has failed on another.
        self.rigid = False
        #: The sliced nodes with the batch size in their attributes, which ``edits`` changes.
        self._sized: list[int] = []
        outputs = collections.defaultdict(list)
        for entry in graph.network.entries:
            outputs[entry[0]].append(entry)
        for number, entries in outputs.items():
            self._add(number, [self._call(entry) for entry in entries])

    def edits(self, rows: int) -> dict[int, Node]:
        """The nodes to replace, so that the sliced ones take this many rows."""
        edits = {}
        for number in self._sized if rows != self.graph.rows else ():
            node, value = self.graph.nodes[number], self.values[number, 0]
            assert value.rows is not None
            shape = value.shape_for(rows)
            if node.op == "slice":
                end = with_length(node.listed("end"), value.rows.axis, shape[value.rows.axis])
                edits[number] = node.with_attributes(end=end)
            elif "eshape" in node.op:
                edits[number] = node._replace(inputs=node.inputs[:1]).as_op("Reshape", shape=shape)
            else:
                edits[number] = node.with_attributes(shape=shape)
        return edits

    def shapes_for(self, rows: int) -> Shapes | None:
        """Every array's shape after ``edits``, or None if a whole node can't take these rows."""
        if self.rigid and rows != self.graph.rows:
            return None
        shapes = self.graph.shapes_for(rows, self.edits(rows) if self.graph.fixed else {})
        with_rows = ((entry, value) for entry, value in self.values.items() if value.rows)
        return (
            shapes if shapes and all(shapes[e] == v.shape_for(rows) for e, v in with_rows) else None
        )

    def _call(self, entry: Entry) -> Call:
        node, shape = self.graph.nodes[entry[0]], self.graph.shapes[entry]
        sources = [self.values[source] for source in node.inputs]
        wider = self._wider[entry] if self._wider else shape
        axes = [axis for axis, pair in enumerate(zip(shape, wider)) if pair[0] != pair[1]]
        growing = axes[0] if len(axes) == 1 and len(shape) == len(wider) else None
        shapes, rows = [each.shape for each in sources], [each.rows for each in sources]
        return Call(node, self.graph.rows, shapes, rows, entry[1], shape, growing)

    def _add(self, number: int, calls: list[Call]) -> None:
        node = calls[0].node
        found = [self._checked(number, call, self._answer(number, call)) for call in calls]
        # A size in the attributes must be the batch's, and not a number that happens to equal it.
        sized = any(call.rigid for call in calls)
        if not all(found) or (sized and self._wider):
            self.whole.add(number)
            found = [self._checked(number, call, self._of_whole(call)) for call in calls]
            found = [value or Value(WHOLE, c.output, c.size) for value, c in zip(found, calls)]
        values = [value for value in found if value]
        if number in self.whole:
            self.linear.discard(number)
        elif node.op in LOSSES and values[0].rows:
            self.losses[number] = LOSSES[node.op](calls[0], values[0].rows)
        elif node.op in LOSSES:
            # A penalty on the weights counts once, however many slices there are.
            self.losses[number] = SUM if values[0].kind == SUM else MEAN
        elif values[0].kind == CONSTANT and {e[0] for e in node.inputs} <= self.constant:
            self.constant.add(number)
        elif values[0].rows and (sized or node.op in FILLERS):
            self._sized.append(number)
        self.values.update(((number, call.index), value) for call, value in zip(calls, values))

    def _answer(self, number: int, call: Call) -> Answer:
        node, op = call.node, call.node.op
        kinds = [self.values[source].kind for source in node.inputs]
        if not kinds:
            return self._of_source(call)
        weights = self.graph.network.names_read(node)[1:]
        if node.takes_statistics and not self.graph.weights.keys() >= set(weights):
            return None
        counts = op in LOSSES and call.get("normalization") == "valid"
        if counts and (not any(call.rows) or self.graph.types[number, 0].itemsize < 4):
            return None
        if any(call.rows):
            # cuDNN keeps the generator of a fused RNN's dropout to itself.
            known = op in TABLE and not (self._twice and op == "RNN" and node.draws)
            return TABLE[op](call) if known and call.output else None
        if set(kinds) == {CONSTANT}:
            return None if op in _ONCE or node.draws or node.takes_statistics else CONSTANT
        self.linear.add(number)
        return _of_terms(call, kinds)

    def _of_source(self, call: Call) -> Answer:
        node, graph = call.node, self.graph
        if node.op == "null" and node.name in graph.weights:
            return CONSTANT
        if node.op == "null" and node.name in graph.axes:
            declared = graph.axes[node.name]
            return Rows(declared) if declared >= 0 else CONSTANT
        # A state, a label or an RNN's first state, with the batch size inferred or written in.
        sized = [axis for axis, length in enumerate(call.output) if length == call.size]
        axis = call.growing if self._wider else next(iter(sized), None)
        if axis in sized and (node.op == "null" or node.op in FILLERS):
            return Rows(axis or 0)
        return None if node.op in _ONCE or node.draws else CONSTANT

    def _of_whole(self, call: Call) -> Rows | None:
        shape, size, axis = call.output, call.size, call.growing
        divides = bool(shape) and shape[0] % size == 0 and any(call.rows)
        if axis is None and divides and call.node.op == "Custom" and shape[0] >= 2 * size:
            # Such as a fixed number of regions, sampled from all the images.
            self._wider, self.rigid = None, True
        if axis is None and divides and not self._wider:
            axis = 0
        if axis is None:
            return None
        pairs = zip(call.rows, call.shapes)
        turns = [rows.turns for rows, given in pairs if rows and given[rows.axis] == shape[axis]]
        return Rows(axis, turns[0] if turns else 1)

    def _checked(self, number: int, call: Call, answer: Answer) -> Value | None:
        """The answer as a value, provided that the shapes at two batch sizes bear it out."""
        shape, size = call.output, call.size
        if answer is None or 0 in shape:
            return None
        if not isinstance(answer, Rows):
            value = Value(answer, shape, size)
        elif answer.axis < len(shape) and shape[answer.axis] % (size * answer.turns) == 0:
            value = Value(ROWS, shape, size, answer)
        else:
            return None
        grows_so = not self._wider or value.shape_for(size + 1) == self._wider[number, call.index]
        return value if grows_so else None


def trace_of(graph: Graph, twice: bool = False) -> Trace:
    if twice not in graph.derived:
        graph.derived[twice] = Trace(graph, twice)
    return graph.derived[twice]


def _of_terms(call: Call, kinds: list[str]) -> Answer:
    """Whether an operator on sums or means over the rows gives a sum or a mean again."""
    op = call.node.op
    if op in ADDING or op in SHIFTING:
        # A constant term comes out once from a mean of slices, but many times from their sum.
        terms = {MEAN if kind == CONSTANT else kind for kind in kinds}
        terms |= {MEAN} if op in SHIFTING else set()
        return terms.pop() if terms in ({SUM}, {MEAN}) else None
    floats = op == "Cast" and str(call.get("dtype")).startswith("float")
    return kinds[0] if (op in SCALING or floats) and kinds[0] in (SUM, MEAN) else None
