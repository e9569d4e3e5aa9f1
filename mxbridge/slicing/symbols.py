"""The symbol that one stage runs, for a number of rows."""

from __future__ import annotations

import math
from typing import Any

import mxnet as mx
import numpy as np

from . import gpu, totals
from .layout import Layout
from .mkldnn import with_plain_layouts
from .network import SYNCHRONIZED, Entry, Node, Shape
from .operators import COUNTED, FILLERS
from .recompute import mark
from .rules import MEAN, SUM
from .stages import Stage


def gradient_name(entry: Entry) -> str:
    return f"gradient{entry[0]}_{entry[1]}"


class StageSymbol:
    """Its outputs are the stage's ``writes``, and then the terms of each sum that it gathers.

    An executor keeps arrays of its own for its outputs' gradients, which would add up over the
    stages. So a stage that runs again takes each gradient as an input, and makes a loss of it.

    :param rows: The rows that it runs on. Sums are over ``span`` rows, and mean losses ``scope``.
    :param forward: Give the outputs.
    :param backward: Give the gradients.
    """

    def __init__(
        self,
        layout: Layout,
        stage: Stage,
        rows: int,
        span: int,
        scope: int,
        forward: bool,
        backward: bool,
    ) -> None:
        self._layout, self._program, self._graph = layout, layout.program, layout.program.graph
        self._stage, self._rows, self._span, self._scope = stage, rows, span, scope
        self.forward, self.backward = forward, backward and bool(stage.backward)
        #: The arrays that a step has to fill, by name. A gradient has its array's entry.
        self.inputs = {self.name_of(entry): entry for entry in stage.reads}
        self._nodes: list[Node] = []
        self._made: dict[Entry, Entry] = {}
        self._variables: dict[str, Entry] = {}
        self._losses: list[Entry] = []
        self.symbol = self._tuned(self._as_it_is() if layout.direct else self._cut_out())

    def name_of(self, entry: Entry) -> str:
        node = self._graph.nodes[entry[0]]
        return node.name if node.op == "null" else f"kept{entry[0]}_{entry[1]}"

    def shape_of(self, entry: Entry) -> Shape:
        return self._layout.shape_of(entry, self._rows, self._span)

    def _as_it_is(self) -> mx.sym.Symbol:
        network, edits = self._graph.network, self._program.edits(self._rows)
        plain = not self._layout.workspace and not self._layout.alone
        repeats = len(set(network.outputs)) < len(network.outputs)
        if plain and not (edits or repeats or "LeakyReLU" in network.operators):
            return network.symbol
        for number, node in enumerate(network.nodes):
            node = edits.get(number, node)
            inputs = [(self._made[source, 0][0], index) for source, index in node.inputs]
            self._made[number, 0] = self._mended(number, node, inputs)
        outputs = [(self._made[source, 0][0], index) for source, index in network.outputs]
        # MXNet would take only the last of the gradients for an array that is output twice.
        outputs = [self._op("_copy", e) if e in outputs[:n] else e for n, e in enumerate(outputs)]
        return network.symbol_of(self._nodes, outputs)

    def _cut_out(self) -> mx.sym.Symbol:
        stage, edits = self._stage, self._program.edits(self._rows)
        for entry in stage.reads:
            self._made[entry] = self._variable(self.name_of(entry), self._graph.nodes[entry[0]])
        for number in stage.nodes:
            self._copy(number, edits.get(number, self._graph.nodes[number]))
        outputs = []
        for entry in stage.writes if self.forward else ():
            takes_own = stage.keeps and self.backward and entry in stage.pulled
            made = self._source(entry)
            outputs.append(made if takes_own else self._op("BlockGrad", made))
        for number, entry in stage.gathers.items() if self.forward else ():
            outputs += self._terms(number, self._source(entry))
        if self.backward and not stage.keeps:
            self._take_gradients()
        return self._graph.network.symbol_of(self._nodes, outputs + self._losses * self.backward)

    def _tuned(self, symbol: mx.sym.Symbol) -> mx.sym.Symbol:
        recomputes = self._layout.recomputes and self.backward
        if recomputes or not self._stage.keeps:
            symbol = with_plain_layouts(symbol)
        if not recomputes:
            return symbol
        shapes = {**self._graph.weights, **{n: self.shape_of(e) for n, e in self.inputs.items()}}
        for number in self._program.totals:
            shapes.update((n, s) for n, (s, _) in totals.arrays_of(self._graph, number).items())
        return mark(symbol, {name: shapes[name] for name in symbol.list_inputs()})

    def _mended(self, number: int, node: Node, inputs: list[Entry]) -> Entry:
        """Add a node, with the changes that it needs in slices and out of them."""
        layout, op = self._layout, node.op
        if layout.alone and node.draws:
            node = _without_draws(node)
        # A slope that the operator made for itself is a variable with the operator's attributes.
        is_prelu = op == "LeakyReLU" and node.get("act_type") == "prelu"
        if is_prelu and number in self._stage.backward:
            return self._prelu(node, *inputs)
        node = node.with_attributes(**gpu.bounding(op, node.get, layout.workspace))
        if op == SYNCHRONIZED and layout.alone:
            node = node.with_attributes(ndev=1, key=f"{node.get('key')} alone")
        return self._add(node, *inputs)

    def _copy(self, number: int, node: Node) -> None:
        """Add one of the graph's nodes, in the form that is exact for a slice."""
        trace, op = self._program.trace, node.op
        if op == "null":
            self._made[number, 0] = self._variable(node.name, node)
            return
        inputs = [self._source(entry, number in trace.linear) for entry in node.inputs]
        if op in FILLERS:  # What MXNet would infer its shape from may be in another stage.
            node = node.with_attributes(shape=self.shape_of((number, 0)))
        elif op == "Dropout" and not self._stage.keeps:
            node = node.with_attributes(cudnn_off=True)  # No seed reaches cuDNN's generator.
        if number in self._program.totals and node.takes_statistics:
            made = self._normalized(node, inputs[0], number, "gamma", "beta")
        elif number in trace.losses and number in self._stage.backward:
            made = self._loss(number, node, inputs, trace.losses[number])
        else:
            made = self._mended(number, node, inputs)
        self._made[number, 0] = made

    def _source(self, entry: Entry, as_term: bool = False) -> Entry:
        """Where an array is in this symbol. ``as_term`` gives this slice's part of a total."""
        trace = self._program.trace
        if entry not in self._stage.reads:
            return self._made[entry[0], 0][0], entry[1]
        if as_term and trace.values[entry].kind == SUM:
            return self._op("_mul_scalar", self._made[entry], scalar=self._rows / self._span)
        return self._made[entry]

    def _normalized(self, norm: Node, data: Entry, number: int, scale: str, shift: str) -> Entry:
        names = [totals.name_of(number, each) for each in (scale, shift, "mean", "variance")]
        fixed = self._batch_norm(norm, use_global_stats=True, fix_gamma=False)
        return self._add(fixed, data, *map(self._variable, names))

    def _batch_norm(self, norm: Node, **attributes: Any) -> Node:
        own = {"eps": totals.epsilon(norm), "axis": norm.get("axis", 1), **attributes}
        return norm.as_op("BatchNorm", **own)

    def _terms(self, number: int, data: Entry) -> list[Entry]:
        """A slice's part of the sum that a later node needs."""
        node = self._graph.nodes[number]
        data = self._op("BlockGrad", data) if self.backward else data
        if node.takes_statistics:
            # Like stock's, this BatchNorm may reset a fixed gamma. Its other arrays are unused.
            gamma = self._graph.network.names_read(node)[1]
            spare = [totals.name_of(number, each) for each in ("beta", "spare1", "spare2")]
            fixed = node.get("fix_gamma", True)
            norm = self._batch_norm(node, output_mean_var=True, fix_gamma=fixed, cudnn_off=True)
            norm = norm._replace(name=f"{norm.name}_of_slice")
            made = self._add(norm, data, *map(self._variable, [gamma, *spare]))[0]
            return [self._op("BlockGrad", (made, index)) for index in (1, 2)]
        if node.op == "MakeLoss":
            valid = self._op("_greater_scalar", data, scalar=node.get("valid_thresh", 0))
        else:
            ignored = node.get("ignore_label", -1)
            valid = self._op("_not_equal_scalar", data, scalar=ignored)
        return [self._op("BlockGrad", self._op("sum", self._op("Cast", valid, dtype="float32")))]

    def _loss(self, number: int, node: Node, inputs: list[Entry], kind: str) -> Entry:
        """The loss's output. Its gradient becomes that of the whole scope's loss."""
        by_hand, weight = node.op in ("MakeLoss", "make_loss"), self._rows / self._scope
        scale, shape = node.get("grad_scale", 1), self.shape_of((number, 0))
        has_rows = self._program.trace.values[number, 0].rows
        if number == self._program.divided_last:
            node = node.with_attributes(normalization="null", grad_scale=1)
        elif kind == COUNTED:
            node = node.with_attributes(normalization="null", grad_scale=1)
            factor = self._variable(totals.name_of(number, "scale"))
            # On a CPU, the backward pass of broadcast_mul takes longer than all the softmax's work.
            factor = self._op("broadcast_to", factor, shape=shape)
            scaled = self._op("elemwise_mul", inputs[0], factor)
            if by_hand:
                self._losses.append(self._add(node, scaled))
                return self._op("BlockGrad", inputs[0])
            # No operator scales a gradient by an array. This term is too small to change a bit of
            # the scores, and the loss makes its gradient as many times larger.
            node = node.with_attributes(grad_scale=int(1 / totals.TINY))
            inputs[0] = self._op("elemwise_add", self._op("BlockGrad", inputs[0]), scaled)
        elif kind == MEAN and has_rows and node.get("normalization") == "batch":
            over = shape[:-1] if by_hand or node.get("preserve_shape") else shape[:1]
            divisor = np.float32(math.prod(over) / weight)
            node = node.with_attributes(
                normalization="null", grad_scale=np.float32(scale) / divisor
            )
        elif kind == MEAN and by_hand:
            self._losses.append(self._add(node, self._op("_mul_scalar", inputs[0], scalar=weight)))
            return self._op("BlockGrad", inputs[0])
        elif kind == MEAN:
            node = node.with_attributes(grad_scale=scale * weight)
        made = self._add(node, *inputs)
        self._losses.append(self._op("BlockGrad", made))
        return made

    def _prelu(self, node: Node, data: Entry, slope: Entry) -> Entry:
        """In an executor, MXNet's own overwrites the gradient that the slope has yet to read."""
        axes = len(self._graph.shapes[node.inputs[0]])
        slope = self._op("Reshape", slope, shape=(1, -1, *[1] * (axes - 2))[-axes:])
        # Only this array is kept for the backward pass. A zero counts as negative, as in stock.
        below = self._op("relu", self._op("_rminus_scalar", data, scalar=1e-30))
        lift = self._op("broadcast_mul", below, self._op("_rminus_scalar", slope, scalar=1))
        return self._add(node.as_op("elemwise_add"), data, lift)

    def _take_gradients(self) -> None:
        stage, pulls = self._stage, {}
        for entry in stage.pulled:
            self.inputs[gradient_name(entry)] = entry
            pulls[entry] = self._variable(gradient_name(entry))
        for number, entry in stage.gathers.items():
            norm = self._graph.nodes[number]
            if norm.takes_statistics and entry[0] in stage.backward:
                data = self._op("BlockGrad", self._source(entry))
                named = norm._replace(name=f"{norm.name}_gradient")
                pull = self._op(
                    "BlockGrad", self._normalized(named, data, number, "slope", "offset")
                )
                pulls[entry] = (
                    self._op("elemwise_add", pulls[entry], pull) if entry in pulls else pull
                )
        for entry, pull in pulls.items():
            product = self._op("elemwise_mul", self._source(entry), pull)
            self._losses.append(self._op("make_loss", product))

    def _variable(self, name: str, like: Node | None = None) -> Entry:
        if name not in self._variables:
            attrs = like.attrs if like and like.op == "null" else {}
            # A declared shape may be that of the whole batch.
            attrs = {key: text for key, text in attrs.items() if key != "__shape__"}
            self._variables[name] = self._add(Node("null", name, (), attrs))
        return self._variables[name]

    def _op(self, op: str, *inputs: Entry, **attributes: Any) -> Entry:
        node = Node(op, f"stage{op}{len(self._nodes)}")
        return self._add(node.with_attributes(**attributes), *inputs)

    def _add(self, node: Node, *inputs: Entry) -> Entry:
        self._nodes.append(node._replace(inputs=inputs))
        return len(self._nodes) - 1, 0


def _without_draws(node: Node) -> Node:
    """For a trial: the same arrays, from an operator that leaves the random generators alone."""
    op = node.op
    if op in ("Dropout", "RNN"):
        return node.with_attributes(p=0)
    if op == "LeakyReLU":
        return node.with_attributes(act_type="leaky")
    if op.endswith("_like"):
        return node.as_op("zeros_like")
    if op.startswith("_random_") and not node.inputs:
        dtype, shape = node.get("dtype") or "float32", node.get("shape", ())
        return node.as_op("_zeros", dtype=dtype, shape=shape)
    return node
