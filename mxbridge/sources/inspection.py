"""Every look at a user's iterator that goes beyond its protocol, each with its reason."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import threading
import weakref
from types import ModuleType
from typing import Any, Iterator

from mxnet.image import ImageDetIter, ImageIter
from mxnet.io import DataIter, MXDataIter, NDArrayIter, ResizeIter
from mxnet.recordio import MXRecordIO
from mxnet.rnn import BucketSentenceIter

from ..fetch import forking

_CURSORS = {
    NDArrayIter: "cursor",
    ImageIter: "cur",
    ImageDetIter: "cur",
    BucketSentenceIter: "curr_idx",
}
_CONTAINERS = list, tuple, dict
# A search looks into so many objects, and at so many members of a container.
_MOST_OBJECTS, _MOST_MEMBERS = 2048, 64
# By identity, since a user's class may define __eq__, or have no hash.
_NOTES: dict[int, dict[object, Any]] = {}


def notes_on(thing: object) -> dict[object, Any]:
    """What all adapters remember of a user's object, in a dict that lasts as long as the object."""
    if id(thing) not in _NOTES:
        try:
            weakref.finalize(thing, _NOTES.pop, id(thing), None).atexit = False
        except TypeError:
            return {}
    return _NOTES.setdefault(id(thing), {})


def lock_on(thing: object) -> threading.RLock:
    """The lock that an object's readers share. A fork gets a new lock, which no thread holds."""
    return notes_on(thing).setdefault(forking.pid, threading.RLock())


@contextlib.contextmanager
def shadowed(thing: object, **attributes: object) -> Iterator[None]:
    """Give an object these attributes for the length of a block."""
    own = vars(thing)
    before = {name: own[name] for name in attributes if name in own}
    try:
        own.update(attributes)
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def kind_of(thing: object, package: str, name: str | None = None) -> bool:
    """``isinstance`` for a class, or else any class, of a library that is never imported here."""
    return any(
        name in (None, base.__name__) and base.__module__.partition(".")[0] == package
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
    found = [*nested_in(iterator, resized), *_inside(iterator, () if resized else (ResizeIter,))]
    held = (each for each in found if hasattr(type(each), "reset") and acts_as_data_iter(each))
    return list({id(each): each for each in [iterator, *held]}.values())


def nested_in(iterator: Any, resized: bool) -> list[Any]:
    """Of ``held_by``, those with no helper in between. Checkpoints store them in this order."""
    found = {id(iterator): iterator}
    for each in (queue := [iterator]):
        if isinstance(each, ResizeIter) and not resized:
            continue
        for value in list(getattr(each, "__dict__", {}).values()):
            values = value.values() if isinstance(value, dict) else value
            for inner in values if isinstance(value, _CONTAINERS) else [value]:
                if not hasattr(type(inner), "reset"):
                    break  # It may be a list of millions of samples.
                if id(inner) not in found and acts_as_data_iter(inner):
                    queue.append(found.setdefault(id(inner), inner))
    return queue


def holds_record_reader(dataset: object) -> bool:
    """Threads that share one of MXNet's record readers get each other's records."""
    return any(isinstance(each, MXRecordIO) for each in _inside(dataset, ()))


def _inside(thing: object, closed: tuple[type, ...]) -> list[Any]:
    """What an object's attributes and containers hold, nearest first. Ours are not looked into."""
    seen, queue = {id(thing)}, [thing]
    for each in itertools.islice(queue, _MOST_OBJECTS):
        kind = type(each)
        is_ours = str(kind.__module__).startswith("mxbridge.") and each is not thing
        if is_ours or issubclass(kind, (ModuleType, type, *closed)):
            continue
        holder: Any = each if issubclass(kind, _CONTAINERS) else getattr(each, "__dict__", ())
        members = holder.values() if isinstance(holder, dict) else holder
        # A container may have millions of samples, unless it is one of iterators.
        whole = holder is not each or hasattr(type(next(iter(members), None)), "reset")
        for member in list(itertools.islice(members, None if whole else _MOST_MEMBERS)):
            holds = issubclass(type(member), _CONTAINERS) or type(member).__dictoffset__
            if holds and id(member) not in seen:
                seen.add(id(member))
                queue.append(member)
    return queue[1:]


def rolls_over(iterator: Any) -> bool:
    """Whether ``pad`` counts real rows that were left over from the pass before."""
    return getattr(iterator, "__dict__", {}).get("last_batch_handle") == "roll_over"


def shuffles(iterator: Any) -> bool:
    """Whether one of MXNet's iterators, or a subclass, draws an order of its own."""
    asked = isinstance(iterator, (NDArrayIter, ImageIter)) and getattr(iterator, "shuffle", False)
    return bool(asked) or isinstance(iterator, BucketSentenceIter)


def cursor_of(iterator: Any) -> int | None:
    """Where one of MXNet's Python iterators stands, which shows any other reader."""
    name = _CURSORS.get(type(iterator))
    return getattr(iterator, name) if name else None


def inherited_cursor(iterator: Any) -> int | None:
    """The same for a subclass too, whose own code may move the cursor or never use it."""
    names = (_CURSORS[kind] for kind in type(iterator).__mro__ if kind in _CURSORS)
    return next((getattr(iterator, name, None) for name in names), None)


def rows_in(iterator: Any) -> int | None:
    """The rows of a stock iterator's pass, which has no ``len``."""
    # ImageDetIter is left out: it skips the images whose boxes an augmenter has cropped away.
    count = {NDArrayIter: "num_data", ImageIter: "num_image"}.get(type(iterator))
    return getattr(iterator, count) if count else None


def filler_in(iterator: Any, given: int) -> int:
    """A stock iterator's filler, if the iterator has just ended a pass of ``given`` rows."""
    rows = rows_in(iterator)
    if not rows or iterator.last_batch_handle != "pad" or given % iterator.batch_size:
        return 0
    ended = iterator.getpad() if type(iterator) is NDArrayIter else not iterator._allow_read
    return given - rows if ended and given - rows < iterator.batch_size else 0


def iterates_apart(iterator: Any) -> bool:
    """Whether the batches come from ``__iter__``, as in many old examples, not from ``next()``."""
    kind = type(iterator)
    own = {
        name
        for name in ("__iter__", "__next__", "next", "iter_next")
        if getattr(kind, name, None) not in (None, getattr(DataIter, name))
    }
    return own == {"__iter__"} or inspect.isgeneratorfunction(getattr(kind, "__iter__", None))


def is_self_contained(iterator: Any) -> bool:
    """Whether a user's class makes its batches in its own ``next()``, from no other iterator."""
    alone = cursor_of(iterator) is None and len(held_by(iterator, resized=True)) == 1
    return alone and not iterates_apart(iterator)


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


def cores_of(iterator: object) -> list[MXDataIter]:
    """The C++ iterator that this iterator is, or those whose batches it may hand on."""
    size = getattr(iterator, "batch_size", None)
    cores = [each for each in held_by(iterator) if isinstance(each, MXDataIter)]
    return [core for core in cores if size in (None, 0, core.batch_size)]
