"""From a batch's shapes to the cheapest exact way to run it: whole, recomputed, or in slices."""

from __future__ import annotations

import gc
import itertools
import logging
import math
from dataclasses import dataclass
from typing import Any, Hashable, Mapping, Sequence

import mxnet as mx
import numpy as np
from mxnet.io import DataDesc

from ..batch.placing import contexts
from ..batch.shares import work_loads
from ..slicing import gpu
from ..slicing.binding import Replica
from ..slicing.graph import Graph, count_rows, with_rows
from ..slicing.layout import Arranger, Form, Layout
from ..slicing.network import Network
from ..slicing.rows import Held
from ..slicing.step import Step
from ..slicing.totals import AddUp
from .ledger import Account, Plan
from .search import Search, Way
from .sizes import host_bytes, parse_size, show_size
from .trial import Reading, footprint
from .updates import Weight

LOG = logging.getLogger("mxbridge")
_ANY, _MOST_GRAPHS, _MOST_PLANS = 2**31, 256, 1024


@dataclass
class Options:
    """The keywords that say how a batch is cut, checked."""

    devices: Sequence[mx.Context]
    loads: Sequence[float] = ()
    micro_batch: int | None = None
    memory_limit: float | str | None = None
    loss_scope: str = "device"
    recompute: bool | str = "auto"
    batch_norm: str = "share"

    def __post_init__(self) -> None:
        self.devices = contexts(self.devices)
        self.loads = work_loads(len(self.devices), self.loads or None)
        rows = 1 if self.micro_batch is None else self.micro_batch
        if rows is True or not isinstance(rows, (int, np.integer)) or rows < 1:
            raise ValueError(
                f"micro_batch is rows per device at a time, a positive integer, not {rows!r}."
            )
        if self.memory_limit not in (None, "auto"):
            parse_size(self.memory_limit)
        for name, values in [
            ("loss_scope", ("device", "batch")),
            ("recompute", ("auto", True, False)),
            ("batch_norm", ("share", "slice")),
        ]:
            if getattr(self, name) not in values:
                allowed = " or ".join(map(repr, values))
                raise ValueError(f"{name} is {allowed}, not {getattr(self, name)!r}.")


class Planner:
    """One network's plans, and its steps. It knows nothing of who owns the arrays.

    :param requests: The ``grad_req`` of each argument that has a gradient.
    :param replicas: Each device's arrays. The list may be filled after the first ``graph``.
    :param unfed: The inputs that a batch may lack.
    """

    def __init__(
        self,
        network: Network,
        options: Options,
        account: Account,
        requests: Mapping[str, str],
        replicas: Sequence[Replica],
        unfed: Sequence[str] = (),
    ) -> None:
        self.network, self.options, self.account = network, options, account
        self.replicas, self.requests, self._unfed = replicas, requests, unfed
        self.arranger = Arranger(options.loads, options.loss_scope, options.batch_norm, requests)
        self._graphs: dict[Hashable, tuple[Graph, int]] = {}
        #: Each plan, with the version of the accounts at which it was last seen to fit.
        self._plans: dict[Form, tuple[Plan, Way, int]] = {}
        self.learns = bool(requests)

    def graph(self, descs: Sequence[DataDesc], types: Mapping[str, np.dtype] = {}) -> Graph:
        """For inputs of these shapes. A symbol may be written for a share, the batch or a slice."""
        # Descriptors compare by name and shape alone.
        key = tuple((*desc, np.dtype(desc.dtype), desc.layout) for desc in with_rows(descs, 1))
        rows = max(count_rows(descs), self.arranger.usual)
        if key not in self._graphs or self._graphs[key][1] < rows:
            options, share = self.options, max(self.arranger.counts(rows))
            sizes = [rows, share] if options.loss_scope == "batch" else [share, rows]
            sizes += [min(share, options.micro_batch or share), count_rows(descs)]
            sizes += [*[g.rows for g, _ in self._graphs.values()][:1], options.micro_batch or share]
            weights = self.replicas[0].weights if self.replicas else {}
            shapes = {name: array.shape for name, array in weights.items()}
            types = {**types, **{name: array.dtype for name, array in weights.items()}}
            graph = Graph(self.network, descs, sizes, self._unfed, shapes, types)
            _forget_oldest(self._graphs, _MOST_GRAPHS)
            self._graphs[key] = graph, rows
            if self.account.memory_limit is not None:
                self._declare(graph, share)
        return self._graphs[key][0]

    def step(
        self, form: Form, inputs: Mapping[str, Held], salt: int = 0, add_up: AddUp = float
    ) -> Step:
        """A step that has yet to run. Under a limit, a new form may take trials on its inputs."""
        plan = self.plan(form, inputs)
        bound, _ = next(iter(self._graphs.values()))
        pinned = form.rows == self.arranger.usual and form.graph is bound
        binding = self.account.binding(plan, self.replicas, self, pinned)
        step = Step(binding, inputs, form.is_train, salt, add_up)
        step.pending = form.learns and binding.layout.program.last_learning >= 0
        self.account.steps[step] = plan
        return step

    def plan(self, form: Form, inputs: Mapping[str, Held]) -> Plan:
        plan, way, version = self._plans.get(form, (None, None, None))
        unchanged = version == Account.version and not self.account.recorded
        if plan and (not self.account.ledgers or (unchanged and self.account.is_sole)):
            return plan
        if not plan or not self._fits(plan):
            plan, way = self._inherited(form) or self._choose(form, inputs)
            self._check_host(plan)
            if form.rows >= self.arranger.usual or not self.account.announced:
                self._announce(plan)  # A short last batch is no news.
            program, size = plan.layout.program, plan.bytes_on(0)
            cheap = form.learns and not any(map(program.repeats, program.stages))
            if cheap and not plan.layout.keeps and size > self.account.sliced:
                self.account.sliced, Account.version = size, Account.version + 1
            _forget_oldest(self._plans, _MOST_PLANS)
        assert way is not None
        self._plans[form] = plan, way, Account.version
        return plan

    def forget(self) -> None:
        """Drop all plans and executors, after something has been learnt about the graph."""
        self._plans.clear()
        self.account.clear()

    def is_ample(self, form: Form) -> bool:
        """Whether the whole shares surely fit, without a trial."""
        whole = self.first_way(form).sizes is None
        return whole and (not self.account.ledgers or Search(self, form, {}).is_ample())

    def layout(self, form: Form, way: Way) -> Layout:
        layout = self.arranger.lay_out(form, way.sizes)
        convolves = not self.network.operators.isdisjoint(gpu.CONVOLUTIONS)
        # A sixteenth of the limit for cuDNN, as a power of two and at most MXNet's own default.
        on_gpu = gpu.is_gpu(self.options.devices[0])
        bounded = convolves and on_gpu and self.account.limit < math.inf
        sixteenth = np.clip(self.account.limit / 16, 1 << 20, 1 << 30)
        workspace = 1 << int(math.log2(sixteenth)) if bounded else 0
        return layout._replace(recomputes=way.recomputes and form.learns, workspace=workspace)

    def first_way(self, form: Form) -> Way:
        """The cheapest way that the options allow, whatever the limit."""
        most = self.options.micro_batch or _ANY
        if gpu.is_gpu(self.options.devices[0]) and (most < _ANY or self.account.ledgers):
            most = min(most, gpu.most_rows(form.graph))
        whole = max(share.rows for share in self.arranger.lay_out(form, None).slices) <= most
        sizes = None if whole else (most,) * len(self.options.devices)
        return Way(self.options.recompute is True, sizes)

    def _fits(self, plan: Plan) -> bool:
        return all(
            plan.bytes_on(share.device)
            <= self.account.room(share.device, plan.fair, plan.layout.keeps)
            for share in plan.layout.shares
        )

    def _declare(self, graph: Graph, share: int) -> None:
        weights = [
            Weight(name, shape, graph.type_of(name), name in self.requests)
            for name, shape in graph.weights.items()
        ]
        program = self.arranger.program(graph, self.learns)
        sizes = program.sizes_of(program.stages[0])
        wish = sum(sizes if self.learns else sizes[:4]) * share // graph.rows
        self.account.declare(weights, wish)

    def _inherited(self, form: Form) -> tuple[Plan, Way] | None:
        """A short batch, or a prediction, runs as training does, in the arrays that are there."""
        for other, (plan, way, _) in self._plans.items():
            within = other.graph is form.graph and other.rows >= form.rows and other != form
            if within and other.learns >= form.learns and self.account.ledgers and self._fits(plan):
                layout = self.layout(form if way.sizes else form._replace(learns=other.learns), way)
                pairs = itertools.zip_longest(layout.shares, plan.layout.shares)
                smaller = all(not a or (b and a.rows <= b.rows) for a, b in pairs)
                if smaller and self._fits(plan := plan.for_layout(layout)):
                    return plan, way
        return None

    def _choose(self, form: Form, inputs: Mapping[str, Held]) -> tuple[Plan, Way]:
        first, count = self.first_way(form), len(self.options.devices)
        if not self.account.ledgers:
            # As in stock, one executor both trains and predicts.
            layout = self.layout(form if first.sizes else form._replace(learns=self.learns), first)
            size = int(footprint(layout, 0, self.options.devices[0]).sum())
            return Plan(layout, [Reading(size, 0)] * count, [0] * count), first
        search = Search(self, form, inputs)
        for fair in True, False:
            if found := search.best(fair):
                return found
            gc.collect()  # A module that was dropped may still be in its ledger.
        return search.last_resort()

    def _check_host(self, plan: Plan) -> None:
        lent = self.account.workspace.lent
        held = sum(size for ctx, size in lent.items() if not gpu.is_gpu(ctx))
        if plan.host_bytes > held and plan.host_bytes > (free := host_bytes() + held):
            norms = [self.network.nodes[number] for number in plan.layout.program.totals]
            faster = self.options.batch_norm == "share" and any(n.takes_statistics for n in norms)
            raise MemoryError(
                f"The arrays between stages need {show_size(plan.host_bytes)} on the host, which "
                f"has {show_size(free)} free. Use a smaller batch"
                + ", or batch_norm='slice' (--batch-norm slice)" * faster
                + "."
            )

    def _announce(self, plan: Plan) -> None:
        layout, program, account = plan.layout, plan.layout.program, self.account
        kind = layout.direct or layout.slices == layout.shares, layout.recomputes
        if kind in account.announced or not (self.options.micro_batch or account.ledgers):
            return
        account.announced.add(kind)
        share, most = (max(each.rows for each in runs) for runs in (layout.shares, layout.slices))
        how = f"in slices of {most}" if most < share else "at once"
        words = [f"each device runs its {share} rows {how}"]
        words += [f"in {len(program.stages)} stages"] * (len(program.stages) > 1)
        words += ["recomputing activations"] * layout.recomputes
        words += [f"within {show_size(account.limit)}"] if account.ledgers else []
        twice = layout.recomputes or any(map(program.repeats, program.stages))
        costs = ["the forward pass runs twice"] * twice
        costs += [f"{show_size(plan.host_bytes)} wait on the host"] * (plan.host_bytes > 0)
        if most < share and program.trace.whole:
            costs.append(f"{self.network.nodes[min(program.trace.whole)]} needs all rows at once")
        LOG.info("%s", "; ".join([", ".join(words), *costs]))


def _forget_oldest(cache: dict[Any, Any], most: int) -> None:
    if len(cache) >= most:
        del cache[list(cache)[1]]  # The first is for the bound shapes.
