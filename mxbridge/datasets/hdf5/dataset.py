"""The dataset: several keys in several files, as one run of samples."""

from __future__ import annotations

import dataclasses
import operator
import os
import warnings
from typing import Any, Iterable, Mapping, Union

import numpy as np
from mxnet.gluon.data import Dataset

from ...batch import host
from ...checks import whole
from .cache import groups, plan
from .column import Column, describe
from .reader import Reader

Path = Union[str, "os.PathLike[str]"]


class HDF5Dataset(Dataset):
    """The rows of arrays in HDF5 files, read from disk as they are asked for.

    Parameters
    ----------
    path
        A file, or a list of files to read one after the other.
    keys
        The names of the arrays, such as ``["features", "train/target"]``. A sample is a tuple of
        one row from each, or the bare row if there is one key.
    cache_bytes
        How much decompressed data each process keeps for later batches.

    Attributes
    ----------
    block_size, buffer_blocks
        The values for :class:`EpochSampler` that suit the files' chunks and the cache.
    """

    def __init__(
        self,
        path: Path | Iterable[Path],
        keys: str | Iterable[str],
        *,
        cache_bytes: int = 64 << 20,
    ) -> None:
        # An open h5py.File is a mapping, whose keys would pass for file names.
        paths: Any = [path] if isinstance(path, (str, bytes, os.PathLike, Mapping)) else list(path)
        names = [keys] if isinstance(keys, str) else list(keys)
        if not paths or not all(isinstance(one, (str, bytes, os.PathLike)) for one in paths):
            raise ValueError(f"path must be a file name or a list of them, but is {path!r}.")
        if not names or isinstance(keys, (set, dict)) or not all(isinstance(n, str) for n in names):
            raise ValueError(f"keys must be a dataset's name or a list of them, but is {keys!r}.")
        self._cache_bytes = whole("cache_bytes", cache_bytes, 0)
        files = [describe(os.path.abspath(os.fsdecode(one)), names) for one in paths]
        #: For each key, its column in each file.
        self._fields = [_matching(columns) for columns in zip(*files)]
        self._starts = np.cumsum([0, *(columns[0].shape[0] for columns in files)])
        self._row_bytes = sum(field[0].row_bytes for field in self._fields)
        self.block_size, self.buffer_blocks, self._slots = plan(
            self._fields, self._starts.tolist(), self._cache_bytes
        )
        self._reader: Reader | None = None
        self._closed = self._hinted = False

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            batch = self._read(np.arange(*index.indices(len(self))), np.empty)
            return tuple(batch) if len(batch) > 1 else batch[0]
        row = operator.index(index)
        if not -len(self) <= row < len(self):
            raise IndexError(f"index {row} is out of range for a dataset of {len(self)} rows.")
        sample = [batch[0] for batch in self._read(np.array([row % len(self)]), np.empty)]
        return tuple(sample) if len(sample) > 1 else sample[0]

    def __getbatch__(self, indices: np.ndarray) -> Any:
        """The samples at ``indices``, stacked. The caller has checked that they are in range."""
        batch = self._read(indices, host.empty)
        return tuple(batch) if len(batch) > 1 else batch[0]

    def close(self) -> None:
        """Release this process's files and cache. The dataset can't be read afterwards."""
        self._closed, self._reader = True, None

    def __enter__(self) -> HDF5Dataset:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_reader": None}

    def _read(self, rows: np.ndarray, empty: Any) -> list[np.ndarray]:
        if self._closed:
            raise ValueError(
                f"the HDF5Dataset of {self._fields[0][0].path} is closed. "
                "Read it inside its `with` block, or make a new one."
            )
        reader = self._reader
        if reader is None or reader.pid != os.getpid():
            reader = self._reader = Reader(self._fields, self._slots, self._cache_bytes)
        batch = [empty((len(rows), *f[0].shape[1:]), f[0].dtype) for f in self._fields]
        if not len(rows):
            return batch
        if len(self._starts) == 2:
            for (column,), out in zip(self._fields, batch):
                reader.read(column, rows, out)
        else:
            for file, places in groups(self._starts.searchsorted(rows, "right") - 1):
                local = rows[places] - self._starts[file]
                for field, out in zip(self._fields, batch):
                    some = np.empty((len(local), *out.shape[1:]), out.dtype)
                    reader.read(field[file], local, some)
                    out[places] = some
        if not self._hinted and reader.wasteful(len(rows), self._row_bytes):
            self._hinted = True
            warnings.warn(
                f"{self._fields[0][0].path} is stored in chunks, and this order reads "
                "many times more rows than it uses. A block shuffle is much faster, though less "
                "random: batch_sampler=EpochSampler(len(dataset), batch_size, shuffle=True, "
                f"block_size={self.block_size}, buffer_blocks={self.buffer_blocks}). "
                "To keep the order, raise the dataset's cache_bytes or store it contiguous.",
                stacklevel=3,
            )
        return batch


def _matching(columns: tuple[Column, ...]) -> tuple[Column, ...]:
    """The columns in one type: integers take another file's, if that holds them exactly."""
    first = max(columns, key=lambda column: (column.dtype.kind == "f", column.dtype.itemsize))
    for other in columns:
        fits = other.dtype.kind in "biu" and np.can_cast(other.stored, first.dtype)
        exact = fits and other.stored.itemsize < first.dtype.itemsize
        if other.shape[1:] != first.shape[1:] or not (exact or other.dtype == first.dtype):
            raise ValueError(
                f"a key's rows must be alike in every file, but {first} has {first.stored.name} "
                f"rows of shape {first.shape[1:]} and {other} has {other.stored.name} rows of "
                f"shape {other.shape[1:]}. Convert one of them, or leave its file out."
            )
    return tuple(dataclasses.replace(column, dtype=first.dtype) for column in columns)
