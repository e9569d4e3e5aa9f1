"""Zeroes and adds many gradients in few calls, since a GPU waits whenever Python is busy."""

from __future__ import annotations

import collections
import functools
from typing import Iterable, Iterator, Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ..batch.prepared import PreparedCall
from .network import Node

# Many operators (clip, mean, gemm2...) ignore grad_req="add", or add garbage, without a word.
# These are tested to add to the gradients of their weights. In 1.6, BatchNorm fails too.
_TESTED = tuple(map(int, mx.__version__.split(".")[:2])) >= (1, 9)
_ADDERS = {"BatchNorm", "Convolution", "Embedding", "FullyConnected"} if _TESTED else set()
# The most arrays that multi_sgd_update takes.
_AT_ONCE = 60


def overwritten(nodes: Sequence[Node], readers: Iterable[Node]) -> set[str]:
    """The names of all that is read by an operator which can't be trusted to add a gradient."""
    return {
        nodes[entry[0]]["name"]
        for node in readers
        for entry in node["inputs"][: 1 if node["op"] in _ADDERS else None]
    }


class Gradients:
    """A fixed list of arrays, sorted once into groups that one operator call can take."""

    def __init__(self, arrays: Iterable[NDArray]) -> None:
        self.arrays = [array.as_nd_ndarray() for array in arrays]
        self._groups: dict[object, list[int]] = collections.defaultdict(list)
        self._others = []
        self._terms: Sequence[NDArray] = ()
        self._calls: list[PreparedCall] = []
        for place, array in enumerate(self.arrays):
            if array.stype == "default" and np.dtype(array.dtype).kind == "f":
                self._groups[array.context, array.dtype].append(place)
            else:
                self._others.append(place)

    @functools.cached_property
    def _zeroing(self) -> list[PreparedCall]:
        groups = [[self.arrays[place] for place in places] for places in self._groups.values()]
        return [PreparedCall("reset_arrays", each, [], num_arrays=len(each)) for each in groups]

    def zero(self) -> None:
        for call in self._zeroing:
            call()
        for place in self._others:
            # Assignment fails on sparse arrays.
            mx.nd.zeros_like(self.arrays[place], out=self.arrays[place])

    def wait(self) -> None:
        """Until each device has written its first gradient, which a backward pass reaches last."""
        for places in self._groups.values():
            self.arrays[places[0]].wait_to_read()

    def add(self, terms: Sequence[NDArray]) -> None:
        """Add to each array the term in its place. The same list again costs little."""
        if terms is not self._terms:
            self._terms, self._calls = terms, [self._adding(p, terms) for p in self._chunks()]
        for call in self._calls:
            call()
        for place in self._others:
            (self.arrays[place] + terms[place]).copyto(self.arrays[place])

    def _adding(self, places: list[int], terms: Sequence[NDArray]) -> PreparedCall:
        sums, count = [self.arrays[place] for place in places], len(places)
        pairs = [each for place in places for each in (self.arrays[place], terms[place])]
        # A step of SGD at a rate of -1 is a sum, and no other operator adds many arrays.
        rates = {"lrs": (-1,) * count, "wds": (0,) * count}
        return PreparedCall("multi_sgd_update", pairs, sums, **rates, num_weights=count)

    def _chunks(self) -> Iterator[list[int]]:
        for places in self._groups.values():
            yield from (places[at : at + _AT_ONCE] for at in range(0, len(places), _AT_ONCE))


def like(array: NDArray, ctx: mx.Context | None = None) -> NDArray:
    return mx.nd.zeros(array.shape, ctx or array.context, array.dtype, array.stype)
