"""What a symbol does with the rows of a batch, read from its shapes at two batch sizes."""

from __future__ import annotations

import functools
import json
import math
import re
from typing import Any, Mapping, NamedTuple, Sequence, Tuple

import mxnet as mx
from mxnet.io import DataDesc

Shape = Tuple[int, ...]

# How a batch's value follows from its slices' values: side by side, as their sum, as their mean
# weighted by rows, as any one of them (no row is involved), or not at all.
ROWS, SUM, MEAN, CONSTANT, MIXED = "rows", "sum", "mean", "constant", "mixed"

_REDUCTIONS = {"sum": SUM, "softmax_cross_entropy": SUM, "mean": MEAN}
_SHIFTS = {"_plus_scalar", "_minus_scalar", "_rminus_scalar"}
_LINEAR = {
    *_SHIFTS,
    *("BlockGrad", "Cast", "Flatten", "MakeLoss", "Reshape", "_copy", "expand_dims", "make_loss"),
    *("_div_scalar", "_mul_scalar", "negative", "add_n", "mean", "sum", "squeeze"),
    *("broadcast_add", "broadcast_sub", "elemwise_add", "elemwise_sub"),
}
# How many of an operator's first inputs lend it values. The others lend only their shapes.
_VALUE_INPUTS = {
    **dict.fromkeys(["_contrib_MultiBoxPrior", "_contrib_arange_like"], 0),
    **dict.fromkeys(["broadcast_like", "reshape_like", "slice_like"], 1),
}
_NO_GRADIENT = {"BlockGrad", "_contrib_MultiBoxDetection", "argmax", "argmin", "argsort"}
_RANDOM = re.compile(
    r"Dropout|_shuffle|.*_(random|sample)_.*|_npi_(bernoulli|choice|exponential|gamma|gumbel"
    r"|laplace|logistic|multinomial|normal|pareto|power[a-z]|rayleigh|shuffle|uniform|weibull)(_n)?"
)


class Value(NamedTuple):
    """An array in the graph. Along ``axis``, it runs through the rows ``laps`` times."""

    kind: str
    shape: Shape
    axis: int = 0
    laps: int = 1
    #: Laid out like ``ROWS``, although its rows affect each other.
    by_row: bool = False


def batch_axis(desc: DataDesc) -> int:
    """The axis that counts rows, or -1 for an input that every slice gets whole."""
    return DataDesc.get_batch_axis(desc.layout)


def count_rows(descs: Sequence[DataDesc]) -> int:
    """The number of rows, which the inputs must agree on."""
    counts = {d.name: d.shape[batch_axis(d)] for d in descs if batch_axis(d) >= 0}
    if len(set(counts.values())) != 1 or 0 in counts.values():
        raise ValueError(
            f"A batch's inputs need the same, positive number of rows, but have {counts}. "
            "If rows are not on axis 0, give each input a layout such as 'TN'."
        )
    return next(iter(counts.values()))


def with_rows(descs: Sequence[DataDesc], rows: int) -> list[DataDesc]:
    """The same inputs with another number of rows."""
    return [
        resized(d, tuple(rows if i == batch_axis(d) else n for i, n in enumerate(d.shape)))
        for d in descs
    ]


def resized(desc: DataDesc, shape: Sequence[int]) -> DataDesc:
    return DataDesc(desc.name, tuple(map(int, shape)), desc.dtype, desc.layout)


def as_descs(shapes: Any) -> list[DataDesc]:
    pairs = list(shapes.items() if isinstance(shapes, Mapping) else shapes or ())
    if not all(isinstance(pair, (tuple, list)) for pair in pairs):
        raise TypeError(
            f"shapes need their inputs' names, as in {{'data': (32, 8)}}, but are {shapes!r}."
        )
    descs = [d if isinstance(d, DataDesc) else DataDesc(*d) for d in pairs]
    return [resized(d, d.shape) for d in descs]


def draws(node: Mapping[str, Any]) -> bool:
    """Whether a second run of a node in training would use other random numbers."""
    attrs = node.get("attrs", {})
    drops = node["op"] == "RNN" and float(attrs.get("p", 0)) > 0
    return bool(_RANDOM.fullmatch(node["op"])) or drops or attrs.get("act_type") == "rrelu"


def check_symbol(symbol: Any) -> None:
    if not isinstance(symbol, mx.sym.Symbol):
        raise TypeError(
            f"the network must be a Symbol, not a {type(symbol).__name__}. Trace a HybridBlock "
            "with block(mx.sym.var('data'))."
        )


@functools.lru_cache(maxsize=4)
def _opened(text: str) -> tuple[list[Any], list[Any], list[Any], mx.sym.Symbol]:
    """A symbol's nodes, its outputs, all its arrays, and a symbol that gives all those."""
    graph = json.loads(text)
    heads = [tuple(head[:2]) for head in graph["heads"]]
    entries = sorted({tuple(e[:2]) for node in graph["nodes"] for e in node["inputs"]} | {*heads})
    inside = mx.sym.load_json(json.dumps({**graph, "heads": [[*e, 0] for e in entries]}))
    return graph["nodes"], heads, entries, inside


def _infer(
    symbol: mx.sym.Symbol, descs: Sequence[DataDesc]
) -> tuple[dict[str, Shape], list[Shape]]:
    """The shapes of a symbol's variables, by name, and of its outputs."""
    args, outputs, aux = symbol.infer_shape_partial(**{d.name: d.shape for d in descs})
    names = symbol.list_arguments() + symbol.list_auxiliary_states()
    return dict(zip(names, args + aux)), outputs


class Graph:
    """A symbol with inputs of one shape per row.

    ``sizes`` are the row counts to try, best first. ``states`` are inputs that no batch holds.
    """

    def __init__(
        self,
        symbol: mx.sym.Symbol,
        descs: Sequence[DataDesc],
        sizes: Sequence[int],
        states: Sequence[str] = (),
    ) -> None:
        self.symbol = symbol
        strangers = [d.name for d in descs if d.name not in symbol.list_arguments()]
        if strangers:
            raise ValueError(
                f"The symbol has no input named {strangers}; its arguments are "
                f"{symbol.list_arguments()}. Use its names for the data and the labels."
            )
        self.nodes, heads, entries, inside = _opened(symbol.tojson())
        self.descs, variables, shapes = _first_that_fits(inside, descs, sizes)
        self.rows = count_rows(self.descs)
        inputs = {*states, *(d.name for d in descs)}
        #: The shapes of the parameters and auxiliary states.
        self.weights = {name: shape for name, shape in variables.items() if name not in inputs}
        try:
            variables, wider = _infer(inside, with_rows(self.descs, self.rows + 1))
            #: Whether the symbol takes no other number of rows than ``self.rows``.
            self.fixed = any(variables[name] != shape for name, shape in self.weights.items())
        except mx.MXNetError:
            self.fixed, wider = True, shapes

        values: dict[tuple[int, ...], Value] = {}
        axes = {d.name: batch_axis(d) for d in descs}
        for entry, shape, other in zip(entries, shapes, wider):
            node = self.nodes[entry[0]]
            sources = [values[tuple(e[:2])] for e in node["inputs"]]
            if not self.fixed:
                found = [i for i, (a, b) in enumerate(zip(shape or (), other or ())) if a != b]
            elif node["op"] == "null":
                found = [axes[node["name"]]] if axes.get(node["name"], -1) >= 0 else []
            else:
                found = self._likely_axis(node, shape, sources)
            values[entry] = self._value(node, shape, found, sources)
        outputs = [values[head] for head in heads]
        self.outputs = [value._replace(kind=ROWS) if value.by_row else value for value in outputs]

        losses = [(self.nodes[head[0]], values[head]) for head in heads]
        #: How each output that has a gradient adds up over slices.
        self.losses = {
            node["name"]: _loss_kind(node, value)
            for node, value in losses
            if node["op"] not in _NO_GRADIENT
        }
        kinds = set(self.losses.values()) or {SUM}
        self.loss = kinds.pop() if len(kinds) == 1 else MIXED

    def row_numbers(self) -> str | None:
        """The input, if any, that points at rows by their number in the batch."""
        for node in self.nodes:
            if "ROI" in node["op"]:
                rois = self.nodes[node["inputs"][1][0]]
                while len(rois["inputs"]) == 1:
                    rois = self.nodes[rois["inputs"][0][0]]
                if rois["name"] in [desc.name for desc in self.descs]:
                    return str(rois["name"])
        return None

    def output_shapes(self, rows: int) -> list[Shape]:
        return [
            tuple(
                n * rows // self.rows if value.kind == ROWS and i == value.axis else n
                for i, n in enumerate(value.shape)
            )
            for value in self.outputs
        ]

    def _likely_axis(self, node: dict[str, Any], shape: Shape, sources: list[Value]) -> list[int]:
        """A guess, for a symbol whose batch size can't be varied."""
        before = [value.axis for value in sources if value.kind == ROWS]
        layout = node.get("attrs", {}).get("__layout__")
        hint = layout.find("N") if layout else before[0] if before else -1
        fitting = [i for i, n in enumerate(shape) if n % self.rows == 0] if before else []
        # An axis of just the right length beats a multiple, unless the rows were there already.
        return sorted(fitting, key=lambda i: (i != hint, shape[i] != self.rows))[:1]

    def _value(
        self, node: dict[str, Any], shape: Shape, axes: list[int], sources: list[Value]
    ) -> Value:
        if not axes:
            sources = sources[: _VALUE_INPUTS.get(node["op"])]
        kinds = {value.kind for value in sources} - {CONSTANT}
        if axes:
            axis = axes[0]
            if len(axes) > 1 or shape[axis] % self.rows:
                return Value(MIXED, shape, axis)
            source = next((value for value in sources if value.kind == ROWS or value.by_row), None)
            laps, mixed = self._laps(node["op"], shape, axis, source), bool(kinds - {ROWS})
            return Value(MIXED if mixed else ROWS, shape, axis, laps, mixed)
        if not kinds:
            return Value(CONSTANT, shape)
        if kinds == {ROWS}:
            return Value(_REDUCTIONS.get(node["op"], MIXED), shape)
        # A constant term comes out once from a mean of slices, but many times from their sum.
        kinds = {MEAN if value.kind == CONSTANT else value.kind for value in sources}
        kinds |= {MEAN} if node["op"] in _SHIFTS else set()
        return Value(kinds.pop() if len(kinds) == 1 and node["op"] in _LINEAR else MIXED, shape)

    def _laps(self, op: str, shape: Shape, axis: int, source: Value | None) -> int:
        """1 where a row's entries lie together; the number of steps for a flattened 'TN' array."""
        if source is None:
            return 1
        per_row = shape[axis] // self.rows
        if op in ("Reshape", "reshape_like", "Flatten"):
            laps = source.laps * math.prod(source.shape[: source.axis]) // math.prod(shape[:axis])
        elif op in ("Concat", "tile"):
            laps = source.laps * shape[axis] // source.shape[source.axis]
        else:
            laps = source.laps
        return laps if laps and per_row % laps == 0 else 1


def _loss_kind(node: dict[str, Any], value: Value) -> str:
    normalization = node.get("attrs", {}).get("normalization", "null")
    if normalization == "valid":
        return MIXED
    if value.kind == ROWS:
        # MakeLoss divides by the length of axis 0, even where that is time.
        by_time = node["op"] == "MakeLoss" and value.axis > 0
        return MEAN if normalization == "batch" and not by_time else SUM
    return MEAN if value.kind == CONSTANT else value.kind


def _first_that_fits(
    symbol: mx.sym.Symbol, descs: Sequence[DataDesc], sizes: Sequence[int]
) -> tuple[list[DataDesc], dict[str, Shape], list[Shape]]:
    """Inputs that the symbol accepts, dropping the last axis of ``(N, 1)`` labels if it must."""
    columns = [d for d in descs[1:] if len(d.shape) > 1 and d.shape[-1] == 1]
    columns = [d for d in columns if batch_axis(d) < len(d.shape) - 1]
    # Labels come last, so the data is touched last.
    choices = [{d.name for d in columns[start:]} for start in range(len(columns), -1, -1)]
    errors = []
    for rows in sizes:
        for flat in choices:
            tried = [resized(d, d.shape[:-1]) if d.name in flat else d for d in descs]
            tried = with_rows(tried, rows)
            try:
                return (tried, *_infer(symbol, tried))
            except mx.MXNetError as error:
                errors.append(error)
    given = {d.name: d.shape for d in descs}
    reason = str(errors[0]).strip().splitlines()[-1]
    message = f"The symbol does not accept inputs of shapes {given}: {reason}"
    raise ValueError(message) from errors[0]
