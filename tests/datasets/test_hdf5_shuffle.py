"""The cache, the block shuffle and the hint, judged by the rows that h5py is asked to read."""

import tracemalloc
import warnings

import numpy as np
import pytest

from mxbridge import EpochSampler, HDF5Dataset

h5py = pytest.importorskip("h5py")

ROWS, CHUNK = 12_800, 128
X = np.arange(ROWS * 16.0).reshape(ROWS, 16)
CACHE = 8 * X[:CHUNK].nbytes


def write(path, x=X):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=x, chunks=(CHUNK, 4), compression="lzf")
        file.create_dataset("plain", data=x)
        file.create_dataset("chunked", data=x, chunks=True)
    return path


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("shuffle") / "a.h5")


@pytest.fixture
def reads(monkeypatch):
    lengths, index, read = [], h5py.Dataset.__getitem__, h5py.Dataset.read_direct

    def counted_index(self, rows):
        lengths.append(len(found := index(self, rows)))
        return found

    def counted_read(self, out, rows):
        lengths.append(len(out))
        read(self, out, rows)

    monkeypatch.setattr(h5py.Dataset, "__getitem__", counted_index)
    monkeypatch.setattr(h5py.Dataset, "read_direct", counted_read)
    return lengths


def blocks(dataset, batch_size, **options):
    sizes = {"block_size": dataset.block_size, "buffer_blocks": dataset.buffer_blocks}
    return EpochSampler(ROWS, batch_size, shuffle=True, **sizes, **options)


def hints(dataset, batches):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in batches:
            assert np.array_equal(dataset.__getbatch__(rows), X[rows])
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("batch_size", [7, 300, 5000])
def test_a_block_shuffle_decompresses_each_chunk_once(path, reads, batch_size):
    dataset = HDF5Dataset(path, "x", cache_bytes=CACHE)
    assert (dataset.block_size, dataset.buffer_blocks) == (CHUNK, 8)
    assert not hints(dataset, blocks(dataset, batch_size).batches(0))
    # A step that spans buffers may leave the cache holding the earlier one.
    assert ROWS <= sum(reads) <= (ROWS if batch_size < 1024 else 1.2 * ROWS)


@pytest.mark.parametrize("batch_size", [7, 300])
def test_chunks_left_from_the_last_epoch_serve_the_next(path, reads, batch_size):
    # Half of the first buffer, or a quarter of the file, is in the cache when an epoch starts.
    dataset = HDF5Dataset(path, "x", cache_bytes=X.nbytes // 2)
    for epoch in range(4):
        reads.clear()
        assert not hints(dataset, blocks(dataset, batch_size).batches(epoch))
        assert sum(reads) <= (0.85 if epoch else 1) * ROWS


def test_blocks_that_straddle_chunks_still_fit_the_cache(tmp_path, reads):
    paths = [write(tmp_path / "a.h5", X[:1000]), write(tmp_path / "b.h5", X[1000:])]
    dataset = HDF5Dataset(paths, "x", cache_bytes=CACHE)
    assert not hints(dataset, blocks(dataset, 50).batches(0))
    assert sum(reads) <= 2 * ROWS


@pytest.mark.parametrize("batch_size", [1, 32, 500])
def test_a_full_shuffle_of_compressed_data_gets_one_hint(path, batch_size):
    dataset = HDF5Dataset(path, "x", cache_bytes=CACHE)
    batches = list(EpochSampler(ROWS, batch_size, shuffle=True).batches(0))[:60]
    (hint,) = hints(dataset, batches)
    assert "a.h5" in hint
    assert "block_size=128, buffer_blocks=8" in hint


def test_no_hint_where_a_block_shuffle_would_gain_little(path):
    def dataset(key="x", cache_bytes=CACHE):
        return HDF5Dataset(path, key, cache_bytes=cache_bytes)

    shuffled = list(EpochSampler(ROWS, 100, shuffle=True).batches(0))
    assert not hints(dataset("plain"), shuffled)
    if hasattr(h5py.h5d.DatasetID, "chunk_iter"):
        assert not hints(dataset("chunked"), shuffled)
    assert not hints(dataset(cache_bytes=X.nbytes), shuffled)
    assert not hints(dataset(), EpochSampler(ROWS, 10).batches(0))
    one_of_twelve_workers = list(blocks(dataset(), 32).batches(0))[::12]
    assert not hints(dataset(), one_of_twelve_workers)


def test_contiguous_data_is_read_without_h5py(path, reads):
    assert not hints(HDF5Dataset(path, "plain"), EpochSampler(ROWS, 99, shuffle=True).batches(0))
    assert not reads


@pytest.mark.filterwarnings("ignore:.*block shuffle")
@pytest.mark.parametrize("key", ["x", "plain", "chunked"])
def test_memory_is_bounded_by_the_cache(path, key):
    dataset = HDF5Dataset(path, key, cache_bytes=CACHE)
    batches = list(EpochSampler(ROWS, 100, shuffle=True).batches(0))[:10]
    tracemalloc.start()
    try:
        for rows in batches:
            dataset.__getbatch__(rows)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * CACHE < X.nbytes / 5
