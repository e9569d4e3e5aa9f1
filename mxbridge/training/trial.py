"""Measures memory by running a few rows in a child process.

MXNet's static plan leaves out operator scratch, and its profiler, which sees everything, is global
to a process. A child also keeps a failed allocation from taking the caller down.
"""

from __future__ import annotations

import functools
import json
import math
import os
import pickle
import subprocess
import sys
import tempfile
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.io import DataDesc

from .graph import count_rows, with_rows
from .replica import Replica

_MOST_ROWS = 1 << 16
_PROBE_ELEMENTS = 1 << 20


class Reading(NamedTuple):
    """Bytes that a number of rows take. All CPU contexts share ``host_scratch``, on ``cpu(0)``."""

    rows: int
    activations: int
    scratch: int
    host_scratch: int


def in_child(function: Any, **arguments: Any) -> Any:
    """The result of one of this module's measurements. Each distinct one runs once."""
    return _run(pickle.dumps((function.__name__, arguments, mx.is_np_shape())))


@functools.lru_cache(maxsize=32)
def _run(job: bytes) -> Any:
    # A server's role would start a server, inside `import mxnet`.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("DMLC_", "MXNET_PROFILER_"))}
    env.update(MXNET_CPU_TEMP_COPY="1", PYTHONPATH=os.pathsep.join(map(os.path.abspath, sys.path)))
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", f"import {__name__} as trial; trial.main()"]
        done = subprocess.run(command, input=job, cwd=folder, env=env, capture_output=True)
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip().splitlines()[-3:]
            raise RuntimeError(
                f"The trial run that measures memory ended with status {done.returncode}:\n"
                + "\n".join(reason)
                + "\nIt runs in a new process, which needs the same devices and knows no custom "
                "operator, nor an optimizer defined in the main script. Use micro_batch instead."
            )
        with open(os.path.join(folder, "result"), "rb") as file:
            return pickle.load(file)


def main() -> None:
    name, arguments, np_shape = pickle.load(sys.stdin.buffer)
    mx.set_np_shape(np_shape)
    mx.profiler.set_config(
        profile_memory=True,
        profile_symbolic=False,
        profile_imperative=False,
        profile_api=False,
        aggregate_stats=True,
    )
    mx.profiler.set_state("run")
    result = globals()[name](**arguments)
    mx.profiler.set_state("stop")
    with open("result", "wb") as file:
        pickle.dump(result, file)


def _device(gpu: int | None) -> mx.Context:
    # cpu(0) also holds the host's arrays.
    return mx.cpu(1) if gpu is None else mx.gpu(gpu)


def _peak(ctx: mx.Context) -> int:
    """The most bytes held on a device since the last call."""
    mx.nd.waitall()
    # The profiler reports only the devices on which something was allocated.
    mx.nd.zeros(1, ctx).wait_to_read()
    mx.nd.waitall()
    report = json.loads(mx.profiler.dumps(reset=True, format="json"))["Memory"]["Device Storage"]
    peaks = {name.replace("Memory: ", ""): 1000 * entry["Max"] for name, entry in report.items()}
    if ctx == mx.cpu(0):
        return round(peaks["cpu/0"])
    # On a machine with one core, cpu(1) goes by another name.
    kind = ctx.device_type
    return round(max(n for name, n in peaks.items() if name.startswith(kind) and name != "cpu/0"))


def _held(ctx: mx.Context) -> int:
    _peak(ctx)
    return _peak(ctx)


def measure_rows(
    symbol: str,
    inputs: list[tuple[str, tuple[int, ...], Any, str]],
    shapes: dict[str, tuple[int, ...]],
    types: dict[str, str],
    grad_req: dict[str, str],
    gpu: int | None,
    last: int,
    room: float,
    enough: float,
) -> list[Reading]:
    """Readings from the inputs' rows, doubling up to ``last`` or until they take ``enough`` bytes.

    The last size is the one expected to fill ``room`` bytes. Memory is a convex function of rows,
    so a line between two readings errs on the safe side, and a line beyond them may not.
    """
    ctx, net = _device(gpu), mx.sym.load_json(symbol)
    descs = [DataDesc(*fields) for fields in inputs]
    first = count_rows(descs)
    base = net.simple_bind(ctx, grad_req, types, **shapes, **{d.name: d.shape for d in descs})
    planned = int(base.debug_str().split("\n")[-3].split()[1]) << 20
    if planned > room:
        return [Reading(first, planned, 0, 0)]
    params = [name for name in net.list_arguments() if name in shapes]
    replica = Replica(net, ctx, base, grad_req, params)
    training = any(request != "null" for request in grad_req.values())
    inputs_size = sum(math.prod(d.shape) * np.dtype(d.dtype).itemsize for d in descs)
    weights = _held(ctx) - inputs_size

    readings: list[Reading] = []
    before, rows = (0, 0), first
    while True:
        # Some buffers appear only on a second pass, or only in prediction.
        _exercise(replica, with_rows(descs, rows), [training, training, False])
        used = _peak(ctx) - weights
        pool = replica.pool
        replica.release()
        activations = min(used, _held(ctx) - weights + inputs_size * (rows // first - 1))
        del pool
        readings.append(Reading(rows, activations, used - activations, _held(mx.cpu(0))))
        slope = max(1, (used - before[1]) / (rows - before[0]))
        further = int(min(2 * rows, last, _MOST_ROWS, rows + (room - used) / slope))
        if further <= rows or rows < 2 * before[0] or (used > enough and rows > first):
            return readings
        before, rows = (rows, used), further


def _exercise(replica: Replica, descs: list[DataDesc], passes: list[bool]) -> None:
    executor = replica.executor(descs)
    for desc in descs:
        if executor.arg_dict[desc.name].stype == "default":
            # Valid as a class, an index and a sequence length.
            executor.arg_dict[desc.name][:] = 1
    for is_train in passes:
        outputs = executor.forward(is_train=is_train)
        if is_train:
            replica.backward(executor, outputs)


def measure_optimizer(optimizer: bytes, dtype: str) -> float:
    """Bytes of state and temporaries for each byte of weights."""
    ctx = _device(None)
    updater = mx.optimizer.get_updater(pickle.loads(optimizer))
    weight, gradient = (mx.nd.ones((_PROBE_ELEMENTS // 64, 64), ctx, dtype) for _ in range(2))
    before = _held(ctx)
    for _ in range(2):
        updater(0, gradient, weight)
        mx.nd.waitall()
    return round((_peak(ctx) - before) / (before / 2), 2)
