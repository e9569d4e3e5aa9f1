"""Two ways to see what some work allocates: a GPU's driver, and the profiler in a forked child."""

from __future__ import annotations

import gc
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from typing import Any, Callable, TypeVar, Union

import mxnet as mx

from ..fetch.forking import threads_paused
from ..slicing import gpu

Result = TypeVar("Result")
#: cpu(0) also holds the host's arrays, and the temporary space of all CPU contexts.
TRIAL_CPU = mx.cpu(1)
_MXNET = os.path.dirname(mx.__file__) + os.sep
# Seconds: for a child to get ready, for a thread to finish its batch, and without the GIL for it.
_START_SECONDS, _PATIENCE, _TURN = 20, 2, 0.5


class Driver:
    """Sees the pool's rounding too. The pool keeps all that was freed, so it shows the peak."""

    def __init__(self, ctx: mx.Context) -> None:
        self._ctx = ctx

    def held(self) -> int:
        """The bytes in use on the device, counted from an arbitrary level."""
        gpu.empty_pool(self._ctx)
        return -gpu.free_bytes(self._ctx)

    def peak(self) -> int:
        """The most in use since ``held`` was called."""
        mx.nd.waitall()
        return -gpu.free_bytes(self._ctx)

    def on_host(self) -> int:
        return 0


class Profiler:
    """MXNet has one profiler for a process, which may be the user's. So this is for a child."""

    def __init__(self, folder: str) -> None:
        events = {"profile_symbolic": False, "profile_imperative": False, "profile_api": False}
        path = os.path.join(folder, "profile.json")
        # Without continuous dumps, the first report would be the last.
        options = {"profile_memory": True, "aggregate_stats": True, "dump_period": 1e6}
        mx.profiler.set_config(filename=path, **options, **events)
        mx.profiler.set_state("run")

    def held(self) -> int:
        self._peaks()
        return self.peak()

    def peak(self) -> int:
        # On a machine with one core, cpu(1) goes by another name.
        return max(size for name, size in self._peaks().items() if name != "cpu/0")

    def on_host(self) -> int:
        """The bytes in use on ``cpu(0)``, which has the temporary space of all CPU contexts."""
        self._peaks()
        return self._peaks()["cpu/0"]

    def _peaks(self) -> dict[str, int]:
        mx.nd.waitall()
        for ctx in mx.cpu(0), TRIAL_CPU:  # It reports only those on which something was allocated.
            mx.nd.zeros(1, ctx).wait_to_read()
        mx.nd.waitall()
        report = json.loads(mx.profiler.dumps(reset=True, format="json"))
        devices = report["Memory"]["Device Storage"].items()
        return {name.split()[-1]: round(1000 * entry["Max"]) for name, entry in devices}


Meter = Union[Driver, Profiler]


def measured(ctx: mx.Context, work: Callable[[Meter, mx.Context], Result]) -> Result:
    """The result of ``work``, which gets a meter and the context that stands in for ``ctx``."""
    if gpu.is_gpu(ctx):
        try:
            return work(Driver(ctx), ctx)
        finally:
            gpu.empty_pool(ctx)
    # A fork knows the program's Custom operators and optimizers, and has nothing to import.
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            answer = _in_child(work, folder)
        if answer is not None:
            failure, result = answer
            if failure:
                raise _failed(failure)
            return result
    raise _failed("It could not start MXNet's profiler.")


def _in_child(work: Callable[[Meter, mx.Context], Any], folder: str) -> tuple[str, Any] | None:
    """A failure and a result; None if the child never got ready."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    child = _fork()
    if not child:
        _serve(work, folder, theirs)
    theirs.close()
    try:
        # A user's profiler has a thread, which may have held the profiler's lock at the fork.
        if not ours.poll(_START_SECONDS):
            return None
        return ours.recv() or ours.recv()
    except EOFError:
        return "Its process died, as one does when MXNet fails to allocate.", None
    finally:
        ours.close()
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _serve(work: Callable[[Meter, mx.Context], Any], folder: str, connection: Any) -> None:
    try:
        gc.freeze()  # The parent's garbage may hold GPU arrays, which a fork must not free.
        # A child that is stuck must end, even if its parent is killed meanwhile.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(2 * _START_SECONDS)
        with mx.cpu():
            meter = Profiler(folder)
            meter.held()
            signal.alarm(0)
            connection.send(None)
            connection.send(("", work(meter, TRIAL_CPU)))
    except Exception:
        connection.send((traceback.format_exc(limit=-1), None))
    finally:
        os._exit(0)


def _failed(reason: str) -> RuntimeError:
    return RuntimeError(
        f"The trial run that measures memory failed.\n{reason}\n"
        "Slices of a fixed size need no trial: use micro_batch (--micro-batch) and no limit."
    )


def _fork() -> int:
    """Fork at a moment when none of the program's own threads is inside MXNet.

    MXNet stops its engine for a fork, and loses what another thread queues meanwhile. Our own
    threads can be paused, but not a PrefetchingIter's. No thread can call MXNet without the GIL.
    """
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
