"""One pass from a source to its consumer, started at any place."""

from __future__ import annotations

import zlib
from collections import deque
from typing import Iterator, Optional, Sequence, Tuple, Union

import numpy as np
from mxnet.io import DataDesc
from mxnet.ndarray import NDArray

from ..batch import arrays
from ..batch.record import Batch, Shape
from ..sources.base import Description, Length, PassPlan, Source, check_order, too_short
from .fields import AdapterOptions, FieldPicker
from .last_batch import LastBatch, joined

#: A pass, the source's batches to pass over, and the rows to pass over in the batch after those.
Place = Tuple[PassPlan, int, int]
#: A batch, the error that stands in a batch's place, or None for the end of the pass.
Item = Optional[Union[Batch, BaseException]]
#: The values of each field that a plan's checksums take in. Release 0.2 saved only the first.
_CHECKSUMS = {"checksum": 4096, "whole checksum": None}


class Pipeline:
    """What all passes share. The attributes that describe batches come from the very first batch.

    That batch is served too. Throwing it away would change a shuffle, corrupt a rollover and eat
    into a generator.
    """

    fields: FieldPicker
    last_batch: LastBatch

    def __init__(self, source: Source, options: AdapterOptions) -> None:
        self.source, self.options = source, options
        self.started = self._has_fields = False

    @property
    def description(self) -> Description:
        """The source's description, with what ``num_samples`` adds."""
        source, rows = self.source.description, self.options.num_samples
        if rows is None:
            return source
        return source._replace(
            length=Length.of(rows, self.last_batch.size) if self.started else Length(),
            identity={**source.identity, "num_samples": rows},
            total_rows=None,
            endless=False,
            seeks=False,
        )

    def prepared(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        """The source's batches that have rows, with the wanted fields as NDArrays."""
        wanted, given = self.options.num_samples, 0
        for offset, batch in enumerate(self.source.read(plan, skip), skip + 1):
            if self._has_fields:
                self.fields.prepare(batch)
            else:
                self._learn_fields(batch)
            batch.offset, given = offset, given + batch.rows
            if wanted and given >= wanted:
                if given - batch.rows >= wanted:
                    raise self._miscounted("a whole batch beyond that")
                yield joined([(batch, 0, wanted - given + batch.rows)], self.fields.axes)
                if self.source.description.endless:
                    return
            elif batch.rows:
                yield batch
        if wanted and given < wanted:
            raise self._miscounted(f"only {given} rows")

    def descriptors(self, shapes: Sequence[Shape]) -> tuple[list[DataDesc], list[DataDesc]]:
        """``provide_data`` and ``provide_label`` for a batch with these shapes."""
        layouts = ["NCHW" if layout is None else layout for layout in self.fields.layouts]
        descs = list(map(DataDesc, self.fields.names, shapes, self._dtypes, layouts))
        return descs[: self.fields.data_count], descs[self.fields.data_count :]

    def _miscounted(self, found: str) -> ValueError:
        return ValueError(
            f"num_samples is {self.options.num_samples}, but this {self.description.name} gave "
            f"{found}. Pass the number of rows in one pass; for shorter passes use num_batches."
        )

    def _learn_fields(self, first: Batch) -> None:
        samples, self.fields = first.rows, FieldPicker(self.description, first, self.options)
        self.fields.prepare(first)
        #: A batchify_fn may make any number of rows from the samples that it is given.
        self.counts_rows = samples in (0, first.rows)
        if first.rows and self.options.for_module:
            self._dtypes = [np.dtype(array.dtype) for array in first.arrays]
            self.fields.keep_types(self._dtypes)
        self._has_fields = first.rows > 0

    def start(self, first: Batch, current: Pass) -> None:
        """Settle the batch size, which Module binds to and divides its gradients by."""
        source = self.description
        size = int(source.batch_size or 0) * self.counts_rows
        # The first batch may be a short one.
        if not size and self.options.for_module and isinstance(second := current.look(1), Batch):
            size = second.rows
        self.last_batch = LastBatch(source, max(size, first.rows), first, self.fields, self.options)
        self.started = True


class Pass:
    """The rest of one pass over the source, with a view of the batches ahead."""

    def __init__(self, pipeline: Pipeline, plan: PassPlan, offset: int) -> None:
        self._pipeline, self.description = pipeline, pipeline.description
        self.place: Place = plan, offset * self.description.seeks, 0
        self.batches = pipeline.prepared(plan, self.place[1])
        self._ahead: deque[Item] = deque()
        #: The batch before those ahead, where its rows may be needed as filler.
        self.before: Batch | None = None
        count, last_rows = self.description.length
        #: A batch with an offset below this one is known to have no short batch behind it.
        self.calm = count - 2 if count and last_rows and not self.description.bucket_keys else 0

    def look(self, distance: int) -> Item:
        """The source's batch that many behind the next one, or whatever ends the pass first."""
        ahead = self._ahead
        while len(ahead) <= distance:
            if ahead and type(ahead[-1]) is not Batch:
                return ahead[-1]
            try:
                ahead.append(next(self.batches, None))
            except Exception as error:
                # Without this frame, the traceback doesn't hold the stream in a cycle.
                trace = error.__traceback__
                ahead.append(error.with_traceback(trace and trace.tb_next))
        return ahead[distance]

    def next_item(self) -> Item:
        """What the consumer gets next. Only ``move_past`` consumes a batch."""
        item = self.look(0)
        return self._pipeline.last_batch.shape(item, self) if type(item) is Batch else item

    def move_past(self, batch: Batch) -> Place:
        ahead = self._ahead
        while ahead and type(ahead[0]) is Batch and ahead[0].offset <= batch.offset:
            ahead.popleft()
        self.place = self.place[0], batch.offset, batch.cut
        return self.place

    def skip_to(self, place: Place) -> None:
        """Read up to a place, and check on the way that the pass begins as it did before."""
        (plan, offset, cut), name = place, self.description.name
        if not self.description.seeks and isinstance(first := self.look(0), Batch):
            sums = {key: self._checksum(first, most) for key, most in _CHECKSUMS.items()}
            check_order(name, plan, offset or cut, **sums)
        while self.place[1] < offset and isinstance(item := self.look(0), Batch):
            if item.offset > offset:  # The batches in between were empty.
                break
            self.before = item
            self.move_past(item)
        # A source that goes on from pass to pass has passes of several lengths.
        ended = self.place[1] < offset and self.look(0) is None
        if ended and not self._pipeline.description.continues:
            raise too_short(name, offset)
        self.place = place

    def _checksum(self, batch: Batch, most: int | None) -> int:
        total = 0
        for name, array in zip(batch.names, batch.arrays):
            if name not in self._pipeline.fields.generated and isinstance(array, NDArray):
                values = arrays.csr_parts(array)[1] if arrays.is_csr(array) else array
                total = zlib.crc32(arrays.as_numpy(values).reshape(-1)[:most].data, total)
        return total


def open_pass(pipeline: Pipeline, place: Place, begun: Pass | None = None) -> Pass:
    """The pass that goes on from ``place``.

    :param begun: A pass that has delivered nothing yet. A generator has no other pass to replay.
    """
    plan, offset, _ = place
    # A plan with nothing but checksums has nothing to restore.
    reusable = begun and not begun.description.seeks and plan.keys() <= _CHECKSUMS.keys()
    current = begun if begun and reusable else Pass(pipeline, plan, offset)
    first = current.look(0)
    if isinstance(first, Batch) and not pipeline.started:
        pipeline.start(first, current)
    if current.place[1] and isinstance(first, Batch) and pipeline.last_batch.borrows(first.rows):
        current = Pass(pipeline, plan, offset - 1)  # As an unbroken pass would have that batch.
    current.skip_to(place)
    return current
