"""Decompressing gzip chunks without HDF5, which lets only one thread work at a time."""

from __future__ import annotations

import math
import zlib
from typing import Any

import numpy as np

from .column import SHUFFLE, Column
from .files import import_h5py


def inflate(array: Any, column: Column, first: int, slab: np.ndarray) -> bool:
    """Fill ``slab`` with the rows from ``first`` on, where a chunk starts.

    False leaves the job to HDF5, which knows what an unwritten or damaged chunk should give.
    """
    chunk, dtype, width = column.chunk, column.stored, column.stored.itemsize
    size = math.prod(chunk) * width
    if dtype == slab.dtype and slab.ndim > 1 and slab.shape[-1] % chunk[-1] == 0:
        # Automatic chunks are a few values wide, and NumPy copies those faster as one item.
        dtype, chunk = np.dtype(f"V{chunk[-1] * width}"), (*chunk[:-1], 1)
        slab = slab.view(dtype)
    shuffled = any(code == SHUFFLE for code, _ in column.filters)
    for spot in np.ndindex(*(-(-whole // part) for whole, part in zip(slab.shape, chunk))):
        corner = [number * part for number, part in zip(spot, column.chunk)]
        try:
            # Older h5pys leave their global lock out of this one call, and crash between threads.
            with import_h5py()._objects.phil:
                skipped, packed = array.id.read_direct_chunk((first + corner[0], *corner[1:]))
            raw = np.frombuffer(zlib.decompress(packed, bufsize=size), np.uint8)
        except (OSError, RuntimeError, ValueError, zlib.error):
            return False
        if skipped or len(raw) != size:
            return False
        if shuffled:
            # HDF5 stores every value's first byte, then every second byte, and so on.
            raw = np.stack(list(raw.reshape(width, -1)), axis=1).ravel()
        place = slab[tuple(slice(n * part, (n + 1) * part) for n, part in zip(spot, chunk))]
        place[...] = raw.view(dtype).reshape(chunk)[tuple(map(slice, place.shape))]
    return True
