"""Parses a batch, matches its arrays with a module's inputs, and works out how it will run."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass
from typing import Any, Mapping, NamedTuple, Sequence

import mxnet as mx
import numpy as np
from mxnet.io import DataDesc
from mxnet.ndarray import NDArray

from ..batch import arrays
from ..batch.casting import to_ndarray
from ..memory.slicer import Plan, Slicer
from ..slicing.binding import Binding
from ..slicing.graph import Graph
from ..slicing.joining import cut
from ..slicing.layout import Shares
from ..slicing.shapes import Shape, count_rows, resized, with_rows
from ..slicing.step import Facts
from ..sources.data_batch import ExactBatch, read_batch
from .job import Job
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


@dataclass
class Case:
    binding: Binding
    cost: float
    facts: Facts
    feeds: list[Feed]
    data: list[DataDesc]
    labels: list[DataDesc]
    #: Where each of the module's labels is among the batch's labels, and how many those are.
    label_places: dict[str, int]
    label_count: int
    #: Its warnings have been given.
    trained: bool = False


class Cases:
    """``data`` and ``labels`` are as bound. ``label_names`` serve where no labels were bound."""

    def __init__(
        self,
        job: Job,
        slicer: Slicer,
        data: list[DataDesc],
        labels: list[DataDesc],
        label_names: Sequence[str],
    ) -> None:
        self._job, self._slicer, self.data, self.labels = job, slicer, data, labels
        self.label_names = [d.name for d in labels] or list(label_names)
        #: With rows on the same axes, but of no declared size.
        self._unsized = [resized(d, ()) for d in data], [resized(d, ()) for d in labels]
        self._known: dict[tuple[Any, ...], Case] = {}
        self._planned_for = job.budget.version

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
        """Names are matched, and slices planned, once for each form that a batch takes."""
        job = self._job
        if self._planned_for != job.budget.version or len(self._known) > _MOST_CASES:
            self._planned_for, self._known = job.budget.version, {}
        forms = [(arrays.shape_of(array), array.dtype) for array in batch.arrays]
        key = (batch.pad, batch.data_count, is_train, *batch.names, *forms)
        if key not in self._known:
            case = self._new(batch, is_train)
            if self._planned_for != job.budget.version:
                self._planned_for, self._known = job.budget.version, {}
            self._known[key] = case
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
        axes = case.binding.graph.axes
        return {name: (array, axes.get(name, 0)) for name, array in found.items()}

    def shares(self, plan: Plan, rows: int) -> Shares:
        """A row must stay on the device that holds its state, so those are filled one by one."""
        slicer = self._slicer
        if not slicer.model.replicas or not slicer.model.replicas[0].states or rows > slicer.usual:
            return slicer.shares(plan, rows)
        usual = slicer.shares(plan, slicer.usual)
        counts: list[int] = []
        for count in usual.counts:
            if (left := rows - sum(counts)) > 0:
                counts.append(count if plan.programs.fixed else min(count, left))
        return Shares(counts, usual.block)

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
        plan = None
        # Prediction needs no labels, so those that the symbol can't take are left to the metric.
        with contextlib.suppress(*[] if is_train else [ValueError]):
            plan = self._slicer.plan(data + labels) if labels else None
        if plan is None:
            # As bound, prediction shares the plan that training has.
            labels = with_rows(self.labels, rows) if with_rows(self.data, rows) == data else []
            plan = self._slicer.plan(data + labels)
        else:
            places.update(label_places)

        feeds = _feeds_for(plan.programs.graph, places, given, rows)
        plan = self._slicer.settled(data + labels, fed(feeds, given, exact=False))
        shares = self.shares(plan, rows - batch.pad)
        binding, cost = self._slicer.binding(plan, shares)
        usual = max(each.rows for each in binding.layout.rounds[0])
        if rows - batch.pad < self._slicer.usual:
            usual = min(max(plan.most), max(self._slicer.shares(plan, self._slicer.usual).counts))
        facts = Facts(rows - batch.pad, batch.pad, usual, self._job.options.scope == "device")
        self._job.before_forward(binding)
        among_labels = {name: at - count for name, at in label_places.items() if at >= count}
        return Case(binding, cost, facts, feeds, data, labels, among_labels, len(given) - count)
