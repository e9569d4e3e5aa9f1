"""NNabla's data iterators, asked for a short batch where a full one would cross the epoch's border.

Cutting their own batches anew would not do. They change to the next shuffle only after the batch
that crosses, so from the second epoch on some rows come twice and others never.
"""

from __future__ import annotations

from typing import Any, Iterator

from ..batch.record import Batch
from .base import Length
from .cursor import CursorSource


class NNablaSource(CursorSource):
    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator
        self._size, self._rows = int(iterator.batch_size), int(iterator.size)
        super().__init__(
            "NNabla iterator", iterator, batch_size=self._size, total_rows=self._rows, steady=True
        )
        # NNabla's thread reads full batches only, and its reader waits for ever after an error or
        # the end. Ours takes its place, and the iterator goes on working without one.
        self.learn(prefetch=int(hasattr(iterator, "_next_thread")))
        self._opening = self._end_thread()

    def steps(self, moved: bool) -> Iterator[Batch]:
        opening, self._opening = self._opening, None
        if opening is None:
            self._rewind()
        for start in range(0, self._rows, self._size):
            fields, opening = opening or self._read(min(self._size, self._rows - start)), None
            yield Batch(tuple(self._iterator.variables), list(fields), len(fields[0]), ordered=True)

    def place(self) -> Any:
        return self._iterator.epoch, self._iterator.position

    def length(self) -> Length:
        return Length.of(self._rows, self._size)

    def identity(self) -> dict[str, Any]:
        return {"samples": self._rows}

    def _end_thread(self) -> Any:
        """Take the batch that the thread has read, and return it if it opens the first epoch."""
        iterator = self._iterator
        if not iterator._use_thread:
            return None
        iterator._next_thread.join()
        iterator._use_thread = False
        fields, resets = (None, 0) if iterator._queue.empty() else iterator._queue.get()
        opens = not (iterator.epoch or resets) and iterator.position == self._size < self._rows
        return fields if opens else None

    def _rewind(self) -> None:
        data = self._iterator._data_source
        if data.position:
            # The memory cache gives wrong rows if it is shuffled before it is full.
            while getattr(data, "_on_memory", False) and len(data._cache) < self._rows:
                data.next()
            data.reset()
            data.apply_order()

    def _read(self, rows: int) -> Any:
        iterator = self._iterator
        settings = iterator._batch_size, iterator._stop_exhausted
        iterator._batch_size, iterator._stop_exhausted = rows, False
        try:
            fields = iterator.next()
        finally:
            iterator._batch_size, iterator._stop_exhausted = settings
        if fields is None:
            raise ValueError(
                f"an NNabla data source must give a sample for each position, but gave None at "
                f"{iterator.position - 1}. Leave that sample out of the source."
            )
        return fields
