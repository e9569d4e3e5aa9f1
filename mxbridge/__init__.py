"""Adapters between MXNet's Gluon ``DataLoader`` and its Module-API ``DataIter``.

Importing this package only makes MXNet importable. Each name loads its code when it is first used,
so the samplers and the record classes work where MXNet is absent.
"""

from __future__ import annotations

import concurrent.futures.thread as _  # noqa: F401  (it refuses to load after the main thread ends)
import importlib as _importlib
from typing import TYPE_CHECKING, Any

from .install import repairs as _repairs

if TYPE_CHECKING:
    from .adapters.data_iter import DataLoaderIter as DataLoaderIter
    from .adapters.loader import DataIterLoader as DataIterLoader
    from .datasets.hdf5 import HDF5Dataset as HDF5Dataset
    from .datasets.recordio import ImageRecords as ImageRecords
    from .datasets.recordio import RecordFile as RecordFile
    from .datasets.recordio import RecordWriter as RecordWriter
    from .fetch.transforms import RandomCrop as RandomCrop
    from .memory.plan import plan_memory as plan_memory
    from .samplers import BucketSampler as BucketSampler
    from .samplers import EpochSampler as EpochSampler
    from .slicing.recompute import recompute as recompute
    from .sources.merged import merge as merge
    from .training.micro_batcher import MicroBatcher as MicroBatcher
    from .training.micro_batcher import split_batch as split_batch
    from .training.module import BucketingModule as BucketingModule
    from .training.module import Module as Module
    from .training.sliced import sliced as sliced

_HOMES = {
    "BucketSampler": "samplers",
    "EpochSampler": "samplers",
    "ImageRecords": "datasets.recordio",
    "RecordFile": "datasets.recordio",
    "RecordWriter": "datasets.recordio",
    "BucketingModule": "training.module",
    "DataIterLoader": "adapters.loader",
    "DataLoaderIter": "adapters.data_iter",
    "HDF5Dataset": "datasets.hdf5",
    "MicroBatcher": "training.micro_batcher",
    "Module": "training.module",
    "RandomCrop": "fetch.transforms",
    "merge": "sources.merged",
    "plan_memory": "memory.plan",
    "recompute": "slicing.recompute",
    "sliced": "training.sliced",
    "split_batch": "training.micro_batcher",
}
__all__ = sorted(_HOMES)

_repairs.prepare()


def __getattr__(name: str) -> Any:
    if name == "stream":  # For mxbridge.stream.Stats.
        _repairs.import_mxnet()
        return _importlib.import_module(".stream", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not _HOMES[name].startswith(("samplers", "datasets.recordio")):
        _repairs.import_mxnet()
    value = globals()[name] = getattr(_importlib.import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
