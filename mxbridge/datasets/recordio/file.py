"""Reads and writes the framing of a RecordIO file, and its index.

A file is frames end to end. A frame is the magic number, a word with a kind in its top 3 bits and
a length in the other 29, the bytes, and zeros up to a multiple of 4. MXNet's writer cuts a record
into several frames wherever it holds the magic number. Other writers don't, so records are found
by following lengths and never by searching. Each line of an index is a key and a byte offset.
"""

from __future__ import annotations

import array
import bisect
import contextlib
import itertools
import operator
import os
import struct
import tempfile
import warnings
import weakref
from typing import Any, ContextManager, Iterator, Sequence, TypeVar, Union

import numpy as np

FilePath = Union[str, "os.PathLike[str]"]
FilePaths = Union[FilePath, Sequence[FilePath]]
_Item = TypeVar("_Item")

#: An image record begins with the number of labels that follow, the label if none do, and two ids.
IMAGE_HEADER = struct.Struct("<IfQQ")
_MAGIC = 0xCED7230A
_MAGIC_BYTES = struct.pack("<I", _MAGIC)
_HEAD = struct.Struct("<II").unpack_from
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_KIND_SHIFT = 29
_LENGTH_MASK = (1 << _KIND_SHIFT) - 1
_ZEROS = [bytes(-length % 4) for length in range(4)]
# Up to these sizes of record, copying its bytes costs less than the system calls that would avoid
# the copy: when the record is read, and when it is stepped over.
_ONE_READ, _SMALL = 32 << 10, 16 << 10


class RecordSet(Sequence[_Item]):
    """What both readers share: one or more record files, whose rows are numbered end to end."""

    def __init__(self, path: FilePaths, index: FilePaths | None = None) -> None:
        paths = [path] if isinstance(path, (str, os.PathLike)) else list(path)
        indexes = [index] if isinstance(index, (str, os.PathLike)) else list(index or ())
        if not paths or len(indexes) not in (0, len(paths)) or isinstance(path, (set, bytes)):
            raise ValueError(
                "path must be a file name or a list of them, and index must name as many files "
                f"or be None, but they are {path!r} and {index!r}."
            )
        self._parts = [RecordPart(*pair) for pair in itertools.zip_longest(paths, indexes)]
        self._starts = [0, *itertools.accumulate(map(len, self._parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[_Item]:
        return map(self.__getitem__, range(len(self)))

    def close(self) -> None:
        """Close the files. Dropping the object, or leaving its ``with`` block, does so too."""
        for part in self._parts:
            part.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _locate(self, row: int, items: str) -> tuple[int, int]:
        """The number of the part that holds a row, and the row's number in that part."""
        if not hasattr(row, "__index__"):
            raise TypeError(f"{items} are chosen by their row number, not by {row!r}.")
        length = self._starts[-1]
        if not -length <= row < length:
            name = self._parts[0].path + " with its other parts" * (len(self._parts) > 1)
            raise IndexError(f"row {row} is out of range: {name} has {length} {items}.")
        row = operator.index(row) % length
        number = bisect.bisect(self._starts, row) - 1
        return number, row - self._starts[number]


class RecordFile(RecordSet[bytes], ContextManager["RecordFile"]):
    """The records of a RecordIO file, as a sequence of ``bytes``. It needs no MXNet.

    It is safe in threads and in forked or spawned processes. A damaged record raises
    ``ValueError``, with the file, the key and the offset.

    Parameters
    ----------
    path
        The ``.rec`` file, or a list of such files to read as one set.
    index
        The ``.idx`` file, whose lines give the order of the records, or a list of them. By default
        it is the one beside ``path``. If there is none, the records are found by walking the file.
    """

    def __getitem__(self, row: Any) -> Any:
        if len(self._parts) == 1:
            try:  # Locating the row would add a quarter to the time of a small record.
                return self._parts[0].read(row)
            except (TypeError, IndexError):
                pass
        if isinstance(row, slice):
            return [self[each] for each in range(len(self))[row]]
        number, row = self._locate(row, "records")
        return self._parts[number].read(row)


class RecordPart:
    """One open record file, with each row's key, offset and room, at 20 bytes a row."""

    def __init__(self, path: FilePath, index: FilePath | None) -> None:
        self.path = _absolute(path)
        self._open()
        if os.pread(self._descriptor, 4, 0) not in (_MAGIC_BYTES, b""):
            raise ValueError(
                f"{self.path} doesn't begin with RecordIO's magic number at offset 0, so it is "
                "damaged or of another kind. Pass the .rec file itself, uncompressed."
            )
        self._index = _absolute(index or os.path.splitext(self.path)[0] + ".idx")
        #: Each row's key, or -1 where the key is text. None if there is no index.
        self.keys: np.ndarray | None = None
        if index is None and not os.path.exists(self._index):
            self._offsets = self.walk()
        else:
            self.keys, self._offsets = _read_index(self._index)
            self._check_index()
        #: The bytes from each row's offset to the next offset in the file.
        self.rooms = _rooms(np.asarray(self._offsets), self._size)
        if self.keys is not None and len(self):
            self._frames(int(np.argmax(self._offsets)))  # A cut shows here, if anywhere.

    def __len__(self) -> int:
        return len(self._offsets)

    def read(self, row: int) -> bytes:
        """A row's record, checked to end where its frames say."""
        offset, room = self._offsets[row], self.rooms[row]
        if self._descriptor < 0:
            raise ValueError(f"{self.path} is closed.")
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
        return _MAGIC_BYTES.join([self._read(row, *frame) for frame in self._frames(row)])

    def peek(self, row: int) -> bytes:
        """The first bytes of a row's record, in one small read where it is a single frame."""
        data = os.pread(self._descriptor, 256, self._offsets[row]) if self._descriptor >= 0 else b""
        magic, length = _HEAD(data) if len(data) >= 8 else (0, 0)
        whole = magic == _MAGIC and length <= _LENGTH_MASK
        return data[8 : 8 + length] if whole else self.read(row)

    def place(self, row: int) -> str:
        """Where a row is, for an error. Without an index, a record's key is its number."""
        row = range(len(self))[row]
        key: object = row if self.keys is None else self.keys[row]
        if key == -1:
            lines = (line for _, block in _blocks(self._index) for line in block if line.strip())
            key = _fields(next(itertools.islice(lines, row, None)))[0]
        return f"key {key} at offset {self._offsets[row]} of {self.path}"

    def walk(self) -> array.array[int]:
        """The offsets of all records in the file, found by following their lengths."""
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
                f"can't read past key {row} at offset {offset} of {self.path}, which has "
                f"{self._size} bytes: the next record should begin at byte {position}. The file is "
                "cut or damaged. Copy it again, or pass an index that lists its sound records."
            )
        return offsets

    def close(self) -> None:
        self._descriptor = -1
        self._close()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_descriptor": -1, "_close": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._open()

    def _open(self) -> None:
        # Every read names its own offset, so threads and forks can share the descriptor.
        with open(self.path, "rb") as file:
            self._descriptor = os.dup(file.fileno())
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self._close.atexit = False
        self._size = os.fstat(self._descriptor).st_size

    def _frames(self, row: int) -> list[tuple[int, int]]:
        """Where each frame's bytes start, and their length. Checking them reads only a few."""
        position = self._offsets[row]
        limit = position + self.rooms[row]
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

    def _check_index(self) -> None:
        """Refuse an index that can't be this file's, and mend one that was joined with cat."""
        offsets = np.asarray(self._offsets)
        if self._size and not len(self):
            raise ValueError(
                f"the index {self._index} lists no records, but {self.path} has {self._size} "
                "bytes. Move the index away to have the records found without it."
            )
        outside = (offsets < 0) | (offsets >= self._size)
        if outside.any():
            raise self._damaged(int(outside.argmax()), f"the file has only {self._size} bytes")
        # The offsets of each joined part start again at 0, so some repeat and none reach the end.
        ordered = np.sort(offsets)
        if (ordered[1:] == ordered[:-1]).any() and (found := self.walk())[-1] > ordered[-1]:
            starts = np.maximum.accumulate(np.where(offsets, 0, np.resize(found, len(self))))
            if not np.array_equal(offsets + starts, found):
                raise ValueError(
                    f"the index {self._index} repeats offsets and leaves out the end of "
                    f"{self.path}, as if several indexes had been joined. Pass the parts as a "
                    "list, or move the index away to have the records found without it."
                )
            self._offsets = found

    def _damaged(self, row: int, problem: str) -> ValueError:
        return ValueError(
            f"can't read {self.place(row)}: {problem}. Either the file is cut or damaged, or it "
            "has another file's index. Copy both again, or take the key's line out of the index."
        )


class RecordWriter(ContextManager["RecordWriter"]):
    """Writes a RecordIO file and its index, byte for byte as MXNet does. It needs no MXNet.

    Both files appear only when the ``with`` block ends without an exception, or at :meth:`close`.

    Parameters
    ----------
    path
        The ``.rec`` file. The ``.idx`` file goes beside it. Neither may exist yet.
    """

    def __init__(self, path: FilePath) -> None:
        self._paths = _absolute(path), os.path.splitext(_absolute(path))[0] + ".idx"
        self._refuse_to_overwrite()
        folder, name = os.path.split(self._paths[0])
        if name.endswith(".idx") or not os.path.isdir(folder):
            raise ValueError(f"path must name a .rec file in an existing folder, but is {path}.")
        self._count = self._size = 0
        with contextlib.ExitStack() as stack:
            draft = stack.enter_context(tempfile.TemporaryDirectory(".partial", f"{name}.", folder))
            self._files = [stack.enter_context(open(f"{draft}/{n}", "wb", 1 << 16)) for n in "01"]
            self._discard = stack.pop_all().close

    def write(self, data: bytes, label: float | Sequence[float] | None = None) -> None:
        """Add a record under the next key: 0, 1 and so on.

        With a ``label``, which is a number or a sequence of numbers, ``data`` is an encoded image,
        and the record is an image record.
        """
        header = b"" if label is None else _image_header(label, self._count)
        record = b"".join([header, data])
        if len(record) > _LENGTH_MASK:
            raise ValueError(f"a record must be under 512 MiB, but has {len(record):,} bytes.")
        cuts = (np.frombuffer(record, "<u4", len(record) // 4) == _MAGIC).nonzero()[0].tolist()
        kinds = [_FIRST, *[_MIDDLE] * (len(cuts) - 1), _LAST] if cuts else [_WHOLE]
        try:
            self._files[1].write(b"%d\t%d\n" % (self._count, self._size))
            for kind, before, cut in zip(kinds, [-1, *cuts], [*cuts, len(record)]):
                piece = record[4 * before + 4 : 4 * cut]
                head = struct.pack("<II", _MAGIC, kind << _KIND_SHIFT | len(piece))
                self._size += sum(map(self._files[0].write, (head, piece, _ZEROS[len(piece) & 3])))
            self._count += 1
        except BaseException:  # Half of a record may be in the file, so it must never appear.
            self._discard()
            raise

    def close(self) -> None:
        """Finish both files, and give them their names."""
        try:
            if not self._files[0].closed:
                for file in self._files:
                    file.flush()
                os.fsync(self._files[1])  # After a power cut, a whole index exposes lost records.
                self._refuse_to_overwrite()
                # The records go first, since they are whole without their index.
                for file, path in zip(self._files, self._paths):
                    os.rename(file.name, path)
        finally:
            self._discard()

    def __exit__(self, error: object, *_: object) -> None:
        self._discard() if error else self.close()

    def _refuse_to_overwrite(self) -> None:
        for path in filter(os.path.lexists, self._paths):
            raise FileExistsError(f"{path} exists already. Remove it, or choose another name.")


def _image_header(label: float | Sequence[float], key: int) -> bytes:
    given = np.asarray(label)
    labels = given.astype("<f4") if given.dtype.kind in "biuf" else None
    if labels is None or (given.dtype.kind in "iu" and labels.tolist() != given.tolist()):
        raise ValueError(
            f"a label must be numbers that float32 can hold, but is {label!r}. "
            "Number the classes from 0 up to at most 16,777,216."
        )
    if labels.ndim:
        return IMAGE_HEADER.pack(labels.size, 0, key, 0) + labels.tobytes()
    return IMAGE_HEADER.pack(0, labels, key, 0)


def _absolute(path: FilePath) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _rooms(offsets: np.ndarray, size: int) -> array.array[int]:
    order = np.argsort(offsets)
    rooms = array.array("I", [0]) * len(offsets)
    after = np.array([size])
    # In blocks from the end, so that a large index needs no more arrays of its length.
    for start in reversed(range(0, len(order), 1 << 16)):
        rows = order[start : start + (1 << 16)]
        starts = offsets[rows]
        # Rows can share an offset, even across blocks, so the next offset is searched for.
        after = np.concatenate([starts, after])
        ends = after[after.searchsorted(starts, "right")]
        np.asarray(rooms)[rows] = np.minimum(ends - starts, 2**32 - 1)
        after = np.array([starts[0], ends[0]])
    return rooms


def _read_index(path: str) -> tuple[np.ndarray, array.array[int]]:
    """The key and the offset on each line that isn't blank."""
    keys, offsets = array.array("q"), array.array("q")
    for first, lines in _blocks(path):
        delimiter = "\t" if any("\t" in line for line in lines) else None
        with contextlib.suppress(ValueError, Warning), warnings.catch_warnings():
            warnings.simplefilter("error")  # NumPy 1 only warns when it reads 1.5 as 1.
            table = np.loadtxt(lines, np.int64, None, delimiter, usecols=(0, 1), ndmin=2)
            keys.frombytes(table[:, 0].tobytes())
            offsets.frombytes(table[:, 1].tobytes())
            continue
        for number, line in enumerate(lines, first):
            try:
                if fields := _fields(line):
                    key = fields[0]
                    keys.append(int(key) if key.isdecimal() and len(key) < 19 else -1)
                    offsets.append(int(fields[1]))
            except (ValueError, IndexError, OverflowError):
                raise ValueError(
                    f"line {number} of {path} is {line[:80]!r}, but each line of an index "
                    "must be a key, a tab and a byte offset, in UTF-8. Correct the line, or move "
                    "the index away to have the records found without it."
                ) from None
    return np.asarray(keys), offsets


def _blocks(path: str) -> Iterator[tuple[int, list[str]]]:
    """The file's lines, a block at a time, with the number of each block's first line."""
    first = 1
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        while text := file.read(1 << 18) + file.readline():
            lines = text.split("\n")
            yield first, lines
            first += len(lines) - 1


def _fields(line: str) -> list[str]:
    # A key may hold spaces, so spaces separate fields only where no tab does.
    fields = line.split("\t" if "\t" in line.strip() else None)
    return [field.strip() for field in fields if field.strip()]
