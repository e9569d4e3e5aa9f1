"""Reads a whole batch from the datasets whose ``__getitem__`` we know.

Arrays give their rows at once, and encoded images are decoded in threads.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import sys
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing import current_process
from pathlib import Path
from typing import Any, Callable, Generator, Iterator, NamedTuple, Sequence

import mxnet as mx
import numpy as np
from mxnet.gluon.data import RecordFileDataset, vision
from mxnet.gluon.data import dataset as stock

from ..batch import arrays, host
from ..batch.record import map_fields
from ..datasets import decode
from ..datasets.recordio import ImageRecords, split
from .collate import as_input, collate, each
from .transforms import Transforms, to_gluon

# A field smaller than this, of a type that is likely to be cast, isn't worth an NDArray of its own.
_DIRECT_BYTES = 16 << 10
# A thread decodes a small group at a time, so that a batch's originals are never all held at once.
_GROUP_IMAGES, _GROUP_BYTES = 16, 256 << 10
# The one thread that takes the images can't keep up with more than these.
_MOST_THREADS = 3


class Unknown(Exception):
    """A whole batch isn't provably the same as its samples, for the reason given."""


class Layers:
    """A dataset as its base, the selections of rows above it, and the transforms above it."""

    def __init__(self, dataset: Any) -> None:
        self._selections: list[np.ndarray] = []
        self.transforms: Transforms = []
        while True:
            if _reads_like(dataset, "_SampledDataset", "_FilteredDataset"):
                if (selection := _as_array(dataset._indices)) is None:
                    raise Unknown("the dataset is sampled by something other than integers")
                self._selections.append(selection)
                dataset = dataset._dataset
            elif _reads_like(dataset, "_LazyTransformDataset"):
                first = type(dataset._fn) is stock._TransformFirstClosure
                self.transforms.insert(0, (dataset._fn._fn if first else dataset._fn, first))
                dataset = dataset._data
            elif _reads_like(dataset, "SimpleDataset") and isinstance(dataset._data, ImageRecords):
                dataset = dataset._data
            else:
                break
        self.base = dataset

    def sample(self, index: Any) -> Any:
        """The base's sample, before any transform."""
        for selection in self._selections:
            index = selection.item(index)
        return self.base[index]

    def locate(self, indices: Any) -> np.ndarray | None:
        """The base's rows; None if any is negative or out of range, for the dataset to judge."""
        rows = _as_array(indices)
        for selection in self._selections:
            rows = _within(rows, len(selection))
            rows = None if rows is None else selection[rows]
        return _within(rows, len(self.base))


def batch_reader(base: Any) -> Callable[[np.ndarray], Any]:
    """A function that gives the stacked samples of a base dataset at checked rows."""
    name = type(base).__name__
    if _offers_batches(base):
        return lambda rows: _get_batch(base, rows)
    if _reads_like(base, "_DownloadedDataset") and base._transform is not None:
        raise Unknown(f"{name} was given transform=; transform_first() can be batched")
    if not (columns := columns_of(base)):
        raise Unknown(f"{name} has a __getitem__ of its own and no __getbatch__")
    if all(type(column) is list for column in columns):
        raise Unknown(f"{name} holds lists, not arrays")
    takes = [_taker(column, len(base)) for column in columns]
    return takes[0] if len(takes) == 1 else lambda rows: tuple([take(rows) for take in takes])


def columns_of(base: Any) -> Sequence[Any]:
    """The arrays or lists that one of Gluon's datasets indexes; none for any other dataset."""
    if _reads_like(base, "_DownloadedDataset"):
        return [base._data, base._label]
    if _reads_like(base, "SimpleDataset"):
        return [base._data]
    return base._data if _reads_like(base, "ArrayDataset") else []


def by_position(dataset: Any) -> Any:
    """The dataset, or a copy of its layers in which row i of a pandas Series is its i-th value.

    Gluon looks a Series up by its index, so that a shuffled table's rows get other rows' values.
    """
    if (pandas := sys.modules.get("pandas")) and isinstance(dataset, pandas.Series):
        return dataset.reset_index(drop=True)
    sampled = _reads_like(dataset, "_SampledDataset", "_FilteredDataset")
    several = _reads_like(dataset, "ArrayDataset")
    if not (sampled or several or _reads_like(dataset, "SimpleDataset", "_LazyTransformDataset")):
        return dataset
    name = "_dataset" if sampled else "_data"
    old = dataset._data if several else [getattr(dataset, name)]
    new = [by_position(inner) for inner in old]
    if any(a is not b for a, b in zip(old, new)):
        setattr(dataset := copy.copy(dataset), name, new if several else new[0])
    return dataset


def _reads_like(dataset: Any, *names: str) -> bool:
    own = None if _offers_batches(dataset) else getattr(type(dataset), "__getitem__", None)
    return any(own is getattr(stock, name).__getitem__ for name in names if hasattr(stock, name))


def _offers_batches(dataset: Any) -> bool:
    # A subclass that changes __getitem__ alone has left its parent's batches behind.
    for base in type(dataset).__mro__:
        if "__getbatch__" in vars(base) or "__getitem__" in vars(base):
            return callable(vars(base).get("__getbatch__"))
    return False


def _taker(column: Any, length: int) -> Callable[[np.ndarray], Any]:
    kind = type(column)
    if kind not in (np.ndarray, np.memmap, *arrays.DENSE, list):
        raise Unknown(f"the dataset holds a {kind.__name__}, not a NumPy array or dense NDArray")
    if len(column) != length:
        raise Unknown("the dataset's len() is not that of its arrays")
    if kind is list:
        return lambda rows: collate([column[row] for row in rows.tolist()])
    if np.dtype(column.dtype).kind not in "biuf":
        raise Unknown(f"the dataset holds an array of {column.dtype}")
    if kind in (np.ndarray, np.memmap):
        return _array_taker(np.asarray(column))
    if column.context.device_type == "gpu":
        raise Unknown("the dataset's arrays are on a GPU")
    if kind is mx.nd.NDArray and column.ndim == 1:
        # Indexing a 1-D NDArray gives shape (1,), so its samples stack into a column.
        return lambda rows: host.view(column)[rows, None]
    # Viewed anew for each batch, which waits for queued writes.
    return lambda rows: _array_taker(host.view(column))(rows)


def _array_taker(array: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    # On a non-contiguous array, take() would first copy all of it.
    if not (array.flags.c_contiguous and array.flags.aligned):
        return array.__getitem__
    shape, dtype = array.shape[1:], array.dtype
    least = 0 if dtype == np.float32 else _DIRECT_BYTES / max(1, array[:1].nbytes)

    def take(rows: np.ndarray) -> np.ndarray:
        out = host.new_field((len(rows), *shape), dtype) if len(rows) >= least else None
        # The rows are checked already, and mode="raise" would fill a second buffer first.
        return array.take(rows, 0, out, "clip")

    return take


def _get_batch(base: Any, rows: np.ndarray) -> Any:
    def checked(_: Any, field: Any) -> Any:
        shape = getattr(field, "shape", None)
        if tuple(shape or ())[:1] != rows.shape:
            raise ValueError(
                f"{type(base).__name__}.__getbatch__ must return arrays with one row for each of "
                f"the {len(rows)} indices, but gave {shape or type(field).__name__}."
            )
        # An NDArray may be the dataset's own buffer. NumPy arrays are copied further on.
        return field.copy() if isinstance(field, mx.nd.NDArray) else field

    fields = map_fields(checked, base.__getbatch__(rows))
    return tuple(fields) if type(fields) is list else fields


def _as_array(indices: Any) -> np.ndarray | None:
    if type(indices) is range:
        return np.arange(indices.start, indices.stop, indices.step, np.int64)
    kinds = set(map(type, indices)) if type(indices) in (list, tuple) else ()
    if kinds and all(kind is int or issubclass(kind, np.integer) for kind in kinds):
        indices = np.array(indices)
    if type(indices) is not np.ndarray or indices.ndim != 1 or indices.dtype.char not in "bhilqBHI":
        return None
    return np.ascontiguousarray(indices, np.int64)


def _within(rows: np.ndarray | None, length: int) -> np.ndarray | None:
    if rows is None or not len(rows):
        return None
    # Read as unsigned, a negative index is huge, so one pass checks both ends.
    unsigned = rows.view(np.uint64)
    return rows if unsigned.item(unsigned.argmax()) < length else None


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
