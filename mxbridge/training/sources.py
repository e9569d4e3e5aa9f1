"""Opens a source for a module: as it is where stock's calls give each row once, else adapted."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import mxnet as mx
from mxnet.io import DataBatch, DataDesc, DataIter, MXDataIter
from mxnet.module import BaseModule

from ..adapters.data_iter import DataLoaderIter
from ..batch.host import TYPE_CODES
from ..sources.data_batch import descriptors, pad_is_reliable
from ..sources.data_iter import refuse_mispaired_labels, stock_length
from ..sources.inspection import acts_as_data_iter, at_start, cursor_of, notes_on, rolls_over
from ..stream.fields import IfPresent
from . import stock

_LEFT = "score or predict has left the iterator in mid-pass"


class Inputs(NamedTuple):
    """A module's symbol, and the names of its data and of its labels."""

    symbol: mx.sym.Symbol
    data: list[str]
    labels: list[str]


class Fields(NamedTuple):
    """An iterator's ``provide_data`` and ``provide_label``."""

    data: Sequence[DataDesc]
    labels: Sequence[DataDesc]

    @property
    def names(self) -> list[list[str]]:
        return [[desc.name for desc in side] for side in self]


def mismatch(data: Sequence[str], labels: Sequence[str], *given: Sequence[Any]) -> ValueError:
    return ValueError(
        f"The module takes data {list(data)} and labels {list(labels)}, but was given data "
        f"{list(given[0])} and labels {list(given[1])}. Make the module's data_names and "
        "label_names agree with the iterator's."
    )


class OpenSource:
    """A DataIter is not read before the module is ready, so the iterator may use the model."""

    def __init__(
        self, source: Any, module: BaseModule, inputs: Inputs, labelled: bool, reset: bool
    ) -> None:
        # Wrapping starts a pass, so it would lose the place that reset=False asks to keep.
        if not reset and not isinstance(source, DataIter):
            raise ValueError(
                f"reset=False needs an iterator that keeps its place, which a "
                f"{type(source).__name__} doesn't. Wrap it in a DataLoaderIter first."
            )
        self.source, self._module, self._inputs, self._labelled = source, module, inputs, labelled
        as_it_is = isinstance(source, DataLoaderIter) or not reset
        self._declares = as_it_is or (acts_as_data_iter(source) and _declares_fields(source))
        self._adapts = not as_it_is and (not self._declares or _needs_adapter(source, module))
        #: The loops call the user's own iterator, which is no adapter.
        self.is_direct = not self._adapts and not isinstance(source, DataLoaderIter)
        #: ``fit`` has more of this epoch to read.
        self.in_mid_pass, self._notes = False, notes_on(source)
        refuse_mispaired_labels(source)

    @functools.cached_property
    def fields(self) -> Fields:
        holder = self.source if self._declares else self.batches
        return Fields(descriptors(holder, "data"), descriptors(holder, "label"))

    @functools.cached_property
    def batches(self) -> DataIter:
        """What the loops read."""
        if not self._adapts:
            return self.source
        if not self._declares:
            return self._with_the_modules_inputs()
        data, labels = self.fields.names
        return DataLoaderIter(self.source, data, IfPresent(labels), None, last_batch="keep")

    @property
    def stream(self) -> Any:
        """The adapter's stream, which has its position, or None for a direct iterator."""
        return None if self.is_direct else self.batches._stream

    @property
    def innermost(self) -> Any:
        """The source, or what the source wraps if the user has made it an adapter."""
        return self.stream.wrapped if isinstance(self.source, DataLoaderIter) else self.source

    @property
    def last_rows(self) -> int | None:
        """The real rows of a pass's last batch, where that is known without reading."""
        length = self.stream.length() if self.stream else stock_length(self.source)
        return length and length.last_rows

    def shapes_to_bind(self) -> dict[str, Any]:
        """The arguments of ``bind``: those of the fields that the module takes."""
        (symbol, data, labels), fields = self._inputs, [*self.fields.data, *self.fields.labels]
        # To stock, a label that the module wasn't told of is an input all the same.
        labels = labels or [n for n in self.fields.names[1] if n in symbol.list_arguments()]
        if not self._module.binded and not {*data, *labels} <= {desc.name for desc in fields}:
            raise mismatch(data, labels, *self.fields.names)
        label_shapes = [desc for desc in fields if desc.name in labels and desc.name not in data]
        data_shapes = [desc for desc in fields if desc.name in data] or self.fields.data
        return {"data_shapes": data_shapes, "label_shapes": label_shapes or None}

    def first_batches(self, count: int | None, reset: bool) -> Iterator[DataBatch]:
        if reset:
            self.batches.reset()
        self._notes[_LEFT] = True
        for number, batch in enumerate(self.batches):
            if number == count:
                return
            yield batch
            # Stock reads one batch too many, which an iterator that is to go on would lose.
            if number + 1 == count and not (reset and self.is_direct):
                return
        self._notes[_LEFT] = False

    def rewind(self) -> None:
        """Stock's ``fit`` would go on where a ``score`` has stopped, and so miss rows."""
        # A needless reset would draw another shuffle than stock's. An adapter makes none.
        known = not self.is_direct or cursor_of(self.source) is not None
        if (self._notes.pop(_LEFT, False) or known) and not at_start(self.batches):
            self.batches.reset()

    def start_pass(self) -> tuple[int, DataBatch, Iterator[DataBatch]]:
        """The first batch's number, that batch and the rest. Stock fails on a spent iterator."""
        if (first := next(batches := iter(self.batches), None)) is None:
            self.batches.reset()
            if (first := next(batches := iter(self.batches), None)) is None:
                raise ValueError("train_data has no batch, even after reset().")
        return 0, first, batches

    def leave_reset(self) -> None:
        """As stock's ``fit`` leaves its iterator."""
        if self._adapts and acts_as_data_iter(self.source):
            self.source.reset()

    def close(self) -> None:
        if self._adapts and "batches" in vars(self):
            self.batches.close()

    def _with_the_modules_inputs(self) -> DataLoaderIter:
        """The types and layouts are as bound, or before that as the symbol declares them."""
        (symbol, data, labels), module = self._inputs, self._module
        if module.binded:
            bound = [*module.data_shapes, *(module.label_shapes or ())]
            labels = labels or [desc.name for desc in bound if desc.name not in data]
            bound = [desc for desc in bound if desc.name in data + labels]
            types = {desc.name: desc.dtype for desc in bound}
            layouts = {d.name: d.layout for d in bound if DataDesc.get_batch_axis(d.layout)}
        else:
            declared = {name: symbol.attr_dict().get(name, {}) for name in data + labels}
            codes = {str(code): dtype for dtype, code in TYPE_CODES.items()}
            types = {n: codes.get(own.get("__dtype__"), "float32") for n, own in declared.items()}
            layouts = {n: own["__layout__"] for n, own in declared.items() if "__layout__" in own}
        wanted = labels if self._labelled else IfPresent(labels)
        return DataLoaderIter(
            self.source, data, wanted, types, last_batch="keep", layout=layouts or None
        )


def _declares_fields(iterator: Any) -> bool:
    """Without running a property, which ``fields`` will do."""
    names = "provide_data", "provide_label"
    found = [inspect.getattr_static(iterator, name, iterator) for name in names]
    present = (each is not iterator or hasattr(iterator, n) for each, n in zip(found, names))
    return found[0] is not None and all(present)


def _needs_adapter(iterator: Any, module: BaseModule) -> bool:
    kind = type(iterator)
    loops = hasattr(kind, "__iter__") and (hasattr(kind, "__next__") or not hasattr(kind, "next"))
    # PrefetchingIter hangs when its source raises. Both wrappers drop bucket_key.
    hides = kind is mx.io.PrefetchingIter or (
        kind is mx.io.ResizeIter and isinstance(module, stock.BucketingModule)
    )
    return not loops or hides or not pad_is_reliable(iterator)


class _RealRows(int):
    """A ``pad`` that is stale, or that counts rows which were kept from the pass before."""


class _WrappedRows(int):
    """A ``pad`` that counts the next pass's first rows, which that pass will leave out."""


def pad_is_filler(batch: DataBatch, is_train: bool) -> bool:
    """False where leaving out ``pad`` rows would lose data, in a loop of the user's own."""
    kind = type(getattr(batch[0] if isinstance(batch, list) and batch else batch, "pad", 0))
    return not (kind is _RealRows or (is_train and kind is _WrappedRows))


def _marking_pad(stock_next: Callable[[Any], DataBatch]) -> Callable[[Any], DataBatch]:
    """Only the iterator knows what its ``pad`` means, and ``forward`` sees only the batch.

    So MXNet's iterators are made to give the same number as a subclass of int, which also passes
    through users' wrappers.
    """

    @functools.wraps(stock_next)
    def marking_next(iterator: Any) -> DataBatch:
        batch = stock_next(iterator)
        if batch.pad and rolls_over(iterator):
            batch.pad = _RealRows(batch.pad)
        elif batch.pad and isinstance(iterator, MXDataIter) and batch.index is not None:
            if not batch.index.any():  # ImageRecordIter gives 0 as every row's id.
                batch.pad = _RealRows(batch.pad)
            elif batch.pad < len(batch.index) and batch.index[-batch.pad] == 0:
                batch.pad = _WrappedRows(batch.pad)
        return batch

    return marking_next


for _kind in MXDataIter, mx.io.NDArrayIter, mx.image.ImageIter, mx.image.ImageDetIter:
    _kind.next = _marking_pad(_kind.next)
