import collections
import collections.abc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from neighbour_support import descend, run_docs, through_gluon, through_module
from support import batches_of, ids_of, rows_of, table

from mxbridge import DataIterLoader, DataLoaderIter

collections.Iterator = collections.abc.Iterator  # Deep500 imports it from its old home.

from deep500.lv2.dataset import Input, NumpyDataset  # noqa: E402
from deep500.lv2.sampler import ChoiceSampler, ShuffleSampler  # noqa: E402

NAMES = {"data_name": "x", "label_name": "y"}
EITHER = pytest.mark.parametrize(
    "through, names", [(through_module, NAMES), (through_gluon, {})], ids=["module", "gluon"]
)


def dataset(rows):
    data, labels = table(rows)
    return NumpyDataset(Input("x", data), Input("y", labels))


def shuffled(rows=10, batch_size=4, drop_last_batch=False):
    sampler = ShuffleSampler(dataset(rows), batch_size, seed=3)
    sampler.drop_last_batch = drop_last_batch  # The constructor ignores its argument.
    return sampler


def own_epoch(sampler):
    sampler.reset()
    return [ids_of((batch["x"], batch["y"])) for batch in sampler]


@EITHER
def test_training_sees_the_samplers_own_epochs(through, names):
    twin = shuffled()
    epochs = [own_epoch(twin) for _ in range(3)]
    seen, weights = through(shuffled(), epochs=3, **names)
    assert seen == [[row for batch in epoch for row in batch] for epoch in epochs]
    assert [sorted(rows) for rows in seen] == [list(range(10))] * 3
    expected = descend(batch for epoch in epochs for batch in epoch)
    np.testing.assert_allclose(weights, expected, rtol=1e-5)


@settings(max_examples=40)
@given(st.integers(6, 20), st.integers(1, 6), st.booleans())
def test_a_spent_sampler_is_reset_for_each_pass(rows, batch_size, drop):
    sampler, twin = (shuffled(rows, batch_size, drop) for _ in range(2))
    list(sampler)
    loader = DataIterLoader(sampler)
    assert [batches_of(loader) for _ in range(2)] == [own_epoch(twin) for _ in range(2)]


def test_the_samplers_len_is_not_passed_on():
    sampler = shuffled()
    data_iter = DataLoaderIter(sampler, **NAMES)
    assert len(sampler) == 2
    assert len(list(data_iter)) == 3
    with pytest.raises(TypeError, match="num_batches"):
        len(data_iter)


@EITHER
def test_short_epochs_go_on_through_the_data(through, names):
    seen, _ = through(shuffled(), epochs=3, num_batches=1, **names)
    assert seen == own_epoch(shuffled())


def test_a_choice_samplers_samples_are_stacked():
    samples = [dataset(10)[row] for row in range(10)]
    sampler = ChoiceSampler(samples, 4, seed=1, replacement=True, num_batches=3)
    expected = [[int(sample["y"]) for sample in batch] for batch in sampler]
    assert batches_of(DataIterLoader(sampler)) == expected
    assert len(expected) == 3


def test_two_adapters_take_turns_with_one_sampler():
    sampler = shuffled()
    one, other = DataIterLoader(sampler), DataIterLoader(sampler)
    assert [sorted(rows_of(each)) for each in (one, other, one)] == [list(range(10))] * 3


def test_another_reader_in_mid_pass_is_an_error():
    sampler = shuffled()
    with pytest.raises(RuntimeError, match="read by something else"):
        for _ in DataIterLoader(sampler):
            next(sampler)


def test_a_dataset_is_refused():
    with pytest.raises(TypeError, match="is a Dataset, of single samples"):
        DataIterLoader(dataset(10))


def test_the_docs_run(tmp_path):
    assert "['image', 'label']" in run_docs("Deep500", tmp_path)
