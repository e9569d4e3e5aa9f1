"""The processes of one job: how they agree, and when they stop. Only the first uses the folder."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import threading
from typing import Any, Callable, NamedTuple, TypeVar

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ...fetch import stock_pool
from ...sources.inspection import notes_on
from ..state import ModuleState
from ..stock import in_legacy_mode

Result = TypeVar("Result")
#: Bytes in each round of a message.
_BLOCK = 1 << 17


class JobWorkers(NamedTuple):
    """All workers must make the same calls in the same order."""

    rank: int
    size: int
    #: Takes a name and an array, and gives the sum of all workers' arrays of that name.
    add_up: Callable[[str, NDArray], NDArray]

    def each(self, work: Callable[[], Result]) -> list[Result]:
        """Every worker's result. An error in one is raised in all, so that none is left waiting."""
        if self.size == 1:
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
        return self.each(work if self.rank == 0 else lambda: None)[0]  # type: ignore

    @in_legacy_mode
    def vote(self, says_yes: Callable[[], bool]) -> Callable[[], bool]:
        """Gives a function for whether any worker says yes. Only that waits for the others."""
        if self.size == 1:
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

        sizes = np.zeros(self.size, "int64")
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
    if settings["update_on_kvstore"] or settings["compression_params"] or "async" in kvstore.type:
        raise ValueError(
            "checkpoints can't save what a kvstore holds, which is the optimizer's state or what "
            "compression keeps back. Use 'dist_sync' without compression_params, and set "
            "MXNET_UPDATE_ON_KVSTORE=0 in every worker's environment."
        )

    def add_up(key: str, array: NDArray) -> NDArray:
        if key not in notes_on(kvstore):  # A kvstore takes each key only once.
            notes_on(kvstore)[key] = kvstore.init(key, array)
        kvstore.push(key, [array])
        kvstore.pull(key, out=array)
        return array

    return JobWorkers(kvstore.rank, kvstore.num_workers, add_up)


class Sigterm(contextlib.ExitStack):
    """Holds SIGTERM back until a checkpoint has been saved."""

    pending = False

    def __enter__(self) -> Sigterm:
        # Python can set a handler only in the main thread, and can't put back one that C code set.
        in_main = threading.current_thread() is threading.main_thread()
        holds = in_main and signal.getsignal(signal.SIGTERM) is not None
        self.callback(self._give_back, holds and signal.signal(signal.SIGTERM, self._note))
        return self

    def deliver(self) -> None:
        """Do what the signal would have done. If the user's handler returns, the job goes on."""
        self.pending = True
        self.close()
        self.__enter__()

    def _give_back(self, theirs: Any) -> None:
        if signal.getsignal(signal.SIGTERM) == self._note:  # A callback may have set another.
            signal.signal(signal.SIGTERM, theirs)
        if self.pending:
            self.pending = False
            # A container's first process ignores a signal that it has no handler for, and goes on.
            if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and os.getpid() != 1:
                stock_pool.end_pools()
            signal.raise_signal(signal.SIGTERM)

    def _note(self, number: int, frame: Any) -> None:
        self.pending = True


def _give_back_in_child() -> None:
    """A pool ends its workers with SIGTERM, which a handler in Python can miss."""
    holder = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    if isinstance(holder, Sigterm):
        holder.pending = False
        holder.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_give_back_in_child)
