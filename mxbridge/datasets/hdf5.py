"""HDF5 files as a Gluon dataset, read a batch at a time in the way that suits each layout.

Uncompressed arrays are read from a memory map. Compressed arrays go through a bounded cache of
slabs. A slab is a run of rows that lie in the same chunks, and so are decompressed together.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import mmap
import operator
import os
import threading
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, ContextManager, Iterable, Iterator, Mapping, Sequence

import numpy as np
from mxnet.gluon.data import Dataset

from ..batch import host
from ..checks import whole
from .hdf5_columns import SHUFFLE, Column, describe, h5py, load_filters, open_file, unreadable

_THREADS = min(4, os.cpu_count() or 1)
_MOST_BUFFER_BLOCKS = 64
_PLAIN_BLOCK_BYTES = 1 << 20
# HDF5 takes quadratic time to build a selection of scattered rows.
_ROWS_PER_SELECTION = 128
# A block shuffle wastes a little too, since each worker decompresses the whole buffer.
_TOLERATED_WASTE = 8


class HDF5Dataset(Dataset, ContextManager["HDF5Dataset"]):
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
    unpack
        Whether to turn netCDF's packed integers into real values. A packed array needs an answer.

    Attributes
    ----------
    block_size, buffer_blocks
        The values for :class:`EpochSampler` that suit the files' chunks and the cache.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        keys: str | Iterable[str],
        *,
        cache_bytes: int = 64 << 20,
        unpack: bool | None = None,
    ) -> None:
        # An open h5py.File is a mapping, whose keys would pass for file names.
        paths: Any = [path] if isinstance(path, (str, bytes, os.PathLike, Mapping)) else list(path)
        names = [keys] if isinstance(keys, str) else list(keys)
        if not paths or not all(isinstance(one, (str, bytes, os.PathLike)) for one in paths):
            raise ValueError(f"path must be a file name or a list of them, but is {path!r}.")
        if not names or isinstance(keys, (set, dict)) or not all(isinstance(n, str) for n in names):
            raise ValueError(f"keys must be a dataset's name or a list of them, but is {keys!r}.")
        self._cache_bytes = whole("cache_bytes", cache_bytes, 0)
        files = [describe(os.path.abspath(os.fsdecode(one)), names, unpack) for one in paths]
        #: For each key, its column in each file.
        self._fields = [_matching(columns) for columns in zip(*files)]
        self._starts = np.cumsum([0, *(columns[0].shape[0] for columns in files)])
        self.block_size, self.buffer_blocks, self._slots = _block_shuffle(
            self._fields, self._starts.tolist(), self._cache_bytes
        )
        self._reader: _ColumnReader | None = None
        self._closed = self._hinted = False

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return _sample(self._read(np.arange(*index.indices(len(self))), np.empty))
        row = operator.index(index)
        if not -len(self) <= row < len(self):
            raise IndexError(f"index {row} is out of range for a dataset of {len(self)} rows.")
        return _sample([batch[0] for batch in self._read(np.array([row % len(self)]), np.empty)])

    def __getbatch__(self, indices: np.ndarray) -> Any:
        """The samples at ``indices``, stacked. The caller has checked that they are in range."""
        return _sample(self._read(indices, host.empty))

    def close(self) -> None:
        """Release this process's files and cache. The dataset can't be read afterwards."""
        self._closed, self._reader = True, None

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_reader": None}

    def _read(self, rows: np.ndarray, empty: Callable[..., np.ndarray]) -> list[np.ndarray]:
        if self._closed:
            raise ValueError(
                f"the HDF5Dataset of {self._fields[0][0].path} is closed. "
                "Read it inside its `with` block, or make a new one."
            )
        reader = self._reader
        if reader is None or reader.pid != os.getpid():
            reader = self._reader = _ColumnReader(self._fields, self._slots, self._cache_bytes)
        batch = [empty((len(rows), *f[0].shape[1:]), f[0].dtype) for f in self._fields]
        if len(self._starts) == 2 and len(rows):
            for (column,), out in zip(self._fields, batch):
                reader.read(column, rows, out)
        else:
            for file, places in _groups(self._starts.searchsorted(rows, "right") - 1):
                local = rows[places] - self._starts[file]
                for field, out in zip(self._fields, batch):
                    some = np.empty((len(local), *out.shape[1:]), out.dtype)
                    reader.read(field[file], local, some)
                    out[places] = some
        if not self._hinted and reader.wasteful(batch):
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


def _sample(arrays: list[np.ndarray]) -> np.ndarray | tuple[np.ndarray, ...]:
    return tuple(arrays) if len(arrays) > 1 else arrays[0]


def _matching(columns: tuple[Column, ...]) -> tuple[Column, ...]:
    """One key's columns in one type. Integers take a wider type if it holds them exactly."""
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


class _ColumnReader:
    """One process's open files and caches, which threads may share. Dropping it closes them."""

    def __init__(
        self, fields: Sequence[Sequence[Column]], slots: list[int], cache_bytes: int
    ) -> None:
        self.pid = os.getpid()
        # A list of files may be longer than the process may hold open.
        most = os.sysconf("SC_OPEN_MAX") // 4 if hasattr(os, "sysconf") else 128
        self._open = functools.lru_cache(max(most, 16))(_open)
        caches = map(_SlabCache, fields, slots)
        self._caches = {column: cache for field, cache in zip(fields, caches) for column in field}
        self._cache_bytes = cache_bytes
        self._loaded = self._waste = 0

    def read(self, column: Column, rows: np.ndarray, out: np.ndarray) -> None:
        """Fill ``out`` with the rows, which must exist."""
        for stamp in column.stamps:
            stamp.check()
        try:
            source = self._open(column)
            if column.slab:
                # In two steps, since another thread may reset the count during the read.
                loaded = self._caches[column].read(source, column, rows, out)
                self._loaded += loaded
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
        if packing := column.packing:
            for name in packing.keys() & {"_FillValue", "missing_value"}:
                out[np.isin(out, packing[name])] = np.nan
            if "true" in str(packing.get("_Unsigned")).lower():
                out %= 256.0**column.stored.itemsize
            out *= packing.get("scale_factor", 1)
            out += packing.get("add_offset", 0)

    def wasteful(self, batch: list[np.ndarray]) -> bool:
        """Count a batch. Return whether recent batches decompressed far more than they used."""
        loaded, self._loaded = self._loaded, 0
        used = sum(array.nbytes for array in batch)
        self._waste = max(0, self._waste + loaded - _TOLERATED_WASTE * used)
        # A whole batch from the cache shows that the order suits the file.
        if not loaded and len(batch[0]) >= 32:
            self._waste = 0
        # Filling the cache, or replacing all that is in it, is no waste.
        return self._waste > 2 * self._cache_bytes


def _open(column: Column) -> h5py.Dataset | mmap.mmap:
    """The column's array or memory map, which holds the file open until it is dropped."""
    if column.addresses is None:
        # A spawned process has yet to load the plugins.
        load_filters(column.filters, str(column))
        # Without a chunk cache, HDF5 reads an uncompressed chunk one row at a time.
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


def _select(array: h5py.Dataset, rows: np.ndarray, out: np.ndarray) -> None:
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


def _block_shuffle(
    fields: Sequence[Sequence[Column]], starts: Sequence[int], cache_bytes: int
) -> tuple[int, int, list[int]]:
    """A block size that follows the largest slabs, the blocks that fit, and each key's slots."""
    slabs = [max(column.slab for column in field) for field in fields]
    widths = [math.prod(field[0].shape[1:]) * field[0].dtype.itemsize for field in fields]
    sizes = [slab * width for slab, width in zip(slabs, widths)]
    if not max(sizes):
        block = max(1, _PLAIN_BLOCK_BYTES // max(1, sum(widths)))
        return block, _MOST_BUFFER_BLOCKS, [1] * len(fields)
    block = slabs[sizes.index(max(sizes))]

    def touched(column: Column, start: int, most: int) -> int:
        """The most slabs of a column that one block can overlap."""
        if not column.slab:
            return 0
        slab = most - most % column.slab
        return -(-block // slab) + bool(block % slab or start % slab)

    needs = [
        max(touched(column, start, most) for column, start in zip(field, starts))
        for field, most in zip(fields, slabs)
    ]
    block_bytes = sum(need * size for need, size in zip(needs, sizes))
    slots = [max(1, need * cache_bytes // block_bytes) for need in needs]
    return block, max(1, min(cache_bytes // block_bytes, _MOST_BUFFER_BLOCKS)), slots


class _SlabCache:
    """One key's latest slabs, in the slots of one array, so that one take() gathers a batch."""

    def __init__(self, field: Sequence[Column], slots: int) -> None:
        self._rows = max(column.slab for column in field)
        counts = {c: -(-c.shape[0] // self._slab(c)) for c in field if c.slab}
        slots = min(slots, sum(counts.values()))
        self._pool = np.empty((slots * self._rows, *field[0].shape[1:]), field[0].dtype)
        #: Each slab's slot, or -1.
        self._slots = {column: np.full(count, -1, np.int64) for column, count in counts.items()}
        self._owners: dict[int, tuple[Column, int]] = {}
        self._last_used, self._clock = np.zeros(slots, np.int64), 0
        self._lock = threading.Lock()

    def read(self, array: h5py.Dataset, column: Column, rows: np.ndarray, out: np.ndarray) -> int:
        """Fill ``out``, loading each slab at most once. Returns the bytes loaded."""
        size = self._slab(column)
        numbers = rows // size
        within = rows - numbers * size

        def load(slot: int, number: int, places: np.ndarray) -> int:
            first = number * size
            slab = self._pool[slot * self._rows :][: min(size, column.shape[0] - first)]
            if not (column.inflatable and _inflate(array, column, first, slab)):
                if array.dtype == slab.dtype and slab.size:
                    array.read_direct(slab, slice(first, first + len(slab)))
                else:  # HDF5's own conversion would clip a uint64 that doesn't fit.
                    slab[...] = array[first : first + len(slab)]
            out[places] = slab.take(within[places], 0)
            self._slots[column][number] = slot
            return slab.nbytes

        with self._lock:
            slots = self._slots[column][numbers]
            cached = slots >= 0
            # Copy the cached rows first, since loading other slabs may evict theirs.
            if cached.any():
                self._clock += 1
                self._last_used[slots[cached]] = self._clock
                self._pool.take(slots * self._rows + within, 0, out, "clip")
            missing = np.flatnonzero(~cached)
            wanted = [(number, missing[places]) for number, places in _groups(numbers[missing])]
            loaded = 0
            # In waves, so that no two loads at a time share a slot.
            for start in range(0, len(wanted), len(self._last_used)):
                wave = wanted[start : start + len(self._last_used)]
                arguments = [self._claim(column, number) for number, _ in wave], *zip(*wave)
                if column.inflatable and len(wave) > 1:
                    with ThreadPoolExecutor(_THREADS) as threads:
                        loaded += sum(threads.map(load, *arguments))
                else:
                    loaded += sum(map(load, *arguments))
        return loaded

    def _slab(self, column: Column) -> int:
        """The column's rows in one slot. A file with smaller slabs fills a slot with several."""
        return self._rows - self._rows % column.slab

    def _claim(self, column: Column, number: int) -> int:
        """Empty the slot that has gone unused the longest, for another slab."""
        slot = int(self._last_used.argmin())
        if owner := self._owners.get(slot):
            self._slots[owner[0]][owner[1]] = -1
        self._clock += 1
        self._owners[slot], self._last_used[slot] = (column, number), self._clock
        return slot


def _groups(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct label, with the places that hold it."""
    if len(labels):
        order = labels.argsort()
        ranked = labels[order]
        cuts = [0, *(np.flatnonzero(ranked[1:] != ranked[:-1]) + 1).tolist(), len(labels)]
        for start, stop in zip(cuts, cuts[1:]):
            yield int(ranked[start]), order[start:stop]


def _inflate(array: h5py.Dataset, column: Column, first: int, slab: np.ndarray) -> bool:
    """Decompress the rows from ``first`` on with zlib, since HDF5 runs one thread at a time.

    Returns False at an unwritten or damaged chunk, which HDF5 must then read.
    """
    chunk, dtype, width = column.chunk, column.stored, column.stored.itemsize
    size = math.prod(chunk) * width
    if dtype == slab.dtype and slab.ndim > 1 and slab.shape[-1] % chunk[-1] == 0:
        # Automatic chunks are a few values wide, and NumPy copies those faster as one item.
        dtype, chunk = np.dtype(f"V{chunk[-1] * width}"), (*chunk[:-1], 1)
        slab = slab.view(dtype)
    for spot in np.ndindex(*(-(-length // part) for length, part in zip(slab.shape, chunk))):
        corner = [number * part for number, part in zip(spot, column.chunk)]
        try:
            # Older h5pys leave their global lock out of this one call, and crash between threads.
            with h5py._objects.phil:
                skipped, packed = array.id.read_direct_chunk((first + corner[0], *corner[1:]))
            raw = np.frombuffer(zlib.decompress(packed, bufsize=size), np.uint8)
        except (OSError, RuntimeError, ValueError, zlib.error):
            return False
        if skipped or len(raw) != size:
            return False
        if SHUFFLE in column.filters:
            # HDF5 stores every value's first byte, then every second byte, and so on.
            raw = np.stack(list(raw.reshape(width, -1)), axis=1).ravel()
        place = slab[tuple(slice(n * part, (n + 1) * part) for n, part in zip(spot, chunk))]
        place[...] = raw.view(dtype).reshape(chunk)[tuple(map(slice, place.shape))]
    return True
