"""Keeps our threads out of MXNet while the process forks.

MXNet stops its engine for a fork. An operator that another thread queues at that moment never
runs, and the parent or the child then waits for it for ever.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from typing import Iterator

# A thread that takes longer over one batch is most likely waiting, perhaps for the one that forks.
_PATIENCE = 5
#: ``os.getpid()``, without a system call for each batch.
pid = os.getpid()
#: Held while a batch from a worker is received. Loading threads wait for those, so it comes last.
receiving = threading.RLock()
# Each thread's ``lock``, and ``held``: the locks that it took for each pause that is under way.
_THREAD = threading.local()
_LOCKS: weakref.WeakKeyDictionary[threading.RLock, None] = weakref.WeakKeyDictionary()


def loading_lock() -> threading.RLock:
    """The lock that this thread holds while it loads a batch."""
    if not hasattr(_THREAD, "lock"):
        _THREAD.lock = threading.RLock()
        _LOCKS[_THREAD.lock] = None
    return _THREAD.lock


@contextlib.contextmanager
def threads_paused() -> Iterator[None]:
    """Wait until the other threads are between two batches, and keep them there."""
    try:
        _pause()
        yield
    finally:
        _resume()


def _pause() -> None:
    vars(_THREAD).setdefault("held", []).append([])
    if len(_THREAD.held) == 1:
        # A thread that reads another's batches started later, and has to stop first.
        for lock in [*(reference() for reference in reversed(_LOCKS.keyrefs())), receiving]:
            if lock is not None and lock.acquire(timeout=_PATIENCE):
                _THREAD.held[0].append(lock)


def _resume() -> None:
    for lock in _THREAD.held.pop() if getattr(_THREAD, "held", None) else ():
        lock.release()


def _forget() -> None:
    global pid, receiving
    pid, receiving = os.getpid(), threading.RLock()
    _LOCKS.clear()
    vars(_THREAD).clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_forget)
