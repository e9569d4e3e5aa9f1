"""HDF5 files as a Gluon dataset, read a batch at a time in the way that suits each layout.

Uncompressed arrays are read from a memory map. Compressed arrays go through a bounded cache of
slabs. A slab is a run of rows that lie in the same chunks, and so are decompressed together.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import math
import mmap
import operator
import os
import textwrap
import threading
import traceback
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, ContextManager, Iterable, Iterator, Mapping, Sequence

import numpy as np
from mxnet.gluon.data import Dataset

from ..batch import host
from ..batch.casting import widened
from ..checks import whole

try:
    import h5py
except ImportError:  # HDF5Dataset says what to install.
    h5py = None
with contextlib.suppress(ImportError):
    import hdf5plugin  # noqa: F401  (registers its filters)

_GZIP, _SHUFFLE = 1, 2
_NEUTRAL = {"scale_factor": 1, "add_offset": 0}
# Below the least size, a call into h5py costs more than decompressing the slab.
_LEAST_SLAB_BYTES, _MOST_SLAB_BYTES = 8 << 10, 64 << 20
_THREADS = min(4, os.cpu_count() or 1)
_MOST_BUFFER_BLOCKS = 64
_PLAIN_BLOCK_BYTES = 1 << 20
# HDF5 takes quadratic time to build a selection of scattered rows.
_ROWS_PER_SELECTION = 128
# A block shuffle wastes a little too, since each worker decompresses the whole buffer.
_TOLERATED_WASTE = 8


class HDF5Dataset(Dataset, ContextManager["HDF5Dataset"]):
    """The rows of arrays in HDF5 files, read from disk as they are asked for.

    :param path: A file, or a list of files to read one after the other.
    :param keys: The names of the arrays, such as ``["features", "train/target"]``. A sample is a
        tuple of one row from each, or the bare row if there is one key.
    :param cache_bytes: How much decompressed data each process keeps for later batches.
    :param unpack: Whether to turn netCDF's packed integers into real values. A packed array needs
        an answer.

    The attributes ``block_size`` and ``buffer_blocks`` are the values for :class:`EpochSampler`
    that suit the files' chunks and the cache.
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
        files = [_describe(os.path.abspath(os.fsdecode(one)), names, unpack) for one in paths]
        #: For each key, its column in each file.
        self._fields = [_unify(field) for field in zip(*files)]
        self._starts = np.cumsum([0, *(columns[0].shape[0] for columns in files)])
        self.block_size, self.buffer_blocks, self._slots = self._block_shuffle()
        self._reader: _ColumnReader | None = None
        self._closed = self._hinted = False
        self._waste = 0

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._read(np.arange(*index.indices(len(self))), np.empty)
        row = operator.index(index)
        if not -len(self) <= row < len(self):
            raise IndexError(f"index {row} is out of range for a dataset of {len(self)} rows.")
        batch = self._read(np.array([row % len(self)]), np.empty)
        return tuple(array[0] for array in batch) if isinstance(batch, tuple) else batch[0]

    def __getbatch__(self, indices: np.ndarray) -> Any:
        """The samples at ``indices``, stacked. The caller has checked that they are in range."""
        return self._read(indices, host.empty)

    def close(self) -> None:
        """Release this process's files and cache. The dataset can't be read afterwards."""
        self._closed, self._reader = True, None

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_reader": None}

    def _read(self, rows: np.ndarray, empty: Callable[..., np.ndarray]) -> np.ndarray | tuple:
        if self._closed:
            raise ValueError(f"{self._fields[0][0].path} is closed. Make a new HDF5Dataset.")
        reader = self._reader
        if reader is None or reader.pid != os.getpid():
            reader = self._reader = _ColumnReader(self._fields, self._slots)
        batch = [empty((len(rows), *f[0].shape[1:]), f[0].dtype) for f in self._fields]
        loaded = 0
        if len(self._starts) == 2 and len(rows):
            for (column,), out in zip(self._fields, batch):
                loaded += reader.read(column, rows, out)
        else:
            files = self._starts.searchsorted(rows, "right") - 1
            for places in _groups(files):
                file = files[places[0]]
                local = rows[places] - self._starts[file]
                for field, out in zip(self._fields, batch):
                    some = np.empty((len(local), *out.shape[1:]), out.dtype)
                    loaded += reader.read(field[file], local, some)
                    out[places] = some
        self._count_waste(loaded, batch)
        return tuple(batch) if len(batch) > 1 else batch[0]

    def _block_shuffle(self) -> tuple[int, int, list[int]]:
        """A block size that follows the largest slabs, how many fit, and each key's slots."""
        slabs = [max(column.slab for column in field) for field in self._fields]
        widths = [math.prod(first.shape[1:]) * first.dtype.itemsize for first, *_ in self._fields]
        sizes = [slab * width for slab, width in zip(slabs, widths)]
        if not max(sizes):
            block = max(1, _PLAIN_BLOCK_BYTES // max(1, sum(widths)))
            return block, _MOST_BUFFER_BLOCKS, [1] * len(sizes)
        block = slabs[sizes.index(max(sizes))]

        def touched(column: _Column, start: int) -> int:
            """The most slabs of a column that one block can overlap."""
            slab = column.slab
            return slab and -(-block // slab) + bool(block % slab or start % slab)

        needs = [max(map(touched, field, self._starts)) for field in self._fields]
        block_bytes = sum(need * size for need, size in zip(needs, sizes))
        slots = [max(1, need * self._cache_bytes // block_bytes) for need in needs]
        return block, max(1, min(self._cache_bytes // block_bytes, _MOST_BUFFER_BLOCKS)), slots

    def _count_waste(self, loaded: int, batch: list[np.ndarray]) -> None:
        """Warn once if recent batches decompressed far more bytes than they used."""
        waste = self._waste + loaded - _TOLERATED_WASTE * sum(array.nbytes for array in batch)
        # A whole batch from the cache shows that the order suits the file.
        self._waste = max(0, waste) if loaded or len(batch[0]) < 32 else 0
        # Filling the cache, or replacing all that is in it, is no waste.
        if self._waste > 2 * self._cache_bytes and not self._hinted:
            self._hinted = True
            warnings.warn(
                f"{self._fields[0][0].path} is stored in chunks, and this order reads "
                "many times more rows than it uses. A block shuffle is much faster, though less "
                "random: batch_sampler=EpochSampler(len(dataset), batch_size, shuffle=True, "
                f"block_size={self.block_size}, buffer_blocks={self.buffer_blocks}). "
                "To keep the order, raise the dataset's cache_bytes or store it contiguous.",
                stacklevel=4,
            )


class _Column:
    """One key's array in one file: its type and shape, and how it is stored."""

    def __init__(self, array: h5py.Dataset, path: str, key: str, unpack: bool | None) -> None:
        self.path, self.key = path, key
        if array.dtype.base.kind not in "biuf" or array.dtype.base.itemsize > 8 or not array.shape:
            raise TypeError(
                f"HDF5Dataset reads rows of real numbers, but {self} has type {array.dtype} and "
                f"shape {array.shape}. Store strings as integer codes, each field of a compound "
                "record as its own dataset, and variable-length rows padded."
            )
        #: netCDF's attributes that turn the stored values into the real ones, if these are wanted.
        self.packing = _packing(array, self, unpack)
        self.shape: tuple[int, ...] = array.shape + array.dtype.shape
        #: The type in the file, and the type in a batch.
        self.stored, self.dtype = array.dtype.base, widened(array.dtype.base)
        if self.packing:
            scale = (self.packing[name].dtype for name in _NEUTRAL if name in self.packing)
            self.dtype = np.result_type(np.float32, self.stored, *scale)
        #: The shape of a chunk, which for a contiguous array is the array's.
        self.chunk: tuple[int, ...] = array.chunks or self.shape
        codes = list(_filters(array))
        #: Where each chunk starts in the file, if the values lie there just as NumPy holds them.
        self.addresses = None if codes else _addresses(array)
        #: The size and modification time of each file that a read needs, the array's own first.
        self.files: dict[str, tuple[int, int]] = {}
        #: The name of each HDF5 filter that a read needs, by its code.
        self.filters: dict[int, str] = {}
        #: How many neighbouring rows to read and cache together; 0 if single rows come cheap.
        self.slab = 0
        for source in _sources(array):
            name, filters, chunk = source.file.filename, _filters(source), source.chunks
            if source.file.mode != "r":
                raise OSError(f"{name} is open for writing, so it may be incomplete. Close it.")
            for one in filter(os.path.exists, [name, *(raw[0] for raw in source.external or ())]):
                self.files[os.path.abspath(one)] = _stamp(one)
            self.filters.update(filters)
            # Without a map, a row that is split over several chunks costs a read for each of them.
            if filters or (self.addresses is None and chunk and chunk[1:] != source.shape[1:]):
                self.slab = max(self.slab, chunk[0])
        self.files[path] = _stamp(path)
        for code in itertools.filterfalse(h5py.h5z.filter_avail, self.filters):
            raise OSError(
                f"{self} needs HDF5 filter {code} ({self.filters[code] or 'unnamed'}). For the "
                "common ones: pip install hdf5plugin. For others, set HDF5_PLUGIN_PATH."
            )
        if self.slab:
            row_bytes = max(1, math.prod(self.shape[1:]) * self.dtype.itemsize)
            self.slab *= math.ceil(_LEAST_SLAB_BYTES / (self.slab * row_bytes))
            self.slab = max(1, min(self.slab, _MOST_SLAB_BYTES // row_bytes))
        #: Whether zlib can decompress the chunks without HDF5, and they are large enough to gain.
        self.inflatable = (
            codes in ([_GZIP], [_SHUFFLE, _GZIP])
            and _plain(array)
            and self.slab % self.chunk[0] == 0
            and math.prod(self.chunk) * self.stored.itemsize >= 2 * _LEAST_SLAB_BYTES
        )

    def __str__(self) -> str:
        return f"{self.key!r} in {self.path}"

    def open(self) -> h5py.Dataset | mmap.mmap:
        """The array or its memory map, which holds the file open until it is dropped."""
        if self.addresses is None:
            # Without a chunk cache, HDF5 reads an uncompressed chunk one row at a time.
            return _open_file(self.path, bool(self.slab) and not self.filters)[self.key]
        with open(next(iter(self.files)), "rb", buffering=0) as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def check_unchanged(self) -> None:
        """Refuse a changed file. Past its end, HDF5 reads zeros and a map kills the process."""
        for path, then in self.files.items():
            if (now := _stamp(path)) != then:
                shrunk = f"shrunk from {then[0]} to {now[0]} bytes"
                raise OSError(
                    f"{path} has {shrunk if now[0] < then[0] else 'been modified'} since the "
                    "HDF5Dataset was made. Finish writing the file, then make a new HDF5Dataset."
                )


def _describe(path: str, keys: list[str], unpack: bool | None) -> list[_Column]:
    """The named arrays of a file, checked to be readable and equally long."""
    if h5py is None:
        raise ImportError("HDF5Dataset needs h5py. Install it with: pip install 'mxbridge[hdf5]'")
    with _naming(path), _open_file(path) as file:
        columns = [_Column(_find(file, key), path, key, unpack) for key in keys]
    for column in columns:
        if column.shape[0] != columns[0].shape[0]:
            raise ValueError(
                f"every key needs one row for each sample, but in {path} {keys[0]!r} has shape "
                f"{columns[0].shape} and {column.key!r} has {column.shape}. Trim or transpose one."
            )
    return columns


def _stamp(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _packing(array: h5py.Dataset, where: _Column, unpack: bool | None) -> dict[str, np.ndarray]:
    names = [*_NEUTRAL, "_FillValue", "missing_value", "_Unsigned"]
    found = {name: np.ravel(array.attrs[name]) for name in names if name in array.attrs}
    packed = any(np.any(found.get(name, value) != value) for name, value in _NEUTRAL.items())
    if packed and unpack is None:
        raise ValueError(
            f"{where} holds packed values, with a scale_factor or an add_offset. Pass unpack=True "
            "for the real values, or unpack=False for the stored ones."
        )
    return found if unpack and (packed or found.keys() - _NEUTRAL) else {}


def _filters(array: h5py.Dataset) -> dict[int, str]:
    settings = array.id.get_create_plist()
    found = map(settings.get_filter, range(settings.get_nfilters()))
    return {code: name.decode(errors="replace") for code, _, _, name in found}


def _sources(array: h5py.Dataset) -> Iterator[h5py.Dataset]:
    """The array and, if it is virtual, its source arrays, each while its file is open."""
    yield array
    links = array.virtual_sources() if array.is_virtual else ()
    for name, key in dict.fromkeys((link.file_name, link.dset_name) for link in links):
        # "%b" stands for an open-ended series of sources, of which any number may exist.
        if "%b" not in name + key:
            home = array.file.filename
            path = home if name == "." else _locate(name.replace("%%", "%"), home)
            with _naming(path), _open_file(path) as file:
                yield from _sources(_find(file, key.replace("%%", "%")))


def _locate(name: str, home: str) -> str:
    """The source file of a virtual array in ``home``, sought where HDF5 seeks it."""
    folder = os.path.dirname(home)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder).split(os.pathsep)
    short = os.path.basename(name) if os.path.isabs(name) else name
    places = [os.path.join(place, short) for place in [*filter(None, prefixes), folder, ""]]
    for place in filter(os.path.exists, [name, *places] if os.path.isabs(name) else places):
        return place
    # HDF5 itself would silently give the fill value.
    raise FileNotFoundError(f"{home} draws on {name}, which is missing. Put it beside that file.")


def _plain(array: h5py.Dataset) -> bool:
    """Whether the array's own file holds its values, in bytes that NumPy understands."""
    if array.is_virtual or array.external or array.dtype.shape or not array.size:
        return False
    # HDF5 has types that it converts as it reads, such as 12-bit integers.
    return array.id.get_type() == h5py.h5t.py_create(array.dtype, logical=True)


def _addresses(array: h5py.Dataset) -> np.ndarray | None:
    if not _plain(array):
        return None
    if not array.chunks:
        offset = array.id.get_offset() if array.id.get_storage_size() else None
        return None if offset is None else np.array([offset])
    # HDF5's versions disagree on whether a chunk's address counts the user block, and it reports
    # chunks in the wrong places when a later axis can grow.
    grows = array.maxshape[1:] != array.shape[1:]
    if array.file.userblock_size or grows or not hasattr(array.id, "chunk_iter"):
        return None
    chunk = array.chunks
    addresses = np.full([-(-size // step) for size, step in zip(array.shape, chunk)], -1, np.int64)

    def note(found: h5py.h5d.StoreInfo) -> None:
        place = tuple(start // step for start, step in zip(found.chunk_offset, chunk))
        addresses[place] = found.byte_offset

    array.id.chunk_iter(note)
    return addresses if addresses.min() >= 0 else None


def _open_file(path: str, keep_a_chunk: bool = False) -> h5py.File:
    """A read-only ``h5py.File``."""
    # Python's errors for a missing or forbidden file are clearer than HDF5's.
    open(path, "rb", buffering=0).close()
    try:
        # HDF5 would cache many chunks for every open array, on top of our one bounded cache.
        return h5py.File(path, "r", rdcc_nslots=1, rdcc_nbytes=(64 << 20) * keep_a_chunk)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES) or "already open" in str(error):
            problem = "is open in a program that writes it. Close it there"
        elif not error.errno and not h5py.is_hdf5(path):
            problem = "is not an HDF5 file. Check the path; MATLAB writes HDF5 only with -v7.3"
        elif "truncated" in str(error):
            problem = f"is truncated at {os.path.getsize(path)} bytes. Copy or write it again"
        else:
            raise
        raise OSError(f"{path} {problem}. HDF5 says: {error}") from None


@contextlib.contextmanager
def _naming(what: str | _Column) -> Iterator[None]:
    """Add the file's name to whatever h5py raises."""
    try:
        yield
    except (OSError, RuntimeError, LookupError, ValueError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith("h5py"):
            raise
        if code := getattr(error, "errno", None):  # The system refused, so the file may be sound.
            raise OSError(code, f"{what} can't be read: {error}") from error
        raise OSError(f"{what} can't be read. Check it with h5dump. HDF5 says: {error}") from error


def _find(file: h5py.File, key: str) -> h5py.Dataset:
    """The ``h5py.Dataset`` called ``key``."""
    found = file.get(key) if key else None
    if isinstance(found, h5py.Dataset):
        return found
    if found is None and key and isinstance(link := file.get(key, getlink=True), h5py.ExternalLink):
        raise OSError(
            f"{key!r} in {file.filename} links to {link.path!r} in {link.filename}, which can't "
            "be opened. Put that file, complete, beside the one that links to it."
        )
    links: list[bytes] = []
    file.id.links.visit(links.append)  # visit() passes over soft and external links.
    names = [link.decode() for link in links if isinstance(file.get(link), h5py.Dataset)]
    raise KeyError(
        f"{file.filename} has no dataset {key!r}{'' if found is None else ', only a group'}. "
        f"Its datasets are: {textwrap.shorten(', '.join(names), 600) or 'none'}."
    )


def _unify(field: Sequence[_Column]) -> Sequence[_Column]:
    """Give one key's columns one type, and slabs that each nearly fill a slot of one cache."""
    first = max(field, key=lambda column: (column.dtype.kind == "f", column.dtype.itemsize))
    slot = max(column.slab for column in field)
    for other in field:
        fits = other.dtype.kind in "biu" and np.can_cast(other.stored, first.dtype)
        exact = fits and other.stored.itemsize < first.dtype.itemsize
        if other.shape[1:] != first.shape[1:] or not (exact or other.dtype == first.dtype):
            raise ValueError(
                f"a key's rows must be alike in every file, but {first} has {first.stored.name} "
                f"rows of shape {first.shape[1:]} and {other} has {other.stored.name} rows of "
                f"shape {other.shape[1:]}. Convert one of them, or leave its file out."
            )
        other.dtype, other.slab = first.dtype, other.slab and slot - slot % other.slab
    return field


class _ColumnReader:
    """One process's open files and caches, which threads may share. Dropping it closes them."""

    def __init__(self, fields: Sequence[Sequence[_Column]], slots: list[int]) -> None:
        self.pid = os.getpid()
        # A list of files may be longer than the process may hold open.
        most = os.sysconf("SC_OPEN_MAX") // 4 if hasattr(os, "sysconf") else 128
        self._open = functools.lru_cache(max(most, 16))(_Column.open)
        caches = map(_SlabCache, fields, slots)
        self._caches = {column: cache for field, cache in zip(fields, caches) for column in field}

    def read(self, column: _Column, rows: np.ndarray, out: np.ndarray) -> int:
        """Fill ``out`` with the rows, which must exist. Return the bytes loaded into the cache."""
        column.check_unchanged()
        loaded = 0
        with _naming(column):
            if column.addresses is not None:
                _gather(self._open(column), column, rows, out)
            elif column.slab:
                loaded = self._caches[column].read(self._open(column), column, rows, out)
            else:
                _select(self._open(column), rows, out)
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
        return loaded


def _gather(memory: mmap.mmap, column: _Column, rows: np.ndarray, out: np.ndarray) -> None:
    """Rows of an uncompressed array. In a chunked one, a row has a piece in several chunks."""
    assert column.addresses is not None
    grid, piece = column.addresses.shape[1:], column.chunk[1:]
    size = math.prod(piece) * column.stored.itemsize
    if column.chunk == column.shape:
        # As bytes, since HDF5 doesn't align arrays, and take() would copy one whole to align it.
        table: Any = np.ndarray((column.shape[0], size), np.uint8, memory, column.addresses.item())
        if column.stored == out.dtype:  # With mode="raise", take() would fill a buffer first.
            table.take(rows, 0, out.reshape(len(rows), -1).view(np.uint8), "clip")
        else:
            out[...] = table.take(rows, 0).view(column.stored).reshape(out.shape)
        return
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
        values = array[first : first + span][some - first] if close else array[some]
        found[start : start + len(some)] = values
    found.take(places, 0, out, "clip")


class _SlabCache:
    """One key's latest slabs, in the slots of one array, so that one take() gathers a batch."""

    def __init__(self, field: Sequence[_Column], slots: int) -> None:
        self._rows = max(column.slab for column in field)
        #: Each slab's slot, or -1.
        self._slots = {c: np.full(-(-c.shape[0] // c.slab), -1) for c in field if c.slab}
        self._count = min(slots, sum(map(len, self._slots.values())))
        self._pool = np.empty((self._count * self._rows, *field[0].shape[1:]), field[0].dtype)
        #: When each slot was last read. New slabs take the slots that have been idle longest.
        self._used, self._clock = np.zeros(self._count, np.int64), itertools.count(1)
        self._owners: dict[int, tuple[_Column, int]] = {}
        self._lock = threading.Lock()

    def read(self, array: h5py.Dataset, column: _Column, rows: np.ndarray, out: np.ndarray) -> int:
        """Fill ``out``, loading each slab at most once. Return the bytes loaded."""
        numbers = rows // column.slab
        within = rows - numbers * column.slab

        def load(slot: int, places: np.ndarray) -> None:
            number = int(numbers[places[0]])
            if owner := self._owners.pop(slot, None):
                self._slots[owner[0]][owner[1]] = -1
            first = number * column.slab
            slab = self._pool[slot * self._rows :][: min(column.slab, column.shape[0] - first)]
            if not (column.inflatable and _inflate(array, column, first, slab)):
                slab[...] = array[first : first + len(slab)]
            out[places] = slab.take(within[places], 0)
            self._owners[slot] = column, number
            self._slots[column][number] = slot

        with self._lock:
            slots = self._slots[column][numbers]
            missing = np.flatnonzero(slots < 0)
            # Copy the cached rows first, since loading other slabs may evict theirs.
            if len(missing) < len(rows):
                self._pool.take(slots * self._rows + within, 0, out, "clip")
                self._used[slots[slots >= 0]] = next(self._clock)
            wanted = [missing[each] for each in _groups(numbers[missing])] if len(missing) else []
            # In waves, so that no two loads at a time share a slot.
            for start in range(0, len(wanted), self._count):
                wave = wanted[start : start + self._count]
                turns = self._used.argpartition(len(wave) - 1)[: len(wave)].tolist()
                self._used[turns] = next(self._clock)
                # No thread starts after the main one has ended.
                if column.inflatable and len(wave) > 1 and threading.main_thread().is_alive():
                    with ThreadPoolExecutor(_THREADS) as threads:
                        list(threads.map(load, turns, wave))
                else:
                    list(map(load, turns, wave))
        return len(wanted) * column.slab * out[:1].nbytes


def _groups(labels: np.ndarray) -> list[np.ndarray]:
    """The places that hold each distinct label."""
    order = labels.argsort()
    ranked = labels[order]
    cuts = [0, *((ranked[1:] != ranked[:-1]).nonzero()[0] + 1).tolist(), len(labels)]
    return [order[start:stop] for start, stop in zip(cuts, cuts[1:]) if stop]


def _inflate(array: h5py.Dataset, column: _Column, first: int, slab: np.ndarray) -> bool:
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
        if _SHUFFLE in column.filters:
            # HDF5 stores every value's first byte, then every second byte, and so on.
            raw = np.stack(list(raw.reshape(width, -1)), axis=1).ravel()
        place = slab[tuple(slice(n * part, (n + 1) * part) for n, part in zip(spot, chunk))]
        place[...] = raw.view(dtype).reshape(chunk)[tuple(map(slice, place.shape))]
    return True
