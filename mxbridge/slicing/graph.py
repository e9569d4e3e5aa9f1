"""A network with inputs of known shapes: the shape and type of every array in it."""

from __future__ import annotations

import functools
import math
from typing import Any, Dict, Mapping, Sequence

import mxnet as mx
import numpy as np
from mxnet.io import DataDesc

from ..batch.arrays import with_length
from ..batch.host import TYPE_CODES
from .network import Entry, Network, Node, Shape

Shapes = Dict[Entry, Shape]


class Graph:
    """``sizes`` are the row counts to try, best first.

    ``unfed`` names the inputs that no batch holds: states, and labels during prediction. ``known``
    has the shapes of weights that exist, and ``types`` their types.
    """

    def __init__(
        self,
        network: Network,
        descs: Sequence[DataDesc],
        sizes: Sequence[int],
        unfed: Sequence[str],
        known: Mapping[str, Shape] = {},
        types: Mapping[str, Any] = {},
    ) -> None:
        self.network, self.nodes, self._types = network, network.nodes, types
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
        #: The traces and programs for this graph, each made when it is first needed.
        self.derived: dict[Any, Any] = {}
        self._other_sizes: dict[tuple[int, bool], Shapes | None] = {(self.rows, False): self.shapes}

    def shapes_for(self, rows: int, edits: Mapping[int, Node] = {}) -> Shapes | None:
        """Every array's shape, or None if the same weights can't take this many rows."""
        key = rows, bool(edits)
        if key not in self._other_sizes:
            network = self.network
            try:
                edited = network.edited({**self.edits_for(rows), **edits})
                shapes = self._infer(edited, with_rows(self.descs, rows))
                alike = all(shapes[network.variables[n], 0] == s for n, s in self.weights.items())
                self._other_sizes[key] = shapes if alike else None
            except mx.MXNetError:
                self._other_sizes[key] = None
        return self._other_sizes[key]

    @functools.cached_property
    def fixed(self) -> bool:
        """Whether the number of rows is written into the symbol."""
        return not self.shapes_for(self.rows + 1) or not self.shapes_for(max(2, self.rows - 1))

    def edits_for(self, rows: int) -> dict[int, Node]:
        """The nodes to replace, so that ``squeeze`` doesn't drop the axis of a lone row."""
        edits = {}
        for number, node in enumerate(self.nodes if rows == 1 < self.rows else ()):
            if node.op in ("squeeze", "_np_squeeze") and node.get("axis") is None:
                shape = self.shapes[node.inputs[0]]
                ones = tuple(axis for axis, length in enumerate(shape) if length == 1)
                edits[number] = node.with_attributes(axis=ones) if ones else node.as_op("_copy")
        return edits

    @functools.cached_property
    def types(self) -> dict[Entry, np.dtype]:
        given = {name: kind for name, kind in self._types.items() if name in self.weights}
        for desc in self.descs:
            # As in stock Module, a type that the symbol declares comes first.
            code = self.nodes[self.network.variables[desc.name]].get("__dtype__", -1)
            given[desc.name] = list(TYPE_CODES)[code] if 0 <= code < len(TYPE_CODES) else desc.dtype
        found = self.network.internals.infer_type_partial(**given)[1]
        return {e: np.dtype(kind or "float32") for e, kind in zip(self.network.entries, found)}

    def type_of(self, variable: str) -> np.dtype:
        return self.types[self.network.variables[variable], 0]

    def bytes_of(self, entry: Entry) -> int:
        return math.prod(self.shapes[entry]) * self.types[entry].itemsize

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


def numbers_per_row(graph: Graph, norm: Node) -> int:
    """How many numbers a row gives to each of a BatchNorm's channels."""
    shape = graph.shapes[norm.inputs[0]]
    return math.prod(shape) // shape[norm.get("axis", 1)] // graph.rows


def batch_axis(desc: DataDesc) -> int:
    """The axis that counts rows, or -1 for an input that every slice gets whole."""
    return int(DataDesc.get_batch_axis(desc.layout))


def count_rows(descs: Sequence[DataDesc]) -> int:
    """The number of rows, which the inputs must agree on."""
    counts = {d.name: d.shape[batch_axis(d)] for d in descs if batch_axis(d) >= 0}
    if len(set(counts.values())) != 1 or 0 in counts.values():
        raise ValueError(
            f"A batch's inputs need the same, positive number of rows, but have {counts}. "
            "If rows are not on axis 0, give each input a layout such as 'TN'."
        )
    return int(next(iter(counts.values())))


def with_rows(descs: Sequence[DataDesc], rows: int) -> list[DataDesc]:
    """The same inputs with another number of rows."""
    return [resized(d, with_length(d.shape, batch_axis(d), rows)) for d in descs]


def resized(desc: DataDesc, shape: Sequence[int]) -> DataDesc:
    return DataDesc(desc.name, tuple(map(int, shape)), desc.dtype, desc.layout)


def as_descs(shapes: Any) -> list[DataDesc]:
    pairs = list(shapes.items() if isinstance(shapes, Mapping) else shapes or ())
    if not all(isinstance(pair, (tuple, list)) for pair in pairs):
        raise TypeError(
            f"shapes need their inputs' names, as in {{'data': (32, 8)}}, but are {shapes!r}."
        )
    descs = [d if isinstance(d, DataDesc) else DataDesc(*d) for d in pairs]
    return [resized(d, d.shape) for d in descs]
