"""What becomes of a batch with too few rows: pad it, keep it, drop it, or lend it some."""

from __future__ import annotations

import copy
import functools
import warnings
from collections import Counter
from typing import Any, Callable, Generator, Iterator, Sequence

from ..batch import arrays
from ..batch.casting import check_shape, to_ndarray
from ..batch.record import Batch, is_text, join
from ..batch.shares import fair_shares, module_shares
from ..sources.base import Length, Traits
from .options import Options

# A batch size as large as this, over less data, is a way of asking for all of it.
_ALL_AT_ONCE = 1 << 16


class LastBatch:
    def __init__(self, source: Traits, size: int, axes: Sequence[int], options: Options) -> None:
        self._policy = options.last_batch
        self._for_module = options.for_module
        self._axes = axes
        self._loads = tuple(options.loads)
        self._shares = module_shares if options.for_module else fair_shares
        # Module binds to this size. Padding keeps the source's, or a small validation set would
        # have another than the training set.
        total = source.total_rows
        shrinks = self._policy == "keep" or (self._policy == "pad" and size >= _ALL_AT_ONCE)
        if shrinks and total and total < size and self._splits(total):
            size = total
        self.size = size
        #: Batches may be cut anew, so that they don't correspond one to one with the source's.
        self.lends = self._policy == "keep" and len(self._loads) > 1
        if self._for_module and not self._splits(size):
            larger = next(filter(self._splits, range(size, size + 4096)), None)
            raise ValueError(
                f"Module can't split a batch of {size} rows over {len(self._loads)} devices: it "
                "would leave one without rows. Use "
                + (f"a batch size of {larger}" if larger else "a more even work_load_list")
                + ", or fewer devices."
            )
        if self._policy == "discard" and source.lockstep:
            raise ValueError(
                "with num_parts, last_batch='discard' could drop a step from some parts only, and "
                "the others would wait for it for ever. Give last_batch='discard' to the sampler."
            )

    def apply(
        self, batches: Iterator[Batch], before: Batch | None, length: Callable[[], Length]
    ) -> Iterator[Batch]:
        """The rest of a pass as the consumer gets it. ``before`` is the batch that it follows."""
        if self.lends:
            batches = self._lend(batches)
        elif self._policy == "discard":
            batches = self._drop_last(batches)
        return self._pad_all(batches, before, length) if self._for_module else batches

    def borrows_filler(self, rows: int) -> bool:
        """Repeating one row on a device would give BatchNorm a variance of 0 to learn from."""
        few = rows < self.size and rows <= len(self._loads)
        return few and self._for_module and self._policy != "keep"

    def count(self, length: Length) -> int | None:
        if self._policy != "discard" or length.batches is None:
            return length.batches
        return None if length.last_rows is None else length.batches - (length.last_rows < self.size)

    def _pad_all(
        self, batches: Iterator[Batch], before: Batch | None, length: Callable[[], Length]
    ) -> Iterator[Batch]:
        padded: Counter[Any] = Counter()
        size, last_lender = self.size, None
        for batch in batches:
            given = batch
            if batch.rows != size and not (self._policy == "keep" and self._splits(batch.rows)):
                given = self._pad(batch, before)
                padded[batch.bucket_key] += 1
                # A bucket's rows may end in two short batches, but not in three.
                if batch.bucket_key is not None and padded[batch.bucket_key] == 3:
                    warnings.warn(
                        f"bucket {batch.bucket_key} has batches of {batch.rows} rows, and each is "
                        f"filled up to {self.size}. If the sampler gives longer sequences "
                        "fewer rows on purpose, pass last_batch='keep'.",
                        stacklevel=2,
                    )
            if last_lender is None:
                count, rows = length()
                last_lender = count - 1 if count and rows and self.borrows_filler(rows) else 0
            before = batch
            if batch.after[1] == last_lender:
                # The consumer may change this batch in place before its rows serve as filler.
                before = self._joined([(batch, 0, batch.rows)], batch.after)
            yield given

    def _pad(self, batch: Batch, before: Batch | None) -> Batch:
        rows = self._next_split(max(batch.rows, self.size))
        for name, array, shape, axis in zip(batch.names, batch.arrays, batch.shapes, self._axes):
            if axis >= 0 and not arrays.is_csr(array):
                check_shape(name, arrays.with_length(shape, axis, rows))
        padded = copy.copy(batch)
        if before is not None and self.borrows_filler(batch.rows) and self._alike(before, batch):
            pieces = [(batch, 0, batch.rows), (before, 0, min(before.rows, rows - batch.rows))]
            padded = self._joined(pieces, batch.after)
            padded.index = batch.index if padded.index is None else padded.index
        if padded.indexes_rows():
            padded.index = arrays.repeat_rows(padded.index, rows, 0)
        padded.arrays = [
            own if axis < 0 else arrays.repeat_rows(array, rows, axis)
            for own, array, axis in zip(batch.arrays, padded.arrays, self._axes)
        ]
        padded.shapes = [array.shape for array in padded.arrays]
        padded.rows, padded.pad = batch.rows, rows - batch.rows
        return padded

    def _drop_last(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in batches:
            short: list[Batch] = []
            following: Batch | None = batch
            while following is not None and following.rows < self.size:
                if len(short) == 2:
                    yield short.pop(0)
                short.append(following)
                following = yield from _after(short, batches)
            if following is not None:
                yield from (*short, following)
            elif len(short) == 2:
                yield self._topped_up(*short)

    def _topped_up(self, before: Batch, last: Batch) -> Batch:
        """Take back what a last batch has borrowed, as an EpochSampler's does."""
        lacking = self.size - before.rows
        if last.rows < lacking or not self._alike(before, last):
            return before
        return self._joined([(before, 0, before.rows), (last, 0, lacking)], last.after)

    def _lend(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        held = next(batches, None)
        while held is not None:
            following = yield from _after([held], batches)
            lent = self._rows_to_lend(held, following) if following else 0
            if following and lent:
                yield from self._recut(held, following, held.rows - lent)
                following = next(batches, None)
            else:
                yield held
            held = following

    def _rows_to_lend(self, held: Batch, short: Batch) -> int:
        if short.rows >= self.size or not self._alike(held, short):
            return 0
        return _best_loan(held.rows, short.rows, self.size, self._loads, self._for_module)

    def _recut(self, held: Batch, short: Batch, cut: int) -> Iterator[Batch]:
        # To resume between the two, read both again and pass over the first.
        plan, offset, _ = held.after
        yield self._joined([(held, 0, cut)], (plan, offset - 1, 1))
        yield self._joined([(held, cut, held.rows), (short, 0, short.rows)], short.after)

    def _alike(self, first: Batch, second: Batch) -> bool:
        return first.bucket_key == second.bucket_key and all(
            axis < 0 or one[:axis] + one[axis + 1 :] == other[:axis] + other[axis + 1 :]
            for one, other, axis in zip(first.shapes, second.shapes, self._axes)
        )

    def _joined(self, pieces: Sequence[tuple[Batch, int, int]], after: Any) -> Batch:
        batch = join(pieces, self._axes)
        # An array without values comes back as NumPy.
        batch.arrays = [a if is_text(a) else to_ndarray("", a, None, True)[0] for a in batch.arrays]
        batch.shapes, batch.after = list(map(arrays.shape_of, batch.arrays)), after
        return batch

    def _splits(self, rows: int) -> bool:
        return len(self._shares(rows, self._loads)) == len(self._loads)

    def _next_split(self, rows: int) -> int:
        while not self._splits(rows):
            rows += 1
        return rows


def _after(held: list[Batch], batches: Iterator[Batch]) -> Generator[Batch, None, Batch | None]:
    """Look one batch ahead. If that fails, the held batches still go out before the error."""
    try:
        return next(batches, None)
    except Exception:
        yield from held
        raise


@functools.lru_cache(maxsize=256)
def _best_loan(
    before: int, last: int, size: int, loads: tuple[float, ...], for_module: bool
) -> int:
    """The fewest rows to move so that both batches reach every device, within its usual share.

    Module's rounding makes that impossible for a few sizes, and then the least excess wins. If
    no loan lets both batches reach every device, none is made.
    """
    shares = module_shares if for_module else fair_shares
    usual = shares(size, loads)
    best, least = 0, None
    for lent in range(before):
        both = shares(before - lent, loads), shares(last + lent, loads)
        if all(len(each) == len(loads) for each in both):
            excess = max(0, *(rows - limit for each in both for rows, limit in zip(each, usual)))
            if not excess:
                return lent
            cost = last + lent > size, excess
            if least is None or cost < least:
                best, least = lent, cost
    return best
