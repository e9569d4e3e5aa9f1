"""The way of one batch from its source to the consumer, started at any place in a pass."""

from __future__ import annotations

import itertools
import zlib
from typing import Any, Hashable, Iterator, Tuple

import numpy as np

from ..batch import arrays
from ..batch.record import Batch
from ..sources.base import PassPlan, Length, Source, check_order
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
        if source.endless and not self._endless:
            raise ValueError(
                f"this {source.name} is endless, so an epoch would never end. Say how long one is "
                "with num_batches."
            )
        if options.layout is not None:
            source.state_layouts(stated_layouts(options))
        plan = source.plan_pass()
        raws = source.read(plan, 0)
        raw = next(raws, None)
        if raw is None:
            raise self._empty()
        self.fields = Fields(source, raw, options)
        batches = self._prepare(itertools.chain(iter([raw]), raws), plan, 0)
        first = next(batches, None)
        if first is None:
            raise self._empty()
        # A batchify_fn may make any number of rows from the samples it is given.
        declared = source.batch_size if raw.rows in (0, first.rows) else None
        self._counts_rows = declared is not None or not raw.rows
        self.last_batch = LastBatch(
            source, max(int(declared or 0), first.rows), self.fields.axes, options
        )
        self.dtypes = [np.dtype(array.dtype) for array in first.arrays]
        if options.for_module:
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
            empty = not offset and not skip
            for batch in itertools.islice(
                self.last_batch.apply(self._pass(plan, offset)), skip, None
            ):
                empty = False
                yield batch
            if empty:
                raise self._empty()
            if not self._endless:
                return
            plan, offset, skip = self.source.plan_pass(), 0, 0

    def count(self) -> int | None:
        """The batches in the current pass, if the source says enough."""
        length = self.source.length()
        return self.last_batch.count(length if self._counts_rows else Length(length.batches))

    def _pass(self, plan: PassPlan, offset: int) -> Iterator[Batch]:
        source = self.source
        # A source with nothing to restore is best replayed from the pass that is open already.
        reusable = plan is self.first_plan or plan.keys() <= {"checksum"}
        if self._opening is not None and reusable and not (offset and source.seeks):
            if not source.seeks:
                check_order(source.name, plan, offset, self.first_plan["checksum"])
            return self._replay(self._reopen(*self._opening), offset)
        self.forget_opening()
        if source.seeks:
            return self._prepare(source.read(plan, offset), plan, offset)
        return self._replay(self._prepare(source.read(plan, 0), plan, 0, offset), offset)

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

    def _replay(self, batches: Iterator[Batch], offset: int) -> Iterator[Batch]:
        if offset:
            self.forget_opening()
            # A source that goes on from pass to pass has passes of several lengths.
            if not any(batch.after[1] >= offset for batch in batches) and not self.source.continues:
                raise ValueError(
                    f"the state was saved after {offset} batches, but this {self.source.name} has "
                    "fewer. Load it into an adapter over the same data."
                )
        return batches

    def _prepare(
        self, raws: Iterator[Batch], plan: PassPlan, offset: int, replayed: int = 0
    ) -> Iterator[Batch]:
        unchecked = not self.source.seeks
        for raw in raws:
            offset += 1
            batch = self.fields.prepare(raw)
            if batch.rows:
                if unchecked:
                    check_order(
                        self.source.name, plan, replayed, _checksum(batch, self.fields.generated)
                    )
                    unchecked = False
                batch.after = plan, offset, 0
                yield batch

    def _empty(self) -> ValueError:
        return ValueError(
            f"this {self.source.name} is empty: a pass over it gave no batch. Check that it has "
            "data, that last_batch doesn't drop its only batch, and that it starts again for each "
            "pass, which a spent generator can't."
        )


def _checksum(batch: Batch, ignored: set[Hashable]) -> int:
    total = 0
    for name, array in zip(batch.names, batch.arrays):
        if name in ignored:
            continue
        values: Any = arrays.csr_parts(array)[1] if arrays.is_csr(array) else arrays.as_numpy(array)
        total = zlib.crc32(values.reshape(-1)[:4096], total)
    return total
