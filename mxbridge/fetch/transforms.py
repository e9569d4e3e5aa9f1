"""Runs a chain of Gluon's vision transforms over a whole batch, to the same bits."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

import mxnet as mx
import numpy as np
from mxnet.gluon.data.vision import transforms as stock

from ..batch import arrays, host
from ..batch.record import Samples
from .collate import collate, each
from .operators import as_input, forms_of
from .steps import apply, flatten, name_of, stages_of, to_gluon, why_foreign
from .to_floats import ToFloats

_POINTWISE = (stock.Cast, stock.ToTensor, stock.Normalize)
_GEOMETRIC = (stock.Resize, stock.CropResize, stock.CenterCrop)
# Images in memory go through the stages in groups of about this size.
_GROUP_BYTES = 1 << 20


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
        self._to_floats = [ToFloats(steps[number:]) for number in range(cut, len(steps) + 1)]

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
        stages, to_floats = [stage.begin(count) for stage in self._stages], self._to_floats[0]
        batch, written = None, 0
        others: list[Any] = []
        for images in groups:
            start = written + len(others)
            for stage in stages:
                images = stage(images, start)
            if type(images) is not np.ndarray:
                images = each(_on_host, images, start)
            shape = None if others else to_floats.shape_for(images)
            if batch is None and shape is not None:
                batch = host.empty((count, *shape), np.float32)
            if batch is not None and shape == batch.shape[1:]:
                to_floats.write(images, batch[start : start + len(images)])
                written += len(images)
            else:
                others.extend(images)
        if batch is None:
            return self._finish(_stack(others), 0)
        if others:
            batch = _stack([*batch[:written], *_apply_to_each(to_floats.steps, others, written)])
        return self._finish(batch, len(to_floats.steps))

    def _finish(self, batch: Any, number: int) -> Any:
        """The per-batch steps from this number on, over samples that have had the others."""
        if number == len(self._per_batch):
            return batch
        step, to_floats = self._per_batch[number], self._to_floats[number]
        # With any other number of axes, the operators would take the batch for one image.
        if isinstance(batch, Samples) or (batch.ndim != 4 and type(step) is not stock.Cast):
            return _stack(_apply_to_each(self._per_batch[number:], batch))
        if type(step) is stock.CenterCrop:
            return self._finish(_center_crop(step, batch), number + 1)
        images: Any = arrays.as_numpy(batch) if to_floats.steps else []
        shape = to_floats.shape_for(images)
        if shape is None:
            return self._finish(apply([step], batch), number + 1)
        floats = host.empty((len(images), *shape), np.float32)
        to_floats.write(images, floats)
        return self._finish(floats, number + len(to_floats.steps))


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
        return _stack(_apply_to_each([step], batch))
    return arrays.as_numpy(batch)[:, top : top + height, left : left + width]


def _apply_to_each(steps: Sequence[Any], samples: Any, start: int = 0) -> list[Any]:
    if not isinstance(samples, list):
        samples = as_input(samples)
    return each(lambda sample: apply(steps, sample), samples, start)
