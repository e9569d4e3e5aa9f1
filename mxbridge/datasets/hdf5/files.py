"""Opening HDF5 files, finding arrays in them, and noticing that they changed."""

from __future__ import annotations

import contextlib
import errno
import os
import traceback
from typing import Any, Iterable, Iterator, NamedTuple, Tuple

#: An HDF5 filter's number and name.
Filter = Tuple[int, str]

_MOST_LISTED = 30


class Stamp(NamedTuple):
    """A file as it was when its layout was read."""

    path: str
    size: int
    modified: int

    @classmethod
    def of(cls, path: str) -> Stamp:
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


def import_h5py() -> Any:
    try:
        import h5py
    except ImportError as error:
        raise ImportError(
            "HDF5Dataset needs h5py. Install it with: pip install 'mxbridge[hdf5]'"
        ) from error
    return h5py


def load_filters(filters: Iterable[Filter], where: str) -> None:
    """Make sure that HDF5 has these filters in this process."""
    available = import_h5py().h5z.filter_avail
    for code, name in filters:
        if not available(code):
            with contextlib.suppress(ImportError):
                import hdf5plugin  # noqa: F401  (registers its filters)
        if not available(code):
            raise OSError(
                f"{where} needs HDF5 filter {code} ({name or 'unnamed'}), which isn't installed. "
                "For the common ones: pip install hdf5plugin. For others, set HDF5_PLUGIN_PATH."
            )


def open_file(path: str, keep_a_chunk: bool = False) -> Any:
    """A read-only ``h5py.File``."""
    h5py = import_h5py()
    # Python's errors for a missing or forbidden file are clearer than HDF5's.
    open(path, "rb", buffering=0).close()
    try:
        # HDF5 would cache many chunks for every open array, on top of our one bounded cache.
        return h5py.File(path, "r", rdcc_nslots=1, rdcc_nbytes=(64 << 20) * keep_a_chunk)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES) or "already open" in str(error):
            problem = "is open in a program that writes it. Close it there"
        elif error.errno:  # The system has refused, which says nothing of the file.
            raise OSError(error.errno, f"{path} can't be opened. HDF5 says: {error}") from None
        elif not h5py.is_hdf5(path):
            problem = "is not an HDF5 file. Check the path; MATLAB writes HDF5 only with -v7.3"
        elif "truncated" in str(error):
            problem = f"is truncated at {os.path.getsize(path)} bytes. Copy or write it again"
        else:
            problem = "can't be opened. Check it with h5dump, and copy it again if that fails too"
        raise OSError(f"{path} {problem}. HDF5 says: {error}") from None


def unreadable(what: object, error: Exception) -> OSError:
    """HDF5's error with the file's name, which it leaves out."""
    if code := getattr(error, "errno", None):
        return OSError(code, f"{what} can't be read: {error}")
    return OSError(f"{what} can't be read. Check the file with h5dump. HDF5 says: {error}")


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Name the file in whatever h5py raises while it reads the file's structure."""
    try:
        yield
    except (OSError, RuntimeError, LookupError, ValueError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").startswith("h5py"):
            raise unreadable(path, error) from error
        raise


def find(file: Any, key: str) -> Any:
    """The ``h5py.Dataset`` called ``key``."""
    h5py = import_h5py()
    found = file.get(key) if key else None
    if isinstance(found, h5py.Dataset):
        return found
    link = file.get(key, getlink=True) if found is None and key else None
    if isinstance(link, h5py.ExternalLink):
        raise OSError(
            f"{key!r} in {file.filename} links to {link.path!r} in {link.filename}, which can't "
            "be opened. Put that file, complete, beside the one that links to it."
        )
    names = _names(file, "", ())
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    raise KeyError(
        f"{file.filename} has no dataset {key!r}{'' if found is None else ', only a group'}. "
        f"Its datasets are: {', '.join(names[:_MOST_LISTED]) or 'none'}{more}."
    )


def _names(group: Any, prefix: str, parents: tuple[Any, ...]) -> list[str]:
    # h5py's visit() passes over soft and external links, which are valid keys too.
    h5py, names = import_h5py(), []
    for name, item in group.items():
        if isinstance(item, h5py.Dataset):
            names.append(prefix + name)
        elif isinstance(item, h5py.Group) and item not in (*parents, group):
            names += _names(item, f"{prefix}{name}/", (*parents, group))
    return names
