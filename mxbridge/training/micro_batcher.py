"""A Gluon batch on several devices: ``split_batch`` cuts it, and ``MicroBatcher`` runs its step."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Mapping, Sequence

import mxnet as mx
from mxnet import Context, autograd
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from ..batch import arrays
from ..batch.casting import to_ndarray, to_numpy
from ..batch.placing import contexts, for_gluon, send
from ..batch.record import map_fields
from ..batch.shares import fair_shares, work_loads
from ..memory.ledger import Account
from ..memory.planner import Options
from ..slicing.gradients import Gradients
from ..slicing.rows import join, take
from ..slicing.rules import Rows
from ..sources.data_batch import descriptors, read_batch
from ..sources.inspection import shadowed
from .sliced import SCOPE, BlockSlicer
from .sources import pad_is_filler
from .traced import GluonModel, Traced, Untraceable, arrays_in, check_branches, map_arrays


def split_batch(
    batch: Any,
    ctx: Context | Sequence[Context],
    *,
    work_load_list: Sequence[float] | None = None,
    batch_axis: int = 0,
) -> Any:
    """Give each device its share of a batch, and nothing more.

    :param batch: An array, or a tuple, list or dict of arrays, nested or not.
    :param ctx: The devices. With fewer rows than devices, only the first ones get a slice.
    :param work_load_list: Each device's relative share. By default, shares differ by a row at most.
    :param batch_axis: The axis that counts the rows. A field of one axis is cut along that one.
    :return: ``batch`` with a list of per-device slices in place of each array. They keep their
        dtype, and are ``mx.np`` arrays under ``npx.set_np()``. They are copies, which autograd
        doesn't trace back to ``batch``.
    """
    devices = contexts(ctx)
    loads = work_loads(len(devices), work_load_list)
    rows: dict[object, int] = {}

    def split(name: object, item: Any) -> Any:
        name = len(rows) if name is None else name
        if not hasattr(item, "shape"):
            raise TypeError(
                f"split_batch takes arrays, or tuples, lists and dicts of them, but found a "
                f"{type(item).__name__}. For a DataBatch, pass (batch.data, batch.label)."
            )
        if hasattr(item, "tocsr"):
            item = to_ndarray(name, item, None, False)[0]
        elif type(item) not in arrays.DENSE and not arrays.is_csr(item):
            item = to_numpy(name, item)
        shape = item.shape
        axis = 0 if len(shape) == 1 else batch_axis
        if not -len(shape) <= axis < len(shape) or 0 in shape:
            raise ValueError(
                f"field {name!r} has shape {shape}, with no rows along batch_axis={batch_axis}. "
                "Pass arrays, and the axis that counts their rows."
            )
        rows[name] = shape[axis]
        if len(set(rows.values())) > 1:
            raise ValueError(
                f"a batch's fields must have the same number of rows, but along batch_axis="
                f"{batch_axis} they have {rows}. Split fields with another axis in their own call."
            )
        return send(name, item, axis % len(shape), fair_shares(shape[axis], loads), devices)

    return map_fields(split, batch)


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
        ctx: Context | Sequence[Context],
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
        self._params, self._batch_axis = list(listed), batch_axis
        options = Options(ctx, work_load_list or (), micro_batch, memory_limit, "batch")
        optimizer = mx.optimizer.create(optimizer) if isinstance(optimizer, str) else optimizer
        self._devices, self._slicer = options.devices, BlockSlicer(options, spreads=True)
        self._model = GluonModel(options, Account(options.devices, memory_limit), optimizer)

    def backward(self, loss_fn: Callable[..., Any], batch: Any) -> NDArray:
        """Leave the gradient of the summed loss for ``trainer.step(rows)``.

        :param loss_fn: Takes the batch's fields, and returns one loss per row.
        :param batch: An array, or a tuple or dict of them. Each may be a list of per-device slices.
        :return: Each row's loss, on the host.
        """
        for param in self._params:
            if set(param.list_ctx()) != set(self._devices):
                raise ValueError(
                    f"{param.name!r} is on {param.list_ctx()}, but ctx is {self._devices}. "
                    "Give MicroBatcher the contexts that initialize() was given."
                )
        fields, call = self._fields(batch), _caller(loss_fn, batch)
        counts = [array.shape[self._axis(array)] for array in arrays_in(fields)]
        if len(set(counts)) != 1:
            raise ValueError(
                f"A batch's fields need the same number of rows, but along batch_axis="
                f"{self._batch_axis} they have {counts}. Pass the axis that counts the rows."
            )
        # A device may be idle, or the loss may not reach every parameter.
        written = [p._grad for p in self._params if p.grad_req == "write"]
        Gradients(array.as_nd_ndarray() for array in arrays_in(written)).zero()
        try:
            check_branches("loss_fn", [getattr(loss_fn, "__func__", loss_fn)])
            losses = self._as_graph(call, fields)
        except Untraceable:
            losses = self._as_it_is(call, fields, counts[0])
        # Trainer refuses a gradient that no backward pass touched, such as an idle device's zeros.
        for copies in (param._data for param in self._params if param._grad):
            for data in copies if any(data._fresh_grad for data in copies) else ():
                data._fresh_grad = True
        return for_gluon([losses.as_nd_ndarray().copyto(mx.cpu())])[0]

    def _as_graph(self, call: Callable[[Any], Any], fields: Any) -> NDArray:
        """The loss is sliced too. It is traced at every step, so that it may change."""
        with autograd.record():
            traced = Traced.of(lambda each: mx.sym.MakeLoss(call(each).as_nd_ndarray()), fields)
            prepared = self._model.prepare(traced, axes=[*map(self._axis, traced.inputs.values())])
        graph = prepared.form.graph
        _check_shape(graph.shapes[graph.network.outputs[0]], graph.rows)
        with mx.util.np_array(False):
            step = prepared.step()
            step.backward()
            for param in (param for param in traced.params if param._grad):
                param._data[0]._fresh_grad = True
            return step.span_outputs(0)[0]

    def _as_it_is(self, call: Callable[[Any], Any], fields: Any, rows: int) -> NDArray:
        """The loss sees the whole batch on the first device, and its blocks are sliced."""
        placed = map_arrays(
            lambda each: for_gluon([each.as_in_context(self._devices[0])])[0], fields
        )
        with shadowed(SCOPE, slicer=self._slicer), autograd.record():
            losses = call(placed)
        _check_shape(getattr(losses, "shape", type(losses).__name__), rows)
        losses.backward()
        return losses

    def _axis(self, array: NDArray) -> int:
        return self._batch_axis % array.ndim if array.ndim > 1 else 0

    def _layout(self, name: object, array: NDArray) -> str:
        return "T" * self._axis(array) + "N"

    def _fields(self, batch: Any) -> list[Any]:
        """The batch's real rows as NDArrays, with the devices' shares joined."""
        pad = 0
        if isinstance(batch, mx.io.DataBatch):
            declared, real_pad = descriptors(batch, "data"), not pad_is_filler(batch, True)
            found = read_batch(batch, declared, None, ignore_pad=real_pad, stated=self._layout)
            batch, pad = [*found.data, *found.label], found.pad
        elif not isinstance(batch, (tuple, list)):
            batch = batch.values() if isinstance(batch, Mapping) else [batch]

        def real(name: object, item: Any) -> Any:
            if not getattr(item, "shape", ()):
                return item
            array = to_ndarray(name, item, None, True)[0]
            rows = array.shape[self._axis(array)]
            return take(array, Rows(self._axis(array)), rows, 0, rows - pad)

        def joined(field: Any) -> Any:
            places = (
                [getattr(part, "context", None) for part in field] if type(field) is list else []
            )
            field = map_fields(real, field)
            if places and places == self._devices[: len(places)]:
                return join([(part, 0) for part in field], Rows(self._axis(field[0])), mx.cpu())
            return field

        return list(map(joined, batch))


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
