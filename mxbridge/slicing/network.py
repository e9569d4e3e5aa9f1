"""A symbol as a list of nodes, and the way back from edited nodes to a symbol."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import json
import math
import re
from typing import Any, Dict, Iterable, Iterator, Mapping, Sequence, Tuple

import mxnet as mx

Shape = Tuple[int, ...]
Node = Dict[str, Any]
#: One array of a graph: a node's number, and which of its outputs.
Entry = Tuple[int, int]

#: The attribute that has MXNet's executor compute a node again in the backward pass.
RECOMPUTED = "__force_mirroring__"
_RANDOM = re.compile(
    r"Dropout|_shuffle|(.*_)?_?(random|sample)_.*|_npi_(bernoulli|choice|exponential|gamma|gumbel"
    r"|laplace|logistic|multinomial|normal|pareto|power[a-z]|rayleigh|shuffle|uniform|weibull)(_n)?"
)


def check_symbol(symbol: Any) -> None:
    if not isinstance(symbol, mx.sym.Symbol):
        raise TypeError(
            f"the network must be a Symbol, not a {type(symbol).__name__}. Trace a HybridBlock "
            "with block(mx.sym.var('data'))."
        )


def to_json(symbol: Any) -> str:
    """A symbol's text, with the AMP casts that MXNet leaves out by default."""
    check_symbol(symbol)
    strips_casts = "remove_amp_cast" in inspect.signature(mx.sym.Symbol.tojson).parameters
    return str(symbol.tojson(remove_amp_cast=False) if strips_casts else symbol.tojson())


def from_graph(graph: Mapping[str, Any]) -> mx.sym.Symbol:
    """The symbol for parsed JSON."""
    custom = any(node["op"] == "Custom" for node in graph["nodes"])
    with making_custom_operators() if custom else contextlib.nullcontext():
        return mx.sym.load_json(json.dumps(graph))


@contextlib.contextmanager
def making_custom_operators() -> Iterator[None]:
    """Keep the Custom operators that are made meanwhile from breaking the program's own.

    MXNet has one list of the arrays that a Custom backward pass needs: that of the operator made
    last. Any other operator fails if it lacks one of those. The empty list suits all dense ones.
    """
    mx.nd.waitall()
    registry = mx.operator._registry
    needed, registry.result_deps = registry.result_deps, set()
    try:
        yield
    finally:
        registry.result_deps = needed


class Network:
    """The nodes of a symbol, each after those that it reads."""

    def __init__(self, symbol: mx.sym.Symbol) -> None:
        self.symbol = symbol
        self._graph = json.loads(to_json(symbol))
        self.nodes: list[Node] = self._graph["nodes"]
        self.outputs: list[Entry] = [(head[0], head[1]) for head in self._graph["heads"]]
        read = {entry for node in self.nodes for entry in inputs_of(node)}
        #: Every array that is read, or is an output.
        self.entries = sorted(read.union(self.outputs))
        self.variables = {n["name"]: i for i, n in enumerate(self.nodes) if n["op"] == "null"}
        self.arguments: list[str] = symbol.list_arguments()
        self.auxiliary: list[str] = symbol.list_auxiliary_states()
        self.operators = {node["op"] for node in self.nodes}
        self.has_recomputed_nodes = any(RECOMPUTED in node.get("attrs", {}) for node in self.nodes)

    @functools.cached_property
    def internals(self) -> mx.sym.Symbol:
        """A symbol whose outputs are all of ``entries``."""
        return self.build(self.entries)

    def build(
        self, outputs: Iterable[Entry], edits: Mapping[int, Node] = {}, added: Sequence[Node] = ()
    ) -> mx.sym.Symbol:
        """The symbol for these outputs, with some nodes replaced and others numbered after all."""
        nodes = [*(edits.get(number, node) for number, node in enumerate(self.nodes)), *added]
        return self.symbol_of(nodes, outputs)

    def symbol_of(self, nodes: Sequence[Node], outputs: Iterable[Entry]) -> mx.sym.Symbol:
        """The symbol for other nodes, which are read by the same version's rules."""
        graph = {
            "nodes": nodes,
            "arg_nodes": [number for number, node in enumerate(nodes) if node["op"] == "null"],
            "heads": [[*entry, 0] for entry in outputs],
            "attrs": self._graph.get("attrs", {}),
        }
        return from_graph(graph)

    def edited(self, edits: Mapping[int, Node]) -> Network:
        """With nodes replaced by others that read the same, so that all keep their numbers."""
        return Network(self.build(self.outputs, edits)) if edits else self

    def infer(self, given: Mapping[str, Shape]) -> dict[Entry, Shape]:
        """The shape of each of ``entries``, or an MXNetError if the nodes can't take these."""
        found = self.internals.infer_shape_partial(**given)[1]
        shapes = {entry: tuple(shape or ()) for entry, shape in zip(self.entries, found)}
        for number, node in enumerate(self.nodes):
            # MXNet leaves these two unchecked, and then goes past the end of an array.
            if node["op"] == "stack" and len({shapes[e] for e in inputs_of(node)} - {()}) > 1:
                raise mx.MXNetError(f"{describe(node)} can't stack arrays of different shapes.")
            if node["op"] == "Reshape":
                old, new = shapes[inputs_of(node)[0]], shapes[number, 0]
                if old and new and 0 < math.prod(old) != math.prod(new) > 0:
                    raise mx.MXNetError(f"{describe(node)} can't turn the shape {old} into {new}.")
        return shapes


def inputs_of(node: Node) -> list[Entry]:
    return [(entry[0], entry[1]) for entry in node["inputs"]]


def attribute(node: Node, name: str, default: Any = None) -> Any:
    """A node's attribute as a Python value."""
    text = node.get("attrs", {}).get(name)
    return default if text is None else _parse(text)


def with_attributes(node: Node, **values: Any) -> Node:
    return {**node, "attrs": {**node.get("attrs", {}), **{k: str(v) for k, v in values.items()}}}


def variable(name: str) -> Node:
    return {"op": "null", "name": name, "inputs": []}


def alone(node: Node, names: Sequence[str], index: int = 0) -> mx.sym.Symbol:
    """One output of a node, as a symbol on new variables."""
    inputs = [[place, 0, 0] for place in range(len(names))]
    nodes = [*map(variable, names), {**node, "inputs": inputs}]
    return Network(mx.sym.var("unused")).symbol_of(nodes, [(len(names), index)])


def describe(node: Node) -> str:
    return f"{attribute(node, 'op_type', node['op'])} {node['name']!r}"


def draws(node: Node) -> bool:
    """Whether a node uses random numbers in training."""
    if node["op"] in ("Dropout", "RNN"):
        return bool(attribute(node, "p", node["op"] == "Dropout"))
    return bool(_RANDOM.fullmatch(node["op"])) or attribute(node, "act_type") == "rrelu"


def takes_statistics(node: Node) -> bool:
    """Whether a node is a BatchNorm that normalizes by the rows at hand in training."""
    return "BatchNorm" in node["op"] and not attribute(node, "use_global_stats", False)


def is_synchronized(node: Node) -> bool:
    """Whether a BatchNorm takes its statistics from all the devices."""
    return (
        node["op"] == "_contrib_SyncBatchNorm"
        and takes_statistics(node)
        and attribute(node, "ndev", 1) > 1
    )


def uses_cudnn(norm: Node, ctx: mx.Context) -> bool:
    """Whether a BatchNorm moves its statistics in the forward pass, towards the unbiased variance.

    MXNet's own kernels move them in the backward pass, towards the biased one.
    """
    on_gpu = ctx.device_type == "gpu"
    return on_gpu and norm["op"] == "BatchNorm" and not attribute(norm, "cudnn_off", False)


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> Any:
    try:
        # Python 2 wrote long integers as 3L, and other languages write true and false.
        literal = re.sub(r"(?<=\d)L", "", text)
        return ast.literal_eval({"true": "True", "false": "False"}.get(literal, literal))
    except (ValueError, SyntaxError):
        return text
