"""Matches a batch's arrays with a module's inputs, and brings them into the graph's form."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

import mxnet as mx
import numpy as np
from mxnet.io import DataDesc
from mxnet.ndarray import NDArray

from ..batch import arrays
from ..batch.casting import to_ndarray
from ..slicing.graph import Graph
from ..slicing.joining import cut
from ..slicing.layout import Shares
from ..slicing.shapes import Shape, with_rows


def mismatch(data: Sequence[str], labels: Sequence[str], *given: Sequence[Any]) -> ValueError:
    return ValueError(
        f"The module takes data {list(data)} and labels {list(labels)}, but was given data "
        f"{list(given[0])} and labels {list(given[1])}. Make the module's data_names and "
        "label_names agree with the iterator's."
    )


def places_of(wanted: Sequence[str], names: Sequence[str | None], side: range) -> dict[str, int]:
    """Where each wanted input is among a batch's arrays, which have these names.

    If none of the names is wanted, as in a batch made by hand, ``side`` is taken by position.
    """
    found = {name: names.index(name) for name in wanted if name in names}
    return (
        found
        if found and (len(found) == len(wanted) or len(side) < len(wanted))
        else dict(zip(wanted, side))
    )


def names_of(count: int, *candidates: Sequence[DataDesc]) -> list[str | None]:
    """The names from the first descriptors that are as many as the arrays."""
    descs = next((descs for descs in candidates if len(descs) == count), None)
    return [None] * count if descs is None else [desc[0] for desc in descs]


def as_ndarray(name: object, array: Any) -> NDArray:
    if type(array) is NDArray:
        return array
    return (
        array.as_nd_ndarray()
        if isinstance(array, NDArray)
        else to_ndarray(name, array, None, False)[0]
    )


def label_arrays(labels: Sequence[Any], needed: int) -> list[NDArray]:
    """Stock never looks beyond the labels that it has bound, so those may be anything."""
    found = []
    for place, label in enumerate(labels):
        try:
            found.append(as_ndarray(f"label {place}", label))
        except (TypeError, ValueError):
            if place < needed:
                raise
            break
    return found


class Feed(NamedTuple):
    """How one array of a batch becomes an input."""

    name: str
    place: int
    axis: int
    #: The shape and the type to give it, where they aren't its own.
    shape: Shape | None
    dtype: np.dtype | None


def feeds_for(
    graph: Graph, places: Mapping[str, int], given: Sequence[NDArray], rows: int
) -> list[Feed]:
    feeds = []
    for name, shape in with_rows(graph.descs, rows):
        if name in places:
            array, dtype = given[places[name]], graph.types[graph.network.variables[name], 0]
            changes = (
                (None if array.shape == shape else shape),
                (None if array.dtype == dtype else dtype),
            )
            feeds.append(Feed(name, places[name], graph.axes[name], *changes))
    return feeds


def fed(feeds: Sequence[Feed], given: Sequence[NDArray], exact: bool) -> dict[str, NDArray]:
    """``exact`` refuses a cast that would change an integer."""
    inputs = {}
    for name, place, _, shape, dtype in feeds:
        array = given[place] if shape is None else given[place].reshape(shape)
        if dtype is not None and exact and np.dtype(array.dtype).kind in "iu":
            array = to_ndarray(name, array, dtype, True)[0]
        elif dtype is not None:
            array = array.astype(dtype)
        inputs[name] = array
    return inputs


def filled(array: NDArray, axis: int, rows: int, shares: Shares) -> NDArray:
    """With all the rows that ``shares`` runs: its own filler, or repeats of its last real rows."""
    size = sum(shares.counts)
    if axis < 0 or array.shape[axis] >= size:
        return array
    start, array = size - (shares.block or size), array.as_in_context(mx.cpu())
    last = arrays.repeat_rows(cut(array, axis, start, rows), size - start, axis)
    return arrays.join([(array, 0, start), (last, 0, size - start)], axis) if start else last
