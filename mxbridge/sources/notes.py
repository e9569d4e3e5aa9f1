"""What we remember of a user's object between two adapters, without setting an attribute on it."""

from __future__ import annotations

import threading
import weakref
from typing import Any

from ..fetch import forking

# By identity, since a user's class may define __eq__, or have no hash.
_NOTES: dict[int, dict[Any, Any]] = {}


def notes_on(thing: object) -> dict[Any, Any]:
    """A dict that lasts as long as ``thing``; a new one each time if its end can't be seen."""
    if id(thing) not in _NOTES:
        try:
            weakref.finalize(thing, _NOTES.pop, id(thing), None).atexit = False
        except TypeError:
            return {}
    return _NOTES.setdefault(id(thing), {})


def lock_in(notes: dict[Any, Any]) -> Any:
    """The lock that all of an object's readers share, given its notes."""
    key = forking.pid  # A fork may inherit a lock that no thread will release.
    return notes.get(key) or notes.setdefault(key, threading.RLock())
