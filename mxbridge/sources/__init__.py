"""Each foreign way of giving batches, as a source."""

from __future__ import annotations

from typing import Any, Mapping

from mxnet import io
from mxnet.gluon.data import Dataset

from .base import Source, Stated
from .cpp_iter import MXDataIterSource
from .data_iter import DataIterSource
from .gluon import GluonSource, is_stock_loader
from .inspection import acts_as_data_iter, cores_of, kind_of
from .iterable import IterableSource, NNablaSource
from .merged import Merged, MergedSource, PrefetchedSource, ResizedSource


def open_source(thing: Any, stated: Stated | None) -> Source:
    """The source that knows how to read ``thing``."""
    # A subclass of an adapter may change the batches, so it is read like a user's class.
    if "_as_source" in vars(type(thing)):
        return thing._as_source()
    if isinstance(thing, Merged):
        parts = [open_source(each, stated) for each in thing.sources]
        return MergedSource(parts, thing.generated, stated)
    if is_stock_loader(thing):
        return GluonSource(thing)
    if type(thing) is io.ResizeIter:
        return ResizedSource(thing, open_source(thing.data_iter, stated))
    if type(thing) is io.PrefetchingIter:
        return PrefetchedSource(thing, open_source, stated)
    if acts_as_data_iter(thing):
        return (MXDataIterSource if cores_of(thing) else DataIterSource)(thing, stated)
    if kind_of(thing, "nnabla", "DataIterator"):
        return NNablaSource(thing)
    _refuse_samples(thing)
    return IterableSource(thing, stated)


def _refuse_samples(thing: Any) -> None:
    name = type(thing).__name__
    indexed = kind_of(thing, "torch", "Dataset") and not hasattr(thing, "__iter__")
    if indexed or isinstance(thing, Dataset) or kind_of(thing, "deep500", "Dataset"):
        raise TypeError(
            f"a source must give batches, but this {name} is a Dataset, of single samples. "
            "Wrap it first, as in DataLoader(dataset, batch_size=32)."
        )
    # (data, labels), as opposed to a tuple of batches that are lone arrays.
    axes = {getattr(each, "ndim", None) for each in thing} if type(thing) is tuple else set()
    if hasattr(thing, "shape") or isinstance(thing, Mapping) or len(axes - {None}) > 1:
        raise TypeError(
            f"a source must give batches, but this {name} holds the data itself. Wrap it first, as "
            "in DataLoader(ArrayDataset(data, labels), batch_size=32), or put one batch in a list."
        )
    iterable = hasattr(thing, "__iter__") or hasattr(thing, "__getitem__")
    if isinstance(thing, (str, bytes)) or not iterable:
        advice = "Call it, and pass the result." if callable(thing) else ""
        raise TypeError(
            f"a source must be a DataLoader, a DataIter or an iterable of batches, but is "
            f"{thing!r:.60}. {advice}".strip()
        )
