"""A ``DataIter`` written in Python: MXNet's own, or a user's."""

from __future__ import annotations

import inspect
from typing import Any, Iterator

from mxnet import nd
from mxnet.image import ImageDetIter, ImageIter
from mxnet.io import DataIter, NDArrayIter, ResizeIter
from mxnet.rnn import BucketSentenceIter

from ..batch.record import Batch
from .base import Length
from .cursor import CursorSource
from .data_batch import acts_as_data_iter as acts_as_data_iter
from .records import from_data_batch

_NEW_ARRAYS_EACH_BATCH = (NDArrayIter, ImageIter, ImageDetIter)
_CURSORS = {
    NDArrayIter: "cursor",
    ImageIter: "cur",
    ImageDetIter: "cur",
    BucketSentenceIter: "curr_idx",
}


class DataIterSource(CursorSource):
    def __init__(self, iterator: Any) -> None:
        super().__init__(type(iterator).__name__)
        _refuse_mispaired_labels(iterator)
        self._iterator = iterator
        self._copy = type(iterator) not in _NEW_ARRAYS_EACH_BATCH
        # Under roll_over, pad counts real rows that were left over from the pass before.
        self._rolls_over = any(
            getattr(each, "last_batch_handle", None) == "roll_over" for each in within(iterator)
        )
        self.continues = self._rolls_over
        self._snapshot: dict[str, Any] = {}
        #: What gives this pass's batches; None until the class's own __iter__ has made it.
        self._items: Any = None if _iterates_apart(iterator) else iterator
        key = getattr(iterator, "default_bucket_key", None)
        if key is not None:
            descs = [*iterator.provide_data, *(iterator.provide_label or ())]
            self.default_bucket = key, {desc[0]: tuple(desc[1]) for desc in descs}
        self.steady = type(iterator) in _NEW_ARRAYS_EACH_BATCH

    def steps(self) -> Iterator[Batch]:
        self._claim()
        # A needless reset would draw another shuffle, and under roll_over lose the kept rows.
        if not _at_start(self._iterator):
            self._reset()
        first = True
        while (item := self._next()) is not None:
            batch = self._parse(item, trim=not self._rolls_over)
            if first:
                self._snapshot, first = attributes(self._iterator), False
            if batch.rows:
                yield batch

    def place(self) -> Any:
        iterator = self._iterator
        cursor = _CURSORS.get(type(iterator))
        return getattr(iterator, "_mxbridge_lap", None), cursor and getattr(iterator, cursor)

    def disturbed(self) -> bool:
        # Any changed attribute counts here, where a false alarm only starts the pass again.
        now = attributes(self._iterator)
        return any(now.get(name) is not value for name, value in self._snapshot.items())

    def length(self) -> Length:
        iterator = self._iterator
        if type(iterator) is BucketSentenceIter:
            return Length(len(iterator.idx), iterator.batch_size)
        rows = self._rows()
        if rows is None or self._rolls_over:
            return Length(len(iterator)) if hasattr(iterator, "__len__") else Length()
        if iterator.last_batch_handle == "discard":
            rows -= rows % iterator.batch_size
        return Length.of(rows, iterator.batch_size)

    def identity(self) -> dict[str, Any]:
        return {"samples": self._rows()}

    def _rows(self) -> int | None:
        # ImageDetIter is left out: it skips the images whose boxes an augmenter has cropped away.
        count = {NDArrayIter: "num_data", ImageIter: "num_image"}.get(type(self._iterator))
        return getattr(self._iterator, count) if count else None

    def _claim(self) -> None:
        """Mark the pass, so that other adapters notice it even where the cursor can't be seen."""
        self._iterator._mxbridge_lap = object()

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

    def _parse(self, item: Any, trim: bool) -> Batch:
        return from_data_batch(self, item, self._iterator, trim, self._copy)


def within(iterator: Any) -> list[Any]:
    """An iterator and all whose passes it may hand on, however deep they lie."""
    found = [iterator]
    for each in found:
        # ResizeIter's pass is not that of the iterator inside it.
        for value in () if isinstance(each, ResizeIter) else attributes(each).values():
            values = value.values() if isinstance(value, dict) else value
            for inner in values if isinstance(value, (list, tuple, dict)) else [value]:
                if not hasattr(type(inner), "reset"):
                    break  # It may be a list of millions of samples.
                if not any(inner is other for other in found) and acts_as_data_iter(inner):
                    found.append(inner)
    return found


def attributes(thing: Any) -> dict[str, Any]:
    return dict(getattr(thing, "__dict__", {}))


def _iterates_apart(iterator: Any) -> bool:
    """Whether the batches come from ``__iter__``, as in many old examples, not from ``next()``."""
    kind = type(iterator)
    own = {
        name
        for name in ("__iter__", "__next__", "next", "iter_next")
        if getattr(kind, name, None) not in (None, getattr(DataIter, name))
    }
    return own == {"__iter__"} or inspect.isgeneratorfunction(getattr(kind, "__iter__", None))


def _at_start(iterator: Any) -> bool:
    if type(iterator) is NDArrayIter:
        return bool(iterator.cursor <= -iterator.batch_size)
    if type(iterator) is BucketSentenceIter:
        return bool(iterator.curr_idx == 0)
    if type(iterator) in (ImageIter, ImageDetIter):
        # Without a list of keys it doesn't count its position, and doesn't shuffle either.
        return iterator.seq is not None and iterator.cur == 0 and iterator._allow_read
    return False


def _refuse_mispaired_labels(iterator: Any) -> None:
    if type(iterator) is NDArrayIter and iterator.shuffle:
        in_memory = {isinstance(array, nd.NDArray) for _, array in iterator.data + iterator.label}
        if len(in_memory) > 1:
            raise ValueError(
                "a shuffled NDArrayIter over both h5py and in-memory arrays pairs rows with the "
                "wrong labels. Read the file with mxbridge.HDF5Dataset, or pass shuffle=False."
            )
