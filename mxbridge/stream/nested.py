"""One adapter as the source of another, with its names, layouts and position."""

from __future__ import annotations

from typing import Any, Iterator

from ..batch.record import Batch, join
from ..sources.base import PassPlan, Length
from ..sources.cursor import CursorSource
from . import state
from .state import Position
from .stream import Stream


class AdapterSource(CursorSource):
    def __init__(self, name: str, stream: Stream, ordered: bool) -> None:
        super().__init__(name)
        pipeline = self._pipeline = stream.pipeline
        fields = pipeline.fields
        self._stream = stream
        self._ordered = ordered
        self.take_after(pipeline.source)
        # The inner stream has done these already.
        self.prefetch, self.bucket_keys, self.batch_major = 0, None, False
        self.batch_size = pipeline.last_batch.size
        self.labels = frozenset(fields.names[fields.data_count :])
        self.generated = frozenset(fields.generated)
        self.layouts = {
            name: lay for name, lay in zip(fields.names, fields.layouts) if lay is not None
        }
        key = fields.default_bucket_key
        self.default_bucket = None if key is None else (key, fields.widest)
        self.continues = pipeline.source.continues or stream.options.num_batches is not None
        one_to_one = stream.options.num_batches is None and not pipeline.last_batch.lends
        self.seeks = pipeline.source.seeks and one_to_one

    def plan_pass(self) -> PassPlan:
        if not self.seeks:
            return {}
        self._stream.reset()
        place, source = self._stream.position.place, self._pipeline.source
        return source.plan_pass() if place is None or source.disturbed() else place[0]

    def restore(self, plan: PassPlan) -> None:
        if self.seeks:
            self._stream.seek(Position(self._stream.position.epoch, 0, None))
            self._pipeline.source.restore(plan)

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        stream = self._stream
        stream.reset()
        place = stream.position.place
        if self.seeks and (place is None or place[0] != plan):
            stream.seek(Position(stream.position.epoch, skip, (plan, skip, 0)))
        return self.batches()

    def steps(self) -> Iterator[Batch]:
        while (given := self._stream.next()) is not None:
            batch = Batch(
                given.names, given.arrays, given.rows, owned=True, bucket_key=given.bucket_key
            )
            if given.pad:
                batch = join([(batch, 0, batch.rows)], self._pipeline.fields.axes)
            batch.ordered = self._ordered
            yield batch

    def epochs(self) -> dict[str, int]:
        return {} if self.continues else self._pipeline.source.epochs()

    def place(self) -> Position:
        return self._stream.position

    def length(self) -> Length:
        options, length = self._stream.options, self._pipeline.source.length()
        if options.last_batch == "discard":
            return Length(self._stream.count(), self.batch_size)
        same_cuts = options.num_batches is None and not self._pipeline.last_batch.lends
        return Length(self._stream.count(), length.tail if same_cuts else None)

    def identity(self) -> dict[str, Any]:
        own = state.settings(self._pipeline, self._stream.options, skip=0)
        return {**{f"inner {key}": value for key, value in own.items()}, "batch_size": None}
