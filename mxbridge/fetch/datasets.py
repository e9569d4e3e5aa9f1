"""Reads a whole batch from the datasets whose ``__getitem__`` we know."""

from __future__ import annotations

import copy
import sys
from typing import Any, Callable, Sequence

import mxnet as mx
import numpy as np
from mxnet.gluon.data import dataset as stock

from ..batch import host
from ..batch.record import map_fields
from ..datasets.recordio import ImageRecords
from .collate import collate
from .transforms import Transforms

# A field smaller than this, of a type that is likely to be cast, isn't worth an NDArray of its own.
_DIRECT_BYTES = 16 << 10


class Unknown(Exception):
    """A whole batch isn't provably the same as its samples, for the reason given."""


class Layers:
    """A dataset as its base, the selections of rows above it, and the transforms above it."""

    def __init__(self, dataset: Any) -> None:
        self._selections: list[np.ndarray] = []
        self.transforms: Transforms = []
        while True:
            if _reads_like(dataset, "_SampledDataset", "_FilteredDataset"):
                if (selection := _as_array(dataset._indices)) is None:
                    raise Unknown("the dataset is sampled by something other than integers")
                self._selections.append(selection)
                dataset = dataset._dataset
            elif _reads_like(dataset, "_LazyTransformDataset"):
                first = type(dataset._fn) is stock._TransformFirstClosure
                self.transforms.insert(0, (dataset._fn._fn if first else dataset._fn, first))
                dataset = dataset._data
            elif _reads_like(dataset, "SimpleDataset") and isinstance(dataset._data, ImageRecords):
                dataset = dataset._data
            else:
                break
        self.base = dataset

    def locate(self, indices: Any) -> np.ndarray | None:
        """The base's rows, in range and not negative; None if the dataset must judge them."""
        rows = _as_array(indices)
        for selection in self._selections:
            rows = _within(rows, len(selection))
            rows = None if rows is None else selection[rows]
        return _within(rows, len(self.base))


def batch_reader(base: Any) -> Callable[[np.ndarray], Any]:
    """A function that gives the stacked samples of a base dataset at checked rows."""
    name = type(base).__name__
    if _offers_batches(base):
        return lambda rows: _get_batch(base, rows)
    if _reads_like(base, "_DownloadedDataset") and base._transform is not None:
        raise Unknown(f"{name} was given transform=; transform_first() can be batched")
    if not (columns := columns_of(base)):
        raise Unknown(f"{name} has a __getitem__ of its own and no __getbatch__")
    if all(type(column) is list for column in columns):
        raise Unknown(f"{name} holds lists, not arrays")
    takes = [_taker(column, len(base)) for column in columns]
    return takes[0] if len(takes) == 1 else lambda rows: tuple([take(rows) for take in takes])


def columns_of(base: Any) -> Sequence[Any]:
    """The arrays or lists that one of Gluon's datasets indexes; none for any other dataset."""
    if _reads_like(base, "_DownloadedDataset"):
        return [base._data, base._label]
    if _reads_like(base, "SimpleDataset"):
        return [base._data]
    return base._data if _reads_like(base, "ArrayDataset") else []


def by_position(dataset: Any) -> Any:
    """The dataset, or a copy of its layers in which row i of a pandas Series is its i-th value.

    Gluon looks a Series up by its index, so that a shuffled table's rows get other rows' values.
    """
    if (pandas := sys.modules.get("pandas")) and isinstance(dataset, pandas.Series):
        return dataset.reset_index(drop=True)
    sampled = _reads_like(dataset, "_SampledDataset", "_FilteredDataset")
    several = _reads_like(dataset, "ArrayDataset")
    if not (sampled or several or _reads_like(dataset, "SimpleDataset", "_LazyTransformDataset")):
        return dataset
    name = "_dataset" if sampled else "_data"
    old = dataset._data if several else [getattr(dataset, name)]
    new = [by_position(inner) for inner in old]
    if any(a is not b for a, b in zip(old, new)):
        setattr(dataset := copy.copy(dataset), name, new if several else new[0])
    return dataset


def _reads_like(dataset: Any, *names: str) -> bool:
    own = None if _offers_batches(dataset) else getattr(type(dataset), "__getitem__", None)
    return any(own is getattr(stock, name).__getitem__ for name in names if hasattr(stock, name))


def _offers_batches(dataset: Any) -> bool:
    # A subclass that changes __getitem__ alone has left its parent's batches behind.
    for base in type(dataset).__mro__:
        if "__getbatch__" in vars(base) or "__getitem__" in vars(base):
            return callable(vars(base).get("__getbatch__"))
    return False


def _taker(column: Any, length: int) -> Callable[[np.ndarray], Any]:
    kind = type(column)
    if kind not in (np.ndarray, np.memmap, mx.nd.NDArray, mx.np.ndarray, list):
        raise Unknown(f"the dataset holds a {kind.__name__}, not a NumPy array or dense NDArray")
    if len(column) != length:
        raise Unknown("the dataset's len() is not that of its arrays")
    if kind is list:
        return lambda rows: collate([column[row] for row in rows.tolist()])
    if np.dtype(column.dtype).kind not in "biuf":
        raise Unknown(f"the dataset holds an array of {column.dtype}")
    if kind in (np.ndarray, np.memmap):
        return _array_taker(np.asarray(column))
    if column.context.device_type == "gpu":
        raise Unknown("the dataset's arrays are on a GPU")
    if kind is mx.nd.NDArray and column.ndim == 1:
        # Indexing a 1-D NDArray gives shape (1,), so its samples stack into a column.
        return lambda rows: host.view(column)[rows, None]
    # Viewed anew for each batch, which waits for queued writes.
    return lambda rows: _array_taker(host.view(column))(rows)


def _array_taker(array: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    # On a non-contiguous array, take() would first copy all of it.
    if not (array.flags.c_contiguous and array.flags.aligned):
        return array.__getitem__
    shape, dtype = array.shape[1:], array.dtype
    least = 0 if dtype == np.float32 else _DIRECT_BYTES / max(1, array[:1].nbytes)

    def take(rows: np.ndarray) -> np.ndarray:
        out = host.new_field((len(rows), *shape), dtype) if len(rows) >= least else None
        # The rows are checked already, and mode="raise" would fill a second buffer first.
        return array.take(rows, 0, out, "clip")

    return take


def _get_batch(base: Any, rows: np.ndarray) -> Any:
    def checked(_: Any, field: Any) -> Any:
        shape = getattr(field, "shape", None)
        if tuple(shape or ())[:1] != rows.shape:
            raise ValueError(
                f"{type(base).__name__}.__getbatch__ must return arrays with one row for each of "
                f"the {len(rows)} indices, but gave {shape or type(field).__name__}."
            )
        # An NDArray may be the dataset's own buffer. NumPy arrays are copied further on.
        return field.copy() if isinstance(field, mx.nd.NDArray) else field

    fields = map_fields(checked, base.__getbatch__(rows))
    return tuple(fields) if type(fields) is list else fields


def _as_array(indices: Any) -> np.ndarray | None:
    if type(indices) is range:
        return np.arange(indices.start, indices.stop, indices.step, np.int64)
    kinds = set(map(type, indices)) if type(indices) in (list, tuple) else ()
    if kinds and all(kind is int or issubclass(kind, np.integer) for kind in kinds):
        indices = np.array(indices)
    if type(indices) is not np.ndarray or indices.ndim != 1 or indices.dtype.char not in "bhilqBHI":
        return None
    return np.ascontiguousarray(indices, np.int64)


def _within(rows: np.ndarray | None, length: int) -> np.ndarray | None:
    if rows is None or not len(rows):
        return None
    # Read as unsigned, a negative index is huge, so one pass checks both ends.
    unsigned = rows.view(np.uint64)
    if unsigned.item(unsigned.argmax()) < length:
        return rows
    return rows % length if -length <= rows.min() and rows.max() < length else None
