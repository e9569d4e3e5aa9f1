"""Runs a Gluon loss as a symbol, whose memory can be planned, on the parameters' own arrays."""

from __future__ import annotations

import operator
from typing import Any, Callable, Sequence

import mxnet as mx
import numpy as np
from mxnet import autograd
from mxnet.gluon import Parameter
from mxnet.io import DataDesc
from mxnet.ndarray import NDArray
from mxnet.util import is_np_array

from ..memory.updates import Updates
from ..slicing.network import Network, to_json
from ..slicing.replica import Replica
from ..slicing.shapes import count_rows
from .executor_group import SlicedGroup
from .job import Job


class Tracer:
    """Traces the loss at every step, so that it may change, and binds it again when it does."""

    def __init__(self, params: Sequence[Parameter], job: Job, optimizer: Any) -> None:
        self._params, self._job = {param.name: param for param in params}, job
        optimizer = mx.optimizer.create(optimizer) if isinstance(optimizer, str) else optimizer
        # The most that a Trainer can take: a "device" kvstore, and state on every device.
        job.account.updates = Updates(optimizer, "device" if len(job.options.devices) > 1 else "")
        job.at_once = True
        self._bound: tuple[Any, list[Any]] | None = None
        self._outline: list[Any] = []
        self._group: SlicedGroup

    def backward(
        self, loss_fn: Callable[..., Any], fields: list[NDArray], axes: list[int]
    ) -> NDArray:
        descs = [
            DataDesc(f"field{index}", field.shape, field.dtype, "T" * axis + "N")
            for index, (field, axis) in enumerate(zip(fields, axes))
        ]
        symbol = _trace(loss_fn, descs)
        names = set(symbol.list_inputs())
        used = [param for name, param in self._params.items() if name in names]
        if strangers := names - set(self._params) - {desc.name for desc in descs}:
            raise ValueError(
                f"loss_fn uses {sorted(strangers)}, which are not in params. Include them, with "
                "grad_req='null' if they are frozen."
            )
        fields = [field.as_nd_ndarray() for field, d in zip(fields, descs) if d.name in names]
        descs = [desc for desc in descs if desc.name in names]

        form = to_json(symbol), [np.dtype(desc.dtype) for desc in descs], [p.grad_req for p in used]
        if not self._is_bound(form, used):
            self._bind(symbol, descs, used)
            self._bound = form, _arrays_of(used)
        self._job.salt += 1
        self._group.forward(mx.io.DataBatch(fields), is_train=True)
        self._group.backward()
        for param in used:
            if param.grad_req != "null":
                param.list_data()[0]._fresh_grad = True
        return self._group.get_outputs()[0].copyto(mx.cpu())

    def _is_bound(self, form: Any, used: list[Parameter]) -> bool:
        if self._bound is None or self._bound[0] != form:
            return False
        return all(map(operator.is_, self._bound[1], _arrays_of(used)))

    def _bind(self, symbol: mx.sym.Symbol, descs: list[DataDesc], used: list[Parameter]) -> None:
        job, network, rows = self._job, Network(symbol), count_rows(descs)
        graph = job.options.graph(network, descs, rows, ())
        [shape], other = (graph.shapes[e] for e in network.outputs), graph.shapes_for(rows + 1)
        if shape[:1] != (rows,) or not other or other[network.outputs[0]][0] != rows + 1:
            raise ValueError(
                "loss_fn must return one loss per row, for any number of rows, but for "
                f"{graph.rows} it returns {shape}. Leave out the final mean() or sum()."
            )
        for param in used:
            if param._data is None:
                param.shape = graph.weights[param.name]
                param._finish_deferred_init()

        params = [param for param in used if param.name in network.arguments]
        requests = {
            **dict.fromkeys(network.arguments, "null"),
            **{p.name: p.grad_req for p in params},
        }
        replicas = []
        for ctx in job.options.devices:
            weights = {param.name: param.data(ctx).as_nd_ndarray() for param in used}
            gradients = {
                p.name: p.grad(ctx).as_nd_ndarray() for p in params if p.grad_req != "null"
            }
            replicas.append(Replica(ctx, requests, weights, gradients))
        job.budget.residents.clear()
        # A constant that changes from step to step changes no array's size, so it needs no trial.
        outline = [requests, *(n["inputs"] if "scalar" in n["op"] else n for n in network.nodes)]
        readings = self._group.slicer.model.readings if outline == self._outline else {}
        stock = (
            symbol,
            job.options.devices,
            job.options.loads,
            descs,
            None,
            [p.name for p in params],
        )
        self._group = SlicedGroup(
            *stock, True, False, grad_req=requests, job=job, replicas=replicas
        )
        self._group.slicer.model.readings, self._outline = readings, outline


def _arrays_of(params: list[Parameter]) -> list[Any]:
    """cast(), reset_ctx() and a change of grad_req all replace these."""
    return [arrays for param in params for arrays in (param._data, param._grad)]


def _trace(loss_fn: Callable[..., Any], descs: Sequence[DataDesc]) -> mx.sym.Symbol:
    variables = [mx.sym.var(desc.name) for desc in descs]
    if is_np_array():
        variables = [variable.as_np_ndarray() for variable in variables]
    try:
        # A new name manager gives the same loss the same names every time.
        with mx.name.NameManager(), autograd.train_mode():
            return mx.sym.MakeLoss(loss_fn(*variables).as_nd_ndarray(), name="loss")
    except Exception as error:
        raise ValueError(
            "memory_limit needs a loss_fn that also works on symbols, built from HybridBlocks, "
            f"but this one raised {type(error).__name__}: {error}\nUse micro_batch instead."
        ) from error
