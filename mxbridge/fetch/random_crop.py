"""The padded random crop that Gluon 1.x lacks, and GluonCV's in NumPy."""

from __future__ import annotations

import random
from typing import Any

import mxnet as mx
import numpy as np

from ..batch import arrays
from ..checks import whole
from .collate import as_input


class RandomCrop(mx.gluon.Block):
    """A Gluon transform that pads an image with zeros, and then crops it at a random position.

    It takes an image of shape (height, width, channels), so it goes before ``ToTensor``. Like
    Gluon's own crops, it draws from Python's ``random``.

    Parameters
    ----------
    size
        The crop's side, or its ``(width, height)``.
    pad
        The number of pixels added on each of the four sides.
    """

    def __init__(self, size: int | tuple[int, int], pad: int = 0) -> None:
        super().__init__()
        sides = tuple(size) if isinstance(size, (tuple, list)) else (size, size)
        if len(sides) != 2:
            raise ValueError(f"size must be an integer or (width, height), but is {size!r}.")
        width, height = (whole("size", side, 1) for side in sides)
        self._window = Window((width, height), whole("pad", pad, 0))

    def forward(self, x: mx.nd.NDArray) -> mx.nd.NDArray:
        return as_input(self._window.crop(x))


class Window:
    """A padded crop in two halves, since stacked images are padded faster all at once."""

    def __init__(self, size: tuple[int, int], pad: Any, interpolation: int = 0) -> None:
        self._size, self._pad, self._interpolation = size, pad, interpolation

    def crop(self, image: Any) -> np.ndarray:
        return self(self.padded(arrays.as_numpy(image)[None])[0]).copy()

    def padded(self, images: np.ndarray) -> np.ndarray:
        (width, height), pad, shape = self._size, self._pad, images.shape[1:]
        if len(shape) != 3 or shape[0] + 2 * pad < height or shape[1] + 2 * pad < width:
            raise ValueError(
                f"RandomCrop can't cut {width} x {height} pixels from an image of shape {shape} "
                f"with pad={pad}. It takes (height, width, channels), so put it before ToTensor. "
                "For images that are too small, put a Resize before it or raise pad."
            )
        sides = shape[0] + 2 * pad, shape[1] + 2 * pad
        padded = np.zeros((len(images), *sides, shape[2]), images.dtype)
        padded[:, pad : pad + shape[0], pad : pad + shape[1]] = images
        return padded

    def __call__(self, padded: np.ndarray) -> np.ndarray:
        (width, height), (rows, columns, _) = self._size, padded.shape
        left = int(random.random() * (columns - width + 1))
        top = int(random.random() * (rows - height + 1))
        return padded[top : top + height, left : left + width]


class GluonCVWindow(Window):
    """GluonCV's ``RandomCrop``, which makes a padded image float32, and draws in another way."""

    def padded(self, images: np.ndarray) -> np.ndarray:
        if not self._pad:
            return images
        sides = np.broadcast_to(self._pad, (images.ndim - 1, 2))
        return np.pad(images, [(0, 0), *sides]).astype(np.float32)

    def __call__(self, padded: np.ndarray) -> Any:
        (width, height), (rows, columns, _) = self._size, padded.shape
        if columns < width or rows < height:  # It resizes the image.
            return mx.image.random_crop(as_input(padded), self._size, self._interpolation)[0]
        left, top = random.randint(0, columns - width), random.randint(0, rows - height)
        return padded[top : top + height, left : left + width]


def window_of(step: Any) -> Window | None:
    """The halves of a step that is one of the two padded crops."""
    name = f"{type(step).__module__}.{type(step).__name__}"
    if name == "gluoncv.data.transforms.block.RandomCrop" and type(step._args[0]) is tuple:
        return GluonCVWindow(step._args[0], step.pad, step._args[1])
    return step._window if type(step) is RandomCrop else None
