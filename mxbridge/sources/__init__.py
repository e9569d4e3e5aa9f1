"""One file for each foreign way of giving batches. None of the foreign libraries is imported."""

from __future__ import annotations

from typing import Any, Mapping

from mxnet import io
from mxnet.gluon.data import Dataset

from ..samplers.base import SeededSampler
from .base import Source
from .cpp_iter import MXDataIterSource
from .data_iter import DataIterSource
from .deep500 import Deep500Source
from .gluon import GluonSource, is_stock_loader
from .gluonts import GluonTSSource, is_gluonts
from .inspection import acts_as_data_iter, cores_of, kind_of
from .iterable import IterableSource
from .nnabla import NNablaSource
from .pytorch import TorchSource
from .wrappers import CountedSource, PrefetchedSource, ResizedSource, SeededSource


def open_source(thing: Any, num_samples: int | None = None) -> Source:
    """The source that knows how to read ``thing``."""
    if num_samples is not None:
        return CountedSource(open_source(thing), num_samples)
    if hasattr(type(thing), "_as_source"):
        source: Source | None = thing._as_source(open_source)
        if source is not None:
            return source
    if is_stock_loader(thing):
        return GluonSource(thing)
    if type(thing) is io.ResizeIter:
        return ResizedSource(thing, open_source(thing.data_iter))
    if type(thing) is io.PrefetchingIter:
        return PrefetchedSource(thing, [open_source(each) for each in thing.iters])
    if acts_as_data_iter(thing):
        cores = cores_of(thing)
        return MXDataIterSource(thing, cores) if cores else DataIterSource(thing)
    if kind_of(thing, "nnabla", "DataIterator"):
        return NNablaSource(thing)
    if kind_of(thing, "deep500", "Sampler"):
        return Deep500Source(thing)
    if kind_of(thing, "torch", "DataLoader"):
        return _seeded(TorchSource(thing), thing.batch_sampler)
    _refuse_samples(thing)
    if is_gluonts(thing):
        return GluonTSSource(thing)
    return _seeded(IterableSource(thing), getattr(thing, "_batch_sampler", None))


def _seeded(source: Source, sampler: Any) -> Source:
    return SeededSource(source, sampler) if isinstance(sampler, SeededSampler) else source


def _refuse_samples(thing: Any) -> None:
    name = type(thing).__name__
    if (
        isinstance(thing, Dataset)
        or kind_of(thing, "deep500", "Dataset")
        or (kind_of(thing, "torch", "Dataset") and not hasattr(thing, "__iter__"))
    ):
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
    if isinstance(thing, (str, bytes)) or not (
        hasattr(thing, "__iter__") or hasattr(thing, "__getitem__")
    ):
        advice = "Call it, and pass the result." if callable(thing) else ""
        raise TypeError(
            f"a source must be a DataLoader, a DataIter or an iterable of batches, but is "
            f"{thing!r:.60}. {advice}".strip()
        )
