"""Parses a batch, and matches its arrays with a module's inputs."""

from __future__ import annotations

import contextlib
import math
from typing import Any, NamedTuple, Optional, Sequence

import numpy as np
from mxnet.io import DataDesc
from mxnet.ndarray import NDArray

from ..batch.casting import to_ndarray
from ..memory.planner import Planner
from ..slicing.graph import count_rows, resized, with_rows
from ..slicing.layout import Form, Slice
from ..slicing.network import Shape
from ..slicing.rows import Held
from ..slicing.rules import Rows
from ..sources.data_batch import ExactBatch, read_batch
from .sources import Fields, mismatch, pad_is_filler

_MOST_CASES = 1024
#: For each array of a batch, its name if it has one.
Names = Sequence[Optional[str]]


def places_of(wanted: Sequence[str], names: Names, side: range) -> dict[str, int]:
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
        return array.as_nd_ndarray()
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


class Case(NamedTuple):
    """How batches of one shape, with the same fields and the same filler, reach the graph."""

    form: Form
    #: The rows of filler, which follow the form's.
    pad: int
    feeds: list[Feed]
    data: list[DataDesc]
    labels: list[DataDesc]
    #: Where each of the module's labels is among the batch's labels, and how many those are.
    label_places: dict[str, int]
    label_count: int

    def inputs(self, given: Sequence[NDArray]) -> dict[str, Held]:
        """The arrays as the graph takes them. A cast that would change an integer is refused."""
        inputs, every_row = {}, Slice(0, 0, self.form.rows + self.pad)
        for name, place, axis, shape, dtype in self.feeds:
            array = given[place] if shape is None else given[place].reshape(shape)
            if dtype is not None and np.dtype(array.dtype).kind in "iu":
                array = to_ndarray(name, array, dtype, True)[0]
            elif dtype is not None:
                array = array.astype(dtype)
            inputs[name] = Held(Rows(axis) if axis >= 0 else None, [(every_row, array)])
        return inputs


class Cases:
    """``data`` and ``labels`` are as bound. ``label_names`` serve where no labels were bound."""

    def __init__(
        self, planner: Planner, data: list[DataDesc], labels: list[DataDesc], label_names: list[str]
    ) -> None:
        self._planner, self.data, self.labels = planner, data, labels
        self.label_names = [d.name for d in labels] or list(label_names)
        #: With rows on the same axes, but of no declared size.
        self._unsized = [resized(d, ()) for d in data], [resized(d, ()) for d in labels]
        self._known: dict[tuple[Any, ...], Case] = {}

    def of(
        self, batch: Any, declared: Fields | None, is_train: bool, idle: bool
    ) -> tuple[Case, list[NDArray]]:
        """A batch's case, and its data and labels. ``declared`` is from the batch's iterator.

        An ``idle`` batch is all filler, of which one row runs.
        """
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
        given, pad = data + labels, (batch.pad or 0) - idle
        key = (pad, len(data), is_train, *names, *((each.shape, each.dtype) for each in given))
        if key not in self._known:
            if len(self._known) > _MOST_CASES:
                self.forget()
            self._known[key] = self._new(given, names, len(data), pad, own[1], is_train)
        return self._known[key], given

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

    def _new(
        self, given: list[NDArray], names: Names, count: int, pad: int, descs: Any, is_train: bool
    ) -> Case:
        """The first ``count`` arrays are data. ``descs`` are the batch's own, for its labels."""
        wanted = [desc.name for desc in self.data]
        places = places_of(wanted, names, range(count))
        if len(places) < len(wanted) or (count > len(wanted) and not set(wanted) <= set(names)):
            shown = [name or array.shape for name, array in zip(names, given)]
            raise mismatch(wanted, self.label_names, shown[:count], shown[count:])
        data = [resized(desc, given[places[desc.name]].shape) for desc in self.data]
        rows = count_rows(data)

        label_places = places_of(self.label_names, names, range(count, len(given)))
        known = {desc.name: desc for desc in [*descs, *self.labels]}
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

        form, feeds = Form(graph, rows - pad, is_train, is_train and planner.learns, 0, pad > 0), []
        planner.arranger.check_rows(form)
        for name, shape in with_rows([d for d in graph.descs if d.name in places], rows):
            array, dtype = given[places[name]], graph.type_of(name)
            new_shape = None if array.shape == shape else shape
            new_type = None if array.dtype == dtype else dtype
            feeds.append(Feed(name, places[name], graph.axes[name], new_shape, new_type))
        among_labels = {name: at - count for name, at in label_places.items() if at >= count}
        return Case(form, pad, feeds, data, labels, among_labels, len(given) - count)
