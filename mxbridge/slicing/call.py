"""One use of an operator, and the answers that a rule can give about it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, NamedTuple, Optional, Union

from .network import Node, attribute
from .shapes import Shape

# How a batch's value follows from its slices' values: side by side, as their sum, as their mean
# weighted by rows, as any one of them (no row is involved), or not at all.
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
    #: Set by a rule that finds the batch size written into the graph.
    rigid: bool = False

    def get(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def axes(self, name: str, default: Any, ndim: int | None = None) -> list[int]:
        """An attribute that names axes of the first input, counted from 0."""
        given = self.get(name, default)
        listed = [] if given is None else given if isinstance(given, (tuple, list)) else [given]
        return [axis % (ndim or len(self.shapes[0])) for axis in listed]

    def only(self, place: int = 0) -> Rows | None:
        """The rows of this input, provided that no other has any."""
        others = self.rows[:place] + self.rows[place + 1 :]
        return None if any(others) else self.rows[place]

    def paired(self, axes: dict[int, int]) -> int:
        """The turns, if each input listed has the same rows on its axis and no other has any.

        Otherwise 0. A constant in such a place has one entry for each row of just this batch size.
        """
        found = set()
        for place, (rows, shape) in enumerate(zip(self.rows, self.shapes)):
            if rows and rows.axis != axes.get(place):
                return 0
            if rows:
                found.add((rows.turns, shape[rows.axis]))
            elif place in axes:
                self.rigid = True
        return found.pop()[0] if len(found) == 1 else 0


Answer = Optional[Union[Rows, str]]
Rule = Callable[[Call], Answer]
