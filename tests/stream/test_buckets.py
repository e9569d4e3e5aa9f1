"""Ragged samples, padded to their buckets for stock BucketingModule."""

import mxnet as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mxnet.gluon.data import DataLoader, SimpleDataset

from mxbridge import BucketSampler, DataIterLoader, DataLoaderIter


def loader_of(samples, batch_size=4, buckets=(3, 6, 12), **options):
    sampler = BucketSampler([len(sample[0]) for sample in samples], batch_size, buckets=buckets)
    return DataLoader(SimpleDataset(samples), batch_sampler=sampler, **options)


@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=25),
    st.integers(1, 5),
    st.sampled_from(["NT", "TN"]),
    st.sampled_from([list, np.array, mx.nd.array]),
)
def test_each_sequence_comes_once_padded_to_its_bucket(lengths, size, layout, kind):
    samples = [(kind([row] * length), row) for row, length in enumerate(lengths)]
    loader = loader_of(samples, size)
    it = DataLoaderIter(loader, layout=layout, pad_value=-1, length_name="length", last_batch="pad")
    keys = loader._batch_sampler.bucket_keys
    assert it.default_bucket_key == keys[-1]
    assert it.provide_data[0].shape[:: 1 if layout == "NT" else -1] == (it.batch_size, keys[-1])
    seen = []
    for batch in it:
        words, true_lengths = (array.asnumpy() for array in batch.data)
        assert [desc.shape for desc in batch.provide_data] == [words.shape, (it.batch_size,)]
        rows = zip(words if layout == "NT" else words.T, true_lengths, batch.label[0].asnumpy())
        for sequence, length, row in list(rows)[: it.batch_size - batch.pad]:
            length, row = int(length), int(row)
            assert batch.bucket_key == min(key for key in keys if key >= length)
            assert sequence.tolist() == [row] * lengths[row] + [-1] * (batch.bucket_key - length)
            seen.append(row)
    assert sorted(seen) == list(range(len(lengths)))


@pytest.mark.parametrize("workers", [0, 2])
def test_stock_bucketing_module_learns_with_one_executor_for_each_bucket(workers):
    rng = np.random.RandomState(0)
    words = [rng.randint(1, 5, length) for length in rng.randint(1, 13, 90)]
    loader = loader_of([(each, each - 1) for each in words], 8, num_workers=workers)
    it = DataLoaderIter(loader, pad_value={"softmax_label": -1})
    built = []

    def sym_gen(width):
        built.append(width)
        scores = mx.sym.Embedding(mx.sym.var("data"), input_dim=5, output_dim=4, name="table")
        label = mx.sym.var("softmax_label").reshape(-1)
        loss = mx.sym.SoftmaxOutput(
            scores.reshape((-1, 4)), label, use_ignore=True, ignore_label=-1
        )
        return loss, ["data"], ["softmax_label"]

    module = mx.mod.BucketingModule(sym_gen, it.default_bucket_key)
    metric = mx.metric.Perplexity(ignore_label=-1)
    module.fit(it, eval_metric=metric, num_epoch=4, optimizer_params={"learning_rate": 1})
    assert sorted(module._buckets) == sorted(set(built)) == [3, 6, 12]
    assert module.score(it, metric)[0][1] < 1.1


def test_videos_reach_a_gluon_loop_with_their_lengths():
    clips = [(np.full((frames, 2, 2), frames, "uint8"), frames) for frames in (2, 5, 3, 4)]
    batches = list(DataIterLoader(loader_of(clips), length_name="frames"))
    assert [(x.shape, x.dtype) for x, _, _ in batches] == [
        ((2, 3, 2, 2), np.uint8),
        ((2, 6, 2, 2), np.uint8),
    ]
    for x, y, frames in batches:
        assert (
            frames.asnumpy().tolist()
            == y.asnumpy().tolist()
            == (x.asnumpy()[:, :, 0, 0] > 0).sum(1).tolist()
        )


def test_bucket_keys_widen_batches_that_were_padded_to_their_longest():
    source = [(np.ones((2, width)), np.ones((2, 7))) for width in (2, 8, 4)]
    it = DataLoaderIter(source, bucket_keys=[8, 4], pad_value=9)
    found = [
        (batch.bucket_key, batch.data[0].asnumpy()[0].tolist(), batch.label[0].shape)
        for batch in it
    ]
    assert found == [(4, [1, 1, 9, 9], (2, 7)), (8, [1] * 8, (2, 7)), (4, [1] * 4, (2, 7))]


def test_bucket_sentence_iter_keeps_its_buckets_through_both_adapters():
    original = mx.rnn.BucketSentenceIter([[1] * length for length in (2, 2, 5, 5)], 2, [3, 6])
    it = DataLoaderIter(DataIterLoader(original))
    assert (it.default_bucket_key, it.provide_data[0].shape) == (6, (2, 6))
    assert sorted((batch.bucket_key, batch.provide_data[0].shape) for batch in it) == [
        (3, (2, 3)),
        (6, (2, 6)),
    ]


ONES = [(np.ones((2, width)), np.ones((2, 4))) for width in (4, 2)]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (ONES, {"bucket_keys": [3]}, "length 4, but the largest bucket is 3"),
        (ONES, {"bucket_keys": [5]}, "Pass pad_value"),
        (ONES, {"bucket_keys": 3}, "must list"),
        (
            ONES,
            {"bucket_keys": [4], "pad_value": 0},
            "didn't show if 'softmax_label' is a sequence",
        ),
        ([(np.ones(2), np.ones(2))], {"bucket_keys": [4]}, "no time axis"),
        (loader_of([(np.ones((2, 2)), 0), (np.ones((3, 5)), 0)]), {}, "more than its time axis"),
        (loader_of([(["a"], 0), (["a", "b"], 0)]), {}, "strings"),
    ],
)
def test_what_cannot_be_bucketed_is_refused(source, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(DataLoaderIter(source, **options))


def test_the_pad_value_need_fit_only_the_type_that_is_asked_for():
    samples = [(np.ones(length, "uint8"), 0) for length in (1, 2)]
    batch = next(DataLoaderIter(loader_of(samples, 2), pad_value=-1))
    assert batch.data[0].asnumpy().tolist() == [[1, -1, -1], [1, 1, -1]]
    with pytest.raises(ValueError, match="pad_value"):
        DataIterLoader(loader_of(samples, 2), pad_value=-1).peek()


@pytest.mark.parametrize("layout", ["NTC", "TNC"])
def test_a_shared_layout_leaves_a_fixed_size_label_alone(layout):
    samples = [(np.ones((length, 5)), np.eye(3)[1]) for length in (4, 5, 6, 5)]
    batch = next(DataLoaderIter(loader_of(samples), layout=layout))
    assert batch.data[0].shape == ((4, 6, 5) if layout == "NTC" else (6, 4, 5))
    assert batch.label[0].asnumpy().tolist() == [[0, 1, 0]] * 4
