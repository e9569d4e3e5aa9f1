"""Gives plain Gluon's convolutions the bound on cuDNN's workspace that a stage's have."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import mxnet as mx
from mxnet.gluon import Block

from ..slicing import gpu
from ..slicing.network import Network
from ..sources.inspection import notes_on, shadowed


def bound_operators(size: Callable[[], int]) -> None:
    """For blocks that aren't hybridized. ``size`` gives the bound at each call, or 0 for none."""

    def bounded(op: str, stock: Callable[..., Any], *args: Any, **given: Any) -> Any:
        return stock(*args, **{**given, **gpu.bounding(op, given.get, size())})

    for op in gpu.CONVOLUTIONS:
        for home, name in (mx.nd, op), (mx.nd.npx, op.lower()):
            own = functools.partial(bounded, op, getattr(home, name))
            setattr(home, name, functools.update_wrapper(own, getattr(home, name)))


def bound_graph(block: Block, args: Sequence[Any], size: int) -> None:
    """For a hybridized block. The graph that it exports stays as it is."""
    built, bound = notes_on(block).get("bounded", (False, size))
    if built is block._cached_op and bound <= size:
        return
    inputs, symbol = block._get_graph(*args)
    network = Network(symbol)
    nodes = [n.with_attributes(**gpu.bounding(n.op, n.get, size)) for n in network.nodes]
    bounded = network.symbol_of(nodes, network.outputs)
    bounded = bounded if type(symbol) is mx.sym.Symbol else bounded.as_np_ndarray()
    with shadowed(block, _cached_graph=(inputs, bounded)):
        block._build_cache(*args)
    notes_on(block)["bounded"] = block._cached_op, size
