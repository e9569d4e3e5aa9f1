"""Accounts for each device's memory, over all the models of the process that share a limit."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import os
import threading
import weakref
from typing import Any, Hashable, NamedTuple, Sequence

import mxnet as mx
import numpy as np

from ..batch import host
from ..slicing import gpu
from ..slicing.binding import Binding, Replica, Workspace
from ..slicing.layout import Layout
from ..slicing.step import Step
from .report import Need
from .sizes import host_bytes, parse_size, show_size
from .trial import Reading, footprint
from .updates import Updates, Weight

# Of the free memory, what "auto" takes. The rest of a GPU's is for CUDA's libraries. The rest of
# the host's is for batches, the arrays between stages, threads and MKLDNN.
_GPU_SHARE, _HOST_SHARE = 0.9, 0.4
# On a GPU, for small arrays that no trial makes, such as a metric's.
_SUNDRIES = 2 << 20
# Weights of up to these bytes are allocated even under a smaller limit.
_HARMLESS = 256 << 20
# Without a limit, executors for other shapes stay while their footprints come to these bytes.
# Binding takes long beside a small step, and private buffers count beside a large one.
_SPARE_BYTES, _MOST_SPARE = 64 << 20, 64


class Plan(NamedTuple):
    """A layout, with each device's bytes for executors and for the arrays between stages."""

    layout: Layout
    readings: Sequence[Reading]
    keeps: Sequence[int]
    #: It leaves other accounts their parts of the limit.
    fair: bool = True

    @property
    def host_bytes(self) -> int:
        devices = range(len(self.layout.shares))
        return sum(max(0, self.layout.kept_bytes(each) - self.keeps[each]) for each in devices)

    def bytes_on(self, device: int) -> int:
        return self.readings[device].own + self.keeps[device]

    def for_layout(self, layout: Layout) -> Plan:
        """For slices that are no larger. Each size of slice has private buffers of its own."""
        readings = list(self.readings)
        for device, reading in enumerate(readings[: len(layout.shares)]):
            new, old = (sum(each.sizes_on(device)) for each in (layout, self.layout))
            more = reading.private * max(0, new - old) // old
            readings[device] = reading._replace(
                own=reading.own + more, private=reading.private + more
            )
        return self._replace(layout=layout, readings=readings)


class _Resident(NamedTuple):
    binding: Binding
    plan: Plan
    #: Its executors go when their owner does.
    owner: weakref.ref[Any]
    #: It is for a module's bound shapes, which keep their executors unless there is a limit.
    pinned: bool


class Ledger:
    """One device under one limit."""

    def __init__(self, ctx: mx.Context, asked: float | str, sharers: int) -> None:
        self.ctx, self._asked, self._sharers = ctx, asked, sharers
        self.accounts: weakref.WeakSet[Account] = weakref.WeakSet()
        #: The temporary space that the steps so far have left on a GPU.
        self.temporary = 0
        self.limit: float = math.inf if asked == "auto" else parse_size(asked, self._capacity())

    @property
    def overhead(self) -> int:
        return self.temporary + _SUNDRIES * gpu.is_gpu(self.ctx)

    def refresh(self) -> None:
        """Lower an ``"auto"`` limit to what is free now, with what the accounts hold already."""
        if self._asked == "auto" and gpu.is_gpu(self.ctx):
            gpu.empty_pool(self.ctx)
            own = self.temporary + sum(each.allocated(self.ctx) for each in self.accounts)
            self.limit = min(self.limit, own + int(_GPU_SHARE * gpu.free_bytes(self.ctx)))
        elif self.limit == math.inf:
            if (free := host_bytes()) == math.inf:
                raise ValueError(
                    "A limit of 'auto' reads Linux's /proc. Give a size, such as 6GiB."
                )
            self.limit = int(_HOST_SHARE * free / self._sharers)

    def free(self) -> float:
        """What the limit leaves for the executors of all accounts."""
        fixed = sum(each.fixed(self.ctx).total for each in self.accounts)
        recorded = sum(sum(each.recorded.values()) for each in self.accounts)
        return self.limit - fixed - recorded - self.overhead

    def room(self, account: Account, fair: bool) -> float:
        """What one account may take now. ``fair`` leaves the others what they would like, up to
        equal parts, so that a chain of modules can hold its activations side by side."""
        free, others = self.free(), [each for each in self.accounts if each is not account]
        level = free
        for left, wish in reversed(list(enumerate(sorted(o.wish for o in others)[::-1], 2))):
            level -= min(wish, level / left) * fair
        return min(level, free - sum(each.held[self.ctx] for each in others if each.is_busy))

    def _capacity(self) -> int:
        if "%" not in str(self._asked):
            return 0
        if gpu.is_gpu(self.ctx):
            return int(mx.context.gpu_memory_info(self.ctx.device_id)[1])
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // self._sharers


_LEDGERS: weakref.WeakValueDictionary[Hashable, Ledger] = weakref.WeakValueDictionary()


class Account:
    """One set of weights, and the executors on it. Buckets and shared modules use the same.

    ``alone`` keeps it apart from the process's other accounts.
    """

    #: Goes up whenever any account's needs grow, after which plans are checked again.
    version = 0

    def __init__(
        self, devices: Sequence[mx.Context], memory_limit: float | str | None, alone: bool = False
    ) -> None:
        self.devices, self.memory_limit = devices, memory_limit
        self._alone = alone
        self.ledgers: dict[mx.Context, Ledger] = {}
        self._updates = Updates()
        self._weights: dict[str, Weight] = {}
        self._fixed: dict[mx.Context, Need] = {}
        #: Its weights and gradients exist already.
        self.is_allocated = False
        #: About the bytes of a device's whole share.
        self.wish = 0
        #: The slice sizes that trials have led to. A resumed job is given those that it had.
        self.slices: dict[str, list[int]] = {}
        #: The kinds of plan that have been logged.
        self.announced: set[Hashable] = set()
        #: Bytes that a Gluon loop holds on each device until its next backward pass.
        self.recorded: dict[object, float] = {}
        #: The bytes that whole shares must leave for other buckets' slices. Taking turns with
        #: those would cost more than running in slices too.
        self.sliced = 0
        self._residents: collections.OrderedDict[Hashable, _Resident]
        self._empty()

    @functools.cached_property
    def steps(self) -> weakref.WeakKeyDictionary[Step, Plan]:
        """Made at first use, so that a module can be pickled until it is bound."""
        return weakref.WeakKeyDictionary()

    @property
    def updates(self) -> Updates:
        return self._updates

    @updates.setter
    def updates(self, updates: Updates) -> None:
        self._updates, self._fixed = updates, {}
        Account.version += 1

    @property
    def limit(self) -> float:
        return min((ledger.limit for ledger in self.ledgers.values()), default=math.inf)

    @property
    def is_busy(self) -> bool:
        return any(step.pending for step in self.steps)

    @property
    def is_sole(self) -> bool:
        """Whether no other account, and no step of its own, may have taken some of its room."""
        shared = any(len(ledger.accounts) > 1 for ledger in self.ledgers.values())
        return not (shared or self.is_busy)

    def declare(self, weights: Sequence[Weight], wish: int) -> None:
        """Enter a graph's needs. The account joins its devices' ledgers with its first graph."""
        if self.memory_limit is None:
            return
        for ctx in set(self.devices) - set(self.ledgers):
            if gpu.is_gpu(ctx) and os.environ.get("MXNET_GPU_MEM_POOL_TYPE") == "Unpooled":
                raise ValueError(
                    "A memory limit reads a trial's peak from MXNet's pool. Unset "
                    "MXNET_GPU_MEM_POOL_TYPE, or set it to Naive or Round."
                )
            fresh = Ledger(ctx, self.memory_limit, len(set(self.devices)))
            key = ctx, fresh.limit if "%" not in str(self.memory_limit) else self.memory_limit
            self.ledgers[ctx] = fresh if self._alone else _LEDGERS.setdefault(key, fresh)
            self.ledgers[ctx].accounts.add(self)
        before = dict(self._weights), self.wish
        # A predictor may share the weights that another module trains.
        self._weights.update(
            (each.name, each) for each in weights if each.trained or each.name not in self._weights
        )
        self.wish = max(self.wish, wish)
        if before != (self._weights, self.wish):
            self.updates = self._updates

    def declare_only(self, weights: Sequence[Weight]) -> None:
        """Replace the weights that were declared, since their models may be gone."""
        self._weights = {weight.name: weight for weight in weights}
        self.updates = self._updates

    def fixed(self, ctx: mx.Context) -> Need:
        """What a device needs before any executor."""
        if ctx not in self._fixed:
            weights, copies = list(self._weights.values()), self.devices.count(ctx)
            own = sum(gpu.taken(each.size, ctx) for each in weights) * copies
            gradients = sum(gpu.taken(each.size, ctx) for each in weights if each.trained) * copies
            slack = self.limit / 50 if self.limit < math.inf and not self._alone else 0
            costs = self._updates.costs(weights, self._updates.devices or self.devices, ctx, slack)
            self._fixed[ctx] = Need(ctx, 0, own, gradients, *costs, 0, 0)
        return self._fixed[ctx]

    def check_weights(self) -> None:
        """Before they are allocated. Small ones go on to a trial, which finds the least limit."""
        for ctx, ledger in self.ledgers.items():
            if (size := self.fixed(ctx).total) > max(ledger.limit, _HARMLESS):
                raise MemoryError(
                    f"A memory limit of {show_size(ledger.limit)} is too small: the weights and "
                    f"their gradients alone take {show_size(size)} on {ctx}. Raise the limit, or "
                    "shrink the model."
                )

    def allocated(self, ctx: mx.Context) -> float:
        need = self.fixed(ctx)
        updates = (need.optimizer_state + need.kvstore) * self._updates.begun
        return (need.parameters + need.gradients) * self.is_allocated + updates + self.held[ctx]

    def room(self, device: int, fair: bool = True, whole: bool = False) -> float:
        """The bytes for one more step's executors. ``whole`` ones keep all their activations."""
        pending = [plan for step, plan in self.steps.items() if step.pending and plan.layout.keeps]
        held = sum(plan.bytes_on(device) for plan in pending if device < len(plan.layout.shares))
        return self._room(device, fair) - held - whole * self.sliced

    def _room(self, device: int, fair: bool) -> float:
        ctx = self.devices[device]
        return self.ledgers[ctx].room(self, fair) / self.devices.count(ctx)

    def misfit(self, layout: Layout, device: int) -> float:
        """The part of a layout's activations that wouldn't fit in the arrays that are there."""
        wanted, there = footprint(layout, device), self._arrays_for(layout, device)
        larger = wanted > np.pad(there, (0, len(wanted)))[: len(wanted)]
        return float(wanted[larger].sum() / max(1, wanted.sum()))

    def _arrays_for(self, layout: Layout, device: int) -> np.ndarray:
        """The footprint of what is bound. Under a limit, only of what has all the same arrays.

        Prediction has fewer than any training that is cut in the same way.
        """
        alike = 0 if not self.ledgers else None if layout.program.requests else 2
        own = [(kind, each) for (at, kind), each in self._footprints.items() if at == device]
        return _largest([each for kind, each in own if kind[:alike] == layout.kind[:alike]])

    def binding(
        self, plan: Plan, replicas: Sequence[Replica], owner: object, pinned: bool
    ) -> Binding:
        """The plan's executors, bound if need be."""
        layout, lane = plan.layout, 0
        taken = [step.binding.lane for step in self.steps if step.pending]
        while lane in taken:  # Another step's activations are waiting there.
            lane += 1
        lane *= any(stage.keeps for stage in layout.program.stages) if lane else 0
        if not layout.direct and next(reversed(self._residents), None) != (layout, lane):
            host.return_freed_memory()  # The last step's outputs had other sizes.
        found = self._residents.get((layout, lane))
        if found and (found.binding.thread == threading.get_ident() or not layout.program.draws):
            self._residents.move_to_end((layout, lane))
            return found.binding
        for key in [key for key, each in self._residents.items() if each.owner() is None]:
            self._release(key)
        self._make_room(plan, lane)
        self.workspace.room |= collections.Counter(dict(zip(self.devices, plan.keeps)))
        binding = Binding(layout, replicas, self.workspace, lane)
        self._residents[layout, lane] = _Resident(binding, plan, weakref.ref(owner), pinned)
        return binding

    def clear(self) -> None:
        """Free all executors, apart from those of a step that awaits its backward pass."""
        had = bool(self._footprints)
        for step in self.steps:
            step.vacate()
        self._empty()
        for ctx in set(self.devices) if had else ():
            gpu.empty_pool(ctx)

    def clear_others(self, size: float) -> None:
        """Free idle accounts' executors, where ``size`` more bytes wouldn't fit beside them."""
        for ctx, ledger in self.ledgers.items():
            for other in [
                each for each in ledger.accounts if each is not self and not each.is_busy
            ]:
                if size + sum(each.held[ctx] for each in ledger.accounts) > ledger.free():
                    other.clear()

    def _empty(self) -> None:
        self.workspace, self._residents = Workspace(), collections.OrderedDict()
        self.held: dict[mx.Context, float] = collections.defaultdict(float)
        self._footprints: dict[tuple[int, tuple[int, ...]], np.ndarray] = {}

    def _make_room(self, plan: Plan, lane: int) -> None:
        layout, busy, count = plan.layout, range(len(plan.layout.shares)), len(self._residents)
        if layout.keeps or not self.ledgers:
            self._trim(layout, not lane and max(self.misfit(layout, d) for d in busy) > 0.1)
        if self.ledgers:
            self._evict(plan, [1 if lane else self.misfit(layout, device) for device in busy])
            for ctx in self.ledgers if len(self._residents) < count else ():
                gpu.empty_pool(ctx)
            added = [
                self._growth(plan, device, self.misfit(layout, device) + lane) for device in busy
            ]
            self.clear_others(max(added))
            for device, size in enumerate(added):
                ledger = self.ledgers[self.devices[device]]
                self.held[ledger.ctx] += size
                ledger.temporary = max(ledger.temporary, plan.readings[device].lasting)
        for device in busy:
            old = self._footprints.get((device, layout.kind), ())
            self._footprints[device, layout.kind] = _largest([old, footprint(layout, device)])

    def _growth(self, plan: Plan, device: int, misfit: float) -> float:
        _, own, private, *_ = plan.readings[device]
        keeps = max(0, plan.keeps[device] - self.workspace.room[self.devices[device]])
        return private + keeps + (own - private) * min(misfit, 1)

    def _evict(self, plan: Plan, misfits: Sequence[float]) -> None:
        """Free the least recently used executors, or all and their arrays, until the plan fits."""
        rooms = [self._room(device, plan.fair) for device in range(len(misfits))]

        def fits() -> bool:
            growth = [self._growth(plan, *each) for each in enumerate(misfits)]
            return all(self.held[c] + g <= r for c, g, r in zip(self.devices, growth, rooms))

        while self._residents and not fits():
            self._release(next(iter(self._residents)))
        if not fits():
            self.clear()

    def _release(self, key: Hashable) -> None:
        binding, plan, *_ = self._residents.pop(key)
        for step in self.steps if self.ledgers else ():
            step.vacate(binding)
        for share in plan.layout.shares:
            self.held[self.devices[share.device]] -= plan.readings[share.device].private

    def _trim(self, layout: Layout, misfits: bool) -> None:
        """As in stock, all executors use the same activations. A larger shape starts anew."""
        there = _largest([each for (device, _), each in self._footprints.items() if not device])
        if misfits and footprint(layout, 0).sum() > there.sum():
            self.clear()
        spare = [(key, each.plan) for key, each in self._residents.items() if not each.pinned]
        total = 0
        for count, (key, plan) in enumerate(reversed(spare)):
            total += plan.readings[0].footprint
            if total > _SPARE_BYTES or count >= _MOST_SPARE:
                self._release(key)


def _largest(footprints: Sequence[Any]) -> np.ndarray:
    """The arrays that would do for each of these footprints."""
    return np.array([max(each) for each in itertools.zip_longest(*footprints, fillvalue=0)])
