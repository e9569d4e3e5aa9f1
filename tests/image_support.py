"""Encoded images of many kinds, and record files of them written by MXNet."""

import io

import mxnet as mx
import numpy as np
import simplejpeg
from PIL import Image


def noise(height=22, width=30, seed=0):
    return np.random.RandomState(seed).randint(0, 256, (height, width, 3), "uint8")


def encode(pixels, kind="JPEG", mode=None, **options):
    image, file = Image.fromarray(pixels), io.BytesIO()
    (image.convert(mode) if mode else image).save(file, kind, **options)
    return file.getvalue()


def rotated(pixels):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode(pixels, exif=exif)


def cmyk(pixels):
    inks, file = np.dstack([pixels, pixels[::-1, :, 0]]), io.BytesIO()
    Image.frombytes("CMYK", pixels.shape[1::-1], inks.tobytes()).save(file, "JPEG")
    return file.getvalue()


def subsampled(kind):
    return lambda pixels: simplejpeg.encode_jpeg(pixels, colorsubsampling=kind)


KINDS = {
    **{kind: subsampled(kind) for kind in ("444", "422", "420", "440", "411")},
    "grey": lambda pixels: encode(pixels, mode="L"),
    "CMYK": cmyk,
    "YCCK": lambda pixels: simplejpeg.encode_jpeg(np.dstack([pixels, pixels[..., :1]]), 85, "CMYK"),
    "progressive": lambda pixels: encode(pixels, progressive=True),
    "rotated": rotated,
    "trailing bytes": lambda pixels: encode(pixels) + b"more",
    "PNG": lambda pixels: encode(pixels, "PNG"),
    "grey PNG": lambda pixels: encode(pixels, "PNG", "L"),
    "1-bit PNG": lambda pixels: encode(pixels, "PNG", "1"),
    "16-bit PNG": lambda pixels: encode(pixels[..., 0].astype("uint16") * 251, "PNG"),
    "palette PNG": lambda pixels: encode(pixels, "PNG", "P", transparency=bytes(range(9))),
    "PNG with alpha": lambda pixels: encode(np.dstack([pixels, pixels[..., :1]]), "PNG"),
    "BMP": lambda pixels: encode(pixels, "BMP"),
}


def write_bytes(folder, records, keys=None):
    """The path of a .rec file of these records, which has its .idx beside it."""
    path = folder / "data.rec"
    key_type = int if keys is None else type(keys[0])
    writer = mx.recordio.MXIndexedRecordIO(str(folder / "data.idx"), str(path), "w", key_type)
    for key, record in zip(keys or range(len(records)), records):
        writer.write_idx(key, record)
    writer.close()
    return str(path)


def write_images(folder, images, labels=None):
    labels = range(len(images)) if labels is None else labels
    records = [mx.recordio.pack((0, label, 0, 0), data) for label, data in zip(labels, images)]
    return write_bytes(folder, records)
