import collections

import mxnet as mx
import numpy as np
import pytest
from gluonnlp.data import FixedBucketSampler, ShardedDataLoader
from gluonnlp.data.batchify import Dict, List, NamedTuple, Pad, Stack, Tuple
from mxnet.gluon.data import DataLoader, SimpleDataset
from neighbour_support import run_docs

from mxbridge import DataIterLoader, DataLoaderIter

KEYS = [4, 8, 12]
#: Sentence i is the word i, said LENGTHS[i] times. The word PAD is in no sentence.
LENGTHS = [1 + row % 12 for row in range(26)]
PAD = len(LENGTHS)
SENTENCES = SimpleDataset([([row] * length, row) for row, length in enumerate(LENGTHS)])


def loader_with(batchify_fn, **options):
    return DataLoader(SENTENCES, 2, batchify_fn=batchify_fn, **options)


def word_counter(width):
    """One step at rate 1 adds to each word's weight the number of times that it was read."""
    words = mx.sym.Embedding(mx.sym.var("data"), input_dim=PAD + 1, output_dim=1, name="words")
    total = mx.sym.sum(words.reshape((0, width)), axis=1) + 0 * mx.sym.var("softmax_label")
    return mx.sym.MakeLoss(-total), ["data"], ["softmax_label"]


@pytest.mark.parametrize(
    "make",
    [
        lambda pad: loader_with(pad),
        lambda pad: loader_with(pad, num_workers=2),
        lambda pad: DataLoader(
            SENTENCES,
            batch_sampler=FixedBucketSampler(LENGTHS, 3, bucket_keys=KEYS),
            batchify_fn=pad,
        ),
        lambda pad: ShardedDataLoader(
            SENTENCES,
            batch_sampler=FixedBucketSampler(LENGTHS, 3, bucket_keys=KEYS, ratio=0.5),
            batchify_fn=pad,
        ),
    ],
    ids=["plain", "workers", "fixed-buckets", "scaled-batches"],
)
@pytest.mark.filterwarnings("ignore:num_buckets will not be used")
def test_pad_trains_every_word_with_one_executor_for_each_bucket(make):
    loader = make(Tuple(Pad(pad_val=PAD), Stack()))
    with DataLoaderIter(loader, bucket_keys=KEYS, pad_value=PAD, last_batch="keep") as data_iter:
        module = mx.mod.BucketingModule(word_counter, data_iter.default_bucket_key)
        module.fit(
            data_iter,
            num_epoch=2,
            eval_metric="loss",
            initializer=mx.init.Zero(),
            optimizer_params={"learning_rate": 1.0, "rescale_grad": 1.0},
        )
    assert sorted(module._buckets) == KEYS
    counts = module.get_params()[0]["words_weight"].asnumpy().ravel()
    assert counts[:PAD].tolist() == [2 * length for length in LENGTHS]


def test_a_nested_batch_is_flattened_in_order():
    loader = loader_with(Tuple(Pad(pad_val=PAD, ret_length=True), Stack()))
    batches = list(DataIterLoader(loader))
    for ours, ((words, lengths), labels) in zip(batches, loader):
        assert len(ours) == 3
        for field, expected in zip(ours, (words, lengths, labels)):
            assert field.dtype == expected.dtype
            np.testing.assert_array_equal(field.asnumpy(), expected.asnumpy())
    assert len(batches) == len(loader)


def test_pads_own_lengths_pass_through_the_buckets():
    loader = loader_with(Tuple(Pad(pad_val=PAD, ret_length=True), Stack()))
    batches = list(DataLoaderIter(loader, ["data", "length"], bucket_keys=KEYS, pad_value=PAD))
    assert [n for batch in batches for n in batch.data[1].asnumpy()] == LENGTHS
    assert [n for batch in batches for n in (batch.data[0].asnumpy() != PAD).sum(1)] == LENGTHS
    assert {batch.data[0].shape[1] for batch in batches} == set(KEYS)


def test_true_lengths_are_not_guessed_from_padded_rows():
    loader = loader_with(Tuple(Pad(pad_val=PAD), Stack()))
    with pytest.raises(ValueError, match="ret_length"):
        DataLoaderIter(loader, bucket_keys=KEYS, pad_value=PAD, length_name="length").peek()


def test_the_value_to_pad_with_is_not_guessed():
    with pytest.raises(ValueError, match="Pass pad_value"):
        DataLoaderIter(loader_with(Tuple(Pad(pad_val=PAD), Stack())), bucket_keys=KEYS).peek()


Sample = collections.namedtuple("Sample", ["topic", "words"])
BY_NAME = {"topic": Stack(), "words": Pad(pad_val=PAD)}


@pytest.mark.parametrize(
    "kind, batchify_fn", [(dict, Dict(BY_NAME)), (Sample, NamedTuple(Sample, BY_NAME))]
)
def test_named_batches_match_by_key(kind, batchify_fn):
    samples = SENTENCES.transform(lambda words, topic: kind(topic=topic, words=words))
    batches = list(
        DataLoaderIter(DataLoader(samples, 2, batchify_fn=batchify_fn), "words", "topic")
    )
    assert [row for batch in batches for row in batch.label[0].asnumpy()] == list(range(PAD))
    assert [n for batch in batches for n in (batch.data[0].asnumpy() != PAD).sum(1)] == LENGTHS


@pytest.mark.parametrize("adapter", [DataLoaderIter, DataIterLoader])
def test_list_gets_an_error_that_names_the_batchify(adapter):
    with pytest.raises(ValueError, match="Pad"):
        adapter(loader_with(Tuple(List(), Stack()))).peek()


def test_the_docs_run(tmp_path):
    assert "[10, 20, 40]" in run_docs("GluonNLP", tmp_path)
