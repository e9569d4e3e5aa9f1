"""GluonTS's loaders, which yield dicts."""

from __future__ import annotations

from types import GeneratorType
from typing import Any, Iterator

from ..batch.record import Batch
from .base import Length, PassPlan
from .inspection import kind_of
from .iterable import IterableSource


def is_gluonts(thing: Any) -> bool:
    """Whether it is a loader, or a dataset that may be mistaken for one."""
    own = any(base.__module__.startswith("gluonts.") for base in type(thing).__mro__)
    return own or (type(thing) is list and bool(thing) and _is_series(thing[0]))


def _is_series(entry: Any) -> bool:
    # In a batch, the start dates come as a list.
    return isinstance(entry, dict) and kind_of(entry.get("start"), "pandas", "Period")


class GluonTSSource(IterableSource):
    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        name, counted = "GluonTS loader", self.length().batches is not None
        self.learn(name=name, endless=_is_endless(loader), continues=counted)
        self._new_arrays = _ends_with_batchify(loader)
        self._unseen = True

    def read(self, plan: PassPlan, skip: int) -> Iterator[Batch]:
        for batch in super().read(plan, skip):
            if self._unseen and _is_series(dict(zip(batch.names, batch.arrays))):
                raise TypeError(
                    "a source must give batches, but this is a GluonTS dataset, of whole series. "
                    "Wrap it first, in a TrainDataLoader or a ValidationDataLoader."
                )
            self._unseen = False
            batch.owned = self._new_arrays
            yield batch

    def length(self) -> Length:
        # len() of a validation loader runs through it, and a count is only a limit on finite data.
        counted = kind_of(self._iterable, "gluonts", "IterableSlice")
        return Length(
            self._iterable.length if counted and _is_endless(self._iterable.iterable) else None
        )


def _layers(thing: Any) -> Iterator[Any]:
    """A loader's wrappers, from the outside down to its data."""
    while thing is not None:
        if isinstance(thing, GeneratorType):
            # TrainDataLoader keeps only a generator made by its dataset's __iter__.
            thing = thing.gi_frame and thing.gi_frame.f_locals.get("self")
        else:
            yield thing
            thing = getattr(thing, "base_dataset", getattr(thing, "iterable", None))


def _is_endless(loader: Any) -> bool:
    for layer in _layers(loader):
        if kind_of(layer, "gluonts", "Cyclic"):
            return True
        if kind_of(layer, "gluonts", "IterableSlice") and layer.length is not None:
            return False
    return False


def _ends_with_batchify(loader: Any) -> bool:
    """Whether the last step is GluonTS's own stack_fn, which makes new arrays for each batch."""
    outer = (layer for layer in _layers(loader) if not kind_of(layer, "gluonts", "IterableSlice"))
    step: Any = getattr(next(outer, None), "transformation", None)
    while getattr(step, "transformations", None):
        step = step.transformations[-1]
    while hasattr(step, "func"):  # An AdhocTransform, and often a partial inside it.
        step = step.func
    name = getattr(step, "__module__", None), getattr(step, "__name__", None)
    return name == ("gluonts.mx.batchify", "batchify")
