"""The indices of a Gluon loader's batches, in an order that can be saved and repeated."""

from __future__ import annotations

import base64
import itertools
import zlib
from typing import Any, Iterator

import numpy as np
from mxnet.gluon.data import BatchSampler, RandomSampler, SequentialSampler

from ..samplers.base import SeededSampler
from .base import PassPlan, Length, check_order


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
        # A sampler that draws nothing leaves that generator as it is, so the count of passes is kept
        # with the sampler, or each new adapter's workers would repeat the last one's draws.
        shuffles = type(getattr(sampler, "_sampler", None)) is RandomSampler
        kept = {} if shuffles else getattr(sampler, "__dict__", {})
        self._laps: dict[str, int] = kept.setdefault("_mxbridge_laps", {"next": 0})
        self._draws = True
        self.batch_size = getattr(sampler, "batch_size", getattr(sampler, "_batch_size", None))
        if isinstance(sampler, (list, tuple)):
            self.batch_size = max(map(len, sampler), default=None)
        self.total_rows: int | None = None

    def plan_pass(self) -> PassPlan:
        plan: PassPlan = {"seed": self._seed, "number": self._laps["next"]}
        if self._draws:
            plan["numpy"] = _save_random_state()
        return plan

    def restore(self, plan: PassPlan) -> None:
        self._seed = plan["seed"]
        if "numpy" in plan:
            _load_random_state(plan["numpy"])

    def start(self, plan: PassPlan, skip: int) -> Iterator[Any]:
        self._laps["next"] = plan["number"] + 1
        return self._indices(plan, skip)

    def length(self) -> Length:
        try:
            return Length(len(self._sampler))
        except (TypeError, NotImplementedError):
            return Length()

    def identity(self) -> dict[str, Any]:
        return {"sampler": type(self._sampler).__name__}

    def disturbed(self) -> bool:
        return False

    def epochs(self) -> dict[str, int]:
        return {}

    def _indices(self, plan: PassPlan, skip: int) -> Iterator[Any]:
        batches = iter(self._sampler)
        first = list(itertools.islice(batches, 1))
        checksum = zlib.crc32(" ".join(str(index) for batch in first for index in batch).encode())
        check_order(type(self._sampler).__name__, plan, skip, checksum)
        return itertools.islice(itertools.chain(first, batches), skip, None)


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


def _load_random_state(state: dict[str, Any]) -> None:
    key = np.frombuffer(base64.b64decode(state["key"]), "<u4")
    position, has_gauss, gauss = state["rest"]
    np.random.set_state(("MT19937", key, position, has_gauss, gauss))
