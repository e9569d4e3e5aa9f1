"""A symbol as a list of nodes, and the way back from edited nodes to a symbol."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import json
import math
import re
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence, Tuple

import mxnet as mx

Shape = Tuple[int, ...]
#: One array of a graph: a node's number, and which of its outputs.
Entry = Tuple[int, int]

#: The attribute that has MXNet's executor compute a node again in the backward pass.
RECOMPUTED = "__force_mirroring__"
SYNCHRONIZED = "_contrib_SyncBatchNorm"
_RANDOM = re.compile(
    r"Dropout|_shuffle|(.*_)?_?(random|sample)_.*|_npi_(bernoulli|choice|exponential|gamma|gumbel"
    r"|laplace|logistic|multinomial|normal|pareto|power[a-z]|rayleigh|shuffle|uniform|weibull)(_n)?"
)


class Node(NamedTuple):
    """One operator of a graph; or a variable, whose ``op`` is "null"."""

    op: str
    name: str
    inputs: Sequence[Entry] = ()
    attrs: Mapping[str, str] = {}
    #: The bodies of a loop or a condition, as parsed JSON.
    subgraphs: Sequence[Any] = ()

    def __str__(self) -> str:
        return f"{self.get('op_type', self.op)} {self.name!r}"

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute as a Python value."""
        return _parse(self.attrs[name]) if name in self.attrs else default

    def listed(self, name: str) -> tuple[Any, ...]:
        """An attribute that is a tuple, for which MXNet also takes one number."""
        value = self.get(name)
        return (value,) if isinstance(value, int) else tuple(value or ())

    def with_attributes(self, **values: Any) -> Node:
        return self._replace(attrs={**self.attrs, **{k: str(v) for k, v in values.items()}})

    def as_op(self, op: str, **values: Any) -> Node:
        """Another operator, with these attributes alone, in this node's place."""
        return self._replace(op=op, attrs={}).with_attributes(**values)

    @property
    def draws(self) -> bool:
        """Whether it uses random numbers in training."""
        if self.op in ("Dropout", "RNN"):
            return bool(self.get("p", self.op == "Dropout"))
        return bool(_RANDOM.fullmatch(self.op)) or self.get("act_type") == "rrelu"

    @property
    def takes_statistics(self) -> bool:
        """Whether it is a BatchNorm that normalizes by the rows at hand in training."""
        return "BatchNorm" in self.op and not self.get("use_global_stats")

    @property
    def is_synchronized(self) -> bool:
        """Whether it is a BatchNorm that takes its statistics from all the devices."""
        return self.op == SYNCHRONIZED and self.takes_statistics and self.get("ndev", 1) > 1

    def uses_cudnn(self, ctx: mx.Context) -> bool:
        """cuDNN moves BatchNorm's statistics in the forward pass, towards the unbiased variance.

        MXNet's own kernels move them in the backward pass, towards the biased one.
        """
        return ctx.device_type == "gpu" and self.op == "BatchNorm" and not self.get("cudnn_off")


def check_symbol(symbol: Any) -> None:
    if not isinstance(symbol, mx.sym.Symbol):
        raise TypeError(
            f"the network must be a Symbol, not a {type(symbol).__name__}. Trace a HybridBlock "
            "with block(mx.sym.var('data'))."
        )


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
        check_symbol(symbol)
        # By default, MXNet's later versions leave out AMP's casts.
        strips = "remove_amp_cast" in inspect.signature(mx.sym.Symbol.tojson).parameters
        graph = json.loads(symbol.tojson(remove_amp_cast=False) if strips else symbol.tojson())
        self.symbol, self._version = symbol, graph.get("attrs", {})
        self.nodes = list(map(_node, graph["nodes"]))
        self.outputs: list[Entry] = [(head[0], head[1]) for head in graph["heads"]]
        read = {entry for node in self.nodes for entry in node.inputs}
        #: Every array that is read, or is an output.
        self.entries = sorted(read.union(self.outputs))
        self.variables = {n.name: i for i, n in enumerate(self.nodes) if n.op == "null"}
        self.arguments: list[str] = symbol.list_arguments()
        self.auxiliary: list[str] = symbol.list_auxiliary_states()
        self.operators = {node.op for node in self.nodes}
        self.has_recomputed_nodes = any(RECOMPUTED in node.attrs for node in self.nodes)

    @functools.cached_property
    def internals(self) -> mx.sym.Symbol:
        """A symbol whose outputs are all of ``entries``."""
        return self.symbol_of(self.nodes, self.entries)

    def symbol_of(self, nodes: Sequence[Node], outputs: Iterable[Entry]) -> mx.sym.Symbol:
        """The symbol for other nodes, which are read by the same version's rules."""
        graph = {
            "nodes": [{**n._asdict(), "inputs": [[*e, 0] for e in n.inputs]} for n in nodes],
            "arg_nodes": [number for number, node in enumerate(nodes) if node.op == "null"],
            "heads": [[*entry, 0] for entry in outputs],
            "attrs": self._version,
        }
        custom = any(node.op == "Custom" for node in nodes)
        with making_custom_operators() if custom else contextlib.nullcontext():
            return mx.sym.load_json(json.dumps(graph))

    def names_read(self, node: Node) -> list[str]:
        """The names of a node's inputs, such as a BatchNorm's data, gamma, beta and statistics."""
        return [self.nodes[number].name for number, _ in node.inputs]

    def edited(self, edits: Mapping[int, Node]) -> Network:
        """With nodes replaced by others that read the same, so that all keep their numbers."""
        if not edits:
            return self
        nodes = [edits.get(number, node) for number, node in enumerate(self.nodes)]
        return Network(self.symbol_of(nodes, self.outputs))

    def infer(self, given: Mapping[str, Shape]) -> dict[Entry, Shape]:
        """The shape of each of ``entries``, or an MXNetError if the nodes can't take these."""
        found = self.internals.infer_shape_partial(**given)[1]
        shapes = {entry: tuple(shape or ()) for entry, shape in zip(self.entries, found)}
        for number, node in enumerate(self.nodes):
            # MXNet leaves these two unchecked, and then goes past the end of an array.
            if node.op == "stack" and len({shapes[e] for e in node.inputs} - {()}) > 1:
                raise mx.MXNetError(f"{node} can't stack arrays of different shapes.")
            if node.op == "Reshape":
                old, new = shapes[node.inputs[0]], shapes[number, 0]
                if old and new and 0 < math.prod(old) != math.prod(new) > 0:
                    raise mx.MXNetError(f"{node} can't turn the shape {old} into {new}.")
        return shapes


def _node(parsed: Mapping[str, Any]) -> Node:
    inputs = [(entry[0], entry[1]) for entry in parsed["inputs"]]
    rest = parsed.get("attrs", {}), parsed.get("subgraphs", ())
    return Node(parsed["op"], parsed["name"], inputs, *rest)


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> Any:
    try:
        # Python 2 wrote long integers as 3L, and other languages write true and false.
        literal = re.sub(r"(?<=\d)L", "", text)
        return ast.literal_eval({"true": "True", "false": "False"}.get(literal, literal))
    except (ValueError, SyntaxError):
        return text
