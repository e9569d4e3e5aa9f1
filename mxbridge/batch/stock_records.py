"""Reads through MXNet's own RecordIO reader, without its Python wrapper."""

from __future__ import annotations

import ctypes
from typing import Any

from mxnet.base import _LIB, check_call


def read(reader: Any, key: Any) -> bytes:
    """An ``MXIndexedRecordIO``'s ``read_idx(key)``, which itself makes a new type for each size."""
    reader.seek(key)
    data, size = ctypes.c_void_p(), ctypes.c_size_t()
    check_call(
        _LIB.MXRecordIOReaderReadRecord(reader.handle, ctypes.byref(data), ctypes.byref(size))
    )
    return ctypes.string_at(data, size.value) if data else b""
