"""Bad input gets an error at once, which names the cause and the way out."""

import itertools

import h5py
import mxnet as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mxnet.gluon.data import ArrayDataset, DataLoader, SimpleDataset
from support import loader_of, rows_of, table

from mxbridge import DataIterLoader, DataLoaderIter

X, Y = table(4)
HUGE = np.broadcast_to(np.uint8(0), (2**11, 2**20))
adapters = pytest.mark.parametrize("adapt", [DataLoaderIter, DataIterLoader])


def samples(*items):
    return DataLoader(SimpleDataset([(item, 0) for item in items]), 2)


@adapters
@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (lambda: [], ValueError, "empty"),
        (lambda: [(X[:0], Y[:0])], ValueError, "empty"),
        (lambda: loader_of(0, 4), ValueError, "empty"),
        (lambda: loader_of(3, 4, last_batch="discard"), ValueError, "empty.*last_batch"),
        (lambda: ArrayDataset(X, Y), TypeError, r"is a Dataset.*DataLoader\(dataset"),
        (lambda: (X, Y), TypeError, "holds the data itself"),
        (lambda: X, TypeError, "holds the data itself"),
        (lambda: {"data": X}, TypeError, "holds the data itself"),
        (lambda: "train.rec", TypeError, "iterable of batches, but is 'train.rec'"),
        (lambda: loader_of, TypeError, "Call it"),
        (lambda: itertools.cycle([(X, Y)]), ValueError, "endless.*num_batches"),
        (lambda: itertools.repeat((X, Y)), ValueError, "endless.*num_batches"),
        (lambda: [(X, Y[:3])], ValueError, r"same number of rows.*has 4.*has 3"),
        (lambda: [(X[0], Y[0])], ValueError, "not single samples"),
        (lambda: [(X[:, :0], Y)], ValueError, "hold no values"),
        (lambda: [(list("abcd"), list("abcd"))], TypeError, "holds strings.*Encode"),
        (lambda: [(X, None)], (TypeError, ValueError), "NoneType"),
        (lambda: [(X * 1j, Y)], TypeError, "complex"),
        (lambda: samples([1], [1, 2]), ValueError, r"ragged.*\(1,\) to \(2,\).*BucketSampler"),
        (lambda: samples(np.ones((2, 1)), np.ones((2, 3))), ValueError, "ragged"),
        (lambda: samples(mx.nd.ones(1), mx.nd.ones(3)), ValueError, "ragged"),
        (lambda: samples([[1], [1, 2]], [[1], [2]]), ValueError, "ragged"),
        (lambda: [([[1], [1, 2]], Y[:2])], ValueError, "ragged"),
        (lambda: [(np.array([[1], [1, 2]], object), Y[:2])], ValueError, "ragged"),
        (lambda: DataLoader(SimpleDataset([(1, 2), (1, 2, 3)]), 2), ValueError, "same fields"),
        (
            lambda: DataLoader(ArrayDataset(X, Y), 4, batchify_fn=lambda s: [[x for x, _ in s], Y]),
            ValueError,
            "Stack or Pad",
        ),
        (lambda: [(HUGE, np.zeros(2**11))], ValueError, r"2\^31.*smaller batch"),
        (lambda: [mx.io.DataBatch([mx.nd.array(X)], [mx.nd.array(Y)], pad=5)], ValueError, "pad=5"),
    ],
)
def test_bad_sources(adapt, source, error, message):
    with pytest.raises(error, match=message):
        adapt(source()).peek()


@adapters
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"last_batch": "drop"}, r"one of \[.*'keep', 'discard'\], not 'drop'"),
        ({"last_batch": "rollover"}, "Give it to the loader"),
        ({"num_batches": 0}, "num_batches must be"),
        ({"num_samples": 2.5}, "num_samples must be"),
        ({"prefetch": -1}, "prefetch must be"),
        ({"ctx": []}, "ctx must be"),
        ({"ctx": "gpu"}, "ctx must be"),
        ({"ctx": [mx.cpu(0), mx.cpu(1)], "work_load_list": [1]}, "each of the 2 contexts"),
        ({"layout": "tc"}, "batch axis with N"),
        ({"layout": {"typo": "TN"}}, r"\['typo'\], but the fields are"),
        ({"pad_value": 0}, "BucketSampler"),
    ],
)
def test_bad_options(adapt, options, message):
    with pytest.raises(ValueError, match=message):
        adapt([(X, Y)], **options).peek()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([(X, X, Y)], {}, r"\['data', 'softmax_label'\].*3 field.*2 \(4,\)"),
        ([X], {}, "label_name=None"),
        ([(X, Y)], {"label_name": None}, r"\['data'\].*2 field"),
        ([{"data": X, "y": Y}], {}, r"(?s)'softmax_label'.*'y' \(4,\).*\{'softmax_label': 'y'\}"),
        (mx.io.NDArrayIter(X, Y, 2, label_name="y"), {}, r"\['data', 'softmax_label'\].*'y'"),
        ([(X, Y)], {"data_name": {"data": "x"}}, r"\['x', 'softmax_label'\]"),
        ([(X, Y)], {"label_name": "data"}, "twice"),
        ([(X, Y)], {"dtype": {"dat": "int64"}}, r"\['dat'\], but the fields are"),
        ([(X, Y)], {"dtype": "int16"}, "a type that MXNet has"),
        ([(X + 0.5, Y)], {"dtype": "int32"}, "holds 0.5, which int32 would change to 0"),
        ([(X.astype("f8") * 1e300, Y)], {}, "would change to inf"),
        (
            [(np.array([[2**24 + 1]]), [0])],
            {"data_name": "id"},
            r"(?s)'id' holds 16777217, which float32 would change to 16777216\..*\{'id': 'int64'\}",
        ),
    ],
)
def test_bad_names_and_types(source, options, message):
    with pytest.raises(ValueError, match=message):
        DataLoaderIter(source, **options).peek()


@pytest.mark.parametrize(
    "source", [[(X, list("abcd"))], [(X, np.array(list("abcd"), object))], samples("a", "b")]
)
def test_module_takes_no_strings(source):
    with pytest.raises(TypeError, match=r"holds strings.*Encode"):
        DataLoaderIter(source).peek()


INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
TARGETS = ["float16", "float32", "float64", "uint8", "int8", "int32", "int64"]


@pytest.mark.parametrize("source", INTEGERS)
@given(
    target=st.sampled_from(TARGETS),
    power=st.sampled_from([0, 7, 8, 11, 16, 24, 31, 32, 53, 63, 64]),
    offset=st.integers(-2, 2),
    sign=st.sampled_from([1, -1]),
)
def test_an_integer_arrives_unchanged_or_not_at_all(source, target, power, offset, sign):
    limits = np.iinfo(source)
    value = min(max(sign * 2**power + offset, limits.min), limits.max)
    with np.errstate(all="ignore"):
        exact = np.array([value], source).astype(target).item() == value
    if exact:
        batch = next(DataLoaderIter([np.array([value], source)], label_name=None, dtype=target))
        assert batch.data[0].asnumpy().item() == value
    else:
        with pytest.raises(ValueError, match=f"holds {value}, which {target} would change"):
            next(DataLoaderIter([np.array([value], source)], label_name=None, dtype=target))


@adapters
def test_a_second_pass_over_a_generator_is_an_error(adapt):
    it = adapt(batch for batch in loader_of(10, 4))
    assert rows_of(it) == list(range(10))
    with pytest.raises(RuntimeError, match=r"spent.*such as a list"):
        list(it)


@adapters
def test_an_iterable_that_does_not_start_again_is_an_error(adapt):
    once = iter(loader_of(10, 4))
    it = adapt(type("Once", (), {"__iter__": lambda _: once})())
    assert rows_of(it) == list(range(10))
    with pytest.raises(ValueError, match="starts again"):
        list(it)


def test_a_late_error_comes_in_its_place_and_never_looks_like_the_end():
    it = DataLoaderIter([(X, Y), (X[:1], Y[:1]), (X, Y[:2])], last_batch="discard")
    assert [next(it).pad, next(it).pad] == [0, 3]
    with pytest.raises(ValueError, match="same number of rows"):
        next(it)
    with pytest.raises(RuntimeError, match=r"reset\(\)"):
        next(it)
    it.reset()
    assert next(it).pad == 0


@adapters
def test_an_unknown_length_is_a_type_error_and_the_adapter_is_still_true(adapt):
    it = adapt(iter([(X, Y)]))
    with pytest.raises(TypeError, match="num_batches"):
        len(it)
    assert it


@adapters
def test_a_closed_adapter_says_so(adapt):
    with adapt(loader_of(10, 4)) as it:
        pass
    with pytest.raises(RuntimeError, match="closed"):
        list(it)


def test_an_iterator_that_would_mispair_labels_is_refused(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        iterator = mx.io.NDArrayIter(file.create_dataset("x", data=X), Y, 2, shuffle=True)
        with pytest.raises(ValueError, match=r"wrong labels.*HDF5Dataset"):
            DataIterLoader(iterator)


def test_padding_cannot_pass_the_size_of_an_array():
    with pytest.raises(ValueError, match=r"fewer than 2\^31"):
        loader = DataLoader(np.zeros((2, 2**16), "uint8"), 2**15)
        DataLoaderIter(loader, "data", None, None, last_batch="pad").peek()


def test_a_data_iter_must_give_data_batches():
    class Pairs(mx.io.DataIter):
        def next(self):
            return np.ones((2, 3)), np.ones(2)

    with pytest.raises(TypeError, match="must give DataBatch objects"):
        DataIterLoader(Pairs()).peek()
