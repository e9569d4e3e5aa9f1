"""The way of one batch from its source to the consumer, started at any place in a pass."""

from __future__ import annotations

import itertools
import zlib
from typing import Any, Hashable, Iterator, Tuple

import numpy as np
from mxnet.ndarray import NDArray

from ..batch import arrays
from ..batch.record import Batch
from ..sources.base import Length, PassPlan, Source, check_order, too_short
from .fields import Fields, stated_layouts
from .last_batch import LastBatch
from .options import Options

#: A pass, the source's batches to pass over, and then the consumer's batches to pass over.
Place = Tuple[PassPlan, int, int]


class Pipeline:
    """Reads the first batch for its shapes, and keeps that pass open to be served first.

    Throwing the batch away would change a shuffle, corrupt a rollover and eat into a generator.
    """

    def __init__(self, source: Source, options: Options) -> None:
        self.source = source
        self._endless = options.num_batches is not None
        if source.traits.endless and not self._endless:
            raise ValueError(
                f"this {source.traits.name} is endless, so an epoch would never end. Say how "
                "long one is with num_batches."
            )
        if options.layout is not None:
            source.state_layouts(stated_layouts(options))
        plan = source.plan_pass()
        raws = source.read(plan, 0)
        raw = next(raws, None)
        if raw is None:
            raise self._empty()
        self.fields, samples = Fields(source.traits, raw, options), raw.rows
        batches = self._prepare(itertools.chain(iter([raw]), raws), plan, 0)
        first = next(batches, None)
        if first is None:
            raise self._empty()
        # A batchify_fn may make any number of rows from the samples it is given.
        declared = source.traits.batch_size if samples in (0, first.rows) else None
        self._counts_rows = declared is not None or not samples
        size = max(int(declared or 0), first.rows)
        self.last_batch = LastBatch(source.traits, size, self.fields.axes, options)
        if options.for_module:
            self.dtypes = [np.dtype(array.dtype) for array in first.arrays]
            self.fields.keep_types(self.dtypes)
        self.shapes = [
            arrays.with_length(self.fields.widest.get(name, own), axis, self.last_batch.size)
            for name, own, axis in zip(first.names, first.shapes, self.fields.axes)
        ]
        self.first_plan = plan
        self._opening: tuple[list[Batch], Iterator[Batch]] | None = [first], batches

    def forget_opening(self) -> None:
        """From now on, a pass can't be served from what the constructor began."""
        self._opening = None

    def run(self, place: Place) -> Iterator[Batch]:
        """Batches from ``place`` to the pass's end; under ``num_batches``, pass after pass."""
        plan, offset, skip = place
        while True:
            before, batches = self._pass(plan, offset)
            batches = self.last_batch.apply(batches, before, self.source.length)
            if (first := next(itertools.islice(batches, skip, None), None)) is not None:
                yield first
                del first
                yield from batches
            elif not offset and not skip:
                raise self._empty()
            if not self._endless:
                return
            plan, offset, skip = self.source.plan_pass(), 0, 0

    def count(self) -> int | None:
        """The batches in the current pass, if the source says enough."""
        length = self.source.length()
        return self.last_batch.count(length if self._counts_rows else Length(length.batches))

    def _pass(self, plan: PassPlan, offset: int) -> tuple[Batch | None, Iterator[Batch]]:
        """The batch before ``offset`` if it was read, and those from there on."""
        source, traits = self.source, self.source.traits
        # A source with nothing to restore is best replayed from the pass that is open already.
        reusable = plan is self.first_plan or plan.keys() <= {"checksum"}
        if self._opening is not None and reusable and not (offset and traits.seeks):
            if not traits.seeks:
                check_order(traits.name, plan, offset, self.first_plan["checksum"])
            return self._replay(self._reopen(*self._opening), offset)
        self.forget_opening()
        if not traits.seeks:
            return self._replay(self._prepare(source.read(plan, 0), plan, 0, offset), offset)
        batches = self._prepare(source.read(plan, offset), plan, offset)
        if not offset or (first := next(batches, None)) is None:
            return None, batches
        if not self.last_batch.borrows_filler(first.rows):
            return None, itertools.chain(iter([first]), batches)
        # An unbroken pass would fill this batch from the one before.
        source.restore(plan)
        batches = self._prepare(source.read(plan, offset - 1), plan, offset - 1)
        return self._replay(batches, offset)

    def _reopen(self, begun: list[Batch], rest: Iterator[Batch]) -> Iterator[Batch]:
        number = 0
        while number < len(begun):
            yield begun[number]
            number += 1
        for batch in rest:
            if self._opening is None:
                begun.clear()
            else:
                begun.append(batch)
            yield batch

    def _replay(
        self, batches: Iterator[Batch], offset: int
    ) -> tuple[Batch | None, Iterator[Batch]]:
        if not offset:
            return None, batches
        self.forget_opening()
        before = next((batch for batch in batches if batch.after[1] >= offset), None)
        # A source that goes on from pass to pass has passes of several lengths.
        if before is None and not self.source.traits.continues:
            raise too_short(self.source.traits.name, offset)
        return before, batches

    def _prepare(
        self, raws: Iterator[Batch], plan: PassPlan, offset: int, replayed: int = 0
    ) -> Iterator[Batch]:
        unchecked = not self.source.traits.seeks
        for raw in raws:
            offset += 1
            batch = self.fields.prepare(raw)
            if batch.rows:
                if unchecked:
                    check_order(
                        self.source.traits.name,
                        plan,
                        replayed,
                        _checksum(batch, self.fields.generated),
                    )
                    unchecked = False
                batch.after = plan, offset, 0
                yield batch

    def _empty(self) -> ValueError:
        return ValueError(
            f"this {self.source.traits.name} is empty: a pass over it gave no batch. Check that it "
            "has data, that last_batch doesn't drop its only batch, and that it starts again for "
            "each pass, which a spent generator can't."
        )


def _checksum(batch: Batch, ignored: set[Hashable]) -> int:
    total = 0
    for name, array in zip(batch.names, batch.arrays):
        if name in ignored or not isinstance(array, NDArray):
            continue
        values: Any = arrays.csr_parts(array)[1] if arrays.is_csr(array) else arrays.as_numpy(array)
        total = zlib.crc32(values.reshape(-1)[:4096], total)
    return total
