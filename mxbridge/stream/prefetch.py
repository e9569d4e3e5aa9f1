"""Reads batches ahead in a thread."""

from __future__ import annotations

import queue
import threading
from typing import Iterator

import mxnet as mx

from ..batch.record import Batch


class Prefetcher:
    """One thread for all passes, since new ones would spread batches over more malloc arenas."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._job: _Job | None = None
        self._thread = threading.Thread(target=self._serve, name="mxbridge-prefetch", daemon=True)
        self._thread.start()

    @property
    def reading(self) -> bool:
        return self._job is not None

    def read(self, batches: Iterator[Batch], depth: int) -> Iterator[Batch]:
        """The same batches and the same error, in order, with at most ``depth`` read early."""
        self._job = _Job(batches, depth)
        self._jobs.put(self._job)
        return self._job

    def halt(self) -> None:
        """Wait for the batch that is being read, after which the source is left alone."""
        if self._job is not None:
            self._job.stop()
            while self._thread.is_alive() and not self._job.done.wait(1):
                pass
            self._job = None

    def stop(self) -> None:
        if self._job is not None:
            self._job.stop()
        self._jobs.put(None)

    def join(self, timeout: float) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout)

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            job.run()
            del job


class _Job:
    def __init__(self, batches: Iterator[Batch], depth: int) -> None:
        self.done = threading.Event()
        self._batches = batches
        self._ready: queue.SimpleQueue[Batch | BaseException] = queue.SimpleQueue()
        self._room = threading.Semaphore(depth)
        self._stopped = False
        # Another thread has MXNet's defaults, not the caller's settings.
        self._np_mode = mx.util.is_np_shape(), mx.util.is_np_array()
        self._ctx = mx.Context(mx.current_context())

    def __iter__(self) -> _Job:
        return self

    def __next__(self) -> Batch:
        item = self._ready.get()
        if isinstance(item, BaseException):
            try:
                raise item
            finally:
                del item  # Its traceback holds this frame, and with it the whole stream.
        self._room.release()
        return item

    def stop(self) -> None:
        self._stopped = True
        self._room.release()

    def run(self) -> None:
        try:
            mx.util.set_np(*self._np_mode)
            with self._ctx:
                while self._room.acquire() and not self._stopped:
                    self._ready.put(next(self._batches))
        except StopIteration:
            self._ready.put(StopIteration())
        except BaseException as error:
            self._ready.put(error)
        finally:
            self._batches = iter(())
            self.done.set()
