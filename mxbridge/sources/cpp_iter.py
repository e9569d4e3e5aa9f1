"""MXNet's C++ iterators (CSVIter, LibSVMIter, ImageRecordIter...), bare or inside a user's class.

* With ``round_batch`` on, they fill the last batch by wrapping around, and after ``reset()`` go on
  behind those rows. So the filler of one pass is carried to the front of the next.
* A ``reset()`` in mid-pass can't be trusted. The thread that reads ahead may have wrapped already,
  and the text parsers first give what is left of their current chunk. So a pass is read to its end.
* ImageRecordIter leaves old values of ``pad`` on full batches, a last one included. With
  ``round_batch`` off, it reports no ``pad`` at all over rows that it has not written.
* The text parsers misread numbers such as 1.05e+02, as 104.99999.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any, Callable, Hashable, Iterator, List, NamedTuple, Tuple

import numpy as np
from mxnet.io import DataBatch, MXDataIter
from mxnet.ndarray import NDArray

from ..batch import host
from ..batch.arrays import is_csr
from ..batch.record import Batch, join
from .base import Description, Length, PassPlan, Stated, in_turn
from .data_iter import DataIterSource
from .inspection import cores_of, shadowed

# The thread reads at most 16 batches ahead, so it can't reach the end of a file this long at once.
_LONG = 24
# The bits of a NaN that no file holds.
_UNWRITTEN = 0x7FC0BEEF
#: Rows ``start:stop`` of batches that nothing will overwrite.
_Rows = List[Tuple[Batch, int, int]]


class _Read(NamedTuple):
    batch: Batch
    pad: int
    ids: Any


class _Mark(int):
    """Stands in for a C++ iterator's ``_debug_at_begin`` until ``close()``, with an equal value.

    ``next()`` sets that flag to False and ``reset()`` to True. So a mark that is still there shows
    that nobody has used the iterator, and nothing else shows that.
    """


class MXDataIterSource(DataIterSource):
    """A class that turns out to read none of its C++ iterators is read like any other DataIter."""

    def __init__(self, iterator: Any, stated: Stated | None) -> None:
        super().__init__(iterator, stated)
        self._cores = cores_of(iterator)
        #: The C++ iterator whose batches we get, once a read has shown it, and our marks.
        self._core: Any = None
        self._marks = _Mark(False), _Mark(True)
        #: The batch from that read, to be given again, and whether that batch opens the data.
        self._first: list[DataBatch] = []
        self._untouched = False
        self._size, self._images = 0, False
        #: Two resets bring the iterator to its start, so an abandoned pass needn't be read out.
        self._rewinds = False
        #: A user's class has called reset() on reaching the end.
        self._resets_itself = False
        self._wraps: bool | None = None
        self._total: int | None = None
        #: The rows that the next pass will lack; None if there is no telling where it will start.
        self._carry: _Rows | None = None
        self._only_batch: Batch | None = None
        #: Set once all batches are known to look alike. The iterator's threads fill the CPU, so
        #: the time spent describing each batch anew would be taken from those threads.
        self._names: tuple[Hashable, ...] = ()
        #: The batch that a C++ iterator last gave to this source's call on the user's class.
        self._inner: DataBatch | None = None
        #: The label buffers that hold ``_UNWRITTEN``, by address, and the last batch's such rows.
        self._stamped: set[int] = set()
        self._unwritten: int | None = None

    @property
    def description(self) -> Description:
        own, bare = super().description, isinstance(self._iterator, MXDataIter)
        length = Length.of(self._total, self._size) if bare and self._total else own.length
        rereads = bare and not self._images
        return own._replace(length=length, steady=bare, background=True, rereads=rereads)

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        it = self._iterator  # A user's class may read its C++ iterator from a thread of its own.
        batches = self._corrected()
        return in_turn(self._name, it, batches, lambda: it is self._core and self._marked(it))

    def close(self) -> None:
        for core in filter(self._marked, self._cores):
            core._debug_at_begin = bool(core._debug_at_begin)

    def _mark(self, core: MXDataIter) -> None:
        core._debug_at_begin = self._marks[core._debug_at_begin]

    def _marked(self, core: MXDataIter) -> bool:
        return core._debug_at_begin is self._marks[core._debug_at_begin]

    def _corrected(self) -> Iterator[Batch]:
        if self._cores and self._core is None:
            self._find_core()
        if self._core is None:
            yield from self._batches(resets=not self._first)
        elif self._only_batch is None:
            yield from self._pass(self._rewind())
        if self._only_batch is not None:
            yield join([(self._only_batch, 0, self._only_batch.rows)], self._records.axes)

    def _find_core(self) -> None:
        """Read one batch, and see which C++ iterator it came from."""
        openings = [(core, core.first_batch) for core in self._cores]
        # An iterator that has been used may be in mid-pass, where a reset is the last resort.
        for resets in [True] if all(opening for _, opening in openings) else [False, True]:
            for core in self._cores:
                self._mark(core)
            if resets:
                with _ignoring_reset([core for core in self._cores if core.first_batch]):
                    super()._reset()
            self._first = []
            self._first = [self._next()]
            for core, opening in openings:
                if core._debug_at_begin is False or core.first_batch is not opening:
                    self._core, self._size, self._untouched = core, core.batch_size, bool(opening)
                    # Of all the C++ iterators, ImageRecordIter alone gives 0 as every row's id.
                    ids = getattr(opening, "index", None)
                    self._images = ids is not None and len(ids) > 1 and not ids.any()
                    return
        self.close()
        self._cores = []

    def _pass(self, queue: _Rows) -> Iterator[Batch]:
        """A pass that begins with the rows in ``queue``."""
        carried = seen = _count(queue)
        untouched, self._untouched = self._untouched, False
        for before, read, is_last in self._sweep():
            seen += read.batch.rows
            if not is_last:
                if read.pad and untouched:
                    raise self._lost_count("reports filler before its last batch")
                queue.append((read.batch, 0, read.batch.rows))
                yield self._pop(queue)
                continue
            # From the true start, the last batch's pad is never an old value.
            filler = seen - self._total if carried and self._total else read.pad
            if filler not in (0, read.pad):
                raise self._lost_count()
            if self._images and not (filler or self._wraps):
                filler = seen - self._total if self._total else self._count_unwritten()
                self._wraps = False if filler else None
            self._total = seen - filler
            queue.append((read.batch, 0, read.batch.rows - filler))
            if filler and self._wraps is None:
                self._wraps = self._images or _wrapped(before, read)
            if not filler or self._wraps is not None:
                self._carry = _last_rows(read, filler if self._wraps else 0)
        if self._total and self._total < self._size:
            # With fewer rows than a batch, a later wrap would overrun the file and fail.
            self._only_batch = self._pop(queue)
        while _count(queue):
            yield self._pop(queue)

    def _rewind(self) -> _Rows:
        """Bring the iterator to a pass's start, and return the rows that it will leave out."""
        if self._untouched:
            return []  # A reset could lose the first rows.
        carry, self._carry = self._carry, None
        if not self._marked(self._core):  # Someone else has used the iterator.
            carry, self._resets_itself = None, False
        if carry is None and not self._rewinds:
            carry = self._find_place()
        if carry is None:
            self._reset()  # This reset clears a wrap, if there was one.
        self._reset()
        return carry or []

    def _find_place(self) -> _Rows | None:
        """Read passes until only one account of their lengths and pads is left."""
        accounts: set[tuple[int | None, int, bool]] = set()  # Total, carry, and if it wraps.
        for attempt in range(self._size + 4):
            if attempt:
                self._reset()
            rows, before, last = 0, None, None
            for before, last, _ in self._sweep():  # noqa: B007
                rows += self._size
                if self._rewinds:
                    return None
            if last is None and not attempt:
                continue
            if last is None or not last.pad or self._wraps is False:
                return []
            if not self._images and (wraps := _wrapped(before, last)) is not None:
                self._wraps = wraps
                return _last_rows(last, last.pad * wraps)
            if not accounts:
                accounts = {(self._total, 0, True), (self._total, last.pad, True), (None, 0, False)}
                continue
            accounts = {
                (found, filler * wraps, wraps)
                for total, carried, wraps in accounts
                for filler in {last.pad, 0 if wraps else last.pad}
                # Where the rows divide evenly, no batch ever has a pad.
                if (found := carried + rows - filler) % self._size and total in (None, found)
            }
            if len(accounts) == 1:
                self._total, carried, self._wraps = accounts.pop()
                return _last_rows(last, carried)
            if not accounts:
                break
        raise self._lost_count()

    def _sweep(self) -> Iterator[tuple[_Read | None, _Read, bool]]:
        """The rest of the iterator's pass: the batch before, the batch, and if it is the last."""
        before, read, count = None, self._read(), 1
        while read is not None:
            following = self._read()
            if count == 2 and before is not None and read.ids is not None:
                self._images = not (np.any(before.ids) or np.any(read.ids))
            # A class with a generator may leave resetting to that, and then can't be reset twice.
            self._rewinds |= self._images and count >= _LONG and self._items is self._iterator
            yield before, read, following is None
            before, read, count = read, following, count + 1

    def _read(self) -> _Read | None:
        item = self._next()
        self._mark(self._core)
        self._resets_itself = item is None and bool(self._core._debug_at_begin)
        if item is None:
            return None
        if self._names:
            fields = [host.duplicate(host.view(array)) for array in item.data + item.label]
            batch = Batch(self._names, fields, self._size, owned=True, index=item.index)
        else:
            batch = self._records.read(item, trim=False)
            if self._iterator is self._core and not any(map(is_csr, batch.arrays)):
                self._names = batch.names
        if self._images and self._iterator is self._core and not self._total:
            self._stamp(item)
        pad, ids = getattr(item, "pad", None) or 0, getattr(item, "index", None)
        if self._inner is not None and not pad:  # The class may have dropped both.
            pad, ids = self._inner.pad, self._inner.index
            if pad and batch.rows != self._size:
                if self._images or ids[-pad] == 0:
                    raise self._lost_count("cuts off rows that its next pass would lack")
                pad = 0
        return _Read(batch, pad, ids)

    def _next(self) -> DataBatch | None:
        if self._first:
            return self._first.pop()
        with contextlib.ExitStack() as stack:
            self._inner = None
            for core in self._cores:
                watched = functools.partial(self._next_of, core.next, threading.get_ident())
                stack.enter_context(shadowed(core, next=watched))
            if self._items is None:
                # A class's own __iter__ may begin with a reset, which would be one too many.
                at_start = [c for c in self._cores if c.first_batch or c._debug_at_begin]
                stack.enter_context(_ignoring_reset(at_start))
            return super()._next()

    def _next_of(self, stock_next: Callable[[], DataBatch], reading_thread: int) -> DataBatch:
        """Stands in for a C++ iterator's ``next``, to see each batch before a user's class does."""
        batch = stock_next()
        if not self._images:
            for array in batch.data + batch.label:
                _mend_whole_numbers(array)
        if threading.get_ident() == reading_thread:
            self._inner = batch
        return batch

    def _stamp(self, batch: DataBatch) -> None:
        """Count the rows that still hold our stamp, and stamp the buffer for its next use."""
        bits = host.view(batch.label[0]).view(np.uint32).reshape(self._size, -1)[:, 0]
        known = bits.ctypes.data in self._stamped
        self._unwritten = int((bits == _UNWRITTEN).sum()) if known else None
        self._stamped.add(bits.ctypes.data)
        bits[:] = _UNWRITTEN

    def _count_unwritten(self) -> int:
        """The last batch's garbage rows. A short file takes more passes until a buffer recurs."""
        while self._unwritten is None:
            self._core.reset()
            for batch in self._core:
                self._stamp(batch)
        self._mark(self._core)
        return self._unwritten

    def _reset(self) -> None:
        if not self._resets_itself:
            super()._reset()
        self._resets_itself = False

    def _pop(self, queue: _Rows) -> Batch:
        """Take a full batch from the queue's front, or all that is left."""
        wanted, taken = self._size, []
        while wanted and queue:
            batch, start, stop = queue.pop(0)
            if stop - start > wanted:
                queue.insert(0, (batch, start + wanted, stop))
                stop = start + wanted
            taken.append((batch, start, stop))
            wanted -= stop - start
        if taken != [(batch, 0, batch.rows)]:
            batch = join(taken, self._records.axes)
        if self._images:
            batch.index = None
        return batch

    def _lost_count(self, how: str = "gives a different number of rows in each pass") -> Exception:
        return RuntimeError(
            f"this {self._name} {how}, so its filler can't be told from its data. Keep the "
            "file unchanged, and inside your class put each MXNet iterator in a DataLoaderIter."
        )


def _ignoring_reset(cores: list[MXDataIter]) -> contextlib.ExitStack:
    """Shield iterators that stand at a pass's start, where one more reset would lose rows."""
    stack = contextlib.ExitStack()
    for core in cores:
        stack.enter_context(shadowed(core, reset=lambda: None))
    return stack


def _mend_whole_numbers(array: NDArray) -> None:
    """Round each column that is whole to within the parser's error. Losses and Embedding cut."""
    if array.ndim <= 2 and array.dtype == np.float32 and not is_csr(array):
        values = host.view(array)
        whole = np.rint(values)
        if (whole != values).any():
            with np.errstate(invalid="ignore"):
                near = abs(values - whole) <= np.minimum(abs(whole), 2**19) * 2**-22
            np.copyto(values, whole, where=near.all(0))


def _count(rows: _Rows) -> int:
    return sum(stop - start for _, start, stop in rows)


def _last_rows(read: _Read, rows: int) -> _Rows:
    return [(read.batch, read.batch.rows - rows, read.batch.rows)] if rows else []


def _wrapped(before: _Read | None, last: _Read) -> bool | None:
    """Whether the filler is the next pass's first rows, or left over from the batch before."""
    if before is None or last.ids is None:
        return None
    return not np.array_equal(before.ids[-last.pad :], last.ids[-last.pad :])
