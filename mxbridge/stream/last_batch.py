"""What becomes of a batch with too few rows: pad it, keep it, drop it, or lend it some."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import TYPE_CHECKING, NamedTuple, Sequence

from ..batch import arrays
from ..batch.casting import check_shape, to_ndarray
from ..batch.record import Batch, Shape, is_text, join
from ..batch.shares import fair_shares, module_shares
from ..sources.base import Description, Length
from .fields import AdapterOptions, FieldPicker

if TYPE_CHECKING:
    from .pipeline import Item, Pass

# A batch size as large as this, over less data, is a way of asking for all the data.
_ALL_AT_ONCE = 1 << 16
# Module's rounding repeats within far fewer rows than this, so a larger loan is no better.
_LOANS_TRIED = 128


class ReaderNeeds(NamedTuple):
    """What the reader of a pass needs of a short batch. The default takes any batch as it is."""

    #: Each ``work_load_list`` that the reader may split batches by.
    loads: tuple[tuple[float, ...], ...] = ()
    #: The rows that each device should get, for BatchNorm's statistics.
    least: int = 1
    #: The reader fails on fewer rows than this.
    devices: int = 1
    #: The reader cuts filler off by itself.
    cuts_filler: bool = False
    #: Why the reader can't take a short batch, if it can't.
    objection: str = ""


class LastBatch:
    def __init__(
        self,
        source: Description,
        size: int,
        first: Batch,
        fields: FieldPicker,
        options: AdapterOptions,
    ) -> None:
        self._policy, self._for_module = options.last_batch, options.for_module
        self._loads, self._axes = options.loads, fields.axes
        self._is_auto = self._policy == "auto"
        self._pads = options.for_module and self._policy in ("pad", "discard")
        #: Under "auto", the adapter sets these for each pass.
        self.needs = ReaderNeeds((self._loads,) * options.lends)
        # Module binds to this size, so a small validation set keeps the size of the training set.
        total = source.total_rows
        shrinks = self._policy == "keep" or (self._policy != "discard" and size >= _ALL_AT_ONCE)
        self.size = total if shrinks and total and total < size and self._splits(total) else size
        widest = fields.default_bucket[1] if fields.default_bucket else {}
        #: The shapes of a full batch, in the largest bucket.
        self.shapes = [
            arrays.with_length(widest.get(name, own), axis, self.size)
            for name, own, axis in zip(first.names, first.shapes, self._axes)
        ]
        if self._for_module:
            check_split(self.size, self._loads)
        if self._policy == "discard" and source.lockstep:
            raise ValueError(
                "with num_parts, last_batch='discard' could drop a step from some parts only, and "
                "the others would wait for it for ever. Give last_batch='discard' to the sampler."
            )
        if source.repeats and not self._for_module:
            raise repeats_error("a Gluon loop")

    def shape(self, head: Batch, rest: Pass) -> Item:
        """The consumer's next batch, given the source's next batch. None ends the pass."""
        batch: Batch | None = head
        behind = rest.look(1) if self.needs.loads and head.offset >= rest.calm else None
        if rest.place[2] or (type(behind) is Batch and behind.rows < self.size):
            batch = self._recut(head, rest)
        elif head.rows < self.size and self._policy == "discard":
            batch = self._unless_last(head, rest)
        if batch is None or not self._for_module:
            return batch
        if batch.rows != self.size:
            if error := self.refusal(batch.rows, self.needs.devices):
                return error
            if (rows := self._rows_with_filler(batch)) > batch.rows:
                batch = self._padded(batch, rows, rest.before)
        if batch.repeated:
            batch = dataclasses.replace(batch, rows=0, pad=batch.rows + batch.pad)
        if self._pads:
            count, last_rows = rest.description.length
            # The consumer may change a batch in place before its rows serve as filler.
            is_lender = head.offset + 1 == count and last_rows and self.borrows(last_rows)
            rest.before = joined([(head, 0, head.rows)], self._axes) if is_lender else head
        return batch

    def refusal(self, rows: int, devices: int) -> ValueError | None:
        """The error for a batch that the reader can take neither as it is nor with filler."""
        why = self.needs.objection or (rows < devices and f"it has {devices} devices to feed")
        if not why or rows >= self.size or self.needs.cuts_filler:
            return None
        return ValueError(
            f"this data has a batch of {rows} rows among batches of {self.size}, which the module "
            f"can't take: {why}. Use mxbridge.Module. Or pass last_batch='discard' to drop a short "
            "last batch, or last_batch='pad' to have the module count filler as real rows."
        )

    def borrows(self, rows: int) -> bool:
        """Repeating one row on a device would give BatchNorm a variance of 0 to learn from."""
        return self._pads and rows < self.size and rows <= len(self._loads)

    def after_discarding(self, length: Length) -> Length:
        if length.batches is None or length.last_rows is None:
            return Length()
        return Length(length.batches - int(length.last_rows < self.size), self.size)

    def _recut(self, head: Batch, rest: Pass) -> Batch:
        """Move rows from ``head`` into a short batch behind it, or else join the two."""
        cut, short = rest.place[2], rest.look(1)
        if cut < 0 and isinstance(short, Batch):  # A stored state that leaves the cut to the loan.
            needs = ReaderNeeds((self._loads,))
            lent = _best_loan(head.rows, short.rows, head.rows, self.size, needs, self._for_module)
            cut = lent and head.rows - lent
        pieces = [(head, max(cut, 0), head.rows)]
        if cut > 0 and isinstance(short, Batch):  # The rest of head has been lent to that batch.
            pieces.append((short, 0, short.rows))
        while isinstance(short := rest.look(len(pieces)), Batch) and self._may_lend(pieces, rest):
            rows, (last, start, stop) = sum(b - a for _, a, b in pieces), pieces[-1]
            # Where a sampler sizes each batch on purpose, neither batch outgrows the larger one.
            most = self.size if rest.description.length.last_rows else max(rows, short.rows)
            limit = min(stop, most - short.rows + 1) if self._is_auto else stop
            lent = _best_loan(rows, short.rows, limit, self.size, self.needs, self._for_module)
            too_few = min(rows - lent, short.rows + lent) < self.needs.devices
            if too_few and not rest.description.lockstep:
                pieces.append((short, 0, short.rows))
            elif lent:
                first = joined([*pieces[:-1], (last, start, stop - lent)], self._axes)
                first.offset, first.cut = last.offset - 1, stop - lent
                return first
            else:
                break
        return head if pieces == [(head, 0, head.rows)] else joined(pieces, self._axes)

    def _may_lend(self, pieces: list[tuple[Batch, int, int]], rest: Pass) -> bool:
        head, short = pieces[0][0], rest.look(len(pieces))
        assert isinstance(short, Batch)
        if short.rows >= self.size or not (self.needs.loads and self._alike(head, short)):
            return False
        # A short batch in mid-pass is short on purpose. An EpochSampler ends in two.
        needed = not self._is_auto or short.rows < self.needs.devices
        return needed or rest.look(len(pieces) + 2) is None

    def _unless_last(self, short: Batch, rest: Pass) -> Batch | None:
        last = rest.look(1)
        if last is None:
            return None
        # Take back what a last batch has borrowed, as an EpochSampler's last batch does.
        lacking = self.size - short.rows
        can_give = isinstance(last, Batch) and lacking <= last.rows < self.size
        if isinstance(last, Batch) and can_give and self._alike(short, last) and not rest.look(2):
            return joined([(short, 0, short.rows), (last, 0, lacking)], self._axes)
        return short

    def _rows_with_filler(self, batch: Batch) -> int:
        needs = self.needs
        if self._is_auto:
            # A shape that the executors have already costs cuDNN no further search.
            is_usual = batch.bucket_key is None and self._agree(batch.shapes, self.shapes)
            if not needs.cuts_filler:
                return batch.rows
            return self.size if is_usual or needs.objection else needs.devices
        if not self._pads and self._splits(batch.rows):
            return batch.rows
        return next(filter(self._splits, itertools.count(max(batch.rows, self.size))))

    def _padded(self, batch: Batch, rows: int, before: Batch | None) -> Batch:
        for name, array, shape, axis in zip(batch.names, batch.arrays, batch.shapes, self._axes):
            if axis >= 0 and not arrays.is_csr(array):
                check_shape(name, arrays.with_length(shape, axis, rows))
        padded = donor = batch
        if before is not None and self.borrows(batch.rows) and self._alike(before, batch):
            donor = before
        while padded.rows < rows:
            more = donor, 0, min(donor.rows, rows - padded.rows)
            # The empty last piece gives the offset, and the fields that have no rows.
            padded = donor = joined([(padded, 0, padded.rows), more, (batch, 0, 0)], self._axes)
        padded.index = batch.index if padded.index is None else padded.index
        padded.rows, padded.pad = batch.rows, rows - batch.rows
        return padded

    def _alike(self, first: Batch, second: Batch) -> bool:
        """Whether the two batches' rows may share a batch."""
        same_kind = first.bucket_key == second.bucket_key and first.repeated == second.repeated
        return same_kind and self._agree(first.shapes, second.shapes)

    def _agree(self, shapes: Sequence[Shape], others: Sequence[Shape]) -> bool:
        return all(
            axis < 0 or one[:axis] + one[axis + 1 :] == other[:axis] + other[axis + 1 :]
            for one, other, axis in zip(shapes, others, self._axes)
        )

    def _splits(self, rows: int) -> bool:
        shares = module_shares if self._for_module else fair_shares
        return len(shares(rows, self._loads)) == len(self._loads)


def joined(pieces: Sequence[tuple[Batch, int, int]], axes: Sequence[int]) -> Batch:
    """As ``join``, for batches whose fields are NDArrays already."""
    batch = join(pieces, axes)
    # An array without values comes back as NumPy.
    batch.arrays = [a if is_text(a) else to_ndarray("", a, None, True)[0] for a in batch.arrays]
    batch.shapes, batch.offset = list(map(arrays.shape_of, batch.arrays)), pieces[-1][0].offset
    return batch


def check_split(size: int, loads: Sequence[float]) -> None:
    sizes = (n for n in range(size, size + 4096) if len(module_shares(n, loads)) == len(loads))
    if (least := next(sizes, None)) != size:
        way_out = f"a batch size of {least}" if least else "a more even work_load_list"
        raise ValueError(
            f"Module can't split a batch of {size} rows over {len(loads)} devices: it would leave "
            f"one without rows. Use {way_out}, fewer devices, or mxbridge.Module."
        )


def repeats_error(reader: str) -> ValueError:
    return ValueError(
        f"the sampler has too few samples to give every part one at each step, and {reader} would "
        "count the repeats that keep the parts in step. Use mxbridge.Module or a larger "
        "batch_size, or give last_batch='discard' to the sampler."
    )


@functools.lru_cache(maxsize=256)
def _best_loan(
    before: int, last: int, limit: int, size: int, needs: ReaderNeeds, for_module: bool
) -> int:
    """The fewest rows to move so that both batches reach every device, within its usual share.

    Module's rounding makes that impossible for a few sizes, and then the least excess wins.
    """
    shares = module_shares if for_module else fair_shares

    def cost(lent: int) -> tuple[bool, int, int, bool, int]:
        unsplit = lacking = excess = 0
        for loads in needs.loads:
            usual, *both = (shares(rows, loads) for rows in (size, before - lent, last + lent))
            if min(map(len, both)) < len(loads):
                unsplit += len(usual) == len(loads)
            elif len(usual) == len(loads):
                lacking += max(0, min(needs.least, *usual) - min(map(min, both)))
                excess = max(excess, *(a - b for each in both for a, b in zip(each, usual)))
        too_few = min(before - lent, last + lent) < needs.devices
        return too_few, unsplit, lacking, last + lent > size, excess

    enough = max(0, needs.least * needs.devices - last)
    loans = {0, *range(limit)[:_LOANS_TRIED], *range(enough, limit)[:_LOANS_TRIED]}
    return min(sorted(loans), key=cost)
