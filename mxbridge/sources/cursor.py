"""Foreign objects that keep their own place, so that all who read one move each other on."""

from __future__ import annotations

from typing import Any, Iterator

from ..batch.record import Batch
from .base import Source, taken_over


class CursorSource(Source):
    """Notices another reader, who would otherwise take rows out of a pass unseen."""

    _left_at: Any = None

    def steps(self) -> Iterator[Batch]:
        """Start the foreign object again, and give one pass."""
        raise NotImplementedError

    def place(self) -> Any:
        """A value that changes whenever the foreign object is read or started again."""
        raise NotImplementedError

    def batches(self) -> Iterator[Batch]:
        for batch in self.steps():
            self._left_at = self.place()
            yield batch
            if self.place() != self._left_at:
                raise taken_over(self.name)

    def disturbed(self) -> bool:
        return bool(self.place() != self._left_at)
