"""Reads batches ahead in a thread.

The two threads share only SimpleQueues. Semaphore, Event and Queue are Python code, in which Ctrl-C
can lose a wake-up or leave a lock held.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import queue
import threading
import zlib
from collections import defaultdict
from typing import Any, Callable, Iterator

import mxnet as mx

from ..batch.record import Batch
from ..fetch import forking

#: Seconds that a new pass waits for the batch being read. It is the default of Gluon's timeout.
PATIENCE = 120
#: For each process, the threads whose adapters have closed.
_SPARE: defaultdict[int, list[_Thread]] = defaultdict(list)


class _Thread(threading.Thread):
    """Runs tasks for good, since MXNet never frees a thread's generators and workspace."""

    def __init__(self) -> None:
        super().__init__(name="mxbridge-prefetch", daemon=True)
        self.tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.start()

    def run(self) -> None:
        while True:
            self.tasks.get()()

    def wait(self, seconds: float) -> bool:
        """Wait for the tasks so far. Return whether they ended in time."""
        idle: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self.tasks.put(functools.partial(idle.put, True))
        try:
            return idle.get(timeout=seconds)
        except queue.Empty:
            return False


class Prefetcher:
    """Borrows one thread for all of an adapter's passes."""

    def __init__(self) -> None:
        #: The process that the thread belongs to.
        self.pid = forking.pid
        self.job: ReadAhead | None = None
        self._thread: _Thread | None = None
        # Another thread may close the adapter at any moment, and a signal handler may too.
        self._lock, self._ended = threading.RLock(), False

    @property
    def started(self) -> bool:
        return self._thread is not None

    def read(self, batches: Iterator[Batch], depth: int) -> Iterator[Any]:
        """The same batches, and any error as an item, with at most ``depth`` read early."""
        job = ReadAhead(batches, depth)
        with self._lock:
            if self._ended:
                return batches
            try:
                thread = self._thread or _SPARE[self.pid].pop()
            except IndexError:
                thread = _Thread()
            self._thread, self.job = thread, job
            thread.tasks.put(job.run)
        return iter(job.take, None)

    def interrupt(self) -> bool:
        """Ask the thread to read no more of this pass. Return whether it may still be reading."""
        if (job := self.job) is not None:
            job.stop()
        return job is not None and not job.done

    def halt(self) -> None:
        """Wait for the batch that is being read, after which the source is left alone."""
        if self.interrupt() and (thread := self._thread) and not thread.wait(PATIENCE):
            raise TimeoutError(
                f"the source has been busy with one batch for {PATIENCE} s, so a new pass can't "
                "start. If it is that slow, try again; if it is stuck, debug it with prefetch=0."
            )
        self.job = None

    def end(self, close_source: Callable[[], None], patience: float) -> None:
        """Give the thread back and close the source, unless both belong to another process."""
        if forking.pid != self.pid:
            return
        with self._lock:
            self.interrupt()
            thread, self._thread, self.job, self._ended = self._thread, None, None, True
        if thread:
            thread.tasks.put(functools.partial(_SPARE[self.pid].append, thread))
            if thread is not threading.current_thread():
                close_source()  # This frees a thread that is waiting for a worker.
                thread.wait(patience)
        close_source()


class ReadAhead:
    def __init__(self, batches: Iterator[Batch], depth: int) -> None:
        self.done = False
        self._batches, self._depth = batches, depth
        self._ready: queue.SimpleQueue[Batch | BaseException | None] = queue.SimpleQueue()
        #: One item for each batch that has been taken.
        self._taken: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stopped = False
        # Another thread has MXNet's defaults, not the caller's settings.
        self._np_mode = mx.util.is_np_shape(), mx.util.is_np_array()
        self._ctx = mx.Context(mx.current_context())
        # MXNet's generators are per thread too. A shuffle draws from none that Dropout uses.
        drawn = mx.nd.random.shuffle(mx.nd.arange(16, ctx=mx.cpu())).asnumpy()
        self._seed = zlib.crc32(drawn.data) >> 1

    def take(self) -> Batch | BaseException | None:
        item = self._ready.get()
        self._taken.put(None)
        return item

    def stop(self) -> None:
        self._stopped = True
        self._taken.put(None)
        with contextlib.suppress(queue.Empty):
            while True:  # An error's traceback would hold the source, in a cycle through this job.
                self._ready.get_nowait()
        self._ready.put(RuntimeError("the pass was ended while it was being read."))

    def run(self) -> None:
        try:
            mx.util.set_np(*self._np_mode)
            mx.random.seed(self._seed, mx.cpu())
            with self._ctx:
                for made in itertools.count():
                    if made >= self._depth:
                        self._taken.get()
                    if self._stopped:
                        raise StopIteration
                    self._ready.put(self._load())
        except BaseException as error:
            self._batches, self.done = iter(()), True
            self._ready.put(None if type(error) is StopIteration else error)

    def _load(self) -> Batch:
        with forking.loading_lock():
            batch = next(self._batches)
            for array in batch.arrays:
                if isinstance(array, mx.nd.NDArray):
                    array.wait_to_read()  # No operator may be left queued at a fork.
        return batch
