"""One array of one file: what it holds and how it is stored, as plain data that pickles."""

from __future__ import annotations

import math
import os
import warnings
from dataclasses import dataclass
from typing import Any, Iterator

import numpy as np

from ...batch.casting import widened
from .files import Filter, Stamp, find, import_h5py, load_filters, naming, open_file

GZIP, SHUFFLE = 1, 2

# Below this, a call into h5py costs more than decompressing. Above, one slab would be a burden.
_LEAST_SLAB_BYTES, _MOST_SLAB_BYTES = 8 << 10, 64 << 20


@dataclass(frozen=True, eq=False)
class Column:
    path: str
    key: str
    shape: tuple[int, ...]
    #: The type in the file.
    stored: np.dtype
    #: The type in a batch.
    dtype: np.dtype
    #: Every file that a read relies on. The first holds the array.
    stamps: tuple[Stamp, ...]
    #: The shape of a chunk, which for a contiguous array is the array's.
    chunk: tuple[int, ...]
    #: Where each chunk starts in the file, if the values lie there just as NumPy holds them.
    addresses: np.ndarray | None
    filters: set[Filter]
    #: How many neighbouring rows to read and cache together; 0 if single rows come cheap.
    slab: int
    #: Whether :func:`inflate` can read a slab, and its chunks are large enough to gain by it.
    inflatable: bool

    def __str__(self) -> str:
        return f"{self.key!r} in {self.path}"

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


def describe(path: str, keys: list[str]) -> list[Column]:
    """The named arrays of a file, checked to be readable and equally long."""
    with open_file(path) as file, naming(path):
        columns = [_describe(find(file, key), path, key) for key in keys]
    for column in columns:
        if column.shape[0] != columns[0].shape[0]:
            raise ValueError(
                f"every key needs one row for each sample, but in {path} {keys[0]!r} has shape "
                f"{columns[0].shape} and {column.key!r} has shape {column.shape}. "
                "Samples run along the first axis; transpose or trim the arrays to agree there."
            )
    return columns


def _describe(array: Any, path: str, key: str) -> Column:
    where = f"{key!r} in {path}"
    _check_contents(array, where)
    _warn_if_packed(array, where)
    shape, stored = array.shape + array.dtype.shape, array.dtype.base
    stamps: list[Stamp] = []
    filters: set[Filter] = set()
    codes = [code for code, _ in _filters(array)]
    addresses, slab = None if codes else _addresses(array), 0
    for source in _sources(array):
        name = source.file.filename
        if source.file.mode != "r":
            raise OSError(
                f"{name} is open for writing, so some of its data may not be on disk yet. "
                "Close it before making the HDF5Dataset."
            )
        raw_files = [entry[0] for entry in source.external or () if os.path.exists(entry[0])]
        stamps += map(Stamp.of, [name, *raw_files])
        filters.update(used := _filters(source))
        # Without a map, a row that is split over several chunks costs a read for each of them.
        if used or (addresses is None and source.chunks and source.chunks[1:] != source.shape[1:]):
            slab = max(slab, source.chunks[0])
    load_filters(filters, where)
    if slab:
        row_bytes = max(1, math.prod(shape[1:]) * widened(stored).itemsize)
        slab *= math.ceil(_LEAST_SLAB_BYTES / (slab * row_bytes))
        slab = max(1, min(slab, _MOST_SLAB_BYTES // row_bytes))
    files = tuple(dict.fromkeys([*stamps, Stamp.of(path)]))
    chunk = array.chunks or shape
    inflatable = (
        codes in ([GZIP], [SHUFFLE, GZIP])
        and _plain(array)
        and slab % chunk[0] == 0
        and math.prod(chunk) * stored.itemsize >= 2 * _LEAST_SLAB_BYTES
    )
    return Column(
        path,
        key,
        shape,
        stored,
        widened(stored),
        files,
        chunk,
        addresses,
        filters,
        slab,
        inflatable,
    )


def _warn_if_packed(array: Any, where: str) -> None:
    neutral = {"scale_factor": 1, "add_offset": 0}
    found = {name: array.attrs[name] for name in neutral if name in array.attrs}
    if any(np.any(value != neutral[name]) for name, value in found.items()):
        warnings.warn(
            f"{where} holds packed values, which are read as they are stored. Unpack them in a "
            "transform: mask those equal to the _FillValue attribute, multiply by scale_factor "
            f"and add add_offset. The file gives {found}.",
            stacklevel=2,
        )


def _check_contents(array: Any, where: str) -> None:
    h5py, dtype = import_h5py(), array.dtype.base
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


def _filters(array: Any) -> list[Filter]:
    settings = array.id.get_create_plist()
    found = map(settings.get_filter, range(settings.get_nfilters()))
    return [(code, name.decode(errors="replace")) for code, _, _, name in found]


def _sources(array: Any) -> Iterator[Any]:
    """An array, then all that it draws on if it is virtual, each while its file is open."""
    yield array
    links = array.virtual_sources() if array.is_virtual else ()
    for name, key in dict.fromkeys((link.file_name, link.dset_name) for link in links):
        # "%b" stands for an open-ended series of sources, of which any number may exist.
        if "%b" not in name + key:
            path = _locate(name.replace("%%", "%"), array)
            with open_file(path) as file, naming(path):
                yield from _sources(find(file, key.replace("%%", "%")))


def _locate(name: str, array: Any) -> str:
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
    # HDF5 itself would hand out the fill value without a word.
    raise FileNotFoundError(
        f"the virtual dataset {array.name!r} in {home} draws on {name}, which is missing. "
        "Put it beside that file, or set HDF5_VDS_PREFIX to its folder."
    )


def _plain(array: Any) -> bool:
    """Whether the array's own file holds its values, in bytes that NumPy understands."""
    if array.is_virtual or array.external or array.dtype.shape or not array.size:
        return False
    # HDF5 has types that it converts as it reads, such as 12-bit integers.
    return array.id.get_type() == import_h5py().h5t.py_create(array.dtype, logical=True)


def _addresses(array: Any) -> np.ndarray | None:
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

    def note(found: Any) -> None:
        place = tuple(start // step for start, step in zip(found.chunk_offset, chunk))
        addresses[place] = found.byte_offset

    array.id.chunk_iter(note)
    return addresses if addresses.min() >= 0 else None
