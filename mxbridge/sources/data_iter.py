"""A ``DataIter`` written in Python: MXNet's own, or a user's."""

from __future__ import annotations

import warnings
from typing import Any, Iterator

from mxnet import nd
from mxnet.image import ImageDetIter, ImageIter
from mxnet.io import NDArrayIter
from mxnet.rnn import BucketSentenceIter

from ..batch.record import Batch
from .base import Length, len_of
from .cursor import CursorSource
from .data_batch import descriptors
from .inspection import Watch, at_start, cursor_of, iterates_apart, rolls_over, rows_in
from .records import Records

_NEW_ARRAYS_EACH_BATCH = (NDArrayIter, ImageIter, ImageDetIter)


class DataIterSource(CursorSource):
    def __init__(self, iterator: Any) -> None:
        stock = type(iterator) in _NEW_ARRAYS_EACH_BATCH
        super().__init__(type(iterator).__name__, iterator, steady=stock)
        refuse_mispaired_labels(iterator)
        self._iterator = iterator
        self._watch = Watch(iterator)
        #: What gives this pass's batches; None until the class's own __iter__ has made it.
        self._items: Any = None if iterates_apart(iterator) else iterator
        key = getattr(iterator, "default_bucket_key", None)
        if key is not None:
            descs = descriptors(iterator, "data") + descriptors(iterator, "label")
            self.learn(default_bucket=(key, {desc.name: tuple(desc.shape) for desc in descs}))

    def steps(self, moved: bool) -> Iterator[Batch]:
        if not at_start(self._iterator):
            self._reset()
        self._watch.before_pass()
        return self._rest_of_pass()

    def place(self) -> Any:
        return cursor_of(self._iterator)

    def disturbed(self) -> bool:
        return super().disturbed() or self._watch.moved_since()

    def length(self) -> Length:
        iterator = self._iterator
        if type(iterator) is BucketSentenceIter:
            return Length(len(iterator.idx), iterator.batch_size)
        rows = rows_in(iterator)
        if rows is None or rolls_over(iterator):
            return Length(len_of(iterator))
        if iterator.last_batch_handle == "discard":
            rows -= rows % iterator.batch_size
        return Length.of(rows, iterator.batch_size)

    def identity(self) -> dict[str, Any]:
        return {"samples": rows_in(self._iterator)}

    def _rest_of_pass(self) -> Iterator[Batch]:
        records, rows, watch = None, 0, self._watch
        while True:
            item = self._next()
            if watch.after_read() and any(map(rolls_over, watch.moving)):
                self.learn(continues=True)
            if item is None:
                break
            records = records or Records(self._iterator, item)
            traits = self._traits
            batch = records.read(self, item, not traits.continues, not traits.steady)
            rows += batch.rows
            if batch.rows:
                yield batch
        if records and not records.filler:
            self._warn_of_hidden_filler(rows)

    def _warn_of_hidden_filler(self, rows: int) -> None:
        for inner in self._watch.moving[1:]:
            real = rows_in(inner)
            if (
                real
                and inner.last_batch_handle == "pad"
                and 0 < rows - real == -real % inner.batch_size
            ):
                warnings.warn(
                    f"this {self.traits.name} gave {rows} rows and no pad, but the "
                    f"{type(inner).__name__} inside it has {real}, so the rest was filler. Pass on "
                    "that iterator's pad, as in DataBatch(data, label, pad=batch.pad).",
                    stacklevel=2,
                )

    def _reset(self) -> None:
        self._end_pass()
        self._iterator.reset()

    def _next(self) -> Any:
        if self._items is None:
            self._items = iter(self._iterator)
        try:
            # Some users' iterators define only next(), others only __next__.
            return next(self._items) if hasattr(self._items, "__next__") else self._items.next()
        except StopIteration:
            self._end_pass()
            return None

    def _end_pass(self) -> None:
        if self._items is not self._iterator:
            self._items = None


def refuse_mispaired_labels(iterator: Any) -> None:
    if type(iterator) is NDArrayIter and iterator.shuffle:
        in_memory = {isinstance(array, nd.NDArray) for _, array in iterator.data + iterator.label}
        if len(in_memory) > 1:
            raise ValueError(
                "a shuffled NDArrayIter over both h5py and in-memory arrays pairs rows with the "
                "wrong labels. Read the file with mxbridge.HDF5Dataset, or pass shuffle=False."
            )
