"""Runs a Gluon loss as a symbol, whose memory can be planned, on the parameters' own arrays."""

from __future__ import annotations

import json
from typing import Any, Callable, Sequence

import mxnet as mx
from mxnet import autograd
from mxnet.gluon import Parameter
from mxnet.io import DataDesc
from mxnet.ndarray import NDArray
from mxnet.util import is_np_array

from .crew import Crew
from .graph import ROWS, Graph, count_rows, with_rows
from .replica import Replica
from .slicing import Slicer
from .step import Step
from .updates import Updates


class Tracer:
    """Traces the loss at every step, so that it may change, and binds it again when it does."""

    def __init__(self, params: Sequence[Parameter], slicer: Slicer, optimizer: Any) -> None:
        self._params = {param.name: param for param in params}
        self._slicer = slicer
        self._optimizer = (
            mx.optimizer.create(optimizer) if isinstance(optimizer, str) else optimizer
        )
        self._bound: tuple[str, list[Any]] | None = None
        self._planned: list[Any] = []

    def backward(
        self, loss_fn: Callable[..., Any], fields: list[NDArray], axes: list[int]
    ) -> NDArray:
        descs = [
            DataDesc(f"field{index}", field.shape, field.dtype, "T" * axis + "N")
            for index, (field, axis) in enumerate(zip(fields, axes))
        ]
        inputs = {desc.name: field for desc, field in zip(descs, fields)}
        symbol = _trace(loss_fn, descs)
        names = symbol.list_inputs()
        descs = [desc for desc in descs if desc.name in names]
        used = [self._params[name] for name in names if name in self._params]
        strangers = set(names) - set(self._params) - set(inputs)
        if strangers:
            raise ValueError(
                f"loss_fn uses {sorted(strangers)}, which are not in params. Include them, with "
                "grad_req='null' if they are frozen."
            )
        grad_req = dict.fromkeys(symbol.list_arguments(), "null")
        grad_req.update({p.name: "add" for p in used if p.grad_req != "null"})

        # A constant that changes from step to step changes no array's size, so it needs no trial.
        nodes = json.loads(symbol.tojson())["nodes"]
        outline = [grad_req, *(n["inputs"] if "scalar" in n["op"] else n for n in nodes)]
        if outline != self._planned:
            # The most that a Trainer can take: a "device" kvstore, and state on every device.
            kvstore = "device" if len(self._slicer.devices) > 1 else ""
            self._slicer.start_over(Updates(self._optimizer, kvstore))
            self._planned = outline
        graph, most = self._slicer.plan(symbol, descs, grad_req)
        rows, loss = count_rows(descs), graph.outputs[0]
        if loss.kind != ROWS or loss.axis or loss.shape[0] != graph.rows or graph.fixed:
            raise ValueError(
                "loss_fn must return one loss per row, for any number of rows, but for "
                f"{graph.rows} it returns {loss.shape}. Leave out the final mean() or sum()."
            )
        for param in used:
            if param._data is None:
                param.shape = graph.weights[param.name]
                param._finish_deferred_init()

        # cast(), reset_ctx() and a change of grad_req all replace a parameter's arrays.
        state = symbol.tojson(), [(p.grad_req, p._data, p._grad) for p in used]
        if not self._is_bound(state):
            self._bind(symbol, graph, used, grad_req)
            self._bound = state
        step = Step(graph, inputs, self._slicer.shares(graph, rows), most)
        self._crew.backward(step)
        for param in used:
            if param.grad_req != "null":
                param.list_data()[0]._fresh_grad = True
        return step.merged_outputs()[0].copyto(mx.cpu())

    def _is_bound(self, state: tuple[str, list[Any]]) -> bool:
        return (
            self._bound is not None
            and self._bound[0] == state[0]
            and all(a is b for old, new in zip(self._bound[1], state[1]) for a, b in zip(old, new))
        )

    def _bind(
        self, symbol: mx.sym.Symbol, graph: Graph, used: list[Parameter], grad_req: dict[str, str]
    ) -> None:
        descs, replicas = with_rows(graph.descs, 1), []
        for ctx in self._slicer.devices:
            values = {param.name: param.data(ctx).as_nd_ndarray() for param in used}
            values.update({d.name: mx.nd.zeros(d.shape, ctx, d.dtype) for d in descs})
            gradients = {p.name: p.grad(ctx).as_nd_ndarray() for p in used if p.grad_req != "null"}
            base = symbol.bind(ctx, values, gradients, grad_req, values)
            params = [param.name for param in used if param.name in grad_req]
            replicas.append(Replica(symbol, ctx, base, grad_req, params))
        fresh = [param.name for param in used if param.grad_req == "write"]
        warned = self._crew.warned if self._bound else set()
        self._crew: Crew = Crew(replicas, fresh, accumulates=True)
        self._crew.warned = warned
        mx.nd.waitall()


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
