"""The padded random crop that Gluon 1.x lacks."""

from __future__ import annotations

import random
from typing import Any

import mxnet as mx
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..batch import arrays
from ..checks import whole
from .operators import as_input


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
        self._width, self._height = (whole("size", side, 1) for side in sides)
        self._pad = whole("pad", pad, 0)

    def forward(self, x: Any) -> Any:
        return as_input(self._crop(x))

    def _crop(self, image: Any) -> np.ndarray:
        image = arrays.as_numpy(image)
        lefts, tops = self._positions(image.shape)
        # The corner in the unpadded image, which it can lie outside.
        left = int(random.random() * lefts) - self._pad
        top = int(random.random() * tops) - self._pad
        inside = image[max(top, 0) : max(top + self._height, 0)]
        inside = inside[:, max(left, 0) : max(left + self._width, 0)]
        crop = np.zeros((self._height, self._width, image.shape[2]), image.dtype)
        down, across = max(-top, 0), max(-left, 0)
        crop[down : down + inside.shape[0], across : across + inside.shape[1]] = inside
        return crop

    def _crop_all(self, images: Any) -> np.ndarray | None:
        """The same crops, with the same draws, of stacked images; None if they aren't stacked."""
        if type(images) is not np.ndarray:
            return None
        positions = self._positions(images.shape[1:])
        count, height, width, channels = images.shape
        draws = np.array([random.random() for _ in range(2 * count)]).reshape(count, 2)
        lefts, tops = (draws * positions).astype(np.intp).T
        pad = self._pad
        padded = np.zeros((count, height + 2 * pad, width + 2 * pad, channels), images.dtype)
        padded[:, pad : pad + height, pad : pad + width] = images
        windows = sliding_window_view(padded, (1, self._height, self._width, channels))
        return windows[np.arange(count), tops, lefts, 0, 0]

    def _positions(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """How many positions the crop can take in the padded image, across and down."""
        if len(shape) == 3:
            lefts = shape[1] + 2 * self._pad - self._width + 1
            tops = shape[0] + 2 * self._pad - self._height + 1
            if lefts > 0 and tops > 0:
                return lefts, tops
        raise ValueError(
            f"RandomCrop can't cut {self._width} x {self._height} pixels from an image of shape "
            f"{shape} with pad={self._pad}. It takes (height, width, channels), so put it before "
            "ToTensor. For images that are too small, put a Resize before it or raise pad."
        )
