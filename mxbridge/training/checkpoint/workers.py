"""The processes of one job: how they agree, and when they stop. Only the first uses the folder."""

from __future__ import annotations

import os
import pickle
import signal
import threading
import weakref
from typing import Any, Callable, TypeVar

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ...fetch import stock_pool
from ..state import ModuleState
from ..stock import in_legacy_mode

Result = TypeVar("Result")

#: Bytes in each round of a message.
_BLOCK = 1 << 17
#: The keys that each kvstore has been given. It takes each only once.
_KEYS: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


class JobWorkers:
    """All workers must make the same calls in the same order.

    ``add_up`` takes a name and an array, and gives the sum of all workers' arrays of that name.
    """

    def __init__(self, rank: int, count: int, add_up: Callable[[str, NDArray], NDArray]) -> None:
        self.rank, self.count, self.add_up = rank, count, add_up

    def each(self, work: Callable[[], Result]) -> list[Result]:
        """Every worker's result. An error in one is raised in all, so that none is left waiting."""
        if self.count == 1:
            return [work()]
        try:
            message = pickle.dumps((work(), None))
        except Exception as error:
            self._gather(pickle.dumps((None, error)))
            raise
        results, errors = zip(*map(pickle.loads, self._gather(message)))
        for failure in filter(None, errors):
            raise failure
        return list(results)

    def first(self, work: Callable[[], Result]) -> Result:
        """The result of work that only the first worker does."""
        result: Any = self.each(work if self.rank == 0 else lambda: None)[0]
        return result

    @in_legacy_mode
    def vote(self, says_yes: Callable[[], bool]) -> Callable[[], bool]:
        """Gives a function for whether any worker says yes. Only that waits for the others."""
        if self.count == 1:
            return says_yes
        votes = self.add_up("mxbridge vote", mx.nd.full(1, int(says_yes()), mx.cpu()))
        return lambda: bool(votes.asnumpy()[0])

    @in_legacy_mode
    def _gather(self, message: bytes) -> list[bytes]:
        """A kvstore can only add arrays of fixed shapes, so each sends zeros around its bytes."""

        def add_up(name: str, values: np.ndarray) -> np.ndarray:
            # A server refuses integers, and gives back even float64 with float32's precision.
            total = self.add_up(name, mx.nd.array(values.view("uint16"), mx.cpu(), "float32"))
            return total.asnumpy().astype("uint16").view(values.dtype)

        sizes = np.zeros(self.count, "int64")
        sizes[self.rank] = len(message)
        edges = [0, *add_up("mxbridge sizes", sizes).cumsum()]
        joined = np.zeros(-(-edges[-1] // _BLOCK) * _BLOCK, "uint8")
        joined[edges[self.rank] : edges[self.rank + 1]] = np.frombuffer(message, "uint8")
        for block in joined.reshape(-1, _BLOCK):
            block[:] = add_up("mxbridge block", block)
        return [joined[start:stop].tobytes() for start, stop in zip(edges, edges[1:])]


def workers_of(model: ModuleState) -> JobWorkers:
    if model.is_horovods:
        import horovod.mxnet as hvd

        return JobWorkers(hvd.rank(), hvd.size(), lambda key, own: hvd.allreduce(own, False, key))
    kvstore, settings = model.kvstore, model.settings()
    if kvstore is None or "dist" not in kvstore.type:
        return JobWorkers(0, 1, lambda key, own: own)
    if settings["update_on_kvstore"] or "async" in kvstore.type:
        raise ValueError(
            f"with kvstore {kvstore.type!r} the optimizer's state lives on the servers, where "
            "checkpoints can't save it. Use 'dist_sync', and set MXNET_UPDATE_ON_KVSTORE=0 in "
            "every worker's environment, so that the workers run the optimizer."
        )
    if settings["compression_params"]:
        raise ValueError(
            "gradient compression keeps what it hasn't sent inside the kvstore, where checkpoints "
            "can't save it. Leave out compression_params."
        )
    known = _KEYS.setdefault(kvstore, set())

    def add_up(key: str, array: NDArray) -> NDArray:
        if key not in known:
            known.add(key)
            kvstore.init(key, array)
        kvstore.push(key, [array])
        kvstore.pull(key, out=array)
        return array

    return JobWorkers(kvstore.rank, kvstore.num_workers, add_up)


class Sigterm:
    """Holds SIGTERM back until a checkpoint has been saved."""

    def __init__(self) -> None:
        self.pending = False
        self._pid = os.getpid()
        self._theirs: Any = None

    def __enter__(self) -> Sigterm:
        self._hold()
        return self

    def __exit__(self, *exception: object) -> None:
        self._give_back()
        if self.pending:
            _raise()

    def deliver(self) -> None:
        """Do what the signal would have done. If the user's handler returns, the job goes on."""
        self._give_back()
        self.pending = False
        _raise()
        self._hold()

    def _hold(self) -> None:
        # Python can set a handler only in the main thread, and can't put back one that C code set.
        in_main = threading.current_thread() is threading.main_thread()
        if in_main and signal.getsignal(signal.SIGTERM) is not None:
            self._theirs = signal.signal(signal.SIGTERM, self._note)

    def _give_back(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._note:  # A callback may have set another.
            signal.signal(signal.SIGTERM, self._theirs)

    def _note(self, number: int, frame: Any) -> None:
        if os.getpid() == self._pid:
            self.pending = True
        else:  # A forked worker, which its pool is ending.
            self._give_back()
            signal.raise_signal(number)


def _raise() -> None:
    # A container's first process ignores a signal that it has no handler for, and goes on.
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and os.getpid() != 1:
        stock_pool.end_pools()
    signal.raise_signal(signal.SIGTERM)
