"""Cuts a series of batches anew, for sources whose batches cross the border between two epochs."""

from __future__ import annotations

from collections import deque
from typing import Sequence

from ..batch.record import Batch, join


class RowQueue:
    def __init__(self) -> None:
        self.rows = 0
        self._pieces: deque[tuple[Batch, int, int]] = deque()

    def push(self, batch: Batch, start: int = 0, stop: int | None = None) -> None:
        """Queue rows of a batch that nothing will overwrite."""
        stop = batch.rows if stop is None else stop
        if stop > start:
            self._pieces.append((batch, start, stop))
            self.rows += stop - start

    def pop(self, rows: int, axes: Sequence[int]) -> Batch:
        self.rows -= rows
        taken = []
        while rows:
            batch, start, stop = self._pieces.popleft()
            if stop - start > rows:
                self._pieces.appendleft((batch, start + rows, stop))
                stop = start + rows
            taken.append((batch, start, stop))
            rows -= stop - start
        return batch if len(taken) == 1 and stop - start == batch.rows else join(taken, axes)
