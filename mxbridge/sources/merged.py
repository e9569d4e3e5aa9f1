"""Several sources as one."""

from __future__ import annotations

import functools
import itertools
from typing import Any, Callable, Dict, Hashable, Iterator, Mapping, Sequence, Tuple

from ..batch.record import Batch, refuse_unstacked
from .base import Length, PassPlan, Source, Stated

Opener = Callable[[Any], Source]
#: For each field, the number of its source and its name there.
Origins = Dict[Hashable, Tuple[int, Hashable]]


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


class Merged:
    """What :func:`merge` returns. Each adapter that wraps it opens the sources for itself."""

    def __init__(
        self, sources: Sequence[Any], generated: Mapping[str, Callable[[int], Any]]
    ) -> None:
        self._sources = sources
        self._generated = generated

    def _as_source(self, open_source: Opener) -> Source:
        return MergedSource([open_source(source) for source in self._sources], self._generated)


class MergedSource(Source):
    def __init__(
        self,
        parts: Sequence[Source],
        generated: Mapping[str, Callable[[int], Any]],
        renames: Sequence[Mapping[Hashable, Hashable]] = (),
    ) -> None:
        traits = [part.traits for part in parts]
        super().__init__(
            "merge",
            endless=all(each.endless for each in traits),
            seeks=all(each.seeks for each in traits),
            bucket_keys=traits[0].bucket_keys,
            generated=frozenset(generated),
        )
        self._parts = parts
        self._generated = generated
        self._renames = renames or [{}] * len(parts)
        #: The names in the parts' last batches, and what became of them.
        self._given: list[tuple[Hashable, ...]] = []
        self._origins: Origins = {}

    def plan_pass(self) -> PassPlan:
        plans = [part.plan_pass() for part in self._parts]
        # Samplers with one seed pair rows only in the same epoch. A look at one of the loaders, or
        # an error before the others had started, leaves that one ahead.
        seeded = [plan for plan in plans if plan.keys() == {"seed", "number"}]
        latest = dict(sorted((plan["seed"], plan["number"]) for plan in seeded))
        plans = [
            {**plan, "number": latest[plan["seed"]]} if plan in seeded else plan for plan in plans
        ]
        return {"parts": plans} if any(plans) else {}

    def check(self, plan: PassPlan, skip: int) -> None:
        plans = plan.get("parts", [{}] * len(self._parts))
        if len(plans) != len(self._parts):
            raise ValueError(f"it is from {len(plans)} sources, not {len(self._parts)}.")
        for part, own in zip(self._parts, plans):
            part.check({**own}, skip)

    def restore(self, plan: PassPlan) -> None:
        for part, own in zip(self._parts, plan.get("parts", ())):
            part.restore(own)

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        plans = plan.get("parts") or [{} for _ in self._parts]
        readers = [part.read(own, skip) for part, own in zip(self._parts, plans)]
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
            if step == skip:
                self.epochs()
            yield self._combine(batches, step)

    def epochs(self) -> dict[str, int]:
        """Also refuses like samplers in unlike epochs, which plan_pass() couldn't reach."""
        found: dict[str, tuple[int, int]] = {}
        for number, part in enumerate(self._parts):
            for sampler, epoch in part.epochs().items():
                other, theirs = found.setdefault(sampler, (number, epoch))
                if theirs != epoch:
                    raise ValueError(
                        f"{self._title(other)} is in its sampler's epoch {theirs} and "
                        f"{self._title(number)} in epoch {epoch}, so their rows wouldn't pair. "
                        "Give each a new sampler of its own."
                    )
        return {sampler: epoch for sampler, (_, epoch) in found.items()}

    def length(self) -> Length:
        known = [length for part in self._parts if (length := part.length()).batches is not None]
        return max(known, key=lambda length: length.last_rows is not None, default=Length())

    def identity(self) -> dict[str, Any]:
        parts = [part.identity() for part in self._parts]
        found = {f"source {n} {key}": own[key] for n, own in enumerate(parts) for key in own}
        # Parts that state their batch size in their own terms may allow another.
        own_sizes = all("batch_size" in own for own in parts)
        return {**found, "batch_size": None} if own_sizes else found

    def state_layouts(self, stated: Stated) -> None:
        def renamed(renames: Mapping[Hashable, Hashable], key: Hashable, value: Any) -> str | None:
            return stated(renames.get(key, key), value)

        self.stated = stated
        for part, renames in zip(self._parts, self._renames):
            part.state_layouts(functools.partial(renamed, renames))

    def disturbed(self) -> bool:
        return any(part.disturbed() for part in self._parts)

    def close(self) -> None:
        for part in self._parts:
            part.close()

    def _combine(self, batches: list[Batch], step: int) -> Batch:
        given = [batch.names for batch in batches]
        if given != self._given:
            self._origins, self._given = self._trace(batches), given
        origins = self._origins
        counts = [
            batch.rows
            or self.count_rows([name for name in origins if origins[name][0] == n], batch.arrays)
            for n, batch in enumerate(batches)
        ]
        for number, count in enumerate(counts):
            if count != counts[0]:
                raise ValueError(
                    f"in batch {step}, {self._title(0)} has {counts[0]} rows and "
                    f"{self._title(number)} has {count}. Give all sources the same batch size "
                    "and the same number of rows."
                )
        owned: Any = not self._generated and all(batch.owned is True for batch in batches)
        if not owned:
            owned = [batch.owns(field) for batch in batches for field in range(len(batch.names))]
            owned += [False] * len(self._generated)
        indices = [batch.index for batch in batches if batch.index is not None]
        return Batch(
            (*origins, *self._generated),
            [value for batch in batches for value in batch.arrays]
            + [function(counts[0]) for function in self._generated.values()],
            counts[0],
            owned=owned,
            bucket_key=batches[0].bucket_key,
            index=indices[0] if indices else None,
        )

    def _trace(self, batches: list[Batch]) -> Origins:
        origins: Origins = {}
        for number, batch in enumerate(batches):
            for own in batch.names:
                name = len(origins) if isinstance(own, int) else self._renames[number].get(own, own)
                self._refuse_clash(name, origins, self._title(number))
                origins[name] = number, own
        for name in self._generated:
            self._refuse_clash(name, origins, "a generated field")
        if not self._origins:
            for batch in batches:
                refuse_unstacked(batch)
            self._describe(origins)
        return origins

    def _describe(self, origins: Origins) -> None:
        parts = [part.traits for part in self._parts]
        first = parts[0]
        found = [(name, parts[number], own) for name, (number, own) in origins.items()]
        if first.default_bucket:
            key, shapes = first.default_bucket
            widest = {name: shapes[own] for name, _, own in found if own in shapes}
            self.learn(default_bucket=(key, widest))
        size = max(part.batch_size or 0 for part in parts)
        saved = max(part.saved_batch_size or part.batch_size or 0 for part in parts)
        self.learn(
            labels=frozenset(name for name, part, own in found if own in part.labels),
            layouts={name: part.layouts[own] for name, part, own in found if own in part.layouts},
            batch_size=size or None,
            saved_batch_size=None if saved == size else saved,
            total_rows=first.total_rows,
            steady=all(part.steady for part in parts),
            batch_major=all(part.batch_major for part in parts),
            text=any(part.text for part in parts),
            continues=any(part.continues for part in parts),
            background=any(part.background for part in parts),
            lockstep=any(part.lockstep for part in parts),
            prefetch=max(each.prefetch for each in (self.traits, *parts)),
            path=first.path if len({part.path for part in parts}) == 1 else "mixed",
            reason="; ".join(part.reason for part in parts),
        )

    def _refuse_clash(self, name: Hashable, origins: Mapping[Hashable, Any], second: str) -> None:
        if name in origins:
            raise ValueError(
                f"{self._title(origins[name][0])} and {second} both have the name {name!r}. Rename "
                f"one, as in DataLoaderIter(source, {{'other': {name!r}}}, label_name=None)."
            )

    def _title(self, number: int) -> str:
        return f"source {number} ({self._parts[number].traits.name})"
