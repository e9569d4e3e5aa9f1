"""Record files feed PyTorch's DataLoader where MXNet isn't installed."""

import importlib.util
import io
import struct

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import mxbridge

ROWS = 10


def picture(row):
    return np.random.RandomState(row).randint(0, 256, (12, 16, 3), "uint8")


def encoded(row):
    file = io.BytesIO()
    Image.fromarray(picture(row)).save(file, "PNG" if row % 2 else "JPEG")
    return file.getvalue()


def record(row):
    return struct.pack("<IfQQ", 0, row, row, 0) + encoded(row)


@pytest.fixture
def path(tmp_path):
    with mxbridge.RecordWriter(tmp_path / "data.rec") as writer:
        for row in range(ROWS):
            writer.write(encoded(row), label=row)
    return tmp_path / "data.rec"


def test_mxnet_is_absent_and_the_names_that_need_it_say_so():
    assert importlib.util.find_spec("mxnet") is None
    with pytest.raises(ImportError, match="pip install"):
        mxbridge.RandomCrop(32)


@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_a_loader_gives_each_image_once_with_its_label(path, start):
    records = mxbridge.ImageRecords(path, transform=torch.from_numpy)
    workers = {"num_workers": 2, "multiprocessing_context": start} if start else {}
    seen = []
    for images, labels in DataLoader(records, 4, shuffle=True, **workers):
        for image, row in zip(images.numpy(), labels.long().tolist()):
            np.testing.assert_array_equal(image, Image.open(io.BytesIO(encoded(row))))
            seen.append(row)
    assert sorted(seen) == list(range(ROWS))


def test_a_loader_gives_the_bytes_of_a_record_file(path):
    batches = DataLoader(mxbridge.RecordFile(path), 4, num_workers=2)
    assert [data for batch in batches for data in batch] == [record(row) for row in range(ROWS)]


def test_damage_met_in_a_worker_is_placed(path):
    records = mxbridge.ImageRecords(path)
    with open(path, "r+b") as file:
        file.write(b"oops")
    with pytest.raises(ValueError, match=r"key 0 at offset 0 of .*data\.rec"):
        list(DataLoader(records, 4, num_workers=1))
