"""Any iterable of batches. One that has ``reset()`` gets it each pass."""

from __future__ import annotations

import itertools
from collections.abc import Iterator as AnyIterator
from typing import Any, Iterator

from ..batch.record import Batch, refuse_unstacked, unpack
from .base import Length, Source, spent
from .cpp_iter import cores_of
from .records import from_data_batch, is_data_batch


class IterableSource(Source):
    def __init__(self, iterable: Any) -> None:
        super().__init__(type(iterable).__name__)
        self._iterable = iterable
        # Anything but a plain list or tuple may refill one buffer.
        self._stored = type(iterable) in (list, tuple)
        self._started = False
        # A subclass of Gluon's loader that makes its own batches, as GluonCV's do.
        self._usual_rows = getattr(getattr(iterable, "_batch_sampler", None), "_batch_size", 0)
        self.endless = isinstance(iterable, itertools.cycle) or (
            isinstance(iterable, itertools.repeat) and _repeats_for_ever(iterable)
        )

    def batches(self) -> Iterator[Batch]:
        if callable(getattr(self._iterable, "reset", None)):
            self._iterable.reset()
        elif self._started and _one_shot(self._iterable):
            raise spent(self.name)
        self._started = True
        for item in self._iterable:
            if is_data_batch(item):
                self._refuse_hidden_iterators()
                yield from_data_batch(self, item, self._iterable)
            else:
                if self._usual_rows:
                    refuse_unstacked(item, self._usual_rows)
                yield unpack(item, owned=self._stored)

    def _refuse_hidden_iterators(self) -> None:
        if self.batch_size is None and cores_of(self._iterable):
            raise TypeError(
                f"this {self.name} hands on the batches of one of MXNet's C++ iterators, whose pad "
                "can be corrected only inside a DataIter. Give the class provide_data and reset()."
            )

    def length(self) -> Length:
        try:
            return Length(len(self._iterable))
        except (TypeError, NotImplementedError):
            return Length()


def _one_shot(iterable: Any) -> bool:
    # A hand-written iterator may start again in __iter__, but not if that only returns self.
    code = getattr(getattr(type(iterable), "__iter__", None), "__code__", None)
    return isinstance(iterable, AnyIterator) and not (code and code.co_names)


def _repeats_for_ever(repeat: Any) -> bool:
    try:
        repeat.__length_hint__()
    except TypeError:
        return True
    return False
