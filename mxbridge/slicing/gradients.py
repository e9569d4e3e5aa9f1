"""Zeroes and adds many gradients in few calls, since a GPU waits whenever Python is busy."""

from __future__ import annotations

import collections
import functools
from typing import Callable, Iterable, Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..batch.prepared import PreparedCall
from .network import Network

# Many operators (clip, mean, gemm2...) ignore grad_req="add", or add garbage, without a word.
# These are tested to add to the gradients of their weights. In 1.6, BatchNorm fails too.
CAN_ADD = tuple(map(int, mx.__version__.split(".")[:2])) >= (1, 9)
_ADDERS = {"BatchNorm", "Convolution", "Embedding", "FullyConnected"}
# The most arrays that multi_sgd_update takes.
_AT_ONCE = 60


def overwritten(network: Network, readers: Iterable[int]) -> set[str]:
    """The names of all that is read by an operator which can't be trusted to add a gradient."""
    nodes = [network.nodes[number] for number in readers]
    return {name for n in nodes for name in network.names_read(n)[: 1 if n.op in _ADDERS else None]}


class Gradients:
    """A fixed list of arrays, sorted once into groups that one operator call can take."""

    def __init__(self, arrays: Iterable[NDArray]) -> None:
        self._arrays = list(arrays)
        self._groups: dict[object, list[int]] = collections.defaultdict(list)
        self._others = []
        for place, array in enumerate(self._arrays):
            if array.stype == "default" and np.dtype(array.dtype).kind == "f":
                self._groups[array.context, array.dtype].append(place)
            else:
                self._others.append(place)

    @functools.cached_property
    def _zeroing(self) -> list[PreparedCall]:
        groups = [[self._arrays[place] for place in places] for places in self._groups.values()]
        return [PreparedCall("reset_arrays", each, [], num_arrays=len(each)) for each in groups]

    def zero(self) -> None:
        for call in self._zeroing:
            call()
        for place in self._others:
            # Assignment fails on sparse arrays.
            mx.nd.zeros_like(self._arrays[place], out=self._arrays[place])

    def adding(
        self, terms: Sequence[NDArray], masters: Sequence[NDArray | None]
    ) -> list[Callable[[], object]]:
        """Calls that add each term to its array. A float16 sum is kept in its float32 master."""
        calls: list[Callable[[], object]] = []
        for group in self._groups.values():
            for places in (group[at : at + _AT_ONCE] for at in range(0, len(group), _AT_ONCE)):
                sums, count = [self._arrays[place] for place in places], len(places)
                given = [own[place] for place in places for own in (self._arrays, terms, masters)]
                given = [array for array in given if array is not None]
                # A step of SGD at a rate of -1 is a sum, and no other operator adds many arrays.
                op = "multi_sgd_update" if len(given) == 2 * count else "multi_mp_sgd_update"
                rates = {"lrs": (-1,) * count, "wds": (0,) * count}
                calls.append(PreparedCall(op, given, sums, **rates, num_weights=count))
        calls += [functools.partial(_add, self._arrays[at], terms[at]) for at in self._others]
        return calls


def _add(total: NDArray, term: NDArray) -> None:
    (total + term).copyto(total)


def like(array: NDArray) -> NDArray:
    return mx.nd.zeros(array.shape, array.context, array.dtype, array.stype)
