"""What must end with a stream, kept apart from it so that a finalizer can reach it."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Iterator

from ..batch.record import Batch
from ..sources.base import Length, PassPlan, Source
from .pipeline import Pipeline
from .prefetch import Prefetcher


class Running:
    def __init__(self, source: Source) -> None:
        self.source: Source | None = source
        self.pipeline: Pipeline | None = None
        self.thread: Prefetcher | None = None
        self.bar: Any = None
        self.pid = os.getpid()

    def end_bar(self) -> None:
        bar, self.bar = self.bar, None
        if bar is not None:
            bar.close()

    def end_pass(self, failed: bool) -> None:
        """Leave the source alone from now on."""
        if self.thread is not None and (job := self.thread.job) is not None:
            if failed and not job.done and self.source is not None:
                job.stop()
                self.source.close()  # The Ctrl-C may have been for a worker that is stuck.
            self.thread.halt()

    def end(self, patience: float) -> None:
        source, self.source = self.source, None
        if os.getpid() != self.pid or source is None:
            return
        self.end_bar()
        if self.thread is not None:
            self.thread.stop()
            source.close()  # This frees a thread that is waiting for a worker.
            self.thread.join(patience)
        source.close()
        if self.pipeline is not None:
            self.pipeline.forget_opening()


class ClosedSource(Source):
    """What a closed adapter still answers from, so that it needn't keep the data alive."""

    def __init__(self, source: Source, between_passes: bool) -> None:
        self._traits = source.traits
        self._length, self._identity, self._plan = Length(), None, None
        with contextlib.suppress(Exception):  # Closing must work on a source that is broken.
            self._identity = source.identity()
            self._plan = source.plan_pass() if between_passes and not source.disturbed() else None
            self._length = source.length()

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        raise closed()

    def plan_pass(self) -> PassPlan:
        if self._plan is None:
            raise closed()
        return self._plan

    def length(self) -> Length:
        return self._length

    def identity(self) -> dict[str, Any]:
        if self._identity is None:
            raise closed()
        return self._identity


def closed() -> RuntimeError:
    return RuntimeError("this adapter is closed. Make a new one over the same source.")
