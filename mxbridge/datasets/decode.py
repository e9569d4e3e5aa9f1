"""Decodes an image to the pixels that MXNet would give, or refuses it."""

from __future__ import annotations

import contextlib
import io
import re
import struct

import numpy as np

try:
    import simplejpeg
except ImportError:
    simplejpeg = None

# Larger JPEGs are left to Pillow, whose limit on pixels the user can set.
_MOST_PIXELS = 1 << 26
_PNG, _JPEG_END = b"\x89PNG\r\n\x1a\n", b"\xff\xd9"
# EXIF's entry for an orientation that isn't upright, in either byte order.
_TURN = re.compile(rb"\x01\x12\0\x03\0\0\0\x01\0[\x02-\x08]|\x12\x01\x03\0\x01\0\0\0[\x02-\x08]")


def jpeg_kind(data: bytes | memoryview) -> str | None:
    """The chroma subsampling, such as "420" or "Gray", of an image that simplejpeg can take."""
    if simplejpeg is None or data[:2] != b"\xff\xd8" or _turned(data):
        return None
    try:
        height, width, colours, subsampling = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # It has no name for an unusual subsampling.
        return None
    return subsampling if colours in ("YCbCr", "Gray") and height * width <= _MOST_PIXELS else None


def decode(data: bytes | memoryview, flag: int = 1) -> np.ndarray:
    """An RGB array, or a grey one for ``flag=0``. As in MXNet, alpha is unused.

    A JPEG with 4:4:0 subsampling differs by up to 2 levels, since MXNet's libjpeg rounds otherwise.
    """
    if jpeg_kind(data):
        # simplejpeg refuses a JPEG that lacks pixels, so an added end marker hides no cut.
        ended = data if data[-2:] == _JPEG_END else bytes(data) + _JPEG_END
        with contextlib.suppress(ValueError):
            return simplejpeg.decode_jpeg(ended, "RGB" if flag else "GRAY")
    from PIL import Image, ImageOps

    png = data[:8] == _PNG
    data, notes = _strip_png(data) if png else (data, set())
    with Image.open(io.BytesIO(data)) as image:
        if image.format == "TIFF" or (image.format == "BMP" and data[28] == 16):
            raise ValueError("only MXNet gives its pixels for a TIFF or a 16-bit BMP. Use PNG")
        if image.width * image.height > (Image.MAX_IMAGE_PIXELS or np.inf):
            raise ValueError(
                f"its header claims {image.width:,} x {image.height:,} pixels, and the limit, "
                f"PIL.Image.MAX_IMAGE_PIXELS, is {Image.MAX_IMAGE_PIXELS:,}"
            )
        if not flag:
            image.draft("L", None)  # A JPEG's grey is its luma channel.
        if image.format in ("JPEG", "MPO") and _turned(data):
            ImageOps.exif_transpose(image, in_place=True)
        # In these two modes, Pillow's own conversion isn't MXNet's.
        if image.mode == "CMYK":
            inks = np.asarray(image).astype(np.uint16)
            white = 255 - inks[..., 3:]
            rgb = (white - (inks[..., :3] * white >> 8)).astype(np.uint8)
        elif image.mode.startswith("I"):  # 16-bit grey
            rgb = (np.asarray(image) >> 8).astype(np.uint8)[..., None].repeat(3, 2)
        else:
            rgb = np.array(image.convert("RGB"))
    if flag:
        return rgb
    if not png:
        return ((rgb @ np.array([[4899], [9617], [1868]], "i4") + 8192) >> 14).astype(np.uint8)
    # libpng has weights of its own, and mixes the colours in linear light if it knows the gamma.
    if (data[24] == 16 or notes & {b"iCCP", b"sRGB", b"gAMA"}) and (rgb != rgb[..., :1]).any():
        raise ValueError("only MXNet gives its grey for 16-bit or profiled colour. Use flag=1")
    return (rgb @ np.array([[9797], [19234], [3737]], "i4") >> 15).astype(np.uint8)


def _turned(data: bytes | memoryview) -> bool:
    """Whether MXNet applies a JPEG's EXIF orientation, as it does if no JFIF header comes first."""
    return data[6:11] != b"JFIF\0" and _TURN.search(data, 0, 1 << 16) is not None


def _strip_png(data: bytes | memoryview) -> tuple[bytes, set[bytes]]:
    """A PNG without its optional chunks, whose faults MXNet overlooks, and all chunks' names."""
    kept, notes, start = [data[:8]], set(), 8
    while start + 12 <= len(data):
        length, name = struct.unpack_from(">I4s", data, start)
        notes.add(name)
        if name[:1].isupper():
            kept.append(data[start : start + 12 + length])
        start += 12 + length
    return b"".join(kept), notes
