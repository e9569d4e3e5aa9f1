"""Turns a source's DataBatches into records, under the names that they or their iterator give."""

from __future__ import annotations

import warnings
from typing import Any, Hashable, Sequence

from mxnet.io import DataBatch, DataDesc

from ..batch.arrays import as_numpy, is_csr, shape_of
from ..batch.record import Batch, join
from .base import Source
from .data_batch import Contents, descriptors, read_batch


def is_data_batch(item: Any) -> bool:
    return isinstance(item[0] if type(item) is list and item else item, DataBatch)


class Records:
    """One pass of an iterator. Make it after the first read: descriptors may need a batch."""

    def __init__(self, iterator: Any, first: Any) -> None:
        self._iterator = iterator
        first = first[0] if isinstance(first, list) and first else first
        self._declared = _declared(iterator, first, "data"), _declared(iterator, first, "label")
        self._nominal = getattr(iterator, "batch_size", None) or 0
        #: The batch size lies on another axis than the one that is taken for the rows.
        self._doubt = ""
        #: The rows of filler that have been left out.
        self.filler = 0
        #: The last batch's own descriptors and shapes, and the names and batch axes they gave.
        self._form: Any = None
        self._names: tuple[Hashable, ...] = ()
        self.axes: list[int] = []

    def read(self, source: Source, item: Any, trim: bool = True, copy: bool = True) -> Batch:
        """The batch's real rows. The source learns its labels, layouts and size from the first."""
        found = read_batch(item, *self._declared, ignore_pad=not trim, stated=source.stated)
        fields = [*found.data, *found.label]
        if copy:
            # NumPy knows its shapes without a call into MXNet, here and in any later cut.
            fields = [field if is_csr(field) else as_numpy(field) for field in fields]
        batch = Batch(self._names, fields, found.rows, owned=not copy)
        batch.pad, batch.bucket_key, batch.index = found.pad, found.bucket_key, found.index
        form = found.data_descs, found.label_descs, len(found.data), list(map(shape_of, fields))
        if form != self._form:
            self._describe(source, batch, found)
            self._form = form
        if found.pad and self._doubt:
            raise ValueError(self._doubt)
        self.filler += found.pad
        return join([(batch, 0, batch.rows)], self.axes) if copy or batch.pad else batch

    def _describe(self, source: Source, batch: Batch, found: Contents) -> None:
        # An iterator with buckets may declare other arrays for each.
        data = found.data_descs or descriptors(self._iterator, "data")
        label = found.label_descs or (descriptors(self._iterator, "label") if found.label else [])
        names = _names(data, found.data, "data", 0)
        self._names = batch.names = names + _names(label, found.label, "label", len(names))
        if source.traits.batch_size is None:
            self._teach(source, batch, found, [*data, *label])
        self.axes = source.axes_of(batch)
        _check_rows(batch, self.axes)

    def _teach(self, source: Source, batch: Batch, found: Contents, descs: list[DataDesc]) -> None:
        given, nominal = found.rows + found.pad, self._nominal
        size = max(given, found.size or nominal)
        source.learn(
            labels=frozenset(batch.names[len(found.data) :]),
            layouts={desc.name: desc.layout for desc in descs if desc.layout is not None},
            batch_size=size or None,
            saved_batch_size=None if size == max(given, nominal) else max(given, nominal),
        )
        name, shape = batch.names[0], shape_of(batch.arrays[0])
        stated = source.stated and source.stated(name, batch.arrays[0])
        # NCHW is what a DataDesc has if it is given no layout.
        unstated = descs and descs[0].layout in (None, "NCHW") and not stated
        whole = nominal, nominal * found.parts  # batch_size may be one device's.
        if unstated and given == found.size not in whole and shape[1:2] == (nominal,):
            self._doubt = (
                f"this {source.traits.name} has batch_size={nominal}, but declares {name!r} with "
                f"shape {shape} and no layout, so its rows are taken to be {given}. Give the "
                "adapter or the DataDesc a layout: 'TN' if it is time-major, else 'NT'."
            )
            warnings.warn(self._doubt, stacklevel=2)


def _declared(iterator: Any, batch: Any, side: str) -> list[DataDesc]:
    try:
        return descriptors(iterator, side)
    except Exception:
        if getattr(batch, side, None) and not descriptors(batch, side):
            raise
        return []  # Nothing needs them.


def _names(
    descs: list[DataDesc], given: Sequence[Any], side: str, first: int
) -> tuple[Hashable, ...]:
    if not (descs and given):
        return tuple(range(first, first + len(given)))
    if len(descs) != len(given):
        raise ValueError(
            f"provide_{side} names {[desc.name for desc in descs]}, but the batch holds "
            f"{len(given)} {side} arrays. Have the iterator declare each array that it gives."
        )
    return tuple([desc.name for desc in descs])


def _check_rows(batch: Batch, axes: list[int]) -> None:
    shapes = list(map(shape_of, batch.arrays))
    rows = {
        name: shape[axis] if axis < len(shape) else None
        for name, shape, axis in zip(batch.names, shapes, axes)
        if axis >= 0
    }
    if set(rows.values()) != {batch.rows + batch.pad}:
        raise ValueError(
            f"a batch's fields must have the same number of rows, but these have {rows} (shapes "
            f"{shapes}). If a field is time-major, give the adapter its layout, such as 'TN'."
        )
