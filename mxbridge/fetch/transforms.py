"""Runs Gluon's deterministic vision transforms once per batch, to the same bits."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Sequence

import mxnet as mx
import numpy as np
from mxnet.gluon import nn
from mxnet.gluon.data.vision import transforms as stock
from mxnet.util import is_np_array

from ..batch import arrays, host
from ..batch.casting import to_ndarray
from ..batch.record import Samples
from .collate import collate
from .datasets import Unknown

_POINTWISE = (stock.Cast, stock.ToTensor, stock.Normalize)
_GEOMETRIC = (stock.Resize, stock.CropResize, stock.CenterCrop)
_CONTAINERS = (stock.Compose, nn.Sequential, nn.HybridSequential)


class Chain:
    """A series of stock transforms: some per sample, in their order, and the rest per batch."""

    def __init__(self, transforms: Iterable[Any], one_shape: bool) -> None:
        steps = [step for transform in transforms for step in _flatten(transform)]
        # Images of many sizes shrink one by one, so that the originals aren't all held at once.
        batchable = _POINTWISE + _GEOMETRIC if one_shape else _POINTWISE
        cut = len(steps)
        while cut and type(steps[cut - 1]) in batchable:
            cut -= 1
        self.per_sample, self.per_batch = steps[:cut], steps[cut:]
        self.quick = all(type(step) in _POINTWISE for step in steps)
        self._proofs: dict[tuple[int, int], bool] = {}

    def on_sample(self, sample: Any) -> Any:
        return _run(self.per_sample, sample)

    def on_stacked(self, batch: Any) -> Any:
        """All the steps, over samples that are stacked already."""
        if self.per_sample:
            batch = _each(self.per_sample, batch)
        return self.finish(batch)

    def finish(self, batch: Any) -> Any:
        """The per-batch steps, over samples that have been through the others."""
        for number, step in enumerate(self.per_batch):
            rest = self.per_batch[number:]
            # With any other number of axes, the operators would take the batch for one image.
            if isinstance(batch, Samples) or (batch.ndim != 4 and type(step) is not stock.Cast):
                return _each(rest, batch)
            if batch.dtype == np.uint8 and self._by_numpy(number, batch.shape[3]):
                return _to_normalised(rest, arrays.as_numpy(batch))
            if type(step) is stock.CenterCrop:
                batch = _center_crop(step, batch)
            else:
                batch = step(_as_input(batch))
        return batch

    def _by_numpy(self, number: int, channels: int) -> bool:
        """Whether NumPy's faster arithmetic matches the remaining steps on all 256 grey levels."""
        if (number, channels) not in self._proofs:
            steps = self.per_batch[number:]
            proven = type(steps[0]) is stock.ToTensor and {*map(type, steps[1:])} <= {
                stock.Normalize
            }
            if proven:
                levels = np.arange(256, dtype=np.uint8).repeat(channels).reshape(256, 1, channels)
                theirs = _run(steps, _as_input(levels)).asnumpy()
                proven = _to_normalised(steps, levels[None]).tobytes() == theirs.tobytes()
            self._proofs[number, channels] = proven
        return self._proofs[number, channels]


def _flatten(transform: Any) -> Iterator[Any]:
    kind = type(transform)
    name = getattr(transform, "__name__", kind.__name__)
    if kind not in _CONTAINERS and kind.__module__ != stock.__name__:
        raise Unknown(f"the transform {name} is not one of Gluon's")
    patched = {"forward", "hybrid_forward"} & vars(transform).keys()
    if transform._forward_hooks or transform._forward_pre_hooks or patched:
        raise Unknown(f"the transform {name} has hooks")
    if kind in _CONTAINERS:
        for child in transform._children.values():
            yield from _flatten(child)
        return
    if name == "RandomApply":
        list(_flatten(transform.transforms))
    yield transform


def _to_normalised(steps: Sequence[Any], images: np.ndarray) -> np.ndarray:
    """ToTensor, and any number of Normalize after it."""
    images = images.transpose(0, 3, 1, 2)
    out = host.empty(images.shape, np.float32)
    constants = [
        [np.array(value, np.float32).reshape(-1, 1, 1) for value in (step._mean, step._std)]
        for step in steps[1:]
    ]
    # A few images at a time, so that the later passes find them in the cache.
    count = max(1, (256 << 10) // out[0].nbytes)
    with np.errstate(all="ignore"):
        for start in range(0, len(out), count):
            part = out[start : start + count]
            part[...] = images[start : start + count]
            part /= np.float32(255)
            for mean, std in constants:
                part -= mean
                part /= std
    return out


def _center_crop(step: Any, batch: Any) -> Any:
    (width, height), _ = step._args
    top, left = (batch.shape[1] - height) // 2, (batch.shape[2] - width) // 2
    if top < 0 or left < 0:
        return _each([step], batch)
    return arrays.as_numpy(batch)[:, top : top + height, left : left + width]


def _each(steps: Sequence[Any], batch: Any) -> Any:
    if isinstance(batch, Samples):
        return collate([_run(steps, _as_input(sample)) for sample in batch])
    batch = _as_input(batch)
    results = [_run(steps, batch[row]) for row in range(len(batch))]
    return collate(results)


def _run(steps: Sequence[Any], sample: Any) -> Any:
    for step in steps:
        sample = step(sample)
    return sample


def _as_input(array: Any) -> Any:
    if not isinstance(array, mx.nd.NDArray):
        array = to_ndarray(0, array, None, True)[0]
    return array.as_np_ndarray() if is_np_array() else array
