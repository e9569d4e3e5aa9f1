"""Carries a batch from a worker to its parent in an anonymous file, passed as a descriptor.

The file has no name, so it goes when its last descriptor does, whichever process dies. The parent
copies the arrays out and closes it: a kept batch holds no descriptor and no shared memory.
"""

from __future__ import annotations

import os
import pickle
import tempfile
from typing import IO, Any

import numpy as np
from mxnet import nd

from ..batch import host
from ..batch.record import Batch


def pack(batch: Batch) -> IO[bytes]:
    dense = {}
    for field, value in enumerate(batch.arrays):
        if isinstance(value, nd.NDArray) and value.stype == "default":
            value = host.view(value)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.ndim:
            dense[field], batch.arrays[field] = np.ascontiguousarray(value), None
    file = _anonymous_file()
    try:
        pickle.dump((batch, {field: (a.shape, a.dtype) for field, a in dense.items()}), file, -1)
        for array in dense.values():
            file.write(_bytes_of(array))
        file.seek(0)
    except BaseException:
        file.close()
        raise
    return file


def receive(descriptor: int) -> Batch:
    with open(descriptor, "rb") as file:
        batch: Batch
        batch, dense = pickle.load(file)
        for field, (shape, dtype) in dense.items():
            batch.arrays[field] = host.empty(shape, dtype)
            file.readinto(_bytes_of(batch.arrays[field]))
    batch.owned = True
    return batch


def _bytes_of(array: np.ndarray) -> Any:
    return array.reshape(-1).view(np.uint8)


def _anonymous_file() -> IO[bytes]:
    # Unlike /dev/shm, which containers cap at 64 MiB, a memfd is limited only by memory.
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("mxbridge"), "w+b")
    return tempfile.TemporaryFile()
