"""From a source's batches to a consumer's. ``Stream`` knows where an epoch stands."""

from __future__ import annotations

import contextlib
import enum
import functools
import threading
import weakref
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Callable, Mapping, TypeVar, cast

from ..batch.record import Batch
from ..fetch import forking
from ..sources import open_source
from ..sources.base import Description, Length, Source, other_order, taken_over
from . import state
from .fields import AdapterOptions
from .last_batch import ReaderNeeds
from .pipeline import Item, Pass, Pipeline, Place, open_pass
from .prefetch import Prefetcher
from .state import Position

Method = TypeVar("Method", bound=Callable[..., Any])


@dataclass(frozen=True)
class Stats:
    """What an adapter has delivered since it was made."""

    batches: int
    #: Real rows; filler isn't counted.
    rows: int
    #: Seconds that the consumer spent waiting for a batch.
    wait_seconds: float
    #: That time as a share of the time spent in passes, from 0 to 1.
    wait_share: float
    #: ``"whole-batch"`` or ``"ordinary"``; ``"mixed"`` for merged sources that differ.
    path: str
    #: Why that path was taken.
    reason: str

    def __str__(self) -> str:
        return (
            f"{self.batches} batches, {self.rows} rows; waited for data {self.wait_share:.0%} of "
            f"the time; {self.path} path: {self.reason}"
        )


class Phase(enum.Enum):
    FRESH = "no batch of this pass has been delivered"
    PEEKED = "peek() has begun this pass, but the loop over the last pass has yet to see its end"
    READING = "some batches have been delivered"
    ENDED = "the pass has no more batches"
    FAILED = "an error or Ctrl-C has ended the pass, and only a new pass can follow"


FRESH, PEEKED, READING, ENDED, FAILED = Phase


def _exclusive(method: Method) -> Method:
    """One thread at a time. Whatever is raised, at whichever line, leaves the pass failed."""

    @functools.wraps(method)
    def guarded(self: Stream, *args: object) -> object:
        with self.lock():
            try:
                return method(self, *args)
            except BaseException:
                self._phase = FAILED
                raise

    return cast(Method, guarded)


class _ClosedSource(Source):
    """A closed adapter gives its length and state, but holds neither data nor a loader's pool."""

    description = Description("closed source")

    def __init__(self, source: Source, position: Position) -> None:
        with contextlib.suppress(Exception):  # Closing must work on a source that is broken.
            self.description = source.description
            position.place = position.place or (source.plan(), 0, 0)


class Stream:
    def __init__(self, thing: object, options: AdapterOptions) -> None:
        self.pipeline = Pipeline(open_source(thing, options.stated_layouts()), options)
        #: What the user gave the adapter, until ``close``.
        self.wrapped, self.options, self._thread = thing, options, Prefetcher()
        if options.num_batches is None and (source := self.pipeline.description).endless:
            raise ValueError(
                f"this {source.name} is endless, so an epoch would never end. Say how long one is "
                "with num_batches."
            )
        self.position, self.closed = Position(0, 0, None), False
        #: The token of the loop that this pass belongs to, if it has one.
        self.reader: object = None
        # At exit, a source that is stuck must not hold up Ctrl-C.
        self._finalizer = weakref.finalize(self, self._thread.end, self.pipeline.source.close, 0.5)
        self._lock, self._phase = threading.RLock(), FRESH
        self._pass: Pass | None = None
        self._ahead: Item = None
        self._bar: Any = None
        self._delivered = self._rows = 0
        self._waited = self._worked = 0.0
        self._left_at: float | None = None

    def start(self) -> Pipeline:
        """The pipeline, once it has seen the first batch."""
        if not self.pipeline.started:
            self.peek()
        return self.pipeline

    def lock(self) -> threading.RLock:
        """The lock for a step that no other thread may come between."""
        thread = self._thread
        if forking.pid != thread.pid:
            has_threads = thread.started or self.pipeline.description.background
            if has_threads or not self._lock.acquire(False):
                raise RuntimeError(
                    f"this adapter's threads or workers belong to process {thread.pid}, and this "
                    "is a fork of it. Make the source and the adapter where they are read."
                )
            self._lock.release()
            thread.pid = forking.pid
        return self._lock

    def next(self, reader: object = None) -> Batch | None:
        """The pass's next batch, or None at its end. A ``reader`` must still own the pass."""
        # As _exclusive, without its two calls for each batch.
        with self._lock if forking.pid == self._thread.pid else self.lock():
            if reader is not self.reader:
                if reader is not None:
                    raise taken_over("adapter")
                self.reader = None
            if self._phase is PEEKED:
                return None
            asked_at = perf_counter()
            try:
                batch = self._next_or_raise()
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
        batch = self._next_or_raise()
        if batch is None:  # A state from a pass's very end had been loaded.
            return self.peek()
        self.reader, self._phase = reader, PEEKED if over else self._phase
        return batch

    @_exclusive
    def begin(self) -> None:
        """Make sure that there is something left to read: start a pass if this pass is over."""
        if self._phase is READING:
            self._look()
        if self._phase is not READING:
            self.reset()

    @_exclusive
    def reset(self) -> None:
        """Start a new pass, unless none of this pass has been delivered."""
        self.reader, old, failed = None, self.position, self._phase is FAILED
        if self._phase not in (FRESH, PEEKED):
            goes_on = self.options.num_batches is not None and not failed
            if old.step or failed:
                place = old.place if goes_on else None
                self.position = Position(old.epoch + (old.step > 0), 0, place)
            if not goes_on:
                self._leave_pass()
        self._phase, self._left_at = FRESH, None

    @_exclusive
    def take_pass(self, place: Place | None = None) -> object:
        """Start a pass for one loop, and return that loop's token for ``next``."""
        self.reset()
        self._set_needs(ReaderNeeds())
        if place is not None and place != self.position.place:
            self._seek(Position(self.position.epoch, place[1], place))
        self.reader = object()
        return self.reader

    @_exclusive
    def serve(self, needs: ReaderNeeds) -> None:
        """Cut batches for this reader from now on, and refuse now what it is known to fail on."""
        asked_at, pipeline = perf_counter(), self.start()
        self._waited += perf_counter() - asked_at
        self._set_needs(needs)
        source, last_batch = pipeline.description, pipeline.last_batch
        fewest = (source.fewest_rows or source.length.last_rows) if pipeline.counts_rows else None
        unknown = fewest is None and source.rereads and self._phase is FRESH
        if unknown and last_batch.refusal(1, 1):
            self._leave_pass()
            fewest = min(batch.rows for batch in pipeline.prepared(pipeline.source.plan(), 0))
        # Shuffled buckets leave a short batch no neighbour to take rows from.
        devices = needs.devices if source.bucket_keys and source.order else 1
        if fewest and (error := last_batch.refusal(fewest, devices)):
            raise error

    def _set_needs(self, needs: ReaderNeeds) -> None:
        if self.pipeline.started and self.options.last_batch == "auto":
            self.pipeline.last_batch.needs, self._ahead = needs, None

    def state_dict(self, position: Position | None) -> dict[str, Any]:
        with self.lock():
            pipeline, position = self.start(), position or self.position
            if position is self.position and position.step:
                self.look_quietly()  # Only the next read can tell whether the epoch is over.
            return state.dump(position, pipeline)

    def check_state(self, saved: Mapping[str, Any]) -> None:
        """Raise the ValueError that loading this state would raise, and keep the position."""
        state.parse(saved, self.start())

    @property
    def state_is_complete(self) -> bool:
        """Whether a state alone restores the order, without a replay of earlier epochs."""
        return bool(self.pipeline.description.seeks or self.options.num_batches)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        with self.lock():
            if self.closed:
                raise _closed()
            self._load(state.parse(saved, self.start()))

    def length(self) -> Length:
        """The current pass's length as the consumer gets it, as far as is known without reading."""
        if self.options.num_batches:
            return Length(self.options.num_batches)
        # Under rollover, a sampler's len() changes as soon as its pass begins.
        begun = self._pass.description.length if self._pass and self._phase is not ENDED else None
        length = begun if begun and begun.batches else self.pipeline.description.length
        pipeline = self.pipeline
        if self.options.lends or (pipeline.started and not pipeline.counts_rows):
            length = Length(length.batches)
        if self.options.last_batch == "discard":
            return pipeline.last_batch.after_discarding(length) if pipeline.started else Length()
        return length

    def stats(self) -> Stats:
        if not self.pipeline.started:
            self.look_quietly()
        source, total = self.pipeline.description, self._waited + self._worked
        share = self._waited / total if total else 0.0
        return Stats(self._delivered, self._rows, self._waited, share, source.path, source.reason)

    def close(self) -> None:
        """Takes no lock, so that it can end a read that another thread is waiting for."""
        self.closed = True
        self._end_bar()
        if self._finalizer.detach():
            self._thread.end(self.pipeline.source.close, patience=10)
            self.pipeline.source = _ClosedSource(self.pipeline.source, self.position)
        self._pass = self._ahead = self.wrapped = None

    @_exclusive
    def _load(self, position: Position) -> None:
        assert position.place is not None
        source, epoch = self.pipeline.description, self.position.epoch
        self._set_needs(ReaderNeeds())
        unread = self._phase in (FRESH, PEEKED) and self._pass and self._pass.place[1:] == (0, 0)
        begun = self._pass if unread else None
        self._seek(position)
        try:
            # At a pass's start there is no earlier first batch to compare with.
            if source.continues and position.epoch and not position.place[1]:
                raise other_order(source.name)
            self._pass = open_pass(self.pipeline, position.place, begun)
            self._next_or_raise()
        except Exception:  # Only reading could show that the data doesn't fit the state.
            self._seek(Position(epoch, 0, None))
            raise

    def _seek(self, position: Position) -> None:
        self._leave_pass()
        self.position, self._phase, self.reader, self._left_at = position, FRESH, None, None

    def _leave_pass(self) -> None:
        if self._phase is FAILED and self._thread.interrupt():
            self.pipeline.source.close()  # The Ctrl-C may have been for a worker that is stuck.
        self._thread.halt()
        self._pass = self._ahead = None

    @_exclusive
    def look_quietly(self) -> None:
        if self._phase is not FAILED and not self.closed:
            self._look()

    def _look(self) -> None:
        """Read the next batch if it isn't here yet. A source's error waits until it is due."""
        phase, position = self._phase, self.position
        if phase is ENDED or (self._ahead is not None and phase is not FAILED):
            return
        if self.closed:
            raise _closed()
        if phase is FAILED:
            raise RuntimeError("this pass has ended with an error. Call reset() to start another.")
        self._phase = FAILED  # For a signal handler that saves the state in the middle of a read.
        if (current := self._pass) is None:
            position.place = position.place or (self.pipeline.source.plan(), 0, 0)
            current = self._pass = open_pass(self.pipeline, position.place)
        ahead = current.next_item()
        if ahead is None and self.options.num_batches and current.place[1]:
            self._thread.halt()
            current = self._pass = open_pass(self.pipeline, (self.pipeline.source.plan(), 0, 0))
            ahead = current.next_item()
        if self.closed:
            raise _closed()  # Closing has cut the pass short, which must not look like its end.
        if ahead is None:
            if not current.place[1]:
                raise ValueError(
                    f"this {current.description.name} is empty: a pass over it gave no batch. "
                    "Check that it has data, that last_batch doesn't drop its only batch, and "
                    "that it starts again for each pass, which a spent generator can't."
                )
            position.epoch, position.step, position.place = position.epoch + 1, 0, None
            self._end_bar()
        self._ahead, self._phase = ahead, ENDED if ahead is None else phase

    def _next_or_raise(self) -> Batch | None:
        self._look()
        ahead = self._ahead
        if isinstance(ahead, BaseException):
            self._pass = self._ahead = None
            try:
                raise ahead
            finally:
                del ahead  # The traceback would hold this frame, and so the stream, in a cycle.
        return None if self._phase is ENDED else ahead

    def _deliver(self, batch: Batch) -> None:
        current, old = self._pass, self.position
        if current is None:
            raise _closed()
        if self._phase is FRESH:
            self._phase = READING
            if self.options.progress:
                self._end_bar()
                self._bar = _progress_bar(old, self.length().batches)
        # A pass's first batch is read in the caller's thread, which draws the shuffle and forks.
        depth = self.options.prefetch or current.description.prefetch
        if depth and self._thread.job is None:
            current.batches = self._thread.read(current.batches, depth)
        self._ahead = None
        self._delivered += 1
        self._rows += batch.rows
        self.position = Position(old.epoch, old.step + 1, current.move_past(batch))
        if self._bar is not None:
            self._bar.update()
        if old.step + 1 == self.options.num_batches:
            self.position, self._phase = Position(old.epoch + 1, 0, current.place), ENDED
            self._end_bar()
        batch.position = self.position

    def _end_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _closed() -> RuntimeError:
    return RuntimeError("this adapter is closed. Make a new one over the same source.")


def _progress_bar(start: Position, total: int | None) -> object:
    from tqdm.auto import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # tqdm's monitor is a thread that would outlive the adapter.

    return Bar(None, f"epoch {start.epoch}", total, initial=start.step, unit="batch", miniters=1)
