"""From the shapes of a batch to the executors that run it, under a user's options."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

import mxnet as mx
import numpy as np
from mxnet.io import DataDesc
from mxnet.ndarray import NDArray

from ..batch import arrays
from ..batch.placing import contexts
from ..batch.shares import work_loads
from ..slicing.binding import Binding
from ..slicing.graph import Graph
from ..slicing.layout import Shares, lay_out, share_out, split
from ..slicing.network import Network
from ..slicing.operators import counted_labels
from ..slicing.parts import Programs
from ..slicing.shapes import Shape, count_rows, with_rows
from .budget import Account, Budget
from .forecast import Fit, Forecast, sizes_for, tuning
from .trial import Model

_ANY, _MOST_SHAPES = 2**31, 256


class Options:
    """The keywords that say how a batch is cut, checked."""

    def __init__(
        self,
        ctx: mx.Context | Sequence[mx.Context],
        work_load_list: Sequence[float] | None,
        micro_batch: Any = None,
        memory_limit: float | str | None = None,
        loss_scope: str = "device",
        recompute: bool | str = False,
    ) -> None:
        self.devices = contexts(ctx)
        self.loads = work_loads(len(self.devices), work_load_list)
        counted = isinstance(micro_batch, (int, np.integer)) and micro_batch is not True
        if micro_batch is not None and not (counted and micro_batch > 0):
            raise ValueError(
                "micro_batch is rows per device at a time, a positive integer, not "
                f"{micro_batch!r}."
            )
        if loss_scope not in ("device", "batch"):
            raise ValueError(f"loss_scope is 'device' or 'batch', not {loss_scope!r}.")
        if recompute not in (True, False, "auto"):
            raise ValueError(f"recompute is True, False or 'auto', not {recompute!r}.")
        Budget(self.devices, memory_limit)
        self.most, self.memory_limit = int(micro_batch or _ANY), memory_limit
        self.scope, self.recompute = loss_scope, recompute
        self.limited = micro_batch is not None or memory_limit is not None

    def graph(
        self,
        network: Network,
        descs: Sequence[DataDesc],
        rows: int,
        unfed: Sequence[str],
        known: Mapping[str, Shape] = {},
        sizes: Sequence[int] = (),
    ) -> Graph:
        """For batches of ``rows``. A symbol may be written for a share, the batch or a slice."""
        share = max(split(rows, self.loads, self.scope, rows))
        first = [rows, share] if self.scope == "batch" else [share, rows]
        tried = [*first, min(share, self.most), count_rows(descs), *sizes]
        tried += [self.most] * (self.most < _ANY)
        return Graph(network, descs, tried, unfed, self.devices[0], known)


class Plan(NamedTuple):
    """How batches of up to ``rows`` rows of one shape run."""

    programs: Programs
    #: The most rows that each device runs at once; empty until trials have settled them.
    most: list[int]
    rows: int
    forecast: Forecast | None
    fit: Fit | None
    bindings: dict[Any, tuple[Binding, float]]


class Slicer:
    """One network's plans. ``unfed`` names the inputs that a batch may lack."""

    def __init__(
        self,
        network: Network,
        options: Options,
        budget: Budget,
        account: Account,
        model: Model,
        unfed: Sequence[str],
    ) -> None:
        self.network, self.options, self.budget, self.model = network, options, budget, model
        self._account, self._unfed = account, unfed
        #: The rows of a full batch.
        self.usual = 0
        self._known: dict[tuple[Any, ...], Plan] = {}
        self._planned_for = budget.version
        cuts = options.limited or (options.scope == "batch" and len(options.devices) > 1)
        self._watched = [name for name in counted_labels(network).values() if name and cuts]
        self._ignores_labels = False
        self._training = any(request != "null" for request in model.requests.values())
        asked = options.recompute if self._training else False
        self._recomputing = [False, True] if asked == "auto" else [bool(asked)]

    @property
    def limit(self) -> int | None:
        return self.budget.limit

    def plan(self, descs: Sequence[DataDesc]) -> Plan:
        options, key = self.options, _key(descs)
        rows, old = max(count_rows(descs), self.usual), self._known.get(key)
        if old is None or old.rows < rows:
            weights = self.model.replicas[0].weights if self.model.replicas else {}
            known = {name: array.shape for name, array in weights.items()}
            sizes = [plan.programs.graph.rows for plan in self._known.values()][:1]
            graph = options.graph(self.network, descs, rows, self._unfed, known, sizes)
            graph.ignores_labels = self._ignores_labels
            programs, forecast = Programs(graph, self.model.requests), None
            most = [options.most] * len(options.devices)
            if options.memory_limit is not None:
                kept, most = self.budget.kept, []
                limit = self.budget.limit or self.budget.refresh()
                forecast = Forecast(programs, options.devices, self.model, limit, kept)
            if len(self._known) >= _MOST_SHAPES:
                del self._known[next(iter(self._known))]
            self._known[key] = Plan(programs, most, rows, forecast, None, {})
        return self._known[key]

    def is_outdated_by(self, inputs: Mapping[str, NDArray]) -> bool:
        """Whether this batch shows a loss not to be the mean that the plans took it for."""
        for name in self._watched:
            if name in inputs and arrays.as_numpy(inputs[name]).min() < 0:
                self._watched, self._ignores_labels, self._known = [], True, {}
                return True
        return False

    def check(self, descs: Sequence[DataDesc], run: bool) -> None:
        """Raise a MemoryError if the weights, or with ``run`` the smallest slices, can't fit."""
        plan = self.plan(descs)
        if plan.forecast:
            self._update(plan.forecast)
            # A Custom operator may need a real batch.
            run = run and "Custom" not in self.network.operators
            plan.forecast.check(
                self.shares(plan, plan.rows), self.options.scope, self._recomputing, run
            )

    def shares(self, plan: Plan, rows: int) -> Shares:
        options = self.options
        return share_out(plan.programs, rows, options.loads, options.scope, self.usual or rows)

    def settled(self, descs: Sequence[DataDesc], batch: Mapping[str, NDArray]) -> Plan:
        """The plan with its slice sizes. Under a limit, that takes trials on this batch's rows."""
        if self._planned_for != self.budget.version:
            self._outdate()
        plan, options = self.plan(descs), self.options
        if plan.forecast and not plan.fit:
            self._update(plan.forecast)
            if self._planned_for != self.budget.version:
                self._outdate()
            self.model.batch = batch
            try:
                shares = self.shares(plan, plan.rows)
                fit, most = plan.forecast.choose(
                    shares, options.most, options.scope, self._recomputing
                )
            finally:
                self.model.batch = {}
            plan = self._known[_key(descs)] = plan._replace(most=most, fit=fit, bindings={})
        return plan

    def binding(self, plan: Plan, shares: Shares) -> tuple[Binding, float]:
        """With its cost to the budget. Before a plan is settled, it has the smallest slices."""
        key = (*shares.counts, shares.block)
        if key not in plan.bindings:
            fit, options, cost = plan.fit, self.options, 1.0
            if plan.forecast and not fit:
                layout = plan.forecast.smallest(shares, options.scope)
            else:
                most = self._slice_rows(plan, fit, shares) if fit else plan.most
                layout = lay_out(plan.programs, shares, most, options.scope)
            if fit:
                cost = max(
                    (fit.heads[i] + fit.trunk_bytes(shares.block or count, most[i]))
                    / max(1, fit.heads[i] + fit.rooms[i])
                    for i, count in enumerate(shares.counts)
                )
            recomputes = fit.recomputes if fit else self._recomputing[0]
            tune = tuning(recomputes, plan.forecast.workspace if plan.forecast else 0)
            plan.bindings[key] = Binding(layout, self.model.replicas, tune, recomputes), cost
        return plan.bindings[key]

    def _slice_rows(self, plan: Plan, fit: Fit, shares: Shares) -> list[int]:
        graph, updates = plan.programs.graph, self._account.updates
        sizes = sizes_for(fit, shares, self.options.most)
        if updates.optimizer is None:
            return sizes
        shapes = [(desc.name, desc.shape) for desc in with_rows(graph.descs, 1)]
        key = repr((shapes, len(graph.nodes), *shares, self._training))
        earlier = self._account.slices.get(key, sizes)
        fits = all(size <= most for size, most in zip(earlier, fit.largest))
        self._account.slices[key] = earlier if fits else sizes
        return self._account.slices[key]

    def _outdate(self) -> None:
        self._planned_for = self.budget.version
        for key, plan in self._known.items():
            if plan.forecast:
                self._known[key] = plan._replace(most=[], fit=None, bindings={})

    def _update(self, forecast: Forecast) -> None:
        """Bring a forecast up to date with the optimizer, the other models and the free memory."""
        forecast.updates, forecast.others = self._account.updates, {}
        for ctx, base in {ctx: forecast.base(ctx) for ctx in self.options.devices}.items():
            weights, updates = base.parameters + base.gradients, base.optimizer_state + base.kvstore
            taken = weights * bool(self.model.replicas) + updates * forecast.updates.begun
            forecast.others[ctx] = self.budget.book(self._account, ctx, weights + updates, taken)
        forecast.limit = self.budget.refresh()


def _key(descs: Sequence[DataDesc]) -> tuple[Any, ...]:
    # Descriptors compare by name and shape alone.
    return tuple((*desc, np.dtype(desc.dtype), desc.layout) for desc in with_rows(descs, 1))
