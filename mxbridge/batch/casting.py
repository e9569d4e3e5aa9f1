"""Turns whatever a source holds in a field into an NDArray, changing no integer on the way."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np
from mxnet import cpu, nd

from . import arrays, host
from .arrays import Shape

_WIDER = {"i2": "int32", "u2": "int32", "u4": "int64", "u8": "int64"}


def widened(dtype: np.dtype) -> np.dtype:
    """The nearest type that MXNet has to a type of real numbers."""
    return np.dtype(_WIDER.get(dtype.str[1:], dtype.name if dtype.itemsize <= 8 else "float64"))


def checked_dtype(dtype: Any) -> np.dtype:
    try:
        if np.dtype(dtype) in host.TYPE_CODES:
            return np.dtype(dtype)
    except TypeError:
        pass
    known = ", ".join(map(str, host.TYPE_CODES))
    raise ValueError(f"dtype must be a type that MXNet has, but is {dtype!r}. Use one of {known}.")


def to_ndarray(
    name: object, value: Any, dtype: np.dtype | None, owned: bool
) -> tuple[nd.NDArray, Shape]:
    """``value`` as an NDArray that nothing will overwrite, with its shape.

    ``owned`` says that the source is done with the array, so it needs no copy if MXNet holds it.
    """
    if type(value) is np.ndarray:
        if dtype is None or dtype == value.dtype:
            owner = host.owner(value) if owned else None
            if owner is None and value.dtype in host.TYPE_CODES and value.size <= host.MAX_ELEMENTS:
                owner = host.owner(host.duplicate(value))
            if owner is not None:
                return owner, value.shape
    elif type(value) in arrays.DENSE:
        if owned and (dtype is None or dtype == value.dtype):
            return value.as_nd_ndarray(), value.shape
        value = host.view(value)
    elif arrays.is_csr(value) or hasattr(value, "tocsr"):
        return _to_csr(name, value, dtype, owned), tuple(map(int, value.shape))
    else:
        value = to_numpy(name, value)
    check_shape(name, value.shape)
    if value.dtype.kind == "O" and all(isinstance(each, numbers.Real) for each in value.flat):
        value = np.array(value.tolist())
    target = _target(name, value, dtype)
    if not value.size:
        return nd.empty(value.shape, cpu(), target), value.shape
    return host.owner(cast(name, value, host.empty(value.shape, target))), value.shape


def to_numpy(name: object, value: Any) -> np.ndarray:
    if isinstance(value, (list, tuple)):
        shapes = sorted({getattr(row, "shape", None) or np.shape(row) for row in value})
        if len(shapes) > 1:
            raise _ragged(name, f"from {tuple(shapes[0])} to {tuple(shapes[-1])}")
        value = [row.asnumpy() if isinstance(row, nd.NDArray) else row for row in value]
    try:
        return arrays.as_numpy(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"field {name!r} holds a {type(value).__name__} that NumPy can't read ({error}). "
            "Have the source give arrays of numbers on the host."
        ) from error


def cast(name: object, values: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Copy ``values`` into ``out``. Floats may lose precision; anything else must stay exact."""
    source, target = values.dtype, out.dtype
    if source == target or _always_exact(values, target):
        out[...] = values
        return out
    with np.errstate(all="ignore"):
        out[...] = values
        if source.kind == target.kind == "f":
            changed = np.isinf(out)
            if changed.any():
                changed &= np.isfinite(values)
        else:
            # The way back shows rounding, and the direct comparison shows wrapping.
            changed = (out.astype(source) != values) | (out != values)
            if target.kind == "f":
                changed |= out >= float(np.iinfo(source).max + 1)
    if changed.any():
        at = tuple(np.argwhere(changed)[0])
        was, now = values[at].item(), out[at].item()
        exact = widened(source).name
        advice = f"Keep it exact with dtype={{{name!r}: {exact!r}}}."
        if source.kind == "u" and was >= 2**63:
            advice = "MXNet has no integer that large: renumber the values in the source."
        now = int(now) if source.kind in "iu" and math.isfinite(now) else now
        raise ValueError(
            f"field {name!r} holds {was}, which {target} would change to {now}.\n{advice}"
        )
    return out


def _always_exact(values: np.ndarray, target: np.dtype) -> bool:
    source = values.dtype
    if source.kind in "iu" and target.kind == "f":
        # NumPy calls int64 to float64 safe, though it rounds.
        if source.itemsize < target.itemsize:
            return True
        limit = 1 << {2: 11, 4: 24, 8: 53}[target.itemsize]
        return 0 <= int(np.bitwise_or.reduce(values, None)) < limit
    return bool(np.can_cast(source, target))


def _target(name: object, values: np.ndarray, dtype: np.dtype | None) -> np.dtype:
    source = values.dtype
    if source.kind in "biuf":
        return widened(source) if dtype is None else dtype
    odd = (each for each in enumerate(values.flat) if not isinstance(each[1], numbers.Real))
    place, example = next(odd, (0, None))
    if source.kind == "O" and isinstance(example, (list, tuple, np.ndarray, nd.NDArray)):
        raise _ragged(name, "an array of objects")
    what = "strings" if isinstance(example, (str, bytes)) else f"{type(example).__name__} values"
    row = place * len(values) // values.size if values.ndim and values.size else 0
    raise TypeError(
        f"field {name!r} holds {what}, such as {example!r:.40} in row {row} of a batch, but MXNet "
        "takes only real numbers. Encode them as numbers in the source, or leave them out."
    )


def _ragged(name: object, detail: str) -> ValueError:
    return ValueError(
        f"field {name!r} is ragged: its samples differ in shape ({detail}). Give them one shape "
        "in the dataset, pad them with a batchify_fn such as GluonNLP's or GluonCV's Pad, or "
        "group sequences with a BucketSampler."
    )


def check_shape(name: object, shape: Shape) -> None:
    if math.prod(shape) > host.MAX_ELEMENTS:
        raise ValueError(
            f"field {name!r} has shape {shape}, which is {math.prod(shape):,} elements, but an "
            "MXNet array holds fewer than 2^31. Use a smaller batch size."
        )


def _to_csr(name: object, value: Any, dtype: np.dtype | None, owned: bool) -> nd.NDArray:
    if arrays.is_csr(value):
        if owned and (dtype is None or dtype == value.dtype):
            return value
        values, columns, starts = arrays.csr_parts(value)
    else:
        # MXNet needs each row's columns sorted and unique, which SciPy doesn't.
        value = value.tocsr(copy=True)
        value.sum_duplicates()
        values, columns, starts = value.data, value.indices, value.indptr
    values = cast(name, values, np.empty(values.shape, _target(name, values, dtype)))
    return arrays.make_csr(values, columns, starts, value.shape)
