"""MXNet's C++ iterators (CSVIter, LibSVMIter, ImageRecordIter...), bare or inside a user's class.

* With ``round_batch`` on, they fill the last batch by wrapping around, and after ``reset()`` go on
  behind those rows. So the filler of one pass is carried to the front of the next.
* A ``reset()`` in mid-pass can't be trusted. The thread that reads ahead may have wrapped already,
  and the text parsers first give what is left of their current chunk. So a pass is read to its end.
* ImageRecordIter leaves old values of ``pad`` on full batches, a last one included.
"""

from __future__ import annotations

import warnings
from typing import Any, Hashable, Iterator, NamedTuple

import numpy as np
from mxnet.io import MXDataIter

from ..batch import host
from ..batch.arrays import is_csr
from ..batch.record import Batch, join
from .base import Length
from .data_iter import DataIterSource
from .inspection import ignoring_reset, noting_reads
from .records import Records
from .row_queue import RowQueue

# The thread reads at most 16 batches ahead, so it can't reach the end of a file this long at once.
_LONG = 24


class _Read(NamedTuple):
    batch: Batch
    pad: int
    ids: Any


class MXDataIterSource(DataIterSource):
    """Reads a class that turns out to use none of its C++ iterators like any other."""

    def __init__(self, iterator: Any, cores: list[MXDataIter]) -> None:
        super().__init__(iterator)
        self.learn(steady=iterator is cores[0], background=True)
        self._cores = cores
        #: The one whose batches we get; None until a read has shown it.
        self._core: Any = None
        #: The batch that showed it, to be given again, and whether that opens the data.
        self._first: list[Any] = []
        self._untouched = False
        self._images = False
        #: Two resets bring it to the start, so that an abandoned pass needn't be read out.
        self._rewinds = False
        #: A user's class has called reset() on reaching the end.
        self._resets_itself = False
        self._wraps: bool | None = None
        self._total: int | None = None
        #: The rows that the next pass will lack; None if there is no telling where it will start.
        self._carry: RowQueue | None = None
        self._open: Iterator[Batch] = iter(())
        self._only_batch: Batch | None = None
        self._records: Records | None = None
        #: Set once all batches are known to look alike. The iterator's threads fill the cores, so
        #: the time spent describing each batch anew would be taken from them.
        self._names: tuple[Hashable, ...] = ()
        self._checks_labels = True

    def steps(self, moved: bool) -> Iterator[Batch]:
        if self._cores and self._core is None:
            self._find_core()
        if self._core is None:
            yield from self._rest_of_pass() if self._first else super().steps(moved)
            return
        if self._only_batch is None:
            self._open = self._pass(self._rewind(moved or self._core._debug_at_begin is not None))
            # Not `yield from`, which would close the pass if this generator is dropped.
            for batch in self._open:  # noqa: UP028
                yield batch
        if self._only_batch is not None:
            yield join([(self._only_batch, 0, self._only_batch.rows)], self._axes)

    def place(self) -> Any:
        # A user's class may read its iterator from a thread of its own.
        return self._iterator is self._core and self._core._debug_at_begin is None

    def disturbed(self) -> bool:
        if self._core is None:
            return super().disturbed()
        return self._moved() or self._core._debug_at_begin is not None

    def length(self) -> Length:
        known = self._total is not None and self._iterator is self._core
        return Length.of(self._total or 0, self._size) if known else super().length()

    def close(self) -> None:
        self._open = iter(())  # It refers to us, and would keep the iterator's buffers in a cycle.

    def _find_core(self) -> None:
        """Read one batch, and see which C++ iterator it came from."""
        openings = {id(core): core.first_batch for core in self._cores}
        # One that has been used may be in mid-pass, where a reset is the last resort.
        for resets in [True] if all(openings.values()) else [False, True]:
            with noting_reads(self._cores) as read:
                if resets:
                    with ignoring_reset([core for core in self._cores if core.first_batch]):
                        super()._reset()
                self._watch.before_pass()
                self._first = []
                self._first = [self._next()]
            if read:
                self._core, opening = read[0], openings[id(read[0])]
                self._size: int = self._core.batch_size
                self._untouched = opening is not None
                # Of all the C++ iterators, ImageRecordIter alone gives 0 as every row's id.
                ids = getattr(opening, "index", None)
                self._images = ids is not None and len(ids) > 1 and not ids.any()
                return
        self._cores = []

    def _pass(self, queue: RowQueue) -> Iterator[Batch]:
        carried = seen = queue.rows
        untouched, self._untouched = self._untouched, False
        for before, read, is_last in self._sweep():
            seen += read.batch.rows
            if not is_last:
                if read.pad and untouched:
                    raise self._lost_count("reports filler before its last batch")
                queue.push(read.batch)
                yield self._pop(queue)
                continue
            # From the true start, the last batch's pad is never an old value.
            filler = seen - self._total if carried and self._total else read.pad
            if filler not in (0, read.pad):
                raise self._lost_count()
            self._total = seen - filler
            queue.push(read.batch, stop=read.batch.rows - filler)
            if filler and self._wraps is None:
                self._wraps = self._images or _wrapped(before, read)
            if not filler or self._wraps is not None:
                self._carry = _last_rows(read, filler if self._wraps else 0)
        self._checks_labels = False
        if self._total and self._total < self._size:
            # With fewer rows than a batch, a later wrap would overrun the file and fail.
            self._only_batch = self._pop(queue)
        while queue.rows:
            yield self._pop(queue)

    def _rewind(self, moved: bool) -> RowQueue:
        """Bring the iterator to a pass's start, and return the rows that it will leave out."""
        if self._untouched:
            return RowQueue()  # A reset could lose its first rows.
        if moved:
            self._carry, self._resets_itself = None, False
        else:
            while not self._rewinds and next(self._open, None):
                pass
        carry, self._carry = self._carry, None
        if carry is None and not self._rewinds:
            carry = self._find_place()
        if carry is None:
            self._reset()  # This one clears a wrap, if there was one.
        self._reset()
        return carry or RowQueue()

    def _find_place(self) -> RowQueue | None:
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
                return RowQueue()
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
        self._resets_itself = item is None and self._core._debug_at_begin is True
        self._core._debug_at_begin = None
        if item is None:
            return None
        ids = getattr(item, "index", None)
        if self._names:
            fields = [host.duplicate(host.view(array)) for array in item.data + item.label]
            batch = Batch(self._names, fields, self._size, owned=True, index=ids)
        else:
            self._records = self._records or Records(self._iterator, item)
            batch = self._records.read(self, item, trim=False)
            self._axes = self._records.axes
            if self._iterator is self._core and not any(map(is_csr, batch.arrays)):
                self._names = batch.names
        return _Read(batch, getattr(item, "pad", None) or 0, ids)

    def _next(self) -> Any:
        if self._first:
            return self._first.pop()
        if self._items is not None:
            return super()._next()
        # A class's own __iter__ may begin with a reset, which would be one too many.
        with ignoring_reset([c for c in self._cores if c.first_batch or c._debug_at_begin]):
            return super()._next()

    def _reset(self) -> None:
        if not self._resets_itself:
            super()._reset()
        self._resets_itself = False

    def _pop(self, queue: RowQueue) -> Batch:
        batch = queue.pop(min(self._traits.batch_size or self._size, queue.rows), self._axes)
        if self._images:
            batch.index = None
        elif self._checks_labels:
            labels = [a for n, a in zip(batch.names, batch.arrays) if n in self._traits.labels]
            self._checks_labels = all(map(_check_classes, labels))
        return batch

    def _lost_count(self, how: str = "gives a different number of rows in each pass") -> Exception:
        return RuntimeError(
            f"this {self.traits.name} {how}, so its filler can't be told from its data. Keep the "
            "file unchanged, and inside your class put each MXNet iterator in a DataLoaderIter."
        )


def _check_classes(labels: Any) -> bool:
    """Warn of whole numbers that the parser has missed. Returns whether to look at later ones."""
    if is_csr(labels) or labels.dtype != np.float32:
        return False
    whole = np.rint(labels)
    if labels.tobytes() == whole.tobytes():
        return True
    # Above 2^16, an honest fraction can be as close as that.
    if np.abs(whole).max() < 2**16 and (abs(labels - whole) <= abs(whole) * 2**-22).all():
        warnings.warn(
            f"a label is {labels[labels != whole][0]!s}, and the others are whole numbers or as "
            "near to one. MXNet's parser misreads numbers such as 1.05e+02, and its losses and "
            "metrics cut 104.99999 down to class 104. Write the labels as integers, as in "
            "np.savetxt(path, labels, fmt='%d').",
            stacklevel=2,
        )
    return False


def _last_rows(read: _Read, rows: int) -> RowQueue:
    queue = RowQueue()
    queue.push(read.batch, start=read.batch.rows - rows)
    return queue


def _wrapped(before: _Read | None, last: _Read) -> bool | None:
    """Whether the filler is the next pass's first rows, or left over from the batch before."""
    if before is None or last.ids is None:
        return None
    return not np.array_equal(before.ids[-last.pad :], last.ids[-last.pad :])
