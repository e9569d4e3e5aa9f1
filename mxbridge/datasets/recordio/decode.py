"""Decodes an image to the pixels that MXNet would give, with whichever library is installed."""

from __future__ import annotations

import contextlib
import io
import sys
from typing import Any

import numpy as np

try:
    import simplejpeg
except ImportError:
    simplejpeg = None

# A damaged header can claim 4 gigapixels. Pillow has a limit that users know how to raise.
_MOST_PIXELS = 1 << 26


def jpeg_kind(data: Any) -> str | None:
    """The chroma subsampling, such as "420" or "Gray", of an image that simplejpeg can take."""
    if simplejpeg is None or data[:2] != b"\xff\xd8":
        return None
    try:
        height, width, colours, subsampling = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # It has no name for an unusual subsampling.
        return None
    return subsampling if colours in ("YCbCr", "Gray") and height * width <= _MOST_PIXELS else None


def decode(data: Any) -> np.ndarray:
    """An RGB array of shape (height, width, 3). As in MXNet, EXIF rotation and alpha are unused.

    A JPEG with 4:4:0 subsampling differs by up to 2 levels, since MXNet's libjpeg rounds otherwise.
    """
    if jpeg_kind(data) is not None:
        with contextlib.suppress(ValueError):
            return simplejpeg.decode_jpeg(data)
    try:
        from PIL import Image
    except ImportError:
        if sys.modules.get("mxnet") is None:
            raise ImportError(
                'decoding images needs simplejpeg and Pillow: pip install "mxbridge[images]"'
            ) from None
        return sys.modules["mxnet"].image.imdecode(bytes(data)).asnumpy()
    with Image.open(io.BytesIO(data)) as image:
        return _as_rgb(image)


def _as_rgb(image: Any) -> np.ndarray:
    # In these two modes, Pillow's own conversion isn't MXNet's.
    if image.mode == "CMYK":
        inks = np.asarray(image).astype(np.uint16)
        white = 255 - inks[..., 3:]
        return (white - (inks[..., :3] * white >> 8)).astype(np.uint8)
    if image.mode.startswith("I"):  # 16-bit grey
        return (np.asarray(image) >> 8).astype(np.uint8)[..., None].repeat(3, 2)
    image.info.pop("transparency", None)
    return np.array(image.convert("RGB"))
