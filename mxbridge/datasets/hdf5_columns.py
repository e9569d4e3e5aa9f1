"""Opens HDF5 files, and describes each array in them as a Column: plain data that pickles."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import textwrap
import traceback
from dataclasses import dataclass
from typing import Iterator, NamedTuple

import numpy as np

from ..batch.casting import widened

try:
    import h5py
except ImportError:  # describe() says what to install.
    h5py = None

GZIP, SHUFFLE = 1, 2
_NEUTRAL = {"scale_factor": 1, "add_offset": 0}
# Below the least size, a call into h5py costs more than decompressing the slab.
_LEAST_SLAB_BYTES, _MOST_SLAB_BYTES = 8 << 10, 64 << 20


class FileStamp(NamedTuple):
    """A file's size and modification time when its layout was read."""

    path: str
    size: int
    modified: int

    @classmethod
    def of(cls, path: str) -> FileStamp:
        status = os.stat(path)
        return cls(os.path.abspath(path), status.st_size, status.st_mtime_ns)

    def check(self) -> None:
        # Past a file's end, HDF5 reads zeros and a memory map kills the process.
        now = os.stat(self.path)
        if (now.st_size, now.st_mtime_ns) != self[1:]:
            shrunk = f"shrunk from {self.size} to {now.st_size} bytes"
            raise OSError(
                f"{self.path} has {shrunk if now.st_size < self.size else 'been modified'} since "
                "the HDF5Dataset was made. A file must stay as it is while it is read: "
                "finish writing it, then make a new HDF5Dataset."
            )


@dataclass(frozen=True, eq=False)
class Column:
    """One key's array in one file: its type and shape, and how it is stored."""

    path: str
    key: str
    shape: tuple[int, ...]
    #: The type in the file.
    stored: np.dtype
    #: The type in a batch.
    dtype: np.dtype
    #: Every file that a read relies on. The first file holds the array.
    stamps: tuple[FileStamp, ...]
    #: The shape of a chunk, which for a contiguous array is the array's.
    chunk: tuple[int, ...]
    #: Where each chunk starts in the file, if the values lie there just as NumPy holds them.
    addresses: np.ndarray | None
    #: The name of each HDF5 filter that a read needs, by its code.
    filters: dict[int, str]
    #: How many neighbouring rows to read and cache together; 0 if single rows come cheap.
    slab: int
    #: Whether zlib can decompress the chunks without HDF5, and they are large enough to gain.
    inflatable: bool
    #: netCDF's attributes that turn the stored values into the real ones, if these are wanted.
    packing: dict[str, np.ndarray]

    def __str__(self) -> str:
        return f"{self.key!r} in {self.path}"


def describe(path: str, keys: list[str], unpack: bool | None) -> list[Column]:
    """The named arrays of a file, checked to be readable and equally long."""
    if h5py is None:
        raise ImportError("HDF5Dataset needs h5py. Install it with: pip install 'mxbridge[hdf5]'")
    with open_file(path) as file, _naming(path):
        columns = [_describe(_find(file, key), path, key, unpack) for key in keys]
    for column in columns:
        if column.shape[0] != columns[0].shape[0]:
            raise ValueError(
                f"every key needs one row for each sample, but in {path} {keys[0]!r} has shape "
                f"{columns[0].shape} and {column.key!r} has shape {column.shape}. "
                "Samples run along the first axis; transpose or trim the arrays to agree there."
            )
    return columns


def _describe(array: h5py.Dataset, path: str, key: str, unpack: bool | None) -> Column:
    where = f"{key!r} in {path}"
    _check_contents(array, where)
    packing = _packing(array, where, unpack)
    shape, stored = array.shape + array.dtype.shape, array.dtype.base
    scale = (packing[name].dtype for name in _NEUTRAL if name in packing)
    dtype = np.result_type(np.float32, stored, *scale) if packing else widened(stored)
    stamps: list[FileStamp] = []
    filters: dict[int, str] = {}
    codes = list(_filters(array))
    addresses, slab = None if codes else _addresses(array), 0
    for source in _sources(array):
        name = source.file.filename
        if source.file.mode != "r":
            raise OSError(
                f"{name} is open for writing, so some of its data may not be on disk yet. "
                "Close it before making the HDF5Dataset."
            )
        raw_files = [entry[0] for entry in source.external or () if os.path.exists(entry[0])]
        stamps += map(FileStamp.of, [name, *raw_files])
        filters.update(used := _filters(source))
        # Without a map, a row that is split over several chunks costs a read for each of them.
        if used or (addresses is None and source.chunks and source.chunks[1:] != source.shape[1:]):
            slab = max(slab, source.chunks[0])
    load_filters(filters, where)
    if slab:
        row_bytes = max(1, math.prod(shape[1:]) * dtype.itemsize)
        slab *= math.ceil(_LEAST_SLAB_BYTES / (slab * row_bytes))
        slab = max(1, min(slab, _MOST_SLAB_BYTES // row_bytes))
    files = tuple(dict.fromkeys([*stamps, FileStamp.of(path)]))
    chunk = array.chunks or shape
    inflate = (
        codes in ([GZIP], [SHUFFLE, GZIP])
        and _plain(array)
        and slab % chunk[0] == 0
        and math.prod(chunk) * stored.itemsize >= 2 * _LEAST_SLAB_BYTES
    )
    return Column(
        path, key, shape, stored, dtype, files, chunk, addresses, filters, slab, inflate, packing
    )


def _packing(array: h5py.Dataset, where: str, unpack: bool | None) -> dict[str, np.ndarray]:
    names = [*_NEUTRAL, "_FillValue", "missing_value", "_Unsigned"]
    found = {name: np.ravel(array.attrs[name]) for name in names if name in array.attrs}
    packed = any(np.any(found.get(name, value) != value) for name, value in _NEUTRAL.items())
    if packed and unpack is None:
        raise ValueError(
            f"{where} holds packed values, with a scale_factor or an add_offset. Pass unpack=True "
            "for the real values, or unpack=False for the stored ones."
        )
    return found if packed and unpack else {}


def _check_contents(array: h5py.Dataset, where: str) -> None:
    dtype = array.dtype.base
    if h5py.check_string_dtype(dtype):
        problem = "strings. Store them as integer codes"
    elif dtype.names:
        problem = f"compound records with fields {dtype.names}. Store each field as its own dataset"
    elif h5py.check_vlen_dtype(dtype) is not None:
        problem = "variable-length rows. Store them padded, with the lengths in another dataset"
    elif dtype.kind not in "biuf" or dtype.itemsize > 8:
        problem = f"values of type {dtype}. Store them as integers or floats of up to 64 bits"
    elif not array.shape:
        problem = "no rows, only a single value or none. Leave this key out"
    else:
        return
    raise TypeError(f"HDF5Dataset reads arrays of numbers, but {where} holds {problem}.")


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
            path = _locate(name.replace("%%", "%"), array)
            with open_file(path) as file, _naming(path):
                yield from _sources(_find(file, key.replace("%%", "%")))


def _locate(name: str, array: h5py.Dataset) -> str:
    """The source file of a virtual array, sought where HDF5 seeks it."""
    home = array.file.filename
    if name == ".":
        return home
    folder = os.path.dirname(home)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder).split(os.pathsep)
    short = os.path.basename(name) if os.path.isabs(name) else name
    places = [os.path.join(place, short) for place in [*filter(None, prefixes), folder, ""]]
    for place in [name, *places] if os.path.isabs(name) else places:
        if os.path.exists(place):
            return place
    # HDF5 itself would silently give the fill value.
    raise FileNotFoundError(
        f"the virtual dataset {array.name!r} in {home} draws on {name}, which is missing. "
        "Put it beside that file, or set HDF5_VDS_PREFIX to its folder."
    )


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


def load_filters(filters: dict[int, str], where: str) -> None:
    """Make sure that HDF5 has these filters in this process."""
    for code, name in filters.items():
        if not h5py.h5z.filter_avail(code):
            with contextlib.suppress(ImportError):
                import hdf5plugin  # noqa: F401  (registers its filters)
        if not h5py.h5z.filter_avail(code):
            raise OSError(
                f"{where} needs HDF5 filter {code} ({name or 'unnamed'}), which isn't installed. "
                "For the common ones: pip install hdf5plugin. For others, set HDF5_PLUGIN_PATH."
            )


def open_file(path: str, keep_a_chunk: bool = False) -> h5py.File:
    """A read-only ``h5py.File``."""
    # Python's errors for a missing or forbidden file are clearer than HDF5's.
    open(path, "rb", buffering=0).close()
    try:
        # HDF5 would cache many chunks for every open array, on top of our one bounded cache.
        return h5py.File(path, "r", rdcc_nslots=1, rdcc_nbytes=(64 << 20) * keep_a_chunk)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES) or "already open" in str(error):
            problem = "is open in a program that writes it. Close it there"
        elif error.errno:  # The operating system refused, so the file may be sound.
            raise OSError(error.errno, f"{path} can't be opened. HDF5 says: {error}") from None
        elif not h5py.is_hdf5(path):
            problem = "is not an HDF5 file. Check the path; MATLAB writes HDF5 only with -v7.3"
        elif "truncated" in str(error):
            problem = f"is truncated at {os.path.getsize(path)} bytes. Copy or write it again"
        else:
            problem = "can't be opened. Check it with h5dump, and copy it again if that fails too"
        raise OSError(f"{path} {problem}. HDF5 says: {error}") from None


def unreadable(what: object, error: Exception) -> OSError:
    """HDF5's error with the file's name added."""
    if code := getattr(error, "errno", None):
        return OSError(code, f"{what} can't be read: {error}")
    return OSError(f"{what} can't be read. Check the file with h5dump. HDF5 says: {error}")


@contextlib.contextmanager
def _naming(path: str) -> Iterator[None]:
    """Name the file in whatever h5py raises while it reads the file's structure."""
    try:
        yield
    except (OSError, RuntimeError, LookupError, ValueError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith("h5py"):
            raise unreadable(path, error) from error
        raise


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
    names = textwrap.shorten(", ".join(_names(file, "", ())), 600)
    raise KeyError(
        f"{file.filename} has no dataset {key!r}{'' if found is None else ', only a group'}. "
        f"Its datasets are: {names or 'none'}."
    )


def _names(group: h5py.Group, prefix: str, parents: tuple[h5py.Group, ...]) -> list[str]:
    # h5py's visit() passes over soft and external links, which are valid keys too.
    names = []
    for name, item in group.items():
        if isinstance(item, h5py.Dataset):
            names.append(prefix + name)
        elif isinstance(item, h5py.Group) and item not in (*parents, group):
            names += _names(item, f"{prefix}{name}/", (*parents, group))
    return names
