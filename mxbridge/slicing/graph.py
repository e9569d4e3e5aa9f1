"""A network with inputs of known shapes: the shape and type of every array in it."""

from __future__ import annotations

import functools
import math
from typing import Dict, Mapping, Sequence

import mxnet as mx
import numpy as np
from mxnet.io import DataDesc

from ..batch.host import TYPE_CODES
from .network import Entry, Network, Node, attribute, inputs_of, with_attributes
from .shapes import Shape, batch_axis, count_rows, resized, with_rows

Shapes = Dict[Entry, Shape]


class Graph:
    """``sizes`` are the row counts to try, best first.

    ``unfed`` names the inputs that no batch holds: states, and labels during prediction. ``ctx``
    is where its Custom operators can be tried. ``known`` has the shapes of weights that exist.
    """

    def __init__(
        self,
        network: Network,
        descs: Sequence[DataDesc],
        sizes: Sequence[int],
        unfed: Sequence[str],
        ctx: mx.Context,
        known: Mapping[str, Shape] = {},
    ) -> None:
        self.network, self.nodes, self.ctx = network, network.nodes, ctx
        strangers = [d.name for d in descs if d.name not in network.arguments]
        if strangers:
            raise ValueError(
                f"The symbol has no input named {strangers}; its arguments are "
                f"{network.arguments}. Use its names for the data and the labels."
            )
        inputs = {*unfed, *(desc.name for desc in descs)}
        self._known = {n: s for n, s in known.items() if n in network.variables and n not in inputs}
        self.descs, self.shapes = self._first_that_fits(descs, sizes)
        #: The number of rows that ``shapes`` is for.
        self.rows = count_rows(self.descs)
        self.axes = {d.name: batch_axis(d) for d in descs}
        self.unfed = [name for name in unfed if name in network.variables and name not in self.axes]
        #: The shapes of the parameters and auxiliary states.
        self.weights = {
            name: self.shapes[number, 0]
            for name, number in network.variables.items()
            if name not in self.axes and name not in self.unfed
        }
        #: A batch has had a negative label, which a "valid" softmax leaves out of its count.
        self.ignores_labels = False
        self._other_sizes: dict[int, Shapes | None] = {self.rows: self.shapes}

    def shapes_for(self, rows: int) -> Shapes | None:
        """Every array's shape, or None if the same weights can't take this many rows."""
        if rows not in self._other_sizes:
            network, edits = self.network, self.edits_for(rows)
            try:
                shapes = self._infer(network.edited(edits), with_rows(self.descs, rows))
                alike = all(shapes[network.variables[n], 0] == s for n, s in self.weights.items())
                self._other_sizes[rows] = shapes if alike else None
            except mx.MXNetError:
                self._other_sizes[rows] = None
        return self._other_sizes[rows]

    @functools.cached_property
    def fixed(self) -> bool:
        """Whether the number of rows is written into the symbol."""
        return not self.shapes_for(self.rows + 1) or not self.shapes_for(max(2, self.rows - 1))

    def edits_for(self, rows: int) -> dict[int, Node]:
        """The nodes to replace, so that ``squeeze`` doesn't drop the axis of a lone row."""
        edits = {}
        for number, node in enumerate(self.nodes if rows == 1 < self.rows else ()):
            if node["op"] in ("squeeze", "_np_squeeze") and attribute(node, "axis") is None:
                shape = self.shapes[inputs_of(node)[0]]
                ones = tuple(axis for axis, length in enumerate(shape) if length == 1)
                unchanged = {**node, "op": "_copy", "attrs": {}}
                edits[number] = with_attributes(node, axis=ones) if ones else unchanged
        return edits

    @functools.cached_property
    def types(self) -> dict[Entry, np.dtype]:
        given = {}
        for desc in self.descs:
            # As in stock Module, a type that the symbol declares comes first.
            code = attribute(self.nodes[self.network.variables[desc.name]], "__dtype__", -1)
            given[desc.name] = list(TYPE_CODES)[code] if 0 <= code < len(TYPE_CODES) else desc.dtype
        found = self.network.internals.infer_type_partial(**given)[1]
        return {e: np.dtype(kind or "float32") for e, kind in zip(self.network.entries, found)}

    def bytes_of(self, entry: Entry) -> int:
        return math.prod(self.shapes[entry]) * self.types[entry].itemsize

    @functools.cached_property
    def elements(self) -> int:
        """How many numbers all the operators compute, as a rough measure of an executor's size."""
        computed = [e for e in self.shapes if self.nodes[e[0]]["name"] not in self.weights]
        return sum(math.prod(self.shapes[entry]) for entry in computed)

    def _infer(self, network: Network, descs: Sequence[DataDesc]) -> Shapes:
        return network.infer({**self._known, **{desc.name: desc.shape for desc in descs}})

    def _first_that_fits(
        self, descs: Sequence[DataDesc], sizes: Sequence[int]
    ) -> tuple[list[DataDesc], Shapes]:
        """Inputs that the symbol accepts, without the last axis of ``(N, 1)`` labels if need be."""
        columns = [d for d in descs[1:] if len(d.shape) > 1 and d.shape[-1] == 1]
        columns = [d for d in columns if batch_axis(d) < len(d.shape) - 1]
        # Labels come last, so the data is touched last.
        choices = [{d.name for d in columns[start:]} for start in range(len(columns), -1, -1)]
        errors = []
        for rows in dict.fromkeys(sizes):
            for flat in choices:
                tried = [resized(d, d.shape[:-1]) if d.name in flat else d for d in descs]
                tried = with_rows(tried, rows)
                try:
                    return tried, self._infer(self.network, tried)
                except mx.MXNetError as error:
                    errors.append(str(error).strip().splitlines()[-1])
        given = {d.name: d.shape for d in descs}
        raise ValueError(f"The symbol does not accept inputs of shapes {given}: {errors[0]}")
