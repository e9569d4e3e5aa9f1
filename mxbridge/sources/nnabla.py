"""NNabla's data iterators, asked for a short batch where a full one would cross the epoch's end.

Cutting NNabla's own batches anew would not do. The next shuffle begins only after the batch that
crosses, so from the second epoch on some rows come twice and others never.
"""

from __future__ import annotations

from typing import Any, Iterator

from ..batch.record import Batch
from .base import Description, Length, PassPlan, Source, in_turn
from .inspection import shadowed


class NNablaSource(Source):
    def __init__(self, iterator: Any) -> None:
        self._iterator, self._size, self._rows = iterator, int(iterator.batch_size), iterator.size

    @property
    def description(self) -> Description:
        return Description(
            "NNabla iterator",
            Length.of(self._rows, self._size),
            {"samples": self._rows},
            self._size,
            self._rows,
            steady=True,
            # NNabla's thread reads only full batches, and hangs on an error. Ours replaces it.
            prefetch=int(hasattr(self._iterator, "_next_thread")),
        )

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        it = self._iterator
        return in_turn("NNabla iterator", it, self._batches(), lambda: (it.epoch, it.position))

    def _batches(self) -> Iterator[Batch]:
        opening, iterator, data = self._end_thread(), self._iterator, self._iterator._data_source
        if opening is None and data.position:
            # The memory cache gives wrong rows if it is shuffled before it is full.
            while getattr(data, "_on_memory", False) and len(data._cache) < self._rows:
                data.next()
            data.reset()
            data.apply_order()
        for start in range(0, self._rows, self._size):
            rows = min(self._size, self._rows - start)
            with shadowed(iterator, _batch_size=rows, _stop_exhausted=False):
                fields, opening = opening or iterator.next(), None
            if fields is None:
                raise ValueError(
                    "an NNabla data source must give a sample for each position, but gave None at "
                    f"{iterator.position - 1}. Leave that sample out of the source."
                )
            yield Batch(tuple(iterator.variables), list(fields), rows, ordered=True)

    def _end_thread(self) -> Any:
        """Take the batch that NNabla's thread has read. Return it if it opens the first epoch."""
        iterator = self._iterator
        if not iterator._use_thread:
            return None
        iterator._next_thread.join()
        iterator._use_thread = False
        fields, resets = (None, 0) if iterator._queue.empty() else iterator._queue.get()
        opens = not (iterator.epoch or resets) and iterator.position == self._size < self._rows
        return fields if opens else None
