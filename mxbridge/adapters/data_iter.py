"""The Module-API adapter."""

from __future__ import annotations

import threading
from typing import Any, Callable, Iterator, Mapping, Sequence, Union

from mxnet import Context
from mxnet.io import DataBatch, DataDesc, DataIter
from mxnet.ndarray import NDArray

from ..batch.placing import contexts
from ..batch.record import Batch
from ..batch.shares import work_loads
from ..sources import open_source
from ..sources.base import taken_over
from ..sources.data_batch import ExactBatch
from ..sources.inspection import called_by_fit
from ..stream import Options, Stream
from ..stream.naming import parse_names
from ..stream.nested import AdapterSource
from .base import Adapter

Names = Union[str, Sequence[str], Mapping[str, Any]]
# next() goes through these where a subclass or an instance has its own.
_STEPS = frozenset(["iter_next", "getdata", "getlabel", "getpad", "getindex"])


class _Current(threading.local):
    """Each thread has its own current batch, so that none gets another's labels for its data."""

    batch: Batch | None = None


class DataLoaderIter(Adapter, DataIter):
    """Any source of batches as a ``DataIter``, for ``Module.fit``, ``score`` and ``predict``.

    :param loader: A Gluon ``DataLoader``, a ``DataIter``, or any iterable of batches.
    :param data_name: A name, several, or a mapping from the symbol's names to the source's keys.
        Tuples match by position, data first; dicts and ``DataIter`` fields match by key.
    :param label_name: Likewise, or None for no labels.
    :param dtype: One type for all fields, a dict by name (the rest are float32), or None for the
        source's own. A cast that would change an integer is an error.
    :param last_batch: ``"pad"`` a short batch with real rows, ``"keep"`` or ``"discard"`` it.
    :param layout: Such as ``"TNC"``, where N marks the batch axis; one for all or a dict by name.
    :param ctx: The Module's devices, so that every batch can be split over them.
    :param work_load_list: The Module's ``work_load_list``.
    :param num_batches: Makes every pass this long; the next goes on where the last one stopped.
    :param bucket_keys: The widths to pad sequences to. A ``BucketSampler`` brings its own.
    :param pad_value: What sequences are padded with; one for all or a dict by name.
    :param length_name: Adds a data field of this name with each sequence's true length.
    :param num_samples: The rows in a pass, for a source that doesn't report its filler.
    :param prefetch: How many batches a thread reads ahead.
    :param progress: Show a progress bar for each pass.
    """

    def __init__(
        self,
        loader: Any,
        data_name: Names = "data",
        label_name: Names | None = "softmax_label",
        dtype: Any = "float32",
        *,
        last_batch: str = "pad",
        layout: str | Mapping[str, str] | None = None,
        ctx: Context | Sequence[Context] | None = None,
        work_load_list: Sequence[float] | None = None,
        num_batches: int | None = None,
        bucket_keys: Sequence[int] | None = None,
        pad_value: float | Mapping[str, float] | None = None,
        length_name: str | None = None,
        num_samples: int | None = None,
        prefetch: int = 0,
        progress: bool = False,
    ) -> None:
        options = Options(
            for_module=True,
            wanted=parse_names(data_name, label_name),
            dtype=dtype,
            last_batch=last_batch,
            layout=layout,
            loads=work_loads(1 if ctx is None else len(contexts(ctx)), work_load_list),
            num_batches=num_batches,
            bucket_keys=bucket_keys,
            pad_value=pad_value,
            length_name=length_name,
            num_samples=num_samples,
            prefetch=prefetch,
            progress=progress,
        )
        self._stream = Stream(open_source(loader, options.num_samples), options)
        pipeline = self._stream.pipeline
        DataIter.__init__(self, pipeline.last_batch.size)
        self.dtype = dtype
        self._data_count = pipeline.fields.data_count
        self._described = pipeline.shapes, self._describe(pipeline.shapes)
        self.provide_data, self.provide_label = map(list, self._described[1])
        if pipeline.fields.default_bucket_key is not None:
            self.default_bucket_key = pipeline.fields.default_bucket_key
        self._mine = _Current()
        self._looped = False

    def __iter__(self) -> Iterator[DataBatch]:
        in_fit = called_by_fit()
        # fit() doesn't reset before it starts, and score() and predict() leave an iterator spent
        # or, with num_batch, partly read. Any other loop goes on from there, as reset=False needs.
        if self._looped and in_fit:
            self._stream.reset()
        self._stream.begin()
        self._looped = True
        return self._epoch_of_fit() if in_fit else self

    def reset(self) -> None:
        """Start a new pass. If none of this one has been read, it stays as it is."""
        self._mine.batch, self._looped = None, False
        self._stream.reset()

    def peek(self) -> DataBatch:
        """The batch that comes next, without consuming it."""
        return self._data_batch(self._stream.peek())

    def next(self) -> DataBatch:
        if type(self) is DataLoaderIter and self.__dict__.keys().isdisjoint(_STEPS):
            batch = self._mine.batch = self._stream.next()
            if batch is None:
                raise StopIteration
            data_batch = self._data_batch(batch)
        elif self.iter_next():
            batch = self._current()
            data_batch = self._data_batch(batch)
            data_batch.data, data_batch.label = self.getdata(), self.getlabel()
            data_batch.pad, data_batch.index = self.getpad(), self.getindex()
        else:
            raise StopIteration
        data_batch.position, data_batch.stream_id = batch.position, id(self._stream)
        return data_batch

    def iter_next(self) -> bool:
        self._mine.batch = None
        self._mine.batch = self._stream.next()
        return self._mine.batch is not None

    def getdata(self) -> list[NDArray]:
        return self._current().arrays[: self._data_count]

    def getlabel(self) -> list[NDArray]:
        return self._current().arrays[self._data_count :]

    def getpad(self) -> int:
        return self._current().pad

    def getindex(self) -> Any:
        return self._mine.batch and self._mine.batch.index

    def _epoch_of_fit(self) -> Iterator[DataBatch]:
        """A callback that scores this iterator would otherwise end the epoch without a word."""
        for data_batch in iter(self.__next__, None):
            ours = self._mine.batch
            yield data_batch
            if self._mine.batch is not ours:
                raise taken_over("DataLoaderIter")

    def _current(self) -> Batch:
        if self._mine.batch is None:
            raise RuntimeError("there is no current batch. Call iter_next() or next() first.")
        return self._mine.batch

    def _data_batch(self, batch: Batch) -> DataBatch:
        described, count = self._described, self._data_count
        if batch.shapes != described[0]:
            described = self._described = batch.shapes, self._describe(batch.shapes)
        (data_descs, label_descs), key = described[1], batch.bucket_key
        # BucketingModule binds each new bucket to these, and takes only None for no labels.
        labels = label_descs[:] if label_descs or key is None else None
        data, label = batch.arrays[:count], batch.arrays[count:]
        return ExactBatch(data, label, batch.pad, batch.index, key, data_descs[:], labels)

    def _describe(self, shapes: list[tuple[int, ...]]) -> tuple[list[DataDesc], list[DataDesc]]:
        pipeline = self._stream.pipeline
        fields = zip(pipeline.fields.names, shapes, pipeline.dtypes, pipeline.fields.layouts)
        descs = [
            DataDesc(name, shape, dtype, "NCHW" if layout is None else layout)
            for name, shape, dtype, layout in fields
        ]
        return descs[: self._data_count], descs[self._data_count :]

    def _as_source(self, open_source: Callable[[Any], Any]) -> AdapterSource | None:
        # A subclass may change the batches, so it is read like any other DataIter.
        return (
            AdapterSource("DataLoaderIter", self._stream, False)
            if type(self) is DataLoaderIter
            else None
        )
