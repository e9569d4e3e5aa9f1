"""``plan_memory``: what each device will need, asked before any module is made."""

from __future__ import annotations

from typing import Any, Sequence

import mxnet as mx

from ..slicing.layout import lay_out, share_out, split
from ..slicing.network import Network
from ..slicing.parts import Programs
from ..slicing.shapes import as_descs, count_rows
from . import gpu
from .budget import Budget
from .curve import largest_where
from .forecast import Fit, Forecast
from .report import MemoryPlan
from .slicer import Options
from .trial import Model
from .updates import Updates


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
    options = Options(devices, work_load_list, micro_batch, memory_limit, loss_scope, recompute)
    descs, count = as_descs(data_shapes) + as_descs(label_shapes), len(options.devices)
    rows, labels = count_rows(descs), [n for n in network.arguments if n.endswith("label")]
    graph = options.graph(network, descs, rows, labels)
    limit = Budget(options.devices, memory_limit).refresh()

    trained = set(graph.weights) - set(fixed_param_names) if for_training else set()
    model = Model({name: "write" if name in trained else "null" for name in network.arguments})
    programs = Programs(graph, model.requests)
    if isinstance(optimizer, str):
        optimizer = mx.optimizer.create(optimizer, **dict(optimizer_params))
    forecast = Forecast(programs, options.devices, model, limit, {})
    forecast.updates = Updates.of_module(optimizer, kvstore, count, graph.weights.values())
    forecast.updates.compressed = bool(compression_params)

    shares = share_out(programs, rows, options.loads, loss_scope, rows)
    layout = lay_out(programs, shares, [options.most] * count, loss_scope)
    sizes = [each.rows for each in layout.rounds[0]]
    small = forecast.smallest(shares, loss_scope)
    most = (gpu.most_rows(graph) if forecast.on_gpu else 2**31) if limit else max(sizes)
    # What has a head can't be tried on fewer rows, so its two parts stand for it.
    fit = forecast.fit(
        small if small.spans and not layout.spans else layout, recompute is True, most
    )
    needs = [fit.need(device, size) for device, size in zip(range(count), sizes + [0] * count)]
    if limit is None:
        return MemoryPlan(needs)
    rooms = [_most_rows(fit, device, share) for device, share in enumerate(shares.counts)]
    return MemoryPlan(
        needs, limit, _largest_batch(rooms + fit.largest[len(rooms) :], options.loads)
    )


def _most_rows(fit: Fit, device: int, share: int) -> int:
    """A head was tried on one size alone. Beyond it, it may grow with the square of the rows."""
    if not fit.heads[device]:
        return fit.largest[device]

    def fits(rows: int) -> bool:
        head = fit.heads[device] * max(rows / share, (rows / share) ** 2)
        return fit.trunk_bytes(rows, rows) + head <= fit.rooms[device] + fit.heads[device]

    return largest_where(fits, 0, 2**31)


def _largest_batch(rooms: Sequence[int], loads: Sequence[float]) -> int:
    bound = min((rows + 1) * sum(loads) / load for rows, load in zip(rooms, loads))
    largest = int(bound) + len(loads) if all(rooms) else 0
    while largest and any(
        share > rows for share, rows in zip(split(largest, loads, "device", largest), rooms)
    ):
        largest -= 1
    return largest
