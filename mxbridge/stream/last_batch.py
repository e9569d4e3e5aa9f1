"""What becomes of a batch with too few rows: pad it, keep it, drop it, or lend it some."""

from __future__ import annotations

import copy
import functools
from typing import Any, Generator, Iterator, Sequence

from ..batch import arrays
from ..batch.casting import check_shape
from ..batch.record import Batch, join
from ..batch.shares import fair_shares, module_shares
from ..sources.base import Length, Source
from .options import Options

# A batch size as large as this, over less data, is a way of asking for all of it.
_ALL_AT_ONCE = 1 << 16


class LastBatch:
    def __init__(self, source: Source, size: int, axes: Sequence[int], options: Options) -> None:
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
            raise ValueError(
                f"Module can't split a batch of {size} rows over {len(self._loads)} devices: it "
                f"would leave one without rows. Use a batch size of {self._next_split(size)}, or "
                "fewer devices."
            )
        if self._policy == "discard" and source.lockstep:
            raise ValueError(
                "with num_parts, last_batch='discard' could drop a step from some parts only, and "
                "the others would wait for it for ever. Give last_batch='discard' to the sampler."
            )

    def apply(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        if self.lends:
            batches = self._lend(batches)
        elif self._policy == "discard":
            batches = self._drop_last(batches)
        return map(self._pad, batches) if self._for_module else batches

    def count(self, length: Length) -> int | None:
        if self._policy != "discard" or length.batches is None:
            return length.batches
        return None if length.tail is None else length.batches - (length.tail < self.size)

    def _pad(self, batch: Batch) -> Batch:
        if batch.rows == self.size or (self._policy == "keep" and self._splits(batch.rows)):
            return batch
        rows = self._next_split(max(batch.rows, self.size))
        for name, array, shape, axis in zip(batch.names, batch.arrays, batch.shapes, self._axes):
            if axis >= 0 and not arrays.is_csr(array):
                check_shape(name, arrays.with_length(shape, axis, rows))
        padded = copy.copy(batch)
        padded.arrays = [
            array if axis < 0 else arrays.repeat_rows(array, rows, axis)
            for array, axis in zip(batch.arrays, self._axes)
        ]
        padded.shapes = [array.shape for array in padded.arrays]
        padded.pad = rows - batch.rows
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
        batch.shapes, batch.after = [array.shape for array in batch.arrays], after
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
    before: int, tail: int, size: int, loads: tuple[float, ...], for_module: bool
) -> int:
    """The fewest rows to move so that both batches reach every device, within its usual share.

    Module's rounding makes that impossible for a few sizes, and then the least excess wins. If
    no loan lets both batches reach every device, none is made.
    """
    shares = module_shares if for_module else fair_shares
    usual = shares(size, loads)
    best, least = 0, None
    for lent in range(before):
        both = shares(before - lent, loads), shares(tail + lent, loads)
        if all(len(each) == len(loads) for each in both):
            excess = max(0, *(rows - limit for each in both for rows, limit in zip(each, usual)))
            if not excess:
                return lent
            cost = tail + lent > size, excess
            if least is None or cost < least:
                best, least = lent, cost
    return best
