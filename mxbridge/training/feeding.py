"""Parses a batch, and matches its arrays with a module's inputs."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np
from mxnet.io import DataDesc
from mxnet.ndarray import NDArray

from ..batch.casting import to_ndarray
from ..memory.planner import Planner
from ..slicing.graph import Graph, count_rows, resized, with_rows
from ..slicing.layout import Form, Slice
from ..slicing.network import Shape
from ..slicing.rows import Held, filled
from ..slicing.rules import Rows
from ..sources.data_batch import ExactBatch, read_batch
from .sources import Fields, mismatch, pad_is_filler

_MOST_CASES = 1024


class ParsedBatch(NamedTuple):
    """The data and then the labels, each with its name if it has one."""

    arrays: list[NDArray]
    names: list[str | None]
    data_count: int
    pad: int
    label_descs: Sequence[DataDesc]


def places_of(wanted: Sequence[str], names: Sequence[str | None], side: range) -> dict[str, int]:
    """Where each wanted input is among a batch's arrays, which have these names.

    Unless all are there by name, ``side`` is taken by position, if that moves no named input.
    """
    by_name = {name: names.index(name) for name in wanted if name in names}
    by_place = dict(zip(wanted, side))
    return by_place if by_name.items() <= by_place.items() else by_name


def _names_of(count: int, *candidates: Sequence[DataDesc]) -> list[str | None]:
    """The names from the first descriptors that are as many as the arrays."""
    descs = next((descs for descs in candidates if len(descs) == count), None)
    return [None] * count if descs is None else [desc[0] for desc in descs]


def _as_ndarray(name: object, array: Any) -> NDArray:
    if isinstance(array, NDArray):
        return array if type(array) is NDArray else array.as_nd_ndarray()
    return to_ndarray(name, array, None, False)[0]


def _label_arrays(labels: Sequence[Any], needed: int) -> list[NDArray]:
    """Stock never looks beyond the labels that it has bound, so those may be anything."""
    found = []
    for place, label in enumerate(labels):
        try:
            found.append(_as_ndarray(f"label {place}", label))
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


def _feeds_for(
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


@dataclass
class Case:
    """How batches of one shape, with the same fields and the same filler, reach the graph."""

    form: Form
    #: The batch's real rows, and the filler after them. The form has more if its loss needs filler.
    rows: int
    pad: int
    feeds: list[Feed]
    data: list[DataDesc]
    labels: list[DataDesc]
    #: Where each of the module's labels is among the batch's labels, and how many those are.
    label_places: dict[str, int]
    label_count: int
    #: A batch of this case has run forward, and backward.
    has_run: bool = False
    has_trained: bool = False

    def inputs(self, given: Sequence[NDArray]) -> dict[str, Held]:
        """The arrays as the graph takes them. A cast that would change an integer is refused."""
        inputs, size = {}, self.rows + self.pad
        for name, place, axis, shape, dtype in self.feeds:
            array = given[place] if shape is None else given[place].reshape(shape)
            if dtype is not None:
                is_integer = np.dtype(array.dtype).kind in "iu"
                array = (
                    to_ndarray(name, array, dtype, True)[0] if is_integer else array.astype(dtype)
                )
            if axis >= 0 and self.form.rows > size:
                array = filled(array, Rows(axis), size, self.form.rows)
            every_row = Slice(0, 0, max(size, self.form.rows))
            inputs[name] = Held(Rows(axis) if axis >= 0 else None, [(every_row, array)])
        return inputs


class Cases:
    """``data`` and ``labels`` are as bound. ``label_names`` serve where no labels were bound."""

    def __init__(
        self,
        planner: Planner,
        data: list[DataDesc],
        labels: list[DataDesc],
        label_names: Sequence[str],
    ) -> None:
        self._planner, self.data, self.labels = planner, data, labels
        self.label_names = [d.name for d in labels] or list(label_names)
        #: With rows on the same axes, but of no declared size.
        self._unsized = [resized(d, ()) for d in data], [resized(d, ()) for d in labels]
        self._known: dict[tuple[Any, ...], Case] = {}

    def parse(self, batch: Any, declared: Fields | None, is_train: bool) -> ParsedBatch:
        """``declared`` is from the batch's iterator. An adapter's batch is taken as it is."""
        declared = declared if declared and declared.data else None
        if type(batch) is ExactBatch:
            own = batch.provide_data or (), batch.provide_label or ()
        else:
            ignore_pad = not pad_is_filler(batch, is_train)
            batch = read_batch(batch, *(declared or self._unsized), ignore_pad=ignore_pad)
            own = batch.data_descs, batch.label_descs
        data = [_as_ndarray(place, each) for place, each in enumerate(batch.data)]
        labels = _label_arrays(batch.label or (), len(self.labels))
        names = _names_of(len(data), own[0], declared.data if declared else ())
        names += _names_of(len(labels), own[1], declared.labels if declared else ())
        return ParsedBatch(data + labels, names, len(data), batch.pad or 0, own[1])

    def of(self, batch: ParsedBatch, is_train: bool) -> Case:
        """Names are matched once for each case."""
        forms = [(array.shape, array.dtype) for array in batch.arrays]
        key = (batch.pad, batch.data_count, is_train, *batch.names, *forms)
        if key not in self._known:
            if len(self._known) > _MOST_CASES:
                self.forget()
            self._known[key] = self._new(batch, is_train)
        return self._known[key]

    def forget(self) -> None:
        self._known.clear()

    def named_labels(self, case: Case, labels: Sequence[Any]) -> dict[str, tuple[NDArray, int]]:
        """The labels for a metric, in the order that they were bound in, each with its axis."""
        given = _label_arrays(labels, len(self.labels))
        if len(given) == case.label_count and case.label_places:
            found = {name: given[place] for name, place in case.label_places.items()}
        else:
            found = dict(zip(self.label_names or map("label{}".format, range(len(given))), given))
        for feed in case.feeds:
            if feed.shape and feed.name in found and found[feed.name].size == math.prod(feed.shape):
                found[feed.name] = found[feed.name].reshape(feed.shape)
        axes = case.form.graph.axes
        return {name: (array, axes.get(name, 0)) for name, array in found.items()}

    def _new(self, batch: ParsedBatch, is_train: bool) -> Case:
        given, names, count = batch[:3]
        wanted = [desc.name for desc in self.data]
        places = places_of(wanted, names, range(count))
        if len(places) < len(wanted) or (count > len(wanted) and not set(wanted) <= set(names)):
            shown = [name or array.shape for name, array in zip(names, given)]
            raise mismatch(wanted, self.label_names, shown[:count], shown[count:])
        data = [resized(desc, given[places[desc.name]].shape) for desc in self.data]
        rows = count_rows(data)

        label_places = places_of(self.label_names, names, range(count, len(given)))
        known = {desc.name: desc for desc in [*batch.label_descs, *self.labels]}
        labels = [
            resized(known.get(name, DataDesc(name, ())), given[place].shape)
            for name, place in label_places.items()
        ]
        planner, graph = self._planner, None
        # Prediction needs no labels, so those that the symbol can't take are left to the metric.
        with contextlib.suppress(*[] if is_train else [ValueError]):
            graph = planner.graph(data + labels) if labels else None
        if graph is None:
            # As bound, prediction shares the plan that training has.
            labels = with_rows(self.labels, rows) if with_rows(self.data, rows) == data else []
            graph = planner.graph(data + labels)
        else:
            places.update(label_places)

        form = Form(
            graph, rows - batch.pad, is_train, is_train and planner.learns, 0, batch.pad > 0
        )
        form = form._replace(rows=planner.arranger.rows_to_run(form))
        feeds = _feeds_for(graph, places, given, rows)
        among_labels = {name: at - count for name, at in label_places.items() if at >= count}
        return Case(
            form, rows - batch.pad, batch.pad, feeds, data, labels, among_labels, len(given) - count
        )
