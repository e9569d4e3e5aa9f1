"""What the two adapters have in common."""

from __future__ import annotations

from typing import Any, TypeVar

from ..stream import Stats, Stream
from ..stream.state import Position

Self = TypeVar("Self", bound="Adapter")


class Adapter:
    _stream: Stream

    @property
    def stats(self) -> Stats:
        """Batches and rows so far, the share of time spent waiting, and the path taken."""
        return self._stream.stats()

    def state_dict(self, param: Any = None) -> dict[str, Any]:
        """The position after the last batch delivered, as a dict that ``json`` can save.

        :param param: Inside a Module's batch-end callback, the callback's argument. The position
            is then after the batch just trained, although ``fit`` has already read the next.
        """
        return self._stream.state_dict(None if param is None else self._at(param))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved position. State from other data or settings is refused."""
        self._stream.load_state_dict(state)

    def close(self) -> None:
        """End this adapter's thread and workers. What it wraps stays usable."""
        self._stream.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __len__(self) -> int:
        count = self._stream.count()
        if count is None:
            # list() and tqdm take a TypeError to mean that there is no length.
            name = self._stream.pipeline.source.traits.name
            raise TypeError(
                f"the length of a pass over this {name} is unknown. "
                "Count its batches, or set a length with num_batches."
            )
        return count

    def __bool__(self) -> bool:
        return True  # FeedForward tests `if eval_data:`, which would otherwise ask for len().

    def _at(self, param: Any) -> Position:
        found = getattr(param, "locals", None) or {}
        for name in ("eval_batch", "data_batch"):
            if getattr(found.get(name), "stream_id", None) == id(self._stream):
                position: Position = found[name].position
                return position
        raise ValueError(
            "state_dict(param) takes the argument of a batch-end callback whose batch came from "
            "this adapter. Wrap the source in a DataLoaderIter. Pass the DataLoaderIter itself to "
            "fit(), and ask that one for the state."
        )
