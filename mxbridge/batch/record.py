"""The record that carries a batch from its source to an adapter."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Mapping
from typing import Any, Hashable, Sequence

import numpy as np

from . import arrays

_ARRAYS = frozenset([np.ndarray, *arrays.DENSE])


class Batch:
    """Named fields, with what is known of their rows.

    A source fills in ``names`` and ``arrays``; an int for a name is the position of an unnamed
    field. The stream makes each array an NDArray and fills in the rest.
    """

    __slots__ = (
        "after",
        "arrays",
        "bucket_key",
        "names",
        "ordered",
        "owned",
        "pad",
        "rows",
        "shapes",
    )

    shapes: list[tuple[int, ...]]
    #: Where the source stands after this batch.
    after: tuple[dict[str, Any], int, int]

    def __init__(
        self,
        names: tuple[Hashable, ...],
        arrays: list[Any],
        rows: int = 0,
        *,
        ordered: bool = False,
        owned: bool = False,
        bucket_key: Any = None,
    ) -> None:
        self.names = names
        self.arrays = arrays
        #: Real rows, or 0 where the source can't tell. ``pad`` rows of filler follow them.
        self.rows = rows
        self.pad = 0
        #: The fields came as a tuple, so they may be matched by position even if they have names.
        self.ordered = ordered
        #: The source will never write to these NDArrays again.
        self.owned = owned
        self.bucket_key = bucket_key


def unpack(item: Any, rows: int = 0, owned: bool = False) -> Batch:
    """The fields of a lone array, a dict, or a tuple, nested or named."""
    if type(item) in (tuple, list) and _ARRAYS.issuperset(map(type, item)):
        return Batch(_positions(len(item)), list(item), rows, ordered=True, owned=owned)
    if type(item) is dict and _ARRAYS.issuperset(map(type, item.values())):
        return Batch(tuple(item), list(item.values()), rows, owned=owned)
    names: list[Hashable] = []
    values: list[Any] = []
    _flatten(item, None, names, values, top=True)
    ordered = not isinstance(item, Mapping)
    return Batch(tuple(names), values, rows, ordered=ordered, owned=owned)


def refuse_unstacked(fields: Any, rows: int) -> None:
    """Catch a list of per-sample arrays, which :func:`unpack` would take for as many fields."""
    for field in (fields, *fields) if isinstance(fields, (tuple, list)) else ():
        if type(field) is list and len(field) == rows > 1 and _are_samples(field, field is fields):
            raise ValueError(
                f"the batchify_fn gave a list of {rows} arrays, one for each sample, where one "
                "array must hold them all. Use the Stack or Pad batchify in place of Append "
                "or List."
            )


def _are_samples(items: list[Any], top: bool) -> bool:
    shapes = [tuple(getattr(item, "shape", ())) for item in items]
    if not all(shapes) or len(set(map(len, shapes))) > 1:
        return False
    if all(shape[0] == 1 for shape in shapes):
        return True
    # Gluon's own batchify gives a list too, of fields, and most often two.
    pair = top and len(items) == 2
    return not pair and not all(len(items) in shape for shape in shapes)


def is_numeric(value: Any) -> bool:
    """Whether a field holds numbers, as opposed to text, dates and the like."""
    value = _first_leaf(value)
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    if kind == "O" and getattr(value, "size", 0):
        return hasattr(value.flat[0], "shape")
    if kind is not None:
        return kind in "biufc"
    return isinstance(value, numbers.Number) or hasattr(value, "shape")


def join(pieces: Sequence[tuple[Batch, int, int]], axes: Sequence[int]) -> Batch:
    """Rows ``start:stop`` of each ``(batch, start, stop)``, copied into one new batch.

    A field whose axis is -1 has no rows, and comes whole from the last piece.
    """
    last = pieces[-1][0]
    joined = [
        arrays.join([(batch.arrays[field], start, stop) for batch, start, stop in pieces], axis)
        if axis >= 0
        else arrays.join([(last.arrays[field], 0, last.arrays[field].shape[0])], 0)
        for field, axis in enumerate(axes)
    ]
    rows = sum(stop - start for _, start, stop in pieces)
    return Batch(last.names, joined, rows, owned=True, bucket_key=last.bucket_key)


class Samples(list):
    """One field's samples, left unstacked because they differ in shape."""


@functools.lru_cache(maxsize=None)
def _positions(count: int) -> tuple[int, ...]:
    return tuple(range(count))


def _flatten(item: Any, name: Any, names: list[Hashable], values: list[Any], top: bool) -> None:
    if hasattr(type(item), "shape"):
        pass
    elif isinstance(item, (tuple, list)):
        if _holds_fields(item, name, top):
            keys = [None if name is None else f"{name}.{place}" for place in range(len(item))]
            for key, value in zip(getattr(item, "_fields", keys), item):
                _flatten(value, key, names, values, False)
            return
    elif isinstance(item, Mapping):
        for key, value in item.items():
            _flatten(value, key if name is None else f"{name}.{key}", names, values, False)
        return
    names.append(len(names) if name is None else name)
    values.append(item)


def _holds_fields(item: Sequence[Any], name: Any, top: bool) -> bool:
    """Tell a tuple of fields from a list of one field's rows."""
    if hasattr(item, "_fields"):
        return True
    if not item or isinstance(item, Samples):
        return False
    if name is not None:
        # Such as GluonNLP's padded sequences and their lengths. Rows have one number of axes.
        return type(item) is tuple and len({getattr(part, "ndim", None) for part in item}) > 1
    first = item[0] if top else _first_leaf(item)
    if isinstance(first, (str, bytes, numbers.Number)):
        return top and isinstance(item, tuple)
    return True


def _first_leaf(value: Any) -> Any:
    while isinstance(value, (list, tuple)) and value:
        value = value[0]
    return value
