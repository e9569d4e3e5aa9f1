"""A folder of checkpoints, each of which is whole or absent."""

from __future__ import annotations

import json
import os
import re
import shutil
import warnings
import zlib
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple

VERSION = 1
_SUMMARY, _CHECKSUMS, _UNFINISHED = "checkpoint.json", "checksums.json", "checkpoint-unfinished"
_NAME = re.compile(r"checkpoint-(\d+)")
#: The folders that this process has locked. A POSIX lock keeps out only other processes.
_LOCKED: set[Path] = set()


class Checkpoint(NamedTuple):
    path: Path
    summary: dict[str, Any]
    files: dict[str, bytes]


class Folder:
    def __init__(self, path: Any) -> None:
        self.path = Path(path).expanduser().resolve()
        #: The newest checkpoint that is known to be whole.
        self.newest: Path | None = None
        self._lock: Any = None

    def open(self) -> Checkpoint | None:
        """Lock the folder, and read its newest whole checkpoint."""
        self._take_lock()
        faults: list[str] = []
        for _, path in sorted(self._numbered(), reverse=True):
            try:
                found = _read(path)
            except _Damaged as fault:
                faults.append(f"{path} is damaged: {fault}")
                continue
            if faults:
                warnings.warn(f"{'; '.join(faults)}. Going on from {path.name}.", stacklevel=2)
            self.newest = path
            return found
        if faults:
            raise ValueError(
                f"no checkpoint is whole: {'; '.join(faults)}. Restore one from a backup, or use "
                "an empty folder to start again."
            )
        return None

    def add(self, summary: Mapping[str, Any], write: Callable[[Path], None]) -> None:
        """Have ``write`` fill a new checkpoint, and then delete all but it and the one before."""
        older, unfinished = dict(self._numbered()), self.path / _UNFINISHED
        path = self.path / f"checkpoint-{max(older, default=0) + 1:06d}"
        shutil.rmtree(unfinished, ignore_errors=True)
        try:
            unfinished.mkdir()
            write(unfinished)
            _write_json(unfinished / _SUMMARY, {"version": VERSION, **summary})
            checksums = {file.name: _checksum(file) for file in sorted(unfinished.iterdir())}
            _write_json(unfinished / _CHECKSUMS, checksums)
            for each in [*unfinished.iterdir(), unfinished]:
                _flush(each)
            unfinished.rename(path)
            _flush(self.path)
        except OSError as error:
            kept = f" to go on from {self.newest.name}" if self.newest else ""
            raise OSError(
                error.errno,
                f"{path} could not be written: {error.strerror or error}. Make room for three "
                f"checkpoints there, and run the job again{kept}.",
            ) from error
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
        for each in set(older.values()) - {self.newest}:
            shutil.rmtree(each, ignore_errors=True)
        self.newest = path

    def is_empty(self) -> bool:
        return not (self.path.is_dir() and self._numbered())

    def close(self) -> None:
        if self._lock is not None:
            self._lock.close()
            self._lock = None
            _LOCKED.discard(self.path)

    def _numbered(self) -> list[tuple[int, Path]]:
        # Other libraries use such names too, and what they wrote must not be deleted.
        matches = ((_NAME.fullmatch(path.name), path) for path in self.path.iterdir())
        return [(int(match[1]), path) for match, path in matches if match and _is_ours(path)]

    def _take_lock(self) -> None:
        import fcntl  # Windows has none, and the rest of Module must import there.

        self.path.mkdir(parents=True, exist_ok=True)
        if self.path in _LOCKED:
            raise self._in_use(f"process {os.getpid()}, this one")
        lock = (self.path / "lock").open("a+")
        try:
            # Unlike flock, this isn't inherited by a loader's workers, which may outlive a kill.
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            with lock:
                lock.seek(0)
                raise self._in_use(lock.read() or "another process") from None
        self._lock = lock
        _LOCKED.add(self.path)
        lock.truncate(0)
        os.write(lock.fileno(), f"process {os.getpid()} on {os.uname().nodename}".encode())

    def _in_use(self, holder: str) -> RuntimeError:
        return RuntimeError(
            f"{self.path} is in use by a job that is still running ({holder}). Wait for it to end, "
            "or give this job a checkpoint folder of its own."
        )


class _Damaged(Exception):
    pass


def _is_ours(path: Path) -> bool:
    return (path / _SUMMARY).exists() or (path / _CHECKSUMS).exists()


def _read(path: Path) -> Checkpoint:
    try:
        checksums = dict(json.loads((path / _CHECKSUMS).read_bytes()))
        files = {name: (path / name).read_bytes() for name in checksums}
        for name, content in files.items():
            if zlib.crc32(content) != checksums[name]:
                raise _Damaged(f"{name} is not as it was written")
        summary = json.loads(files[_SUMMARY])
    except FileNotFoundError as error:
        raise _Damaged(f"{Path(error.filename).name} is missing") from None
    except (ValueError, TypeError, KeyError):
        raise _Damaged(f"{_CHECKSUMS} can't be read") from None
    if summary["version"] > VERSION:
        raise ValueError(
            f"{path} has format version {summary['version']}, but this mxbridge reads up to "
            f"version {VERSION}. Go on with the release that saved it, or a later one."
        )
    return Checkpoint(path, summary, files)


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n")


def _checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            total = zlib.crc32(block, total)
    return total


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
