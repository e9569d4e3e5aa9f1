"""Dealings with the worker pool that a Gluon loader starts in its constructor."""

from __future__ import annotations

import gc
import itertools
import multiprocessing
import signal
import weakref
from collections import deque
from multiprocessing.pool import RUN, Pool
from typing import Any, Callable, Iterator

from mxnet.recordio import MXRecordIO

from ..batch.record import Batch
from .fetcher import Fetcher, loading


def rest(pool: Any) -> None:
    """End a process pool that we won't use. It starts again if its loader is iterated directly.

    Left idle, its workers would hold their memory, and hang the interpreter's exit if killed.
    """
    if type(pool) is not Pool or vars(pool)["_state"] != RUN or vars(pool)["_cache"]:
        return
    # A loop over the loader itself may be under way, with results that it has yet to receive.
    for holder in gc.get_referrers(pool):
        if "_data_buffer" in (holder if type(holder) is dict else getattr(holder, "__dict__", ())):
            return
    pool.terminate()
    reference = weakref.ref(pool)

    def wake(*args: Any, **kwargs: Any) -> Any:
        pool: Any = reference()
        del pool.apply_async
        Pool.__init__(pool, pool._processes, _start_worker, (pool._initializer, pool._initargs))
        return pool.apply_async(*args, **kwargs)

    vars(pool)["apply_async"] = wake


def take_begun_pass(loader: Any) -> Iterator[Any] | None:
    """The pass that ``auto_reload=True`` has sent to the workers. Its order is drawn already."""
    begun = getattr(loader, "_iter", None) if loader._num_workers else None
    if begun is None:
        return None
    loader._iter = None
    return _finish(begun)


def in_threads(loader: Any, fetcher: Fetcher, order: Iterator[Any]) -> Iterator[Batch]:
    pool = loader._worker_pool
    # Threads would share the file's position, and get each other's records.
    if pool._state != RUN or _holds_record_file(loader._dataset, depth=6):
        yield from map(fetcher.fetch, order)
        return
    pending: deque[tuple[Any, Any]] = deque()
    while True:
        for indices in itertools.islice(order, loader._prefetch + 1 - len(pending)):
            pending.append((indices, pool.apply_async(fetcher.fetch, (indices,))))
        if not pending:
            return
        indices, result = pending.popleft()
        try:
            yield result.get(loader._timeout)
        except multiprocessing.TimeoutError:
            raise timed_out(loader._timeout, indices) from None


def timed_out(seconds: float, indices: Any) -> TimeoutError:
    return TimeoutError(
        f"a worker gave no batch within {seconds} s. If loading is that slow, raise the loader's "
        f"timeout. {loading(indices)}"
    )


def _finish(begun: Any) -> Iterator[Any]:
    try:
        yield from begun
    finally:
        # A result that is never received keeps its shared memory and descriptors in the worker.
        begun._iter = iter(())
        if begun._worker_pool._state == RUN and begun._rcvd_idx in begun._data_buffer:
            deque(begun, maxlen=0)


def _start_worker(initializer: Callable[..., None], args: tuple[Any, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    initializer(*args)


def _holds_record_file(thing: Any, depth: int) -> bool:
    if isinstance(thing, MXRecordIO):
        return True
    inside: Any = (
        thing if isinstance(thing, (list, tuple, dict)) else getattr(thing, "__dict__", ())
    )
    values = itertools.islice(inside.values() if isinstance(inside, dict) else inside, 64)
    return depth > 0 and any(_holds_record_file(value, depth - 1) for value in values)
