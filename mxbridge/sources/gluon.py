"""A Gluon DataLoader, taken apart: we run its sampler, its dataset and its batchify function."""

from __future__ import annotations

import base64
import dataclasses
import functools
import itertools
import os
import zlib
from typing import Any, Iterable, Iterator

import numpy as np
from mxnet.gluon.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler
from mxnet.recordio import MXRecordIO

from ..batch.record import Batch, unpack
from ..checks import whole
from ..fetch import stock_pool
from ..fetch.fetcher import Fetcher
from ..fetch.workers import Workers
from ..samplers import SeededSampler
from .base import Description, Length, PassPlan, Source, check_order, len_of, other_order, too_short
from .inspection import holds_record_reader, kind_of, lock_on

#: The samples of each batch of a pass.
Indices = Iterator[Iterable[int]]
_LOOP = "__iter__", "_prefetch_iter", "refresh"
# A sampler that returns one of these iterators has drawn its whole pass already.
_LISTED: tuple[type, ...] = type(iter([])), type(iter(()))


def is_stock_loader(loader: Any) -> bool:
    """Whether the loader's batches follow from its parts, as they do unless a subclass steps in."""
    own = [getattr(type(loader), name, None) for name in _LOOP]
    stock = isinstance(loader, DataLoader) and own == [getattr(DataLoader, n, None) for n in _LOOP]
    # Our workers hand over their batches as file descriptors.
    return stock and (os.name == "posix" or not loader._num_workers)


class GluonSource(Source):
    def __init__(self, loader: DataLoader) -> None:
        self._loader, sampler = loader, loader._batch_sampler
        seeded = getattr(type(sampler), "__iter__", None) is SeededSampler.__iter__
        self._order = SeededOrder(sampler) if seeded else SamplerOrder(sampler)
        #: The description, apart from what the order adds. Each pass renews it.
        self._loading = Description("DataLoader", seeks=True, background=loader._num_workers > 0)
        self._workers: Workers | None = None
        stock_pool.keep_endable(loader, self)

    @property
    def description(self) -> Description:
        sampler = self._loader._batch_sampler
        own = self._loading._replace(
            identity={"samples": len_of(self._loader._dataset)},
            bucket_keys=getattr(sampler, "bucket_keys", None),
            lockstep=getattr(sampler, "num_parts", 1) > 1,
        )
        return self._order.describe(own)

    def plan(self) -> PassPlan:
        return self._order.plan()

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        self._order.check(plan, skip)
        return self._batches(plan, skip)

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()

    def _batches(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        loader = self._loader
        # Planned for each pass, since a dataset's arrays may be replaced between epochs.
        fetcher = Fetcher(loader._dataset, loader._batchify_fn)
        begun = stock_pool.take_begun_pass(loader)
        takes_begun = begun is not None and not skip
        self._loading = self._loading._replace(
            path="ordinary" if takes_begun else fetcher.path,
            reason="auto_reload=True had begun this pass" if takes_begun else fetcher.reason,
            batch_major=fetcher.stacks,
            steady=fetcher.stacks,
            background=takes_begun or (loader._num_workers > 0 and not fetcher.quick),
        )
        if begun is not None and takes_begun:
            plan["begun"] = True
            yield from map(unpack, begun)
            return
        if skip and plan.get("begun"):  # That order was drawn before any state could be saved.
            raise other_order("DataLoader with auto_reload=True")
        batches = self._load(fetcher, self._order.start(plan, skip), plan, skip)
        yield from self._order.marked(batches, plan, skip)

    def _load(self, fetcher: Fetcher, order: Indices, plan: PassPlan, skip: int) -> Iterable[Batch]:
        loader = self._loader
        if fetcher.quick:
            return map(fetcher.fetch, order)
        if not loader._num_workers or loader._thread_pool:
            if holds_record_reader(loader._dataset):
                return map(functools.partial(_fetch_alone, fetcher), order)
            if not loader._num_workers:
                return map(fetcher.fetch, order)
            return stock_pool.in_threads(loader, fetcher, order)
        if self._workers is None or not self._workers.sound:
            self.close()
            if isinstance(self._order, SamplerOrder):
                _use_up_seed()
            self._workers = Workers(loader._dataset, loader._batchify_fn, loader._num_workers)
        seed: Any = plan["seed"], plan["number"], *plan.get("source", ())
        return self._workers.load(order, seed, skip, loader._prefetch, loader._timeout)


def _fetch_alone(fetcher: Fetcher, indices: Iterable[int]) -> Batch:
    """Another adapter's prefetch thread may use the same record reader, which has one position."""
    with lock_on(MXRecordIO):
        return fetcher.fetch(indices)


class SamplerOrder:
    """Any batch sampler. A pass repeats if its only randomness is NumPy's global generator."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        #: The sampler of single samples inside Gluon's own BatchSampler.
        self._inner: Any = sampler._sampler if type(sampler) is BatchSampler else None
        self._is_usual = type(self._inner) in (RandomSampler, SequentialSampler)
        #: The workers' seed and the number of the next pass, once a pass has started.
        self._next: PassPlan = {}
        #: The newest plan. NumPy's generator is set only for a plan from elsewhere.
        self._planned: PassPlan = {}
        #: The rows in each batch of the current pass, if the sampler has shown them all.
        self._sizes: list[int] = []

    def describe(self, source: Description) -> Description:
        sampler, length = self._sampler, Length(len_of(self._sampler))
        if self._inner is None:
            # No attribute tells another sampler's batch size. GluonNLP's may count tokens.
            own = {**source.identity, "sampler": type(sampler).__name__}
            size, fewest = max(self._sizes, default=None), min(self._sizes, default=None)
            if isinstance(sampler, BatchSampler):
                size = sampler._batch_size
            return source._replace(length=length, identity=own, batch_size=size, fewest_rows=fewest)
        size, policy = sampler._batch_size, sampler._last_batch
        rows = len_of(self._inner) if policy == "keep" else None
        own = {"sampler": type(self._inner).__name__, "sampler last_batch": policy}
        return source._replace(
            length=Length(length.batches, size) if rows is None else Length.of(rows, size),
            identity={**source.identity, **own},
            batch_size=size,
            total_rows=rows if self._is_usual else None,
            shuffles=type(self._inner) is RandomSampler,
        )

    def plan(self) -> PassPlan:
        state = _save_random_state()
        # The seed is no draw from the generator, since a draw would change the loader's order.
        plan = self._planned = {"seed": zlib.crc32(repr(state).encode()), "number": 0, **self._next}
        if type(self._inner) is not SequentialSampler:
            plan["numpy"] = state
        if self._inner is not None:
            plan["rollover"] = list(map(int, self._sampler._prev))
        return plan

    def check(self, plan: PassPlan, skip: int) -> None:
        kept = [] if self._inner is None else list(plan["rollover"])
        for number in [plan["seed"], plan["number"], *kept]:
            whole("each number", number, 0)
        if plan is not self._planned and type(self._inner) is not SequentialSampler:
            _load_random_state(plan["numpy"], np.random.RandomState(0))
        rows = len(self._inner) + len(kept) if self._is_usual else None
        if rows and (skip - 1) * self._sampler._batch_size >= rows:
            raise too_short("DataLoader", skip)

    def start(self, plan: PassPlan, skip: int) -> Indices:
        sampler = self._sampler
        if plan is not self._planned and "numpy" in plan:
            _load_random_state(plan["numpy"], np.random)
        self._next = {"seed": plan["seed"], "number": plan["number"] + 1}
        if self._inner is not None:
            sampler._prev = list(plan["rollover"])
        if self._is_usual and sampler._last_batch in ("keep", "discard"):
            # The sampler's own loop over the indices would take longer than loading the rows.
            size, first = sampler._batch_size, getattr(self._inner, "_start", 0)
            order: Any = range(first, first + len(self._inner))
            if type(self._inner) is RandomSampler:
                np.random.shuffle(order := np.arange(len(order)))
            return (order[at : at + size] for at in range(skip * size, len(sampler) * size, size))
        batches = iter(sampler)
        drawn = type(batches) in _LISTED or kind_of(sampler, "gluonnlp", "FixedBucketSampler")
        head = list(itertools.islice(batches, None if drawn else 1))
        self._sizes = list(map(len, head)) if drawn else []
        checksum = zlib.crc32(" ".join(str(row) for batch in head[:1] for row in batch).encode())
        check_order(type(sampler).__name__, plan, skip, checksum=checksum)
        batches = itertools.chain(head, batches)
        if sum(1 for _ in itertools.islice(batches, skip)) < skip:
            raise too_short("DataLoader", skip)
        return batches

    def marked(self, batches: Iterable[Batch], plan: PassPlan, skip: int) -> Iterable[Batch]:
        return batches


class SeededOrder:
    """EpochSampler and BucketSampler, whose order depends on the seed and the epoch alone."""

    def __init__(self, sampler: SeededSampler) -> None:
        self._sampler = sampler
        self._epoch = 0

    def describe(self, source: Description) -> Description:
        sampler, sizes = self._sampler, self._sampler.sizes()
        own = {k if k == "sampler" else f"sampler {k}": v for k, v in sampler.identity().items()}
        return source._replace(
            length=Length(len(sampler), None if sizes is None or not len(sizes) else sizes[-1]),
            # The sampler states the rows of a whole step, which a job of another size keeps.
            identity={**source.identity, **own, "batch_size": None},
            batch_size=sampler.batch_size,
            fewest_rows=max(1, sampler.fewest_rows()),
            repeats=not sampler.fewest_rows(),
            order=(repr(own), self._epoch) if sampler.shuffle else None,
        )

    def plan(self) -> PassPlan:
        return {"seed": int(self._sampler.seed), "number": int(self._sampler.epoch)}

    def check(self, plan: PassPlan, skip: int) -> None:
        for number in [plan["seed"], plan["number"], *plan.get("source", ())]:
            whole("each number", number, 0)
        if skip > len(self._sampler):
            raise too_short("DataLoader", skip)

    def start(self, plan: PassPlan, skip: int) -> Indices:
        self._epoch, self._sampler.epoch = plan["number"], plan["number"] + 1
        return self._sampler.batches(self._epoch, skip)

    def marked(self, batches: Iterable[Batch], plan: PassPlan, skip: int) -> Iterable[Batch]:
        """The planned pass's batches, each of which says whether it is ``repeated``."""
        if self._sampler.fewest_rows():
            return batches
        pairs = zip(batches, self._sampler.repeats(plan["number"], skip))
        return (dataclasses.replace(batch, repeated=repeated) for batch, repeated in pairs)


def _use_up_seed() -> None:
    """Give the next loader's workers another seed, although nothing may draw in this process.

    A draw would change every later shuffle, and ``np.random.seed`` wouldn't reset a counter. So
    this changes the generator's spare normal value, which is stale or changes in its last bit.
    """
    state: Any = np.random.get_state()
    *rest, has_spare, spare = state
    np.random.set_state((*rest, has_spare, np.nextafter(spare, np.inf) if has_spare else spare + 1))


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
