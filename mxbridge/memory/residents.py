"""Decides which bindings keep their executors on a set of devices."""

from __future__ import annotations

from collections import OrderedDict
from typing import Sequence

import mxnet as mx
from mxnet.executor import Executor

from ..slicing.binding import Binding
from . import gpu

# Without a limit, executors for other shapes stay while they come to this many numbers. Binding
# takes long beside a small step, and their private buffers count beside a large one.
_SPARE_ELEMENTS, _MOST_KEPT = 16 << 20, 64


class Residents:
    def __init__(self, devices: Sequence[mx.Context], limited: bool) -> None:
        self.devices, self._limited = devices, limited
        self.current: Binding | None = None
        #: The bindings that may hold executors, least recently used first, each with its cost.
        self._resident: OrderedDict[Binding, float] = OrderedDict()
        self._pools: list[Executor | None] = [None] * len(devices)
        self._pool_size = 0.0
        self._predicted = False

    def use(self, binding: Binding, cost: float, may_grow: bool = True) -> None:
        """Make room for a binding. Under a limit, ``cost`` is its part of the executors' room."""
        if binding is self.current:
            return
        if not self._limited:
            cost = self._share_pool(binding, may_grow)
        self.current, self._resident[binding] = binding, cost
        self._resident.move_to_end(binding)
        others = [each for each in self._resident if each is not binding]
        if not self._limited:
            others, cost = [each for each in others if not each.pinned], 0
        total, leaving = cost + sum(map(self._resident.__getitem__, others)), []
        while others and (total > 1 or len(others) > _MOST_KEPT):
            leaving.append(others.pop(0))
            total -= self._resident[leaving[-1]]
        self._release(leaving, wait=self._limited)

    def after_pass(self, is_train: bool) -> None:
        """Prediction leaves MKLDNN's layout in the weights, and training queues its undoing late.

        An update that came before that would convert all of them into temporary copies.
        """
        if is_train and self._predicted and self._limited and not gpu.is_gpu(self.devices[0]):
            mx.nd.waitall()
        self._predicted = not is_train

    def clear(self) -> None:
        self.current, self._pools, self._pool_size = None, [None] * len(self.devices), 0
        self._release(list(self._resident), wait=True)

    def _share_pool(self, binding: Binding, may_grow: bool) -> float:
        """As in stock, all executors use the same activations. A larger shape starts anew."""
        graph, rows = binding.graph, max(each.rows for each in binding.layout.rounds[0])
        size = graph.elements * rows / graph.rows
        if binding not in self._resident:
            if may_grow and size > self._pool_size:
                self.clear()
            binding.pools, self._pool_size = self._pools, max(size, self._pool_size)
        return size / _SPARE_ELEMENTS

    def _release(self, bindings: Sequence[Binding], wait: bool) -> None:
        freed = False
        for binding in bindings:
            del self._resident[binding]
            freed |= binding.release()
        for ctx in self.devices if freed and wait else ():
            gpu.empty_pool(ctx)
