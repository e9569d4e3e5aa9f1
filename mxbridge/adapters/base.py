"""What the two adapters have in common, and one adapter as the source of another."""

from __future__ import annotations

import dataclasses
from typing import Any, Iterator, Mapping, TypeVar

from mxnet.model import BatchEndParam

from ..batch.record import Batch, join
from ..sources.base import Description, PassPlan, Source
from ..stream import Stats, Stream, state

Self = TypeVar("Self", bound="Adapter")


class Adapter:
    _stream: Stream

    @property
    def stats(self) -> Stats:
        """Batches and rows so far, the share of time spent waiting, and the path taken."""
        return self._stream.stats()

    def state_dict(self, param: BatchEndParam | None = None) -> dict[str, Any]:
        """The position after the last batch delivered, as a dict that ``json`` can save.

        :param param: Inside a Module's batch-end callback, the callback's argument. The position
            is then after the batch just trained, although ``fit`` has already read the next.
        """
        if param is None:
            return self._stream.state_dict(None)
        found = getattr(param, "locals", None) or {}
        for batch in found.get("eval_batch"), found.get("data_batch"):
            if batch is not None and getattr(batch, "stream_id", None) == id(self._stream):
                return self._stream.state_dict(batch.position)
        raise ValueError(
            "state_dict(param) takes the argument of a batch-end callback whose batch came from "
            "this adapter. Wrap the source in a DataLoaderIter. Pass the DataLoaderIter itself to "
            "fit(), and ask that one for the state."
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position. State from other data or settings is refused."""
        self._stream.load_state_dict(state)

    def close(self) -> None:
        """End this adapter's thread and workers. The source stays usable."""
        self._stream.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __len__(self) -> int:
        if self._stream.length().batches is None and not self._stream.pipeline.started:
            self._stream.look_quietly()
        if (count := self._stream.length().batches) is None:
            # list() and tqdm take a TypeError to mean that there is no length.
            raise TypeError(
                f"the length of a pass over this {self._stream.pipeline.description.name} is "
                "unknown. Count its batches, or set a length with num_batches."
            )
        return count

    def __bool__(self) -> bool:
        return True  # FeedForward tests `if eval_data:`, which would otherwise ask for len().


class AdapterSource(Source):
    """An inner adapter's batches without filler, with its names, layouts and position."""

    def __init__(self, name: str, stream: Stream, ordered: bool) -> None:
        self._name, self._stream, self._ordered = name, stream, ordered
        # Otherwise the adapter's batches aren't those of its source, one for one.
        plain = not (stream.options.num_batches or stream.options.lends)
        self._seeks = plain and stream.pipeline.description.seeks

    @property
    def description(self) -> Description:
        stream, inner = self._stream, self._stream.pipeline.description
        # The inner adapter has dealt with prefetching, buckets and endless passes.
        own = Description(
            self._name,
            stream.length(),
            steady=inner.steady,
            order=None if stream.options.num_batches else inner.order,
            shuffles=inner.shuffles,
            repeats=inner.repeats,
            lockstep=inner.lockstep,
            continues=inner.continues or bool(stream.options.num_batches),
            seeks=self._seeks,
            background=inner.background,
            path=inner.path,
            reason=inner.reason,
        )
        if not stream.pipeline.started:
            return own
        fields, saved = stream.pipeline.fields, state.settings(stream.pipeline)
        return own._replace(
            identity={**{f"inner {key}": saved[key] for key in saved}, "batch_size": None},
            batch_size=stream.pipeline.last_batch.size,
            labels=frozenset(fields.names[fields.data_count :]),
            generated=frozenset(fields.generated),
            layouts={name: own for name, own in zip(fields.names, fields.layouts) if own},
            default_bucket=fields.default_bucket,
        )

    def plan(self) -> PassPlan:
        if not self._seeks:
            return {}
        self._stream.reset()
        place = self._stream.position.place
        return self._stream.pipeline.source.plan() if place is None else place[0]

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        if self._seeks:
            self._stream.pipeline.source.read(plan, skip)  # For its checks.
        return self._batches(plan, skip)

    def _batches(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        reader = self._stream.take_pass((plan, skip, 0) if self._seeks else None)
        while (given := self._stream.next(reader)) is not None:
            if given.pad:  # A repeated batch has no real row, and goes on with its one sample.
                given = join([(given, 0, given.rows or 1)], self._stream.pipeline.fields.axes)
            yield dataclasses.replace(given, ordered=self._ordered, owned=True, cut=0)
