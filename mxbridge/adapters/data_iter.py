"""The Module-API adapter."""

from __future__ import annotations

import threading
from typing import Any, Iterator, Mapping, Sequence, Union

from mxnet import Context
from mxnet.io import DataBatch, DataDesc, DataIter
from mxnet.ndarray import NDArray

from ..batch.record import Batch, Shape
from ..sources.base import taken_over
from ..sources.data_batch import ExactBatch
from ..stream import Stream
from ..stream.fields import AdapterOptions, parse_names
from . import readers
from .base import Adapter, AdapterSource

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
    :param last_batch: ``"auto"`` lets no filler reach a metric or a gradient. The other choices
        ``"pad"`` a short batch with real rows, ``"keep"`` it as it is, or ``"discard"`` it.
    :param layout: Such as ``"TNC"``, where N marks the batch axis; one for all or a dict by name.
    :param ctx: The devices that a loop of your own splits each batch over.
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
        loader: object,
        data_name: Names = "data",
        label_name: Names | None = "softmax_label",
        dtype: Any = "float32",
        *,
        last_batch: str = "auto",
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
        self._stream = Stream(loader, AdapterOptions(locals(), parse_names(data_name, label_name)))
        self.dtype = dtype
        #: The shapes of the last batch, and its descriptors of data and of labels.
        self._described: tuple[Sequence[Shape], list[DataDesc], list[DataDesc]] = [], [], []
        self._mine = _Current()
        self._looped = False
        #: This pass's batches, cut for their reader; None until that reader has asked for one.
        self._batches: Iterator[Batch] | None = None

    def __getattr__(self, name: str) -> Any:
        """The first batch decides these attributes, unless a user has assigned to them."""
        if name in ("provide_data", "provide_label"):
            pipeline = self._stream.start()
            last = self._described[0] if readers.asks_for_last_shapes() else None
            data, labels = pipeline.descriptors(last or pipeline.last_batch.shapes)
            if name == "provide_label":
                readers.meet_fit(bool(labels), pipeline.last_batch.size)
            return labels if name == "provide_label" else data
        if name == "batch_size":
            return self._stream.start().last_batch.size
        if name == "default_bucket_key" and (bucket := self._stream.start().fields.default_bucket):
            return bucket[0]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __iter__(self) -> Iterator[DataBatch]:
        in_fit = readers.is_fit()
        # fit() doesn't reset before it starts, and score() and predict() leave an iterator spent
        # or, with num_batch, partly read. Any other loop goes on from there, as reset=False needs.
        if self._looped and in_fit:
            self._stream.reset()
        self._stream.begin()
        self._looped, self._batches = True, None
        return self._epoch_of_fit() if in_fit else self

    def reset(self) -> None:
        """Start a new pass. A pass that has delivered nothing yet stays as it is."""
        self._mine.batch, self._looped, self._batches = None, False, None
        self._stream.reset()

    def peek(self) -> DataBatch:
        """The batch that comes next, without consuming it."""
        self._batches = self._batches or readers.batches_for_caller(self, self._stream)
        return self._data_batch(self._stream.peek())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position. State from other data or settings is refused."""
        self._batches = None
        super().load_state_dict(state)

    def next(self) -> DataBatch:
        if not self.iter_next():
            raise StopIteration
        data_batch = self._data_batch(batch := self._current())
        if type(self) is not DataLoaderIter or not self.__dict__.keys().isdisjoint(_STEPS):
            data_batch.data, data_batch.label = self.getdata(), self.getlabel()
            data_batch.pad, data_batch.index = self.getpad(), self.getindex()
        data_batch.position, data_batch.stream_id = batch.position, id(self._stream)
        return data_batch

    def iter_next(self) -> bool:
        self._mine.batch = None
        batches = self._batches = self._batches or readers.batches_for_caller(self, self._stream)
        batch = self._mine.batch = next(batches, None)
        if batch is None:
            self._batches = None  # They hold the user's module.
        return batch is not None

    def getdata(self) -> list[NDArray]:
        return self._current().arrays[: self._stream.pipeline.fields.data_count]

    def getlabel(self) -> list[NDArray]:
        return self._current().arrays[self._stream.pipeline.fields.data_count :]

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
        shapes, data_descs, label_descs = self._described
        if batch.shapes != shapes:
            data_descs, label_descs = self._stream.pipeline.descriptors(batch.shapes)
            self._described = batch.shapes, data_descs, label_descs
        key, count = batch.bucket_key, len(data_descs)
        # BucketingModule binds each new bucket to these, and takes only None for no labels.
        labels = label_descs[:] if label_descs or key is None else None
        data, label = batch.arrays[:count], batch.arrays[count:]
        made = ExactBatch(data, label, batch.pad, batch.index, key, data_descs[:], labels)
        made.repeated = batch.repeated
        return made

    def _as_source(self) -> AdapterSource:
        return AdapterSource("DataLoaderIter", self._stream, ordered=False)
