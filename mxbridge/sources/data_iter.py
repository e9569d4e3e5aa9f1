"""A ``DataIter`` written in Python: MXNet's own, or a user's."""

from __future__ import annotations

from typing import Any, Hashable, Iterable, Iterator, Sequence

from mxnet import nd
from mxnet.image import ImageDetIter, ImageIter
from mxnet.io import DataBatch, DataDesc, NDArrayIter
from mxnet.rnn import BucketSentenceIter

from ..batch.arrays import as_numpy, is_csr, shape_of
from ..batch.record import Batch, common_rows, join
from . import inspection
from .base import Description, Length, PassPlan, Source, Stated, in_turn, len_of
from .data_batch import Contents, descriptors, read_batch

_NEW_ARRAYS_EACH_BATCH = (NDArrayIter, ImageIter, ImageDetIter)


class DataIterSource(Source):
    def __init__(self, iterator: Any, stated: Stated | None) -> None:
        refuse_mispaired_labels(iterator)
        self._iterator, self._name = iterator, type(iterator).__name__
        self._records = DataBatchReader(iterator, stated)
        self._is_stock = type(iterator) in _NEW_ARRAYS_EACH_BATCH
        #: A roll_over iterator has been read, so ``pad`` counts real rows; or one that shuffles.
        self._rolls_over = self._shuffles = False
        #: What gives a pass's batches; None until the class's own __iter__ has made it.
        self._new_items: Any = None if inspection.iterates_apart(iterator) else iterator
        self._items, self._in_mid_pass = self._new_items, False
        #: The next pass's first batch, if a PrefetchingIter has read it already.
        self.early: DataBatch | None = None

    @property
    def description(self) -> Description:
        iterator = self._iterator
        return self._records.description._replace(
            length=stock_length(iterator) or Length(len_of(iterator)),
            identity={"samples": inspection.rows_in(iterator)},
            steady=self._is_stock,
            continues=self._rolls_over,
            shuffles=self._shuffles,
        )

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        iterator = self._iterator
        return in_turn(
            self._name, iterator, self._batches(), lambda: inspection.cursor_of(iterator)
        )

    def _batches(self, resets: bool = True) -> Iterator[Batch]:
        if resets and self.early is None and not inspection.at_start(self._iterator):
            self._reset()
        held, cursor = inspection.held_by(self._iterator), inspection.inherited_cursor
        # An iterator that the class holds counts only once its cursor has moved.
        inner = [each for each in held[1:] if cursor(each) is not None]
        self._note(each for each in held if each is held[0] or cursor(each) is None)
        cursors, given = list(map(cursor, inner)), [0] * len(inner)
        moved: list[int] = []
        ahead: list[DataBatch | None] = []
        while (item := ahead.pop() if ahead else self._next()) is not None:
            before, cursors = cursors, list(map(cursor, inner))
            moved = [n for n in range(len(inner)) if cursors[n] != before[n]] or moved
            self._note(inner[n] for n in moved)
            batch = self._records.read(item, trim=not self._rolls_over, copy=not self._is_stock)
            for number in moved:
                given[number] += batch.rows
            # The class may have dropped its iterators' pad, or restart a short one beside others.
            fillers = [inspection.filler_in(inner[n], given[n]) for n in moved]
            ahead = [self._next()] if any(fillers) and not all(fillers) else []
            if 0 < max(fillers, default=0) < batch.rows and ahead in ([], [None]):
                batch = join([(batch, 0, batch.rows - max(fillers))], self._records.axes)
            if batch.rows:
                yield batch

    def _note(self, read: Iterable[Any]) -> None:
        for each in read:
            self._rolls_over |= inspection.rolls_over(each)
            self._shuffles |= inspection.shuffles(each)

    def _reset(self) -> None:
        while self._in_mid_pass and inspection.kind_of(self._iterator, "nvidia"):
            self._next()  # DALI ignores a reset() before the end of its epoch.
        self._items = self._new_items
        self._iterator.reset()

    def _next(self) -> DataBatch | None:
        early, self.early = self.early, None
        if early is not None:
            return early
        if self._items is None:
            self._items = iter(self._iterator)
        try:
            self._in_mid_pass = True
            # Some users' iterators define only next(), others only __next__.
            return next(self._items) if hasattr(self._items, "__next__") else self._items.next()
        except StopIteration:
            self._items, self._in_mid_pass = self._new_items, False
            return None


class DataBatchReader:
    """Turns an iterator's DataBatches into records, under the names of their descriptors."""

    def __init__(self, iterator: object, stated: Stated | None) -> None:
        self._iterator, self._stated = iterator, stated
        #: Complete after the first batch, since an iterator may need a batch for its descriptors.
        self.description = Description(type(iterator).__name__)
        self._declared: list[list[DataDesc]] = []
        #: The complaint, if the batch size lies on another axis than the one taken for the rows.
        self._doubt = ""
        #: The last batch's own descriptors and shapes, and the names and batch axes they gave.
        self._form: object = None
        self._names: tuple[Hashable, ...] = ()
        self.axes: list[int] = []

    def read(self, item: DataBatch, trim: bool = True, copy: bool = True) -> Batch:
        """The batch's real rows, or with ``trim`` off all its rows."""
        if not self._declared:
            first = item[0] if isinstance(item, list) and item else item
            self._declared = [_declared(self._iterator, first, side) for side in ("data", "label")]
        found = read_batch(item, *self._declared, ignore_pad=not trim, stated=self._stated)
        fields = [*found.data, *found.label]
        if copy:
            # NumPy knows its shapes without a call into MXNet, here and in any later cut.
            fields = [field if is_csr(field) else as_numpy(field) for field in fields]
        key, pad = found.bucket_key, found.pad
        batch = Batch(self._names, fields, found.rows, False, not copy, key, found.index, pad)
        form = found.data_descs, found.label_descs, len(found.data), list(map(shape_of, fields))
        if form != self._form:
            self._name_fields(batch, found)
            self._form = form
        if found.pad and self._doubt:
            raise ValueError(self._doubt)
        return join([(batch, 0, batch.rows)], self.axes) if copy or batch.pad else batch

    def _name_fields(self, batch: Batch, found: Contents) -> None:
        # An iterator with buckets may declare other arrays for each bucket.
        data = found.data_descs or descriptors(self._iterator, "data")
        label = found.label_descs or (descriptors(self._iterator, "label") if found.label else [])
        names = _names(data, found.data, "data", 0)
        self._names = batch.names = names + _names(label, found.label, "label", len(names))
        if self._form is None:
            self._describe(batch, found, [*data, *label])
        fields, shapes = zip(batch.names, batch.arrays), list(map(shape_of, batch.arrays))
        self.axes = [self.description.batch_axis(*field, self._stated) for field in fields]
        common_rows(batch.names, shapes, self.axes)  # A cut would hide a mismatch.

    def _describe(self, batch: Batch, found: Contents, descs: list[DataDesc]) -> None:
        given, nominal = found.rows + found.pad, getattr(self._iterator, "batch_size", None) or 0
        key = getattr(self._iterator, "default_bucket_key", None)
        widest = {desc.name: tuple(desc.shape) for side in self._declared for desc in side}
        self.description = self.description._replace(
            labels=frozenset(batch.names[len(found.data) :]),
            layouts={desc.name: desc.layout for desc in descs if desc.layout is not None},
            batch_size=found.size or nominal or None,
            default_bucket=None if key is None else (key, widest),
        )
        # batch_size may be one device's. A DataDesc that is given no layout has NCHW.
        (name, array), sizes = (batch.names[0], batch.arrays[0]), (nominal, nominal * found.parts)
        stated = self._stated and self._stated(name, array)
        unstated = descs and descs[0].layout in (None, "NCHW") and not stated
        if unstated and given == found.size not in sizes and shape_of(array)[1:2] == (nominal,):
            self._doubt = (
                f"this {self.description.name} has batch_size={nominal}, but declares {name!r} "
                f"with shape {shape_of(array)} and no layout, so its filler can't be found. Give "
                "the adapter or the DataDesc a layout: 'TN' if it is time-major, else 'NT'."
            )


def stock_length(iterator: Any) -> Length | None:
    """The length of a pass, if this is one of MXNet's iterators and shows it."""
    if type(iterator) is BucketSentenceIter:
        return Length(len(iterator.idx), iterator.batch_size)
    if (rows := inspection.rows_in(iterator)) is None or inspection.rolls_over(iterator):
        return None
    size = iterator.batch_size
    return Length.of(rows - rows % size * (iterator.last_batch_handle == "discard"), size)


def refuse_mispaired_labels(iterator: Any) -> None:
    if type(iterator) is NDArrayIter and iterator.shuffle:
        in_memory = {isinstance(array, nd.NDArray) for _, array in iterator.data + iterator.label}
        if len(in_memory) > 1:
            raise ValueError(
                "a shuffled NDArrayIter over both h5py and in-memory arrays pairs rows with the "
                "wrong labels. Read the file with mxbridge.HDF5Dataset, or pass shuffle=False."
            )


def _declared(iterator: object, batch: DataBatch, side: str) -> list[DataDesc]:
    try:
        return descriptors(iterator, side)
    except Exception:
        if getattr(batch, side, None) and not descriptors(batch, side):
            raise
        return []  # The batch has no such arrays, or describes them itself.


def _names(
    descs: list[DataDesc], given: Sequence[object], side: str, first: int
) -> tuple[Hashable, ...]:
    if not (descs and given):
        return tuple(range(first, first + len(given)))
    if len(descs) != len(given):
        raise ValueError(
            f"provide_{side} names {[desc.name for desc in descs]}, but the batch holds "
            f"{len(given)} {side} arrays. Have the iterator declare each array that it gives."
        )
    return tuple([desc.name for desc in descs])
