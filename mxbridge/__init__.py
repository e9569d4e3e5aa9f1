"""Adapters between MXNet's Gluon ``DataLoader`` and its Module-API ``DataIter``."""

import sys as _sys
import traceback as _traceback

from .install import repairs as _compat


def _launching() -> bool:
    """Whether ``python -m mxbridge`` is importing this package on its way to ``__main__``."""
    return _sys.argv[:1] == ["-m"] and any(
        frame.f_globals.get("__name__") == "runpy"
        and frame.f_locals.get("mod_name") == "mxbridge.__main__"
        for frame, _ in _traceback.walk_stack(_sys._getframe())
    )


# The launcher leaves importing MXNet to the script, and the report must work without MXNet.
if not _launching():
    _compat.import_mxnet()

    from .adapters.data_iter import DataLoaderIter
    from .adapters.loader import DataIterLoader
    from .datasets.hdf5 import HDF5Dataset
    from .samplers import BucketSampler, EpochSampler
    from .sources.merged import merge
    from .training import MicroBatcher, Module, plan_memory
    from .training.mirroring import recompute
    from .training.split import split_batch

__all__ = [
    "BucketSampler",
    "DataIterLoader",
    "DataLoaderIter",
    "EpochSampler",
    "HDF5Dataset",
    "MicroBatcher",
    "Module",
    "merge",
    "plan_memory",
    "recompute",
    "split_batch",
]
