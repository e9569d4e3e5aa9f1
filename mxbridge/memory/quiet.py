"""Forks at a moment when none of the program's own threads is inside MXNet.

MXNet stops its engine for a fork, and loses what another thread queues meanwhile. Our own threads
can be paused, but not a PrefetchingIter's. No thread can call MXNet without the GIL, though.
"""

from __future__ import annotations

import os
import sys
import threading
import time
import warnings

import mxnet as mx

from ..fetch.forking import threads_paused

_MXNET = os.path.dirname(mx.__file__) + os.sep
# Seconds: how long a thread gets to finish its batch, and how long the GIL is kept from it.
_PATIENCE, _TURN = 2, 0.5


def fork() -> int:
    interval = sys.getswitchinterval()
    with threads_paused(), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's, of threads beside a fork.
        mx.nd.waitall()
        sys.setswitchinterval(_TURN)
        try:
            if threading.active_count() > 1:
                _wait_for_threads(interval)
            return os.fork()
        finally:
            sys.setswitchinterval(interval)


def _wait_for_threads(interval: float) -> None:
    # A thread that was waiting for the GIL already asks for it once more, after the old interval.
    _keep_gil(2 * interval)
    deadline = time.monotonic() + _PATIENCE
    while _others_in_mxnet():
        if time.monotonic() > deadline:
            _keep_gil(_TURN / 2)  # They never rest, but each stops when its call returns.
            return
        time.sleep(0.005)


def _others_in_mxnet() -> bool:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return any(frame.f_code.co_filename.startswith(_MXNET) for frame in frames.values())


def _keep_gil(seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass
