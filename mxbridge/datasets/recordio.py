"""Reads and writes MXNet's RecordIO files, their indexes and their image records, without MXNet.

A file is frames end to end. A frame is the magic number, a word with a kind in its top 3 bits and
a length in the other 29, the bytes, and zeros up to a multiple of 4. MXNet's writer cuts a record
into several frames wherever it holds the magic number. Other writers don't, so records are found
by following lengths and never by searching. Each line of an index is a key and a byte offset.
"""

from __future__ import annotations

import array
import bisect
import contextlib
import copy
import functools
import io
import itertools
import operator
import os
import re
import struct
import sys
import tempfile
import warnings
from typing import Any, Callable, ContextManager, Iterator, Sequence, TypeVar, Union

import numpy as np

from .decode import decode

FilePath = Union[str, "os.PathLike[str]"]
FilePaths = Union[FilePath, Sequence[FilePath]]
Label = Union[float, np.ndarray]
_Item = TypeVar("_Item")

#: An image record begins with the number of labels that follow, the label if none do, and two ids.
_IMAGE_HEADER = struct.Struct("<IfQQ")
# The size of a frame that holds a header, two labels and no image.
_IMAGELESS_FRAME = 8 + _IMAGE_HEADER.size + 8
_MAGIC = 0xCED7230A
_MAGIC_BYTES = struct.pack("<I", _MAGIC)
_HEAD = struct.Struct("<II").unpack_from
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_KIND_SHIFT = 29
_LENGTH_MASK = (1 << _KIND_SHIFT) - 1
_ZEROS = [bytes(-length % 4) for length in range(4)]
# Up to these sizes, copying a record's bytes costs less than the system calls that avoid the copy:
# when the record is read, and when it is stepped over.
_ONE_READ, _SMALL = 32 << 10, 16 << 10
_WITHOUT_INDEX = "move the index away to have the records found without it."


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
            part.file.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _locate(self, row: int, items: str) -> tuple[RecordPart, int]:
        """The part that holds a row, and the row's number in that part."""
        if not hasattr(row, "__index__"):
            raise TypeError(f"{items} are chosen by their row number, not by {row!r}.")
        if not -(length := len(self)) <= row < length:
            name = self._parts[0].path + " with its other parts" * (len(self._parts) > 1)
            raise IndexError(f"row {row} is out of range: {name} has {length} {items}.")
        row = operator.index(row) % length
        number = bisect.bisect(self._starts, row) - 1
        return self._parts[number], row - self._starts[number]


class RecordFile(RecordSet[bytes], ContextManager["RecordFile"]):
    """The records of a RecordIO file, as a sequence of ``bytes``. It needs no MXNet.

    It is safe in threads and in forked or spawned processes. A damaged record raises
    ``ValueError``, with the file, the key and the offset.

    :param path: The ``.rec`` file, or a list of such files to read as one set.
    :param index: The ``.idx`` file, whose lines give the order of the records, or a list of them.
        By default it is the one beside ``path``. If there is none, the records are found by walking
        the file.
    """

    def __getitem__(self, row: Any) -> Any:
        if type(row) is int and 0 <= row < self._starts[1]:
            return self._parts[0].read(row)  # Locating adds a quarter to a small record's time.
        if isinstance(row, slice):
            return [self[each] for each in range(len(self))[row]]
        return RecordPart.read(*self._locate(row, "records"))


class ImageRecords(RecordSet[Any], ContextManager["ImageRecords"]):
    """The samples of an image RecordIO file, as ``(image, label)`` pairs. It needs no MXNet.

    An image is an RGB ``uint8`` NumPy array of shape (height, width, 3). A label is a ``float``,
    or a ``float32`` array if the record has one. In an insightface set, only the images are
    samples, and a label is the class, as an ``int``.

    :param transform: A function of the image. A Gluon transform is given an NDArray, and any other
        the NumPy array.
    :param flag: 1 for RGB, or 0 for grey images of shape (height, width, 1).

    ``path`` and ``index`` are as for :class:`RecordFile`.
    """

    def __init__(
        self,
        path: FilePaths,
        index: FilePaths | None = None,
        *,
        transform: Callable[[Any], Any] | None = None,
        flag: int = 1,
    ) -> None:
        if flag not in (0, 1):
            raise ValueError(f"flag must be 1 for RGB or 0 for grey, but is {flag!r}.")
        super().__init__(path, index)
        self._transforms = [] if transform is None else [transform]
        self._flag = flag
        #: The parts that are insightface sets.
        self._faces = set(filter(_keep_faces, self._parts))
        self._starts = [0, *itertools.accumulate(map(len, self._parts))]

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[each] for each in range(len(self))[row]]
        encoded, label = self._read(row)
        image: object = self._decode(row, encoded)
        for transform in self._transforms:
            image = transform(_for_gluon(transform, image))
        return image, label

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """Every sample's label, read without its image. Ragged labels give an array of objects."""
        labels = [self._read(row, whole=False)[1] for row in range(len(self))]
        return np.array(labels, object if len(set(map(np.shape, labels))) > 1 else None)

    def transform_first(self, fn: Callable[[Any], Any]) -> ImageRecords:
        """The same samples with one more transform of the image, as for a Gluon dataset."""
        other = copy.copy(self)
        other._transforms = [*self._transforms, fn]
        return other

    def _read(self, row: int, whole: bool = True) -> tuple[memoryview, Label]:
        """A sample's encoded image, or only its first bytes, and its label."""
        part, row = self._locate(row, "images")
        for read in [part.read] if whole else [part.peek, part.read]:
            if (found := split(read(row))) and found[0]:
                return (found[0], int(np.ravel(found[1])[0])) if part in self._faces else found
        raise ValueError(
            f"{part.place(row)} holds no image after an image record's header. "
            "If the file holds other data, read its bytes with RecordFile."
        )

    def _decode(self, row: int, encoded: memoryview) -> np.ndarray:
        try:
            return decode(encoded, self._flag)
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # Each library has errors of its own.
            place = RecordPart.place(*self._locate(row, "images"))
            raise ValueError(
                f"can't decode the image of {place}: {error}. Pack it again, or take its line out "
                "of the index. RecordFile gives the bytes as they are."
            ) from error


def _keep_faces(part: RecordPart) -> bool:
    """Return whether a part is an insightface set, and if so, drop its rows that are no images.

    In such a set, key 0 has no image, and the label [N, M]. Keys 1 to N - 1 are images, and keys N
    to M - 1 are identities, which also have two labels and no image.
    """

    def bounds(row: int) -> np.ndarray | None:
        found = split(part.peek(row))
        return np.asarray(found[1]) if found and not found[0] and np.size(found[1]) == 2 else None

    faces = np.asarray(part.rooms) != _IMAGELESS_FRAME
    # Without an index, a record's id stands for its key.
    by_id = (row for row in np.flatnonzero(~faces) if part.peek(row)[8:16] == bytes(8))
    headers = map(bounds, itertools.chain(np.flatnonzero(part.keys == 0)[:1], by_id))
    if (ends := next((found for found in headers if found is not None), None)) is None:
        return False
    # Before a record that the index skips, the room says nothing. Above 2**24, N is rounded.
    unsure = (part.keys <= 0) | (part.keys >= float(ends[0] - np.spacing(ends[0])))
    for row in np.flatnonzero(faces & unsure):
        faces[row] = bounds(row) is None
    part.keys, part.offsets = part.keys[faces], part.offsets[faces]
    part.rooms = array.array("I", np.asarray(part.rooms)[faces].tobytes())
    return True


def split(record: bytes) -> tuple[memoryview, Label] | None:
    """A record's encoded image and its label; None if it is too short for what its header says."""
    if len(record) < _IMAGE_HEADER.size:
        return None
    count, label, _, _ = _IMAGE_HEADER.unpack_from(record)
    start = _IMAGE_HEADER.size + 4 * count
    if start > len(record):
        return None
    if count:
        label = np.frombuffer(record, "<f4", count, _IMAGE_HEADER.size).copy()
    return memoryview(record)[start:], label


def _for_gluon(transform: object, image: object) -> object:
    # Whoever made a Gluon transform has imported MXNet already.
    mx = sys.modules.get("mxnet")
    if mx is None or not isinstance(transform, mx.gluon.Block) or type(image) is not np.ndarray:
        return image
    return (mx.np if mx.util.is_np_array() else mx.nd).array(image, dtype=image.dtype)


class _SharedFile(io.FileIO):
    """A file that a pickle opens again. Threads and forks share it, by reading with ``pread``."""

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[object]]:
        return _SharedFile, (self.name,)

    def __del__(self) -> None:  # Without a ResourceWarning, since a reader needn't be closed.
        self.close()


class RecordPart:
    """One open record file, with each row's key, offset and room, at 20 bytes a row."""

    def __init__(self, path: FilePath, index: FilePath | None) -> None:
        self.path = _absolute(path)
        self.file = _SharedFile(self.path)
        self._size = os.fstat(self.file.fileno()).st_size
        if self.file.read(4) not in (_MAGIC_BYTES, b""):
            raise ValueError(
                f"{self.path} doesn't begin with RecordIO's magic number at offset 0, so it is "
                "damaged or of another kind. Pass the .rec file itself, uncompressed."
            )
        self._index = _absolute(index or os.path.splitext(self.path)[0] + ".idx")
        if index is None and not os.path.exists(self._index):
            self.offsets = self._walk()
            #: Each row's key, or -1 where the key is text. Without an index, it is the row.
            self.keys, ends = np.arange(len(self)), np.concatenate([self.offsets, [self._size]])
        else:
            self.keys, self.offsets = _read_index(self._index).T
            ends = self._check_index()
        #: The bytes from each row's offset to the next offset in the file.
        self.rooms = _rooms(self.offsets, ends)
        if len(self):
            self._frames(int((self.offsets == ends[-2]).argmax()))  # A cut shows here, if anywhere.

    def __len__(self) -> int:
        return len(self.offsets)

    def read(self, row: int) -> bytes:
        """A row's record, checked to end where its frames say."""
        room, start, descriptor = self.rooms[row], self.offsets.item(row), self.file.fileno()
        # The usual record is one frame that fills its room exactly.
        if 8 <= room <= _ONE_READ and len(data := os.pread(descriptor, room, start)) == room:
            magic, length = _HEAD(data)
            if magic == _MAGIC and length <= room - 8 and data[8 + length :] == _ZEROS[length & 3]:
                return data[8 : 8 + length]
        return _MAGIC_BYTES.join([self._read(row, *frame) for frame in self._frames(row)])

    def peek(self, row: int) -> bytes:
        """The first bytes of a row's record, in one small read where it is a single frame."""
        data = self._read(row, self.offsets.item(row), max(8, min(self.rooms[row], 256)))
        magic, length = _HEAD(data)
        whole = magic == _MAGIC and length <= _LENGTH_MASK
        return data[8 : 8 + length] if whole else self.read(row)

    def place(self, row: int) -> str:
        """Where a row is, for an error."""
        key = self.keys[row]
        if key == -1:
            key = next(itertools.islice(_lines(self._index), row % len(self), None))[1][0]
        return f"key {key} at offset {self.offsets[row]} of {self.path}"

    def _walk(self) -> np.ndarray:
        """The offsets of all records in the file, found by following their lengths."""
        offsets, position, inside, descriptor = array.array("q"), 0, False, self.file.fileno()
        size = 8  # Small records are read in bulk, and large ones are stepped over.
        while (block := os.pread(descriptor, size, position).ljust(8)).startswith(_MAGIC_BYTES):
            at, last = 0, len(block) - 8
            while at <= last:
                magic, word = _HEAD(block, at)
                if magic != _MAGIC:
                    break
                if not inside:
                    offsets.append(position + at)
                if inside or word > _LENGTH_MASK:
                    inside, word = word >> _KIND_SHIFT in (_FIRST, _MIDDLE), word & _LENGTH_MASK
                at += word + 11 & ~3
            position, size = position + at, 128 << 10 if word < _SMALL else 8
        if position != self._size or inside:
            raise ValueError(
                f"can't read past key {len(offsets) - 1} at offset {offsets[-1]} of {self.path}: "
                "it is cut or damaged. Copy it again, or pass an index of its sound records."
            )
        return np.asarray(offsets)

    def _frames(self, row: int) -> list[tuple[int, int]]:
        """Where each frame's bytes start, and their length. Checking them reads only a few."""
        position = self.offsets.item(row)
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
        if len(data := os.pread(self.file.fileno(), length, start)) < length:
            raise self._damaged(row, "the file ends inside it")
        return data

    def _check_index(self) -> np.ndarray:
        """Refuse another file's index, and mend a joined one. Return the sorted offsets and end."""
        offsets = self.offsets
        if self._size and not len(self):
            raise ValueError(f"{self._index} lists no records. Restore it, or {_WITHOUT_INDEX}")
        if (outside := (offsets < 0) | (offsets >= self._size)).any():
            raise self._damaged(int(outside.argmax()), f"the file has only {self._size} bytes")
        # The offsets of each joined part start again at 0, so some repeat and none reach the end.
        (ends := np.concatenate([offsets, [self._size]])).sort()
        if (ends[1:] == ends[:-1]).any() and (found := self._walk())[-1] > ends[-2]:
            starts = np.maximum.accumulate(np.where(offsets, 0, np.resize(found, len(self))))
            if np.array_equal(offsets + starts, found):
                offsets[:] = ends[:-1] = found
            # A subset may repeat lines too, but among records of one size it looks the same.
            elif not np.isin(offsets, found).all() or not np.diff(found, 2).any():
                raise ValueError(
                    f"{self._index} repeats offsets and omits the last record, as if several "
                    f"indexes had been joined. Pass the parts as a list, or {_WITHOUT_INDEX}"
                )
        return ends

    def _damaged(self, row: int, problem: str) -> ValueError:
        return ValueError(
            f"can't read {self.place(row)}: {problem}. Either the file is cut or damaged, or it "
            "has another file's index. Copy both again, or take the key's line out of the index."
        )


class RecordWriter(ContextManager["RecordWriter"]):
    """Writes a RecordIO file and its index, byte for byte as MXNet does. It needs no MXNet.

    Both files appear only when the ``with`` block ends without an exception, or at :meth:`close`.

    :param path: The ``.rec`` file. The ``.idx`` file goes beside it. Neither may exist yet.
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
        return _IMAGE_HEADER.pack(labels.size, 0, key, 0) + labels.tobytes()
    return _IMAGE_HEADER.pack(0, labels, key, 0)


def _absolute(path: FilePath) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _rooms(offsets: np.ndarray, ends: np.ndarray) -> array.array[int]:
    rooms, block = array.array("I", [0]) * len(offsets), max(1 << 16, len(offsets) // 32)
    # In blocks, to need no further array of the index's length. Sorted rows are found faster.
    for start in range(0, len(offsets), block):
        rows = start + offsets[start : start + block].argsort()
        found = ends[ends.searchsorted(offsets[rows], "right")] - offsets[rows]
        np.asarray(rooms)[rows] = np.minimum(found, 2**32 - 1)
    return rooms


def _read_index(path: str) -> np.ndarray:
    """A table of the key and the offset on each line that isn't blank."""
    table = array.array("q")
    with open(path) as file, contextlib.suppress(ValueError, Warning), warnings.catch_warnings():
        warnings.simplefilter("error")  # NumPy 1 only warns when it reads 1.5 as 1.
        while lines := file.readlines(1 << 18):
            table.frombytes(np.loadtxt(lines, np.int64, None, "\t", usecols=(0, 1)).tobytes())
        return np.asarray(table).reshape(-1, 2)
    del table[:]  # The index isn't plain numbers and tabs, so start again line by line.
    for number, (key, *rest) in _lines(path):
        try:
            table.extend([int(key) if key.isdecimal() and len(key) < 19 else -1, int(rest[0])])
        except (ValueError, IndexError, OverflowError):
            raise ValueError(
                f"line {number} of {path} is {' '.join([key, *rest])[:80]!r}, but must be a key, "
                f"a tab and a byte offset, in UTF-8. Correct the line, or {_WITHOUT_INDEX}"
            ) from None
    return np.asarray(table).reshape(-1, 2)


def _lines(path: str) -> Iterator[tuple[int, list[str]]]:
    """The number and the fields of each line that isn't blank."""
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(map(str.strip, file), 1):
            if line:  # A key may hold spaces, so spaces separate fields only where no tab does.
                yield number, re.split(r"\s*\t\s*", line) if "\t" in line else line.split()
