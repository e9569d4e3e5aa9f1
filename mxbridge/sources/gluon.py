"""A Gluon DataLoader, taken apart: we run its sampler, its dataset and its batchify function."""

from __future__ import annotations

import os
from typing import Any, Iterator

from mxnet.gluon.data import DataLoader

from ..batch.record import Batch, unpack
from ..fetch import stock_pool
from ..fetch.fetcher import Fetcher
from ..fetch.workers import Workers
from .base import PassPlan, Length, Source, warn_of_other_order
from .orders import StockOrder, order_of


def is_stock_loader(loader: Any) -> bool:
    """Whether the loader's batches follow from its parts, as they do unless a subclass steps in."""
    return (
        isinstance(loader, DataLoader)
        and all(
            getattr(type(loader), name, None) is getattr(DataLoader, name, None)
            for name in ("__iter__", "_prefetch_iter", "refresh")
        )
        # Our workers hand over their batches as file descriptors.
        and (os.name == "posix" or not loader._num_workers)
    )


class GluonSource(Source):
    seeks = True

    def __init__(self, loader: DataLoader) -> None:
        super().__init__("DataLoader")
        self._loader = loader
        sampler = loader._batch_sampler
        self._order = order_of(sampler)
        self._workers: Workers | None = None
        self._length: Length | None = None
        self.batch_size, self.total_rows = self._order.batch_size, self._order.total_rows
        self.bucket_keys = getattr(sampler, "bucket_keys", None)
        self.lockstep = getattr(sampler, "num_parts", 1) > 1

    def plan_pass(self) -> PassPlan:
        return self._order.plan_pass()

    def restore(self, plan: PassPlan) -> None:
        self._order.restore(plan)

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        loader = self._loader
        # Planned for each pass, since a dataset's arrays may be replaced between epochs.
        fetcher = Fetcher(loader._dataset, loader._batchify_fn)
        self.path, self.reason = fetcher.path, fetcher.reason
        self.batch_major = fetcher.stacks
        self.steady = fetcher.stacks and isinstance(self._order, StockOrder)

        begun = stock_pool.take_begun_pass(loader)
        if begun is not None and not skip:
            self.path, self.reason = "ordinary", "auto_reload=True had begun this pass"
            plan["begun"] = True
            yield from (unpack(item) for item in begun)
            return
        if skip and plan.get("begun"):
            warn_of_other_order("DataLoader with auto_reload=True")
        # Under rollover, the sampler's len() changes as soon as its pass begins.
        self._length = self._order.length()
        yield from self._load(fetcher, self._order.start(plan, skip), plan, skip)
        self._length = None

    def length(self) -> Length:
        return self._length or self._order.length()

    def identity(self) -> dict[str, Any]:
        try:
            samples = len(self._loader._dataset)
        except (TypeError, NotImplementedError):
            samples = None
        return {"samples": samples, **self._order.identity()}

    def epochs(self) -> dict[str, int]:
        return self._order.epochs()

    def disturbed(self) -> bool:
        return self._order.disturbed()

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()

    def _load(
        self, fetcher: Fetcher, order: Iterator[Any], plan: PassPlan, skip: int
    ) -> Iterator[Batch]:
        loader = self._loader
        if loader._num_workers and not loader._thread_pool:
            stock_pool.rest(loader._worker_pool)
        if not loader._num_workers or fetcher.quick:
            return map(fetcher.fetch, order)
        if loader._thread_pool:
            return stock_pool.in_threads(loader, fetcher, order)
        if self._workers is None or self._workers.closed:
            self._workers = Workers(loader._dataset, loader._batchify_fn, loader._num_workers)
        seed = (plan["seed"], plan["number"])
        return self._workers.load(order, seed, skip, loader._prefetch, loader._timeout)
