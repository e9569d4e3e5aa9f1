"""Runs a chain of Gluon's vision transforms over a whole batch, to the same bits."""

from __future__ import annotations

import itertools
from typing import Any, Iterable, Sequence

import mxnet as mx
import numpy as np
from mxnet.gluon.data.vision import transforms as stock

from ..batch import arrays, host
from ..batch.record import Samples
from .collate import collate, each
from .operators import as_input, forms_of
from .steps import apply, flatten, name_of, stages_of, to_gluon, why_foreign

_POINTWISE = (stock.Cast, stock.ToTensor, stock.Normalize)
_GEOMETRIC = (stock.Resize, stock.CropResize, stock.CenterCrop)
# Images in memory go through the stages in groups of about this size.
_GROUP_BYTES = 1 << 20
# The floats of this many bytes are made together, so that each pass finds them in the cache.
_CACHED_BYTES = 256 << 10


class Chain:
    """A series of transforms: some per sample, in their order, and the rest per batch."""

    def __init__(self, transforms: Iterable[Any], one_shape: bool) -> None:
        steps = list(flatten(transforms))
        # Images of many sizes shrink one by one, so that the originals aren't all held at once.
        batchable = _POINTWISE + _GEOMETRIC if one_shape else _POINTWISE
        cut = len(steps)
        while cut and type(steps[cut - 1]) in batchable and not why_foreign(steps[cut - 1]):
            cut -= 1
        self._per_batch = steps[cut:]
        self._stages = stages_of(steps[:cut], followed=cut < len(steps))
        self._proofs: dict[tuple[int, int], bool] = {}

        per_sample = [step for step in steps[:cut] if step is not to_gluon]
        reasons = [why_foreign(step) for step in per_sample]
        #: Why the first of the user's own steps is called as it is, if there is one.
        self.foreign = next(filter(None, reasons), None)
        #: Some step runs faster than it does in Gluon.
        self.gains = bool(self._per_batch) or None in reasons
        self.quick = not per_sample and all(type(step) in _POINTWISE for step in self._per_batch)
        #: What runs how, for ``stats``.
        self.how = [
            f"{', '.join(map(name_of, group))} {how}"
            for how, group in (("per sample", per_sample), ("per batch", self._per_batch))
            if group
        ]

    def on_samples(self, samples: Any) -> Any:
        """The batch from a list of samples, or from an array in which they are stacked."""
        if not self._stages:
            return self._finish(_stack(samples) if type(samples) is list else samples, 0)
        if isinstance(samples, mx.nd.NDArray):
            samples = host.view(samples)
        size = max(1, _GROUP_BYTES // max(1, getattr(samples[0], "size", 1)))
        groups = (samples[start : start + size] for start in range(0, len(samples), size))
        return self.on_groups(groups, len(samples))

    def on_groups(self, groups: Iterable[Any], count: int) -> Any:
        """The batch from ``count`` samples, which arrive a few at a time."""
        steps = _to_floats_at(self._per_batch, 0)
        batch, written = None, 0
        others: list[Any] = []
        for images in groups:
            start = written + len(others)
            for stage in self._stages:
                images = stage.run(images, start)
            if type(images) is not np.ndarray:
                images = each(_on_host, images, start)
            shape = _shape_of_bytes(images) if steps and not others else None
            if shape is not None and batch is None and self._by_numpy(0, shape[0]):
                batch = host.empty((count, *shape), np.float32)
            if batch is not None and shape == batch.shape[1:]:
                _to_floats(steps, images, batch[start : start + len(images)])
                written += len(images)
            else:
                others.extend(images)
        if batch is None:
            return self._finish(_stack(others), 0)
        if others:
            batch = _stack([*batch[:written], *_run_each(steps, others, written)])
        return self._finish(batch, len(steps))

    def _finish(self, batch: Any, number: int) -> Any:
        """The per-batch steps from this number on, over samples that have had the others."""
        while number < len(self._per_batch):
            step = self._per_batch[number]
            # With any other number of axes, the operators would take the batch for one image.
            if isinstance(batch, Samples) or (batch.ndim != 4 and type(step) is not stock.Cast):
                return _stack(_run_each(self._per_batch[number:], batch))
            steps = _to_floats_at(self._per_batch, number)
            if steps and batch.dtype == np.uint8 and self._by_numpy(number, batch.shape[3]):
                images = arrays.as_numpy(batch)
                batch = host.empty(images.transpose(0, 3, 1, 2).shape, np.float32)
                _to_floats(steps, images, batch)
                number += len(steps)
                continue
            is_crop = type(step) is stock.CenterCrop
            batch = _center_crop(step, batch) if is_crop else apply(step, batch)
            number += 1
        return batch

    def _by_numpy(self, number: int, channels: int) -> bool:
        """Whether NumPy's faster arithmetic matches these steps on all 256 grey levels."""
        if (number, channels) not in self._proofs:
            steps = _to_floats_at(self._per_batch, number)
            levels = np.arange(256, dtype=np.uint8).repeat(channels).reshape(256, 1, channels)
            theirs = _run(steps, levels).asnumpy()
            ours = np.empty((1, channels, 256, 1), np.float32)
            _to_floats(steps, [levels], ours)
            self._proofs[number, channels] = ours.tobytes() == theirs.tobytes()
        return self._proofs[number, channels]


def _to_floats_at(steps: Sequence[Any], number: int) -> list[Any]:
    """The ToTensor at this place, with each Normalize that follows it; or nothing."""
    if number == len(steps) or type(steps[number]) is not stock.ToTensor:
        return []
    following = itertools.takewhile(lambda step: type(step) is stock.Normalize, steps[number + 1 :])
    return [steps[number], *following]


def _to_floats(steps: Sequence[Any], images: Any, out: np.ndarray) -> None:
    """Write ToTensor, and any number of Normalize after it, into ``out``."""
    constants = [
        [np.array(value, np.float32).reshape(-1, 1, 1) for value in (step._mean, step._std)]
        for step in steps[1:]
    ]
    count = max(1, _CACHED_BYTES // out[0].nbytes)
    with np.errstate(all="ignore"):
        for start in range(0, len(out), count):
            part, sources = out[start : start + count], images[start : start + count]
            if type(sources) is np.ndarray:
                part[...] = sources.transpose(0, 3, 1, 2)
            else:
                for row, image in enumerate(sources):
                    part[row] = image.transpose(2, 0, 1)
            part /= np.float32(255)
            for mean, std in constants:
                part -= mean
                part /= std


def _shape_of_bytes(images: Any) -> tuple[int, ...] | None:
    """The shape after ToTensor, if these are uint8 images of one shape."""
    (shape, dtype), *more = forms_of(images) or [((), None)]
    if more or len(shape) != 3 or dtype != np.uint8:
        return None
    return shape[2], shape[0], shape[1]


def _on_host(image: Any) -> Any:
    return host.view(image) if type(image) in arrays.DENSE else image


def _stack(samples: list[Any]) -> Any:
    samples = each(_on_host, samples)
    forms = forms_of(samples)
    if len(forms) != 1:
        return collate(samples)
    shape, dtype = forms.pop()
    batch = host.empty((len(samples), *shape), dtype)
    for row, sample in enumerate(samples):
        if sample.ndim == 3 and sample.strides[1] < 0:
            # NumPy copies a mirrored image a pixel at a time, but one channel a row at a time.
            for channel in range(shape[2]):
                batch[row, :, :, channel] = sample[:, :, channel]
        else:
            batch[row] = sample
    return batch


def _center_crop(step: Any, batch: Any) -> Any:
    (width, height), _ = step._args
    top, left = (batch.shape[1] - height) // 2, (batch.shape[2] - width) // 2
    if top < 0 or left < 0:
        return _stack(_run_each([step], batch))
    return arrays.as_numpy(batch)[:, top : top + height, left : left + width]


def _run_each(steps: Sequence[Any], samples: Any, start: int = 0) -> list[Any]:
    if not isinstance(samples, list):
        samples = as_input(samples)
    return each(lambda sample: _run(steps, sample), samples, start)


def _run(steps: Sequence[Any], sample: Any) -> Any:
    for step in steps:
        sample = apply(step, sample)
    return sample
