"""Checkpoints on the disk: each is whole or absent, and reading one runs no code that it names."""

from __future__ import annotations

import contextlib
import copy
import errno
import functools
import io
import json
import os
import pickle
import re
import shutil
import struct
import warnings
import weakref
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from typing import IO, Any, Callable, Iterator, Mapping, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray, sparse

VERSION = 2
SYMBOL, WEIGHTS, STATES = "model-symbol.json", "model-0000.params", "model-0000.states"
WORKERS, _CHECKSUMS, _SUMMARY = "workers.pickle", "checksums.json", "checkpoint.json"
#: In the order of deletion. The summary shows whose a checkpoint is, so the summary goes last.
_FILES = _CHECKSUMS, SYMBOL, WEIGHTS, STATES, WORKERS, _SUMMARY
_LOCK, _UNFINISHED = ".mxbridge-lock", ".mxbridge-unfinished"
#: A forked child closes these. A loader's worker may outlive a kill, and would keep the lock.
_LOCKS: weakref.WeakSet[IO[str]] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: [lock.close() for lock in _LOCKS])

_SCALARS = (bool, int, float, str, bytes, bytearray, type(None))
_SEQUENCES = (list, tuple, set, frozenset, deque)
_MAPPINGS = (dict, OrderedDict, Counter, defaultdict)
_BUILT_IN = {(kind.__module__, kind.__name__): kind for kind in _SCALARS + _SEQUENCES + _MAPPINGS}
_ARRAYS = {k.__name__: k for k in (NDArray, sparse.RowSparseNDArray, sparse.CSRNDArray)}
_ARRAYS["ndarray"] = mx.np.ndarray


class Checkpoint(NamedTuple):
    path: Path
    summary: dict[str, Any]
    files: dict[str, bytes]


class CheckpointFolder(contextlib.ExitStack):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        #: The summary of the newest checkpoint that is known to be whole.
        self._newest: dict[str, Any] = {}

    def open(self) -> Checkpoint | None:
        """Lock the folder, and read its newest whole checkpoint."""
        self._claim()
        faults: list[str] = []
        for *_, path in reversed(self.listing()):
            if isinstance(found := _read(path), Checkpoint):
                if faults:
                    warnings.warn(f"{'; '.join(faults)}. Going on from {path.name}.", stacklevel=2)
                self._newest = {**found.summary, "name": path.name}
                return found
            faults.append(f"{path} is damaged: {found}")
        if faults:
            raise ValueError(
                f"no checkpoint is whole: {'; '.join(faults)}. Restore one from a backup, or use "
                "an empty folder to start again."
            )
        return None

    def add(self, summary: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
        """Save. Of the job's earlier checkpoints, keep the last and the last finite one."""
        listing, unfinished = self.listing(), self.path / _UNFINISHED
        number = max((number for in_series, number, _ in listing if in_series), default=0) + 1
        while os.path.lexists(path := self.path / f"checkpoint-{number:06d}"):
            number += 1
        last = self._newest.get("name")
        finite = path.name if summary["finite"] else self._newest.get("last finite")
        summary = {"version": VERSION, "name": path.name, "last finite": finite, **summary}
        files = {**files, _SUMMARY: json.dumps(summary, indent=1).encode()}
        files[_CHECKSUMS] = json.dumps({name: zlib.crc32(files[name]) for name in files}).encode()
        try:
            unfinished.mkdir()
            for name, content in files.items():
                with open(unfinished / name, "wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
            _flush(unfinished)
            os.rename(unfinished, path)
            _flush(self.path)
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            advice = "Make room for three checkpoints there" if full else "Mend that"
            kept = f" to go on from {last}" if last else ""
            problem = f"{path} could not be written: {error.strerror}."
            raise OSError(error.errno, f"{problem} {advice}, and run again{kept}.") from error
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
        self._newest = summary
        for *_, old in listing:
            its = _summary(old)
            is_own = its.get("name") == old.name and its.get("seed") == summary["seed"]
            if is_own and old.name not in (last, finite) and not old.is_symlink():
                with contextlib.suppress(OSError):  # What a user has put inside stays.
                    for name in _FILES:
                        (old / name).unlink(missing_ok=True)
                    old.rmdir()

    def listing(self) -> list[tuple[bool, int, Path]]:
        """In rising priority: whether a checkpoint has its original name, its number, its path."""
        found = []
        for path in self.path.glob("checkpoint-*"):
            if match := re.fullmatch(r"checkpoint-([0-9]+)", path.name):
                # Format 1 saved no name.
                original = _summary(path).get("name", path.name[:17]) == path.name
                original &= len(match[1]) >= 6
                if any((path / name).exists() for name in (_FILES if original else [_CHECKSUMS])):
                    found.append((original, int(match[1]), path))
        return sorted(found)

    def _claim(self) -> None:
        """Take the lock, and try what a save will need of the file system."""
        import fcntl  # Windows has none, and the rest of Module must import there.

        step, unfinished = "writing there", self.path / _UNFINISHED
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            _LOCKS.add(lock := self.enter_context((self.path / _LOCK).open("a+")))
            step = "locking a file"
            # Unlike lockf's, this lock holds when the process opens and closes the file again.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            step = "writing there"
            lock.truncate(0)
            os.write(lock.fileno(), f"process {os.getpid()} on {os.uname().nodename}".encode())
            shutil.rmtree(unfinished, ignore_errors=True)
            (unfinished / "a").mkdir(parents=True)
            step = "renaming a folder"
            os.rename(unfinished / "a", unfinished / "b")
            shutil.rmtree(unfinished)
        except BlockingIOError:
            holder = (self.path / _LOCK).read_text()
            raise RuntimeError(
                f"{self.path} is in use by a job that is still running ({holder}). Wait for it to "
                "end, or give this job a checkpoint folder of its own."
            ) from None
        except OSError as error:
            problem = f"{self.path} can't hold checkpoints, since {step} fails: {error.strerror}."
            raise OSError(error.errno, f"{problem} Use a folder where that works.") from error


def _summary(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((path / _SUMMARY).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _read(path: Path) -> Checkpoint | str:
    """The checkpoint, or what is wrong with it."""
    summary = _summary(path)
    try:
        checksums = dict(json.loads((path / _CHECKSUMS).read_bytes()))
        files = {name: (path / name).read_bytes() for name in _FILES if name in checksums}
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except (ValueError, TypeError):
        return f"{_CHECKSUMS} can't be read"
    changed = [n for n in _FILES[1:] if zlib.crc32(files.get(n, b"")) != checksums.get(n)]
    if _SUMMARY not in changed and summary["version"] > VERSION:
        raise ValueError(
            f"{path} has format version {summary['version']}, but this mxbridge reads up to "
            f"version {VERSION}. Go on with the release that saved it, or a later one."
        )
    return f"{changed[0]} is not as it was written" if changed else Checkpoint(path, summary, files)


def _flush(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):  # Some file systems can't flush a folder.
        os.fsync(descriptor)
    os.close(descriptor)


def is_plain(value: Any) -> bool:
    """Whether :func:`loads` reads the value: a number, text, an array, or a container of those."""
    return all(
        item.dtype.kind in "biufcSU"
        if type(item) is np.ndarray or isinstance(item, np.generic)
        else type(item) in (*_SCALARS, *_ARRAYS.values()) or id(item) in map(id, _BUILT_IN.values())
        for item in _leaves(value)
    )


def mapped(value: Any, function: Callable[[Any], Any], kind: type = NDArray) -> Any:
    """A copy of the containers, in which the function has replaced each item of that kind."""
    return copy.deepcopy(value, {id(a): function(a) for a in _leaves(value) if isinstance(a, kind)})


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in _MAPPINGS:
        value = [*value, *value.values(), getattr(value, "default_factory", None)]
    if type(value) not in _SEQUENCES:
        return iter([value])
    return (leaf for item in value for leaf in _leaves(item))


def loads(content: bytes, device: mx.Context) -> Any:
    """Read a pickle of plain values. Arrays that were pickled on a GPU come to ``device``."""
    unbuilt = _PlainUnpickler(io.BytesIO(content)).load()
    return mapped(unbuilt, lambda array: array.build(device), _Pickled)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _BUILT_IN:
            return _BUILT_IN[module, name]
        if module.startswith("mxnet.") and name in _ARRAYS:
            return functools.partial(_Pickled, _ARRAYS[name])
        if module.startswith("numpy") and name in ("dtype", "scalar", "ndarray", "_reconstruct"):
            return functools.partial(_Pickled, name)
        raise ValueError(
            f"the checkpoint names {module}.{name}, and mxbridge runs no code that a file names. "
            "Start a new job from its weights, which mx.model.load_checkpoint reads."
        )


class _Pickled:
    """What a pickle says of an array. The arrays' own classes would accept raw addresses."""

    def __init__(self, kind: Any, *arguments: Any) -> None:
        self.kind, self.arguments = kind, arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def build(self, device: mx.Context) -> Any:
        if self.kind == "scalar":
            return np.frombuffer(self.arguments[1], self.arguments[0].build(device))[0]
        if self.kind == "dtype":
            return np.dtype(self.state[1] + self.arguments[0])
        if self.kind == "_reconstruct":
            _, shape, dtype, fortran, content = self.state
            flat = np.frombuffer(content, dtype.build(device))
            return flat.reshape(shape, order="F" if fortran else "C").copy()
        # The device follows a mark, the storage type, a sparse array's stored shape and the shape.
        raw, at = self.state["handle"], 8
        for _ in range(2 if raw[4] else 1):
            at += 4 + 8 * raw[at]
        if raw[at] == mx.Context.devstr2type["gpu"]:
            struct.pack_into("<ii", raw, at, device.device_typeid, device.device_id)
        (array := self.kind(None)).__setstate__({"handle": raw})
        return array
