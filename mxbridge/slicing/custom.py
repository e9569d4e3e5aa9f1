"""Tries a Custom operator on a few rows, whole against cut, since no table can know it."""

from __future__ import annotations

import contextlib
import random
from typing import Callable, Iterator, TypeVar

import mxnet as mx
import numpy as np

from ..batch.arrays import with_length
from .call import CONSTANT, Answer, Call, Rows
from .graph import Graph
from .network import alone, inputs_of, making_custom_operators

Result = TypeVar("Result")
# It gets as many of the batch's rows as fit in this many bytes, and at least the fewest.
_BYTES, _FEWEST = 2 << 20, 5


def probe(graph: Graph, number: int, call: Call) -> Answer:
    """Where the output has its rows, if the operator treats them apart and is not a loss.

    Neither a loss nor a maker of targets is sliced even if it agrees. Either may pick the hardest
    100 rows, which a few can't show.
    """
    read = any(source[0] == number for node in graph.nodes for source in node["inputs"])
    if not read or any(rows and rows.turns > 1 for rows in call.rows):
        return None
    weights = {graph.network.variables[name] for name in graph.weights}
    after_weights = not weights.isdisjoint(graph.network.upstream([number]))
    return _tried(lambda: _Probe(graph, call).compare(after_weights))


def needs_its_rows(graph: Graph, call: Call) -> bool:
    """Whether it fails on another number of rows, but not on the graph's own."""

    def runs(size: int) -> bool:
        return bool(_tried(lambda: _Probe(graph, call, size).run(0, size, None)))

    return not runs(3 if call.size == 2 else 2) and runs(call.size)


def _tried(attempt: Callable[[], Result]) -> Result | None:
    try:
        with same_draws_afterwards(), making_custom_operators():
            return attempt()
    except (mx.MXNetError, RuntimeError):
        # It needs another number of rows, or meaningful values.
        with contextlib.suppress(mx.MXNetError):
            mx.nd.waitall()
        return None


@contextlib.contextmanager
def same_draws_afterwards() -> Iterator[None]:
    """Undo what Python code draws from NumPy's generator and from the standard one."""
    states = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])


class _Probe:
    def __init__(self, graph: Graph, call: Call, size: int = 0) -> None:
        self._call, self._ctx, self._random = call, graph.ctx, np.random.RandomState(0)
        sources = inputs_of(call.node)
        self._names = [f"input{place}" for place in range(len(sources))]
        self._types = {name: graph.types[source] for name, source in zip(self._names, sources)}
        self._symbol = alone(call.node, self._names, call.index)
        # Positive, and as an index 0 or 1.
        self._inputs = []
        per_row = sum(graph.bytes_of(e) for e, rows in zip(sources, call.rows) if rows) // call.size
        self._size = size = size or max(_FEWEST, min(call.size, _BYTES // max(1, per_row)))
        for shape, rows in zip(call.shapes, call.rows):
            if rows:
                shape = with_length(shape, rows.axis, shape[rows.axis] // call.size * size)
            self._inputs.append(self._random.uniform(0.05, 1.95, shape))

    def compare(self, after_weights: bool) -> Answer:
        size = self._size
        output, at_rest = self.run(0, size, None)
        if any(gradient.any() for gradient in at_rest):
            return None
        head = self._random.uniform(-10, 10, output.shape)
        _, gradients = self.run(0, size, head)
        # A state would move once for each slice.
        again, gradients_again = self.run(0, size, head, times=2)
        if self._symbol.list_auxiliary_states() or not _close(output, again):
            return None
        if not all(map(_close, gradients, gradients_again)):
            return None
        if not any(self._call.rows):
            return CONSTANT

        if after_weights and not any(gradient.any() for gradient in gradients):
            return None
        fewer = self.run(0, 2, None)[0].shape
        axes = [axis for axis, pair in enumerate(zip(output.shape, fewer)) if pair[0] != pair[1]]
        if len(axes) != 1 or output.shape[axes[0]] % size:
            return None
        found = Rows(axes[0])
        spans = [(0, 2), (2, 3), (3, size)]
        runs = [self.run(*span, self._cut(head, found, *span)) for span in spans]
        if not _agree(output, [run[0] for run in runs], found):
            return None
        predicted = [self.run(*span, None, is_train=False)[0] for span in [(0, size), *spans]]
        if not _agree(predicted[0], predicted[1:], found):
            return None
        parts = zip(*(run[1] for run in runs))
        return found if all(map(_agree, gradients, parts, self._call.rows)) else None

    def run(
        self, start: int, stop: int, head: np.ndarray | None, times: int = 1, is_train: bool = True
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """The output and the inputs' gradients. No ``head`` stands for zeros."""
        cuts = [self._cut(a, rows, start, stop) for a, rows in zip(self._inputs, self._call.rows)]
        shapes = {name: values.shape for name, values in zip(self._names, cuts)}
        executor = self._symbol.simple_bind(self._ctx, type_dict=self._types, **shapes)
        for name, values in zip(self._names, cuts):
            {**executor.arg_dict, **executor.aux_dict}[name][:] = values
        for _ in range(times):
            [output] = executor.forward(is_train)
            values = output.asnumpy()
            if not is_train:
                return values, []
            given = np.zeros(values.shape) if head is None else head
            executor.backward(mx.nd.array(given, self._ctx, output.dtype))
        gradients = [executor.grad_dict.get(name) for name in self._names]
        return values, [np.zeros(1) if g is None else g.asnumpy() for g in gradients]

    def _cut(self, values: np.ndarray, rows: Rows | None, start: int, stop: int) -> np.ndarray:
        if not rows:
            return values
        step = values.shape[rows.axis] // self._size
        return values.take(range(start * step, stop * step), rows.axis)


def _agree(whole: np.ndarray, parts: list[np.ndarray], rows: Rows | None) -> bool:
    if rows and any(part.ndim != whole.ndim for part in parts):
        return False
    return _close(whole, np.concatenate(parts, rows.axis) if rows else np.sum(parts, axis=0))


def _close(one: np.ndarray, other: np.ndarray) -> bool:
    if one.shape != other.shape or not np.isfinite(one).all():
        return False
    error = 1e-2 if one.dtype == np.float16 else 1e-5
    return bool(np.abs(one - other).max() <= error * np.abs(one).max())
