"""ToTensor and Normalize in NumPy, written straight into the batch."""

from __future__ import annotations

import itertools
from typing import Any, Sequence

import numpy as np
from mxnet.gluon.data.vision import transforms as stock

from ..batch import host
from .operators import forms_of
from .steps import apply

# The floats of this many bytes are made together, so that each pass finds them in the cache.
_CACHED_BYTES = 640 << 10


class ToFloats:
    """The ToTensor that begins some steps, if one does, with each Normalize that follows it."""

    def __init__(self, steps: Sequence[Any]) -> None:
        self.steps: list[Any] = []
        if steps and type(steps[0]) is stock.ToTensor:
            rest = itertools.takewhile(lambda step: type(step) is stock.Normalize, steps[1:])
            self.steps = [steps[0], *rest]
        self._constants = [
            [np.array(value, np.float32).reshape(-1, 1, 1) for value in (step._mean, step._std)]
            for step in self.steps[1:]
        ]
        self._proofs: dict[int, bool] = {}

    def shape_for(self, images: Any) -> tuple[int, ...] | None:
        """The shape that each image gets; None unless :meth:`write` gives them Gluon's bits."""
        forms = forms_of(images) if self.steps else set()
        if len(forms) != 1:
            return None
        shape, dtype = forms.pop()
        if len(shape) != 3 or dtype != np.uint8 or not self._is_exact(shape[2]):
            return None
        return shape[2], shape[0], shape[1]

    def write(self, images: Any, out: np.ndarray) -> None:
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
                for mean, std in self._constants:
                    part -= mean
                    part /= std

    def _is_exact(self, channels: int) -> bool:
        """Whether NumPy's arithmetic matches MXNet's on all 256 grey levels."""
        if channels not in self._proofs:
            levels = np.arange(256, dtype=np.uint8).repeat(channels).reshape(256, 1, channels)
            theirs = host.view(apply(self.steps, levels))
            ours = np.empty((1, channels, 256, 1), np.float32)
            self.write([levels], ours)
            self._proofs[channels] = ours.tobytes() == theirs.tobytes()
        return self._proofs[channels]
