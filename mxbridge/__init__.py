"""Adapters between MXNet's Gluon ``DataLoader`` and its Module-API ``DataIter``.

Importing this package only makes MXNet importable. Each name loads its code when it is first used,
so the samplers and the record classes work where MXNet is absent.
"""

from __future__ import annotations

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
    from .fetch.random_crop import RandomCrop as RandomCrop
    from .memory.plan import plan_memory as plan_memory
    from .memory.recompute import recompute as recompute
    from .samplers import BucketSampler as BucketSampler
    from .samplers import EpochSampler as EpochSampler
    from .sources.merged import merge as merge
    from .training.bucketing import BucketingModule as BucketingModule
    from .training.micro_batcher import MicroBatcher as MicroBatcher
    from .training.module import Module as Module
    from .training.split import split_batch as split_batch

_WITHOUT_MXNET = {
    "BucketSampler": "samplers",
    "EpochSampler": "samplers",
    "ImageRecords": "datasets.recordio",
    "RecordFile": "datasets.recordio",
    "RecordWriter": "datasets.recordio",
}
_WITH_MXNET = {
    "BucketingModule": "training.bucketing",
    "DataIterLoader": "adapters.loader",
    "DataLoaderIter": "adapters.data_iter",
    "HDF5Dataset": "datasets.hdf5",
    "MicroBatcher": "training.micro_batcher",
    "Module": "training.module",
    "RandomCrop": "fetch.random_crop",
    "merge": "sources.merged",
    "plan_memory": "memory.plan",
    "recompute": "memory.recompute",
    "split_batch": "training.split",
}
__all__ = sorted([*_WITHOUT_MXNET, *_WITH_MXNET])

_repairs.prepare()


def __getattr__(name: str) -> Any:
    if name == "stream":  # For mxbridge.stream.Stats.
        _repairs.import_mxnet()
        return _importlib.import_module(".stream", __name__)
    if name in _WITH_MXNET:
        _repairs.import_mxnet()
    elif name not in _WITHOUT_MXNET:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = _importlib.import_module(f".{_WITH_MXNET.get(name) or _WITHOUT_MXNET[name]}", __name__)
    value = globals()[name] = getattr(home, name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
