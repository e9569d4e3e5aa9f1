"""Reading rows in the way that suits each layout, with one process's open files and cache."""

from __future__ import annotations

import functools
import math
import mmap
import os
from typing import Any, Sequence

import numpy as np

from .cache import SlabCache
from .column import Column
from .files import load_filters, open_file, unreadable

# HDF5 takes quadratic time to build a selection of scattered rows.
_ROWS_PER_SELECTION = 128
# A block shuffle wastes a little too, since each worker decompresses the whole buffer.
_TOLERATED_WASTE = 8


class Reader:
    """Threads may share a reader; processes may not. Dropping it closes its files."""

    def __init__(
        self, fields: Sequence[Sequence[Column]], slots: list[int], cache_bytes: int
    ) -> None:
        self.pid = os.getpid()
        # A list of files may be longer than the process may hold open.
        most = os.sysconf("SC_OPEN_MAX") // 4 if hasattr(os, "sysconf") else 128
        self._open = functools.lru_cache(max(most, 16))(_open)
        self._caches: dict[Column, SlabCache] = {}
        for field, count in zip(fields, slots):
            self._caches.update(dict.fromkeys(field, SlabCache(field, count)))
        self._cache_bytes = cache_bytes
        self._fresh = self._waste = 0

    def read(self, column: Column, rows: np.ndarray, out: np.ndarray) -> None:
        """Fill ``out`` with the rows, which must exist."""
        for stamp in column.stamps:
            stamp.check()
        try:
            source = self._open(column)
            if column.slab:
                # In two steps, since another thread may reset the count during the read.
                loaded = self._caches[column].read(source, column, rows, out)
                self._fresh += loaded
            elif column.addresses is None:
                _select(source, rows, out)
            elif column.chunk == column.shape:
                _take(source, column, rows, out)
            else:
                _assemble(source, column, rows, out)
        except (OSError, RuntimeError, KeyError) as error:
            raise unreadable(column, error) from error
        if column.stored.kind == "u" and column.stored.itemsize == 8 and (out < 0).any():
            raise OverflowError(
                f"{column} holds {int(out.min()) + 2**64}, which MXNet's widest integer, int64, "
                "can't. Store smaller codes, or the same bits as int64."
            )

    def wasteful(self, rows: int, row_bytes: int) -> bool:
        """Note a finished batch. Have the latest ones decompressed far more than they used?"""
        fresh, self._fresh = self._fresh, 0
        self._waste = max(0, self._waste + fresh - _TOLERATED_WASTE * rows * row_bytes)
        # A whole batch from the cache is no luck: the order already suits the file.
        if not fresh and rows >= 32:
            self._waste = 0
        # Filling the cache, or replacing all that is in it, is no waste.
        return self._waste > 2 * self._cache_bytes


def _open(column: Column) -> Any:
    """An ``h5py.Dataset`` or a memory map. Either holds its file open until it is dropped."""
    if column.addresses is None:
        # A spawned process has yet to load the plugins.
        load_filters(column.filters, str(column))
        # With no room for it, HDF5 reads an uncompressed chunk in as many pieces as it has rows.
        return open_file(column.path, bool(column.slab) and not column.filters)[column.key]
    with open(column.stamps[0].path, "rb", buffering=0) as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _take(memory: mmap.mmap, column: Column, rows: np.ndarray, out: np.ndarray) -> None:
    """Rows of a contiguous array."""
    assert column.addresses is not None
    # As bytes, because HDF5 doesn't align its arrays and take() would copy all of one to mend that.
    shape = column.shape[0], out.size // len(rows) * column.stored.itemsize
    table: np.ndarray = np.ndarray(shape, np.uint8, memory, column.addresses.item())
    if column.stored == out.dtype:
        # With mode="raise", take() fills a buffer of its own first.
        table.take(rows, 0, out.reshape(len(rows), -1).view(np.uint8), "clip")
    else:
        out[...] = table.take(rows, 0).view(column.stored).reshape(out.shape)


def _assemble(memory: mmap.mmap, column: Column, rows: np.ndarray, out: np.ndarray) -> None:
    """Rows of an uncompressed chunked array, where a row has a piece in each of several chunks."""
    assert column.addresses is not None
    grid, piece = column.addresses.shape[1:], column.chunk[1:]
    size = math.prod(piece) * column.stored.itemsize
    # One item starts at every byte of the file, so that an address can serve as an index.
    pieces: np.ndarray = np.ndarray((len(memory) - size + 1,), f"V{size}", memory, strides=(1,))
    numbers, within = np.divmod(rows, column.chunk[0])
    starts = column.addresses[numbers].reshape(len(rows), -1) + (within * size)[:, None]
    found = pieces[starts].view(column.stored).reshape(len(rows), *grid, *piece)
    pairs = [axis + shift for axis in range(1, len(grid) + 1) for shift in (0, len(grid))]
    whole = found.transpose(0, *pairs).reshape(len(rows), *(a * b for a, b in zip(grid, piece)))
    # Chunks on the edge are stored at full size.
    out[...] = whole[tuple(map(slice, out.shape))]


def _select(array: Any, rows: np.ndarray, out: np.ndarray) -> None:
    """Rows of any other array, through h5py, which wants them ascending and distinct."""
    distinct, places = np.unique(rows, return_inverse=True)
    found = np.empty((len(distinct), *out.shape[1:]), out.dtype)
    for start in range(0, len(distinct) if found.size else 0, _ROWS_PER_SELECTION):
        some = distinct[start : start + _ROWS_PER_SELECTION]
        first, span = some[0], some[-1] + 1 - some[0]
        close = span <= 2 * len(some) or span * found[0].nbytes <= len(some) * 4096
        found[start : start + len(some)] = (
            array[first : first + span][some - first] if close else array[some]
        )
    found.take(places, 0, out, "clip")
