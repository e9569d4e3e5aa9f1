"""Controls how far a run moves BatchNorm's moving statistics."""

from __future__ import annotations

import math
from typing import Iterable, Sequence

import mxnet as mx

from .layout import Slice
from .network import attribute, inputs_of, takes_statistics
from .parts import Part
from .replica import Replica


def after_queued_passes(state: mx.nd.NDArray) -> mx.nd.NDArray:
    """BatchNorm writes its state in the backward pass, which to the engine is a read.

    So a later read may come first, unless there is a write between them.
    """
    state *= 1
    return state


def _on_host(state: mx.nd.NDArray) -> mx.nd.NDArray:
    return after_queued_passes(state).copyto(mx.cpu())


class Statistics:
    """Auxiliary states as they are now, kept on the host."""

    def __init__(self, replica: Replica, names: Iterable[str], weight: float = 0) -> None:
        arrays = [replica.weights[name] for name in names]
        self._saved, self._weight = [(array, _on_host(array)) for array in arrays], weight

    def settle(self) -> None:
        """Keep the fraction ``weight`` of the change since then."""
        for array, old in self._saved:
            if self._weight:
                old = old + (_on_host(array) - old) * self._weight
            old.copyto(array)


def share_statistics(head: Part, replicas: Sequence[Replica]) -> None:
    """For a head that ran on the first device alone. ``get_params`` takes the devices' mean."""
    for name in set(head.graph.network.auxiliary).intersection(head.variables):
        state = after_queued_passes(replicas[0].weights[name])
        for other in replicas[1:]:
            state.copyto(other.weights[name])


def damper(
    part: Part, replica: Replica, rows: Slice, usual: int, padded: bool
) -> Statistics | None:
    """For a slice too small to give a variance: lets it count as its degrees of freedom do.

    ``padded`` says that stock Module would have had filler rows to take statistics from.
    Otherwise stock's statistics stand, unless they come from a single number.
    """
    if 2 * rows.rows > usual or not (padded or rows.rows == 1):
        return None
    graph, names = part.graph, []
    for node in filter(takes_statistics, part.nodes.values()):
        data, *others = inputs_of(node)
        shape = graph.shapes[data]
        if padded or math.prod(shape) == graph.rows * shape[attribute(node, "axis", 1)]:
            names += [graph.nodes[entry[0]]["name"] for entry in others[2:]]
    return Statistics(replica, names, (rows.rows - 1) / (usual - 1)) if names else None
