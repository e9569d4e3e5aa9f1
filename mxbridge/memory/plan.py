"""``plan_memory``: what each device will need, asked before any module is made."""

from __future__ import annotations

import dataclasses
from typing import Any, Sequence

import mxnet as mx

from ..slicing import gpu
from ..slicing.graph import as_descs, batch_axis, count_rows, with_rows
from ..slicing.layout import Form, Slice
from ..slicing.network import Network
from ..slicing.rows import Held
from ..slicing.rules import Rows
from .ledger import Account
from .planner import Options, Planner
from .report import MemoryPlan
from .search import Search, Way, largest_where
from .sizes import host_bytes
from .trial import footprint
from .updates import Updates

_UNLIMITED = 2**60
# Trials up to this many bytes show how memory grows.
_ENOUGH = 512 << 20


def plan_memory(
    symbol: mx.sym.Symbol,
    data_shapes: Any,
    label_shapes: Any = None,
    *,
    ctx: mx.Context | Sequence[mx.Context] | None = None,
    work_load_list: Sequence[float] | None = None,
    optimizer: str | mx.optimizer.Optimizer = "sgd",
    optimizer_params: Any = (),
    kvstore: Any = "local",
    fixed_param_names: Sequence[str] = (),
    for_training: bool = True,
    micro_batch: int | None = None,
    memory_limit: float | str | None = None,
    loss_scope: str = "device",
    recompute: bool = False,
    batch_norm: str = "share",
    compression_params: Any = None,
) -> MemoryPlan:
    """What each device will need to train ``symbol``, from trials on a few rows.

    :param data_shapes: The whole batch's inputs: ``provide_data``, or a dict of shapes by name.
    :param label_shapes: Likewise. By default, arguments whose names end in ``label``.
    :param micro_batch: Plan for slices of this many rows instead of each device's whole share.
    :param memory_limit: Gives the plan its ``fits`` and ``largest_batch``.

    The other arguments are those of :class:`Module` and its ``fit``; ``ctx`` is ``context``.
    """
    network, devices = Network(symbol), mx.cpu() if ctx is None else ctx
    options = Options(
        devices, work_load_list or (), micro_batch, memory_limit, loss_scope, recompute, batch_norm
    )
    descs, count = as_descs(data_shapes) + as_descs(label_shapes), len(options.devices)
    rows, labels = count_rows(descs), [n for n in network.arguments if n.endswith("label")]
    fixed = {*fixed_param_names, *labels, *(desc.name for desc in descs)}
    requests = {name: "write" for name in network.arguments if for_training and name not in fixed}
    account = Account(options.devices, memory_limit or _UNLIMITED, alone=True)
    planner = Planner(network, options, account, requests, [], labels)
    form = Form(planner.graph(descs), rows, for_training, for_training)
    if isinstance(optimizer, str):
        optimizer = mx.optimizer.create(optimizer, **dict(optimizer_params))
    updates = Updates.of_module(optimizer, kvstore, count, form.graph.weights.values())
    account.updates = dataclasses.replace(updates, compressed=bool(compression_params))

    search, way = Search(planner, form, _ones(form)), planner.first_way(form)
    layout, first = planner.layout(form, way), options.devices[0]
    search.warm_up(always=True)
    room = (gpu.free_bytes(first) if gpu.is_gpu(first) else host_bytes()) / 4
    search.explore(way, [each.rows for each in layout.slices], min(room, _ENOUGH), always=True)
    needs = [search.need(layout, d, search.estimate(layout, d)) for d in range(len(layout.shares))]
    needs += [account.fixed(idle) for idle in options.devices[len(needs) :]]
    if memory_limit is None:
        return MemoryPlan(needs)

    def form_for(size: int) -> Form:
        return Form(planner.graph(with_rows(descs, size)), size, for_training, for_training)

    def fits(size: int) -> bool:
        other = planner.layout(form_for(size), whole)
        found = (search.need(other, d, search.estimate(other, d)) for d in range(len(other.shares)))
        launches = not gpu.is_gpu(first) or other.shares[0].rows <= gpu.most_rows(form.graph)
        return launches and all(need.total <= account.limit for need in found)

    # Trials on a small batch would say little about the largest.
    whole, room = Way(way.recomputes, None), min(room, account.limit)
    times = min(room, _ENOUGH) // footprint(planner.layout(form, whole), 0).sum()
    larger = form if form.graph.fixed else form_for(rows * max(1, int(times)))
    share = max(planner.arranger.counts(larger.rows))
    share = min(share, gpu.most_rows(form.graph)) if gpu.is_gpu(first) else share
    Search(planner, larger, _ones(larger)).explore(whole, [share], room, always=True)
    bound = next(size for size in (rows << n for n in range(32)) if size >= 2**24 or not fits(size))
    return MemoryPlan(needs, int(account.limit), largest_where(fits, 0, bound))


def _ones(form: Form) -> dict[str, Held]:
    """A batch for the trials. A one is valid as a class, an index and a sequence's length."""
    inputs, graph = {}, form.graph
    for desc in with_rows(graph.descs, max(form.rows, graph.rows)):
        ones = mx.nd.ones(desc.shape, mx.cpu(), graph.type_of(desc.name))
        rows = Rows(batch_axis(desc)) if batch_axis(desc) >= 0 else None
        inputs[desc.name] = Held(rows, [(Slice(0, 0, max(form.rows, graph.rows)), ones)])
    return inputs
