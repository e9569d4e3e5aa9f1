"""Sums over all the rows that later slices need: BatchNorm's statistics, and a loss's count.

One stage gathers each slice's term, and the terms are joined on the host in float64. Later stages
get the result as further weights.
"""

from __future__ import annotations

import collections
import math
from typing import Callable, Mapping, Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from .graph import Graph, numbers_per_row
from .layout import Layout, Slice
from .network import Node, Shape

#: Adds up a number over all the workers of a distributed job.
AddUp = Callable[[float], float]
#: A softmax's scale is given this many times too small (see ``symbols``).
TINY = 2.0**-60
#: The arrays that stand in for a BatchNorm's own. "slope" and "offset" give what reaches its input
#: through the statistics, and the spare ones take the moves of a slice's own statistics.
NORM_ARRAYS = ("gamma", "beta", "mean", "variance", "slope", "offset", "spare1", "spare2")


def name_of(number: int, array: str) -> str:
    """The name of the variable for one array of the total that node ``number`` needs."""
    return f"total{number}_{array}"


def arrays_of(graph: Graph, number: int) -> dict[str, tuple[Shape, np.dtype]]:
    """The shape and type of each of those variables."""
    node = graph.nodes[number]
    if node.takes_statistics:
        beta = node.inputs[2]
        return {
            name_of(number, each): (graph.shapes[beta], graph.types[beta]) for each in NORM_ARRAYS
        }
    shape = (1,) * len(graph.shapes[number, 0])
    return {name_of(number, "scale"): (shape, graph.types[number, 0])}


def epsilon(norm: Node) -> float:
    given = norm.get("eps", float(np.float32(1e-3)))
    return given if norm.op == "BatchNorm" else float(np.float32(given))


class Total:
    """One step's sum for one node. ``arrays`` has each device's variables by name."""

    #: The arrays that each slice gives.
    TERMS = 1

    def __init__(
        self, layout: Layout, number: int, arrays: Sequence[Mapping[str, NDArray]]
    ) -> None:
        self._layout, self._graph, self._number = layout, layout.program.graph, number
        self._node, self._arrays = self._graph.nodes[number], arrays
        self._terms: dict[int, list[tuple[int, list[NDArray]]]] = collections.defaultdict(list)
        self._found: dict[tuple[int, str], np.ndarray] = {}

    def gather(self, run: Slice, terms: Sequence[NDArray]) -> None:
        self._terms[run.device].append((run.rows, [term.copyto(mx.cpu()) for term in terms]))

    def settle(self, add_up: AddUp) -> None:
        """Join the terms, once all slices have given theirs."""
        raise NotImplementedError

    def restore(self) -> None:
        """Put the results in the variables again, after another step has used those."""
        for (device, name), values in self._found.items():
            self._arrays[device][name_of(self._number, name)][:] = values

    def _give(self, device: int, **results: np.ndarray) -> None:
        for name, values in results.items():
            self._found[device, name] = values
            self._arrays[device][name_of(self._number, name)][:] = values

    def _gathered(self, device: int) -> tuple[np.ndarray, np.ndarray]:
        """Each slice's rows, and its terms."""
        rows, terms = zip(*self._terms.pop(device))
        return np.array(rows), np.array([[each.asnumpy() for each in own] for own in terms], "f8")


class Count(Total):
    """What a loss with ``normalization="valid"`` divides by. The loss itself runs as a sum."""

    def settle(self, add_up: AddUp) -> None:
        counts = {device: self._gathered(device)[1].sum() for device in list(self._terms)}
        if self._layout.means_over[0] > self._layout.shares[0].rows:
            counts = dict.fromkeys(counts, add_up(sum(counts.values())))
        for device, count in counts.items():
            self._give(device, scale=np.array([self._scale(max(count, 1))]))

    def divide(self, gradients: Sequence[Mapping[str, NDArray]]) -> None:
        """Scale the weights' gradients, after a backward pass that has left the count out."""
        for (device, _), [scale] in self._found.items():
            for name in self._layout.program.requests.keys() & gradients[device].keys():
                array = gradients[device][name]
                mx.nd._internal._mul_scalar(array, float(scale), out=array)

    def _scale(self, count: float) -> float:
        """Rounded as the operator rounds it, so that even float64 gradients are stock's."""
        node, scale = self._node, np.float32(self._node.get("grad_scale", 1))
        if node.op == "MakeLoss":
            return float(scale) / count
        # As a sum, a softmax over maps divides by their size.
        maps = self._graph.shapes[self._number, 0][2:] if node.get("multi_output") else ()
        per_map = float(np.float32(1) / np.float32(math.prod(maps)))
        is_last = self._number == self._layout.program.divided_last
        return float(scale / np.float32(count)) / per_map * (1 if is_last else TINY)


class Statistics(Total):
    """A BatchNorm's mean and variance. Slices normalize with them as with moving statistics.

    The gradients of gamma and beta are then just the two sums that its input's gradient lacks.
    """

    TERMS = 2

    def __init__(
        self, layout: Layout, number: int, arrays: Sequence[Mapping[str, NDArray]]
    ) -> None:
        super().__init__(layout, number, arrays)
        self._names = self._graph.network.names_read(self._node)[1:]
        self._fixed = self._node.get("fix_gamma", True)
        devices = [share.device for share in layout.shares]
        #: The devices that share their statistics. Each weighs the same, as in SyncBatchNorm.
        self._groups = [devices] if self._node.is_synchronized else [[each] for each in devices]
        self._counts: dict[int, int] = {}

    def settle(self, add_up: AddUp) -> None:
        for group in self._groups:
            weights, terms = [], []
            for device in group:
                rows, own = self._gathered(device)
                self._counts[device] = rows.sum() * numbers_per_row(self._graph, self._node)
                weights.append(rows / rows.sum() / len(group))
                terms.append(own)
            share, (means, inverses) = np.concatenate(weights), np.concatenate(terms).swapaxes(0, 1)
            mean = share @ means
            # Each slice's moments are about its own mean, so that nothing cancels.
            with np.errstate(all="ignore"):
                variance = share @ (inverses**-2 + (means - mean) ** 2) - epsilon(self._node)
            for device in group:
                gamma, beta = (self._arrays[device][name].asnumpy() for name in self._names[:2])
                gamma = np.ones_like(gamma) if self._fixed else gamma
                self._give(device, gamma=gamma, beta=beta, mean=mean, variance=variance.clip(0))

    def differentiate(self, gradients: Sequence[dict[str, NDArray]]) -> None:
        """Once all later stages have run backward, and summed the stand-ins' ``gradients``."""
        for group in self._groups:
            sums = np.zeros((2, 1))
            for device in group:
                own = [gradients[device][name_of(self._number, each)] for each in NORM_ARRAYS[:2]]
                sums = sums + np.array([each.asnumpy() for each in own], "f8") / len(group)
                for name, term in list(zip(self._names, own))[bool(self._fixed) :]:
                    if name in gradients[device]:
                        gradients[device][name] += term
            for device in group:
                deviation = np.sqrt(self._found[device, "variance"] + epsilon(self._node))
                with np.errstate(all="ignore"):
                    slope, offset = (
                        -sums * self._found[device, "gamma"] / deviation / self._counts[device]
                    )
                self._give(device, slope=slope, offset=offset)

    def move(self, in_forward: bool) -> None:
        """Move the moving statistics, on the devices where stock does so in this pass."""
        momentum = float(np.float32(self._node.get("momentum", 0.9)))
        for device, count in self._counts.items():
            moving = [self._arrays[device][name] for name in self._names[2:]]
            cudnn = self._node.uses_cudnn(moving[0].context)
            if cudnn == in_forward:
                unbiased = count / max(count - 1, 1) if cudnn else 1
                found = self._found[device, "mean"], self._found[device, "variance"] * unbiased
                for array, new in zip(moving, found):
                    array[:] = array.asnumpy() * momentum + new * (1 - momentum)
