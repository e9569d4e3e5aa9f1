"""The padded random crop that Gluon 1.x lacks."""

from __future__ import annotations

import numbers
import random
from typing import Any

import mxnet as mx
import numpy as np

from ..batch import arrays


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
        if len(sides) != 2 or not all(_is_count(side, 1) for side in sides):
            raise ValueError(f"size must be a positive integer or (width, height), not {size!r}.")
        if not _is_count(pad, 0):
            raise ValueError(f"pad must be a number of pixels, 0 or more, not {pad!r}.")
        self._width, self._height, self._pad = int(sides[0]), int(sides[1]), int(pad)

    def forward(self, x: Any) -> Any:
        crop = self._crop(arrays.as_numpy(x))
        make = mx.np.array if mx.util.is_np_array() else mx.nd.array
        return make(crop, ctx=getattr(x, "ctx", None), dtype=crop.dtype)

    def _crop(self, image: np.ndarray) -> np.ndarray:
        left, top = self._draw(image.shape)
        crop = np.zeros((self._height, self._width, image.shape[2]), image.dtype)
        # The corner is in the unpadded image, so it can lie outside it.
        top, left = top - self._pad, left - self._pad
        inside = image[max(top, 0) : max(top + self._height, 0)]
        inside = inside[:, max(left, 0) : max(left + self._width, 0)]
        down, across = max(-top, 0), max(-left, 0)
        crop[down : down + inside.shape[0], across : across + inside.shape[1]] = inside
        return crop

    def _draw(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The crop's left and top in the padded image, drawn as ``mx.image.random_crop`` does."""
        if len(shape) == 3:
            across = shape[1] + 2 * self._pad - self._width
            down = shape[0] + 2 * self._pad - self._height
            if across >= 0 and down >= 0:
                return random.randrange(across + 1), random.randrange(down + 1)
        raise ValueError(
            f"RandomCrop can't cut {self._width} x {self._height} pixels from an image of shape "
            f"{shape} with pad={self._pad}. It takes (height, width, channels), so put it before "
            "ToTensor. For images that are too small, put a Resize before it or raise pad."
        )


def _is_count(value: Any, least: int) -> bool:
    return (
        isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least
    )
