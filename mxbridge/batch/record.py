"""The record that carries a batch from its source to an adapter."""

from __future__ import annotations

import copy
import functools
import numbers
from collections.abc import Mapping
from typing import Any, Callable, Hashable, Sequence

import numpy as np

from . import arrays

_ARRAYS = frozenset([np.ndarray, *arrays.DENSE])
_MOST_AXES = 64


class Batch:
    """Named fields, with what is known of their rows.

    A source fills in ``names`` and ``arrays``; an int for a name is the position of an unnamed
    field. The stream makes each array an NDArray and fills in the rest.
    """

    __slots__ = (
        "after",
        "arrays",
        "bucket_key",
        "index",
        "names",
        "ordered",
        "owned",
        "pad",
        "position",
        "rows",
        "shapes",
        "unstacked",
    )

    shapes: list[tuple[int, ...]]
    #: Where the source stands after this batch.
    after: tuple[dict[str, Any], int, int]
    #: Where the consumer stands after it, once it is delivered.
    position: Any

    def __init__(
        self,
        names: tuple[Hashable, ...],
        arrays: list[Any],
        rows: int = 0,
        *,
        ordered: bool = False,
        owned: bool | list[bool] = False,
        bucket_key: Any = None,
        index: Any = None,
    ) -> None:
        self.names = names
        self.arrays = arrays
        #: Real rows, or 0 where the source can't tell. ``pad`` rows of filler follow them.
        self.rows = rows
        self.pad = 0
        #: The fields came as a tuple, so they may be matched by position even if they have names.
        self.ordered = ordered
        #: The source will never write to these arrays again: one answer for all, or one for each.
        self.owned = owned
        self.bucket_key = bucket_key
        #: A DataBatch's ``index``. It follows the rows if it has one entry for each.
        self.index = index
        #: It looks as if a batchify function gave a list of samples where a field should be.
        self.unstacked = False

    def owns(self, field: int) -> bool:
        return self.owned if isinstance(self.owned, bool) else self.owned[field]

    def indexes_rows(self) -> bool:
        index = self.index
        sized = type(index) in (list, tuple) or bool(getattr(index, "shape", ()))
        return sized and len(index) == self.rows + self.pad


def unpack(item: Any, rows: int = 0, owned: bool = False) -> Batch:
    """The fields of a lone array, a dict, or a tuple, nested or named."""
    if type(item) in (tuple, list) and _ARRAYS.issuperset(map(type, item)):
        batch = Batch(_positions(len(item)), [*item], rows)
        batch.ordered, batch.owned = True, owned
    elif type(item) is dict and _ARRAYS.issuperset(map(type, item.values())):
        return Batch(tuple(item), list(item.values()), rows, owned=owned)
    elif item is None:
        raise TypeError(
            "a batch is None. Have the batchify_fn or the source give arrays for every batch, "
            "and leave bad samples out of the dataset."
        )
    else:
        found: list[tuple[Any, Any]] = []
        map_fields(lambda *field: found.append(field), item, _holds_fields)
        names = tuple([place if name is None else name for place, (name, _) in enumerate(found)])
        batch = Batch(names, [value for _, value in found], rows)
        batch.ordered, batch.owned = not isinstance(item, Mapping), owned
    if rows and not owned:
        batch.unstacked = looks_unstacked(item, rows)
    return batch


def looks_unstacked(fields: Any, samples: int) -> bool:
    """Whether there is a list of per-sample arrays, which would be taken for as many fields."""
    return isinstance(fields, (tuple, list)) and any(
        type(field) is list and len(field) == samples > 1 and _are_samples(field, field is fields)
        for field in (fields, *fields)
    )


def refuse_unstacked(first: Batch) -> None:
    """Only a source's first batch is judged. A later one with as many fields has the same ones."""
    if first.unstacked:
        raise ValueError(
            "the batchify_fn gave a list of arrays, one for each sample, where one array must hold "
            "them all. Use the Stack or Pad batchify in place of Append or List. If the arrays "
            "are fields, return them as a tuple."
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
    value = first_leaf(value)
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    if kind == "O" and getattr(value, "size", 0):
        return hasattr(value.flat[0], "shape")
    if kind is not None:
        return kind in "biufc"
    return isinstance(value, numbers.Number) or hasattr(value, "shape")


def is_text(value: Any) -> bool:
    """Whether a field has a string for each row, such as a file name."""
    rows = type(value) in (list, tuple) or (type(value) is np.ndarray and value.ndim == 1)
    return bool(rows and len(value)) and isinstance(value[0], (str, bytes))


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
    index = None if last.index is None else _join_indices(pieces)
    return Batch(last.names, joined, rows, owned=True, bucket_key=last.bucket_key, index=index)


def _join_indices(pieces: Sequence[tuple[Batch, int, int]]) -> Any:
    if not all(batch.indexes_rows() for batch, _, _ in pieces):
        return copy.copy(pieces[0][0].index) if len(pieces) == 1 else None
    if type(pieces[0][0].index) is np.ndarray:  # It needn't be in MXNet's memory.
        return np.concatenate([batch.index[start:stop] for batch, start, stop in pieces])
    return arrays.join([(batch.index, start, stop) for batch, start, stop in pieces], 0)


class Samples(list):
    """One field's samples, left unstacked because they differ in shape."""


@functools.lru_cache(maxsize=None)
def _positions(count: int) -> tuple[int, ...]:
    return tuple(range(count))


def map_fields(
    function: Callable[[Any, Any], Any],
    item: Any,
    holds_fields: Callable[[Any, Any, bool], bool] = lambda item, name, top: True,
    name: Any = None,
    top: bool = True,
) -> Any:
    """The same nest of tuples, lists and dicts, with ``function(name, field)`` for each field.

    A field's name is its name in a named tuple, or else the keys that lead to it, joined with dots.
    It is None if there are none.

    :param holds_fields: Tells a tuple or a list of fields from one that is a field itself.
    """

    def inside(value: Any, key: Any) -> Any:
        return map_fields(function, value, holds_fields, key, False)

    if hasattr(type(item), "shape"):
        return function(name, item)
    if isinstance(item, Mapping):
        return {k: inside(value, k if name is None else f"{name}.{k}") for k, value in item.items()}
    if not (isinstance(item, (tuple, list)) and holds_fields(item, name, top)):
        return function(name, item)
    keys = [None if name is None else f"{name}.{place}" for place in range(len(item))]
    fields = list(map(inside, item, getattr(item, "_fields", keys)))
    return getattr(item, "_make", list if isinstance(item, list) else tuple)(fields)


def _holds_fields(item: Sequence[Any], name: Any, top: bool) -> bool:
    """Tell a tuple of fields from a list of one field's rows."""
    if hasattr(item, "_fields"):
        return True
    if not item or isinstance(item, Samples):
        return False
    if name is not None:
        # Such as GluonNLP's padded sequences and their lengths. Rows have one number of axes.
        return type(item) is tuple and len({getattr(part, "ndim", None) for part in item}) > 1
    first = item[0] if top else first_leaf(item)
    if isinstance(first, (str, bytes, numbers.Number)):
        return top and isinstance(item, tuple)
    return True


def first_leaf(value: Any) -> Any:
    for _ in range(_MOST_AXES):
        if not (isinstance(value, (list, tuple)) and value):
            return value
        value = value[0]
    raise ValueError("a batch holds a list that is nested without end. Give it arrays instead.")
