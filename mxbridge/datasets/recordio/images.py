"""Image records: a header, perhaps an array of labels, and then an encoded image."""

from __future__ import annotations

import array
import copy
import functools
import itertools
import sys
from typing import Any, Callable, ContextManager, Union

import numpy as np

from .decode import decode
from .file import IMAGE_HEADER, FilePaths, RecordPart, RecordSet

Label = Union[float, np.ndarray]
# The size of a frame that holds a header, two labels and no image.
_IMAGELESS_FRAME = 8 + IMAGE_HEADER.size + 8


class ImageRecords(RecordSet[Any], ContextManager["ImageRecords"]):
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
    flag
        1 for RGB, or 0 for grey images of shape (height, width, 1).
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
    if len(record) < IMAGE_HEADER.size:
        return None
    count, label, _, _ = IMAGE_HEADER.unpack_from(record)
    start = IMAGE_HEADER.size + 4 * count
    if start > len(record):
        return None
    if count:
        label = np.frombuffer(record, "<f4", count, IMAGE_HEADER.size).copy()
    return memoryview(record)[start:], label


def _for_gluon(transform: object, image: object) -> object:
    # Whoever made a Gluon transform has imported MXNet already.
    mx = sys.modules.get("mxnet")
    if mx is None or not isinstance(transform, mx.gluon.Block) or type(image) is not np.ndarray:
        return image
    return (mx.np if mx.util.is_np_array() else mx.nd).array(image, dtype=image.dtype)
