"""merge(), and sources that give a list of per-device batches."""

import itertools
import json

import mxnet as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mxnet.gluon.data import ArrayDataset, DataLoader, SimpleDataset
from support import (
    Rows,
    batches_of,
    classes,
    csv_uri,
    cut,
    ids_of,
    loader_of,
    mlp,
    rows_of,
    table,
    weights,
)

from mxbridge import BucketSampler, DataIterLoader, DataLoaderIter, EpochSampler, merge

ADAPTERS = pytest.mark.parametrize("adapter", [DataLoaderIter, DataIterLoader])


def data_of(rows=10, batch_size=4, name="data"):
    return mx.io.NDArrayIter({name: table(rows)[0]}, batch_size=batch_size)


def labels_of(rows=10, batch_size=4):
    return [{"softmax_label": np.array(ids)} for ids in cut(range(rows), batch_size)]


def pair(rows=10, batch_size=4, **generated):
    return merge(data_of(rows, batch_size), labels_of(rows, batch_size), **generated)


def shuffled_pair(wrap=lambda loader, name: loader):
    loaders = [
        DataLoader(ArrayDataset(column), batch_sampler=EpochSampler(10, 4, shuffle=True))
        for column in table(10)
    ]
    return merge(*map(wrap, loaders, ["data", "softmax_label"]))


def as_data_iter(loader, name):
    return DataLoaderIter(loader, name, None)


def noise(rows):
    return np.random.randn(rows, 2)


@ADAPTERS
@settings(max_examples=25)
@given(st.integers(4, 12), st.integers(1, 4), st.integers(0, 2), st.integers(0, 2))
def test_every_pass_pairs_each_row_once(adapter, rows, batch_size, abandoned_after, prefetch):
    with adapter(pair(rows, batch_size), prefetch=prefetch, last_batch="keep") as merged:
        list(itertools.islice(merged, abandoned_after))
        if adapter is DataLoaderIter:
            merged.reset()
        assert [batches_of(merged) for _ in range(2)] == [cut(range(rows), batch_size)] * 2
        assert len(merged) == len(cut(range(rows), batch_size))


def test_fit_from_two_files_gives_the_weights_of_one_iterator(tmp_path):
    # Integers, since CSVIter parses one fraction in ten to a neighbouring float.
    data, labels = classes(12)
    data, labels = np.rint(data * 4).astype("float32"), labels.astype("float32")
    np.savetxt(tmp_path / "data.csv", data, "%d", ",")
    np.savetxt(tmp_path / "labels.csv", labels, "%d", ",")

    def column(name, shape):
        csv = mx.io.CSVIter(
            data_csv=csv_uri(tmp_path / f"{name}.csv"), data_shape=shape, batch_size=4
        )
        return DataLoaderIter(csv, {name: "data"}, None)

    def fitted(data_iter):
        mx.random.seed(0)
        module = mx.mod.Module(mlp())
        module.fit(data_iter, num_epoch=3)
        return weights(module)

    merged = merge(column("labels", ()), column("data", (5,)))
    ours = DataLoaderIter(merged, label_name={"softmax_label": "labels"})
    assert fitted(ours) == fitted(mx.io.NDArrayIter(data, labels, 4))


def test_fields_come_as_data_then_generated_then_labels():
    first = mx.io.NDArrayIter({"a": table(4)[0]}, {"y": table(4)[1]}, 4)
    merged = merge(first, loader_of(4, 4), data_of(4, name="b"), z=noise)
    assert list(DataIterLoader(merged, as_dict=True).peek()) == ["a", 2, 3, "b", "z", "y"]


def test_a_generated_field_is_made_anew_for_each_batchs_real_rows():
    asked = []

    def count(rows):
        asked.append(rows)
        return np.full(rows, len(asked))

    batches = list(DataLoaderIter(pair(step=count), ["data", "step"], last_batch="pad"))
    assert asked == [4, 4, 2]
    assert [batch.data[1].asnumpy().tolist() for batch in batches] == [[1] * 4, [2] * 4, [3] * 4]
    assert [batch.pad for batch in batches] == [0, 0, 2]


@pytest.mark.parametrize("make", [np.zeros, mx.nd.zeros])
def test_a_generated_field_may_refill_one_buffer(make):
    buffer, steps = make((4,)), itertools.count()

    def refill(rows):
        buffer[:] = next(steps)
        return buffer

    batches = list(DataIterLoader(merge(data_of(12), step=refill), prefetch=2))
    assert [step.asnumpy()[0] for _, step in batches] == [0, 1, 2]


def test_merges_nest():
    nested = merge(merge(data_of(), noise=noise), labels_of())
    assert batches_of(DataLoaderIter(nested, ["data", "noise"], last_batch="keep")) == cut(
        range(10), 4
    )


def test_a_time_major_source_keeps_its_layout():
    data = table(10)[0].T
    steps = DataLoaderIter([data[:, ids] for ids in cut(range(10), 4)], "data", None, layout="TN")
    data_iter = DataLoaderIter(merge(steps, labels_of()), last_batch="pad")
    assert data_iter.provide_data[0].layout == "TN"
    assert [(batch.data[0].shape, batch.pad) for batch in data_iter][-1] == ((3, 4), 2)


def test_buckets_pass_through():
    lengths = [1, 2, 3, 4, 5, 6]
    sentences = SimpleDataset([(np.ones(length), length) for length in lengths])

    def loader():
        return DataLoader(sentences, batch_sampler=BucketSampler(lengths, 2))

    def described(source, names):
        return [(b.bucket_key, b.data[0].asnumpy().tolist()) for b in DataLoaderIter(source, names)]

    merged = merge(loader(), weight=np.ones)
    assert described(merged, ["data", "weight"]) == described(loader(), "data")


@ADAPTERS
def test_short_epochs_go_on_through_the_sources(adapter):
    merged = adapter(pair(), num_batches=2, last_batch="keep")
    assert [batch for _ in range(3) for batch in batches_of(merged)] == cut(range(10), 4) * 2


@ADAPTERS
def test_endless_sources_need_a_count(adapter):
    def endless():
        return merge(*(itertools.cycle([column]) for column in table(4)))

    with pytest.raises(ValueError, match=r"endless.*num_batches"):
        adapter(endless())
    assert batches_of(adapter(endless(), num_batches=3)) == [[0, 1, 2, 3]] * 3


def test_an_endless_source_cut_to_length_goes_with_a_finite_one():
    endless = DataIterLoader(itertools.cycle(labels_of(8)), as_dict=True, num_batches=2)
    merged = DataLoaderIter(merge(data_of(8), endless))
    assert [batches_of(merged) for _ in range(2)] == [cut(range(8), 4)] * 2


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "make",
    [pair, shuffled_pair, lambda: shuffled_pair(as_data_iter)],
    ids=["replayed", "loaders", "adapters"],
)
def test_resuming_at_every_step_gives_the_rest(make):
    whole, batches, states = DataLoaderIter(make()), [], []
    for _ in range(3):
        for batch in whole:
            batches.append(ids_of(batch))
            states.append(json.dumps(whole.state_dict()))
    for done, state in enumerate(states[:5], 1):
        resumed = DataLoaderIter(make())
        resumed.load_state_dict(json.loads(state))
        rest = batches_of(resumed) + batches_of(resumed)
        assert len(rest) > 3
        assert rest == batches[done : done + len(rest)]


def test_resuming_loads_no_earlier_row():
    def make(rows):
        return DataLoaderIter(merge(DataLoader(rows, 2), noise=noise), ["data", "noise"])

    first, rows = make(Rows(10)), Rows(10)
    list(itertools.islice(first, 3))
    resumed = make(rows)
    resumed.peek()
    rows.loaded.clear()
    resumed.load_state_dict(first.state_dict())
    assert batches_of(resumed) == [[6, 7], [8, 9]]
    assert rows.loaded == [6, 7, 8, 9]


def test_fresh_noise_is_not_taken_for_another_order():
    first, resumed = (DataLoaderIter(pair(noise=noise), ["data", "noise"]) for _ in range(2))
    next(first)
    resumed.load_state_dict(first.state_dict())
    assert rows_of(resumed) == list(range(4, 10))


def test_state_from_other_sources_is_refused():
    with pytest.raises(ValueError, match="source 0 samples is 12 here and 10 in the state"):
        DataLoaderIter(pair(12)).load_state_dict(DataLoaderIter(pair(10)).state_dict())


@pytest.mark.parametrize(
    "merged, message",
    [
        (
            lambda: merge(data_of(), labels_of(), data_of()),
            r"source 0 \(NDArrayIter\) and source 2 \(NDArrayIter\) both have the name 'data'",
        ),
        (
            lambda: pair(softmax_label=noise),
            r"source 1 \(list\) and a generated field both have the name 'softmax_label'",
        ),
        (
            lambda: merge(data_of(), labels_of(10, 5)),
            r"batch 0, source 0 \(NDArrayIter\) has 4 rows and source 1 \(list\) has 5",
        ),
        (
            lambda: merge(data_of(), labels_of(11)),
            r"batch 2, source 0 \(NDArrayIter\) has 2 rows and source 1 \(list\) has 3",
        ),
        (
            lambda: merge(data_of(12), labels_of(8)),
            r"source 1 \(list\) ended after 2 batches, but source 0 \(NDArrayIter\) has more",
        ),
        (
            lambda: merge(data_of(8), labels_of(12)),
            r"source 0 \(NDArrayIter\) ended after 2 batches, but source 1 \(list\) has more",
        ),
        (lambda: pair(noise=lambda rows: np.zeros(4)), r"'data' has 2 .*'noise' has 4"),
        (merge, "at least one source"),
    ],
)
def test_sources_that_disagree_are_named(merged, message):
    with pytest.raises(ValueError, match=message):
        list(DataIterLoader(merged()))


def test_a_source_passed_by_keyword_is_refused():
    with pytest.raises(TypeError, match=r"'extra' must be a function.*by position"):
        merge(data_of(), extra=data_of())


def test_the_advice_for_a_clash_works():
    renamed = DataLoaderIter(data_of(), {"other": "data"}, label_name=None)
    batches = list(DataIterLoader(merge(data_of(), renamed), as_dict=True))
    assert batches_of((b["data"], b["other"][:, 0]) for b in batches) == cut(range(10), 4)


class PerDevice(mx.io.DataIter):
    """Keeps the protocol of DALI's MXNet plugin: a DataBatch for each device, in reused buffers."""

    def __init__(self, shards, batch_size):
        super().__init__(batch_size)
        self.provide_data = [mx.io.DataDesc("data", (batch_size * len(shards), 3))]
        self.provide_label = [mx.io.DataDesc("softmax_label", (batch_size * len(shards),))]
        self._shards, self._start = shards, 0
        self._batches = [
            mx.io.DataBatch([mx.nd.zeros((batch_size, 3), ctx)], [mx.nd.zeros(batch_size, ctx)])
            for ctx in map(mx.cpu, range(len(shards)))
        ]

    def reset(self):
        self._start = 0

    def __next__(self):
        if self._start >= max(map(len, self._shards)):
            raise StopIteration
        for shard, batch in zip(self._shards, self._batches):
            ids = list(shard[self._start : self._start + self.batch_size])
            batch.pad = self.batch_size - len(ids)
            batch.label[0][:] = np.array(ids + [-1] * batch.pad)
            batch.data[0][:] = batch.label[0].reshape((-1, 1))
        self._start += self.batch_size
        return self._batches


def test_a_whole_pass_follows_a_break_although_dali_ignores_an_early_reset():
    class Stubborn(PerDevice):
        __module__ = "nvidia.dali.plugin.mxnet"

        def reset(self):
            self._start *= self._start < 10

    loader = DataIterLoader(Stubborn([range(10)], 2))
    next(iter(loader))
    assert rows_of(loader) == list(range(10))


@ADAPTERS
@settings(max_examples=20)
@given(st.integers(1, 3), st.integers(9, 14), st.integers(1, 3), st.integers(0, 2))
def test_per_device_batches_are_joined_without_filler(adapter, devices, rows, size, prefetch):
    shards = [range(device, rows, devices) for device in range(devices)]
    expected = [
        [row for shard in shards for row in shard[start : start + size]]
        for start in range(0, len(shards[0]), size)
    ]
    with adapter(PerDevice(shards, size), prefetch=prefetch, last_batch="keep") as joined:
        assert [batches_of(joined) for _ in range(2)] == [expected] * 2


@pytest.mark.filterwarnings("error:this PerDevice")
def test_a_devices_batch_size_that_equals_the_width_is_not_taken_for_time_major():
    joined = DataIterLoader(PerDevice([range(4), range(4, 8)], 3))
    assert batches_of(joined) == [[0, 1, 2, 4, 5, 6], [3, 7]]


def test_predict_returns_each_per_device_row_once():
    ctx = [mx.cpu(0), mx.cpu(1)]
    data_iter = DataLoaderIter(PerDevice([range(5), range(5, 9)], 2), label_name=None, ctx=ctx)
    module = mx.mod.Module(mx.sym.var("data") * 1, label_names=None, context=ctx)
    module.bind(data_iter.provide_data, for_training=False)
    module.init_params()
    assert module.predict(data_iter).asnumpy()[:, 0].tolist() == [0, 1, 5, 6, 2, 3, 7, 8, 4]


def test_per_device_batches_can_be_merged():
    merged = merge(PerDevice([range(0, 6, 2), range(1, 6, 2)], 1), noise=noise)
    assert batches_of(DataLoaderIter(merged, ["data", "noise"])) == cut(range(6), 2)


def in_order_of(sampler, dataset=None):
    return DataLoader(np.arange(20) if dataset is None else dataset, batch_sampler=sampler)


def epoch_of(loader):
    first, second = ([a.asnumpy().tolist() for a in field] for field in zip(*loader))
    assert first == second
    return first


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("trouble", ["a look", "an error", "one sampler"])
def test_samplers_with_one_seed_stay_paired(trouble, named):
    failures = []

    def flaky(row):
        if failures:
            raise failures.pop()
        return row

    samplers = [EpochSampler(20, 4, shuffle=True, seed=7) for _ in range(2)]
    bare = in_order_of(samplers[0], SimpleDataset(np.arange(20)).transform(flaky))
    parts = [bare, in_order_of(samplers[trouble != "one sampler"])]
    if named:
        parts = [DataLoaderIter(part, name, None) for part, name in zip(parts, "ab")]
    if trouble == "a look":
        next(iter(bare))
    loader = DataIterLoader(merge(*parts))
    peeked = loader.peek()[0].asnumpy().tolist()
    epochs = [epoch_of(loader)]
    assert epochs[0][0] == peeked
    if trouble == "an error":
        failures.append(OSError())
        with pytest.raises(OSError):
            list(loader)
    epochs += [epoch_of(loader), epoch_of(loader)]
    assert epochs[0] != epochs[1] != epochs[2]


def test_merged_samplers_resume_with_another_number_of_parts():
    def make(size, parts):
        samplers = [EpochSampler(20, size, num_parts=parts) for _ in range(2)]
        return DataIterLoader(merge(*map(in_order_of, samplers)))

    loader, resumed = make(4, 1), make(2, 2)
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert epoch_of(resumed) == [[4, 5], [8, 9], [12, 13], [16, 17]]


def test_the_adapters_layout_says_where_merged_rows_are():
    merged = merge([np.ones((6, 4))], [np.ones(4)], noise=lambda rows: np.ones((rows, 2)))
    batch = DataIterLoader(merged, layout={0: "TN"}).peek()
    assert [field.shape for field in batch] == [(6, 4), (4,), (4, 2)]


def test_samplers_that_cannot_be_brought_to_one_epoch_are_refused():
    first, second = (in_order_of(EpochSampler(20, 4, shuffle=True)) for _ in range(2))
    next(iter(first))
    lending = DataIterLoader(first, ctx=[mx.cpu(0), mx.cpu(1)])
    with pytest.raises(ValueError, match=r"epoch 1 and source 1 \(DataLoader\) in epoch 0"):
        DataIterLoader(merge(lending, second)).peek()


def test_samplers_in_a_nested_merge_are_brought_to_one_epoch():
    first, second = (in_order_of(EpochSampler(20, 4, shuffle=True)) for _ in range(2))
    next(iter(first))
    one, other = DataIterLoader(merge(merge(first), second)).peek()
    assert one.asnumpy().tolist() == other.asnumpy().tolist()


@pytest.mark.parametrize(
    "shuffled",
    [
        lambda: DataLoader(np.arange(10), 4, shuffle=True),
        lambda: mx.io.NDArrayIter(np.arange(10), batch_size=4, shuffle=True),
        lambda: DataIterLoader(DataLoader(np.arange(10), 4, shuffle=True)),
        lambda: type("Own", (mx.io.NDArrayIter,), {})(np.arange(10), None, 4, shuffle=True),
        lambda: type("Own", (DataLoader,), {"__iter__": lambda self: DataLoader.__iter__(self)})(
            np.arange(10), 4, shuffle=True
        ),
    ],
)
def test_a_source_that_shuffles_by_itself_is_merged_with_no_other(shuffled):
    assert len(list(DataIterLoader(merge(shuffled(), noise=noise)))) == 3
    with pytest.raises(ValueError, match=r"source 1 .* shuffles by itself.*EpochSampler"):
        DataIterLoader(merge(labels_of(), shuffled())).peek()


def test_merged_loaders_workers_make_other_draws_and_repeat_them_on_resuming():
    def make():
        dataset = SimpleDataset(range(8)).transform(lambda _: np.random.rand(1))
        loaders = [
            DataLoader(dataset, batch_sampler=EpochSampler(8, 4), num_workers=1) for _ in range(2)
        ]
        return DataIterLoader(merge(*loaders))

    def draws(loader):
        return [value for batch in loader for field in batch for value in field.asnumpy().ravel()]

    with make() as loader, make() as resumed:
        resumed.load_state_dict(loader.state_dict())
        drawn = draws(loader)
        assert (len(set(drawn)), draws(resumed)) == (16, drawn)
