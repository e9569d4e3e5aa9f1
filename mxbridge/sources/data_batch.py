"""The one reading of the DataIter protocol. ``docs/protocol.rst`` states its rules for users."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Sequence

import numpy as np
from mxnet.io import DataBatch, DataDesc, DataIter, MXDataIter, ResizeIter

from ..batch import arrays
from .notes import notes_on

_LISTS = (list, tuple)


class ExactBatch(DataBatch):
    """An adapter's batch, whose ``pad`` counts its filler whatever size anyone has declared."""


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
    data_descs: Sequence[DataDesc] | None,
    label_descs: Sequence[DataDesc] | None,
    *,
    ignore_pad: bool = False,
) -> Contents:
    """Read a DataBatch, or a list of them with one for each device.

    A plain batch's arrays are not copied. Per-device parts are joined on the host, and the filler
    of a list's batches is left out there.

    :param data_descs: What the batch's iterator declares. They give the size of a full batch, and
        the batch axis of each field unless the batch has descriptors of its own.
    :param ignore_pad: Take every row as real.
    """
    if isinstance(batch, list) and batch:
        return _read_parts(batch, data_descs or (), label_descs or (), ignore_pad)
    data: Any = getattr(batch, "data", None)
    if not isinstance(data, _LISTS) or not data:
        raise TypeError(
            "a DataIter must give DataBatch objects with a list of arrays as data, but gave a "
            f"{type(batch).__name__} without one. Return mx.io.DataBatch([data], [label], pad=...)."
        )
    own_data, own_label = descriptors(batch, "data"), descriptors(batch, "label")
    label = [each for each in getattr(batch, "label", None) or () if each is not None]
    if isinstance(data[0], _LISTS):
        data = _joined(data, own_data or data_descs or ())
        label = _joined(label, own_label or label_descs or ())
    rows = _rows(data, own_data or data_descs or ())
    key, pad = getattr(batch, "bucket_key", None), None if ignore_pad else getattr(batch, "pad", 0)
    if pad and type(batch) is not ExactBatch:
        # Each bucket may have a batch size of its own.
        declared = own_data if key is not None or not data_descs else data_descs
        pad = _filler(pad, rows, batch_size_of(declared))
        if pad and pad == rows:
            warnings.warn(
                f"a batch of {rows} rows reports pad={pad}, which would leave it no real row, so "
                "all its rows are kept. Have the iterator set pad to the number of filler rows in "
                "the batch that it returns; if this one is right, leave the batch out.",
                stacklevel=2,
            )
            pad = 0
    pad, index = pad or 0, getattr(batch, "index", None)
    return Contents(data, label, own_data, own_label, rows - pad, pad, index, key)


def batch_size_of(descs: Sequence[DataDesc]) -> int | None:
    """The rows that descriptors declare, which are those of the first field that has any."""
    for desc in descs:
        if 0 <= (axis := _axis(desc)) < len(desc[1] or ()):
            return max(int(desc[1][axis] or 0), 0) or None  # None, 0 and -1 leave it open.
    return None


def pad_is_reliable(iterator: Any) -> bool:
    """False for one of MXNet's C++ iterators, a ``roll_over`` iterator, or a holder of either."""
    return not any(
        isinstance(each, MXDataIter) or rolls_over(each) for each in held_by(iterator, resized=True)
    )


def rolls_over(iterator: Any) -> bool:
    """Whether ``pad`` counts real rows that were left over from the pass before."""
    return getattr(iterator, "__dict__", {}).get("last_batch_handle") == "roll_over"


def acts_as_data_iter(thing: Any) -> bool:
    def has(name: str) -> bool:
        return hasattr(type(thing), name) or hasattr(thing, name)  # The first runs no property.

    return isinstance(thing, DataIter) or (
        has("reset") and has("provide_data") and any(map(has, ("__next__", "next", "__iter__")))
    )


def held_by(iterator: Any, resized: bool = False) -> list[Any]:
    """An iterator and those in its attributes, however deep they lie.

    This is the one search of a user's attributes. A class that hands on a stock iterator's batches
    hands on its faults too, and nothing in the batches shows them.

    :param resized: Look inside a ResizeIter too, whose passes are not those of its iterator.
    """
    found = {id(iterator): iterator}
    for each in (queue := [iterator]):
        if isinstance(each, ResizeIter) and not resized:
            continue
        for value in list(getattr(each, "__dict__", {}).values()):
            values = value.values() if isinstance(value, dict) else value
            for inner in values if isinstance(value, (list, tuple, dict)) else [value]:
                if not hasattr(type(inner), "reset"):
                    break  # It may be a list of millions of samples.
                if id(inner) not in found and acts_as_data_iter(inner):
                    queue.append(found.setdefault(id(inner), inner))
    return queue


def _as_descriptors(given: Iterable[Any]) -> list[DataDesc]:
    entries = given.items() if isinstance(given, Mapping) else given
    entries = [each for each in entries if each is not None and each != []]
    if not entries or isinstance(entries[0][0], str):
        return [each if isinstance(each, DataDesc) else _from_tuple(*each) for each in entries]
    joined = []
    for field in zip(*map(_as_descriptors, entries)):  # One list for each device.
        first, axis = field[0], _axis(field[0])
        shape = arrays.with_length(first.shape, axis, sum(each.shape[axis] for each in field))
        joined.append(DataDesc(first.name, shape, first.dtype, first.layout))
    return joined


def _from_tuple(name: str, shape: Any, *more: Any) -> DataDesc:
    if isinstance(shape, str):
        raise TypeError
    return DataDesc(name, () if shape is None else tuple(shape), *more)


def _axis(desc: Any) -> int:
    return int(DataDesc.get_batch_axis(getattr(desc, "layout", None)))


def _axes(count: int, descs: Sequence[DataDesc]) -> list[int]:
    return [_axis(descs[field]) if field < len(descs) else 0 for field in range(count)]


def _rows(data: Sequence[Any], descs: Sequence[DataDesc]) -> int:
    for field, array in enumerate(data):
        axis, shape = _axis(descs[field]) if field < len(descs) else 0, arrays.shape_of(array)
        if 0 <= axis < len(shape):
            return shape[axis]
    return 0


def _filler(pad: Any, rows: int, size: int | None) -> int:
    if np.ndim(pad) == 0 and pad == int(pad) >= 0:
        if rows + pad == size:
            return 0  # It counts the rows that a short batch lacks.
        if pad <= rows:
            return int(pad)
    raise ValueError(
        f"a batch of {rows} rows reports pad={pad}. Have the iterator set pad to the number of "
        "filler rows at the batch's end."
    )


def _read_parts(
    batches: list[Any], data: Sequence[DataDesc], label: Sequence[DataDesc], ignore_pad: bool
) -> Contents:
    # Declared sizes may be a device's or the whole batch's, so they say nothing of a part's pad.
    parts = [read_batch(batch, data, label, ignore_pad=True) for batch in batches]
    pads = [0 if ignore_pad else getattr(batch, "pad", None) or 0 for batch in batches]
    counts = [part.rows - _filler(pad, part.rows, None) for part, pad in zip(parts, pads)]
    first, index = parts[0], None
    if all(np.shape(part.index) == (part.rows,) for part in parts):
        index = np.concatenate([part.index[:count] for part, count in zip(parts, counts)])
    return first._replace(
        data=_joined([part.data for part in parts], first.data_descs or data, counts),
        label=_joined([part.label for part in parts], first.label_descs or label, counts),
        rows=sum(counts),
        index=index,
    )


def _joined(
    parts: Sequence[Sequence[Any]], descs: Sequence[DataDesc], counts: Sequence[int] = ()
) -> list[Any]:
    """Each field of all devices' arrays in one array: the first ``counts`` rows, or all of them."""
    if not parts:
        return []
    axes = _axes(len(parts[0]), descs)
    shapes = [[arrays.shape_of(array) for array in part] for part in parts]
    rest = [[arrays.with_length(*each, 0) for each in zip(own, axes)] for own in shapes]
    if not all(isinstance(part, _LISTS) and len(part) == len(axes) for part in parts) or any(
        each != rest[0] for each in rest
    ):
        raise ValueError(
            "a batch with one list of arrays for each device can be joined only if they differ "
            f"in nothing but their rows, but the shapes are {shapes}. Pad them to one shape."
        )
    joined = []
    for field, axis in enumerate(axes):
        if axis < 0:  # It has no rows, so each device was given the same.
            joined.append(parts[0][field])
            continue
        stops = counts or [own[field][axis] for own in shapes]
        joined.append(arrays.join([(p[field], 0, stop) for p, stop in zip(parts, stops)], axis))
    return joined
