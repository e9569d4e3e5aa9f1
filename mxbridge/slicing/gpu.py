"""How MXNet's GPU build takes memory from the driver."""

from __future__ import annotations

import math
import os
import threading
import time
from pathlib import Path
from typing import Any, Callable

import mxnet as mx

from .graph import Graph

#: The driver hands out memory, and reports it, in pages of this size.
PAGE = 2 << 20
#: The ``cudnn_tune`` modes in which each convolution keeps to its ``workspace`` attribute.
CONVOLUTIONS = {"Convolution": ("off", "fastest"), "Deconvolution": ("limited_workspace",)}
# Another library's thread may never sleep.
_MOST_LOOKS = 250


def is_gpu(ctx: mx.Context) -> bool:
    return bool(ctx.device_type == "gpu")


def taken(size: int, ctx: mx.Context) -> int:
    """What an array of ``size`` bytes takes. A GPU's pool rounds it up."""
    if not is_gpu(ctx):
        return size
    unit = PAGE if size > PAGE else 4 << 10
    if os.environ.get("MXNET_GPU_MEM_POOL_TYPE") == "Round":
        linear = 1 << int(os.environ.get("MXNET_GPU_MEM_POOL_ROUND_LINEAR_CUTOFF", 24))
        unit = min(max(1 << (size - 1).bit_length(), 4 << 10), linear)
    return -(-size // unit) * unit


def bounding(op: str, own: Callable[..., Any], size: int) -> dict[str, Any]:
    """The attributes that keep cuDNN's workspace within ``size``. ``own`` gets the operator's.

    cuDNN's algorithms, and so their needs, change with the rows in ways that no trial shows.
    """
    if not size or op not in CONVOLUTIONS:
        return {}
    mode = own("cudnn_tune") if own("cudnn_tune") in CONVOLUTIONS[op] else CONVOLUTIONS[op][0]
    return {"cudnn_tune": mode, "workspace": min(size >> 20, int(own("workspace") or size))}


def empty_pool(ctx: mx.Context) -> None:
    """Finish all work, and give the driver what MXNet's pool keeps for arrays of the same size."""
    if is_gpu(ctx):
        mx.nd.zeros(1, ctx).wait_to_read()  # empty_cache() raises before the first allocation.
    mx.nd.waitall()  # It also takes no lock.
    # A worker reports its operation as done before it lets go of that operation's arrays, and on a
    # busy machine it may be held up in between. It has let go once it has been seen asleep.
    pythons = {str(thread.native_id) for thread in threading.enumerate()}
    awake = [path for path in Path("/proc/self/task").glob("*") if path.name not in pythons]
    for _ in range(_MOST_LOOKS):
        time.sleep(0.001)
        if not (awake := list(filter(_is_awake, awake))):
            break
    mx.nd.waitall()
    if is_gpu(ctx):
        ctx.empty_cache()


def _is_awake(thread: Path) -> bool:
    try:
        return (thread / "stat").read_bytes().rpartition(b") ")[2][:1] in (b"R", b"D")
    except OSError:  # It has ended.
        return False


def free_bytes(ctx: mx.Context) -> int:
    return int(mx.context.gpu_memory_info(ctx.device_id)[0])


def most_rows(graph: Graph) -> int:
    """Two softmax kernels take at most 65,535 rows, or rows times tokens."""
    most = 2**31
    for node in graph.nodes:
        if node.op in ("SoftmaxOutput", "softmax_cross_entropy") and not node.get("multi_output"):
            shape = graph.shapes[node.inputs[0]]
            count = math.prod(shape[:-1]) if node.get("preserve_shape") else shape[0]
            most = min(most, max(1, 65535 * graph.rows // count))
    return most
