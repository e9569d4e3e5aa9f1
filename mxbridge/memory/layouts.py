"""Keeps MKLDNN's layouts away from the operators that can't read them.

Such an operator converts its inputs, and their gradients, into buffers of its own. Those are never
shared, so recomputing would double them. A Reshape converts into the executor's shared memory.
"""

from __future__ import annotations

import mxnet as mx
import mxnet.runtime

from ..slicing.network import Entry, Network, Node, inputs_of

_MAKE_LAYOUTS = {"Convolution", "Deconvolution", "Pooling"}
_PASS_THEM_ON = {
    *("Activation", "BatchNorm", "Concat", "LRN", "LeakyReLU", "_copy", "add_n", "elemwise_add"),
}
_UNDO_THEM = {"Flatten", "FullyConnected", "Reshape", "expand_dims", "transpose"}
_READ_THEM = _MAKE_LAYOUTS | _PASS_THEM_ON | _UNDO_THEM


def with_plain_layouts(symbol: mx.sym.Symbol) -> mx.sym.Symbol:
    """The same results, with a Reshape wherever MKLDNN's operators meet others."""
    network = Network(symbol)
    if network.operators.isdisjoint(_MAKE_LAYOUTS) or not mx.runtime.Features().is_enabled(
        "MKLDNN"
    ):
        return symbol
    nodes, edits = network.nodes, {}
    added: list[Node] = []
    # The nodes whose outputs, and those whose inputs' gradients, may have such a layout.
    forward = _reached(nodes, [(n, e[0]) for n, node in enumerate(nodes) for e in node["inputs"]])
    backward = _reached(
        nodes, [(e[0], n) for n, node in enumerate(nodes) for e in node["inputs"]][::-1]
    )
    plain: dict[Entry, list[int]] = {}
    for number, node in enumerate(nodes):
        inputs = list(node["inputs"])
        for place, entry in enumerate(inputs_of(node)):
            source = nodes[entry[0]]
            reads = entry[0] in forward and node["op"] not in _READ_THEM
            gets = number in backward and source["op"] not in {*_READ_THEM, "null"}
            if (reads or gets) and entry not in plain:
                plain[entry] = [len(nodes) + len(added), 0, 0]
                group = {k: v for k, v in source.get("attrs", {}).items() if k == "__ctx_group__"}
                name, attrs = f"{source['name']}_plain{len(added)}", {"shape": "(-2,)", **group}
                added.append(
                    {"op": "Reshape", "name": name, "attrs": attrs, "inputs": [inputs[place]]}
                )
            if reads or gets:
                inputs[place] = plain[entry]
        edits[number] = {**node, "inputs": inputs}
    return network.build(network.outputs, edits, added) if added else symbol


def _reached(nodes: list[Node], links: list[tuple[int, int]]) -> set[int]:
    """Those that make a layout, and those that pass one on along the ``(to, from)`` links."""
    found = {number for number, node in enumerate(nodes) if node["op"] in _MAKE_LAYOUTS}
    for target, source in links:
        if source in found and nodes[target]["op"] in _PASS_THEM_ON:
            found.add(target)
    return found
