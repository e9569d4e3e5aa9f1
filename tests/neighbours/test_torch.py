import itertools
import json
import multiprocessing

import mxnet as mx
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from neighbour_support import RATE, descend, fit, run_docs, through_gluon, through_module
from support import batches_of, cut, ids_of, rows_of, table
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    get_worker_info,
)

from mxbridge import DataIterLoader, DataLoaderIter, EpochSampler

WORKERS = {
    "none": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


def test_the_workers_of_a_gluon_loader_never_repeat_pytorchs_draws():
    noise = mx.gluon.data.SimpleDataset(range(8)).transform(lambda _: torch.rand(1).item())
    with DataIterLoader(mx.gluon.data.DataLoader(noise, 2, num_workers=2)) as loader:
        assert len({value for batch in loader for value in batch.asnumpy()}) == 8


def dataset(rows=10):
    return TensorDataset(*map(torch.from_numpy, table(rows)))


def shuffled(seed=0, **options):
    generator = torch.Generator().manual_seed(seed)
    return DataLoader(dataset(), 4, shuffle=True, generator=generator, **options)


@pytest.mark.parametrize("through", [through_module, through_gluon])
@pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)
def test_training_sees_the_loaders_own_epochs(through, workers):
    twin = shuffled(**workers)
    epochs = [batches_of(twin) for _ in range(2)]
    seen, weights = through(shuffled(**workers), epochs=2)
    assert seen == [list(itertools.chain(*epoch)) for epoch in epochs]
    np.testing.assert_allclose(weights, descend(itertools.chain(*epochs)), rtol=1e-5)


@settings(max_examples=40)
@given(st.integers(5, 20), st.integers(1, 5), st.booleans(), st.sampled_from(["pad", "discard"]))
def test_len_and_rows_follow_the_tail(rows, batch_size, drop_last, last_batch):
    loader = DataLoader(dataset(rows), batch_size, drop_last=drop_last)
    data_iter = DataLoaderIter(loader, last_batch=last_batch)
    kept = rows - rows % batch_size if drop_last or last_batch == "discard" else rows
    assert len(data_iter) == len(cut(range(kept), batch_size))
    assert batches_of(data_iter) == cut(range(kept), batch_size)


def test_short_epochs_go_on_through_the_data():
    loader = DataLoader(dataset(), 4, num_workers=1)
    seen, _ = through_module(loader, epochs=3, num_batches=2, prefetch=2)
    assert seen == [list(range(8)), [8, 9, 0, 1, 2, 3], list(range(4, 10))]


def of_type(values, dtype):
    return DataLoader(TensorDataset(torch.tensor(values, dtype=dtype)), len(values))


@pytest.mark.parametrize(
    "name", ["float16", "float32", "float64", "uint8", "int8", "int16", "int32", "int64", "bool"]
)
def test_types_are_cast_or_kept_as_for_any_source(name):
    loader = of_type([0, 1, 1], getattr(torch, name))
    (cast,), (own,) = (
        next(DataLoaderIter(loader, label_name=None, dtype=dtype)).data
        for dtype in ("float32", None)
    )
    assert (cast.dtype, own.dtype) == (np.float32, np.dtype("int32" if name == "int16" else name))
    assert cast.asnumpy().tolist() == own.asnumpy().tolist() == [0, 1, 1]


def test_a_large_integer_is_refused_or_kept_exact():
    loader = of_type([2**24 + 1], torch.int64)
    with pytest.raises(ValueError, match=r"(?s)16777217.*dtype=\{'data': 'int64'\}"):
        DataLoaderIter(loader, label_name=None).peek()
    exact = DataLoaderIter(loader, label_name=None, dtype={"data": "int64"})
    assert next(exact).data[0].asnumpy().tolist() == [2**24 + 1]


def test_a_type_that_numpy_lacks_is_an_error_that_names_the_field():
    with pytest.raises(TypeError, match=r"field 'data'.*BFloat16"):
        DataLoaderIter(of_type([1], torch.bfloat16), label_name=None).peek()


def test_dict_samples_match_by_key_and_their_strings_are_left_alone():
    samples = [{"path": f"{y}.png", "y": y, "x": x} for x, y in dataset()]
    seen, _ = through_module(DataLoader(samples, 4), data_name="x", label_name="y")
    assert seen == [list(range(10))]
    assert list(DataIterLoader(DataLoader(samples, 4), as_dict=True).peek()) == ["path", "y", "x"]


class Shards(IterableDataset):
    """The first of two workers has two rows, and the second has nine."""

    def __iter__(self):
        rows = range(2, 11) if get_worker_info().id else range(2)
        return (dataset(11)[row] for row in rows)

    def __len__(self):
        return 11


def test_each_workers_short_batch_is_padded_and_len_is_not_trusted():
    with DataLoaderIter(DataLoader(Shards(), 4, num_workers=2)) as data_iter:
        assert data_iter.provide_data[0].shape == (4, 3)
        assert fit(data_iter)[0] == [list(range(11))]
        with pytest.raises(TypeError, match="num_batches"):
            len(data_iter)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_refilled_tensor_changes_no_batch(prefetch):
    buffers = torch.empty(4, 3), torch.empty(4)

    def refill(samples):
        return [torch.stack(column, out=out) for column, out in zip(zip(*samples), buffers)]

    loader = DataLoader(dataset(24), 4, collate_fn=refill)
    assert batches_of(DataLoaderIter(loader, prefetch=prefetch)) == cut(range(24), 4)


@pytest.mark.parametrize("read, prefetch", [(0, 0), (1, 0), (1, 1)])
def test_close_ends_the_workers(read, prefetch):
    before = set(multiprocessing.active_children())
    with DataLoaderIter(DataLoader(dataset(99), 4, num_workers=2), prefetch=prefetch) as data_iter:
        data_iter.peek()
        list(itertools.islice(data_iter, read))
        assert len(set(multiprocessing.active_children()) - before) == 2
    assert set(multiprocessing.active_children()) <= before


def test_two_adapters_take_turns_with_persistent_workers():
    loader = shuffled(**WORKERS["persistent"])
    one, other = DataIterLoader(loader), DataIterLoader(loader)
    assert [sorted(rows_of(each)) for each in (one, other, one)] == [list(range(10))] * 3
    with pytest.raises(RuntimeError, match="read by something else"):
        list(zip(one, other))


def test_resuming_needs_the_same_shuffle_and_says_so():
    first, second, other = (DataLoaderIter(shuffled(seed)) for seed in (0, 0, 1))
    next(first)
    state = json.loads(json.dumps(first.state_dict()))
    second.load_state_dict(state)
    assert batches_of(second) == batches_of(first)
    with pytest.raises(ValueError, match="can't reproduce the order"):
        other.load_state_dict(state)


def test_a_dataset_is_refused():
    with pytest.raises(TypeError, match="is a Dataset, of single samples"):
        DataLoaderIter(dataset())


def test_a_legacy_data_iter_trains_a_torch_model(tmp_path):
    paths = [str(tmp_path / f"{name}.csv") for name in "xy"]
    for path, values in zip(paths, table(10)):
        np.savetxt(path, values, delimiter=",")
    legacy = mx.io.CSVIter(data_csv=paths[0], data_shape=(3,), label_csv=paths[1], batch_size=4)
    loader, seen = DataIterLoader(legacy), []
    weights = torch.zeros(3, requires_grad=True)
    for _ in range(2):
        for batch in loader:
            data, labels = (torch.from_numpy(field.asnumpy()) for field in batch)
            loss = (data @ weights - labels).square().sum() / 2
            weights = weights - RATE * torch.autograd.grad(loss, weights)[0]
            seen.append(ids_of(batch))
    assert seen == cut(range(10), 4) * 2
    np.testing.assert_allclose(weights.detach(), descend(seen), rtol=1e-5)


def test_the_docs_run(tmp_path):
    assert "100 rows" in run_docs("PyTorch", tmp_path)


@pytest.mark.parametrize("workers", WORKERS)
def test_an_epoch_sampler_keeps_its_epochs_and_resumes(workers):
    def make():
        sampler = EpochSampler(10, 4, shuffle=True)
        return DataIterLoader(DataLoader(dataset(), batch_sampler=sampler, **WORKERS[workers]))

    twin = EpochSampler(10, 4, shuffle=True)
    with make() as loader, make() as resumed:
        assert batches_of(loader) == list(twin)
        resumed.load_state_dict(loader.state_dict())
        assert batches_of(loader) == batches_of(resumed) == list(twin)


def test_setting_the_samplers_epoch_counts_from_the_first_pass():
    sampler = EpochSampler(10, 4, shuffle=True)
    loader = DataIterLoader(DataLoader(dataset(), batch_sampler=sampler))
    for epoch in 5, 1:
        sampler.epoch = epoch
        assert batches_of(loader) == [batch.tolist() for batch in sampler.batches(epoch)]


def test_a_set_smaller_than_a_batch_is_padded_to_it():
    it = DataLoaderIter(DataLoader(dataset(5), 8), last_batch="pad")
    assert (it.batch_size, next(it).pad) == (8, 3)


def test_set_epoch_after_wrapping_gives_the_bare_loaders_order():
    sampler = DistributedSampler(dataset(12), num_replicas=2, rank=0)
    bare = DataLoader(dataset(12), 3, sampler=sampler)
    loader = DataIterLoader(bare)
    for epoch in 5, 6:
        sampler.set_epoch(epoch)
        assert batches_of(loader) == batches_of(bare)
