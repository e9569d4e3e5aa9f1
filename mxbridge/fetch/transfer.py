"""Carries a task or a batch between processes in an anonymous file, passed as a descriptor.

A message of any size thus takes one byte on the socket, so sending never waits for the reader. The
file has no name, and goes when its last descriptor does, whichever process dies. The reader copies
the arrays out and closes it: a kept batch holds no descriptor and no shared memory.
"""

from __future__ import annotations

import errno
import os
import pickle
import socket
import struct
import tempfile
from typing import IO, Any

import numpy as np
from mxnet import nd

from ..batch import host
from ..batch.record import Batch

_DESCRIPTOR = struct.Struct("i")


def send(connection: socket.socket, message: Any) -> None:
    dense = {}
    for field, value in enumerate(message.arrays if isinstance(message, Batch) else ()):
        if isinstance(value, nd.NDArray) and value.stype == "default":
            value = host.view(value)
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.ndim:
            dense[field], message.arrays[field] = np.ascontiguousarray(value), None
    with _anonymous_file() as file:
        pickle.dump((message, {field: (a.shape, a.dtype) for field, a in dense.items()}), file, -1)
        for array in dense.values():
            file.write(_bytes_of(array))
        file.flush()
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(file.fileno())
        connection.sendmsg([b"m"], [rights])


def receive(connection: socket.socket) -> Any:
    received: list[Any] = []
    try:
        # Ctrl-C is raised as a call returns, which would lose the descriptor of a plain assignment.
        received.extend(map(connection.recvmsg, [1], [socket.CMSG_SPACE(_DESCRIPTOR.size)]))
        byte, rights, _, _ = received[0]
        if not byte:
            raise EOFError
        if not rights:  # With no descriptor free, the kernel drops the one that was sent.
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        with open(_DESCRIPTOR.unpack_from(rights[0][2])[0], "rb", closefd=False) as file:
            return _read(file)
    finally:
        for _, _, descriptor in received[0][1] if received else ():
            os.close(*_DESCRIPTOR.unpack_from(descriptor))


def _read(file: Any) -> Any:
    file.seek(0)
    message, dense = pickle.load(file)
    for field, (shape, dtype) in dense.items():
        message.arrays[field] = host.empty(shape, dtype)
        file.readinto(_bytes_of(message.arrays[field]))
    if isinstance(message, Batch):
        message.owned = True
    return message


def _bytes_of(array: np.ndarray) -> Any:
    return array.reshape(-1).view(np.uint8)


def _anonymous_file() -> IO[bytes]:
    # Unlike /dev/shm, which containers cap at 64 MiB, a memfd is limited only by memory.
    if hasattr(os, "memfd_create"):
        # In one call, so that Ctrl-C can't come before a file owns the descriptor.
        return next(map(open, map(os.memfd_create, ["mxbridge"]), ["wb"]))
    return tempfile.TemporaryFile()
