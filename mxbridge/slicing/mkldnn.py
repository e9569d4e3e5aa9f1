"""Keeps MKLDNN's layouts away from the operators that can't read them.

Such an operator converts its inputs, and their gradients, into buffers of its own. Those are never
shared, so recomputing would double them. A transpose that moves no axis converts into the memory
that the executor shares. A Reshape would not, since it works in place.
"""

from __future__ import annotations

from typing import Iterable

import mxnet as mx
import mxnet.runtime

from .network import Entry, Network, Node

_MAKE_LAYOUTS = {"Convolution", "Deconvolution"}
_PASS_THEM_ON = {"Activation", "BatchNorm", "Concat", "LRN", "LeakyReLU", "Pooling"}
_PASS_THEM_ON |= {"_copy", "add_n", "elemwise_add", "relu"}
_UNDO_THEM = {"Flatten", "FullyConnected", "Reshape", "expand_dims", "transpose"}
_READ_THEM = _MAKE_LAYOUTS | _PASS_THEM_ON | _UNDO_THEM


def with_plain_layouts(symbol: mx.sym.Symbol) -> mx.sym.Symbol:
    """The same results, with a conversion wherever MKLDNN's operators meet others."""
    network = Network(symbol)
    convolves = not network.operators.isdisjoint(_MAKE_LAYOUTS)
    if not convolves or not mx.runtime.Features().is_enabled("MKLDNN"):
        return symbol
    nodes, edited = network.nodes, []
    links = [
        (number, entry[0])
        for number, node in enumerate(nodes)
        for place, entry in enumerate(node.inputs)
        if _is_data(node, place)
    ]
    # The nodes whose outputs, and those whose inputs' gradients, may have such a layout.
    forward, backward = _reached(nodes, links), _reached(nodes, (x[::-1] for x in links[::-1]))
    added: list[Node] = []
    plain: dict[Entry, Entry] = {}
    for number, node in enumerate(nodes):
        inputs = list(node.inputs)
        for place, entry in enumerate(node.inputs):
            source, ndim = nodes[entry[0]], None
            if node.op not in _READ_THEM:
                ndim = forward.get(entry[0])
            elif source.op not in {*_READ_THEM, "null"} and _is_data(node, place):
                ndim = backward.get(number)
            if ndim and not entry[1]:  # A further output, such as BatchNorm's mean, is plain.
                if entry not in plain:
                    plain[entry] = len(nodes) + len(added), 0
                    added.append(_conversion(source, entry, ndim, len(added)))
                inputs[place] = plain[entry]
        if node.op == "relu" and (number in forward or number in backward):
            # The same bits, from an operator that MKLDNN has.
            node = node._replace(op="Activation").with_attributes(act_type="relu")
        edited.append(node._replace(inputs=inputs))
    return network.symbol_of(edited + added, network.outputs)


def _reached(nodes: list[Node], links: Iterable[tuple[int, int]]) -> dict[int, int]:
    """The number of axes of each node that makes a layout, or gets one by a ``(to, from)`` link."""
    makers = [number for number, node in enumerate(nodes) if node.op in _MAKE_LAYOUTS]
    found = {number: 2 + len(nodes[number].get("kernel")) for number in makers}
    for target, source in links:
        if source in found and nodes[target].op in _PASS_THEM_ON:
            found[target] = found[source]
    return found


def _is_data(node: Node, place: int) -> bool:
    """As opposed to a weight, which may have another number of axes."""
    return not place or node.op in ("Concat", "add_n", "elemwise_add")


def _conversion(source: Node, entry: Entry, ndim: int, count: int) -> Node:
    group = {key: text for key, text in source.attrs.items() if key == "__ctx_group__"}
    node = Node("transpose", f"{source.name}_plain{count}", [entry], group)
    return node.with_attributes(axes=tuple(range(ndim)))
