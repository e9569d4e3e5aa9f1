"""ImageRecords gives the pixels and labels that MXNet gives."""

import os
import pickle
import random
import struct
import zlib
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from image_support import KINDS, encode, noise, write_bytes, write_images
from mxnet.gluon.data.vision import transforms as T
from mxnet.recordio import pack
from PIL import Image

from mxbridge import DataIterLoader, ImageRecords


def chunk(name, body, flip=0):
    check = zlib.crc32(name + body) ^ flip
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", check)


def png_with(*args):
    return lambda pixels: (png := encode(pixels, "PNG"))[:33] + chunk(*args) + png[33:]


def from_a_camera(orientation, order):
    """A JPEG with EXIF in place of its JFIF header, which is the kind that MXNet turns."""
    exif = Image.Exif()
    exif.endian, exif[0x0112] = order, orientation
    return lambda pixels: (jpeg := encode(pixels, exif=exif))[:2] + jpeg[20:]


READ_BY_MXNET = {
    **KINDS,
    **{f"camera {turn}": from_a_camera(turn, "<>"[turn % 2]) for turn in range(1, 9)},
    "stray bytes": lambda pixels: (jpeg := encode(pixels))[:20] + b"ab" + jpeg[20:],
    "huge comment": png_with(b"zTXt", b"k\0\0" + zlib.compress(bytes(2 << 20))),
    "bad checksum on a comment": png_with(b"tEXt", b"k\0v", 1),
    "short chunk": png_with(b"pHYs", b"\0"),
}


@pytest.mark.parametrize("flag", [1, 0])
@pytest.mark.parametrize("kind", READ_BY_MXNET)
def test_every_kind_of_image_gives_mxnets_pixels(tmp_path, kind, flag):
    pictures = [noise(*size) for size in [(23, 37), (16, 16), (1, 1), (9, 2)]]
    pictures[0][:4] = pictures[0][:4, :, :1]
    images = list(map(READ_BY_MXNET[kind], pictures))
    for (image, _), data in zip(ImageRecords(write_images(tmp_path, images), flag=flag), images):
        assert image.flags.writeable and image.flags.c_contiguous
        expected = mx.image.imdecode(data, flag).asnumpy()
        assert (image.dtype, image.shape) == (expected.dtype, expected.shape)
        assert np.abs(image.astype(int) - expected).max() <= (2 if kind == "440" and flag else 0)


@pytest.mark.parametrize("note", [(b"sRGB", b"\0"), (b"gAMA", struct.pack(">I", 55556))])
def test_a_pngs_gamma_changes_neither_its_colours_nor_its_own_greys(tmp_path, note):
    images = [png_with(*note)(pixels) for pixels in (noise(), noise()[..., [0, 0, 0]])]
    path = write_images(tmp_path, images)
    for row, flag in (0, 1), (1, 0):
        expected = mx.image.imdecode(images[row], flag).asnumpy()
        np.testing.assert_array_equal(ImageRecords(path, flag=flag)[row][0], expected)


def test_a_wrapped_gluon_loader_turns_a_cameras_jpeg_as_the_bare_one_does(tmp_path):
    path = write_images(tmp_path, [from_a_camera(6, "<")(noise())])
    loader = mx.gluon.data.DataLoader(mx.gluon.data.vision.ImageRecordDataset(path), 1)
    ((bare, _),), ((wrapped, _),) = loader, DataIterLoader(loader)
    np.testing.assert_array_equal(wrapped.asnumpy(), bare.asnumpy())


@pytest.mark.parametrize("kind", ["420", "grey", "progressive"])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(tmp_path, kind):
    jpeg = KINDS[kind](noise())
    records = ImageRecords(write_images(tmp_path, [jpeg[:-2], jpeg[:-9]]))
    np.testing.assert_array_equal(records[0][0], mx.image.imdecode(jpeg).asnumpy())
    with pytest.raises(ValueError, match="key 1 at"):
        records[1]


def claiming(kind, side):
    """A small image whose header claims ``side`` x ``side`` pixels."""
    data = encode(noise(), kind)
    if kind == "PNG":
        return data[:8] + chunk(b"IHDR", struct.pack(">II", side, side) + data[24:29]) + data[33:]
    return data.replace(struct.pack(">HH", 22, 30), struct.pack(">HH", side, side), 1)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "flag", "words"),
    [
        (encode(noise(), "TIFF"), 1, "TIFF"),
        (encode(noise(), "BMP").replace(b"\1\0\x18\0", b"\1\0\x10\0", 1), 1, "16-bit BMP"),
        (png_with(b"iCCP", b"name\0\0" + zlib.compress(b"profile"))(noise()), 0, "Use flag=1"),
        (png_with(b"sRGB", b"\0")(noise()), 0, "Use flag=1"),
        (png_with(b"gAMA", struct.pack(">I", 45455))(noise()), 0, "Use flag=1"),
        (claiming("JPEG", 13_000), 1, "13,000 x 13,000 pixels, and the limit"),
        (claiming("PNG", 13_000), 1, "13,000 x 13,000 pixels, and the limit"),
        (claiming("JPEG", 60_000), 1, "exceeds limit"),
    ],
    ids=["TIFF", "BMP", "profile", "sRGB", "gamma", "large JPEG", "large PNG", "huge JPEG"],
)
def test_other_pixels_than_mxnets_and_too_many_are_refused_by_key(tmp_path, data, flag, words):
    with pytest.raises(ValueError, match=f"key 0 at .*{words}"):
        ImageRecords(write_images(tmp_path, [data]), flag=flag)[0]


def test_the_limit_on_pixels_can_be_lifted(tmp_path, monkeypatch):
    records = ImageRecords(write_images(tmp_path, [encode(noise(), "PNG")]))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    np.testing.assert_array_equal(records[0][0], noise())


@pytest.mark.parametrize(
    "labels",
    [
        [3, 0.5, struct.unpack("<f", struct.pack("<I", 0xCED7230A))[0]],
        [[1, 2], [3, 4], [5, 6]],
        [list(range(58)), list(range(99)), 4],
    ],
    ids=["numbers", "arrays", "ragged"],
)
def test_labels_gives_all_labels_of_all_parts_and_decodes_nothing(tmp_path, labels):
    path = write_images(tmp_path, [b"no image"] * 3, labels)
    found = ImageRecords([path, path]).labels
    assert [np.array(label).tolist() for label in found] == labels * 2
    assert (found.dtype == object) == (labels[-1] == 4)


def test_labels_reads_only_the_start_of_each_record(tmp_path, monkeypatch):
    records, sizes, pread = ImageRecords(write_images(tmp_path, [bytes(9999)] * 3)), [], os.pread
    monkeypatch.setattr(os, "pread", lambda *args: sizes.append(args[1]) or pread(*args))
    assert records.labels.tolist() == [0, 1, 2]
    assert sum(sizes) < 1000


def test_scalar_array_and_detection_labels_are_those_that_were_packed(tmp_path):
    boxes = [2, 5, 1, 0.1, 0.2, 0.3, 0.4]
    labels = [[1, 2], 2.5, [7], boxes, boxes + boxes[2:]]
    records = ImageRecords(write_images(tmp_path, [encode(noise())] * 5, labels))
    found = [label for _, label in records]
    assert type(found[1]) is float and found[0].dtype == np.float32 and found[0].flags.writeable
    assert [np.float32(label).tolist() for label in labels] == [np.array(f).tolist() for f in found]


def write_faces(folder, labels, first=1):
    """An insightface set: the images, then the header, then one record for each identity."""
    end = first + len(labels)
    keys = [*range(first, end), 0, end, end + 1]
    images = [encode(noise(4, 4, row), "PNG") for row in range(len(labels))]
    contents = [*zip(labels, images), ([end, end + 2], b""), ([1, 3], b""), ([3, end], b"")]
    records = [pack((0, label, key, 0), data) for key, (label, data) in zip(keys, contents)]
    return write_bytes(folder, records, keys)


@pytest.mark.parametrize("index", ["as written", "sorted", "none"])
@pytest.mark.parametrize("labels", [[0, 0, 1], [[0, 9], [0, 9], [1, 9]]])
def test_an_insightface_set_gives_its_images_and_their_classes(tmp_path, labels, index):
    path = Path(write_faces(tmp_path, labels))
    lines = path.with_suffix(".idx").read_text().splitlines(True)
    if index == "sorted":
        path.with_suffix(".idx").write_text("".join(sorted(lines)))
    elif index == "none":
        path.with_suffix(".idx").unlink()
    images, classes = zip(*ImageRecords(path))
    assert classes == (0, 0, 1) and type(classes[0]) is int
    np.testing.assert_array_equal(images, [noise(4, 4, row) for row in range(3)])


def test_insightface_sets_lose_no_image_as_parts_joined_or_with_a_partial_index(tmp_path_factory):
    small, large = (Path(write_faces(tmp_path_factory.mktemp("f"), c)) for c in ([0], [1, 1, 2]))
    assert ImageRecords([small, large]).labels.tolist() == [0, 1, 1, 2]
    for path in small, small.with_suffix(".idx"):
        path.write_bytes(path.read_bytes() + large.with_suffix(path.suffix).read_bytes())
    assert [label for _, label in ImageRecords(small)] == [0, 1, 1, 2]
    lines = large.with_suffix(".idx").read_text().splitlines(True)
    large.with_suffix(".idx").write_text("".join(lines[1:-1]))
    assert ImageRecords(large).labels.tolist() == [1, 2]


@pytest.mark.parametrize("first", range(2**25, 2**25 + 4))
def test_an_insightface_count_that_float32_rounded_loses_no_image(tmp_path, first):
    records = ImageRecords(write_faces(tmp_path, [0, 0, 1, 1], first))
    assert [label for _, label in records] == [0, 0, 1, 1]


def test_a_gluon_transform_gets_an_ndarray_and_any_other_the_numpy_array(tmp_path):
    path = write_images(tmp_path, [encode(noise(), "PNG")])
    flipped = ImageRecords(path, transform=np.flipud)
    tensor, label = flipped.transform_first(T.ToTensor())[0]
    assert label == 0
    np.testing.assert_array_equal(
        tensor.asnumpy(), noise()[::-1].transpose(2, 0, 1) / np.float32(255)
    )
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(flipped))[-1][0], noise()[::-1])


@pytest.mark.parametrize(
    "record",
    [
        b"short",
        b"\xff" * 40,
        pack((0, 1, 0, 0), b""),
        pack((0, 1, 0, 0), b"not an image"),
        pack((0, 1, 0, 0), encode(noise())[:700]),
    ],
    ids=["no header", "too many labels", "no image", "text", "cut image"],
)
def test_a_record_that_is_no_image_is_placed_and_the_others_still_read(tmp_path, record):
    records = ImageRecords(
        write_bytes(tmp_path, [record, pack((0, 1, 0, 0), encode(noise()))], [8, 9])
    )
    with pytest.raises(ValueError, match=r"key 8 at offset 0 of .*data\.rec.*RecordFile"):
        records[0]
    assert records[1][0].shape == (22, 30, 3)


@pytest.mark.filterwarnings("ignore")
def test_fuzzed_images_decode_or_raise_a_value_error(tmp_path):
    draw, records = random.Random(0), []
    for make in list(KINDS.values()) * 20:
        record = bytearray(pack((0, 1, 0, 0), make(noise(8, 8))))
        record[draw.randrange(len(record))] = draw.randrange(256)
        records.append(bytes(record))
    samples, refused = ImageRecords(write_bytes(tmp_path, records)), 0
    for row in range(len(samples)):
        try:
            image, _ = samples[row]
            assert (image.dtype, image.shape[2:]) == (np.uint8, (3,))
        except ValueError as error:
            assert f"key {row} at offset" in str(error)
            refused += 1
    assert 0 < refused < len(records)


@pytest.mark.parametrize("row", [2, -3])
def test_a_row_out_of_range_names_the_file(tmp_path, row):
    records = ImageRecords(write_images(tmp_path, [encode(noise(8, 8))] * 2))
    with pytest.raises(IndexError, match=rf"row {row} is out of range: .*\.rec has 2 images"):
        records[row]
