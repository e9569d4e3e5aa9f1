"""How MXNet's GPU build takes memory from the driver."""

from __future__ import annotations

import math
import time

import mxnet as mx

from ..slicing.graph import Graph
from ..slicing.network import Network, attribute, inputs_of, with_attributes

_PAGE, _LARGE = 4 << 10, 2 << 20
#: Allowed for the generators' states, which a trial must not touch.
RANDOM_STATES = 4 << 20
#: Allowed for small arrays that no trial makes, such as a metric's.
SUNDRIES = 2 << 20
# The modes in which each operator keeps to its workspace attribute.
_HONOURING = {"Convolution": ("off", "fastest"), "Deconvolution": ("limited_workspace",)}


def is_gpu(ctx: mx.Context) -> bool:
    return bool(ctx.device_type == "gpu")


def taken(size: int, ctx: mx.Context) -> int:
    """What an array of ``size`` bytes takes. A GPU's pool rounds it up."""
    unit = 1 if not is_gpu(ctx) else _LARGE if size > _LARGE else _PAGE
    return -(-size // unit) * unit


def empty_pool(ctx: mx.Context) -> None:
    """Finish all work, and give the driver what MXNet's pool keeps for arrays of the same size."""
    if is_gpu(ctx):
        mx.nd.zeros(1, ctx).wait_to_read()  # empty_cache() raises before the first allocation.
    mx.nd.waitall()  # It also takes no lock.
    # A worker reports its operation as done before it lets go of that operation's arrays.
    time.sleep(0.002)
    mx.nd.waitall()
    if is_gpu(ctx):
        ctx.empty_cache()


def free_bytes(ctx: mx.Context) -> int:
    return int(mx.context.gpu_memory_info(ctx.device_id)[0])


def workspace_for(limit: int) -> int:
    """The bytes that cuDNN's convolutions may use under a limit: whole MiB, at most MXNet's own."""
    return min(max(limit // 16 >> 20, 1), 1024) << 20


def convolves(network: Network) -> bool:
    return not network.operators.isdisjoint(_HONOURING)


def with_workspace(symbol: mx.sym.Symbol, size: int) -> mx.sym.Symbol:
    """cuDNN's algorithms, and so their needs, change with the rows in ways that no trial shows."""
    network, edits = Network(symbol), {}
    for number, node in enumerate(network.nodes):
        if modes := _HONOURING.get(node["op"]):
            mode = attribute(node, "cudnn_tune")
            most = min(size >> 20, attribute(node, "workspace", math.inf))
            mode = mode if mode in modes else modes[0]
            edits[number] = with_attributes(node, cudnn_tune=mode, workspace=most)
    return network.build(network.outputs, edits)


def most_rows(graph: Graph) -> int:
    """SoftmaxOutput's kernel takes at most 65,535 rows, or rows times tokens."""
    most = 2**31
    for node in graph.nodes:
        if node["op"] == "SoftmaxOutput" and not attribute(node, "multi_output"):
            shape = graph.shapes[inputs_of(node)[0]]
            count = math.prod(shape[:-1]) if attribute(node, "preserve_shape") else shape[0]
            most = min(most, max(1, 65535 * graph.rows // count))
    return most
