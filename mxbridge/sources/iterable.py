"""Any iterable of batches, other libraries' loaders included. No such library is imported."""

from __future__ import annotations

import itertools
import operator
from collections import abc
from types import FunctionType, GeneratorType
from typing import Any, Iterator

from mxnet.io import DataBatch

from ..batch.record import Batch, looks_unstacked, unpack
from ..fetch.collate import collate
from ..samplers import SeededSampler
from .base import Description, Length, PassPlan, Source, Stated, in_turn, len_of
from .data_iter import DataBatchReader
from .gluon import SeededOrder
from .inspection import cores_of, kind_of, shadowed

# An iterator that was left in mid-pass is read to its end, unless it seems to have none.
_MOST_LEFT_OVER = 1000


class IterableSource(Source):
    def __init__(self, iterable: Any, stated: Stated | None) -> None:
        self._iterable, self._name = iterable, type(iterable).__name__
        self._records = DataBatchReader(iterable, stated)
        # PyTorch's loader and subclasses of Gluon's make their own batches from a sampler.
        sampler = getattr(iterable, "_batch_sampler", getattr(iterable, "batch_sampler", None))
        self._order = SeededOrder(sampler) if isinstance(sampler, SeededSampler) else None
        self._sampler: Any = sampler
        self._is_own_iterator = isinstance(iterable, abc.Iterator)
        self._begun = self._in_mid_pass = False

    @property
    def description(self) -> Description:
        iterable, own = self._iterable, self._records.description
        if kind_of(iterable, "gluonts"):
            return _describe_gluonts(iterable)
        if kind_of(iterable, "torch", "DataLoader"):
            own = _describe_torch(iterable)
        elif not kind_of(iterable, "deep500"):  # Deep500's len() leaves out a short last batch.
            own = own._replace(length=Length(len_of(iterable)))
        repeats = type(iterable) is itertools.repeat and operator.length_hint(iterable, -1) < 0
        inner = getattr(self._sampler, "_sampler", None)
        own = own._replace(
            shuffles=own.shuffles or kind_of(inner, "mxnet", "RandomSampler"),
            rereads=type(iterable) in (list, tuple),
            endless=repeats or type(iterable) is itertools.cycle,
            background=any(getattr(iterable, name, 0) for name in ("num_workers", "_num_workers")),
        )
        # The loader may make any number of batches from the sampler's.
        return self._order.describe(own)._replace(length=own.length) if self._order else own

    def plan(self) -> PassPlan:
        return self._order.plan() if self._order else {}

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        iterable, batches = self._iterable, self._batches(plan)
        if self._order:
            self._order.check(plan, 0)
            batches = iter(self._order.marked(batches, plan, 0))
        if not (self._is_own_iterator or getattr(iterable, "persistent_workers", False)):
            return batches
        # All readers share one place, which Deep500's samplers show as batch_idx.
        return in_turn(self._name, iterable, batches, lambda: getattr(iterable, "batch_idx", None))

    def _batches(self, plan: PassPlan) -> Iterator[Batch]:
        (first, items), iterable = self._start(plan), self._iterable
        samples = getattr(self._sampler, "_batch_size", 0)
        # Anything else may refill one buffer.
        owned = type(iterable) in (list, tuple) or _ends_with_batchify(iterable)
        unstacked = kind_of(iterable, "deep500", "ChoiceSampler")
        for item in itertools.chain(first, items):
            if type(item) in (tuple, dict) or not _is_data_batch(item):
                batch = unpack(collate(item) if unstacked else item, 0, owned)
                if first:
                    _refuse_series(first.pop())
                    batch.unstacked = looks_unstacked(item, samples)
            elif first and first.pop() and any(not c.first_batch for c in cores_of(iterable)):
                raise TypeError(
                    f"this {self._name} hands on the batches of one of MXNet's C++ iterators, "
                    "whose pad can be corrected only inside a DataIter. Give the class "
                    "provide_data and reset()."
                )
            else:
                batch = self._records.read(item)
            yield batch
        self._in_mid_pass = False

    def _start(self, plan: PassPlan) -> tuple[list[Any], Iterator[Any]]:
        """Start the iterable again. Return its first item, in a list, and its other items."""
        iterable, doubted = self._iterable, self._begun and self._is_own_iterator
        if callable(getattr(iterable, "reset", None)):
            doubted = False
            iterable.reset()
        elif doubted and not self._brought_to_start():
            raise self._spent()
        self._begun = self._in_mid_pass = True
        if self._order:
            self._sampler.epoch = plan["number"]
        items = itertools.chain(iterable)  # The iterable's __iter__ must run only once.
        first = list(itertools.islice(items, 1))
        if self._order:
            self._order.start(plan, 0)
        if doubted and not first:
            raise self._spent()
        return first, items

    def _brought_to_start(self) -> bool:
        """For an object that is its own iterator. Python's own iterators never start again."""
        method = type(self._iterable).__iter__
        if not isinstance(method, FunctionType):
            return False
        only_returns_self = method.__code__.co_code == abc.Iterator.__iter__.__code__.co_code
        left_over = self._iterable if self._in_mid_pass and only_returns_self else ()
        return next(itertools.islice(left_over, _MOST_LEFT_OVER, None), None) is None

    def _spent(self) -> RuntimeError:
        return RuntimeError(
            f"this {self._name} is spent: it can be read only once, and a second pass was asked "
            "for. Pass something that starts again, such as a list or an object with reset(), or "
            "go on from pass to pass with num_batches."
        )


class NNablaSource(Source):
    """NNabla's iterators, asked for a short batch where a full one would cross the epoch's end.

    Cutting NNabla's own batches anew would not do. The next shuffle begins only after the batch
    that crosses, so from the second epoch on some rows come twice and others never.
    """

    def __init__(self, iterator: Any) -> None:
        self._iterator, self._size, self._rows = iterator, int(iterator.batch_size), iterator.size

    @property
    def description(self) -> Description:
        return Description(
            "NNabla iterator",
            Length.of(self._rows, self._size),
            {"samples": self._rows},
            self._size,
            self._rows,
            steady=True,
            # NNabla's thread reads only full batches, and hangs on an error. Ours replaces it.
            prefetch=int(hasattr(self._iterator, "_next_thread")),
        )

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        it = self._iterator
        return in_turn("NNabla iterator", it, self._batches(), lambda: (it.epoch, it.position))

    def _batches(self) -> Iterator[Batch]:
        opening, iterator, data = self._end_thread(), self._iterator, self._iterator._data_source
        if opening is None and data.position:
            # The memory cache gives wrong rows if it is shuffled before it is full.
            while getattr(data, "_on_memory", False) and len(data._cache) < self._rows:
                data.next()
            data.reset()
            data.apply_order()
        for start in range(0, self._rows, self._size):
            rows = min(self._size, self._rows - start)
            with shadowed(iterator, _batch_size=rows, _stop_exhausted=False):
                fields, opening = opening or iterator.next(), None
            if fields is None:
                raise ValueError(
                    "an NNabla data source must give a sample for each position, but gave None at "
                    f"{iterator.position - 1}. Leave that sample out of the source."
                )
            yield Batch(tuple(iterator.variables), list(fields), rows, ordered=True)

    def _end_thread(self) -> Any:
        """Take the batch that NNabla's thread has read. Return it if it opens the first epoch."""
        iterator = self._iterator
        if not iterator._use_thread:
            return None
        iterator._next_thread.join()
        iterator._use_thread = False
        fields, resets = (None, 0) if iterator._queue.empty() else iterator._queue.get()
        opens = not (iterator.epoch or resets) and iterator.position == self._size < self._rows
        return fields if opens else None


def _is_data_batch(item: object) -> bool:
    return isinstance(item[0] if type(item) is list and item else item, DataBatch)


def _describe_torch(loader: Any) -> Description:
    size, streams = loader.batch_size, kind_of(loader.dataset, "torch", "IterableDataset")
    length = Length() if streams else Length(len_of(loader), size)  # A stream's len() is a guess.
    if length.batches and size and not loader.drop_last:
        length = Length.of(len(loader.sampler), size)
    return Description(
        "PyTorch DataLoader",
        length,
        {"samples": len_of(loader.dataset)},
        # A full first batch tells better, since a collate_fn may make any number of rows.
        batch_size=size if streams or length.batches == 1 else None,
        total_rows=length.last_rows if length.batches == 1 else None,
        # Two loaders whose generators were seeded alike do share an order.
        shuffles=kind_of(loader.sampler, "torch", "RandomSampler") and not loader.sampler.generator,
    )


def _describe_gluonts(loader: Any) -> Description:
    # len() of a validation loader runs through it, and on finite data a count is only a limit.
    count = endless = None
    for layer in reversed(list(_layers(loader))):
        if kind_of(layer, "gluonts", "Cyclic"):
            endless = True
        elif kind_of(layer, "gluonts", "IterableSlice") and layer.length is not None:
            count, endless = (layer.length if endless and layer is loader else None), False
    return Description(
        "GluonTS loader", Length(count), endless=bool(endless), continues=count is not None
    )


def _layers(thing: Any) -> Iterator[Any]:
    """A GluonTS loader's wrappers, from the outside down to its data."""
    while thing is not None:
        if isinstance(thing, GeneratorType):
            # TrainDataLoader keeps only a generator made by its dataset's __iter__.
            thing = thing.gi_frame and thing.gi_frame.f_locals.get("self")
        else:
            yield thing
            thing = getattr(thing, "base_dataset", getattr(thing, "iterable", None))


def _ends_with_batchify(loader: object) -> bool:
    """Whether the last step is GluonTS's own stack_fn, which makes new arrays for each batch."""
    layers = _layers(loader if kind_of(loader, "gluonts") else None)
    outer = (layer for layer in layers if not kind_of(layer, "gluonts", "IterableSlice"))
    step: Any = getattr(next(outer, None), "transformation", None)
    while getattr(step, "transformations", None):
        step = step.transformations[-1]
    while hasattr(step, "func"):  # An AdhocTransform, and often a partial inside it.
        step = step.func
    name = getattr(step, "__module__", None), getattr(step, "__name__", None)
    return name == ("gluonts.mx.batchify", "batchify")


def _refuse_series(item: object) -> None:
    # In a batch, the start dates come as a list.
    if isinstance(item, dict) and kind_of(item.get("start"), "pandas", "Period"):
        raise TypeError(
            "a source must give batches, but this is a GluonTS dataset, of whole series. Wrap it "
            "first, in a TrainDataLoader or a ValidationDataLoader."
        )
