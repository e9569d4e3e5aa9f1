"""Reads the datasets that hold encoded images, and decodes the images in threads."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing import current_process
from pathlib import Path
from typing import Any, Callable, Generator, Iterator, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.gluon.data import RecordFileDataset, vision

from ..batch import host
from ..datasets.recordio import ImageRecords, decode
from ..datasets.recordio.images import split
from .collate import as_input, each
from .transforms import Transforms, to_gluon

# A thread decodes a small group at a time, so that a batch's originals are never all held at once.
_GROUP_IMAGES, _GROUP_BYTES = 16, 256 << 10
# The one thread that takes the images can't keep up with more than these.
_MOST_THREADS = 3


class EncodedImages(NamedTuple):
    #: Gives a row's encoded image and its label.
    read: Callable[[int], tuple[Any, Any]]
    #: Gives the pixels that the dataset would give, from the row and its image, in any thread.
    decode: Callable[[int, Any], np.ndarray]
    transforms: Transforms
    #: Who decodes, for ``stats``.
    how: str

    def load(self, rows: list[int]) -> Generator[list[Any], None, None]:
        """Groups of ``(image, label)`` in order. No thread outlives the generator."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        # A loader's workers already share the cores between them.
        threads = 0 if current_process().daemon else min((cores or 1) - 1, _MOST_THREADS)
        futures: deque[Future[list[Any]]] = deque()
        with ThreadPoolExecutor(max(threads, 1), "mxbridge-decode") as pool:
            for job in self._jobs(rows):
                # Sooner than wait for threads that are behind, the caller decodes this group.
                free = sum(not future.done() for future in futures) < 3 * threads
                own: Future[list[Any]] = Future()
                futures.append(own)
                with contextlib.suppress(RuntimeError):  # No thread starts after the main one ends.
                    futures[-1] = pool.submit(job) if free else own
                if futures[-1] is own:
                    own.set_result(job())
                if len(futures) > 4 * threads:
                    yield futures.popleft().result()
            yield from (future.result() for future in futures)

    def _jobs(self, rows: list[int]) -> Iterator[Callable[[], list[Any]]]:
        group, size = [], 0
        for done, row in enumerate(rows, 1):
            [(data, label)] = each(self.read, [row], done - 1)
            group.append((row, data, label))
            size += len(data)
            if len(group) == _GROUP_IMAGES or size >= _GROUP_BYTES or done == len(rows):
                start = done - len(group)
                yield functools.partial(each, lambda x: (self.decode(*x[:2]), x[2]), group, start)
                group, size = [], 0


def encoded_images(base: Any) -> EncodedImages | None:
    """The dataset's parts, if its ``__getitem__`` is one that is known to decode an image."""
    getitem = None if hasattr(base, "__getbatch__") else getattr(type(base), "__getitem__", None)
    extra = "" if decode.simplejpeg else ' (pip install "mxbridge[images]" decodes JPEGs faster)'
    transforms: Transforms = []
    if getitem is ImageRecords.__getitem__:
        for step in base._transforms:
            transforms += [(to_gluon, True)] * isinstance(step, mx.gluon.Block) + [(step, True)]
        how = f"ImageRecords decodes the images{extra}"
        return EncodedImages(base._read, base._decode, transforms, how)
    if getitem is vision.ImageFolderDataset.__getitem__:
        read = lambda row: (Path(base.items[row][0]).read_bytes(), base.items[row][1])  # noqa: E731
    # It reads through super(), so a class between the two could change the bytes.
    elif getitem is vision.ImageRecordDataset.__getitem__ and (
        super(vision.ImageRecordDataset, base).__getitem__.__func__ is RecordFileDataset.__getitem__
    ):
        # A reader has one position, and the user's code may read the dataset while we prefetch.
        path = base.filename
        reader = mx.recordio.MXRecordIO(path, "r") if os.path.exists(path) else base._record
        read = functools.partial(_read_record, base, reader)
    else:
        return None
    transforms = [(to_gluon, True)] + [(base._transform, False)] * (base._transform is not None)
    flag, colours = base._flag, {0: "GRAY", 1: "RGB"}.get(base._flag)
    kinds = _same_pixels(flag, colours) if colours and decode.simplejpeg else frozenset()

    def pixels(_: int, data: Any) -> np.ndarray:
        if decode.jpeg_kind(data) in kinds:
            with contextlib.suppress(ValueError):
                return decode.simplejpeg.decode_jpeg(data, colours)
        return _by_mxnet(data, flag)

    how = "simplejpeg decodes JPEGs" if kinds else f"MXNet decodes the images{extra}"
    return EncodedImages(read, pixels, transforms, how)


def _read_record(base: RecordFileDataset, reader: mx.recordio.MXRecordIO, row: int) -> Any:
    key = base._record.keys[row]
    if (parts := split(host.read_record(reader, base._record.idx[key]))) is None:
        raise ValueError(f"key {key} of {base.filename} is no image record.")
    return parts


def _by_mxnet(data: Any, flag: int) -> np.ndarray:
    if not data:
        raise ValueError("the image is empty.")
    return host.view(mx.image.imdecode(as_input(np.frombuffer(data, np.uint8)), flag))


@functools.lru_cache(maxsize=None)
def _same_pixels(flag: int, colours: str) -> frozenset[str]:
    """The kinds of JPEG that simplejpeg and this build of MXNet decode alike, tried on noise."""
    noise = np.random.RandomState(0).randint(0, 256, (35, 45, 3), np.uint8)
    kinds, jpeg = ("444", "422", "420", "440", "411", "Gray"), decode.simplejpeg
    files = {kind: jpeg.encode_jpeg(noise, colorsubsampling=kind) for kind in kinds}
    ours = {kind: jpeg.decode_jpeg(data, colours) for kind, data in files.items()}
    return frozenset(k for k in kinds if np.array_equal(ours[k], _by_mxnet(files[k], flag)))
