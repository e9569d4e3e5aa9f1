"""Every look at a user's iterator that goes beyond its protocol, each with its reason."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import sys
from typing import Any, Iterator

from mxnet.image import ImageDetIter, ImageIter
from mxnet.io import DataIter, MXDataIter, NDArrayIter, ResizeIter
from mxnet.module import BaseModule
from mxnet.recordio import MXRecordIO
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


def record_readers(dataset: Any) -> list[MXRecordIO]:
    """MXNet's readers in a dataset. Threads that share one get each other's records."""
    found, level = {id(dataset): dataset}, [dataset]
    for _ in range(6):
        inside = {id(value): value for each in level for value in _first_members(each)}
        level = [value for key, value in inside.items() if key not in found]
        found.update(inside)
    return [each for each in found.values() if isinstance(each, MXRecordIO)]


def _first_members(thing: Any) -> list[Any]:
    inside: Any = (
        thing if isinstance(thing, (list, tuple, dict)) else getattr(thing, "__dict__", ())
    )
    values = inside.values() if isinstance(inside, dict) else inside
    return list(itertools.islice(values, 64))


def rolls_over(iterator: Any) -> bool:
    """Whether ``pad`` counts real rows that were left over from the pass before."""
    return getattr(iterator, "__dict__", {}).get("last_batch_handle") == "roll_over"


def cursor_of(iterator: Any) -> int | None:
    """Where one of MXNet's Python iterators stands, which shows any other reader."""
    name = _CURSORS.get(type(iterator))
    return getattr(iterator, name) if name else None


def rows_in(iterator: Any) -> int | None:
    """The rows of a stock iterator's pass, which has no ``len``."""
    # ImageDetIter is left out: it skips the images whose boxes an augmenter has cropped away.
    count = {NDArrayIter: "num_data", ImageIter: "num_image"}.get(type(iterator))
    return getattr(iterator, count) if count else None


def iterates_apart(iterator: Any) -> bool:
    """Whether the batches come from ``__iter__``, as in many old examples, not from ``next()``."""
    kind = type(iterator)
    own = {
        name
        for name in ("__iter__", "__next__", "next", "iter_next")
        if getattr(kind, name, None) not in (None, getattr(DataIter, name))
    }
    return own == {"__iter__"} or inspect.isgeneratorfunction(getattr(kind, "__iter__", None))


def at_start(iterator: Any) -> bool:
    """Whether a stock iterator needs no reset, which would draw a shuffle or lose kept rows."""
    if type(iterator) is NDArrayIter:
        return bool(iterator.cursor <= -iterator.batch_size)
    if type(iterator) is BucketSentenceIter:
        return bool(iterator.curr_idx == 0)
    if type(iterator) in (ImageIter, ImageDetIter):
        # Without a list of keys it doesn't count its position, and doesn't shuffle either.
        return iterator.seq is not None and iterator.cur == 0 and iterator._allow_read
    return False


def cores_of(iterator: Any) -> list[MXDataIter]:
    """The C++ iterator that this one is, or those whose batches it may hand on."""
    size = getattr(iterator, "batch_size", None)
    return [
        each
        for each in held_by(iterator)
        if isinstance(each, MXDataIter) and size in (None, 0, each.batch_size)
    ]


@contextlib.contextmanager
def noting_reads(cores: list[MXDataIter]) -> Iterator[list[MXDataIter]]:
    """Gives a list, which ends up with those of the iterators that were read meanwhile."""
    read: list[MXDataIter] = []
    untouched = [core.first_batch is not None for core in cores]
    for core in cores:
        # next() sets this flag to False and reset() to True, so None shows any later call.
        core._debug_at_begin = getattr(core, "_debug_at_begin", None) or None
    yield read
    for core, was in zip(cores, untouched):
        if core._debug_at_begin is False or (was and core.first_batch is None):
            read.append(core)


@contextlib.contextmanager
def ignoring_reset(cores: list[MXDataIter]) -> Iterator[None]:
    """Shield iterators that stand at a pass's start, where one more reset would lose rows."""
    try:
        for core in cores:
            core.reset = lambda: None
        yield
    finally:
        for core in cores:
            vars(core).pop("reset", None)


def called_by_fit() -> bool:
    """Stock ``fit`` makes the same calls as ``predict(reset=False)``, but needs a whole pass."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_name == "__iter__":  # Ours, a subclass's or a wrapper's.
        frame = frame.f_back
    return bool(frame) and frame.f_code is BaseModule.fit.__code__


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
        #: The attributes that a pass's first read has changed, and their values after our last.
        self._counters: list[str] = []
        self._left_at: list[Any] = []

    def before_pass(self) -> None:
        self._cursors = list(map(cursor_of, self._still))
        self._before = dict(self._attributes)

    def after_read(self) -> bool:
        """Note where the iterator stands. Returns whether ``moving`` may be news."""
        before, self._before, count = self._before, None, len(self.moving)
        if before is not None:
            now = dict(self._attributes)
            self._counters = [name for name in now if now[name] is not before.get(name)]
        for place in reversed(range(len(self._still))):
            cursor = self._cursors[place]
            if cursor is None or cursor != cursor_of(self._still[place]):
                self.moving.append(self._still.pop(place))
                del self._cursors[place]
        self._left_at = self._place()
        return before is not None or count < len(self.moving)

    def moved_since(self) -> bool:
        return any(now is not then for now, then in zip(self._place(), self._left_at))

    def _place(self) -> list[Any]:
        place = list(map(self._attributes.get, self._counters))
        # A thread in the class may move these, and the restart would lose rolled-over rows.
        if len(self.moving) > 1 and not any(map(rolls_over, self.moving)):
            place += map(cursor_of, self.moving)
        return place


class EpochsSet:
    """Sees a call of ``set_epoch()``, which may come after an adapter has begun the pass."""

    def __init__(self, *samplers: Any) -> None:
        self._told = [
            (each, getattr(each, "epoch", None)) for each in samplers if hasattr(each, "set_epoch")
        ]

    def changed(self) -> bool:
        return any(getattr(each, "epoch", None) != epoch for each, epoch in self._told)
