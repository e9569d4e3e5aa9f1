"""BucketSampler."""

import bisect
import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mxbridge import BucketSampler

quick = settings(max_examples=120)
some_lengths = st.lists(st.integers(0, 30), min_size=1, max_size=70)


def width(keys, length):
    return keys[bisect.bisect_left(keys, length)]


def parts(lengths, batch_size, count, **options):
    return [
        BucketSampler(lengths, batch_size, num_parts=count, part_index=index, **options)
        for index in range(count)
    ]


def test_unshuffled_batches_go_bucket_by_bucket():
    sampler = BucketSampler([9, 1, 4, 2, 5, 3, 10], 2, buckets=np.array([10, 4, 20]))
    assert list(sampler) == [[1, 2], [3, 5], [0, 4], [6]]
    assert sampler.sizes().tolist() == [2, 2, 2, 1]
    assert json.dumps(sampler.bucket_keys) == "[4, 10, 20]"


@quick
@given(some_lengths, st.integers(1, 6), st.integers(1, 5), st.booleans())
def test_each_sample_comes_once_among_its_own_bucket(lengths, size, buckets, shuffle):
    sampler = BucketSampler(lengths, size, buckets=buckets, shuffle=shuffle)
    batches = list(sampler)
    assert len(batches) == len(sampler)
    assert sorted(itertools.chain(*batches)) == list(range(len(lengths)))
    for batch in batches:
        assert 1 <= len(batch) <= size
        assert len({width(sampler.bucket_keys, lengths[row]) for row in batch}) == 1
    if sampler.sizes() is not None:
        assert sampler.sizes().tolist() == [len(batch) for batch in batches]
    for start in range(len(sampler) + 1):
        assert [batch.tolist() for batch in sampler.batches(0, start)] == batches[start:]


@quick
@given(st.lists(st.integers(1, 200), min_size=1, max_size=13), st.integers(1, 5), st.data())
def test_no_other_widths_pad_less(distinct, count, data):
    lengths = [n for n in distinct for _ in range(data.draw(st.integers(1, 9)))]
    keys = BucketSampler(lengths, 4, buckets=count).bucket_keys
    *shorter, longest = sorted(set(lengths))
    rivals = itertools.combinations(shorter, min(count - 1, len(shorter)))
    assert len(keys) <= count
    assert sum(width(keys, n) for n in lengths) == min(
        sum(width((*rival, longest), n) for n in lengths) for rival in rivals
    )


@quick
@given(some_lengths, st.integers(1, 4), st.integers(2, 5), st.booleans())
def test_parts_take_equal_steps_and_hold_each_sample_once(lengths, size, count, shuffle):
    samplers = parts(lengths, size, count, buckets=4, shuffle=shuffle)
    epochs = [list(sampler) for sampler in samplers]
    assert {len(batches) for batches in epochs} == {len(samplers[0])}
    batches = list(itertools.chain(*epochs))
    assert all(1 <= len(batch) <= size for batch in batches)
    rows = list(itertools.chain(*batches))
    assert set(rows) == set(range(len(lengths)))
    if size > 1 and len(lengths) >= count:
        assert len(rows) == len(lengths)


@quick
@given(some_lengths, st.sampled_from([2, 3, 4]))
def test_steps_survive_a_change_of_parts_or_the_identity_says_so(lengths, count):
    options = {"buckets": [10, 20, 30], "shuffle": True}
    alone = BucketSampler(lengths, 12, **options)
    samplers = parts(lengths, 12 // count, count, **options)
    same = samplers[0].identity() == alone.identity()
    populations = np.unique([width(alone.bucket_keys, n) for n in lengths], return_counts=True)[1]
    assert same == (populations.min() >= count or len(populations) == 1)
    if same:
        steps = [set(itertools.chain(*batches)) for batches in zip(*samplers)]
        assert steps == [set(batch) for batch in alone]


def test_shuffling_mixes_buckets_and_their_samples():
    sampler = BucketSampler(np.repeat([3, 8], 101), 4, shuffle=True)
    first, second = list(sampler), list(sampler)
    assert {batch[0] > 100 for batch in first[:10]} == {False, True}
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 3
    assert sampler.sizes() is None


def test_discard_drops_the_tail_of_each_bucket():
    sampler = BucketSampler([1] * 7 + [5] * 4 + [9] * 2, 3, shuffle=True, last_batch="discard")
    assert [len(batch) for batch in sampler] == sampler.sizes().tolist() == [3, 3, 3]


def test_max_length_reports_what_it_leaves_out():
    with pytest.warns(UserWarning, match="leaves out 2 of 5 samples, the longest of length 90"):
        sampler = BucketSampler([3, 90, 8, 9, 2], 4, buckets=1, max_length=8)
    assert sampler.skipped.tolist() == [1, 3]
    assert sampler.bucket_keys == (8,)
    assert list(sampler) == [[0, 2, 4]]


def test_identity_follows_the_values_of_the_lengths():
    def identity(lengths, buckets=(2, 5)):
        return json.dumps(BucketSampler(lengths, 2, buckets=buckets).identity())

    assert identity([1, 2, 5]) == identity(np.array([1, 2, 5], "float32"))
    assert identity([1, 2, 5]) != identity([5, 2, 1])
    assert identity([1, 2, 5]) != identity([1, 2, 5], (1, 5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"buckets": [2, 4]}, "1 are longer than the widest, 4. Add a bucket of 7.*max_length=4"),
        ({"buckets": []}, "buckets is empty"),
        ({"buckets": 0}, "buckets must be 1 or more"),
        ({"buckets": [7.5]}, "each width in buckets must be an integer"),
        ({"max_length": 1}, "at least one sample"),
        ({"lengths": []}, "at least one sample"),
        ({"lengths": [1, -2]}, "sample 1 has -2"),
        ({"lengths": [1.5]}, "sample 0 has 1.5"),
        ({"lengths": [1, np.inf]}, "sample 1 has inf"),
        ({"lengths": ["some", "text"]}, "lengths must be numbers"),
        ({"lengths": [(1, 2), (3, 4)]}, r"shape \(2, 2\)"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        BucketSampler(**{"lengths": [2, 3, 7], "batch_size": 2, **options})
