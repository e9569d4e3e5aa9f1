"""The indices of a Gluon loader's batches, in an order that can be saved and repeated."""

from __future__ import annotations

import base64
import itertools
import zlib
from typing import Any, Iterator

import numpy as np
from mxnet.gluon.data import BatchSampler, RandomSampler, SequentialSampler

from ..checks import whole
from ..samplers.base import SeededSampler
from .base import Length, PassPlan, check_order, len_of, too_short
from .inspection import EpochsSet


def order_of(sampler: Any) -> Order:
    if isinstance(sampler, SeededSampler) and type(sampler).__iter__ is SeededSampler.__iter__:
        return SeededOrder(sampler)
    return StockOrder(sampler) if type(sampler) is BatchSampler else Order(sampler)


class Order:
    """Any batch sampler. It repeats a pass if its only randomness is NumPy's global generator."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        # Taken from the global generator without a draw, which would change the loader's order.
        self._seed = zlib.crc32(repr(_save_random_state()).encode())
        self._number = 0
        self._epochs_set = EpochsSet()
        self._draws = True
        self.batch_size = getattr(sampler, "batch_size", getattr(sampler, "_batch_size", None))
        if isinstance(sampler, (list, tuple)):
            self.batch_size = max(map(len, sampler), default=None)
        self.total_rows: int | None = None

    def plan_pass(self) -> PassPlan:
        plan: PassPlan = {"seed": self._seed, "number": self._number}
        if self._draws:
            plan["numpy"] = _save_random_state()
        return plan

    def check(self, plan: PassPlan, skip: int) -> None:
        whole("seed", plan["seed"], 0)
        whole("number", plan["number"], 0)
        if self._draws or "numpy" in plan:
            _load_random_state(plan["numpy"], np.random.RandomState(0))

    def restore(self, plan: PassPlan) -> None:
        self._seed = plan["seed"]
        if "numpy" in plan:
            _load_random_state(plan["numpy"], np.random)

    def start(self, plan: PassPlan, skip: int) -> Iterator[Any]:
        self._number = plan["number"] + 1
        self._epochs_set = EpochsSet(self._sampler, getattr(self._sampler, "_sampler", None))
        return self._indices(plan, skip)

    def length(self) -> Length:
        return Length(len_of(self._sampler))

    def identity(self) -> dict[str, Any]:
        return {"sampler": type(self._sampler).__name__}

    def disturbed(self) -> bool:
        return self._epochs_set.changed()

    def epochs(self) -> dict[str, int]:
        return {}

    def use_up_seed(self) -> None:
        """Make the next order's seed another, although nothing may draw in this process.

        A draw would change every later shuffle. So this changes the generator's spare normal
        value, which is stale or else changes in its last bit, and which ``np.random.seed`` clears.
        """
        state: Any = np.random.get_state()
        *rest, has_spare, spare = state
        np.random.set_state(
            (*rest, has_spare, np.nextafter(spare, np.inf) if has_spare else spare + 1)
        )

    def _indices(self, plan: PassPlan, skip: int) -> Iterator[Any]:
        batches = iter(self._sampler)
        first = list(itertools.islice(batches, 1))
        checksum = zlib.crc32(" ".join(str(index) for batch in first for index in batch).encode())
        check_order(type(self._sampler).__name__, plan, skip, checksum)
        batches = itertools.chain(first, batches)
        if sum(1 for _ in itertools.islice(batches, skip)) < skip:
            raise too_short("DataLoader", skip)
        return batches


class StockOrder(Order):
    """Gluon's BatchSampler, with the indices of its two usual samplers cut a batch at a time."""

    def __init__(self, sampler: Any) -> None:
        super().__init__(sampler)
        self._inner = sampler._sampler
        self._draws = type(self._inner) is not SequentialSampler
        if (
            type(self._inner) in (RandomSampler, SequentialSampler)
            and sampler._last_batch == "keep"
        ):
            self.total_rows = len(self._inner)

    def plan_pass(self) -> PassPlan:
        return {**super().plan_pass(), "rollover": [int(index) for index in self._sampler._prev]}

    def check(self, plan: PassPlan, skip: int) -> None:
        super().check(plan, skip)
        kept = [whole("rollover", index, 0) for index in plan["rollover"]]
        if type(self._inner) in (RandomSampler, SequentialSampler):
            rows, size = len(self._inner) + len(kept), self._sampler._batch_size
            if skip > (-(-rows // size) if self._sampler._last_batch == "keep" else rows // size):
                raise too_short("DataLoader", skip)

    def restore(self, plan: PassPlan) -> None:
        super().restore(plan)
        self._sampler._prev = list(plan["rollover"])

    def length(self) -> Length:
        batches = super().length().batches
        if batches is not None and self._sampler._last_batch == "keep":
            return Length.of(len(self._inner), self._sampler._batch_size)
        return Length(batches, self._sampler._batch_size)

    def identity(self) -> dict[str, Any]:
        return {
            "sampler": type(self._inner).__name__,
            "sampler last_batch": self._sampler._last_batch,
        }

    def _indices(self, plan: PassPlan, skip: int) -> Iterator[Any]:
        policy, size = self._sampler._last_batch, self._sampler._batch_size
        order: Any
        if policy in ("keep", "discard") and type(self._inner) is RandomSampler:
            order = np.arange(len(self._inner))
            np.random.shuffle(order)
        elif policy in ("keep", "discard") and type(self._inner) is SequentialSampler:
            first = getattr(self._inner, "_start", 0)
            order = range(first, first + len(self._inner))
        else:
            return super()._indices(plan, skip)
        stop = len(order) - (len(order) % size if policy == "discard" else 0)
        return (order[start : start + size] for start in range(skip * size, stop, size))


class _Epoch(int):
    """An epoch that an adapter set, which the same number set by the user is not."""


class SeededOrder(Order):
    """EpochSampler and BucketSampler."""

    _next_epoch: _Epoch | None = None

    def plan_pass(self) -> PassPlan:
        return {"seed": int(self._sampler.seed), "number": int(self._sampler.epoch)}

    def check(self, plan: PassPlan, skip: int) -> None:
        whole("seed", plan["seed"], 0)
        whole("number", plan["number"], 0)
        if skip > len(self._sampler):
            raise too_short("DataLoader", skip)

    def use_up_seed(self) -> None:
        """The sampler counts its own epochs."""

    def restore(self, plan: PassPlan) -> None:
        self._sampler.epoch = plan["number"]

    def disturbed(self) -> bool:
        epoch, expected = self._sampler.epoch, self._next_epoch
        return expected is not None and (type(epoch) is not _Epoch or epoch != expected)

    def length(self) -> Length:
        sizes = self._sampler.sizes()
        known = sizes is not None and len(sizes)
        return Length(len(self._sampler), int(sizes[-1]) if known else None)

    def identity(self) -> dict[str, Any]:
        # The sampler states the rows of a whole step, which is what a job of another size keeps.
        own = self._sampler.identity()
        name = own.pop("sampler")
        return {"sampler": name, **{f"sampler {key}": own[key] for key in own}, "batch_size": None}

    def epochs(self) -> dict[str, int]:
        if self._next_epoch is None or not self._sampler.shuffle:
            return {}
        return {repr(self._sampler.identity()): self._next_epoch - 1}

    def move_past(self, plan: PassPlan) -> None:
        self._sampler.epoch = self._next_epoch = _Epoch(plan["number"] + 1)

    def _indices(self, plan: PassPlan, skip: int) -> Iterator[Any]:
        self.move_past(plan)
        return iter(self._sampler.batches(plan["number"], skip))


def _save_random_state() -> dict[str, Any]:
    state: Any = np.random.get_state()
    key = base64.b64encode(state[1].astype("<u4").tobytes()).decode()
    return {"key": key, "rest": [int(state[2]), int(state[3]), float(state[4])]}


def _load_random_state(state: dict[str, Any], generator: Any) -> None:
    key = np.frombuffer(base64.b64decode(state["key"]), "<u4")
    position, has_gauss, gauss = state["rest"]
    if len(key) != 624 or whole("position", position, 0) > 624:
        raise ValueError("NumPy's random state is incomplete.")
    generator.set_state(("MT19937", key, position, has_gauss, gauss))
