"""Trades time for memory: keeps a few activations, and recomputes the rest going backward.

The idea is from Chen et al., "Training Deep Nets with Sublinear Memory Cost" (arXiv 1604.06174).
MXNet's executor does the recomputing ("mirroring") of marked nodes; this module chooses them.
"""

from __future__ import annotations

import math
import os
import re
import warnings
from typing import Mapping, Sequence

import mxnet as mx
import mxnet.runtime
import numpy as np

from .mkldnn import with_plain_layouts
from .network import RECOMPUTED, Entry, Network, Node
from .operators import TABLE

# The gradients of these don't read their inputs. An omission costs memory, never correctness.
_FORGETFUL = re.compile(
    r"Activation|Concat|Dropout|Flatten|Reshape|SliceChannel|add_n|relu|sigmoid|tanh|transpose"
    r"|(elemwise|broadcast)_(add|sub)|_(plus|minus|mul|div)_scalar|_copy"
)


def recompute(symbol: mx.sym.Symbol, **shapes: Sequence[int]) -> mx.sym.Symbol:
    """The same graph, training in memory that grows with the square root of its depth.

    The graph is cut into segments. Only what crosses a cut is kept from the forward pass, and the
    backward pass recomputes one segment at a time. Outputs, gradients, BatchNorm statistics and
    names don't change. If any node has a ``mirror_stage`` mark, cuts fall only at marks.

    :param symbol: The network. It is left untouched.
    :param shapes: The shapes of its inputs by name, as for ``symbol.infer_shape``.
    """
    # cuDNN's BatchNorm would move its statistics in both runs. MXNet's own kernel moves them once.
    marked = mark(with_plain_layouts(symbol), shapes, cudnn_off=True)
    if os.environ.get("MXNET_USE_FUSION") != "0" and mx.runtime.Features().is_enabled("CUDA"):
        warnings.warn(
            "On a GPU, MXNet's operator fusion fails to bind most recomputed symbols. "
            "mxbridge.Module switches it off for them. For stock Module or simple_bind, set the "
            "environment variable MXNET_USE_FUSION=0.",
            stacklevel=2,
        )
    return marked


def mark(
    symbol: mx.sym.Symbol, shapes: Mapping[str, Sequence[int]], cudnn_off: bool = False
) -> mx.sym.Symbol:
    """The symbol with the nodes to recompute marked for MXNet's executor."""
    network, nodes = Network(symbol), []
    for node, dropped in zip(network.nodes, _choose_dropped(network, _sizes(network, shapes))):
        node = node._replace(attrs={k: v for k, v in node.attrs.items() if k != RECOMPUTED})
        if dropped and _repeatable(node, network):
            node = node.with_attributes(**{RECOMPUTED: True})
            if cudnn_off and node.op == "BatchNorm":
                node = node.with_attributes(cudnn_off=True)
        nodes.append(node)
    _read_every_rerun(nodes)
    return network.symbol_of(nodes, network.outputs)


def _sizes(network: Network, given: Mapping[str, Sequence[int]]) -> np.ndarray:
    """How many numbers each node computes."""
    if strangers := sorted(set(given) - set(network.variables)):
        raise ValueError(
            f"recompute got shapes for {strangers}, which the symbol doesn't take. "
            f"Name its inputs, which are among {_first_few(network.arguments)}."
        )
    shapes = network.infer({name: tuple(shape) for name, shape in given.items()})
    if unknown := [n for n in network.arguments if not min(shapes[network.variables[n], 0] or [0])]:
        raise ValueError(
            f"recompute needs every input's shape, and can't infer {_first_few(unknown)}. "
            f"Pass them by name: recompute(symbol, {unknown[0]}=(...))."
        )
    sizes = np.zeros(len(network.nodes))
    for (number, _), shape in shapes.items():
        sizes[number] += math.prod(shape) * (network.nodes[number].op != "null")
    return sizes


def _first_few(names: list[str]) -> str:
    return str(names[:6]) + (f" and {len(names) - 6} more" if names[6:] else "")


def _choose_dropped(network: Network, sizes: np.ndarray) -> np.ndarray:
    """Which nodes to recompute: those read only within their own segment."""
    nodes = network.nodes
    last_reader = np.arange(len(nodes))
    # `held` is what a node adds to its segment in the backward pass, `price` what keeping it costs.
    held, price = np.zeros_like(sizes), sizes.copy()
    for number, node in enumerate(nodes):
        inputs = sorted({entry[0] for entry in node.inputs})
        last_reader[inputs] = number
        if node.op in ("Activation", "relu", "sigmoid", "tanh"):
            held[number] = sizes[number]
        if not _FORGETFUL.fullmatch(node.op):
            held[inputs] = sizes[inputs]
            # A kept node's gradient reads the original inputs, and so keeps them as well.
            price[number] += sizes[inputs].sum()
    last_reader[[entry[0] for entry in network.outputs]] = len(nodes)

    marks = [node.attrs.get("__mirror_stage__", "0").lower() for node in nodes]
    marked = np.isin(marks, ["true", "1"])
    ends = _segment_ends(held, price, last_reader, marked if marked.any() else ~marked)

    dropped = np.zeros(len(nodes), bool)
    # The last segment is needed at once, so recomputing it would save nothing.
    for start, end in zip([0, *ends], ends[:-1]):
        dropped[start:end] = last_reader[start:end] < end
    return dropped


def _segment_ends(
    held: np.ndarray, price: np.ndarray, last_reader: np.ndarray, may_end: np.ndarray
) -> list[int]:
    """The cuts with the least peak, by dynamic programming over the nodes from last to first.

    A segment either is being recomputed itself, or has left only its kept nodes beneath the later
    segments. So early segments come out longer than late ones, which beats equal lengths.
    """
    count = len(held)
    before = np.concatenate([[0], np.cumsum(held)])
    peak, best_end = np.zeros(count + 1), np.zeros(count, int)
    # kept[end] is the price of what the segment start:end passes on to later ones.
    kept = np.concatenate([[0], np.where(may_end[:-1], 0, np.inf), [0]])
    for start in reversed(range(count)):
        kept[start + 1 : last_reader[start] + 1] += price[start]
        ends = slice(start + 1, None)
        peaks = np.maximum(before[ends] - before[start], kept[ends] + peak[ends])
        # Of equal choices take the longest segment, so that a graph with nothing to gain has one.
        best_end[start] = count - peaks[::-1].argmin()
        peak[start] = peaks.min()
    chosen = [best_end[0]]
    while chosen[-1] < count:
        chosen.append(best_end[chosen[-1]])
    return chosen


def _repeatable(node: Node, network: Network) -> bool:
    """Whether running a node again gives the same values and changes nothing."""
    updates_state = not set(network.names_read(node)).isdisjoint(network.auxiliary)
    return not (
        node.draws
        or node.op not in TABLE  # Proposal, for one, refuses to run twice in a graph.
        or node.op == "RNN"  # It would hold a second private workspace.
        or (updates_state and node.op != "BatchNorm")
    )


def _read_every_rerun(nodes: list[Node]) -> None:
    """Put a recomputed identity between each recomputed node and its readers that run once.

    The executor tells a node whose output nobody reads to write nothing. Convolution then fails,
    and LayerNorm skips the statistics that its gradient needs.
    """

    def rerouted(entry: Entry) -> Entry:
        if RECOMPUTED not in (source := nodes[entry[0]]).attrs:
            return entry
        # Scope attributes, such as the device group, hold for the identity too.
        scope = {key: value for key, value in source.attrs.items() if key[:2] == "__"}
        nodes.append(Node("_copy", f"{source.name}_end{len(nodes)}", [entry], scope))
        return len(nodes) - 1, 0

    for number, reader in enumerate(nodes[:]):
        if RECOMPUTED not in reader.attrs:
            nodes[number] = reader._replace(inputs=list(map(rerouted, reader.inputs)))
