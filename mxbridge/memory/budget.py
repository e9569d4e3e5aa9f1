"""The memory that a module, or all the buckets of one, may keep in executors."""

from __future__ import annotations

from collections import OrderedDict
from typing import Sequence

import mxnet as mx
from mxnet.executor import Executor

from ..slicing.binding import Binding
from . import gpu
from .sizes import parse_size
from .updates import Updates

# Without a limit, executors for other shapes stay while they come to this many numbers. Binding
# takes long beside a small step, and their private buffers count beside a large one.
_SPARE_ELEMENTS, _MOST_KEPT = 16 << 20, 64
# The rest of a GPU's free memory is for what CUDA's libraries take for themselves.
_AUTO_SHARE = 0.9


class Budget:
    def __init__(self, devices: Sequence[mx.Context], memory_limit: float | str | None) -> None:
        self.devices, self.asked = devices, memory_limit
        if memory_limit == "auto" and not all(map(gpu.is_gpu, devices)):
            raise ValueError(
                f"memory_limit='auto' reads what GPUs have free, but the devices are {devices}. "
                "Give a size, such as '6GiB'."
            )
        #: Bytes per device. For "auto", as :meth:`refresh` last found them.
        self.limit = None if memory_limit in (None, "auto") else parse_size(memory_limit)
        self.updates = Updates()
        #: What trials have left on each GPU for good.
        self.kept: dict[mx.Context, int] = {}
        #: The slice sizes that trials have led to. A resumed job is given those that it had.
        self.slices: dict[str, list[int]] = {}
        self.current: Binding | None = None
        #: The bindings that may hold executors, least recently used first, each with its cost.
        self._resident: OrderedDict[Binding, float] = OrderedDict()
        self._pools: list[Executor | None] = [None] * len(devices)
        self._pool_size = 0.0
        self._predicted = False

    def refresh(self, held: Sequence[int]) -> int | None:
        """Free all executors, and give the limit. ``held`` is what the job has on each device."""
        self.clear()
        if self.asked == "auto":
            for ctx in self.devices:
                gpu.empty_pool(ctx)
            own = [size + self.kept.get(ctx, 0) for size, ctx in zip(held, self.devices)]
            free = [int(_AUTO_SHARE * gpu.free_bytes(ctx)) for ctx in self.devices]
            self.limit = min(map(sum, zip(own, free)))
        return self.limit

    def use(self, binding: Binding, cost: float, may_grow: bool = True) -> None:
        """Make room for a binding. Under a limit, ``cost`` is its part of the executors' room."""
        if binding is self.current:
            return
        if self.asked is None:
            cost = self._share_pool(binding, may_grow)
        self.current, self._resident[binding] = binding, cost
        self._resident.move_to_end(binding)
        others = [each for each in self._resident if each is not binding]
        if self.asked is None:
            others, cost = [each for each in others if not each.pinned], 0
        total, leaving = cost + sum(map(self._resident.__getitem__, others)), []
        while others and (total > 1 or len(others) > _MOST_KEPT):
            leaving.append(others.pop(0))
            total -= self._resident[leaving[-1]]
        self._release(leaving, wait=self.asked is not None)

    def after_pass(self, is_train: bool) -> None:
        """Prediction leaves MKLDNN's layout in the weights, and training queues its undoing late.

        An update that came before that would convert all of them into temporary copies.
        """
        if is_train and self._predicted and self.asked and not gpu.is_gpu(self.devices[0]):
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
