"""``split_batch``: a nested batch, cut into each device's share."""

from __future__ import annotations

from typing import Any, Sequence

from mxnet import Context

from ..batch import arrays
from ..batch.casting import to_ndarray, to_numpy
from ..batch.placing import contexts, send
from ..batch.record import map_fields
from ..batch.shares import fair_shares, work_loads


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
