"""Foreign objects that keep their own place, so that all who read one move each other on."""

from __future__ import annotations

from typing import Any, Iterator

from ..batch.record import Batch
from .base import PassPlan, Source, taken_over
from .notes import lock_in, notes_on


class CursorSource(Source):
    """Notices another reader, who would otherwise take rows out of a pass unseen."""

    def __init__(self, name: str, shared: object, **traits: Any) -> None:
        super().__init__(name, **traits)
        self._notes = notes_on(shared)
        self._left_at: Any = None

    def steps(self, moved: bool) -> Iterator[Batch]:
        """Start the foreign object again, and give one pass.

        :param moved: Someone else may have used it since our last read.
        """
        raise NotImplementedError

    def place(self) -> Any:
        """A value that changes whenever the foreign object is read, where that can be seen."""

    def lock(self) -> Any:
        """The thread of an adapter that was left in mid-pass may still be reading."""
        return lock_in(self._notes)

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        steps, lock, notes = None, self.lock(), self._notes
        while True:
            with lock:
                if steps is None:
                    steps = self.steps(self._moved())
                    notes["pass"] = object()
                elif (notes["pass"], self.place()) != self._left_at:
                    raise taken_over(self.traits.name)
                batch = next(steps, None)
                self._left_at = notes["pass"], self.place()
            if batch is None:
                return
            yield batch

    def disturbed(self) -> bool:
        return self._moved()

    def _moved(self) -> bool:
        return bool((self._notes.get("pass"), self.place()) != self._left_at)
