"""What becomes of a batch with too few rows: pad it, keep it, drop it, or lend it some."""

from __future__ import annotations

import copy
import functools
from typing import TYPE_CHECKING, Sequence

from ..batch import arrays
from ..batch.casting import check_shape, to_ndarray
from ..batch.record import Batch, is_text, join
from ..batch.shares import fair_shares, module_shares
from ..sources.base import Description, Length
from .fields import AdapterOptions

if TYPE_CHECKING:
    from .pipeline import Pass

# A batch size as large as this, over less data, is a way of asking for all the data.
_ALL_AT_ONCE = 1 << 16


class LastBatch:
    def __init__(
        self, source: Description, size: int, axes: Sequence[int], options: AdapterOptions
    ) -> None:
        self._policy, self._for_module, self._axes = options.last_batch, options.for_module, axes
        self._loads, self._lends = tuple(options.loads), options.lends
        self._shares = module_shares if options.for_module else fair_shares
        self._pads = options.for_module and self._policy != "keep"
        # Module binds to this size. Padding keeps the source's size, or a small validation set
        # would have another size than the training set.
        total = source.total_rows
        shrinks = self._policy == "keep" or (self._policy == "pad" and size >= _ALL_AT_ONCE)
        self.size = total if shrinks and total and total < size and self._splits(total) else size
        if self._for_module and not self._splits(self.size):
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

    def shape(self, head: Batch, rest: Pass) -> Batch | None:
        """The consumer's next batch, given the source's next batch. None ends the pass."""
        batch: Batch | None = head
        if self._lends or rest.place[2]:
            batch = self._recut(head, rest)
        elif head.rows < self.size and self._policy == "discard":
            batch = self._unless_last(head, rest)
        if batch is None or not self._for_module:
            return batch
        if batch.rows != self.size and (self._pads or not self._splits(batch.rows)):
            batch = self._padded(batch, rest.before)
        if self._pads:
            count, rows = rest.description.length
            # The consumer may change a batch in place before its rows serve as filler.
            is_lender = head.offset + 1 == count and rows and self.borrows(rows)
            rest.before = self.joined([(head, 0, head.rows)]) if is_lender else head
        return batch

    def borrows(self, rows: int) -> bool:
        """Repeating one row on a device would give BatchNorm a variance of 0 to learn from."""
        return self._pads and rows < self.size and rows <= len(self._loads)

    def after_discarding(self, length: Length) -> Length:
        if length.batches is None or length.last_rows is None:
            return Length()
        return Length(length.batches - int(length.last_rows < self.size), self.size)

    def _recut(self, head: Batch, rest: Pass) -> Batch:
        """Move rows from ``head`` into a short batch behind it, so that both reach every device."""
        short, cut = rest.look(1), rest.place[2]
        if not isinstance(short, Batch) or not self._alike(head, short):
            return head
        if cut <= 0 and short.rows < self.size:
            lent = _best_loan(head.rows, short.rows, self.size, self._loads, self._for_module)
            if lent and not cut:
                first = self.joined([(head, 0, head.rows - lent)])
                first.offset, first.cut = head.offset - 1, first.rows
                return first
            cut = lent and head.rows - lent
        return self.joined([(head, cut, head.rows), (short, 0, short.rows)]) if cut > 0 else head

    def _unless_last(self, short: Batch, rest: Pass) -> Batch | None:
        last = rest.look(1)
        if last is None:
            return None
        # Take back what a last batch has borrowed, as an EpochSampler's last batch does.
        lacking = self.size - short.rows
        can_give = isinstance(last, Batch) and lacking <= last.rows < self.size
        if isinstance(last, Batch) and can_give and self._alike(short, last) and not rest.look(2):
            return self.joined([(short, 0, short.rows), (last, 0, lacking)])
        return short

    def _padded(self, batch: Batch, before: Batch | None) -> Batch:
        rows = max(batch.rows, self.size)
        while not self._splits(rows):
            rows += 1
        for name, array, shape, axis in zip(batch.names, batch.arrays, batch.shapes, self._axes):
            if axis >= 0 and not arrays.is_csr(array):
                check_shape(name, arrays.with_length(shape, axis, rows))
        padded = copy.copy(batch)
        if before is not None and self.borrows(batch.rows) and self._alike(before, batch):
            borrowed = min(before.rows, rows - batch.rows)
            padded = self.joined([(batch, 0, batch.rows), (before, 0, borrowed)])
            padded.index = batch.index if padded.index is None else padded.index
        if padded.indexes_rows():
            padded.index = arrays.repeat_rows(padded.index, rows, 0)
        padded.arrays = [
            own if axis < 0 else arrays.repeat_rows(array, rows, axis)
            for own, array, axis in zip(batch.arrays, padded.arrays, self._axes)
        ]
        padded.shapes = [array.shape for array in padded.arrays]
        padded.rows, padded.pad, padded.offset = batch.rows, rows - batch.rows, batch.offset
        return padded

    def _alike(self, first: Batch, second: Batch) -> bool:
        return first.bucket_key == second.bucket_key and all(
            axis < 0 or one[:axis] + one[axis + 1 :] == other[:axis] + other[axis + 1 :]
            for one, other, axis in zip(first.shapes, second.shapes, self._axes)
        )

    def joined(self, pieces: Sequence[tuple[Batch, int, int]]) -> Batch:
        batch = join(pieces, self._axes)
        # An array without values comes back as NumPy.
        batch.arrays = [a if is_text(a) else to_ndarray("", a, None, True)[0] for a in batch.arrays]
        batch.shapes, batch.offset = list(map(arrays.shape_of, batch.arrays)), pieces[-1][0].offset
        return batch

    def _splits(self, rows: int) -> bool:
        return len(self._shares(rows, self._loads)) == len(self._loads)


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

    def cost(lent: int) -> tuple[bool, bool, int]:
        both = shares(before - lent, loads), shares(last + lent, loads)
        if any(len(each) < len(loads) for each in both):
            return True, False, 0
        excess = max(0, *(rows - limit for each in both for rows, limit in zip(each, usual)))
        return False, last + lent > size, excess

    return min(range(before), key=cost)
