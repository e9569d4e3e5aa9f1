"""How each family of operators moves the row axis. ``operators`` assigns the operators to them.

A rule takes one use of an operator, of whose inputs at least one has rows. It answers where the
rows lie in the output, or None if a row of the output may depend on another row of the input.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Callable, Iterable, NamedTuple, Optional, Union

from .network import Node, Shape

# How a batch's array follows from its slices' arrays: side by side, as their sum, as their mean
# weighted by rows, as any one of them (no row is involved), or not at all (it has no rows, and
# comes from a whole stage).
ROWS, SUM, MEAN, CONSTANT, WHOLE = "rows", "sum", "mean", "constant", "whole"


class Rows(NamedTuple):
    """Along ``axis``, an array runs through the rows ``turns`` times.

    That is once, unless axes were merged: a 'TN' array made flat has one turn for each time step.
    """

    axis: int
    turns: int = 1


@dataclass
class Call:
    """One use of an operator on a batch of ``size`` rows."""

    node: Node
    size: int
    shapes: list[Shape]
    #: For each input; None for one that has no rows, such as a weight.
    rows: list[Rows | None]
    #: Which of the operator's outputs is asked about, and its shape.
    index: int
    output: Shape
    #: The axis of the output that grows with the batch, where shapes show one.
    growing: int | None = None
    #: Set by a rule that finds the batch size written into the node's attributes.
    rigid: bool = False

    def get(self, name: str, default: Any = None) -> Any:
        return self.node.get(name, default)

    def axes(self, name: str, default: Any, ndim: int | None = None) -> list[int]:
        """An attribute that names axes of the first input, counted from 0."""
        given = self.get(name, default)
        listed = [] if given is None else given if isinstance(given, (tuple, list)) else [given]
        return [axis % (ndim or len(self.shapes[0])) for axis in listed]

    def only(self, place: int = 0) -> Rows | None:
        """The rows of this input, provided that no other has any."""
        others = self.rows[:place] + self.rows[place + 1 :]
        return None if any(others) else self.rows[place]

    def paired(self, axes: dict[int, int], output: int = 0) -> Rows | None:
        """Rows on ``output``, if each input listed has the same on its axis and no other has any.

        A constant in such a place has an entry for each row, and can't be cut.
        """
        found = set()
        for place, (rows, shape) in enumerate(zip(self.rows, self.shapes)):
            if (rows and rows.axis) != axes.get(place):
                return None
            if rows:
                found.add((rows.turns, shape[rows.axis]))
        return Rows(output, found.pop()[0]) if len(found) == 1 else None


Answer = Optional[Union[Rows, str]]
Rule = Callable[[Call], Answer]


def elementwise(call: Call) -> Rows | None:
    """Also with broadcasting, which aligns the last axes."""
    shifts = [len(call.output) - len(shape) for shape in call.shapes]
    axis = next(rows.axis + shift for rows, shift in zip(call.rows, shifts) if rows)
    spanning = {
        place: axis - shift
        for place, (shape, shift) in enumerate(zip(call.shapes, shifts))
        if axis >= shift and (call.rows[place] or shape[axis - shift] > 1)
    }
    return call.paired(spanning, axis)


def own_input(call: Call) -> Answer:
    """Each output is a copy of the input in its place."""
    return call.rows[call.index] or CONSTANT


def batched(inputs: dict[int, int], output: int = 0) -> Rule:
    """An operator with a batch axis of its own, given here for each input that has one."""
    return lambda call: call.paired(inputs, output)


def along(name: str, default: Any) -> Rule:
    """An operator that works along the axes in an attribute, and keeps the number of axes."""

    def rule(call: Call) -> Rows | None:
        rows, axes = call.only(), call.axes(name, default)
        return rows if rows and axes and rows.axis not in axes else None

    return rule


def without(rows: Rows, axes: Iterable[int], keepdims: Any = False) -> Rows | None:
    """Where the rows lie once these axes are reduced."""
    gone = set(axes)
    if rows.axis in gone:
        return None
    return rows if keepdims else Rows(rows.axis - sum(a < rows.axis for a in gone), rows.turns)


def reduction(total: str | None) -> Rule:
    """``total`` is what a reduction over the rows themselves gives."""

    def rule(call: Call) -> Answer:
        rows, every = call.rows[0], range(len(call.shapes[0]))
        axes = call.axes("axis", None)
        if axes and call.get("exclude"):
            axes = [axis for axis in every if axis not in axes]
        elif not axes and (call.get("axis") is None or not call.node.op.startswith("_np")):
            axes = list(every)
        return rows and (without(rows, axes, call.get("keepdims")) or total)

    return rule


def reshape(call: Call) -> Rows | None:
    """Any operator that keeps the elements in their order."""
    rows, shape, output = call.rows[0], call.shapes[0], call.output
    if not rows:
        return None
    before = math.prod(shape[: rows.axis]) * rows.turns
    after = math.prod(shape) // before // call.size
    fitting = [
        axis
        for axis in range(len(output))
        if before % math.prod(output[:axis]) == 0 and after % math.prod(output[axis + 1 :]) == 0
    ]
    if not fitting:
        return None
    axis = call.growing if call.growing in fitting else fitting[0]
    assert axis is not None
    # A target shape that isn't seen to grow with the batch is written anew for each slice.
    call.rigid = "eshape" in call.node.op and not any(call.rows[1:]) and call.growing is None
    return Rows(axis, before // math.prod(output[:axis]))


def transpose(call: Call) -> Rows | None:
    rows, order = call.rows[0], list(range(len(call.shapes[0])))
    if call.node.op == "SwapAxis":
        [one], [other] = call.axes("dim1", 0), call.axes("dim2", 0)
        order[one], order[other] = other, one
    else:
        order = call.axes("axes", None) or order[::-1]
    return rows and Rows(order.index(rows.axis), rows.turns)


def concat(call: Call) -> Rows | None:
    axis = next(rows.axis for rows in call.rows if rows)
    if call.get("dim", 1) is None:
        return None
    if [axis] != call.axes("dim", call.get("axis", 1)):
        return call.paired(dict.fromkeys(range(len(call.rows)), axis), axis)
    # Time steps, one after the other.
    steps = [rows.turns for rows in call.rows if rows and rows.axis == axis]
    even = len({shape[axis] // turns for shape, turns in zip(call.shapes, steps)}) == 1
    return Rows(axis, sum(steps)) if even and len(steps) == len(call.rows) else None


def stack(call: Call) -> Rows | None:
    axis = next(rows.axis for rows in call.rows if rows)
    [new] = call.axes("axis", 0, len(call.output))
    return call.paired(dict.fromkeys(range(len(call.rows)), axis), axis + (new <= axis))


def split(call: Call) -> Rows | None:
    rows, axes, parts = call.rows[0], call.axes("axis", 1), call.get("num_outputs")
    if rows and rows.axis in axes:
        whole_turns = rows.turns % parts == 0 and not call.get("squeeze_axis")
        return Rows(rows.axis, rows.turns // parts) if whole_turns else None
    return rows and without(rows, axes, not call.get("squeeze_axis"))


def window(call: Call) -> Rows | None:
    """``slice``, which must take all of the row axis."""
    rows = call.rows[0]
    if not rows:
        return None
    begin, end, step = (
        (*call.node.listed(name), *[None] * len(call.output))[rows.axis]
        for name in ("begin", "end", "step")
    )
    call.rigid = end is not None
    kept = call.output[rows.axis] == call.shapes[0][rows.axis]
    return rows if kept and begin in (None, 0) and step in (None, 1) else None


def slice_like(call: Call) -> Answer:
    (rows, model), axes = call.rows, call.axes("axes", None) or range(len(call.output))
    if all(each is None or each.axis not in axes for each in (rows, model)):
        return rows or CONSTANT
    return rows if rows and rows == model and call.paired({0: rows.axis, 1: rows.axis}) else None


def broadcast_to(call: Call) -> Rows | None:
    rows = call.rows[0]
    call.rigid = bool(rows and call.get("shape")[rows.axis])
    return rows


def broadcast_like(call: Call) -> Answer:
    rows, model = call.rows
    ours, theirs = call.axes("lhs_axes", None), call.axes("rhs_axes", None, len(call.shapes[1]))
    if not ours:
        return elementwise(call)
    if model and model.axis in theirs:
        moved = Rows(ours[theirs.index(model.axis)], model.turns)
        return moved if rows == moved or (not rows and call.shapes[0][moved.axis] == 1) else None
    return (None if rows.axis in ours else rows) if rows else CONSTANT


def tile(call: Call) -> Rows | None:
    rows, shift = call.rows[0], len(call.output) - len(call.shapes[0])
    if not rows:
        return None
    copies = call.output[rows.axis + shift] // call.shapes[0][rows.axis]
    return Rows(rows.axis + shift, rows.turns * copies)


def repeat(call: Call) -> Rows | None:
    return None if call.get("axis") is None else call.rows[0]


def where(call: Call) -> Answer:
    # A condition of one axis picks along the first, unlike broadcasting.
    aligned = len(call.shapes[0]) == len(call.output)
    return elementwise(call) if aligned else batched({0: 0, 1: 0, 2: 0})(call)


def pick(call: Call) -> Rows | None:
    rows, axes = call.rows[0], call.axes("axis", -1)
    if not rows or not axes or rows.axis in axes:
        return None
    index = without(rows, axes, len(call.shapes[1]) == len(call.shapes[0]))
    paired = index and call.paired({0: rows.axis, 1: index.axis})
    return without(rows, axes, call.get("keepdims")) if paired else None


def take(call: Call) -> Rows | None:
    [axis], table, indices = call.axes("axis", 0), call.only(0), call.only(1)
    if indices:
        return Rows(axis + indices.axis, indices.turns)
    if not table or table.axis == axis:
        return None
    return Rows(table.axis + (len(call.shapes[1]) - 1) * (table.axis > axis), table.turns)


def softmax(call: Call) -> Rows | None:
    """With ``use_length``, a second input holds a length for each softmax."""
    rows = call.rows[0]
    lengths = rows and without(rows, call.axes("axis", -1))
    return rows if rows and lengths and call.paired({0: rows.axis, 1: lengths.axis}) else None


def fully_connected(call: Call) -> Rows | None:
    rows = call.only()
    if rows and call.get("flatten", True):
        return rows if rows.axis == 0 else None
    return rows if rows and rows.axis < len(call.shapes[0]) - 1 else None


def dot(call: Call) -> Rows | None:
    """Rows in one factor, on an axis that is not summed over."""
    left, right, (first, second) = call.only(0), call.only(1), map(len, call.shapes)
    if left:
        return without(left, [0 if call.get("transpose_a") else first - 1])
    kept = right and without(right, [second - 1 if call.get("transpose_b") else 0])
    return kept and Rows(first - 1 + kept.axis, kept.turns)


def batch_dot(call: Call) -> Rows | None:
    axis = next(rows.axis for rows in call.rows if rows)
    if len(call.output) == 2:
        return dot(call)
    stacked = axis < len(call.output) - 2 and call.get("axis", -2) == -2
    return call.paired({0: axis, 1: axis}, axis) if stacked else None


def batch_norm(call: Call) -> Rows | None:
    """Given its statistics, which in training are sums over the rows (see ``totals``)."""
    rows = call.only()
    return rows if rows and not call.index and [rows.axis] != call.axes("axis", 1) else None


def leaky_relu(call: Call) -> Rows | None:
    rows = call.only()
    slopes = call.get("act_type") == "prelu" and math.prod(call.shapes[1]) > 1
    return None if rows and slopes and rows.axis == min(1, len(call.output) - 1) else rows


def sequence(call: Call) -> Answer:
    [time] = call.axes("axis", 0)
    last = call.node.op == "SequenceLast"
    return batched({0: 1 - time, 1: 0}, 0 if last else 1 - time)(call)


def recurrent(call: Call) -> Answer:
    states = (2, 3) if call.get("mode") == "lstm" else (2,)
    return batched({0: 1, **dict.fromkeys(states, 1), states[-1] + 1: 0}, 1)(call)


def length_of(call: Call) -> Answer:
    """``arange_like``, which reads the length of one axis."""
    rows, axes = call.rows[0], call.axes("axis", None)
    return CONSTANT if rows and axes and rows.axis not in axes else None
