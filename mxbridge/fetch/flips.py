"""Gluon's random flips in NumPy, with MXNet's own draws.

MXNet's flips are slow, and leave the middle of an odd side uninitialised.
"""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np

from ..batch import host
from ..batch.prepared import PreparedCall

#: How to index an image for each turn: bit 1 mirrors it, and bit 2 puts it upside down.
TURNS = [np.s_[:, :], np.s_[:, ::-1], np.s_[::-1, :], np.s_[::-1, ::-1]]


def draw(operators: Sequence[str], count: int) -> list[int]:
    """The turn of each of ``count`` images that go through these flip operators, one by one."""
    # A flip draws one double from the image operators' generator, and happens unless that is below
    # a half. This is the only operator that makes many such draws, and it must get its chances
    # as an array, or it draws once more for each of them.
    chances, sides = host.duplicate(np.full(2, 0.5)), host.empty((count, len(operators), 2), "i8")
    given, results = host.owner(chances), host.owner(sides)
    PreparedCall("_npi_multinomial", [given], [results], n=1, size=sides.shape[:2])()
    bits = [1 if "left" in name else 2 for name in operators]
    return np.bitwise_xor.reduce(host.view(results)[..., 1] * bits, axis=1).tolist()


def turn_all(images: np.ndarray, turns: Sequence[int]) -> np.ndarray:
    """Stacked images, each with its turn."""
    # With the channels apart, a row is mirrored in one piece, and ToTensor finds them in its order.
    planes = images.transpose(0, 3, 1, 2).copy()
    mirrored, upside_down = (np.flatnonzero(np.bitwise_and(turns, bit)) for bit in (1, 2))
    planes[upside_down] = planes[upside_down, :, ::-1]
    if planes.itemsize == 1:  # Several bytes at a time.
        words = planes.view(f"u{math.gcd(planes.shape[3], 8)}")
        words[mirrored] = words[mirrored, ..., ::-1].byteswap()
    else:
        planes[mirrored] = planes[mirrored, ..., ::-1]
    return planes.transpose(0, 2, 3, 1)
