"""Sources made of other sources: ``merge``, and MXNet's PrefetchingIter and ResizeIter."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, Callable, Hashable, Iterator, Mapping, Sequence

from mxnet.io import NDArrayIter, PrefetchingIter, ResizeIter

from ..batch.record import Batch, is_numeric, refuse_unstacked
from .base import Description, Length, PassPlan, Source, Stated
from .data_iter import DataIterSource
from .inspection import is_self_contained, notes_on, rolls_over

#: How the flags of the parts' descriptions combine.
_FLAGS: dict[str, Callable[[Iterator[bool]], Any]] = {
    **dict.fromkeys(["steady", "batch_major", "endless", "seeks", "rereads"], all),
    **dict.fromkeys(["continues", "background", "lockstep", "shuffles", "repeats"], any),
}


def merge(*sources: Any, **generated: Callable[[int], Any]) -> Merged:
    """Join sources batch by batch, for a model that is fed from several of them.

    :param sources: Anything that an adapter takes. Their fields keep their names; unnamed ones are
        numbered across all sources. They must give the same rows in the same order.
    :param generated: More fields by name, each a function from a batch's row count to an array.
    :return: A source for either adapter.
    """
    if not sources:
        raise ValueError("merge() needs at least one source, which sets the row counts.")
    for name, function in generated.items():
        if not callable(function):
            raise TypeError(
                f"generated field {name!r} must be a function of the row count, not a "
                f"{type(function).__name__}. Pass sources by position."
            )
    return Merged(sources, generated)


@dataclasses.dataclass
class Merged:
    """What :func:`merge` returns. Each adapter that wraps it opens the sources for itself."""

    sources: Sequence[object]
    generated: Mapping[str, Callable[[int], Any]]


class MergedSource(Source):
    def __init__(
        self,
        parts: Sequence[Source],
        generated: Mapping[str, Callable[[int], Any]],
        stated: Stated | None,
    ) -> None:
        self._parts, self._generated, self._stated = parts, generated, stated
        self._renames: Sequence[Mapping[Hashable, Hashable]] = [{}] * len(parts)
        #: The fields' names in each part's last batch, and the names that they have here.
        self._given: list[tuple[Hashable, ...]] = []
        self._names: list[list[Hashable]] = []

    @property
    def description(self) -> Description:
        parts = [part.description for part in self._parts]
        first, bucket = parts[0], parts[0].default_bucket
        fields = [
            (part, own, name)
            for part, given, names in zip(parts, self._given, self._names)
            for own, name in zip(given, names)
        ]
        saved = {f"source {n} {k}": v for n, p in enumerate(parts) for k, v in p.identity.items()}
        if all("batch_size" in part.identity for part in parts):
            saved["batch_size"] = None  # Each part states its batch size in its own terms.
        lengths = [part.length for part in parts if part.length.batches is not None]
        if bucket:
            bucket = bucket[0], {new: bucket[1][own] for _, own, new in fields if own in bucket[1]}
        return first._replace(
            name="merge",
            length=max(lengths, key=lambda each: each.last_rows is not None, default=Length()),
            identity=saved,
            batch_size=max(part.batch_size or 0 for part in parts) or None,
            labels=frozenset(name for part, own, name in fields if own in part.labels),
            generated=frozenset(self._generated).union(*(part.generated for part in parts)),
            layouts={name: part.layouts[own] for part, own, name in fields if own in part.layouts},
            default_bucket=bucket,
            prefetch=max(part.prefetch for part in parts),
            path=first.path if len({part.path for part in parts}) == 1 else "mixed",
            reason="; ".join(part.reason for part in parts),
            **{key: test(getattr(part, key) for part in parts) for key, test in _FLAGS.items()},
        )

    def plan(self) -> PassPlan:
        plans = [part.plan() for part in self._parts]
        seeded = list(_seeded_plans(plans))
        latest = dict(sorted((plan["seed"], plan["number"]) for plan in seeded))
        for number, plan in enumerate(seeded):
            # Samplers with one seed pair rows only in the same epoch. A look at one loader, or an
            # error before the others had started, leaves that loader's sampler ahead.
            plan["number"] = latest[plan["seed"]]
            if number:  # The loaders' workers would otherwise make the same random draws.
                plan["source"] = [number]
        return {"parts": plans} if any(plans) else {}

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        plans = plan.get("parts") or [{} for _ in self._parts]
        if len(plans) != len(self._parts):
            raise ValueError(f"it is from {len(plans)} sources, not {len(self._parts)}.")
        return self._in_step([part.read(own, skip) for part, own in zip(self._parts, plans)], skip)

    def close(self) -> None:
        for part in self._parts:
            part.close()

    def _in_step(self, readers: list[Iterator[Batch]], skip: int) -> Iterator[Batch]:
        for step in itertools.count(skip):
            found = [next(reader, None) for reader in readers]
            batches = [batch for batch in found if batch is not None]
            if not batches:
                return
            if len(batches) < len(found):
                short, long = found.index(None), found.index(batches[0])
                raise ValueError(
                    f"{self._title(short)} ended after {step} batches, but {self._title(long)} "
                    "has more. Give all sources the same rows and the same last_batch."
                )
            if [batch.names for batch in batches] != self._given:
                self._name_fields(batches)
            if step == skip:
                self._check_orders()
                described = self.description
            yield self._combine(batches, described, step)

    def _check_orders(self) -> None:
        """Refuse own shuffles, and like samplers in unlike epochs that ``plan`` can't reach."""
        seen: dict[str, tuple[int, int]] = {}
        for number, part in enumerate(self._parts):
            if part.description.shuffles and len(self._parts) > 1:
                raise ValueError(
                    f"{self._title(number)} shuffles by itself, so its rows wouldn't pair with the "
                    "other sources'. Use Gluon loaders, and give each an EpochSampler with "
                    "shuffle=True and the same seed, or other seeds if the rows needn't pair."
                )
            if (order := part.description.order) is not None:
                other, theirs = seen.setdefault(order[0], (number, order[1]))
                if theirs != order[1]:
                    raise ValueError(
                        f"{self._title(other)} is in its sampler's epoch {theirs} and "
                        f"{self._title(number)} in epoch {order[1]}, so their rows wouldn't pair. "
                        "Give each a new sampler of its own."
                    )

    def _combine(self, batches: list[Batch], described: Description, step: int) -> Batch:
        counts = [
            batch.rows or self._count_rows(batch, names, described)
            for batch, names in zip(batches, self._names)
        ]
        for number, count in enumerate(counts):
            if count != counts[0]:
                raise ValueError(
                    f"in batch {step}, {self._title(0)} has {counts[0]} rows and "
                    f"{self._title(number)} has {count}. Give all sources the same batch size "
                    "and the same number of rows."
                )
        made = [function(counts[0]) for function in self._generated.values()]
        return Batch(
            tuple(itertools.chain(*self._names)),
            [value for batch in batches for value in batch.arrays] + made,
            counts[0],
            owned=not made and all(batch.owned for batch in batches),
            bucket_key=batches[0].bucket_key,
            repeated=any(batch.repeated for batch in batches),
            index=next((batch.index for batch in batches if batch.index is not None), None),
        )

    def _count_rows(self, batch: Batch, names: list[Hashable], described: Description) -> int:
        for name, value in zip(names, batch.arrays):
            if is_numeric(value) and (axis := described.batch_axis(name, value, self._stated)) >= 0:
                return int(value.shape[axis]) if hasattr(value, "shape") else len(value)
        return 0

    def _name_fields(self, batches: list[Batch]) -> None:
        for batch in () if self._given else batches:
            refuse_unstacked(batch)
        given = [batch.names for batch in batches]
        origins: dict[Hashable, int] = {}
        for number, names in enumerate([*given, tuple(self._generated)]):
            for own in names:
                name = self._renames[number].get(own, own) if number < len(given) else own
                name = len(origins) if isinstance(own, int) else name
                if name in origins:
                    raise ValueError(
                        f"{self._title(origins[name])} and {self._title(number)} both have the "
                        f"name {name!r}. Rename one, as in DataLoaderIter(source, {{'other': "
                        f"{name!r}}}, label_name=None)."
                    )
                origins[name] = number
        self._names = [[key for key in origins if origins[key] == n] for n in range(len(given) + 1)]
        self._given = given

    def _title(self, number: int) -> str:
        if number == len(self._parts):
            return "a generated field"
        return f"source {number} ({self._parts[number].description.name})"


def _seeded_plans(plans: list[PassPlan]) -> Iterator[PassPlan]:
    """The plans of our samplers at any depth. Each is replaced by a copy that may be changed."""
    for place, plan in enumerate(plans):
        if "parts" in plan:
            plans[place] = {"parts": list(plan["parts"])}
            yield from _seeded_plans(plans[place]["parts"])
        elif plan.keys() - {"source"} == {"seed", "number"}:
            plans[place] = dict(plan)
            yield plans[place]


class PrefetchedSource(MergedSource):
    """``PrefetchingIter``: its iterators in step, under its names, read by our own thread.

    Read from the outside, a PrefetchingIter drops ``bucket_key``, and hangs on an error.
    """

    def __init__(
        self, outer: PrefetchingIter, open_source: Callable[..., Source], stated: Stated | None
    ) -> None:
        same: list[dict[Hashable, Hashable]] = [{}] * len(outer.iters)
        sides = zip(outer.rename_data or same, outer.rename_label or same)
        renames = [{**data, **label} for data, label in sides]

        def renamed(new: Mapping[Hashable, Hashable]) -> Stated | None:
            return stated and (lambda key, value: stated(new.get(key, key), value))

        super().__init__(list(map(open_source, outer.iters, map(renamed, renames))), {}, stated)
        self._outer, self._renames = outer, renames

    @property
    def description(self) -> Description:
        merged = super().description
        return merged._replace(name="PrefetchingIter", prefetch=max(1, merged.prefetch))

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        # Each of its threads reads one batch and then waits. A thread that met an error has ended.
        for ready, thread in zip(self._outer.data_ready, self._outer.prefetch_threads):
            while thread.is_alive() and not ready.wait(0.05):
                pass
        # Stock goes on from that batch. A reset would shuffle anew, or lose a stream's rows.
        unread = isinstance(self._outer.current_batch, list)
        for part, each, early in zip(self._parts, self._outer.iters, self._outer.next_batch):
            notes = notes_on(each)
            is_new, notes["early"] = notes.get("early") is not early, early
            if is_new and type(each) is NDArrayIter and each.cursor == 0 and not rolls_over(each):
                each.cursor = -each.batch_size
            elif is_new and unread and type(part) is DataIterSource and is_self_contained(each):
                part.early = early
        return super().read(plan, skip)

    def _check_orders(self) -> None:
        """A program that stock MXNet runs decides for itself whether its rows have to pair."""


class ResizedSource(Source):
    """``ResizeIter``, read from the inside, since it hides where its iterator restarts."""

    def __init__(self, outer: ResizeIter, inner: Source) -> None:
        self._outer, self._inner = outer, inner
        self._batches: Iterator[Batch] = iter(())

    @property
    def description(self) -> Description:
        inner = self._inner.description._replace(length=Length(self._outer.size), identity={})
        continues = inner.continues or not self._outer.reset_internal
        inner = inner._replace(total_rows=None, endless=False, seeks=False, rereads=False)
        return inner._replace(continues=continues)

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        if self._outer.reset_internal:
            self._batches = iter(())
        for _ in range(self._outer.size):
            if (batch := next(self._batches, None)) is None:
                self._batches = self._inner.read(self._inner.plan(), 0)
                if (batch := next(self._batches, None)) is None:
                    return
            yield batch

    def close(self) -> None:
        self._inner.close()
