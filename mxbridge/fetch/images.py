"""Reads and decodes the images of the datasets that hold them encoded."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

import mxnet as mx
import numpy as np
from mxnet.gluon.data import RecordFileDataset, vision

from ..batch import host, stock_records
from ..datasets.recordio import ImageRecords, decode
from ..datasets.recordio.images import split
from .collate import SampleError, each
from .steps import to_gluon
from .threads import results_of

# A group of images is decoded and transformed together. It is small, so that it stays in the cache
# and a batch's full-size originals are never all held at once.
_GROUP_IMAGES, _GROUP_BYTES = 16, 256 << 10


class Encoded:
    """A dataset of encoded images, taken apart."""

    #: The dataset's own transforms, as in ``Layers``.
    transforms: list[tuple[Any, bool]]
    #: Who decodes, for ``stats``.
    how: str

    def read(self, row: int) -> tuple[Any, Any]:
        """A row's encoded image and its label."""
        raise NotImplementedError

    def decode(self, row: int, data: Any) -> np.ndarray:
        """The pixels that the dataset itself would give. Any thread may call this."""
        raise NotImplementedError

    def load(self, rows: np.ndarray, labels: list[Any]) -> Any:
        """A context that gives the images in groups, and appends their labels to ``labels``."""
        return contextlib.closing(results_of(self._jobs(rows.tolist(), labels)))

    def _jobs(self, rows: list[int], labels: list[Any]) -> Iterator[Callable[[], Any]]:
        group, size = [], 0
        for done, row in enumerate(rows, 1):
            try:
                data, label = self.read(row)
            except Exception as error:
                raise SampleError(done - 1) from error
            group.append((row, data))
            labels.append(label)
            size += len(data)
            if len(group) == _GROUP_IMAGES or size >= _GROUP_BYTES or done == len(rows):
                start = done - len(group)
                yield functools.partial(each, lambda item: self.decode(*item), group, start)
                group, size = [], 0


class _GluonImages(Encoded):
    def __init__(self, base: Any) -> None:
        self._base = base
        own = [] if base._transform is None else [(base._transform, False)]
        self.transforms = [(to_gluon, True), *own]
        self._colours = {0: "GRAY", 1: "RGB"}.get(base._flag)
        self._kinds = _same_pixels(base._flag, self._colours) if self._colours else frozenset()
        self.how = "simplejpeg decodes JPEGs" if self._kinds else "MXNet decodes the images"
        if decode.simplejpeg is None:
            self.how += ' (pip install "mxbridge[images]" decodes JPEGs about 3 times as fast)'

    def decode(self, row: int, data: Any) -> np.ndarray:
        if decode.jpeg_kind(data) in self._kinds:
            with contextlib.suppress(ValueError):
                return decode.simplejpeg.decode_jpeg(data, self._colours)
        return _by_mxnet(data, self._base._flag)


class _GluonRecords(_GluonImages):
    def read(self, row: int) -> tuple[Any, Any]:
        reader = self._base._record
        parts = split(stock_records.read(reader, reader.keys[row]))
        if parts is None:
            raise ValueError(f"key {reader.keys[row]} of {self._base.filename} is no image record.")
        return parts


class _GluonFolder(_GluonImages):
    def read(self, row: int) -> tuple[Any, Any]:
        item = self._base.items[row]
        with open(item[0], "rb", buffering=0) as file:
            return file.read(), item[1]


class _OurRecords(Encoded):
    def __init__(self, base: ImageRecords) -> None:
        self._base = base
        self.transforms = []
        for transform in base._transforms:
            marker = [(to_gluon, True)] if isinstance(transform, mx.gluon.Block) else []
            self.transforms += [*marker, (transform, True)]
        self.how = "ImageRecords decodes the images"
        if decode.simplejpeg is None:
            self.how += ' (pip install "mxbridge[images]" decodes JPEGs faster)'

    def read(self, row: int) -> tuple[Any, Any]:
        return self._base._read(row)

    def decode(self, row: int, data: Any) -> np.ndarray:
        return self._base._decode(row, data)


_READERS: dict[Any, Callable[[Any], Encoded]] = {
    vision.ImageRecordDataset.__getitem__: _GluonRecords,
    vision.ImageFolderDataset.__getitem__: _GluonFolder,
    ImageRecords.__getitem__: _OurRecords,
}


def encoded_images(base: Any) -> Encoded | None:
    """The dataset's parts, if its ``__getitem__`` is one that is known to decode an image."""
    kind = type(base)
    reader = _READERS.get(getattr(kind, "__getitem__", None))
    if reader is _GluonRecords:
        # It reads through super(), so a class between the two could change the bytes.
        parents = kind.__mro__[kind.__mro__.index(vision.ImageRecordDataset) + 1 :]
        reader = reader if parents[0] is RecordFileDataset else None
    return None if reader is None or hasattr(base, "__getbatch__") else reader(base)


def _by_mxnet(data: Any, flag: int) -> np.ndarray:
    if not data:
        raise ValueError("the image is empty.")
    return host.view(mx.image.imdecode(to_gluon(np.frombuffer(data, np.uint8)), flag))


@functools.lru_cache(maxsize=None)
def _same_pixels(flag: int, colours: str) -> frozenset[str]:
    """The kinds of JPEG that simplejpeg and this build of MXNet decode alike, tried on noise."""
    if decode.simplejpeg is None:
        return frozenset()
    noise = np.random.RandomState(0).randint(0, 256, (35, 45, 3), np.uint8)
    same = set()
    for kind in ("444", "422", "420", "440", "411", "Gray"):
        data = decode.simplejpeg.encode_jpeg(noise, colorsubsampling=kind)
        if np.array_equal(decode.simplejpeg.decode_jpeg(data, colours), _by_mxnet(data, flag)):
            same.add(kind)
    return frozenset(same)
