"""Sources made of other sources: ResizeIter, PrefetchingIter, a seeded order and a row count.

MXNet's two wrappers are read from the inside. Seen from outside, they hide where the inner
iterator restarts, drop ``bucket_key``, and hang when it raises.
"""

from __future__ import annotations

from typing import Any, Iterator, Sequence

from ..batch.record import Batch, join
from .base import Length, PassPlan, Source, Stated, Traits
from .merged import MergedSource
from .orders import SeededOrder


class _Around(Source):
    """Hands on another source's batches, and has its traits but for those given."""

    def __init__(self, inner: Source, **own: Any) -> None:
        self._inner = inner
        self._own = {"seeks": False, "total_rows": None, **own}

    @property
    def traits(self) -> Traits:
        return self._inner.traits._replace(**self._own)

    def learn(self, **traits: Any) -> None:
        self._own.update(traits)

    def state_layouts(self, stated: Stated) -> None:
        self.stated = stated
        self._inner.state_layouts(stated)

    def epochs(self) -> dict[str, int]:
        return self._inner.epochs()

    def disturbed(self) -> bool:
        return self._inner.disturbed()

    def close(self) -> None:
        self._inner.close()


class ResizedSource(_Around):
    """``ResizeIter``: a fixed number of batches, the inner iterator restarting when it ends."""

    def __init__(self, resize_iter: Any, inner: Source) -> None:
        super().__init__(inner, endless=False)
        self._resize_iter = resize_iter
        self._batches: Iterator[Batch] = iter(())
        if not resize_iter.reset_internal:
            self.learn(continues=True)

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        if self._resize_iter.reset_internal:
            self._batches = iter(())
        for _ in range(self._resize_iter.size):
            batch = next(self._batches, None)
            if batch is None:
                self._batches = self._inner.read(self._inner.plan_pass(), 0)
                batch = next(self._batches, None)
            if batch is None:
                return
            yield batch

    def length(self) -> Length:
        return Length(self._resize_iter.size)


class PrefetchedSource(MergedSource):
    """``PrefetchingIter``: its iterators in step, under its names, read by our own thread."""

    def __init__(self, prefetching_iter: Any, parts: Sequence[Source]) -> None:
        self._outer = prefetching_iter
        unchanged: list[dict[str, str]] = [{}] * len(parts)
        renames = [
            {**data, **label}
            for data, label in zip(
                prefetching_iter.rename_data or unchanged,
                prefetching_iter.rename_label or unchanged,
            )
        ]
        super().__init__(parts, {}, renames)
        self.learn(name="PrefetchingIter", prefetch=1)

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        # Its threads each read one batch and then wait. One that met an error has ended.
        for ready, thread in zip(self._outer.data_ready, self._outer.prefetch_threads):
            while thread.is_alive() and not ready.wait(0.05):
                pass
        return super().read(plan, skip)


class SeededSource(_Around):
    """A loader that makes its own batches, in the order of one of our samplers."""

    def __init__(self, inner: Source, sampler: Any) -> None:
        super().__init__(inner)
        self._order = SeededOrder(sampler)

    def plan_pass(self) -> PassPlan:
        return self._order.plan_pass()

    def check(self, plan: PassPlan, skip: int) -> None:
        self._order.check(plan, 0)  # The loader may make any number of batches from the order.

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        self._order.restore(plan)
        for number, batch in enumerate(self._inner.read({}, 0)):
            if not number:  # Only now has the loader surely taken its epoch.
                self._order.move_past(plan)
            yield batch

    def epochs(self) -> dict[str, int]:
        return self._order.epochs()

    def disturbed(self) -> bool:
        return self._order.disturbed() or self._inner.disturbed()

    def length(self) -> Length:
        return self._inner.length()

    def identity(self) -> dict[str, Any]:
        return {**self._inner.identity(), **self._order.identity()}


class CountedSource(_Around):
    """A source whose last batch holds filler that only ``num_samples`` reveals."""

    def __init__(self, inner: Source, num_samples: int) -> None:
        super().__init__(inner, endless=False)
        self._num_samples = num_samples

    def plan_pass(self) -> PassPlan:
        return self._inner.plan_pass()

    def check(self, plan: PassPlan, skip: int) -> None:
        self._inner.check(plan, skip)

    def restore(self, plan: PassPlan) -> None:
        self._inner.restore(plan)

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        left = self._num_samples
        for batch in self._inner.read(plan, 0):
            if not left:
                raise self._miscounted("a whole batch beyond that")
            rows = batch.rows or self._inner.count_rows(batch.names, batch.arrays)
            if left == self._num_samples and not self.traits.batch_size:
                self.learn(batch_size=rows)
            yield batch if rows <= left else join([(batch, 0, left)], self.axes_of(batch))
            left = max(0, left - rows)
            if not left and self._inner.traits.endless:
                return
        if left:
            raise self._miscounted(f"only {self._num_samples - left} rows")

    def length(self) -> Length:
        return Length.of(self._num_samples, self.traits.batch_size or self._num_samples)

    def identity(self) -> dict[str, Any]:
        return {**self._inner.identity(), "num_samples": self._num_samples}

    def _miscounted(self, found: str) -> ValueError:
        return ValueError(
            f"num_samples is {self._num_samples}, but this {self.traits.name} gave {found}. Pass "
            "the number of rows in one pass over its data; for shorter passes use num_batches."
        )
