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
import select
import signal
import socket
import threading
import traceback
import weakref
import zlib
from collections import deque
from multiprocessing.connection import wait
from typing import Any, Callable, Iterator

import mxnet as mx
import numpy as np

from ..batch.record import Batch
from . import forking, transfer
from .fetcher import Fetcher, blame, loading
from .stock_pool import timed_out

_CURES = {
    "SIGKILL": "The kernel does that when memory runs out: use fewer workers or smaller batches.",
    "SIGBUS": "Shared memory is probably full: enlarge /dev/shm (docker run --shm-size).",
}


# Tasks that are under way at once, for each worker and in all. Many more would fill a socket.
_MOST_EACH, _MOST = 64, 256


class Workers:
    def __init__(self, dataset: Any, batchify_fn: Any, count: int) -> None:
        self._workers: list[tuple[Any, socket.socket]] = []
        #: The tasks sent and not yet answered, oldest first: the worker's number and the indices.
        self._pending: deque[tuple[int, Any]] = deque()
        self._end = weakref.finalize(self, _end, self._workers, os.getpid())
        #: False after any break in the exchange, Ctrl-C included. It takes new workers to go on.
        self.sound = True
        self._exchange(self._start, dataset, batchify_fn, count)

    def close(self) -> None:
        self.sound = False
        self._end()

    def load(
        self, order: Iterator[Any], seed: tuple[int, int], start: int, ahead: int, timeout: float
    ) -> Iterator[Batch]:
        while self._pending:  # Left by a pass that was abandoned.
            self._exchange(self._receive, timeout)
        tasks, count = enumerate(order, start), len(self._workers)
        most = min(ahead + 1, _MOST_EACH * count, _MOST)
        while True:
            for step, indices in itertools.islice(tasks, most - len(self._pending)):
                self._exchange(self._send, step % count, indices, (*seed, step))
            if not self._pending:
                return
            answer = self._exchange(self._receive, timeout)
            if not isinstance(answer, Batch):
                raise _explained(blame(*answer))
            yield answer

    def _exchange(self, step: Callable[..., Any], *args: Any) -> Any:
        try:
            return step(*args)
        except BaseException as error:
            dead = self.sound and isinstance(error, (EOFError, ConnectionError))
            self.sound = False
            cause = self._death() if dead else None
            self.close()
            if cause is not None:
                raise cause from None
            raise _explained(error)  # noqa: B904

    def _start(self, dataset: Any, batchify_fn: Any, count: int) -> None:
        mode = mx.util.is_np_shape(), mx.util.is_np_array()
        with forking.threads_paused():
            mx.nd.waitall()
            for _ in range(count):
                ours, theirs = socket.socketpair()
                args = theirs, dataset, batchify_fn, mode
                process = multiprocessing.Process(target=_serve, args=args, daemon=True)
                with theirs:
                    process.start()
                self._workers.append((process, ours))

    def _send(self, number: int, indices: Any, seed: tuple[int, ...]) -> None:
        self._pending.append((number, indices))
        transfer.send(self._workers[number][1], (indices, seed))

    def _receive(self, timeout: float) -> Any:
        number, indices = self._pending[0]
        connection, events = self._workers[number][1], select.poll()
        for each in [connection, *(process.sentinel for process, _ in self._workers)]:
            events.register(each, select.POLLIN)
        ready = [descriptor for descriptor, _ in events.poll(min(timeout * 1000, 2**31 - 1))]
        if not ready:
            raise timed_out(timeout, indices)
        if ready != [connection.fileno()]:
            raise EOFError
        answer = transfer.receive(connection)
        self._pending.popleft()
        return answer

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


def _explained(error: BaseException) -> BaseException:
    text = str(error)
    if "Too many open files" in text:
        advice = (
            "file descriptors are exhausted: close files that are left open, or raise `ulimit -n`."
        )
        return OSError(errno.EMFILE, f"{advice}\n{text}")
    if "No space left on device" in text or "Failed to map shared memory" in text:
        advice = (
            "shared memory or the disk is full: enlarge /dev/shm, point TMPDIR at a folder with "
            "room, or use smaller batches."
        )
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
    _end_with_parent()
    mx.util.set_np(*mode)
    connection.setblocking(True)
    # A fork keeps the scopes that were open, and CUDA doesn't survive it.
    with mx.cpu(), mx.autograd.pause(), contextlib.suppress(EOFError, ConnectionError):
        fetcher = Fetcher(dataset, batchify_fn)
        while True:
            _answer(connection, fetcher, *transfer.receive(connection))


def _end_with_parent() -> None:
    """End this process when its parent ends, even in the middle of a sample."""
    import fcntl

    parent: Any = multiprocessing.parent_process()
    # The kernel ends us when this pipe closes, which works while a sample holds the GIL.
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)

    def watch(started_by: int) -> None:
        # Later forks inherit the parent's end of the pipe, and may keep it open.
        while os.getppid() == started_by and not wait([parent.sentinel], 0.5):
            pass
        os._exit(1)

    threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()


def _answer(connection: Any, fetcher: Fetcher, indices: Any, seed: tuple[int, ...]) -> None:
    # By the batch, not by the worker, so that a resumed epoch draws what it would have drawn.
    samples = zlib.crc32(" ".join(map(str, itertools.islice(indices, 16))).encode())
    seeds = np.random.SeedSequence([*seed, samples]).generate_state(4).tolist()
    np.random.seed(seeds[:2])
    random.seed(seeds[2])
    # Without a context, it would reach the generators of the parent's GPUs, which a fork must not.
    mx.random.seed(seeds[3] >> 1, mx.cpu())
    try:
        transfer.send(connection, fetcher.fetch(indices))
    except Exception as error:
        message = f"{error}\n\nIn the worker:\n{_trace(error.__cause__ or error)}"
        if "while loading samples" not in message:  # MXNet raises when the values are first read.
            message += loading(indices)
        transfer.send(connection, (_portable(type(error)), message))


def _trace(error: BaseException) -> str:
    return "".join(traceback.format_exception(type(error), error, error.__traceback__))


def _portable(kind: type[BaseException]) -> type[BaseException]:
    """The nearest class that the parent can import."""
    try:
        pickle.dumps(kind)
    except Exception:
        return _portable(next(base for base in kind.__bases__ if issubclass(base, BaseException)))
    return kind
