"""Dealings with the worker pool that a Gluon loader starts in its constructor."""

from __future__ import annotations

import contextlib
import itertools
import os
import queue
import threading
from collections import deque
from multiprocessing import connection, util
from multiprocessing.pool import RUN, TERMINATE, Pool
from typing import Any, Iterator

from mxnet.gluon.data import DataLoader

from ..batch.record import Batch
from .fetcher import Fetcher, loading
from .forking import loading_lock


def keep_endable(loader: DataLoader, user: object) -> None:
    """See to it that the loader's idle processes can be ended after ``user`` goes, or at exit."""
    pool = loader._worker_pool
    if type(pool) is Pool:
        # multiprocessing ends its pools at priority 15, and runs higher ones first.
        util.Finalize(user, _free_queue, (pool, list(vars(pool)["_pool"])), exitpriority=16)


def _free_queue(pool: Any, workers: list[Any]) -> None:
    # An idle worker holds the lock of the pool's queue. If it is killed, terminate() never returns.
    if pool._state == RUN and connection.wait([worker.sentinel for worker in workers], 0):
        probe = pool.apply_async(int)
        probe.wait(1)
        if not probe.ready():
            with contextlib.suppress(ValueError):
                pool._inqueue._rlock.release()


def end_pools() -> None:
    """End the workers of all this process's pools, for an exit that runs no clean-up.

    A pool replaces a worker that a signal killed. The new one waits for ever for the lock that the
    old one held, and so never sees its parent go. ``terminate()`` would wait for that lock too.
    """
    # Each pool has a finalizer, so this finds the loaders that nothing has wrapped yet as well.
    ours = [f for f in list(vars(util)["_finalizer_registry"].values()) if f._pid == os.getpid()]
    owners = [finalizer._weakref() for finalizer in ours if getattr(finalizer, "_weakref", None)]
    pools: list[Any] = [owner for owner in owners if type(owner) is Pool]
    for pool in pools:
        pool._worker_handler._state = TERMINATE
        pool._change_notifier.put(None)
        pool._worker_handler.join(10)  # It may be starting a worker.
        for worker in list(pool._pool):
            worker.kill()


def take_begun_pass(loader: DataLoader) -> Iterator[Any] | None:
    """The pass that ``auto_reload=True`` has sent to the workers. Its order is drawn already."""
    begun = getattr(loader, "_iter", None) if loader._num_workers else None
    if begun is not None:
        loader._iter, begun = None, _finish(begun)
    return begun


def in_threads(loader: DataLoader, fetcher: Fetcher, order: Iterator[Any]) -> Iterator[Batch]:
    pool = loader._worker_pool
    if pool._state != RUN:  # An error in a loop over the loader itself has ended its threads.
        yield from map(fetcher.fetch, order)
        return

    def fetch(indices: Any) -> Batch:
        with loading_lock():
            return fetcher.fetch(indices)

    pending: deque[tuple[Any, Any]] = deque()
    while True:
        for indices in itertools.islice(order, loader._prefetch + 1 - len(pending)):
            # Ctrl-C in the result's own get() can leave a lock held, and stop the pool for good.
            answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
            pool.apply_async(fetch, (indices,), {}, answers.put, answers.put)
            pending.append((answers, indices))
        if not pending:
            return
        yield next_answer(*pending.popleft(), loader._timeout)


def next_answer(answers: queue.SimpleQueue[Any], indices: Any, timeout: float) -> Any:
    """Wait for the batch of these indices, and raise any error that comes in its place."""
    try:
        answer = answers.get(timeout=min(timeout, threading.TIMEOUT_MAX))
    except queue.Empty:
        raise TimeoutError(
            f"a worker gave no batch within {timeout} s. If loading is that slow, raise the "
            f"loader's timeout. {loading(indices)}"
        ) from None
    if isinstance(answer, BaseException):
        raise answer
    return answer


def _finish(begun: Any) -> Iterator[Any]:
    try:
        yield from begun
    finally:
        # A result that is never received keeps its shared memory and descriptors in the worker.
        begun._iter = iter(())
        if begun._worker_pool._state == RUN and begun._rcvd_idx in begun._data_buffer:
            deque(begun, maxlen=0)
