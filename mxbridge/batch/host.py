"""NumPy access to MXNet's host memory and its record reader, through its C API.

The memory always belongs to MXNet. The other way round (``nd.from_numpy``) frees Python objects on
engine threads, which hangs at a fork and aborts at exit.
"""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import os
import tempfile
from ctypes import byref, c_size_t, c_void_p
from typing import Any, Callable

import numpy as np
from mxnet.base import _LIB, NDArrayHandle, check_call
from mxnet.ndarray import NDArray, from_dlpack
from mxnet.ndarray.sparse import BaseSparseNDArray
from mxnet.recordio import MXRecordIO

MAX_ELEMENTS = 2**31 - 1

#: The types that an NDArray can hold, with the C API's code for each.
TYPE_CODES = {
    np.dtype(name): code
    for code, name in enumerate(
        ["float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"]
    )
}
#: The types for :func:`mapped`. MXNet 1.6 can't read bool back from its own DLPack tensor.
MAPPED_TYPES = TYPE_CODES.keys() - {np.dtype(bool)}
#: The bytes before an array in a file for :func:`mapped`. They hold MXNet's count of its users.
FILE_HEADER = 16
_CPU = 1
_HUGE_BYTES = 4 << 20
# For calls that return at once: giving up the GIL for them costs more than they do.
_QUICK = ctypes.PyDLL(_LIB._name, handle=_LIB._handle)


class _Memory(ctypes.Array):
    """The buffer under a NumPy view. It keeps the NDArray alive; the view sets the real bounds."""

    _type_ = ctypes.c_char
    _length_ = 1 << 44
    __slots__ = ("owner",)
    owner: NDArray


class _NewMemory(_Memory):
    """Memory from :func:`empty`, which no one but the view's holder can reach."""


def empty(shape: tuple[int, ...], dtype: Any, cpu: int = 0) -> np.ndarray:
    """An uninitialised NumPy array that :func:`owner` turns into an NDArray without a copy.

    It is on ``mx.cpu(cpu)``. Where MXNet can't hold the type or the shape, it is plain NumPy.
    """
    request = _request(shape, dtype)
    if request is None:
        return np.empty(shape, dtype)
    sizes, code = request
    handle = NDArrayHandle()
    if _QUICK.MXNDArrayCreateEx(sizes, len(shape), _CPU, cpu, 0, code, byref(handle)):
        check_call(-1)
    array = _expose(NDArray(handle), shape, dtype, _NewMemory)
    if array.nbytes >= _HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        # Faulting in fresh pages 4 KiB at a time costs more than filling them.
        skip = -array.ctypes.data % mmap.PAGESIZE
        start, size = c_void_p(array.ctypes.data + skip), c_size_t(array.nbytes - skip)
        _LIB.madvise(start, size, mmap.MADV_HUGEPAGE)
    return array


#: Makes an array that will be a batch's field. A worker replaces it, to share that memory.
new_field: Callable[[tuple[int, ...], Any], np.ndarray] = empty


def owner(array: np.ndarray) -> NDArray | None:
    """The NDArray behind a whole array from :func:`empty`; None for any other array or slice."""
    memory = array.base
    return memory.owner if type(memory) is _NewMemory else None


def duplicate(values: np.ndarray) -> np.ndarray:
    """A copy in memory from :func:`empty`."""
    array = empty(values.shape, values.dtype)
    array[...] = values
    return array


def view(array: NDArray) -> np.ndarray:
    """An array's values once its pending writes are done: shared if dense and on the host."""
    shape = array.shape
    if array.context.device_type == "gpu" or 0 in shape or isinstance(array, BaseSparseNDArray):
        return array.asnumpy()
    check_call(_LIB.MXNDArrayWaitToRead(array.handle))
    return _expose(array, shape, array.dtype, _Memory)


def return_freed_memory() -> None:
    """glibc keeps freed arrays' pages, once lasting objects have come to lie among them."""
    if hasattr(_LIB, "malloc_trim"):
        _LIB.malloc_trim(0)


def anonymous_file() -> int:
    """The descriptor of a new file without a name. A memfd doesn't count against /dev/shm."""
    # Asked of the C library, since some builds of Python lack os.memfd_create.
    if hasattr(_QUICK, "memfd_create") and (descriptor := _QUICK.memfd_create(b"mxbridge", 1)) >= 0:
        return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def mapped(descriptor: int, shape: tuple[int, ...], dtype: np.dtype) -> NDArray:
    """An array over a file, on Linux. MXNet closes the descriptor when it frees the array."""
    # MXNet aborts if the count falls below zero, and each fork that frees the array lowers it.
    os.pwrite(descriptor, np.int32(1 << 30).tobytes(), 0)
    sizes, handle = (ctypes.c_int * len(shape))(*shape), NDArrayHandle()
    arguments = os.getpid(), descriptor, sizes, len(shape), TYPE_CODES[dtype], byref(handle)
    check_call(_LIB.MXNDArrayCreateFromSharedMemEx(*arguments))
    # That array is on cpu_shared, which a hybridized block refuses. MXNet's own DLPack tensor
    # gives the same memory on cpu(0), and is freed without Python.
    return from_dlpack(NDArray(handle).to_dlpack_for_read())


def wait_until_unused(array: NDArray) -> None:
    """Block until every queued operation that reads or writes the array has run."""
    check_call(_LIB.MXNDArrayWaitToWrite(array.handle))


def read_record(reader: MXRecordIO, offset: int) -> bytes:
    """The record at an offset. The reader's own ``read`` makes a new ctypes type for each size."""
    reader._check_pid(allow_reset=True)
    check_call(_LIB.MXRecordIOReaderSeek(reader.handle, c_size_t(offset)))
    data, size = c_void_p(), c_size_t()
    check_call(_LIB.MXRecordIOReaderReadRecord(reader.handle, byref(data), byref(size)))
    return ctypes.string_at(data, size.value) if data else b""


@functools.lru_cache(maxsize=256)
def _request(shape: tuple[int, ...], dtype: Any) -> tuple[Any, int] | None:
    code, size = TYPE_CODES.get(np.dtype(dtype)), math.prod(shape)
    if code is None or not shape or not 0 < size <= MAX_ELEMENTS:
        return None
    return (ctypes.c_uint * len(shape))(*shape), code


def _expose(array: NDArray, shape: tuple[int, ...], dtype: Any, kind: type[_Memory]) -> np.ndarray:
    address = c_void_p()
    # For an MKLDNN array this waits for its readers, and a Custom operator needs the GIL.
    if (_QUICK if kind is _NewMemory else _LIB).MXNDArrayGetData(array.handle, byref(address)):
        check_call(-1)
    memory: Any = kind.from_address(address.value or 0)
    memory.owner = array
    return np.ndarray(shape, dtype, memory)
