"""Any iterable of batches. One that has ``reset()`` gets it before each pass."""

from __future__ import annotations

import itertools
import operator
import warnings
from collections import abc
from types import FunctionType
from typing import Any, Iterator

from mxnet.gluon.data import DataLoader

from ..batch.record import Batch, looks_unstacked, unpack
from .base import Length, PassPlan, Source, len_of
from .inspection import EpochsSet, cores_of, noting_reads
from .records import Records, is_data_batch


class IterableSource(Source):
    def __init__(self, iterable: Any) -> None:
        # A subclass of Gluon's loader makes its own batches, as GluonCV's do.
        loader = isinstance(iterable, DataLoader)
        super().__init__(
            type(iterable).__name__,
            endless=_is_endless(iterable),
            text=loader,
            background=bool(loader and getattr(iterable, "_num_workers", 0)),
        )
        self._iterable = iterable
        self._sampler = getattr(iterable, "_batch_sampler", None)
        self._epochs_set = EpochsSet()
        #: The last pass, None before the first, and whether it was read to its end.
        self._last: PassPlan | None = None
        self._finished = False
        #: It is its own iterator, and hasn't been seen to start again.
        self._may_go_on = isinstance(iterable, abc.Iterator)

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        last, finished = self._last, self._finished
        if callable(getattr(self._iterable, "reset", None)):
            self._iterable.reset()
            self._may_go_on = False
        doubted = self._may_go_on and last is not None
        if doubted and not _has_own_iter(self._iterable):
            raise self._spent()
        self._last, self._finished, sampler = plan, False, self._sampler
        self._epochs_set = EpochsSet(self._iterable, sampler, getattr(sampler, "_sampler", None))
        batches = self._batches()
        first = next(batches, None)
        if first is None and doubted:
            raise self._spent()
        if first is not None:
            yield first
            del first
        if doubted and last is not None:
            # By now the stream has noted in the plan how this pass began.
            self._may_go_on = not finished and plan.get("checksum") != last.get("checksum")
            if self._may_go_on:
                warnings.warn(
                    f"this {self.traits.name} is its own iterator and was left in mid-pass, so "
                    "this pass may lack the batches already read. Give it a reset() method.",
                    stacklevel=2,
                )
        yield from batches
        self._finished = True

    def length(self) -> Length:
        return Length(len_of(self._iterable))

    def disturbed(self) -> bool:
        return self._epochs_set.changed()

    def _batches(self) -> Iterator[Batch]:
        with noting_reads(cores_of(self._iterable)) as cores:
            items = itertools.chain(self._iterable)  # Its __iter__ must run only once.
            first = list(itertools.islice(items, 1))
        # Anything but a plain list or tuple may refill one buffer.
        stored, records = type(self._iterable) in (list, tuple), None
        samples = getattr(self._sampler, "_batch_size", 0)
        for item in itertools.chain(first, items):
            if type(item) in (tuple, dict) or not is_data_batch(item):
                batch = unpack(item, 0, stored)
                if first:
                    batch.unstacked = looks_unstacked(first.pop(), samples)
                yield batch
            elif cores:
                raise TypeError(
                    f"this {self.traits.name} hands on the batches of one of MXNet's C++ "
                    "iterators, whose pad can be corrected only inside a DataIter. Give the class "
                    "provide_data and reset()."
                )
            else:
                first.clear()
                records = records or Records(self._iterable, item)
                yield records.read(self, item)

    def _spent(self) -> RuntimeError:
        return RuntimeError(
            f"this {self.traits.name} is spent: it can be read only once, and a second pass was "
            "asked for. Pass something that starts again, such as a list, a DataLoader, or an "
            "object whose __iter__ makes a new generator."
        )


def _has_own_iter(iterator: Any) -> bool:
    """Whether ``iter()`` could start it again, which for Python's own iterators it never does."""
    method = type(iterator).__iter__
    return isinstance(method, FunctionType) and method is not abc.Iterator.__iter__


def _is_endless(iterable: Any) -> bool:
    if isinstance(iterable, itertools.repeat):
        return operator.length_hint(iterable, -1) < 0
    return isinstance(iterable, itertools.cycle)
