"""A ``DataBatch``, or a list of them with one for each device, as DALI gives."""

from __future__ import annotations

from typing import Any, Hashable

from mxnet.io import DataBatch

from ..batch.arrays import as_numpy, is_csr
from ..batch.record import Batch, join
from .base import Source


def is_data_batch(item: Any) -> bool:
    return isinstance(item[0] if type(item) is list and item else item, DataBatch)


def from_data_batch(
    source: Source, item: Any, iterator: Any, trim: bool = True, copy: bool = True
) -> Batch:
    """The batch's fields under the names it declares, or that its iterator does.

    The source learns its labels, layouts and batch size from them.
    """
    parts = item if isinstance(item, list) else [item]
    if not isinstance(getattr(parts[0], "data", None), (list, tuple)):
        raise TypeError(
            f"a DataIter must give DataBatch objects, but this {source.name} gave a "
            f"{type(parts[0]).__name__}. Return mx.io.DataBatch([data], [label], pad=...)."
        )
    data = _describe(parts[0], iterator, "data", 0)
    labels = _describe(parts[0], iterator, "label", len(data))
    names = tuple(name for name, _ in data + labels)
    source.labels = frozenset(names[len(data) :])
    source.layouts = {name: layout for name, layout in data + labels if layout is not None}

    pieces, size = [], 0
    for part in parts:
        fields = [*part.data, *_given(part, "label")]
        if copy:
            # NumPy knows its shapes without a call into MXNet, here and in any later cut.
            fields = [field if is_csr(field) else as_numpy(field) for field in fields]
        batch = Batch(names, fields, owned=not copy)
        batch.bucket_key = getattr(part, "bucket_key", None)
        axes = source.axes_of(batch)
        rows = _count_rows(batch, axes)
        pad = int(getattr(part, "pad", None) or 0) if trim else 0
        if not 0 <= pad <= rows:
            raise ValueError(
                f"a batch of {rows} rows reports pad={pad}. Have the iterator set pad to the "
                "number of filler rows at the batch's end."
            )
        batch.rows = rows - pad
        size += rows
        pieces.append((batch, 0, batch.rows))
    source.batch_size = source.batch_size or max(size, getattr(iterator, "batch_size", None) or 0)
    return join(pieces, axes) if copy or batch.rows < size else batch


def _given(batch: Any, kind: str) -> list[Any]:
    return [array for array in getattr(batch, kind, None) or () if array is not None]


def _describe(batch: Any, iterator: Any, kind: str, start: int) -> list[tuple[Hashable, Any]]:
    count = len(_given(batch, kind))
    if not count:
        return []
    descs = getattr(batch, f"provide_{kind}", None) or getattr(iterator, f"provide_{kind}", None)
    if not descs:
        return [(position, None) for position in range(start, start + count)]
    if len(descs) != count:
        raise ValueError(
            f"provide_{kind} names {[desc[0] for desc in descs]}, but the batch holds {count} "
            f"{kind} arrays. Have the iterator declare each array that it gives."
        )
    return [(desc[0], getattr(desc, "layout", None)) for desc in descs]


def _count_rows(batch: Batch, axes: list[int]) -> int:
    shapes = [array.shape for array in batch.arrays]
    rows = {
        name: shape[axis] if axis < len(shape) else None
        for name, shape, axis in zip(batch.names, shapes, axes)
        if axis >= 0
    }
    counts = set(rows.values())
    count = counts.pop() if len(counts) == 1 else None
    if count is None:
        raise ValueError(
            f"a batch's fields must have the same number of rows, but these have {rows} (shapes "
            f"{shapes}). If a field is time-major, give the adapter its layout, such as 'TN'."
        )
    return count
