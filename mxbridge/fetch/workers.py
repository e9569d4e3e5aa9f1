"""Worker processes that load batches in order, and whose failures are seen at once.

Each has a socket of its own. In a shared pool, a worker that is killed takes the queue's lock with
it, and nothing says which task was lost.

A task or a batch travels in an anonymous file, passed as a descriptor. A message of any size thus
takes one byte on the socket, so sending never waits for the reader, as ``reduction.sendfds`` does
on macOS. The file has no name, and goes when its last descriptor does, whichever process dies.
A large field has a file of its own, which becomes the NDArray. A thread receives and frees batches,
so that the training thread only sends indices.
"""

from __future__ import annotations

import contextlib
import errno
import gc
import itertools
import math
import mmap
import multiprocessing.util
import os
import pickle
import queue
import random
import signal
import socket
import sys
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
from .stock_pool import next_answer

if os.name == "posix":
    import fcntl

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
# A smaller field is copied, so that it holds no descriptor. A worker keeps this many files.
_LARGE_BYTES, _MOST_FILES = 1 << 20, 32
# A training loop has let go of a batch by the time it has asked for this many more.
_BATCHES_IN_USE = 3
_FILES: deque[tuple[mmap.mmap, int]] = deque(maxlen=_MOST_FILES)


class Workers:
    def __init__(self, dataset: Any, batchify_fn: Any, count: int) -> None:
        self._workers: list[tuple[Any, socket.socket]] = []
        #: The tasks sent and not yet answered, oldest first: the worker's number and the indices.
        self._pending: deque[tuple[int, Any]] = deque()
        #: For the thread: the socket of each task in turn, False after a pass, and None to end.
        self._requests: queue.SimpleQueue[socket.socket | bool | None] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        #: Arrays that are held until the loop has dropped them, so that the thread frees them.
        self._delivered: list[list[Any]] = []
        mode = mx.util.is_np_shape(), mx.util.is_np_array()
        args = self._requests, self._answers, self._delivered, mode
        thread = threading.Thread(target=_relay, args=args, name="mxbridge-receive", daemon=True)
        self._end = weakref.finalize(self, _end, self._workers, self._requests, thread, os.getpid())
        multiprocessing.util.register_after_fork(self, Workers.close)  # A fork would pin batches.
        #: False after any break in the exchange, Ctrl-C included. It takes new workers to go on.
        self.sound = True
        # A search in a fork would copy the pages of all objects, but it alone sees frozen ones.
        here = multiprocessing.get_start_method() == "fork" and gc.get_freeze_count() < 1000
        setup = dataset, batchify_fn, mode, _generators() if here else None
        with self._exchange(), forking.threads_paused():
            mx.nd.waitall()
            for _ in range(count):
                ours, theirs = socket.socketpair()
                process = multiprocessing.Process(target=_serve, args=(theirs, *setup), daemon=True)
                with theirs:
                    process.start()
                self._workers.append((process, ours))
            thread.start()

    def close(self) -> None:
        self.sound = False
        self._end()
        self._delivered.clear()
        with contextlib.suppress(queue.Empty):
            deque(iter(self._answers.get_nowait, None), maxlen=0)
        self._answers.put(EOFError())  # For a thread that is reading.

    def load(
        self, order: Iterator[Any], seed: tuple[int, ...], start: int, ahead: int, timeout: float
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
                    _send(connection := self._workers[step % count][1], (indices, (*seed, step)))
                    self._requests.put(connection)
                if not self._pending:
                    self._requests.put(False)
                    return
                answer = self._take(timeout)
            if not isinstance(answer, Batch):
                raise _explained(blame(*answer))
            answer.owned = True
            self._delivered.append([*answer.arrays])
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
        answer = next_answer(self._answers, self._pending[0][1], timeout)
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


def _relay(requests: Any, answers: Any, delivered: list[Any], mode: Any) -> None:
    mx.util.set_np(*mode)
    for connection in iter(requests.get, None):
        try:
            ready = connection and wait([connection])
            with forking.receiving:
                if ready:
                    answers.put(_receive(connection))
                del delivered[: -_BATCHES_IN_USE if ready else -1]
        except Exception as error:
            answers.put(error)


def _explained(error: BaseException) -> BaseException:
    for code, advice in _SHORTAGES.items():
        if os.strerror(code) in str(error):
            return OSError(code, f"{advice}\n{error}")
    return error


def _end(workers: list[tuple[Any, Any]], requests: Any, thread: Any, parent: int) -> None:
    if os.getpid() != parent:
        return
    for process, _ in workers:
        process.kill()
    requests.put(None)
    with contextlib.suppress(RuntimeError):  # It hasn't started, or is the thread that got here.
        thread.join(5)
    for process, connection in workers:
        process.join()
        connection.close()
    workers.clear()


def _serve(connection: Any, dataset: Any, batchify_fn: Any, mode: Any, generators: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    gc.unfreeze()
    generators = generators or _generators()
    gc.freeze()  # The parent's garbage may hold GPU arrays, which a fork must not free.
    _end_with_parent()
    mx.util.set_np(*mode)
    connection.setblocking(True)
    # A fork keeps the scopes that were open, and CUDA doesn't survive it.
    with mx.cpu(), mx.autograd.pause(), contextlib.suppress(EOFError, ConnectionError):
        fetcher, host.new_field = Fetcher(dataset, batchify_fn), _lend
        while True:
            if not wait([connection], 60):
                _FILES.clear()  # An idle worker gives its memory back.
            indices, seed = _receive(connection)
            _seed(seed, indices, generators)
            _answer(connection, fetcher, indices)


def _end_with_parent() -> None:
    """End this process when its parent ends, even in the middle of a sample."""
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


def _generators() -> list[tuple[Any, int]]:
    """Every generator in this process, with its state's checksum. A dataset may draw from any."""
    kinds = {random.Random, np.random.RandomState, np.random.Generator}
    return [(rng, zlib.crc32(pickle.dumps(rng))) for rng in gc.get_objects() if type(rng) in kinds]


def _seed(seed: tuple[int, ...], indices: Any, states: list[tuple[Any, int]]) -> None:
    """Seed by the batch, not by the worker, so that a resumed epoch repeats its draws."""
    samples = zlib.crc32(" ".join(map(str, itertools.islice(indices, 16))).encode())
    seeds = np.random.SeedSequence([*seed, samples]).generate_state(6).tolist()
    for generator, state in states:  # The first state follows from the seed that the user gave.
        try:
            generator.seed(state ^ seeds[4])
        except (AttributeError, TypeError):  # Only the Mersenne Twister can be seeded again.
            generator._bit_generator.state = type(generator._bit_generator)(state ^ seeds[4]).state
    np.random.seed(seeds[:2])
    random.seed(seeds[2])
    # Without a context, it would reach the generators of the parent's GPUs, which a fork must not.
    mx.random.seed(seeds[3] >> 1, mx.cpu())
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seeds[5])


def _answer(connection: socket.socket, fetcher: Fetcher, indices: Any) -> None:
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


class _Lease(np.ndarray):
    """The bytes of one of a worker's files, with a locked descriptor of their own.

    The kernel keeps the lock while any process holds that descriptor or an array mapped from it.
    So a file that can be locked again is free, and its pages needn't be faulted in anew.
    """

    descriptor: int


def _lend(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """A worker's ``host.new_field``."""
    count, dtype = math.prod(shape), np.dtype(dtype)
    large = count * dtype.itemsize >= _LARGE_BYTES and count <= host.MAX_ELEMENTS
    if not (large and dtype in host.MAPPED_TYPES and os.path.isdir("/proc/self/fd")):
        return host.empty(shape, dtype)
    size = 1 << (host.FILE_HEADER + count * dtype.itemsize).bit_length()
    for memory, file in [entry for entry in _FILES if len(entry[0]) == size]:
        lease = _Lease(size, np.uint8, memory)
        lease.descriptor = os.open(f"/proc/self/fd/{file}", os.O_RDWR)
        weakref.finalize(lease, os.close, lease.descriptor)
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lease.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return np.ndarray(shape, dtype, lease, host.FILE_HEADER)
    os.ftruncate(file := host.anonymous_file(), size)
    weakref.finalize(memory := mmap.mmap(file, size), os.close, file)
    _FILES.append((memory, file))
    return _lend(shape, dtype)


def _send(connection: socket.socket, message: Any) -> None:
    lent: dict[int, Any] = {}
    for field, value in enumerate(message.arrays if isinstance(message, Batch) else ()):
        value = host.view(value) if type(value) in arrays.DENSE else value
        large = type(value) is np.ndarray and value.nbytes >= _LARGE_BYTES
        if large and type(value.base) is not _Lease:
            value, source = _lend(value.shape, value.dtype), value
            value[...] = source
        if type(getattr(value, "base", None)) is _Lease and len(lent) < _MOST_FILES:
            lent[field], value = value, (value.shape, value.dtype)
        message.arrays[field] = value
    with open(host.anonymous_file(), "wb") as file:
        pickle.dump((message, list(lent)), file, -1)
        file.flush()
        files = array("i", [file.fileno(), *(value.base.descriptor for value in lent.values())])
        connection.sendmsg([b"m"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, files)])


def _receive(connection: socket.socket) -> Any:
    byte, rights, flags, _ = connection.recvmsg(1, socket.CMSG_SPACE(4 * (_MOST_FILES + 1)))
    files = array("i", rights[0][2] if rights else b"")
    try:
        if not byte or flags & socket.MSG_CTRUNC:  # The kernel drops what it has no descriptor for.
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE)) if byte else EOFError
        with open(files.pop(0), "rb") as file:
            file.seek(0)
            message, lent = pickle.load(file)
        for field, value in enumerate(message.arrays if isinstance(message, Batch) else ()):
            if field in lent:
                # Batches that are kept may take half of the descriptors. Further ones are copied.
                scarce = files[0] > os.sysconf("SC_OPEN_MAX") // 2
                value = host.mapped(files.pop(0), *value)
                value = host.view(value) if scarce else value
            message.arrays[field] = host.duplicate(value) if type(value) is np.ndarray else value
    finally:
        for descriptor in files:
            os.close(descriptor)
    return message
