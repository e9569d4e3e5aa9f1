"""Worker processes that load batches in order, and whose failures are seen at once.

Each has a socket of its own. In a shared pool, a worker that is killed takes the queue's lock with
it, and nothing says which task was lost.

A task or a batch travels in an anonymous file, passed as a descriptor. A message of any size thus
takes one byte on the socket, so sending never waits for the reader, as ``reduction.sendfds`` does
on macOS. The file has no name, and goes when its last descriptor does, whichever process dies.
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
import socket
import tempfile
import threading
import traceback
import weakref
import zlib
from array import array
from collections import deque
from multiprocessing.connection import wait
from typing import Any, Iterator

import mxnet as mx
import numpy as np

from ..batch import arrays, host
from ..batch.record import Batch
from . import forking
from .fetcher import Fetcher, blame, loading
from .stock_pool import timed_out

_CURES = {
    "SIGKILL": "The kernel does that when memory runs out: use fewer workers or smaller batches.",
    "SIGBUS": "Shared memory is probably full: enlarge /dev/shm (docker run --shm-size).",
}
_SHORTAGES = {
    errno.EMFILE: "file descriptors are exhausted: close files, or raise `ulimit -n`.",
    errno.ENOSPC: "shared memory or the disk is full: enlarge /dev/shm, or set TMPDIR.",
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
        mode = mx.util.is_np_shape(), mx.util.is_np_array()
        with self._exchange(), forking.threads_paused():
            mx.nd.waitall()
            for _ in range(count):
                ours, theirs = socket.socketpair()
                args = theirs, dataset, batchify_fn, mode
                process = multiprocessing.Process(target=_serve, args=args, daemon=True)
                with theirs:
                    process.start()
                self._workers.append((process, ours))

    def close(self) -> None:
        self.sound = False
        self._end()

    def load(
        self, order: Iterator[Any], seed: tuple[int, int], start: int, ahead: int, timeout: float
    ) -> Iterator[Batch]:
        tasks, count = enumerate(order, start), len(self._workers)
        most = min(ahead + 1, _MOST_EACH * count, _MOST)
        with self._exchange():
            while self._pending:  # Left by a pass that was abandoned.
                self._take(timeout)
        while True:
            with self._exchange():
                for step, indices in itertools.islice(tasks, most - len(self._pending)):
                    self._pending.append((step % count, indices))
                    _send(self._workers[step % count][1], (indices, (*seed, step)))
                if not self._pending:
                    return
                answer = self._take(timeout)
            if not isinstance(answer, Batch):
                raise _explained(blame(*answer))
            answer.owned = True
            yield answer

    @contextlib.contextmanager
    def _exchange(self) -> Iterator[None]:
        """End the workers if anything breaks the exchange, and say why it broke."""
        try:
            yield
        except BaseException as error:
            sound, self.sound = self.sound, False
            cause = sound and isinstance(error, (EOFError, ConnectionError)) and self._death()
            self.close()
            raise cause or _explained(error)  # noqa: B904

    def _take(self, timeout: float) -> Batch | tuple[type[BaseException], str]:
        number, indices = self._pending[0]
        connection, sentinels = self._workers[number][1], [p.sentinel for p, _ in self._workers]
        ready = wait([connection, *sentinels], min(timeout, 2**31 // 1000))
        if not ready:
            raise timed_out(timeout, indices)
        if ready != [connection]:
            raise EOFError
        answer = _receive(connection)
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
                cure = _CURES.get(name, "Run with num_workers=0 to debug the dataset.")
                given = [i for owner, indices in self._pending if owner == number for i in indices]
                return RuntimeError(
                    f"a loader worker is dead: process {process.pid} {how}.\n{cure}\n"
                    f"{loading(given) if given else 'It was idle.'}\nreset() starts new workers."
                )
        return None


def _explained(error: BaseException) -> BaseException:
    for code, advice in _SHORTAGES.items():
        if os.strerror(code) in str(error):
            return OSError(code, f"{advice}\n{error}")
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
            _answer(connection, fetcher, *_receive(connection))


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
        _send(connection, fetcher.fetch(indices))
    except Exception as error:
        cause = error.__cause__ or error
        trace = "".join(traceback.format_exception(type(cause), cause, cause.__traceback__))
        message = f"{error}\n\nIn the worker:\n{trace}"
        if "while loading samples" not in message:  # MXNet raises when the values are first read.
            message += loading(indices)
        for kind in type(error).__mro__:  # The nearest class that the parent can import.
            with contextlib.suppress(pickle.PicklingError, AttributeError):
                if issubclass(kind, BaseException):
                    return _send(connection, (kind, message))


def _send(connection: socket.socket, message: Any) -> None:
    dense = {}
    for field, value in enumerate(message.arrays if isinstance(message, Batch) else ()):
        value = host.view(value) if type(value) in arrays.DENSE else value
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.ndim:
            dense[field], message.arrays[field] = np.ascontiguousarray(value), None
    # Unlike /dev/shm, which containers cap at 64 MiB, a memfd is limited only by memory.
    in_memory = hasattr(os, "memfd_create")
    with open(os.memfd_create("mxbridge"), "wb") if in_memory else tempfile.TemporaryFile() as file:
        pickle.dump((message, {field: (a.shape, a.dtype) for field, a in dense.items()}), file, -1)
        file.writelines(values.reshape(-1).view(np.uint8).data for values in dense.values())
        file.flush()
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [file.fileno()])
        connection.sendmsg([b"m"], [rights])


def _receive(connection: socket.socket) -> Any:
    byte, rights, _, _ = connection.recvmsg(1, socket.CMSG_SPACE(4))
    if not rights:  # With no descriptor free, the kernel drops the one that was sent.
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE)) if byte else EOFError
    with open(array("i", rights[0][2])[0], "rb") as file:
        file.seek(0)
        message, dense = pickle.load(file)
        for field, (shape, dtype) in dense.items():
            message.arrays[field] = host.empty(shape, dtype)
            file.readinto(message.arrays[field].reshape(-1).view(np.uint8))
    return message
