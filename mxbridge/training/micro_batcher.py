"""Gradient accumulation for Gluon loops."""

from __future__ import annotations

import itertools
import operator
from typing import Any, Callable, Mapping, Sequence

import mxnet as mx
from mxnet import autograd
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from ..batch import arrays
from ..batch.casting import to_ndarray
from ..batch.placing import for_gluon
from ..batch.shares import fair_shares
from ..memory.slicer import Options
from ..slicing.gradients import Gradients, like
from ..slicing.joining import cut
from ..slicing.layout import Slice, cut_up, in_rounds, ranges
from .job import BATCH_NORM_WARNING, Job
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
        self._job = Job(Options(ctx, work_load_list, micro_batch, memory_limit, "batch"))
        self._batch_axis = batch_axis
        self._tracer = None if memory_limit is None else Tracer(self._params, self._job, optimizer)
        self._lists: list[list[NDArray]] = []
        self._summed: list[NDArray] = []
        self._gradients = Gradients(())
        self._sums: Gradients | None = None

    def backward(self, loss_fn: Callable[..., Any], batch: Any) -> NDArray:
        """Leave the gradient of the summed loss for ``trainer.step(rows)``.

        :param loss_fn: Takes a slice's fields, and returns one loss per row.
        :param batch: An array, or a tuple or dict of them. Each may be a list of per-device slices.
        :return: Each row's loss, on the host.
        """
        devices = self._job.options.devices
        for param in self._params:
            if param.list_ctx() != devices and set(param.list_ctx()) != set(devices):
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
            stale = [data for data in param._data if not data._fresh_grad]
            for data in stale if len(stale) < len(devices) else ():
                data._fresh_grad = True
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
        options, rows = self._job.options, fields[0].shape[axes[0]]
        shares = ranges(fair_shares(rows, options.loads))
        rounds = in_rounds(cut_up(shares, [options.most] * len(shares)))
        if len(rounds) > 1 and any(map(_is_batch_statistic, self._params)):
            self._job.warn("BatchNorm", BATCH_NORM_WARNING)

        losses: dict[Slice, NDArray] = {}
        sums = None
        for turn in rounds:
            inputs = [self._slice(fields, axes, each) for each in turn]
            # Otherwise the engine starts many slices at once, and allocates for all of them.
            self._written().wait()
            # A device may be idle, or its rows may not reach every parameter.
            self._written().zero()
            with autograd.record():
                heads = [_checked(loss_fn(*own), each.rows) for own, each in zip(inputs, turn)]
            losses.update(
                (each, h.as_nd_ndarray().copyto(mx.cpu())) for each, h in zip(turn, heads)
            )
            autograd.backward(heads)
            # There is no telling which operators read a parameter, so none is asked to add.
            if turn is not rounds[-1]:
                sums = self._sums_for(sums)
                sums.add(self._written().arrays)
        if sums is not None:
            self._written().add(self._sums_for(sums).arrays)
        return arrays.join([(losses[each], 0, each.rows) for each in sorted(losses)], 0)

    def _slice(self, fields: list[NDArray], axes: list[int], rows: Slice) -> list[NDArray]:
        device = self._job.options.devices[rows.device]
        parts = [cut(field, axis, rows.start, rows.stop) for field, axis in zip(fields, axes)]
        return for_gluon([part.as_in_context(device) for part in parts])

    def _written(self) -> Gradients:
        """The gradients that a backward pass overwrites."""
        # Deferred initialization, cast() and reset_ctx() all give a parameter a new list of them.
        lists = [p._grad for p in self._params if p._grad is not None and p.grad_req == "write"]
        if len(lists) != len(self._lists) or any(map(operator.is_not, lists, self._lists)):
            self._lists, self._sums = lists, None
            self._gradients = Gradients(itertools.chain.from_iterable(lists))
        return self._gradients

    def _sums_for(self, sums: Gradients | None) -> Gradients:
        """An array beside each written gradient, with what ``sums`` holds of this batch so far."""
        gradients = self._written()
        if self._sums is None:
            # A parameter's first use may come in a later slice.
            earlier = dict(zip(map(id, self._summed), sums.arrays)) if sums else {}
            self._summed = [array for own in self._lists for array in own]
            pairs = zip(self._summed, gradients.arrays)
            self._sums = Gradients(
                earlier[id(a)] if id(a) in earlier else like(g) for a, g in pairs
            )
        elif sums is None:
            self._sums.zero()
        return self._sums


def _is_batch_statistic(param: Parameter) -> bool:
    return param.name.endswith(("running_mean", "moving_mean"))


def _as_ndarray(index: int, array: Any) -> NDArray:
    return to_ndarray(index, array, None, True)[0]


def _checked(loss: Any, rows: int) -> NDArray:
    if not isinstance(loss, NDArray) or loss.shape[:1] != (rows,):
        raise ValueError(
            f"loss_fn must return one loss per row, but for {rows} rows it returned "
            f"{getattr(loss, 'shape', type(loss).__name__)}. Leave out the final mean() or sum(): "
            "trainer.step(rows) takes the mean."
        )
    return loss
