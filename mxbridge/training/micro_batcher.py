"""A whole step of a Gluon loop in one call: splitting, slices, and the backward pass."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Mapping, Sequence

import mxnet as mx
from mxnet import autograd
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from ..batch.casting import to_ndarray
from ..batch.placing import for_gluon
from ..memory.ledger import Account
from ..memory.planner import Options
from ..slicing.gradients import Gradients
from ..slicing.rows import join, take
from ..slicing.rules import Rows
from . import gluon_hooks
from .sliced import BlockSlicer, GluonModel, Traced, Untraceable, arrays_in, map_arrays


class MicroBatcher:
    """Computes a batch's gradient on several devices, a slice at a time.

    :param params: The model's parameters, such as ``net.collect_params()``.
    :param ctx: The devices on which they were initialized.
    :param micro_batch: The most rows that a device runs at once.
    :param memory_limit: Bytes per device, a size such as ``"6GiB"``, or ``"auto"``.
    :param optimizer: The optimizer, or its name, whose state ``memory_limit`` leaves room for. By
        default, that is the Trainer's.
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
        optimizer: str | mx.optimizer.Optimizer | None = None,
        work_load_list: Sequence[float] | None = None,
        batch_axis: int = 0,
    ) -> None:
        listed = params.values() if hasattr(params, "values") else params
        if not hasattr(listed, "__len__") or not all(isinstance(p, Parameter) for p in listed):
            raise TypeError(
                f"params must hold Gluon Parameters, but is a {type(params).__name__}. "
                "Pass net.collect_params()."
            )
        self._params, self._batch_axis = {param.name: param for param in listed}, batch_axis
        self._options = Options(ctx, work_load_list or (), micro_batch, memory_limit, "batch")
        optimizer = mx.optimizer.create(optimizer) if isinstance(optimizer, str) else optimizer
        self._model = GluonModel(
            self._options, Account(self._options.devices, memory_limit), optimizer
        )
        #: For a loss that can't be traced, and the code of those that were found to be such.
        self._slicer: BlockSlicer | None = None
        self._untraceable: set[object] = set()

    def backward(self, loss_fn: Callable[..., Any], batch: Any) -> NDArray:
        """Leave the gradient of the summed loss for ``trainer.step(rows)``.

        :param loss_fn: Takes the batch's fields, and returns one loss per row.
        :param batch: An array, or a tuple or dict of them. Each may be a list of per-device slices.
        :return: Each row's loss, on the host.
        """
        devices = self._options.devices
        for param in self._params.values():
            if param.list_ctx() != devices and set(param.list_ctx()) != set(devices):
                raise ValueError(
                    f"Parameter {param.name!r} is on {param.list_ctx()}, but ctx is {devices}. "
                    "Give MicroBatcher the contexts that initialize() was given."
                )
        fields, call = self._fields(batch), _caller(loss_fn, batch)
        arrays = arrays_in(fields)
        counts = [array.shape[self._axis(array)] for array in arrays]
        if len(set(counts)) != 1:
            raise ValueError(
                f"A batch's fields need the same number of rows, but along batch_axis="
                f"{self._batch_axis} they have {counts}. Pass the axis that counts the rows."
            )
        code = getattr(loss_fn, "__code__", type(loss_fn))
        try:
            if code in self._untraceable:
                raise Untraceable
            losses = self._as_symbol(call, fields, counts[0])
        except Untraceable:
            self._untraceable.add(code)
            losses = self._as_it_is(call, fields, counts[0])
        # Trainer refuses a gradient that no backward pass touched, such as an idle device's zeros.
        for param in self._trained():
            if any(data._fresh_grad for data in param._data):
                for data in param._data:
                    data._fresh_grad = True
        return for_gluon([losses])[0]

    def _as_symbol(self, call: Callable[[Any], Any], fields: Any, rows: int) -> NDArray:
        """The loss is sliced too. It is traced at every step, so that it may change."""
        model, arrays = self._model, arrays_in(fields)
        with autograd.record():
            traced = Traced.of(
                lambda symbols: mx.sym.MakeLoss(call(symbols).as_nd_ndarray(), name="loss"), fields
            )
            axes = list(map(self._axis, arrays))
            form = model.prepare(traced, self._params, arrays, axes, lambda param: param.grad_req)
        _check_shape(form.graph.shapes[form.graph.network.outputs[0]], form.graph.rows)
        with mx.util.np_array(False):
            step = model.step(form)
            step.backward()
            for param in model.params:
                param._data[0]._fresh_grad = param.grad_req != "null"
            return step.whole_output(0).copyto(mx.cpu())

    def _as_it_is(self, call: Callable[[Any], Any], fields: Any, rows: int) -> NDArray:
        """The loss sees the whole batch on the first device, and its blocks are sliced."""
        self._slicer = self._slicer or BlockSlicer(self._options, spreads=True)
        first = self._options.devices[0]
        placed = map_arrays(lambda array: for_gluon([array.as_in_context(first)])[0], fields)
        written = [param for param in self._trained() if param.grad_req == "write"]
        Gradients(each.as_nd_ndarray() for param in written for each in param.list_grad()).zero()
        with gluon_hooks.scope(self._slicer), autograd.record():
            losses = call(placed)
        _check_shape(getattr(losses, "shape", type(losses).__name__), rows)
        losses.backward()
        return losses.as_nd_ndarray().copyto(mx.cpu())

    def _trained(self) -> list[Parameter]:
        return [p for p in self._params.values() if p.grad_req != "null" and p._data is not None]

    def _axis(self, array: NDArray) -> int:
        return self._batch_axis % array.ndim if array.ndim > 1 else 0

    def _fields(self, batch: Any) -> list[Any]:
        """The batch's real rows as NDArrays, with the devices' shares joined."""
        pad, devices = 0, self._options.devices
        if isinstance(batch, mx.io.DataBatch):
            batch, pad = [*batch.data, *(batch.label or ())], batch.pad or 0
        elif not isinstance(batch, (tuple, list)):
            batch = list(batch.values()) if isinstance(batch, Mapping) else [batch]

        def real(array: Any) -> NDArray:
            array = to_ndarray("", array, None, True)[0]
            rows = array.shape[self._axis(array)]
            return take(array, Rows(self._axis(array)), rows, 0, rows - pad)

        fields = []
        for field in batch:
            places = (
                [getattr(part, "context", None) for part in field] if type(field) is list else []
            )
            field = map_arrays(real, field)
            if places and places == devices[: len(places)]:
                field = join([(part, 0) for part in field], Rows(self._axis(field[0])), mx.cpu())
            fields.append(field)
        return fields


def _caller(loss_fn: Callable[..., Any], batch: Any) -> Callable[[Any], Any]:
    """A dict's fields go by name if ``loss_fn`` has their names, and otherwise in their order."""
    if isinstance(batch, Mapping):
        names = list(inspect.signature(loss_fn).parameters)
        if set(batch) <= set(names):
            return lambda fields: loss_fn(**dict(zip(batch, fields)))
        if any(key in names and names.index(key) != place for place, key in enumerate(batch)):
            raise ValueError(
                f"The batch has the fields {list(batch)}, and loss_fn takes {names}. Give loss_fn "
                "a parameter named for each field, or pass the fields as a tuple."
            )
    return lambda fields: loss_fn(*fields)


def _check_shape(shape: Any, rows: int) -> None:
    if shape[:1] != (rows,):
        raise ValueError(
            f"loss_fn must return one loss per row, but for {rows} rows it returns {shape}. "
            "Leave out the final mean() or sum(): trainer.step(rows) takes the mean."
        )
