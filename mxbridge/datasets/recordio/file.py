"""The framing of a RecordIO file, and its index.

A file is frames end to end. A frame is the magic number, a word with a kind in its top 3 bits and
a length in the other 29, the bytes, and zeros up to a multiple of 4. MXNet's writer cuts a record
into several frames wherever it holds the magic number. Other writers don't, so records are found
by following lengths and never by searching.
"""

from __future__ import annotations

import array
import operator
import os
import re
import struct
import warnings
import weakref
from typing import Any, Iterator, Sequence

import numpy as np

_MAGIC = 0xCED7230A
_MAGIC_BYTES = struct.pack("<I", _MAGIC)
_HEAD = struct.Struct("<II").unpack_from
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_KIND_SHIFT = 29
_LENGTH_MASK = (1 << _KIND_SHIFT) - 1
_ZEROS = [bytes(-length % 4) for length in range(4)]
# Up to these sizes of record, copying its bytes costs less than the system calls that would avoid
# it: when it is read, and when it is stepped over.
_ONE_READ, _SMALL = 32 << 10, 16 << 10
_INTEGER = re.compile(r"[+-]?[0-9]{1,18}").fullmatch
_BLOCK = 1 << 18


class RecordFile(Sequence[bytes]):
    """The records of a RecordIO file, as a sequence of ``bytes``. It needs no MXNet.

    It is safe in threads and in forked or spawned processes. A damaged record raises
    ``ValueError``, with the file, the key and the offset.

    Parameters
    ----------
    path
        The ``.rec`` file.
    index
        Its ``.idx`` file, whose lines give the order of the records. By default this is the one
        beside ``path``. If there is none, the records are found by walking the file.
    """

    def __init__(
        self, path: str | os.PathLike[str], index: str | os.PathLike[str] | None = None
    ) -> None:
        self._path = os.path.abspath(os.path.expanduser(path))
        self._open()
        if os.pread(self._descriptor, 4, 0) not in (_MAGIC_BYTES, b""):
            raise ValueError(
                f"{self._path} doesn't begin with RecordIO's magic number at offset 0, so it is "
                "damaged or of another kind. Pass the .rec file itself, uncompressed."
            )
        beside = os.path.splitext(self._path)[0] + ".idx"
        if index is None and not os.path.exists(beside):
            self._index, self._offsets = None, self._walk()
        else:
            self._index = _RecordIndex(os.path.abspath(os.path.expanduser(index or beside)))
            self._offsets = self._index.offsets
            self._check_index(self._index)
        #: The bytes from each row's offset to the next offset in the file.
        self._rooms = _rooms(self._offsets, self._size)
        if self._index is not None and len(self):
            self._frames(int(self._offsets.argmax()))  # A cut shows here, if anywhere.

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, row: Any) -> Any:
        try:
            offset, room = self._offsets.item(operator.index(row)), self._rooms.item(row)
        except (TypeError, IndexError, OverflowError):
            return self._select(row)
        if self._descriptor < 0:
            raise ValueError(f"{self._path} is closed.")
        # The usual record is one frame that fills its room exactly.
        small = room <= _ONE_READ
        data = os.pread(self._descriptor, room if small else 8, offset)
        magic, length = _HEAD(data) if len(data) >= 8 else (0, 0)
        if magic == _MAGIC and (length + 11) & ~3 == room and length <= _LENGTH_MASK:
            zeros = _ZEROS[length & 3]
            if small:
                record, ending = data[8 : 8 + length], data[8 + length :]
            else:
                record = os.pread(self._descriptor, length, offset + 8)
                ending = zeros and os.pread(self._descriptor, len(zeros), offset + 8 + length)
            if ending == zeros and len(record) == length:
                return record
        parts = [self._read(row, start, length) for start, length in self._frames(row)]
        return _MAGIC_BYTES.join(parts)

    def __iter__(self) -> Iterator[bytes]:
        return map(self.__getitem__, range(len(self)))

    def close(self) -> None:
        """Close the file. Dropping the object, or leaving its ``with`` block, does so too."""
        self._descriptor = -1
        self._close()

    def __enter__(self) -> RecordFile:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_descriptor": -1, "_close": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def _open(self) -> None:
        # Every read names its own offset, so threads and forks can share the descriptor.
        with open(self._path, "rb") as file:
            self._descriptor = os.dup(file.fileno())
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self._close.atexit = False
        self._size = os.fstat(self._descriptor).st_size

    def _select(self, rows: Any) -> list[bytes]:
        if isinstance(rows, slice):
            return [self[row] for row in range(len(self))[rows]]
        if not hasattr(rows, "__index__"):
            raise TypeError(f"records are chosen by their row number, not by {rows!r}.")
        raise IndexError(f"row {rows} is out of range: {self._path} has {len(self)} records.")

    def _frames(self, row: int) -> list[tuple[int, int]]:
        """Where each part of a record starts, and its length. Nothing large is read to check it."""
        position = self._offsets.item(row)
        limit = position + self._rooms.item(row)
        frames: list[tuple[int, int]] = []
        kind = _FIRST
        while kind in (_FIRST, _MIDDLE):
            magic, word = _HEAD(self._read(row, position, 8))
            kind, length = word >> _KIND_SHIFT, word & _LENGTH_MASK
            if magic != _MAGIC or kind not in ((_MIDDLE, _LAST) if frames else (_WHOLE, _FIRST)):
                raise self._damaged(row, f"the frame at byte {position} has no valid header")
            frames.append((position + 8, length))
            zeros = _ZEROS[length & 3]
            position += 8 + length + len(zeros)
            if position > limit:
                beyond = "the end of the file" if position > self._size else "the next record"
                raise self._damaged(row, f"its length, {length}, reaches past {beyond}")
            # An index may skip records, so only the next frame can show that a length is too small.
            ending = zeros if position == limit else zeros + _MAGIC_BYTES
            if ending and self._read(row, position - len(zeros), len(ending)) != ending:
                raise self._damaged(row, f"it doesn't end where its length, {length}, says")
        return frames

    def _read(self, row: int, start: int, length: int) -> bytes:
        data = os.pread(self._descriptor, length, start)
        if len(data) < length:
            raise self._damaged(row, "the file ends inside it")
        return data

    def _walk(self) -> np.ndarray:
        offsets = array.array("q")
        position, word, inside = 0, _LENGTH_MASK, False
        while position < self._size or inside:
            # Small records are read in bulk, and large ones are stepped over.
            block = os.pread(self._descriptor, 128 << 10 if word < _SMALL else 8, position)
            at, last = 0, len(block) - 8
            while at <= last:
                magic, word = _HEAD(block, at)
                if magic != _MAGIC:
                    break
                if not inside:
                    offsets.append(position + at)
                if inside or word > _LENGTH_MASK:
                    inside = word >> _KIND_SHIFT in (_FIRST, _MIDDLE)
                    word &= _LENGTH_MASK
                at += (word + 11) & ~3
            if not at:
                break
            position += at
        if position != self._size or inside:
            row, offset = (len(offsets) - 1, offsets[-1]) if offsets else (0, 0)
            raise ValueError(
                f"can't read past key {row} at offset {offset} of {self._path}, which has "
                f"{self._size} bytes: the next record should begin at byte {position}. The file is "
                "cut or damaged. Copy it again, or pass an index that lists its sound records."
            )
        return np.frombuffer(offsets, np.int64)

    def _check_index(self, index: _RecordIndex) -> None:
        if self._size and not len(self):
            raise ValueError(
                f"the index {index.path} lists no records, but {self._path} has {self._size} "
                "bytes. Move the index away to have the records found without it."
            )
        outside = (self._offsets < 0) | (self._offsets >= self._size)
        if outside.any():
            raise self._damaged(int(outside.argmax()), f"the file has only {self._size} bytes")

    def _place(self, row: int) -> str:
        """Where a row is, for an error. Without an index, a record's key is its number."""
        row = range(len(self))[row]
        key = row if self._index is None else self._index.names([row])[0]
        return f"key {key} at offset {self._offsets[row]} of {self._path}"

    def _damaged(self, row: int, problem: str) -> ValueError:
        advice = "The file is cut or damaged: copy it again."
        if self._index is not None:
            advice = (
                f"Either the file is cut or damaged, or {self._index.path} is another file's "
                "index. Copy both again, or take the key's line out of the index."
            )
        return ValueError(f"can't read {self._place(row)}: {problem}. {advice}")


def _rooms(offsets: np.ndarray, size: int) -> np.ndarray:
    order = np.argsort(offsets)
    rooms = np.empty(len(offsets), np.uint32)
    after = np.array([size])
    # In blocks from the end, so that a large index needs no more arrays of its length.
    for start in reversed(range(0, len(order), 1 << 16)):
        rows = order[start : start + (1 << 16)]
        starts = offsets[rows]
        # Rows can share an offset, even across blocks, so the next one is searched for.
        after = np.concatenate([starts, after])
        ends = after[after.searchsorted(starts, "right")]
        rooms[rows] = np.minimum(ends - starts, 2**32 - 1)
        after = np.array([starts[0], ends[0]])
    return rooms


class _RecordIndex:
    """Each row's key and offset, at 16 bytes a row. Row i is the i-th line that isn't blank.

    A key that isn't an integer is held as a negative hash. Its text stays in the file.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        keys, offsets = array.array("q"), array.array("q")
        for first, lines in _blocks(path):
            table = self._parse(first, lines)
            keys.frombytes(table[:, 0].tobytes())
            offsets.frombytes(table[:, 1].tobytes())
        self.keys, self.offsets = np.frombuffer(keys, np.int64), np.frombuffer(offsets, np.int64)
        self._resolve_repeats()

    def names(self, rows: list[int]) -> list[str]:
        """The keys of these rows, as text."""
        names = {row: str(self.keys[row]) for row in rows}
        hashed = {row for row in rows if self.keys[row] < 0}
        lines = (line for _, block in _blocks(self.path) for line in block if line.strip())
        for row, line in zip(range(max(hashed, default=-1) + 1), lines):
            if row in hashed:
                names[row] = _fields(line)[0].strip()
        return [names[row] for row in rows]

    def _parse(self, first: int, lines: list[str]) -> np.ndarray:
        delimiter = "\t" if any("\t" in line for line in lines) else None
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")  # NumPy 1 only warns when it reads 1.5 as 1.
                return np.loadtxt(lines, np.int64, None, delimiter, usecols=(0, 1), ndmin=2)
        except (ValueError, Warning):
            pass
        numbers = array.array("q")
        for number, line in enumerate(lines, first):
            if not line.strip():
                continue
            try:
                key, offset = map(str.strip, _fields(line)[:2])
                numbers.extend((int(key) if _INTEGER(key) else ~abs(hash(key)), int(offset)))
            except (ValueError, OverflowError):
                raise ValueError(
                    f"line {number} of {self.path} is {line[:80]!r}, but each line of an index "
                    "must be a key, a tab and a byte offset, in UTF-8. Correct the line, or move "
                    "the index away to have the records found without it."
                ) from None
        return np.frombuffer(numbers, np.int64).reshape(-1, 2)

    def _resolve_repeats(self) -> None:
        """Give every row of a repeated key that key's last offset, as Gluon does."""
        ordered = np.sort(self.keys)
        repeated = ordered[1:][ordered[1:] == ordered[:-1]]
        del ordered
        if not repeated.size:
            return
        rows = np.flatnonzero(np.isin(self.keys, repeated))
        names, before = self.names(rows.tolist()), self.offsets[rows]
        last = dict(zip(names, before))
        self.offsets[rows] = [last[name] for name in names]
        hidden = np.flatnonzero(self.offsets[rows] != before)
        if hidden.size:
            warnings.warn(
                f"{self.path} repeats keys, such as {names[hidden[0]]}. As in Gluon, such a key "
                f"always gives its last record, which hides {hidden.size} of the records. Give "
                "each line a key of its own to read them all.",
                stacklevel=4,
            )


def _blocks(path: str) -> Iterator[tuple[int, list[str]]]:
    """The file's lines, a block at a time, with the number of each block's first line."""
    first = 1
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        while text := file.read(_BLOCK) + file.readline():
            lines = text.split("\n")
            yield first, lines
            first += len(lines) - 1


def _fields(line: str) -> list[str]:
    # A key may hold spaces, so they separate fields only where no tab does.
    line = line.strip()
    return list(filter(None, line.split("\t"))) if "\t" in line else line.split()
