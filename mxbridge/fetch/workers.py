"""Worker processes that load batches in order, and whose failures are seen at once.

Each has a socket of its own. In a shared pool, a worker that is killed takes the queue's lock with
it, and nothing says which task was lost.
"""

from __future__ import annotations

import contextlib
import errno
import gc
import itertools
import multiprocessing
import os
import pickle
import random
import signal
import traceback
import weakref
import zlib
from collections import deque
from multiprocessing import reduction
from multiprocessing.connection import wait
from typing import Any, Iterator

import mxnet as mx
import numpy as np

from ..batch.record import Batch
from . import transfer
from .fetcher import Fetcher, blame, loading
from .stock_pool import timed_out

_CURES = {
    "SIGKILL": "The kernel does that when memory runs out: use fewer workers or smaller batches.",
    "SIGBUS": "Shared memory is probably full: enlarge /dev/shm (docker run --shm-size).",
}


class Workers:
    def __init__(self, dataset: Any, batchify_fn: Any, count: int) -> None:
        self._workers: list[tuple[Any, Any]] = []
        #: The tasks sent and not yet answered, oldest first: the worker's number and the indices.
        self._pending: deque[tuple[int, Any]] = deque()
        self._end = weakref.finalize(self, _end, self._workers, os.getpid())
        mode = mx.util.is_np_shape(), mx.util.is_np_array()
        mx.nd.waitall()
        with self._closing_on_failure():
            for _ in range(count):
                ours, theirs = multiprocessing.Pipe()
                args = theirs, dataset, batchify_fn, mode
                process = multiprocessing.Process(target=_serve, args=args, daemon=True)
                with theirs:
                    process.start()
                self._workers.append((process, ours))

    @property
    def closed(self) -> bool:
        return not self._end.alive

    def close(self) -> None:
        self._end()

    def load(
        self, order: Iterator[Any], seed: tuple[int, int], start: int, ahead: int, timeout: float
    ) -> Iterator[Batch]:
        while self._pending:  # Left by a pass that was abandoned.
            self._receive(timeout)
        tasks = enumerate(order, start)
        while True:
            for step, indices in itertools.islice(tasks, ahead + 1 - len(self._pending)):
                self._send(step % len(self._workers), indices, (*seed, step))
            if not self._pending:
                return
            answer = self._receive(timeout)
            if not isinstance(answer, Batch):
                raise _explained(blame(*answer))
            yield answer

    def _send(self, number: int, indices: Any, seed: tuple[int, ...]) -> None:
        self._pending.append((number, indices))
        with self._closing_on_failure():
            self._workers[number][1].send((indices, seed))

    def _receive(self, timeout: float) -> Any:
        with self._closing_on_failure():
            number, indices = self._pending[0]
            connection = self._workers[number][1]
            ready = wait([connection, *(process.sentinel for process, _ in self._workers)], timeout)
            if not ready:
                raise timed_out(timeout, indices)
            if ready != [connection]:
                raise EOFError
            failure = connection.recv()
            answer = failure or transfer.receive(_receive_descriptor(connection))
            self._pending.popleft()
            return answer

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        # After any break in the exchange, Ctrl-C included, the next pass starts new workers.
        try:
            yield
        except BaseException as error:
            cause = self._death() if isinstance(error, (EOFError, ConnectionError)) else None
            self.close()
            if cause is not None:
                raise cause from None
            raise _explained(error)  # noqa: B904

    def _death(self) -> RuntimeError | None:
        ended = wait([process.sentinel for process, _ in self._workers], 2)
        for number, (process, _) in enumerate(self._workers):
            if process.sentinel in ended:
                process.join()
                code = process.exitcode
                name = signal.Signals(-code).name if code < 0 else ""
                how = f"was killed by signal {-code} ({name})" if name else f"gave exit code {code}"
                given = [i for owner, indices in self._pending if owner == number for i in indices]
                lines = [
                    f"a loader worker is dead: process {process.pid} {how}.",
                    _CURES.get(name, "Run with num_workers=0 to debug the dataset."),
                    *([loading(given)] if given else []),
                    "reset() starts new workers.",
                ]
                return RuntimeError("\n".join(lines))
        return None


def _receive_descriptor(connection: Any) -> int:
    try:
        return int(reduction.recv_handle(connection))
    except RuntimeError as error:
        # With no descriptor free, the kernel drops the one that was sent.
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE)) from error


def _explained(error: BaseException) -> BaseException:
    text = str(error)
    if "Too many open files" in text:
        advice = (
            "file descriptors are exhausted: close files that are left open, or raise `ulimit -n`."
        )
        return OSError(errno.EMFILE, f"{advice}\n{text}")
    if "No space left on device" in text or "Failed to map shared memory" in text:
        advice = "shared memory or the disk is full: enlarge /dev/shm, or use smaller batches."
        return OSError(errno.ENOSPC, f"{advice}\n{text}")
    return error


def _end(workers: list[tuple[Any, Any]], parent: int) -> None:
    if os.getpid() != parent:
        return
    for process, _ in workers:
        process.kill()
    for process, connection in workers:
        process.join()
        connection.close()
    workers.clear()


def _serve(connection: Any, dataset: Any, batchify_fn: Any, mode: tuple[bool, bool]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.freeze()  # The parent's garbage may hold GPU arrays, which a fork must not free.
    mx.util.set_np(*mode)
    parent = os.getppid()
    fetcher = Fetcher(dataset, batchify_fn)
    # Later forks inherit the parent's end of the socket, so its death doesn't close it.
    with contextlib.suppress(EOFError, ConnectionError):
        while os.getppid() == parent:
            if connection.poll(0.5):
                _answer(connection, fetcher, *connection.recv())


def _answer(connection: Any, fetcher: Fetcher, indices: Any, seed: tuple[int, ...]) -> None:
    # By the batch, not by the worker, so that a resumed epoch draws what it would have drawn.
    samples = zlib.crc32(" ".join(map(str, itertools.islice(indices, 16))).encode())
    seeds = np.random.SeedSequence([*seed, samples]).generate_state(4).tolist()
    np.random.seed(seeds[:2])
    random.seed(seeds[2])
    # Without a context, it would reach the generators of the parent's GPUs, which a fork must not.
    mx.random.seed(seeds[3] >> 1, mx.cpu())
    try:
        file = transfer.pack(fetcher.fetch(indices))
    except Exception as error:
        message = f"{error}\n\nIn the worker:\n{_trace(error.__cause__ or error)}"
        if "while loading samples" not in message:  # MXNet raises when the values are first read.
            message += loading(indices)
        connection.send((_portable(type(error)), message))
        return
    with file:
        connection.send(None)
        reduction.send_handle(connection, file.fileno(), None)


def _trace(error: BaseException) -> str:
    return "".join(traceback.format_exception(type(error), error, error.__traceback__))


def _portable(kind: type[BaseException]) -> type[BaseException]:
    """The nearest class that the parent can import."""
    try:
        pickle.dumps(kind)
    except Exception:
        return _portable(next(base for base in kind.__bases__ if issubclass(base, BaseException)))
    return kind
