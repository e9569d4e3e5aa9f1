"""HDF5Dataset gives the rows that were written, however the file stores them."""

import concurrent.futures
import itertools
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mxbridge
from mxbridge import EpochSampler, HDF5Dataset

# isort: split
from mxnet.gluon.data import DataLoader

h5py = pytest.importorskip("h5py")

ROWS = 700
X = np.random.RandomState(0).rand(ROWS, 5, 7)
Y = np.arange(ROWS)
KEYS = ["x", "y"]
COMMON = {"contiguous": {}, "chunked": {"chunks": True}, "gzip": {"compression": "gzip"}}
common = pytest.mark.parametrize("options", COMMON.values(), ids=COMMON)
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def write(path, x=X, y=Y, file_options=None, **options):
    with h5py.File(path, "w", **(file_options or {})) as file:
        # Three bytes in front, so that the next array isn't aligned.
        file["odd"] = np.zeros(3, "uint8")
        file.create_dataset("x", data=x, **options)
        file.create_dataset("y", data=y, compression=options.get("compression"))
    return path


def assert_reads(dataset, *arrays):
    length, random = len(arrays[0]), np.random.RandomState(1)
    assert len(dataset) == length
    orders = [np.arange(length), random.randint(length, size=300), random.randint(length, size=3)]
    for rows in [*orders, np.array([length - 1, 0, length - 1]), np.arange(0)]:
        batch = dataset.__getbatch__(rows)
        for found, array in zip(batch if len(arrays) > 1 else [batch], arrays):
            assert found.shape == array[rows].shape
            assert np.array_equal(found, array[rows])


@pytest.mark.parametrize("front", [{}, {"userblock_size": 512}, {"libver": "latest"}], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chunks": True},
        {"chunks": (64, 2, 3)},
        {"chunks": X.shape},
        {"chunks": (1024, 5, 7), "maxshape": (None, 5, 7)},
        {"chunks": (16, 2, 7), "maxshape": (ROWS, None, 7)},
        {"chunks": (16, 2, 3), "maxshape": (None, None, 7)},
        {"chunks": (16, 2, 3), "maxshape": (900, 9, 20)},
        {"compression": "gzip"},
        {"compression": "gzip", "shuffle": True, "chunks": (1, 5, 7)},
        {"compression": "lzf", "chunks": (100, 1, 7)},
        {"fletcher32": True},
    ],
    ids=str,
)
def test_every_layout_reads_right(tmp_path, options, front):
    path = write(tmp_path / "a.h5", file_options=front, **options)
    assert_reads(HDF5Dataset(path, KEYS), X, Y)


@settings(max_examples=60)
@given(st.data())
def test_any_files_chunks_and_rows_match_numpy(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("files")
    row = data.draw(st.lists(st.integers(1, 24), max_size=3))
    arrays = []
    for number in range(data.draw(st.integers(1, 3))):
        shape = (data.draw(st.integers(0 if number else 1, 40)), *row)
        arrays.append(np.random.RandomState(number).randint(9999, size=shape))
        options = data.draw(st.sampled_from([{}, {"chunks": 1}, {"compression": "lzf"}]))
        if options:
            chunks = data.draw(st.tuples(*(st.integers(1 + n // 8, n + 2) for n in shape)))
            options = {**options, "chunks": chunks, "maxshape": (None,) * len(shape)}
        dtype = data.draw(st.sampled_from(["<i4", ">i4", "<u2", ">i2"]))
        write(folder / f"{number}.h5", arrays[-1].astype(dtype), **options)
    cache = data.draw(st.sampled_from([0, 20_000, 10**8]))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dataset = HDF5Dataset(sorted(folder.iterdir()), "x", cache_bytes=cache)
        assert_reads(dataset, np.concatenate(arrays))


@common
@pytest.mark.parametrize(
    "types",
    [
        "?:bool",
        "i1:int8",
        "u1:uint8",
        "i2:int32",
        ">u2:int32",
        "u4:int64",
        ">i8:int64",
        "u8:int64",
        "f2:float16",
        ">f4:float32",
        ">f8:float64",
    ],
)
def test_types_are_widened_without_loss(tmp_path, options, types):
    stored, given = map(np.dtype, types.split(":"))
    limits = np.iinfo(stored) if stored.kind in "iu" else None
    values = [limits.min, min(limits.max, 2**63 - 1), 1] if limits else [0, 0.1, -3]
    x = np.array(values, stored)
    dataset = HDF5Dataset(write(tmp_path / "a.h5", x, **options), "x")
    assert dataset[1].dtype == dataset[:].dtype == given
    assert dataset[:].tolist() == x.tolist()
    assert next(iter(DataLoader(dataset, 3))).asnumpy().tolist() == x.tolist()


@pytest.mark.parametrize(("shuffle", "width"), [(False, 17), (True, 17), (False, 22), (True, 22)])
@pytest.mark.parametrize("front", [{}, {"userblock_size": 512, "libver": "latest"}], ids=str)
@pytest.mark.parametrize("dtype", ["u1", ">i2", "u4", "f8"])
def test_large_gzip_chunks_read_as_h5py_reads_them(
    tmp_path, monkeypatch, dtype, front, shuffle, width
):
    x = np.random.RandomState(0).randint(30_000, size=(1100, 21, width)).astype(dtype)
    x[600:800] = 5
    options = {"chunks": (200, 8, 11), "compression": 1, "shuffle": shuffle, "fillvalue": 5}
    with h5py.File(tmp_path / "a.h5", "w", **front) as file:
        array = file.create_dataset("x", x.shape, dtype, maxshape=(1100, None, width), **options)
        array[:600], array[800:] = x[:600], x[800:]
    with h5py.File(tmp_path / "a.h5", "a", **front) as file:
        file["x"].id.write_direct_chunk((200, 0, 0), x[200:400, :8, :11].tobytes(), filter_mask=3)
    threads = threading.active_count()
    cache = 4 * 200 * 21 * width * x.itemsize
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert_reads(HDF5Dataset(tmp_path / "a.h5", "x", cache_bytes=cache), x)
    assert threading.active_count() <= threads
    # Slabs whose chunks are all written and compressed need no help from HDF5.
    monkeypatch.delattr(h5py.Dataset, "read_direct")
    monkeypatch.delattr(h5py.Dataset, "__getitem__")
    assert np.array_equal(HDF5Dataset(tmp_path / "a.h5", "x")[800:], x[800:])


def test_types_that_hdf5_converts_are_not_read_as_raw_bytes(tmp_path):
    values = np.arange(-50, 50, dtype="int16")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        twelve_bits = h5py.h5t.STD_I16LE.copy()
        twelve_bits.set_precision(12)
        twelve_bits.set_offset(2)
        h5py.h5d.create(file.id, b"bits", twelve_bits, h5py.h5s.create_simple((100,)))
        file["bits"][:] = values
        file.create_dataset("enum", data=Y[:100] % 2, dtype=h5py.enum_dtype({"a": 0, "b": 1}))
        file.create_dataset("arrays", (100,), np.dtype(("f8", (5, 7))))[:] = X[:100]
        file["empty"] = np.zeros((100, 0))
    dataset = HDF5Dataset(tmp_path / "a.h5", ["bits", "enum", "arrays", "empty"])
    assert_reads(dataset, values, Y[:100] % 2, X[:100], np.zeros((100, 0)))


@common
@pytest.mark.parametrize("front", [0, 512])
def test_rows_never_written_hold_the_fill_value(tmp_path, options, front):
    expected = np.full((3, 9000, 4), 7.0)
    expected[1, 10:20] = 1
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=front) as file:
        for key in KEYS:
            file.create_dataset(key, (9000, 4), "f8", fillvalue=7, **options)
        file["y"][10:20] = 1
    assert_reads(HDF5Dataset(tmp_path / "a.h5", KEYS), *expected[:2])


@common
def test_links_and_virtual_datasets_are_followed(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    write("whole.h5", **options)
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    for name, rows in {"a.h5": slice(0, 250), "b.h5": slice(250, ROWS)}.items():
        write(name, X[rows], **options)
        layout[rows] = h5py.VirtualSource(name, "x", X[rows].shape)
    with h5py.File("top.h5", "w") as file:
        file.create_virtual_dataset("in/group/virtual", layout)
        file["external"] = h5py.ExternalLink("whole.h5", "x")
        file["root"] = h5py.ExternalLink("whole.h5", "/")
        file["soft"] = h5py.SoftLink("/root/y")
        Path("raw").touch()
        file.create_dataset("raw", data=X, external=[(str(tmp_path / "raw"), 0, X.nbytes)])
    dataset = HDF5Dataset("top.h5", ["/in/group/virtual", "external", "soft", "raw"])
    monkeypatch.chdir(tmp_path.parent)
    assert_reads(dataset, X, X, Y, X)


def test_it_indexes_like_a_gluon_dataset(tmp_path):
    dataset = HDF5Dataset(str(write(tmp_path / "a.h5")), KEYS)
    assert np.array_equal(dataset[np.int32(3)][0], X[3])
    assert dataset[-1][1] == ROWS - 1
    assert dataset[9:2:-3][1].tolist() == [9, 6, 3]
    assert [y for _, y in dataset] == Y.tolist()
    assert dataset.shard(2, 1).transform_first(np.sum)[0] == (X[350].sum(), 350)
    assert HDF5Dataset(tmp_path / "a.h5", ["y"])[5] == 5
    with pytest.raises(IndexError, match="-701 is out of range"):
        dataset[-ROWS - 1]


@common
def test_changing_a_sample_changes_no_later_one(tmp_path, options):
    dataset = HDF5Dataset(write(tmp_path / "a.h5", **options), KEYS)
    dataset[0][0][:] = dataset[:][0][:] = -1
    assert_reads(dataset, X, Y)


def through_data_iter(loader):
    with mxbridge.DataLoaderIter(loader, dtype=None, last_batch="keep") as batches:
        return [(batch.data[0], batch.label[0]) for batch in batches]


def through_loader(loader):
    with mxbridge.DataIterLoader(loader) as batches:
        return list(batches)


@pytest.mark.parametrize("consume", [list, through_data_iter, through_loader])
@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 2}, {"num_workers": 3, "thread_pool": True}], ids=str
)
def test_loaders_pair_each_row_with_its_label(tmp_path, consume, workers):
    paths = [
        write(tmp_path / f"{n}.h5", X[rows], Y[rows], **options)
        for n, (rows, options) in enumerate(zip(np.array_split(Y, 3), COMMON.values()))
    ]
    dataset = HDF5Dataset(paths, KEYS)
    # Workers then inherit open files and a cache.
    assert_reads(dataset, X, Y)
    sampler = EpochSampler(ROWS, 64, shuffle=True, block_size=50, buffer_blocks=4)
    batches = consume(DataLoader(dataset, batch_sampler=sampler, **workers))
    x, y = (np.concatenate([array.asnumpy() for array in field]) for field in zip(*batches))
    assert np.array_equal(y, np.concatenate(list(sampler.batches(0))))
    assert np.array_equal(x, X[y])


@pytest.mark.filterwarnings("ignore:.*block shuffle")
def test_threads_share_a_small_cache(tmp_path):
    path = write(tmp_path / "a.h5", compression="lzf", chunks=(30, 5, 7))
    dataset = HDF5Dataset(path, "x", cache_bytes=30_000)
    orders = np.random.RandomState(0).randint(ROWS, size=(200, 9))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(dataset.__getbatch__, orders)), X[orders])


@pytest.mark.slow
def test_a_spawned_process_reads_plugin_filters_without_importing_them(tmp_path):
    plugins = pytest.importorskip("hdf5plugin")
    write(tmp_path / "zstd.h5")
    with h5py.File(tmp_path / "zstd.h5", "a") as file:
        file.create_dataset("z", data=X, **plugins.Zstd())
        layout = h5py.VirtualLayout(X.shape, X.dtype)
        layout[:] = h5py.VirtualSource(file["z"])
        file.create_virtual_dataset("virtual", layout)
    dataset = HDF5Dataset(tmp_path / "zstd.h5", ["virtual", "x", "z"])
    assert_reads(dataset, X, X, X)
    assert len(pickle.dumps(dataset)) < 3000
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
        assert np.array_equal(pool.submit(dataset.__getitem__, 9).result(), [X[9]] * 3)


def open_files(folder):
    links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    lines = links + Path("/proc/self/maps").read_text().splitlines()
    return [line for line in lines if str(folder) in line]


@linux
@common
def test_close_releases_the_file_and_keeps_the_batches(tmp_path, options):
    with HDF5Dataset(write(tmp_path / "a.h5", **options), KEYS) as dataset:
        assert not open_files(tmp_path)
        x, _ = dataset[:]
        assert open_files(tmp_path)
    assert not open_files(tmp_path)
    write(tmp_path / "a.h5", -X)
    assert np.array_equal(x, X)
    dataset.close()
    with pytest.raises(ValueError, match=r"a\.h5 is closed"):
        dataset[0]


@linux
def test_more_files_than_may_be_open_at_once(tmp_path):
    import resource

    layouts = itertools.cycle(COMMON.values())
    paths = [write(tmp_path / f"{n}.h5", X[[n]], Y[[n]], **next(layouts)) for n in range(150)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (2 * len(os.listdir("/proc/self/fd")) + 60, limits[1])
    )
    try:
        x, y = HDF5Dataset(paths, KEYS)[:]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert np.array_equal(x, X[:150])
    assert np.array_equal(y, Y[:150])


@pytest.mark.slow
def test_the_example_learns_the_weights_both_ways():
    script = Path(__file__).parents[2] / "examples" / "hdf5_regression.py"
    command = [sys.executable, script, "--rows", "20000", "--batch-size", "1024"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = [line.split() for line in done.stdout.splitlines()]
    assert [words[:2] for words in results] == [["Module:", "float64"], ["Gluon:", "float64"]]
    assert all(float(words[-1]) < 0.01 for words in results)
