"""Works out once, for each form that a batch takes, how a module will run it."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass
from typing import Any, Sequence

from mxnet.io import DataDesc
from mxnet.ndarray import NDArray

from ..batch import arrays
from ..memory.slicer import Plan, Slicer
from ..slicing.binding import Binding
from ..slicing.layout import Shares
from ..slicing.shapes import count_rows, resized, with_rows
from ..slicing.step import Facts
from ..sources.data_batch import Contents
from .feeding import Feed, fed, feeds_for, label_arrays, mismatch, names_of, places_of
from .job import Job

_MOST_CASES = 1024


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
        self.unsized = [resized(d, ()) for d in data], [resized(d, ()) for d in labels]
        self._known: dict[tuple[Any, ...], Case] = {}
        self._planned_for = job.budget.version

    def of(self, batch: Contents, given: list[NDArray], is_train: bool) -> Case:
        job = self._job
        if self._planned_for != job.budget.version or len(self._known) > _MOST_CASES:
            self._planned_for, self._known = job.budget.version, {}
        names = names_of(len(batch.data), batch.data_descs, job.declared[0])
        names += names_of(len(batch.label), batch.label_descs, job.declared[1])
        forms = [(arrays.shape_of(array), array.dtype) for array in given]
        key = (batch.pad, len(batch.data), is_train, *names, *forms)
        if key not in self._known:
            case = self._new(batch, given, names, is_train)
            if self._planned_for != job.budget.version:
                self._planned_for, self._known = job.budget.version, {}
            self._known[key] = case
        return self._known[key]

    def forget(self) -> None:
        self._known.clear()

    def named_labels(self, case: Case, labels: Sequence[Any]) -> dict[str, tuple[NDArray, int]]:
        """The labels for a metric, in the order that they were bound in, each with its axis."""
        given = label_arrays(labels, len(self.labels))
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

    def _new(
        self, batch: Contents, given: list[NDArray], names: list[str | None], is_train: bool
    ) -> Case:
        count, wanted = len(batch.data), [desc.name for desc in self.data]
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

        feeds = feeds_for(plan.programs.graph, places, given, rows)
        plan = self._slicer.settled(data + labels, fed(feeds, given, exact=False))
        shares = self.shares(plan, rows - batch.pad)
        binding, cost = self._slicer.binding(plan, shares)
        usual = max(each.rows for each in binding.layout.rounds[0])
        if rows - batch.pad < self._slicer.usual and not self._job.as_stock:
            usual = min(max(plan.most), max(self._slicer.shares(plan, self._slicer.usual).counts))
        facts = Facts(rows - batch.pad, batch.pad, usual, self._job.options.scope == "device")
        self._job.before_forward(binding)
        among_labels = {name: at - count for name, at in label_places.items() if at >= count}
        return Case(binding, cost, facts, feeds, data, labels, among_labels, len(batch.label))
