"""Reads a DataBatch's arrays as a module's named inputs."""

from __future__ import annotations

from typing import Any, Sequence

from mxnet.io import DataBatch, DataDesc
from mxnet.ndarray import NDArray

from ..batch import arrays
from .graph import resized


def by_name(
    wanted: Sequence[DataDesc], given: Sequence[NDArray] | None, descs: Any
) -> list[tuple[DataDesc, NDArray]]:
    """Each given array with its descriptor, in the batch's order.

    A batch that doesn't carry the wanted names (one made by hand, or SequentialModule's) goes by
    position.
    """
    named = {desc.name: desc for desc in wanted}
    names = [desc[0] for desc in descs or ()]
    order = [named[name] for name in names] if sorted(names) == sorted(named) else wanted
    return [
        (resized(desc, array.shape), array.as_nd_ndarray())
        for desc, array in zip(order, given or ())
    ]


def as_data_batch(batch: Any, iterator: Any = None) -> DataBatch:
    """A batch with every attribute, though Module needs only ``data``; or a list of them as one."""
    if isinstance(batch, list):
        return _joined([as_data_batch(part) for part in batch])
    found = {name: getattr(batch, name, None) for name in ("label", "pad", "index", "bucket_key")}
    for name in "provide_data", "provide_label":
        found[name] = getattr(batch, name, None) or getattr(iterator, name, None)
    return DataBatch(batch.data, **found)


def _joined(batches: Sequence[DataBatch]) -> DataBatch:
    """The real rows of one batch per device, as one batch."""

    def join(side: str) -> list[NDArray]:
        fields = zip(*(getattr(batch, side) or () for batch in batches))
        return [
            arrays.join([(a, 0, a.shape[0] - (b.pad or 0)) for a, b in zip(field, batches)], 0)
            for field in fields
        ]

    return DataBatch(join("data"), join("label"))
