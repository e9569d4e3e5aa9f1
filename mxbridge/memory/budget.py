"""A limit on each device, and the models that have to stay within it together."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Sequence

import mxnet as mx

from . import gpu
from .residents import Residents
from .sizes import parse_size
from .updates import Updates

# The rest of a GPU's free memory is for what CUDA's libraries take for themselves.
_AUTO_SHARE = 0.9


@dataclass(eq=False)
class Account:
    """One set of weights. A module's buckets, and modules that share it, all use the same."""

    updates: Updates = field(default_factory=Updates)
    #: For each device, the most that any of those has needed besides executors, and has taken.
    needed: dict[mx.Context, int] = field(default_factory=dict)
    taken: dict[mx.Context, int] = field(default_factory=dict)
    #: The slice sizes that trials have led to. A resumed job is given those that it had.
    slices: dict[str, list[int]] = field(default_factory=dict)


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
        self.residents = Residents(devices, memory_limit is not None)
        #: What trials have left on each GPU for good.
        self.kept: dict[mx.Context, int] = {}
        #: Goes up whenever less is left for executors, which outdates all slice sizes.
        self.version = 0
        self._accounts: list[weakref.ref[Account]] = []

    def book(self, account: Account, ctx: mx.Context, needed: int, taken: int) -> int:
        """Note what a model needs besides executors. The answer is what all need beyond that."""
        self._accounts = [each for each in self._accounts if each() not in (None, account)]
        self._accounts.append(weakref.ref(account))
        if needed > account.needed.get(ctx, 0):
            account.needed[ctx] = needed
            self.version += 1
        account.taken[ctx] = max(taken, account.taken.get(ctx, 0))
        return sum(each.needed.get(ctx, 0) for each in self._alive()) - needed

    def refresh(self) -> int | None:
        """Free all executors, and give the limit."""
        self.residents.clear()
        if self.asked == "auto":
            self.limit = min(map(self._available, self.devices))
        return self.limit

    def _available(self, ctx: mx.Context) -> int:
        gpu.empty_pool(ctx)
        own = sum(each.taken.get(ctx, 0) for each in self._alive()) + self.kept.get(ctx, 0)
        return own + int(_AUTO_SHARE * gpu.free_bytes(ctx))

    def _alive(self) -> list[Account]:
        return [account for each in self._accounts if (account := each()) is not None]
