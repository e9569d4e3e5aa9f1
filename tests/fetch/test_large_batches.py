"""A large batch is the worker's own memory, which is reused only when nothing can read it."""

import gc
import os
import resource
import threading
from pathlib import Path

import mxnet as mx
import numpy as np
import psutil
import pytest
from mxnet.gluon.data import ArrayDataset, DataLoader, Dataset, SimpleDataset
from mxnet.gluon.data.vision import transforms as T
from same_bits import bits

from mxbridge import DataIterLoader, DataLoaderIter
from mxbridge.batch import host

WIDTH = 1 << 17  # Two rows make a MiB.


class Wide(Dataset):
    def __init__(self, rows, width=lambda row: WIDTH):
        self.rows, self.width = rows, width

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        return np.full(self.width(row), row, "float32"), row


def wide(rows, workers=2, **options):
    return DataIterLoader(DataLoader(Wide(rows, **options), 2, num_workers=workers))


def values(array):
    return np.unique(array.asnumpy()).tolist()


def file_under(array):
    """The inode of the anonymous file that holds an array, or None."""
    address = host.view(array).ctypes.data
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(end, 16) for end in line.split()[0].split("-"))
        if start <= address < stop:
            return line.split()[4] if "memfd:mxbridge" in line else None


def test_large_fields_are_not_copied_and_a_few_files_serve_a_whole_pass():
    files = set()
    with wide(120) as loader:
        for step, (data, label) in enumerate(loader):
            assert values(data) == values(label) == [2 * step, 2 * step + 1]
            assert file_under(label) is None
            files.add(file_under(data))
    assert None not in files and len(files) <= 12


def test_a_large_field_of_any_type_keeps_its_bits():
    types = [*host.TYPE_CODES, np.dtype("int16")]
    sample = tuple(np.random.randint(0, 2, 8 * WIDTH).astype(dtype) for dtype in types)
    dataset = SimpleDataset([0]).transform(lambda _: sample)
    with DataIterLoader(DataLoader(dataset, 1, num_workers=1)) as loader:
        [fields] = loader
    assert [np.dtype(field.dtype) for field in fields] == [*types[:-1], "int32"]
    assert all(np.array_equal(field.asnumpy()[0], row) for field, row in zip(fields, sample))


def test_a_large_batch_is_an_ordinary_array():
    net = mx.gluon.nn.Dense(1, weight_initializer="ones")
    net.initialize()
    net.hybridize()
    with wide(2) as loader:
        [(data, _)] = loader
    data += 1
    assert data.context == mx.cpu()
    assert net(data).asnumpy().ravel().tolist() == [WIDTH, 2 * WIDTH]


@pytest.mark.parametrize(
    "keep", [lambda x: x, lambda x: x[1], lambda x: x.reshape((-1,)), host.view, lambda x: x + 0]
)
def test_whatever_is_kept_of_a_batch_stays_valid(keep):
    with wide(100, workers=1, width=lambda row: WIDTH + row // 2 % 3 * 100_000) as loader:
        kept = [keep(data) for step, (data, _) in enumerate(loader) if step % 5 != 4]
        list(loader)
    expected = [2 * step + 1 for step in range(50) if step % 5 != 4]
    assert [mx.nd.array(part).max().asscalar() for part in kept] == expected


def test_a_fork_that_frees_a_batch_leaves_the_parents_alone():
    with wide(40, workers=1) as loader:
        kept = next(iter(loader))[0]
        list(loader)
        for _ in range(2):
            if not (pid := os.fork()):
                del kept
                mx.nd.waitall()
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0
        list(loader)
    assert values(kept) == [0, 1]


def test_more_batches_can_be_kept_than_there_are_descriptors():
    gc.collect()
    limits, before = resource.getrlimit(resource.RLIMIT_NOFILE), psutil.Process().num_fds()
    with wide(2 * (before + 100)) as loader:
        loader.peek()
        resource.setrlimit(resource.RLIMIT_NOFILE, (2 * before + 80, limits[1]))
        try:
            kept = list(loader)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [data[1, -1].asscalar() for data, _ in kept] == list(range(1, 2 * len(kept), 2))
    assert file_under(kept[0][0]) and not file_under(kept[-1][0])
    del kept, loader
    gc.collect()
    assert psutil.Process().num_fds() <= before


def test_closing_in_mid_pass_frees_every_file_and_ends_the_thread():
    loader = DataLoader(Wide(40), 2, num_workers=2)
    gc.collect()
    before = psutil.Process().num_fds(), threading.active_count()
    with DataIterLoader(loader) as ours:
        for _ in zip(range(5), ours):
            pass
    del _
    gc.collect()
    assert psutil.Process().num_fds() <= before[0] and threading.active_count() <= before[1]


def test_the_training_thread_frees_no_batch(monkeypatch):
    threads, free = set(), mx.nd.NDArray.__del__

    def watched(array):
        if array.size == 2 * WIDTH:
            threads.add(threading.current_thread().name)
        free(array)

    with DataLoaderIter(DataLoader(Wide(60), 2, num_workers=2)) as data_iter:
        next(data_iter)
        with monkeypatch.context() as patch:
            patch.setattr(mx.nd.NDArray, "__del__", watched)
            for _ in range(20):
                next(data_iter)
    with wide(20) as loader, monkeypatch.context() as patch:
        del data_iter
        gc.collect()
        patch.setattr(mx.nd.NDArray, "__del__", watched)
        for _ in range(2):
            for _batch in loader:
                pass
    assert threads == {"mxbridge-receive"}


def test_images_are_written_straight_into_the_file_with_the_loaders_bits():
    pixels = mx.nd.array(np.random.randint(0, 256, (20, 150, 150, 3)), dtype="uint8")
    for ending in [], [T.Cast("float16")]:
        chain = T.Compose([T.CenterCrop(128), T.ToTensor(), T.Normalize(0.4, 0.2), *ending])
        dataset = ArrayDataset(pixels, np.arange(20)).transform_first(chain)
        with DataIterLoader(DataLoader(dataset, 12, num_workers=2)) as loader:
            assert bits(loader) == bits(DataLoader(dataset, 12))


def test_a_transform_may_keep_an_image_from_an_earlier_batch():
    seen = []

    def minus_the_first(image):
        seen.append(image)
        return mx.nd.array(image - seen[0])

    images = np.arange(12, dtype="float32").repeat(WIDTH).reshape(12, -1, 1, 1)
    dataset = ArrayDataset(images, np.arange(12)).transform_first(minus_the_first)
    loader = DataLoader(dataset.transform_first(T.Cast("float32")), 2, num_workers=1)
    with DataIterLoader(loader) as ours:
        assert [values(data) for data, _ in ours] == [[row, row + 1] for row in range(0, 12, 2)]
