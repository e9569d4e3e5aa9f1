"""``grad_req="add"`` for the gradients that MXNet's operators can only overwrite."""

from __future__ import annotations

import contextlib
import json
from typing import Iterator, Sequence

import mxnet as mx
from mxnet.ndarray import NDArray

# Many operators (clip, mean, gemm2...) ignore the request to add, or add garbage, without a word.
# These are tested to add to the gradients of their weights. In 1.6, BatchNorm fails too.
_TESTED = tuple(map(int, mx.__version__.split(".")[:2])) >= (1, 9)
_ADDERS = {"BatchNorm", "Convolution", "Embedding", "FullyConnected"} if _TESTED else set()


def overwritten(symbol: mx.sym.Symbol) -> set[str]:
    """The names of all that is read by an operator which can't be trusted to add a gradient."""
    nodes = json.loads(symbol.tojson())["nodes"]
    return {
        nodes[entry[0]]["name"]
        for node in nodes
        for entry in node["inputs"][: 1 if node["op"] in _ADDERS else None]
    }


def zero(gradient: NDArray) -> None:
    # Assignment fails on sparse arrays, and Parameter.zero_grad on mx.np ones.
    gradient = gradient.as_nd_ndarray()
    mx.nd.zeros_like(gradient, out=gradient)


@contextlib.contextmanager
def adding_to(gradients: Sequence[NDArray]) -> Iterator[None]:
    """Add what the block writes into these gradients to what they held before."""
    before = [gradient.copy() for gradient in gradients]
    for gradient in gradients:
        zero(gradient)
    yield
    for old, gradient in zip(before, gradients):
        if gradient.stype == "default":
            gradient += old
        else:
            (old + gradient).copyto(gradient)
