"""The part of both module classes that saves a job and goes on from there."""

from __future__ import annotations

from .reading import Reader


class Resumable(Reader):
    """Stands between a module class and the loops of :class:`Reader`."""
