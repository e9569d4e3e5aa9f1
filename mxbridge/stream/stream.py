"""Knows where an epoch stands, and serves its batches one by one."""

from __future__ import annotations

import enum
import functools
import threading
import weakref
from time import perf_counter
from typing import Any, Callable, Iterator, TypeVar, cast

from ..batch.record import Batch
from ..fetch import forking
from ..sources.base import Source, warn_of_other_order
from . import state
from .options import Options
from .pipeline import Pipeline
from .prefetch import Prefetcher
from .running import ClosedSource, Running, closed
from .state import Position
from .stats import Stats, progress_bar

Method = TypeVar("Method", bound=Callable[..., Any])


class Phase(enum.Enum):
    FRESH = "no batch of this pass has been delivered"
    PEEKED = "peek() has begun this pass, but the loop over the last one has yet to see its end"
    READING = "some batches have been delivered"
    ENDED = "the pass has no more"
    FAILED = "an error or Ctrl-C has ended the pass, and only a new one can follow"


FRESH, PEEKED, READING, ENDED, FAILED = Phase


def _exclusive(method: Method) -> Method:
    """One thread at a time. Whatever is raised, at whichever line, leaves the pass failed."""

    @functools.wraps(method)
    def guarded(self: Stream, *args: Any) -> Any:
        with self.lock():
            try:
                return method(self, *args)
            except BaseException:
                self._phase = FAILED
                raise

    return cast(Method, guarded)


class Stream:
    def __init__(self, source: Source, options: Options) -> None:
        self.options = options
        self._running = Running(source)
        # At exit, a source that is stuck must not hold up Ctrl-C.
        self._finalizer = weakref.finalize(self, self._running.end, 0.5)
        self._lock = threading.RLock()
        self._phase = FRESH
        self._batches: Iterator[Batch] | None = None
        #: The next batch, or the error that stands in its place.
        self._ahead: Batch | Exception | None = None
        #: Whoever is looping over this pass. reset() clears it.
        self.reader: object = None
        self._delivered = self._rows = 0
        self._waited = self._worked = 0.0
        self._left_at: float | None = None
        try:
            self.pipeline = self._running.pipeline = Pipeline(source, options)
            self.position = Position(0, 0, (self.pipeline.first_plan, 0, 0))
            self._prefetch = max(options.prefetch, source.traits.prefetch)
            self._look_or_raise()
        except BaseException:
            self._finalizer()
            raise

    def lock(self) -> threading.RLock:
        """The lock for a step that no other thread may come between."""
        running = self._running
        if forking.pid != running.pid:
            if (
                running.thread
                or self.pipeline.source.traits.background
                or not self._lock.acquire(False)
            ):
                raise RuntimeError(
                    f"this adapter's threads or workers belong to process {running.pid}, and this "
                    "is a fork of it. Make the source and the adapter where they are read."
                )
            self._lock.release()
            running.pid = forking.pid
        return self._lock

    def next(self, reader: object = None) -> Batch | None:
        """The pass's next batch, or None at its end. A ``reader`` must still be this pass's."""
        # As _exclusive, without its two calls for each batch.
        with self._lock if forking.pid == self._running.pid else self.lock():
            if reader is not None and reader is not self.reader:
                raise RuntimeError(
                    "a new pass over this DataIterLoader began before this one ended, and a source "
                    "can be at one place only. For nested loops, use two loaders over two sources."
                )
            if self._phase is PEEKED:
                return None
            asked_at = perf_counter()
            try:
                batch = self._look_or_raise()
                if batch is not None:
                    self._deliver(batch)
            except BaseException:
                self._phase = FAILED
                raise
            now = perf_counter()
            self._waited += now - asked_at
            if self._left_at is not None:
                self._worked += asked_at - self._left_at
            self._left_at = None if batch is None else now
            return batch

    @_exclusive
    def peek(self) -> Batch:
        if self._phase is READING:
            self._look()
        reader, over = self.reader, self._phase in (ENDED, PEEKED)
        self.begin()
        batch = self._look_or_raise()
        if batch is None:  # A state from a pass's very end had been loaded.
            return self.peek()
        self.reader, self._phase = reader, PEEKED if over else self._phase
        return batch

    @_exclusive
    def begin(self) -> None:
        """Make sure that there is something left to read: start a pass if this one is over."""
        if self._phase is READING:
            self._look()
        if self._phase in (ENDED, FAILED):
            self.reset()
        elif self._phase is PEEKED:
            self._phase = FRESH

    @_exclusive
    def reset(self) -> None:
        """Start a new pass, unless none of this one has been delivered."""
        self.reader, old, failed = None, self.position, self._phase is FAILED
        if self._phase in (FRESH, PEEKED):
            self._phase = FRESH
            return
        goes_on = self.options.num_batches is not None and not failed
        if old.step or failed:
            self.position = Position(old.epoch + (old.step > 0), 0, old.place if goes_on else None)
        self._start_pass(keep_reading=goes_on)

    @_exclusive
    def seek(self, position: Position) -> None:
        self._start_pass(keep_reading=False)
        self.position = position

    def state_dict(self, position: Position | None) -> dict[str, Any]:
        with self.lock():
            position = position or self.position
            if position is self.position and position.step and not self.closed:
                self._settle()
            return state.dump(position, self.pipeline, self.options)

    def check_state(self, saved: Any) -> None:
        """Raise the ValueError that loading this state would raise, and change nothing."""
        state.parse(saved, self.pipeline, self.options)

    @property
    def state_is_complete(self) -> bool:
        """Whether a state alone restores the order, without a replay of earlier epochs."""
        return bool(self.pipeline.source.traits.seeks or self.options.num_batches)

    def load_state_dict(self, saved: Any) -> None:
        with self.lock():
            if self.closed:
                raise closed()
            self._load(state.parse(saved, self.pipeline, self.options))

    def count(self) -> int | None:
        return self.options.num_batches or self.pipeline.count()

    def stats(self) -> Stats:
        traits, total = self.pipeline.source.traits, self._waited + self._worked
        share = self._waited / total if total else 0.0
        return Stats(self._delivered, self._rows, self._waited, share, traits.path, traits.reason)

    @property
    def closed(self) -> bool:
        return self._running.source is None

    def close(self) -> None:
        """It takes no lock, so that it can end a read that another thread is waiting for."""
        if self._finalizer.detach():
            self._running.end(patience=10)
            self.pipeline.source = ClosedSource(self.pipeline.source, self.position.place is None)
        self._batches = self._ahead = None

    @_exclusive
    def _settle(self) -> None:
        if self._phase is not FAILED:
            self._look()  # Only the next read can tell whether the epoch is over.

    @_exclusive
    def _load(self, position: Position) -> None:
        assert position.place is not None
        source, epoch = self.pipeline.source, self.position.epoch
        # At a pass's start there is no earlier first batch to compare with.
        if source.traits.continues and position.epoch and not position.place[1]:
            warn_of_other_order(source.traits.name)
        self.seek(position)
        try:
            source.restore(position.place[0])
            self._look_or_raise()
        except Exception:  # Only reading could show that the data is shorter than the state says.
            self.seek(Position(epoch, 0, None))
            raise

    def _start_pass(self, keep_reading: bool) -> None:
        self._running.end_bar()
        if not keep_reading:
            failed = self._phase is FAILED
            self._running.end_pass(failed)
            self._batches = self._ahead = None
            if failed:
                self.pipeline.forget_opening()
        self._phase, self._left_at = FRESH, None

    def _look(self) -> None:
        """Read the next batch if it isn't here yet. An error waits until that batch is due."""
        phase, position = self._phase, self.position
        if phase is ENDED or (self._ahead is not None and phase is not FAILED):
            return
        if self._running.source is None:
            raise closed()
        if phase is FAILED:
            raise RuntimeError("this pass has ended with an error. Call reset() to start another.")
        self._phase = FAILED  # For a signal handler that saves the state in the middle of a read.
        ahead: Any
        try:
            if (batches := self._batches) is None:
                position.place = position.place or (self.pipeline.source.plan_pass(), 0, 0)
                batches = self._batches = self.pipeline.run(position.place)
            ahead = next(batches, None)
        except Exception as error:
            # Without this frame, the traceback doesn't hold the stream in a cycle.
            ahead = error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
        if self._running.source is None:
            raise closed()  # That has cut the pass short, which must not look like its end.
        if ahead is None:
            position.epoch, position.step, position.place = position.epoch + 1, 0, None
            self._running.end_bar()
        self._ahead, self._phase = ahead, ENDED if ahead is None else phase

    def _look_or_raise(self) -> Batch | None:
        if self._phase is FRESH and self._ahead is not None and self._disturbed():
            self.pipeline.forget_opening()
            self.seek(Position(self.position.epoch, 0, None))
        self._look()
        ahead = self._ahead
        if isinstance(ahead, Exception):
            self._ahead = None
            self.pipeline.forget_opening()
            self._running.end_bar()
            try:
                raise ahead
            finally:
                del ahead  # The traceback would hold this frame, and so the stream, in a cycle.
        return None if self._phase is ENDED else ahead

    def _disturbed(self) -> bool:
        place = self.position.place
        at_start = place is not None and place[1:] == (0, 0)
        return at_start and self.pipeline.source.disturbed()

    def _deliver(self, batch: Batch) -> None:
        running, old = self._running, self.position
        if self._phase is FRESH:
            self._phase = READING
            self.pipeline.forget_opening()
            if self.options.progress:
                running.bar = progress_bar(old.epoch, old.step, self.count())
            # The first batch is read in the caller's thread, which draws the shuffle and forks.
            if self._prefetch and self._batches is not None:
                running.thread = running.thread or Prefetcher()
                if running.thread.job is None:
                    self._batches = running.thread.read(self._batches, self._prefetch)
        self._ahead = None
        self._delivered += 1
        self._rows += batch.rows
        self.position = Position(old.epoch, old.step + 1, batch.after)
        if running.bar is not None:
            running.bar.update()
        if old.step + 1 == self.options.num_batches:
            self.position, self._phase = Position(old.epoch + 1, 0, batch.after), ENDED
            running.end_bar()
        batch.position = self.position
