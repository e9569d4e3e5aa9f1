"""Image records: a header, perhaps an array of labels, and then an encoded image."""

from __future__ import annotations

import copy
import os
import struct
import sys
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from .decode import decode
from .file import RecordFile

# The number of labels that follow, the label if none do, and two ids.
_HEADER = struct.Struct("<IfQQ")
# The size of a frame that holds a header, two labels and no image.
_IMAGELESS_FRAME = 8 + _HEADER.size + 8


class ImageRecords(Sequence[Any]):
    """The samples of an image RecordIO file, as ``(image, label)`` pairs. It needs no MXNet.

    An image is an RGB ``uint8`` NumPy array of shape (height, width, 3). A label is a ``float``,
    or a ``float32`` array if the record has one. In an insightface set, only the images are
    samples, and a label is the class, as an ``int``.

    Parameters
    ----------
    path, index
        As for :class:`RecordFile`.
    transform
        A function of the image. A Gluon transform is given an NDArray, and any other the NumPy
        array.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        index: str | os.PathLike[str] | None = None,
        *,
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        self._file = RecordFile(path, index)
        self._transforms = [] if transform is None else [transform]
        faces = self._find_faces()
        self._has_classes = faces is not None
        #: The file's row for each sample.
        self._rows = range(len(self._file)) if faces is None else np.flatnonzero(faces)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[each] for each in range(len(self))[row]]
        encoded, label = self._read(row)
        image = self._decode(row, encoded)
        for transform in self._transforms:
            image = transform(_for_gluon(transform, image))
        return image, label

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def transform_first(self, fn: Callable[[Any], Any]) -> ImageRecords:
        """The same samples with one more transform of the image, as for a Gluon dataset."""
        other = copy.copy(self)
        other._transforms = [*self._transforms, fn]
        return other

    def close(self) -> None:
        """Close the file. Dropping the object, or leaving its ``with`` block, does so too."""
        self._file.close()

    def __enter__(self) -> ImageRecords:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, row: int) -> tuple[memoryview, Any]:
        """A sample's encoded image and its label."""
        if not -len(self) <= row < len(self):
            raise IndexError(
                f"row {row} is out of range: {self._file._path} has {len(self)} images."
            )
        row = int(self._rows[row])
        parts = split(self._file[row])
        if parts is None or not parts[0]:
            raise ValueError(
                f"{self._file._place(row)} holds no image after an image record's header. "
                "If the file holds other data, read its bytes with RecordFile."
            )
        encoded, label = parts
        return encoded, int(np.ravel(label)[0]) if self._has_classes else label

    def _decode(self, row: int, encoded: memoryview) -> np.ndarray:
        try:
            return decode(encoded)
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # Each library has errors of its own.
            place = self._file._place(int(self._rows[row]))
            raise ValueError(
                f"can't decode the image of {place}: {error}. Pack it again, or take its line "
                "out of the index. RecordFile gives the bytes as they are."
            ) from error

    def _find_faces(self) -> np.ndarray | None:
        """Which rows are images, if this is an insightface set.

        In such a set, key 0 has no image, and the label [N, M]. Keys 1 to N - 1 are images, and
        keys N to M - 1 are identities, which also have two labels and no image.
        """
        file = self._file
        if file._index is None:
            small = file._rooms == _IMAGELESS_FRAME
            # With no index, a record's id stands for its key.
            rows = (row for row in np.flatnonzero(small) if self._bounds(row) is not None)
            found = any(_HEADER.unpack_from(file[row])[2] == 0 for row in rows)
            return ~small if found else None
        keys = file._index.keys
        header = np.flatnonzero(keys == 0)
        bounds = self._bounds(int(header[0])) if header.size else None
        if bounds is None:
            return None
        end, error = int(bounds[0]), int(np.spacing(bounds[0]))
        faces = (keys > 0) & (keys < end)
        if error > 1:  # Above 2**24, float32 has rounded N.
            for row in np.flatnonzero((keys >= end - error) & (keys <= end + error)).tolist():
                faces[row] = self._bounds(row) is None
        return faces

    def _bounds(self, row: int) -> np.ndarray | None:
        """The label of a record that has two labels and no image."""
        parts = split(self._file[row])
        if parts is None or parts[0] or np.shape(parts[1]) != (2,):
            return None
        return parts[1] if np.isfinite(parts[1]).all() else None


def split(record: bytes) -> tuple[memoryview, Any] | None:
    """A record's encoded image and its label; None if it is too short for what its header says."""
    if len(record) < _HEADER.size:
        return None
    count, label, _, _ = _HEADER.unpack_from(record)
    start = _HEADER.size + 4 * count
    if start > len(record):
        return None
    if count:
        label = np.frombuffer(record, "<f4", count, _HEADER.size).copy()
    return memoryview(record)[start:], label


def _for_gluon(transform: Any, image: Any) -> Any:
    # Whoever made a Gluon transform has imported MXNet already.
    mx = sys.modules.get("mxnet")
    if mx is None or not isinstance(transform, mx.gluon.Block) or type(image) is not np.ndarray:
        return image
    return (mx.np if mx.util.is_np_array() else mx.nd).array(image, dtype=image.dtype)
