"""One adapter as the source of another, with its names, layouts and position."""

from __future__ import annotations

from typing import Any, Iterator

from ..batch.record import Batch, join
from ..sources.base import Length, PassPlan
from ..sources.cursor import CursorSource
from . import state
from .state import Position
from .stream import Stream


class AdapterSource(CursorSource):
    def __init__(self, name: str, stream: Stream, ordered: bool) -> None:
        pipeline = self._pipeline = stream.pipeline
        fields, inner, counted = pipeline.fields, pipeline.source.traits, stream.options.num_batches
        super().__init__(name, stream)
        self._stream = stream
        self._ordered = ordered
        key = fields.default_bucket_key
        self._traits = inner._replace(
            name=name,
            batch_size=pipeline.last_batch.size,
            labels=frozenset(fields.names[fields.data_count :]),
            generated=frozenset(fields.generated),
            layouts={n: lay for n, lay in zip(fields.names, fields.layouts) if lay is not None},
            default_bucket=None if key is None else (key, fields.widest),
            continues=inner.continues or counted is not None,
            seeks=inner.seeks and counted is None and not pipeline.last_batch.lends,
        )
        # The inner stream has dealt with these already.
        self.learn(prefetch=0, bucket_keys=None, batch_major=False, total_rows=None, endless=False)

    def lock(self) -> Any:
        return self._stream.lock()

    def check(self, plan: PassPlan, skip: int) -> None:
        if self.traits.seeks:
            self._pipeline.source.check(plan, skip)

    def plan_pass(self) -> PassPlan:
        if not self.traits.seeks:
            return {}
        self._stream.reset()
        place, source = self._stream.position.place, self._pipeline.source
        return source.plan_pass() if place is None or source.disturbed() else place[0]

    def restore(self, plan: PassPlan) -> None:
        if self.traits.seeks:
            self._stream.seek(Position(self._stream.position.epoch, 0, None))
            self._pipeline.source.restore(plan)

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        stream = self._stream
        stream.reset()
        place = stream.position.place
        if self.traits.seeks and (place is None or place[0] != plan):
            stream.seek(Position(stream.position.epoch, skip, (plan, skip, 0)))
        return super().read(plan, skip)

    def steps(self, moved: bool) -> Iterator[Batch]:
        while (given := self._stream.next()) is not None:
            batch = Batch(given.names, given.arrays, given.rows, owned=True)
            batch.pad, batch.bucket_key, batch.index = given.pad, given.bucket_key, given.index
            if given.pad:
                batch = join([(batch, 0, batch.rows)], self._pipeline.fields.axes)
            batch.ordered = self._ordered
            yield batch

    def epochs(self) -> dict[str, int]:
        return {} if self.traits.continues else self._pipeline.source.epochs()

    def place(self) -> Position:
        return self._stream.position

    def length(self) -> Length:
        options, length = self._stream.options, self._pipeline.source.length()
        if options.last_batch == "discard":
            return Length(self._stream.count(), self.traits.batch_size)
        same_cuts = options.num_batches is None and not self._pipeline.last_batch.lends
        return Length(self._stream.count(), length.last_rows if same_cuts else None)

    def identity(self) -> dict[str, Any]:
        own = state.settings(self._pipeline, self._stream.options, skip=0)
        return {**{f"inner {key}": value for key, value in own.items()}, "batch_size": None}
