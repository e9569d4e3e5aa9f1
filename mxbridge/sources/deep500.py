"""Deep500's samplers, which yield dicts and stay empty until ``reset()``.

A pass has no known length, since their ``len()`` leaves out a short last batch.
"""

from __future__ import annotations

from typing import Any, Iterator

from ..batch.record import Batch, unpack
from ..fetch.collate import collate
from .cursor import CursorSource


class Deep500Source(CursorSource):
    def __init__(self, sampler: Any) -> None:
        super().__init__(type(sampler).__name__, sampler)
        self._sampler = sampler

    def steps(self, moved: bool) -> Iterator[Batch]:
        self._sampler.reset()
        for item in self._sampler:
            # ChoiceSampler leaves its samples unstacked.
            yield unpack(collate(item) if isinstance(item, list) else item)

    def place(self) -> Any:
        # A distributed sampler wraps the one that moves. Each reset() makes a new random_state.
        sampler = getattr(self._sampler, "sampler", self._sampler)
        return getattr(sampler, "random_state", None), getattr(sampler, "batch_idx", None)
