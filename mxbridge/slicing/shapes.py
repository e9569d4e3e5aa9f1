"""Descriptors of inputs, and the axis along which each counts its rows."""

from __future__ import annotations

from typing import Any, Mapping, Sequence, Tuple

from mxnet.io import DataDesc

from ..batch.arrays import with_length

Shape = Tuple[int, ...]


def batch_axis(desc: DataDesc) -> int:
    """The axis that counts rows, or -1 for an input that every slice gets whole."""
    return int(DataDesc.get_batch_axis(desc.layout))


def count_rows(descs: Sequence[DataDesc]) -> int:
    """The number of rows, which the inputs must agree on."""
    counts = {d.name: d.shape[batch_axis(d)] for d in descs if batch_axis(d) >= 0}
    if len(set(counts.values())) != 1 or 0 in counts.values():
        raise ValueError(
            f"A batch's inputs need the same, positive number of rows, but have {counts}. "
            "If rows are not on axis 0, give each input a layout such as 'TN'."
        )
    return int(next(iter(counts.values())))


def with_rows(descs: Sequence[DataDesc], rows: int) -> list[DataDesc]:
    """The same inputs with another number of rows."""
    return [resized(d, with_length(d.shape, batch_axis(d), rows)) for d in descs]


def resized(desc: DataDesc, shape: Sequence[int]) -> DataDesc:
    return DataDesc(desc.name, tuple(map(int, shape)), desc.dtype, desc.layout)


def as_descs(shapes: Any) -> list[DataDesc]:
    pairs = list(shapes.items() if isinstance(shapes, Mapping) else shapes or ())
    if not all(isinstance(pair, (tuple, list)) for pair in pairs):
        raise TypeError(
            f"shapes need their inputs' names, as in {{'data': (32, 8)}}, but are {shapes!r}."
        )
    descs = [d if isinstance(d, DataDesc) else DataDesc(*d) for d in pairs]
    return [resized(d, d.shape) for d in descs]
