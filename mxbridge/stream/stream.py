"""Knows where an epoch stands, and serves its batches one by one."""

from __future__ import annotations

import os
import weakref
from time import perf_counter
from typing import Any, Iterator

from ..batch.record import Batch
from ..sources.base import Source, warn_of_other_order
from . import state
from .options import Options
from .pipeline import Pipeline
from .prefetch import Prefetcher
from .state import Position
from .stats import Stats, progress_bar


class _Running:
    """What must end with a stream, kept apart so that a finalizer can reach it."""

    def __init__(self, source: Source) -> None:
        self.thread: Prefetcher | None = None
        self.bar: Any = None
        self._source = source
        self._pid = os.getpid()

    def end_bar(self) -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = None

    def end(self, patience: float) -> None:
        if os.getpid() != self._pid:
            return
        self.end_bar()
        if self.thread is not None:
            self.thread.stop()
        self._source.close()  # This frees a thread that is waiting for a worker.
        if self.thread is not None:
            self.thread.join(patience)


class Stream:
    def __init__(self, source: Source, options: Options) -> None:
        self.options = options
        self._running = _Running(source)
        # At exit, a source that is stuck must not hold up Ctrl-C.
        self._finalizer = weakref.finalize(self, self._running.end, 0.5)
        self._batches: Iterator[Batch] | None = None
        #: The next batch, or the error that stands in its place.
        self._ahead: Batch | Exception | None = None
        self._touched = self._ended = self._failed = False
        #: peek() has begun the next pass, but the loop over the last one has yet to see its end.
        self._owes_end = False
        #: Whoever is looping over this pass. reset() clears it.
        self.reader: object = None
        self._delivered = self._rows = 0
        self._waited = self._worked = 0.0
        self._left_at: float | None = None
        try:
            self.pipeline = Pipeline(source, options)
            self.position = Position(0, 0, (self.pipeline.first_plan, 0, 0))
            self._prefetch = max(options.prefetch, source.prefetch)
            self._look_or_raise()
        except BaseException:
            self.close()
            raise

    def next(self) -> Batch | None:
        """The pass's next batch, or None at its end."""
        if self._owes_end:
            return None
        asked_at = perf_counter()
        batch = self._look_or_raise()
        if batch is not None:
            self._deliver(batch)
        now = perf_counter()
        self._waited += now - asked_at
        if self._left_at is not None:
            self._worked += asked_at - self._left_at
        self._left_at = None if batch is None else now
        return batch

    def peek(self) -> Batch:
        if self._touched and not self._failed:
            self._look()
        reader, owed = self.reader, self._owes_end or self._ended
        self.begin()
        self.reader, self._owes_end = reader, owed
        batch = self._look_or_raise()
        assert batch is not None, "a pass that has just begun gives a batch or an error"
        return batch

    def begin(self) -> None:
        """Make sure that there is something left to read: start a pass if this one is over."""
        self._owes_end = False
        if self._touched and not self._failed:
            self._look()
        if self._ended or self._failed:
            self.reset()

    def reset(self) -> None:
        """Start a new pass, unless none of this one has been delivered."""
        self.reader, self._owes_end = None, False
        if not (self._touched or self._ended or self._failed):
            return
        old = self.position
        goes_on = self.options.num_batches is not None and not self._failed
        if old.step or self._failed:
            self.position = Position(old.epoch + (old.step > 0), 0, old.place if goes_on else None)
        self._start_pass(keep_reading=goes_on)

    def seek(self, position: Position) -> None:
        self._start_pass(keep_reading=False)
        self.position = position

    def state_dict(self, position: Position) -> dict[str, Any]:
        if position is self.position and position.step and not self._failed and not self.closed:
            self._look()  # Only the next read can tell whether the epoch is over.
        return state.dump(position, self.pipeline, self.options)

    def load_state_dict(self, saved: Any) -> None:
        position = state.parse(saved, self.pipeline, self.options)
        source = self.pipeline.source
        self.seek(position)
        self._owes_end = False
        assert position.place is not None
        # At a pass's start there is no earlier first batch to compare with.
        if source.continues and position.epoch and not position.place[1]:
            warn_of_other_order(source.name)
        source.restore(position.place[0])
        self._look_or_raise()

    def count(self) -> int | None:
        return self.options.num_batches or self.pipeline.count()

    def stats(self) -> Stats:
        source, total = self.pipeline.source, self._waited + self._worked
        share = self._waited / total if total else 0.0
        return Stats(self._delivered, self._rows, self._waited, share, source.path, source.reason)

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive

    def close(self) -> None:
        if self._finalizer.detach():
            self._running.end(patience=10)
        self._batches = self._ahead = None

    def _start_pass(self, keep_reading: bool) -> None:
        self._running.end_bar()
        if not keep_reading:
            if self._running.thread is not None:
                self._running.thread.halt()
            self._batches = self._ahead = None
        self._touched = self._ended = self._failed = False
        self._left_at = None

    def _look(self) -> None:
        """Read the next batch if it isn't here yet. An error waits until that batch is due."""
        if self._ahead is not None or self._ended:
            return
        if self._batches is None and self.closed:
            raise RuntimeError("this adapter is closed. Make a new one over the same source.")
        if self._failed:
            raise RuntimeError("this pass has ended with an error. Call reset() to start another.")
        # Ctrl-C ends the generators below, which would then look like the end of the data.
        self._failed = True
        position = self.position
        try:
            if self._batches is None:
                position.place = position.place or (self.pipeline.source.plan_pass(), 0, 0)
                self._batches = self.pipeline.run(position.place)
            self._ahead = next(self._batches)
        except StopIteration:
            position.epoch, position.step, position.place = position.epoch + 1, 0, None
            self._ended = True
            self._running.end_bar()
        except Exception as error:
            self._ahead = error
        self._failed = False

    def _look_or_raise(self) -> Batch | None:
        if not self._touched and self._ahead is not None and self._disturbed():
            self.pipeline.forget_opening()
            self.seek(Position(self.position.epoch, 0, None))
        self._look()
        if self._ended:
            return None
        ahead = self._ahead
        if isinstance(ahead, Exception):
            self._ahead, self._failed = None, True
            self.pipeline.forget_opening()
            self._running.end_bar()
            try:
                raise ahead
            finally:
                del ahead  # The traceback would hold this frame, and so the stream, in a cycle.
        return ahead

    def _disturbed(self) -> bool:
        place = self.position.place
        at_start = place is not None and place[1:] == (0, 0)
        return at_start and self.pipeline.source.disturbed()

    def _deliver(self, batch: Batch) -> None:
        running, old = self._running, self.position
        if not self._touched:
            self._touched = True
            self.pipeline.forget_opening()
            if self.options.progress:
                running.bar = progress_bar(old.epoch, old.step, self.count())
            # A pass's first batch is read in the caller's thread, which draws the shuffle and forks.
            if self._prefetch and self._batches is not None:
                running.thread = running.thread or Prefetcher()
                if not running.thread.reading:
                    self._batches = running.thread.read(self._batches, self._prefetch)
        self._ahead = None
        self._delivered += 1
        self._rows += batch.rows
        self.position = Position(old.epoch, old.step + 1, batch.after)
        if running.bar is not None:
            running.bar.update()
        if old.step + 1 == self.options.num_batches:
            self.position = Position(old.epoch + 1, 0, batch.after)
            self._ended = True
            running.end_bar()
