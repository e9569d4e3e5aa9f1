"""EpochSampler, and what it shares with BucketSampler."""

import collections
import hashlib
import itertools
import json
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mxbridge import BucketSampler, EpochSampler

# isort: split
import mxnet as mx
from mxnet.gluon.data import DataLoader, SimpleDataset

quick = settings(max_examples=120)
ORDERS = [
    {},
    {"shuffle": True},
    {"shuffle": True, "block_size": 1},
    {"shuffle": True, "block_size": 3, "buffer_blocks": 2},
    {"shuffle": True, "block_size": 10**12},
]
LENGTHS = [5, 1, 9, 3, 3, 8, 2, 7, 7, 4, 1, 6]
KINDS = {
    "shuffled": lambda **kw: EpochSampler(12, 4, shuffle=True, **kw),
    "blocks": lambda **kw: EpochSampler(12, 4, shuffle=True, block_size=2, buffer_blocks=3, **kw),
    "weighted": lambda **kw: EpochSampler(12, 4, weights=LENGTHS, **kw),
    "buckets": lambda **kw: BucketSampler(LENGTHS, 4, buckets=2, shuffle=True, **kw),
}
every_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def parts(length, batch_size, count, **options):
    return [
        EpochSampler(length, batch_size, num_parts=count, part_index=index, **options)
        for index in range(count)
    ]


def joined(samplers):
    return [list(itertools.chain(*batches)) for batches in zip(*samplers)]


def flat(batches):
    return list(itertools.chain(*batches))


def test_each_rank_gets_these_indices():
    assert list(EpochSampler(10, 4)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert [list(part) for part in parts(9, 2, 2)] == [
        [[0, 1], [4, 5], [7]],
        [[2, 3], [6], [8]],
    ]
    assert [list(part) for part in parts(4, 1, 3)] == [[[0], [3]], [[1], [3]], [[2], [3]]]


@quick
@given(st.integers(0, 90), st.integers(1, 7), st.integers(1, 6), st.sampled_from(ORDERS))
def test_parts_take_equal_steps_and_repeat_only_what_they_must(length, size, count, order):
    samplers = parts(length, size, count, **order)
    epochs = [list(sampler) for sampler in samplers]
    steps = -(-length // (size * count))
    for sampler, batches in zip(samplers, epochs):
        assert len(batches) == len(sampler) == steps
        assert [len(batch) for batch in batches] == sampler.sizes().tolist()
        assert all(1 <= len(batch) <= size for batch in batches)
    rows = flat(flat(epochs))
    assert set(rows) == set(range(length))
    assert len(rows) == max(length, steps * count)


@quick
@given(st.integers(1, 90), st.sampled_from([4, 6, 9, 12, 15]), st.sampled_from([*ORDERS, None]))
def test_a_step_holds_the_same_samples_for_any_number_of_parts(length, total, order):
    order = {"weights": np.arange(1, length + 1)} if order is None else order
    alone = EpochSampler(length, total, **order)
    expected = list(alone)
    for count in (n for n in range(2, total + 1) if total % n == 0):
        samplers = parts(length, total // count, count, **order)
        assert samplers[-1].identity() == alone.identity()
        for step, wanted in zip(joined(samplers), expected):
            assert set(step) == set(wanted)
            assert step[: len(wanted)] == wanted


@quick
@given(st.integers(0, 60), st.integers(1, 5), st.integers(1, 4), st.sampled_from(ORDERS))
def test_discard_leaves_only_full_steps(length, size, count, order):
    steps = joined(parts(length, size, count, last_batch="discard", **order))
    assert [len(step) for step in steps] == [size * count] * (length // (size * count))
    assert len(set(flat(steps))) == len(flat(steps))


@quick
@given(st.integers(1, 60), st.integers(1, 9), st.sampled_from([*ORDERS, None]))
def test_seeking_gives_the_rest_of_the_epoch(length, size, order):
    order = {"weights": np.arange(1, length + 1)} if order is None else order
    sampler = EpochSampler(length, size, **order)
    sampler.epoch = 3
    expected = list(sampler)
    for start in range(len(sampler) + 2):
        batches = list(sampler.batches(3, start))
        assert [batch.tolist() for batch in batches] == expected[start:]
        assert all(batch.dtype == np.int64 for batch in batches)
    assert sampler.epoch == 4


@every_kind
def test_order_depends_on_seed_and_epoch_alone(make):
    def order(seed, epoch):
        return str(list(make(seed=seed).batches(epoch)))

    np.random.seed(1)
    before = order(5, 2)
    assert np.random.rand() == np.random.RandomState(1).rand()
    mx.random.seed(2)
    assert order(5, 2) == before
    assert len({order(seed, epoch) for seed in (0, 1, 2**40) for epoch in range(3)}) == 9


@every_kind
def test_a_pass_moves_to_the_next_epoch_with_its_first_batch(make):
    sampler, twin = make(), make()
    first, second = iter(sampler), iter(sampler)
    assert sampler.epoch == 0
    begun = next(first)
    assert sampler.epoch == 1
    assert [list(second), [begun, *first]][::-1] == [list(twin), list(twin)]
    assert list(pickle.loads(pickle.dumps(sampler))) == list(twin)


@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 2}, {"num_workers": 2, "thread_pool": True}], ids=str
)
def test_a_stock_loader_takes_one_epoch_per_pass(workers):
    sampler, twin = KINDS["shuffled"](), KINDS["shuffled"]()
    loader = DataLoader(SimpleDataset(np.arange(12)), batch_sampler=sampler, **workers)
    assert len(loader) == 3
    for epoch in range(3):
        assert sampler.epoch == epoch
        assert [batch.asnumpy().tolist() for batch in loader] == list(twin)


def test_orders_never_change():
    """Saved states rely on these, on every NumPy."""
    assert {name: flat(make(seed=7).batches(1)) for name, make in KINDS.items()} == {
        "shuffled": [5, 9, 1, 2, 0, 6, 11, 4, 7, 3, 10, 8],
        "blocks": [11, 8, 9, 10, 3, 2, 4, 7, 6, 0, 5, 1],
        "weighted": [4, 7, 7, 4, 9, 2, 4, 2, 9, 2, 8, 9],
        "buckets": [2, 5, 7, 0, 11, 8, 10, 9, 3, 6, 4, 1],
    }
    large = next(EpochSampler(2_000_000, 100_000, shuffle=True, seed=7).batches(1))
    assert hashlib.sha256(large.astype("<i8")).hexdigest()[:16] == "1d9ef7ac3e12c665"
    assert KINDS["weighted"]().identity()["weights"] == "3030cae2b9e03f42"
    assert KINDS["buckets"]().identity()["lengths"] == "19f33cf2aeb3ad9f"


def test_a_large_shuffle_is_complete_even_and_seekable():
    length = 1_100_000
    sampler = EpochSampler(length, 50_000, shuffle=True)
    batches = list(sampler.batches(0))
    order = np.concatenate(batches)
    assert np.array_equal(np.sort(order), np.arange(length))
    counts = np.histogram2d(np.arange(length), order, bins=10)[0]
    assert np.abs(counts - length / 100).max() < 5 * np.sqrt(length / 100)
    assert np.mean(order[1:] > order[:-1]) == pytest.approx(0.5, abs=0.002)
    assert np.array_equal(next(sampler.batches(0, 13)), batches[13])


@pytest.mark.parametrize("order", ["full", "blocks", "weights"])
def test_an_epoch_takes_at_most_eight_bytes_a_sample(order):
    length = 3_000_000
    options = {"blocks": {"block_size": 1000}, "weights": {"weights": np.ones(length, "float32")}}
    tracemalloc.start()
    try:
        sampler = EpochSampler(length, 1000, shuffle=True, **options.get(order, {}))
        collections.deque(itertools.islice(sampler.batches(0), 300), 0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * length + 200_000


def test_a_block_shuffle_mixes_a_bounded_number_of_blocks():
    order = np.array(flat(EpochSampler(1200, 25, shuffle=True, block_size=20, buffer_blocks=5)))
    buffers = (order // 20).reshape(-1, 100)
    assert all(len(set(blocks)) == 5 for blocks in buffers)
    assert all(len(set(blocks[:25])) >= 4 for blocks in buffers)
    assert np.ptp(buffers, axis=1).mean() > 20


def test_weights_balance_classes():
    labels = np.repeat([0, 1, 2, 3], [50, 18_000, 1900, 50])
    weights = (np.array([0, 1, 1, 0]) / np.bincount(labels))[labels]
    kept = weights.copy()
    drawn = labels[flat(EpochSampler(len(labels), 500, weights=weights))]
    assert len(drawn) == len(labels)
    assert set(drawn) == {1, 2}
    assert np.mean(drawn == 1) == pytest.approx(0.5, abs=0.015)
    assert np.array_equal(weights, kept)


def test_identity_tells_every_setting_apart():
    base = {"length": 12, "batch_size": 4, "shuffle": True}
    changes = [
        {},
        {"length": 13},
        {"batch_size": 5},
        {"num_parts": 2},
        {"shuffle": False},
        {"seed": np.int64(1)},
        {"last_batch": "discard"},
        {"block_size": 2},
        {"block_size": 3},
        {"block_size": 3, "buffer_blocks": 2},
        {"weights": LENGTHS},
        {"weights": mx.nd.array(LENGTHS[::-1])},
    ]
    found = {json.dumps(EpochSampler(**{**base, **change}).identity()) for change in changes}
    assert len(found) == len(changes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": [1, 2, 3]}, "length must be an integer.*a list"),
        ({"batch_size": 0}, "batch_size must be 1 or more, but is 0"),
        ({"batch_size": 2.5}, "batch_size must be an integer.*2.5"),
        ({"seed": None}, "seed must be an integer.*None"),
        ({"seed": -1}, "seed must be 0 or more"),
        ({"num_parts": 2, "part_index": 2}, "below num_parts=2, but is 2"),
        ({"last_batch": "rollover"}, "'keep' or 'discard', but is 'rollover'"),
        ({"block_size": 2}, "Add shuffle=True"),
        ({"block_size": 2, "weights": [1, 1, 1]}, "Leave one out"),
        ({"weights": [1, 2]}, "each of the 3 samples, but has 2"),
        ({"weights": [[1], [2], [3]]}, r"shape \(3, 1\)"),
        ({"weights": [1, -1, 1]}, "smallest is -1"),
        ({"weights": [0, 0, 0]}, "sum is 0"),
        ({"weights": [1, np.nan, 1]}, "sum is nan"),
        ({"weights": [1, np.inf, 1]}, "sum is inf"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        EpochSampler(**{"length": 3, "batch_size": 2, **options})
