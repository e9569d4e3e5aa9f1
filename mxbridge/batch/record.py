"""The record that carries a batch from its source to an adapter."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Callable, Hashable, Sequence

import numpy as np

from . import arrays
from .arrays import Shape

_ARRAYS = frozenset([np.ndarray, *arrays.DENSE])
_MOST_AXES = 64


@dataclass(eq=False)
class Batch:
    """Named fields, with what is known of their rows.

    A source fills in ``names`` and ``arrays``; an int for a name is the position of an unnamed
    field. The stream makes each array an NDArray and fills in the rest.
    """

    names: tuple[Hashable, ...]
    arrays: list[Any]
    #: Real rows, or 0 where the source can't tell.
    rows: int = 0
    #: The fields came as a tuple, so they may be matched by position even if they have names.
    ordered: bool = False
    #: The source will never write to these arrays again.
    owned: bool = False
    bucket_key: object = None
    #: A DataBatch's ``index``. It follows the rows if it has one entry for each.
    index: Any = None
    #: The rows of filler, which follow the real rows.
    pad: int = 0
    #: The rows only keep this process in step with others, and one of those has them too.
    repeated: bool = False
    #: It looks as if a batchify function gave a list of samples where a field should be.
    unstacked: bool = False
    #: To stand after this batch, pass over ``offset`` batches of the source and then ``cut`` rows.
    offset: int = 0
    cut: int = 0
    shapes: Sequence[Shape] = ()
    #: The consumer's position after this batch, once the batch is delivered.
    position: object = None

    def indexes_rows(self) -> bool:
        index = self.index
        sized = type(index) in (list, tuple) or bool(getattr(index, "shape", ()))
        return sized and len(index) == self.rows + self.pad


def unpack(item: Any, rows: int = 0, owned: bool = False) -> Batch:
    """The fields of a lone array, a dict, or a tuple, nested or named."""
    if type(item) in (tuple, list) and _ARRAYS.issuperset(map(type, item)):
        batch = Batch(tuple(range(len(item))), [*item], rows, True, owned)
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
        values, ordered = [value for _, value in found], not isinstance(item, Mapping)
        batch = Batch(names, values, rows, ordered, owned)
    if rows and not owned:
        batch.unstacked = looks_unstacked(item, rows)
    return batch


def looks_unstacked(fields: object, samples: int) -> bool:
    """Whether there is a list of per-sample arrays, which would be taken for as many fields."""
    for items in (fields, *fields) if isinstance(fields, (tuple, list)) else ():
        if type(items) is list and len(items) == samples > 1:
            shapes = [tuple(getattr(item, "shape", ())) for item in items]
            # Gluon's own batchify gives a list too, of fields, and most often of two.
            are_fields = (items is fields and samples == 2) or all(samples in s for s in shapes)
            alike = all(shapes) and len(set(map(len, shapes))) == 1
            if alike and (not are_fields or all(shape[0] == 1 for shape in shapes)):
                return True
    return False


def refuse_unstacked(first: Batch) -> None:
    """Only a source's first batch is judged. A later one with as many fields has the same ones."""
    if first.unstacked:
        raise ValueError(
            "the batchify_fn gave a list of arrays, one for each sample, where one array must hold "
            "them all. Use the Stack or Pad batchify in place of Append or List. If the arrays "
            "are fields, return them as a tuple."
        )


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


def common_rows(names: Sequence[Hashable], shapes: Sequence[Shape], axes: Sequence[int]) -> int:
    """The rows of a batch whose fields have these shapes and batch axes."""
    rows = {}
    for name, shape, axis in zip(names, shapes, axes):
        if axis >= len(shape):
            raise ValueError(
                f"field {name!r} has shape {shape}, with no batch axis {axis}. A source must give "
                "batches, not single samples, and layout must fit each field."
            )
        if axis >= 0:
            rows[f"{name!r} has {shape[axis]} (shape {shape})"] = shape[axis]
    if len(set(rows.values())) > 1:
        raise ValueError(
            f"a batch's fields must have the same number of rows, but {', '.join(rows)}.\nIf a "
            f"field is time-major, say so with layout={{{names[0]!r}: 'TNC'}}."
        )
    return max(rows.values(), default=0)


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
    key, repeated = last.bucket_key, last.repeated
    return Batch(last.names, joined, rows, False, True, key, index, repeated=repeated)


def _join_indices(pieces: Sequence[tuple[Batch, int, int]]) -> Any:
    if not all(batch.indexes_rows() for batch, _, _ in pieces):
        return copy.copy(pieces[0][0].index) if len(pieces) == 1 else None
    if type(pieces[0][0].index) is np.ndarray:  # It needn't be in MXNet's memory.
        return np.concatenate([batch.index[start:stop] for batch, start, stop in pieces])
    return arrays.join([(batch.index, start, stop) for batch, start, stop in pieces], 0)


class Samples(list):
    """One field's samples, left unstacked because they differ in shape."""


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
