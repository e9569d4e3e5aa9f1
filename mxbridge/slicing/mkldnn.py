"""Keeps MKLDNN's layouts away from the operators that can't read them.

Such an operator converts its inputs, and their gradients, into buffers of its own. Those are never
shared, so recomputing would double them. A transpose that moves no axis converts into the memory
that the executor shares. A Reshape would not, since it works in place.
"""

from __future__ import annotations

from typing import Mapping

import mxnet as mx
import mxnet.runtime

from .network import Entry, Network, Node, Shape

_MAKE_LAYOUTS = {"Convolution", "Deconvolution"}
_PASS_THEM_ON = {"Activation", "BatchNorm", "Concat", "LRN", "LeakyReLU", "Pooling"}
_PASS_THEM_ON |= {"_copy", "add_n", "elemwise_add", "relu"}
_UNDO_THEM = {"Flatten", "FullyConnected", "Reshape", "expand_dims", "transpose"}
_READ_THEM = _MAKE_LAYOUTS | _PASS_THEM_ON | _UNDO_THEM


def with_plain_layouts(symbol: mx.sym.Symbol, given: Mapping[str, Shape]) -> mx.sym.Symbol:
    """The same results, with a conversion where MKLDNN's operators meet others."""
    network = Network(symbol)
    convolves = not network.operators.isdisjoint(_MAKE_LAYOUTS)
    if not convolves or not mx.runtime.Features().is_enabled("MKLDNN"):
        return symbol
    nodes, shapes = list(network.nodes), network.infer(given)
    plain: dict[Entry, Entry] = {}
    for number, node in enumerate(network.nodes):
        inputs = list(node.inputs)
        for place, entry in enumerate(node.inputs):
            source, ndim = network.nodes[entry[0]], len(shapes[entry])
            ops = {source.op, node.op}
            meet = ops & (_MAKE_LAYOUTS | _PASS_THEM_ON) and ops - {*_READ_THEM, "null"}
            # A further output, such as BatchNorm's mean, is plain.
            if meet and ndim > 2 and not entry[1]:
                if entry not in plain:
                    plain[entry] = len(nodes), 0
                    nodes.append(_conversion(source, entry, ndim, len(plain)))
                inputs[place] = plain[entry]
        nodes[number] = node._replace(inputs=inputs)
        if node.op == "relu" and len(shapes[node.inputs[0]]) > 2:
            # The same bits, from an operator that MKLDNN has.
            nodes[number] = nodes[number]._replace(op="Activation").with_attributes(act_type="relu")
    return network.symbol_of(nodes, network.outputs)


def _conversion(source: Node, entry: Entry, ndim: int, count: int) -> Node:
    group = {key: text for key, text in source.attrs.items() if key == "__ctx_group__"}
    node = Node("transpose", f"{source.name}_plain{count}", [entry], group)
    return node.with_attributes(axes=tuple(range(ndim)))
