"""Every look at a user's iterator that goes beyond its protocol, each with its reason."""

from __future__ import annotations

from typing import Any

from mxnet.image import ImageDetIter, ImageIter
from mxnet.io import DataIter, NDArrayIter, ResizeIter
from mxnet.rnn import BucketSentenceIter

_CURSORS = {
    NDArrayIter: "cursor",
    ImageIter: "cur",
    ImageDetIter: "cur",
    BucketSentenceIter: "curr_idx",
}


def kind_of(thing: object, package: str, name: str) -> bool:
    """``isinstance`` for a class of a library that is never imported here."""
    return any(
        base.__name__ == name and base.__module__.partition(".")[0] == package
        for base in type(thing).__mro__
    )


def acts_as_data_iter(thing: Any) -> bool:
    """Stock Module asks for no base class, and many old iterators have none."""

    def has(name: str) -> bool:
        return hasattr(type(thing), name) or hasattr(thing, name)  # The first runs no property.

    return isinstance(thing, DataIter) or (
        has("reset") and has("provide_data") and any(map(has, ("__next__", "next", "__iter__")))
    )


def held_by(iterator: Any, resized: bool = False) -> list[Any]:
    """An iterator and those in its attributes, however deep they lie.

    A class that hands on a stock iterator's batches hands on its faults too, and nothing in the
    batches shows them.

    :param resized: Look inside a ResizeIter too, whose passes are not those of its iterator.
    """
    found = {id(iterator): iterator}
    for each in (queue := [iterator]):
        if isinstance(each, ResizeIter) and not resized:
            continue
        for value in list(getattr(each, "__dict__", {}).values()):
            values = value.values() if isinstance(value, dict) else value
            for inner in values if isinstance(value, (list, tuple, dict)) else [value]:
                if not hasattr(type(inner), "reset"):
                    break  # It may be a list of millions of samples.
                if id(inner) not in found and acts_as_data_iter(inner):
                    queue.append(found.setdefault(id(inner), inner))
    return queue


def rolls_over(iterator: Any) -> bool:
    """Whether ``pad`` counts real rows that were left over from the pass before."""
    return getattr(iterator, "__dict__", {}).get("last_batch_handle") == "roll_over"


def cursor_of(iterator: Any) -> int | None:
    """Where one of MXNet's Python iterators stands, which shows any other reader."""
    name = _CURSORS.get(type(iterator))
    return getattr(iterator, name) if name else None


def epochs_set(*samplers: Any) -> list[Any]:
    """What ``set_epoch()`` has told them, which may come after an adapter has begun the pass."""
    return [getattr(each, "epoch", None) for each in samplers if hasattr(each, "set_epoch")]


class Watch:
    """Sees what moves in a user's class when we read it. What has never moved doesn't count.

    An adapter reads its first batch when it is made. If the user resets or reads the iterator
    before that batch is served, the pass would repeat or lack rows, and the protocol has no way
    to ask.
    """

    def __init__(self, iterator: Any) -> None:
        self._attributes = getattr(iterator, "__dict__", {})
        self._still = held_by(iterator)
        #: The iterator, and those inside it that have been read along with it.
        self.moving = [self._still.pop(0)]
        self._cursors: list[int | None] = []
        self._before: dict[str, Any] | None = None
        self._counters: dict[str, Any] = {}

    def before_pass(self) -> None:
        self._cursors = list(map(cursor_of, self._still))
        self._before = dict(self._attributes)

    def after_read(self) -> None:
        now = self._attributes
        if self._before is not None:
            before, self._before = self._before, None
            self._counters = {n: None for n in list(now) if now.get(n) is not before.get(n)}
        self._counters = {name: now.get(name) for name in self._counters}
        for place in reversed(range(len(self._still))):
            cursor = self._cursors[place]
            if cursor is None or cursor != cursor_of(self._still[place]):
                self.moving.append(self._still.pop(place))
                del self._cursors[place]

    def moved_since(self) -> bool:
        """Whether an attribute that a pass's first read had changed has changed again."""
        return any(self._attributes.get(n) is not value for n, value in self._counters.items())
