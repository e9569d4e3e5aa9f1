"""Cuts a batch where it is, and sends each device its share."""

from __future__ import annotations

import itertools
from typing import Any, Sequence

from mxnet import Context, autograd, nd
from mxnet.util import is_np_array

from . import arrays, host
from .casting import to_ndarray


def contexts(ctx: Context | Sequence[Context]) -> list[Context]:
    devices = list(ctx) if isinstance(ctx, (list, tuple)) else [ctx]
    if not devices or not all(isinstance(device, Context) for device in devices):
        raise ValueError(
            f"ctx must be a context or a list of them, such as [mx.gpu(0), mx.gpu(1)], not {ctx!r}."
        )
    return devices


def for_gluon(fields: list[nd.NDArray]) -> list[nd.NDArray]:
    """The kind of array that Gluon blocks expect in this thread. ``mx.np`` has no sparse kind."""
    if not is_np_array():
        return fields
    return [array.as_np_ndarray() if type(array) is nd.NDArray else array for array in fields]


def send(
    name: object,
    array: Any,
    axis: int,
    shares: list[int],
    devices: list[Context],
    owned: bool = False,
) -> list[nd.NDArray]:
    """A copy of each device's rows on that device. Unless ``owned``, the array may be refilled."""
    spans = [(stop - share, stop) for share, stop in zip(shares, itertools.accumulate(shares))]
    if owned and not isinstance(array, nd.NDArray):  # A field of strings.
        return [array[start:stop] for start, stop in spans]
    if arrays.is_csr(array):
        if axis > 0:
            raise ValueError(
                f"field {name!r} is CSR, which can be cut only along axis 0, not {axis}."
            )
        parts = [
            arrays.join([(array, *(span if axis == 0 else (0, len(array))))], 0) for span in spans
        ]
        return [part.as_in_context(device) for part, device in zip(parts, devices)]
    if type(array) in arrays.DENSE:
        from_gpu = array.context.device_type == "gpu"
        if (from_gpu or "gpu" in [each.device_type for each in devices]) and array.size:
            slices = _copy_in_engine(array.as_nd_ndarray(), axis, shares, devices)
            if not (owned or from_gpu):
                # The engine orders its own writes, but not those to memory shared through DLPack.
                for each in slices:
                    each.wait_to_read()
            return for_gluon(slices)
    array, before = arrays.as_numpy(array), (slice(None),) * axis
    parts = [array if axis < 0 else array[(*before, slice(*span))] for span in spans]
    return for_gluon([_upload(name, part, device) for part, device in zip(parts, devices)])


def _copy_in_engine(
    array: nd.NDArray, axis: int, shares: list[int], devices: list[Context]
) -> list[nd.NDArray]:
    slices = []
    with autograd.pause():
        for device, share, stop in zip(devices, shares, itertools.accumulate(shares)):
            if axis > 0:
                part = nd.slice_axis(array, axis, stop - share, stop)
            else:
                part = array if axis < 0 else array._slice(stop - share, stop)  # A view.
            slices.append(part.copyto(device))
    return slices


def _upload(name: object, part: Any, device: Context) -> nd.NDArray:
    if not part.size:
        return nd.empty(part.shape, device, part.dtype)
    if device.device_type == "cpu" and part.dtype in host.TYPE_CODES:
        placed = host.empty(part.shape, part.dtype, device.device_id)
        placed[...] = part
        if host.owner(placed) is not None:
            return host.owner(placed)
    return to_ndarray(name, part[...], None, False)[0].as_in_context(device)
