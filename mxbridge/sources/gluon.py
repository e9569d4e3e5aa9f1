"""A Gluon DataLoader, taken apart: we run its sampler, its dataset and its batchify function."""

from __future__ import annotations

import functools
import os
from typing import Any, Iterator

from mxnet.gluon.data import DataLoader

from ..batch.record import Batch, unpack
from ..fetch import stock_pool
from ..fetch.fetcher import Fetcher
from ..fetch.workers import Workers
from .base import Length, PassPlan, Source, len_of, warn_of_other_order
from .inspection import record_readers
from .notes import lock_in, notes_on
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
    def __init__(self, loader: DataLoader) -> None:
        sampler = loader._batch_sampler
        self._loader, self._order = loader, order_of(sampler)
        super().__init__(
            "DataLoader",
            batch_size=self._order.batch_size,
            total_rows=self._order.total_rows,
            bucket_keys=getattr(sampler, "bucket_keys", None),
            lockstep=getattr(sampler, "num_parts", 1) > 1,
            seeks=True,
        )
        self._workers: Workers | None = None
        self._length: Length | None = None
        stock_pool.keep_endable(loader, self)

    def plan_pass(self) -> PassPlan:
        return self._order.plan_pass()

    def check(self, plan: PassPlan, skip: int) -> None:
        self._order.check(plan, skip)

    def restore(self, plan: PassPlan) -> None:
        self._order.restore(plan)

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        loader = self._loader
        # Planned for each pass, since a dataset's arrays may be replaced between epochs.
        fetcher = Fetcher(loader._dataset, loader._batchify_fn)
        self.learn(
            path=fetcher.path,
            reason=fetcher.reason,
            batch_major=fetcher.stacks,
            text=not fetcher.stacks,
            steady=fetcher.stacks and isinstance(self._order, StockOrder),
            background=bool(loader._num_workers) and not fetcher.quick,
        )
        begun = stock_pool.take_begun_pass(loader)
        if begun is not None and not skip:
            self.learn(
                path="ordinary", reason="auto_reload=True had begun this pass", background=True
            )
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
        return {"samples": len_of(self._loader._dataset), **self._order.identity()}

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
        if fetcher.quick:
            return map(fetcher.fetch, order)
        if not loader._num_workers or loader._thread_pool:
            readers = sorted(record_readers(loader._dataset), key=id)
            if readers or not loader._num_workers:
                return map(functools.partial(_fetch_alone, fetcher, readers), order)
            return stock_pool.in_threads(loader, fetcher, order)
        if self._workers is None or not self._workers.sound:
            self.close()
            self._order.use_up_seed()
            self._workers = Workers(loader._dataset, loader._batchify_fn, loader._num_workers)
        seed = (plan["seed"], plan["number"])
        return self._workers.load(order, seed, skip, loader._prefetch, loader._timeout)


def _fetch_alone(fetcher: Fetcher, readers: list[Any], indices: Any) -> Batch:
    """Another adapter's prefetch thread may use the same readers, which have one position each."""
    if not readers:
        return fetcher.fetch(indices)
    with lock_in(notes_on(readers[0])):
        return _fetch_alone(fetcher, readers[1:], indices)
