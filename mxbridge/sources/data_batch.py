"""The one reading of the DataIter protocol. ``docs/protocol.rst`` states its rules for users."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Optional, Sequence

import numpy as np
from mxnet.io import DataBatch, DataDesc, MXDataIter

from ..batch import arrays
from ..batch.record import first_leaf
from .base import Stated
from .inspection import held_by, notes_on, rolls_over

_LISTS = (list, tuple)
Descs = Optional[Sequence[DataDesc]]


class ExactBatch(DataBatch):
    """An adapter's batch, whose ``pad`` counts its filler whatever size anyone has declared."""

    #: Every row is filler: the batch only keeps this process in step with others.
    repeated = False


class Contents(NamedTuple):
    """What a DataBatch holds. Its arrays have ``rows`` real rows, and then ``pad`` of filler."""

    data: Sequence[Any]
    label: Sequence[Any]
    #: The descriptors that the batch itself carries, if any. Their shapes may not be the arrays'.
    data_descs: list[DataDesc]
    label_descs: list[DataDesc]
    rows: int
    pad: int
    index: Any
    bucket_key: Any
    #: The rows of a full batch, if they are declared.
    size: int | None
    #: How many devices' parts were joined.
    parts: int


def descriptors(holder: Any, side: str) -> list[DataDesc]:
    """An iterator's or a batch's ``provide_data`` or ``provide_label``, by ``side``.

    :param side: ``"data"`` or ``"label"``.
    """
    given = getattr(holder, "provide_" + side, None)
    if given is None:
        return []
    if type(given) is list and set(map(type, given)) <= {DataDesc}:
        return given[:]
    if isinstance(given, Iterator):
        # A zip is spent by one look, and another adapter or call may need it.
        notes = notes_on(holder)
        if notes.get(side, [None])[0] is not given:
            notes[side] = given, list(given)
        given = notes[side][1]
    try:
        return _as_descriptors(given)
    except (TypeError, ValueError, IndexError):
        advice = " If it is a method, put @property above it." if callable(given) else ""
        raise TypeError(
            f"provide_{side} must list a (name, shape) pair or a DataDesc for each array, but this "
            f"{type(holder).__name__}'s is {given!r:.80}.{advice}"
        ) from None


def read_batch(
    batch: Any,
    data_descs: Descs,
    label_descs: Descs,
    *,
    ignore_pad: bool = False,
    stated: Stated | None = None,
) -> Contents:
    """Read a DataBatch, or a list of them with one for each device.

    A plain batch's arrays are not copied. Per-device parts are joined on the host, and the filler
    of a list's batches is left out there.

    :param data_descs: What the batch's iterator declares. They give the size of a full batch, and
        the batch axis of each field unless the batch has descriptors of its own.
    :param ignore_pad: Take every row as real.
    :param stated: Layouts that override those of any descriptor.
    """
    if isinstance(batch, list) and batch:
        # Declared sizes may be a device's or the whole's, so they say nothing of a part's pad.
        parts = [
            read_batch(b, data_descs, label_descs, ignore_pad=True, stated=stated) for b in batch
        ]
        pads = [0 if ignore_pad else getattr(each, "pad", None) or 0 for each in batch]
        kept = [part.rows - _filler(pad, part.rows, None) for part, pad in zip(parts, pads)]
        first, index = parts[0], None
        if all(np.shape(part.index) == (part.rows,) for part in parts):
            index = np.concatenate([part.index[:count] for part, count in zip(parts, kept)])
        datas, labels = [part.data for part in parts], [part.label for part in parts]
        return first._replace(
            data=_joined(datas, first.data_descs or data_descs, stated, 0, kept),
            label=_joined(labels, first.label_descs or label_descs, stated, len(first.data), kept),
            rows=sum(kept),
            index=index,
            size=sum(part.rows for part in parts),
            parts=len(parts),
        )
    data: Any = getattr(batch, "data", None)
    if not isinstance(data, _LISTS) or not data:
        raise TypeError(
            "a DataIter must give DataBatch objects with a list of arrays as data, but gave a "
            f"{type(batch).__name__} without one. Return mx.io.DataBatch([data], [label], pad=...)."
        )
    own_data, own_label = descriptors(batch, "data"), descriptors(batch, "label")
    given: Any = getattr(batch, "label", None)
    if hasattr(given, "shape"):
        raise TypeError(
            f"a batch's label must be a list of arrays, but is one array of shape {given.shape}. "
            "Return mx.io.DataBatch([data], [label], pad=...)."
        )
    label = [each for each in given or () if each is not None]
    descs, count = own_data or data_descs, 1
    # A list of plain numbers, however deep, is one field's rows.
    if isinstance(data[0], _LISTS) and np.ndim(first_leaf(data[0])):
        data, count = _joined(data, descs, stated), len(data)
        label = _joined(label, own_label or label_descs, stated, len(data))
    key, pad = getattr(batch, "bucket_key", None), None if ignore_pad else getattr(batch, "pad", 0)
    # Each bucket may have a batch size of its own.
    rows, size = _rows(data, descs, data_descs if key is None else own_data, stated)
    if pad and type(batch) is not ExactBatch:
        pad = _filler(pad, rows, size)
        if pad and pad == rows:
            raise ValueError(
                f"a batch of {rows} rows reports pad={pad}, which would leave it no real row. If "
                "that is right, have the iterator leave the batch out. If pad describes the next "
                "batch, have the iterator compute pad before it moves its cursor."
            )
    pad, index = pad or 0, getattr(batch, "index", None)
    return Contents(data, label, own_data, own_label, rows - pad, pad, index, key, size, count)


def pad_is_reliable(iterator: Any) -> bool:
    """False for one of MXNet's C++ iterators, a ``roll_over`` iterator, or a holder of either."""
    return not any(
        isinstance(each, MXDataIter) or rolls_over(each) for each in held_by(iterator, resized=True)
    )


def _as_descriptors(given: Iterable[Any]) -> list[DataDesc]:
    entries = given.items() if isinstance(given, Mapping) else given
    entries = [each for each in entries if each is not None and each != []]
    if not entries or isinstance(entries[0][0], str):
        return [each if isinstance(each, DataDesc) else _from_tuple(*each) for each in entries]
    joined = []
    for field in zip(*map(_as_descriptors, entries)):  # One list for each device.
        first, axis = field[0], DataDesc.get_batch_axis(field[0].layout)
        shape = arrays.with_length(first.shape, axis, sum(each.shape[axis] for each in field))
        joined.append(DataDesc(first.name, shape, first.dtype, first.layout))
    return joined


def _from_tuple(name: str, shape: Any, *more: Any) -> DataDesc:
    if isinstance(shape, str):
        raise TypeError
    if isinstance(shape, numbers.Integral):  # (4), written for (4,)
        shape = [shape]
    return DataDesc(name, () if shape is None else tuple(shape), *more)


def _axis(descs: Descs, field: int, array: Any, stated: Stated | None, first: int = 0) -> int:
    desc = descs[field] if descs and field < len(descs) else None
    layout = stated and stated(first + field if desc is None else desc[0], array)
    return (layout or getattr(desc, "layout", None) or "N").find("N")


def _rows(
    data: Sequence[Any], descs: Descs, declared: Descs, stated: Stated | None
) -> tuple[int, int | None]:
    """The rows of the first field that has any, and those that are declared for it."""
    for field, array in enumerate(data):
        axis, shape = _axis(descs, field, array, stated), arrays.shape_of(array)
        if 0 <= axis < len(shape):
            full = (declared[field][1] or ()) if declared and field < len(declared) else ()
            size = full[axis] if len(full) == len(shape) else None
            return shape[axis], int(size) if size and size > 0 else None
    return 0, None


def _filler(pad: Any, rows: int, size: int | None) -> int:
    values = arrays.as_numpy(pad).ravel().tolist()
    if len(values) == 1 and values[0] == (count := int(values[0])) >= 0:
        if rows + count == size:
            return 0  # It counts the rows that a short batch lacks.
        if count <= rows:
            return count
    raise ValueError(
        f"a batch of {rows} rows reports pad={pad}. Have the iterator set pad to the number of "
        "filler rows at the batch's end."
    )


def _joined(
    parts: Sequence[Sequence[Any]],
    descs: Descs,
    stated: Stated | None,
    first: int = 0,
    counts: Sequence[int] = (),
) -> list[Any]:
    """Each field of all devices' arrays in one array: the first ``counts`` rows, or all of them."""
    shapes = [list(map(arrays.shape_of, part)) for part in parts]
    axes = [_axis(descs, *each, stated, first) for part in parts[:1] for each in enumerate(part)]
    rest = {(len(own), *map(arrays.with_length, own, axes, [0] * len(axes))) for own in shapes}
    if len(rest) > 1 or not all(isinstance(part, _LISTS) for part in parts):
        raise ValueError(
            "a batch with one list of arrays for each device can be joined only if they differ "
            f"in nothing but their rows, but the shapes are {shapes}. Pad them to one shape."
        )
    joined = []
    for field, axis in zip(zip(*parts), axes):
        stops = counts or [arrays.shape_of(array)[axis] for array in field]
        pieces = [(array, 0, stop) for array, stop in zip(field, stops)]
        # Each device was given the whole of a field that has no rows.
        joined.append(field[0] if axis < 0 else arrays.join(pieces, axis))
    return joined
