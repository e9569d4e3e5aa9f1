"""ImageRecords gives the pixels and labels that MXNet gives."""

import pickle
import random
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from image_support import KINDS, encode, noise, write_bytes, write_images
from mxnet.gluon.data.vision import transforms as T
from mxnet.recordio import pack

from mxbridge import ImageRecords


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_image_gives_mxnets_pixels(tmp_path, kind):
    images = [KINDS[kind](noise(*size)) for size in [(23, 37), (16, 16), (1, 1), (9, 2)]]
    for (image, _), data in zip(ImageRecords(write_images(tmp_path, images)), images):
        assert image.flags.writeable and image.flags.c_contiguous
        expected = mx.image.imdecode(data).asnumpy()
        assert (image.dtype, image.shape) == (expected.dtype, expected.shape)
        assert np.abs(image.astype(int) - expected).max() <= (2 if kind == "440" else 0)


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
