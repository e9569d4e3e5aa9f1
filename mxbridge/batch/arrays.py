"""Copies of rows, for NumPy arrays, dense or CSR NDArrays, and lists alike."""

from __future__ import annotations

from typing import Any, Sequence, Tuple

import numpy as np
from mxnet import cpu, nd
from mxnet import np as mx_np
from mxnet.ndarray.sparse import CSRNDArray

from . import host

Shape = Tuple[int, ...]
DENSE = (nd.NDArray, mx_np.ndarray)


def as_numpy(array: Any) -> np.ndarray:
    """A dense array's values, without a copy where they are on the host."""
    return host.view(array) if isinstance(array, nd.NDArray) else np.asarray(array)


def shape_of(array: Any) -> Shape:
    """The shape of any kind of array, or of a nested list."""
    return array.shape if type(array) in DENSE else tuple(np.shape(array))


def is_csr(array: Any) -> bool:
    return isinstance(array, CSRNDArray)


def csr_parts(array: CSRNDArray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The values, their columns and each row's start."""
    starts = array.indptr.asnumpy()
    if not starts.size or not starts[-1]:
        # An array of zeros may have none of its three parts allocated.
        return np.empty(0, array.dtype), np.empty(0, "int64"), np.zeros(array.shape[0] + 1, "int64")
    return array.data.asnumpy(), array.indices.asnumpy(), starts


def make_csr(values: np.ndarray, columns: Any, starts: Any, shape: Sequence[int]) -> CSRNDArray:
    host, shape = cpu(), tuple(map(int, shape))
    if not values.size:
        return nd.sparse.zeros("csr", shape, host, values.dtype)
    if columns.max() >= shape[1]:
        raise ValueError(
            f"a sparse row has a column index past its width of {shape[1]}, so MXNet would use "
            "memory outside that row. If the file counts its features from 1, as LibSVM files "
            "do, give the iterator a data_shape that is one larger."
        )
    return nd.sparse.csr_matrix((values, columns, starts), shape, host, values.dtype)


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    """The shape with another length along ``axis``; as it is if that is -1, for no rows."""
    return shape if axis < 0 else (*shape[:axis], length, *shape[axis + 1 :])


def join(pieces: Sequence[tuple[Any, int, int]], axis: int) -> Any:
    """Rows ``start:stop`` of each ``(array, start, stop)``, in one new array on the host.

    NDArrays give an NDArray, lists and tuples their own kind, and anything else NumPy. The copy is
    complete on return, so the source may refill its buffers at once.
    """
    first = pieces[0][0]
    if is_csr(first):
        return _join_csr(pieces)
    if type(first) in (list, tuple):
        return type(first)(row for rows, start, stop in pieces for row in rows[start:stop])
    before = (slice(None),) * axis
    parts = [as_numpy(array)[(*before, slice(start, stop))] for array, start, stop in pieces]
    if len(parts) == 1:
        joined = host.duplicate(parts[0])
    else:
        shape = with_length(parts[0].shape, axis, sum([part.shape[axis] for part in parts]))
        joined = np.concatenate(parts, axis, host.empty(shape, np.result_type(*parts)))
    owner = host.owner(joined) if isinstance(first, nd.NDArray) else None
    return joined if owner is None else owner


def _join_csr(pieces: Sequence[tuple[Any, int, int]]) -> CSRNDArray:
    values, columns, counts = [], [], [np.zeros(1, "int64")]
    for array, start, stop in pieces:
        all_values, all_columns, starts = csr_parts(array)
        values.append(all_values[starts[start] : starts[stop]])
        columns.append(all_columns[starts[start] : starts[stop]])
        counts.append(np.diff(starts[start : stop + 1]))
    starts = np.concatenate(counts).cumsum()
    shape = (len(starts) - 1, pieces[0][0].shape[1])
    return make_csr(np.concatenate(values), np.concatenate(columns), starts, shape)
