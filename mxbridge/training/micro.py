"""Gradient accumulation for Gluon loops."""

from __future__ import annotations

import warnings
from typing import Any, Callable, Mapping, Sequence

import mxnet as mx
from mxnet import autograd
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from ..batch import arrays
from ..batch.casting import to_ndarray
from ..batch.placing import for_gluon
from ..batch.shares import fair_shares
from .adding import adding_to, zero
from .crew import BATCH_NORM_WARNING
from .pieces import cut, schedule
from .slicing import Slicer
from .tracing import Tracer


class MicroBatcher:
    """Computes a batch's gradient on several devices, a slice at a time.

    :param params: The model's parameters, such as ``net.collect_params()``.
    :param ctx: The devices on which they were initialized.
    :param micro_batch: The most rows that a device runs at once.
    :param memory_limit: Bytes per device, a size such as ``"6GiB"``, or ``"auto"``. The loss is
        traced to a symbol, and that symbol is what runs.
    :param optimizer: The optimizer, or its name, whose state ``memory_limit`` leaves room for.
    :param work_load_list: Each device's relative share of the rows.
    :param batch_axis: The axis that counts the rows. A field of one axis is cut along that one.
    """

    def __init__(
        self,
        params: Any,
        ctx: mx.Context | Sequence[mx.Context],
        *,
        micro_batch: int | None = None,
        memory_limit: float | str | None = None,
        optimizer: str | mx.optimizer.Optimizer = "adam",
        work_load_list: Sequence[float] | None = None,
        batch_axis: int = 0,
    ) -> None:
        listed = params.values() if hasattr(params, "values") else params
        if not hasattr(listed, "__len__") or not all(isinstance(p, Parameter) for p in listed):
            raise TypeError(
                f"params must hold Gluon Parameters, but is a {type(params).__name__}. "
                "Pass net.collect_params()."
            )
        self._params = list(dict.fromkeys(listed))
        self._slicer = Slicer(ctx, work_load_list, micro_batch, memory_limit)
        self._batch_axis = batch_axis
        self._tracer = (
            None if memory_limit is None else Tracer(self._params, self._slicer, optimizer)
        )
        self._warned = False

    def backward(self, loss_fn: Callable[..., Any], batch: Any) -> NDArray:
        """Leave the gradient of the summed loss for ``trainer.step(rows)``.

        :param loss_fn: Takes a slice's fields, and returns one loss per row.
        :param batch: An array, or a tuple or dict of them. Each may be a list of per-device slices.
        :return: Each row's loss, on the host.
        """
        devices = self._slicer.devices
        for param in self._params:
            if set(param.list_ctx()) != set(devices):
                raise ValueError(
                    f"Parameter {param.name!r} is on {param.list_ctx()}, but ctx is {devices}. "
                    "Give MicroBatcher the contexts that initialize() was given."
                )
        fields, axes = self._fields(batch)
        if self._tracer is not None:
            losses = self._tracer.backward(loss_fn, fields, axes)
        else:
            losses = self._backward(loss_fn, fields, axes)
        # Trainer refuses a gradient that no backward pass touched, such as an idle device's zeros.
        for param in self._trained():
            fresh = any(data._fresh_grad for data in param.list_data())
            for data in param.list_data():
                data._fresh_grad = fresh
        return for_gluon([losses])[0]

    def _fields(self, batch: Any) -> tuple[list[NDArray], list[int]]:
        """The batch's real rows, on the host, and their axes."""
        pad = 0
        if isinstance(batch, mx.io.DataBatch):
            batch, pad = [*batch.data, *(batch.label or ())], batch.pad or 0
        elif isinstance(batch, Mapping):
            batch = list(batch.values())
        elif not isinstance(batch, (tuple, list)):
            batch = [batch]
        fields, axes = [], []
        for index, field in enumerate(batch):
            parts = field if isinstance(field, list) else [field]
            parts = [_as_ndarray(index, part) for part in parts]
            axis = self._batch_axis % parts[0].ndim if parts[0].ndim > 1 else 0
            if len(parts) > 1:
                parts = [arrays.join([(part, 0, part.shape[axis]) for part in parts], axis)]
            fields.append(cut(parts[0], axis, 0, parts[0].shape[axis] - pad))
            axes.append(axis)
        counts = [field.shape[axis] for field, axis in zip(fields, axes)]
        if len(set(counts)) != 1:
            raise ValueError(
                f"A batch's fields need the same number of rows, but along batch_axis="
                f"{self._batch_axis} they have {counts}. Pass the axis that counts the rows."
            )
        return fields, axes

    def _trained(self) -> list[Parameter]:
        return [p for p in self._params if p.grad_req != "null" and p._data is not None]

    def _backward(self, loss_fn: Callable[..., Any], fields: list[Any], axes: list[int]) -> NDArray:
        slicer, rows = self._slicer, fields[0].shape[axes[0]]
        most = [slicer.micro_batch or rows] * len(slicer.devices)
        rounds = schedule(fair_shares(rows, slicer.loads), most)
        if len(rounds) > 1 and not self._warned and any(map(_is_batch_statistic, self._params)):
            self._warned = True
            warnings.warn(BATCH_NORM_WARNING, stacklevel=3)

        # A device may be idle, or its rows may not reach every parameter.
        for gradient in self._written():
            zero(gradient)
        losses = {}
        for turn in rounds:
            # Otherwise the engine starts many slices at once, and allocates for all of them.
            mx.nd.waitall()
            heads = []
            for piece in turn:
                device = slicer.devices[piece.device]
                inputs = [cut(f, axis, piece.start, piece.stop) for f, axis in zip(fields, axes)]
                inputs = for_gluon([array.as_in_context(device) for array in inputs])
                with autograd.record():
                    heads.append(loss_fn(*inputs))
                _check_loss(heads[-1], piece.rows)
                losses[piece] = heads[-1].as_nd_ndarray().copyto(mx.cpu())
            # There is no telling which operators read a parameter, so none is asked to add.
            with adding_to([] if turn is rounds[0] else self._written()):
                autograd.backward(heads)
        return arrays.join([(losses[piece], 0, piece.rows) for piece in sorted(losses)], 0)

    def _written(self) -> list[NDArray]:
        """The gradients that a backward pass overwrites."""
        return [g for p in self._trained() if p.grad_req == "write" for g in p.list_grad()]


def _is_batch_statistic(param: Parameter) -> bool:
    return param.name.endswith(("running_mean", "moving_mean"))


def _as_ndarray(index: int, array: Any) -> NDArray:
    return to_ndarray(index, array, None, True)[0]


def _check_loss(loss: Any, rows: int) -> None:
    if not isinstance(loss, NDArray) or loss.shape[:1] != (rows,):
        raise ValueError(
            f"loss_fn must return one loss per row, but for {rows} rows it returned "
            f"{getattr(loss, 'shape', type(loss).__name__)}. Leave out the final mean() or sum(): "
            "trainer.step(rows) takes the mean."
        )
