"""DataLoaderIter, under MXNet's own consumers."""

from collections import namedtuple

import mxnet as mx
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from mxnet.gluon.data import ArrayDataset, DataLoader
from support import Rows, batches_of, classes, cut, ids_of, loader_of, mlp, rows_of, table, weights

from mxbridge import DataIterLoader, DataLoaderIter, EpochSampler, Module

Pair = namedtuple("Pair", "image target")


def fitted(train, epochs=2, module=None, **options):
    mx.random.seed(1)
    module = module or mx.mod.Module(mlp())
    module.fit(train, num_epoch=epochs, optimizer_params={"learning_rate": 0.5}, **options)
    return module


def adapter(rows=22, batch_size=8, **options):
    return DataLoaderIter(DataLoader(ArrayDataset(*classes(rows)), batch_size), **options)


class Direct(mx.io.DataIter):
    """Feeds a loader's batches to Module as they are."""

    def __init__(self, loader):
        self.loader, self.batch_size = loader, 8
        self.provide_data, self.provide_label = [("data", (8, 5))], [("softmax_label", (8,))]

    def __iter__(self):
        for x, y in self.loader:
            yield mx.io.DataBatch([x.astype("float32")], [y.astype("float32")], pad=0)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("rows", "last_batch"), [(24, "pad"), (22, "keep")])
def test_fit_gives_the_weights_of_the_same_batches_fed_directly(rows, last_batch, workers):
    loader = DataLoader(ArrayDataset(*classes(rows)), 8, shuffle=True, num_workers=workers)
    np.random.seed(0)
    expected = weights(fitted(Direct(loader), 3))
    np.random.seed(0)
    assert weights(fitted(DataLoaderIter(loader, last_batch=last_batch), 3)) == expected


@given(
    st.integers(1, 40),
    st.integers(1, 12),
    st.sampled_from(["pad", "keep", "discard"]),
    st.booleans(),
)
def test_each_row_comes_once(rows, size, last_batch, ordinary):
    loader = DataLoader(Rows(rows), size) if ordinary else loader_of(rows, size)
    expected = cut(range(rows - rows % size if last_batch == "discard" else rows), size)
    if not expected:
        with pytest.raises(ValueError, match="empty"):
            DataLoaderIter(loader, last_batch=last_batch).peek()
        return
    it = DataLoaderIter(loader, last_batch=last_batch)
    assert len(it) == len(expected)
    assert it.batch_size == (min(rows, size) if last_batch == "keep" else size)
    for _ in range(2):
        batches = list(it)
        assert batches_of(batches) == expected
        for batch, real in zip(batches, expected):
            full = len(real) if last_batch == "keep" else it.batch_size
            assert (batch.data[0].shape, batch.pad) == ((full, 3), full - len(real))
            assert batch.provide_data[0].shape == (full, 3)
            borrows = len(real) == 1 < full and len(expected) > 1
            assert set(batch.label[0].asnumpy()) == {
                *real,
                *(expected[-2][: full - 1] if borrows else ()),
            }
        it.reset()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("policy", ["keep", "discard", "rollover"])
def test_every_epoch_is_the_loaders_own(policy, workers):
    def make():
        np.random.seed(3)
        return DataLoader(Rows(11), 4, shuffle=True, last_batch=policy, num_workers=workers)

    loader = make()
    expected = [(len(loader), batches_of(loader)) for _ in range(5)]
    it = DataLoaderIter(make())
    for length, batches in expected:
        it.reset()
        it.reset()
        assert (len(it), batches_of(it)) == (length, batches)


@pytest.mark.skipif(mx.__version__ < "1.9", reason="auto_reload came with MXNet 1.9")
@pytest.mark.parametrize("workers", [0, 2])
def test_auto_reload_keeps_its_order(workers):
    def make():
        np.random.seed(3)
        return loader_of(11, 4, shuffle=True, num_workers=workers, auto_reload=True)

    loader = make()
    expected = [batches_of(loader) for _ in range(3)]
    it = DataLoaderIter(make())
    assert [batches_of(it) for _ in range(3)] == expected


def test_it_stands_in_for_the_contrib_adapter():
    loader = loader_of(10, 4)
    theirs = mx.contrib.io.DataLoaderIter(loader, "x", "y", "float64")
    ours = DataLoaderIter(loader, "x", "y", "float64", last_batch="pad")
    for name in "provide_data", "provide_label", "batch_size", "dtype":
        assert getattr(ours, name) == getattr(theirs, name)
    assert ours.provide_data[0].dtype == theirs.provide_data[0].dtype
    while theirs.iter_next():
        assert ours.iter_next()
        assert (ours.getpad(), ours.getindex()) == (theirs.getpad(), theirs.getindex())
        real = slice(4 - ours.getpad())
        for own, other in zip(
            ours.getdata() + ours.getlabel(), theirs.getdata() + theirs.getlabel()
        ):
            np.testing.assert_array_equal(own.asnumpy()[real], other.asnumpy()[real])
    assert not ours.iter_next()
    with pytest.raises(StopIteration):
        ours.next()


def test_a_subclass_can_change_the_batches():
    class Doubled(DataLoaderIter):
        def getdata(self):
            return [2 * array for array in super().getdata()]

    x, _ = next(iter(DataIterLoader(Doubled(loader_of(4, 4)))))
    assert x.asnumpy()[:, 0].tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("last_batch", ["auto", "pad", "keep"])
def test_predict_returns_each_row_once(last_batch):
    it = adapter(last_batch=last_batch)
    module = fitted(it)
    expected = module.predict(mx.io.NDArrayIter(*classes(22), 22)).asnumpy()
    np.testing.assert_allclose(module.predict(it).asnumpy(), expected, atol=1e-6)
    streamed = [outputs[0].asnumpy() for outputs, _, _ in module.iter_predict(it)]
    np.testing.assert_allclose(np.concatenate(streamed), expected, atol=1e-6)


def test_score_counts_a_kept_tail_exactly():
    it, metric = adapter(last_batch="keep"), mx.metric.Accuracy()
    module = fitted(it)
    module.score(it, metric)
    right = module.predict(it).asnumpy().argmax(1) == classes(22)[1]
    assert (metric.num_inst, metric.sum_metric) == (22, right.sum())


def test_calls_work_in_any_order_and_on_one_iterator_for_both_roles():
    it, steps = adapter(), []
    module = fitted(it)
    for num_batch in None, 1, 2:
        module.score(it, "acc", num_batch)
        fitted(it, 2, module, eval_data=it, batch_end_callback=lambda p: steps.append(p.nbatch))
    assert steps == [0, 1, 2] * 6


@pytest.mark.parametrize("kind", [mx.mod.Module, Module])
@pytest.mark.parametrize("num_batch", [None, 1])
def test_a_callback_that_scores_the_training_data_cannot_cut_an_epoch(kind, num_batch):
    it, module = adapter(), kind(mlp())

    def score(*_):
        module.score(it, "acc", num_batch)

    steps = []
    module.fit(it, batch_end_callback=steps.append, epoch_end_callback=score, num_epoch=2)
    assert [step.nbatch for step in steps] == [0, 1, 2] * 2
    with pytest.raises(RuntimeError, match="iterator of its own"):
        module.fit(it, batch_end_callback=score, num_epoch=1, force_init=True)


def test_a_loop_goes_on_from_a_partly_read_pass():
    it = adapter()
    module = fitted(it)
    next(iter(it))
    assert len(module.predict(it, reset=False)) == 14


def test_one_loader_serves_two_adapters():
    loader = DataLoader(Rows(10), 4, num_workers=1)
    pairs = list(zip(DataLoaderIter(loader), DataLoaderIter(loader)))
    assert [rows_of(side) for side in zip(*pairs)] == [list(range(10))] * 2
    assert rows_of(loader) == list(range(10))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_feedforward_and_sequential_module_train_and_predict():
    x, y = classes(60)
    unsized = type("Unsized", (), {"__iter__": lambda _: zip(np.split(x, [32]), np.split(y, [32]))})
    legacy = mx.model.FeedForward(
        mlp(), num_epoch=40, learning_rate=1, initializer=mx.init.Xavier()
    )
    legacy.fit(
        adapter(60, 32, last_batch="pad"), eval_data=DataLoaderIter(unsized(), last_batch="pad")
    )
    assert (legacy.predict(adapter(60, 32)).argmax(1) == y).mean() > 0.7

    first = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=6, name="first")
    chain = mx.mod.SequentialModule().add(mx.mod.Module(first, label_names=None))
    chain.add(mx.mod.Module(mlp()), take_labels=True, auto_wiring=True)
    fitted(adapter(60, 32, last_batch="pad"), 40, chain, initializer=mx.init.Xavier())
    assert (chain.predict(adapter(60, 32)).asnumpy().argmax(1) == y).mean() > 0.7


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_stock_wrappers_take_it():
    resized = mx.io.ResizeIter(DataLoaderIter(loader_of(10, 4)), 5)
    assert rows_of(resized) == [*range(10), *range(7)]
    padded = [adapter(last_batch="pad") for _ in range(2)]
    assert weights(fitted(mx.io.PrefetchingIter(padded[0]))) == weights(fitted(padded[1]))


def test_a_set_smaller_than_a_batch_is_padded_unless_the_size_means_everything():
    x, y = classes(22)
    module = fitted(adapter())
    assert module.predict(DataLoaderIter(DataLoader(x[:5], 8), label_name=None)).shape == (5, 3)
    everything = DataLoaderIter(DataLoader(ArrayDataset(x, y), 10**9))
    assert (everything.batch_size, next(everything).pad) == (22, 0)


def test_layout_reaches_a_source_that_cuts_rows():
    x = np.arange(24, dtype="float32").reshape(6, 4)

    class TimeMajor(mx.io.DataIter):
        provide_data = (("words", (6, 4)),)

        def __iter__(self):
            return (mx.io.DataBatch([mx.nd.array(x)], pad=pad) for pad in (0, 1))

    for source, options in (TimeMajor(), {}), ([x, x], {"num_samples": 7}):
        loader = DataIterLoader(source, layout="TN", **options)
        assert [batch.asnumpy().tolist() for batch in loader] == [x.tolist(), x[:, :3].tolist()]
        names = {"data": "words"} if not options else "data"
        it = DataLoaderIter(source, names, None, layout={"data": "TN"}, last_batch="pad", **options)
        assert [(batch.data[0].shape, batch.pad) for batch in it] == [((6, 4), 0), ((6, 4), 1)]


@given(st.integers(1, 60), st.integers(1, 12))
def test_discard_over_an_epoch_sampler_gives_full_batches(batches, size):
    rows = size + batches
    loader = DataLoader(ArrayDataset(*table(rows)), batch_sampler=EpochSampler(rows, size))
    it = DataLoaderIter(loader, last_batch="discard")
    assert batches_of(it) == cut(range(rows - rows % size), size)
    assert len(it) == rows // size


def test_a_generators_first_batch_is_served():
    it = DataLoaderIter(batch for batch in loader_of(10, 4))
    it.reset()
    assert ids_of(it.peek()) == [0, 1, 2, 3]
    assert rows_of(it) == list(range(10))
    it.reset()  # fit() does this after its last epoch too.


A, B, Y = table(4)[0], table(4)[0] + 10, table(4)[1] + 20


@pytest.mark.parametrize(
    ("batch", "data_name", "label_name", "data", "labels"),
    [
        (A, "a", None, [A], []),
        ((A, B, Y), ["a", "b"], "y", [A, B], [Y]),
        ([(A, B), [Y, (Y,)]], ["a", "b"], ["y", "z"], [A, B], [Y, Y]),
        ((A, Y.tolist()), "a", "y", [A], [Y]),
        ((A.tolist(), Y), "a", "y", [A], [Y]),
        (Pair(A, Y), "data", "softmax_label", [A], [Y]),
        (Pair(A, B), ["target", "image"], None, [B, A], []),
        ({"y": Y, "id": list("wxyz"), "b": B, "a": A}, ["a", "b"], "y", [A, B], [Y]),
        ({"x": A, "t": Y}, {"data": "x"}, {"label": "t"}, [A], [Y]),
        (({"b": B, "a": A}, Y), ["a", "b"], "y", [A, B], [Y]),
        ((Y, A, B), {"data": 1}, {"label": 0}, [A], [Y]),
    ],
)
def test_batch_forms(batch, data_name, label_name, data, labels):
    given = next(DataLoaderIter([batch], data_name, label_name))
    assert [array.asnumpy().tolist() for array in given.data] == [a.tolist() for a in data]
    assert [array.asnumpy().tolist() for array in given.label] == [a.tolist() for a in labels]


def test_dicts_in_another_order_never_swap_inputs():
    batches = DataLoaderIter([{"a": A, "b": B}, {"b": B, "a": A}], ["a", "b"], None)
    assert [batch.data[1].asnumpy().tolist() for batch in batches] == [B.tolist()] * 2


@pytest.mark.parametrize(
    "kind", [mx.nd.array, mx.np.array, np.asfortranarray, lambda a: a.astype(">f8")]
)
@pytest.mark.parametrize("dtype", ["float64", "int64", "uint8"])
def test_usual_arrays_and_types_just_train(kind, dtype):
    x, y = classes(22)
    x = np.abs(x * 3).round()
    batches = [(kind(x[rows].astype(dtype)), y[rows]) for rows in cut(range(22), 8)]
    expected = weights(fitted(DataLoaderIter(DataLoader(ArrayDataset(x.astype("f4"), y), 8))))
    assert weights(fitted(DataLoaderIter(batches))) == expected


def test_module_gets_legacy_arrays_in_np_mode(np_mode):
    batch = next(DataLoaderIter(DataLoader(ArrayDataset(*map(mx.np.array, table(8))), 4)))
    assert {type(array) for array in batch.data + batch.label} == {mx.nd.NDArray}
    assert batch.label[0].shape == (4,)


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, lambda a: mx.nd.array(a).tostype("csr")])
def test_csr_stays_sparse_and_is_padded(kind):
    x, y = classes(22)
    x[np.abs(x) < 0.7] = 0
    x[8:16] = 0
    it = DataLoaderIter([(kind(x[rows]), y[rows]) for rows in cut(range(22), 8)], last_batch="pad")
    assert {batch.data[0].stype for batch in it} == {"csr"}
    scores = mx.sym.sparse.dot(
        mx.sym.var("data", stype="csr"), mx.sym.var("w_weight", shape=(5, 3))
    )
    module = fitted(it, module=mx.mod.Module(mx.sym.SoftmaxOutput(scores, name="softmax")))
    expected = (x @ module.get_params()[0]["w_weight"].asnumpy()).argmax(1)
    assert module.predict(it).asnumpy().argmax(1).tolist() == expected.tolist()


def test_dtype_by_name_and_the_sources_own():
    batch = (np.array([[2**24 + 1]]), np.array([[7]], "uint16"), np.array([1], "uint8"))

    def types(dtype):
        it = DataLoaderIter([batch], ["id", "b"], "y", dtype)
        given = next(it)
        assert given.data[0].asnumpy().item() == 2**24 + 1
        found = [np.dtype(array.dtype) for array in given.data + given.label]
        assert found == [desc.dtype for desc in it.provide_data + it.provide_label]
        return found

    assert types({"id": "int64"}) == ["int64", "float32", "float32"]
    assert types(None) == ["int64", "int32", "uint8"]


def test_time_major_batches_are_padded_and_split_along_their_batch_axis():
    x = np.arange(60, dtype="float32").reshape(5, 6, 2)
    source = [(x[:, :4], x[:, :4, 0], x[0, :4, 0]), (x[:, 4:], x[:, 4:, 0], x[0, 4:, 0])]
    it = DataLoaderIter(source, "data", ["steps", "last"], layout="TNC")
    assert [desc.layout for desc in it.provide_data + it.provide_label] == ["TNC", "TNC", "N"]
    total = (
        mx.sym.var("data").sum(axis=(0, 2)) + mx.sym.var("steps").sum(axis=0) + mx.sym.var("last")
    )
    module = mx.mod.Module(total, label_names=["steps", "last"], context=[mx.cpu(0), mx.cpu(1)])
    module.bind(it.provide_data, it.provide_label, for_training=False)
    module.init_params()
    expected = x.sum((0, 2)) + x[..., 0].sum(0) + x[0, :, 0]
    assert module.predict(it).asnumpy().tolist() == expected.tolist()


def test_shapes_may_vary_between_batches():
    source = [np.ones((rows, width)) for rows, width in [(4, 3), (2, 7), (6, 2), (1, 5)]]
    it = DataLoaderIter(source, label_name=None)
    module = mx.mod.Module(mx.sym.var("data").sum(axis=1), label_names=None)
    module.bind(it.provide_data, for_training=False)
    module.init_params()
    assert module.predict(it).asnumpy().tolist() == [3] * 4 + [7] * 2 + [2] * 6 + [5]


def test_discard_drops_only_the_last_batch():
    x, y = table(9)
    source = [(x[rows], y[rows]) for rows in ([0, 1, 2], [3], [], [4, 5, 6], [7, 8])]
    assert rows_of(DataLoaderIter(source, last_batch="discard")) == list(range(7))


@pytest.mark.parametrize("prefetch", [0, 3])
@pytest.mark.parametrize("make", [np.zeros, mx.nd.zeros])
@pytest.mark.parametrize("adapt", [DataLoaderIter, DataIterLoader])
def test_a_refilled_buffer_never_changes_a_kept_batch(adapt, make, prefetch):
    x, y = make((2, 3), dtype="float32"), make((2,), dtype="float32")

    def refill(samples):
        x[:], y[:] = map(np.stack, zip(*samples))
        return x, y

    loader = DataLoader(Rows(20), 2, batchify_fn=refill)
    for source in loader, iter(loader):
        assert rows_of(adapt(source, prefetch=prefetch)) == list(range(20))


@given(
    st.integers(1, 20), st.integers(1, 6), st.integers(1, 9), st.sampled_from([0, 2]), st.booleans()
)
def test_num_batches_goes_on_where_it_stopped(rows, size, count, prefetch, as_loader):
    adapt = DataIterLoader if as_loader else DataLoaderIter
    with adapt(
        loader_of(rows, size), num_batches=count, prefetch=prefetch, last_batch="keep"
    ) as it:
        passes = [batches_of(it) for _ in range(4)]
        assert len(it) == count
    assert passes == cut((cut(range(rows), size) * 4 * count)[: 4 * count], count)


@pytest.mark.parametrize("options", [{}, {"num_batches": 3}])
@pytest.mark.parametrize("adapt", [DataLoaderIter, DataIterLoader])
def test_peeking_in_a_loop_changes_nothing(adapt, options):
    it = adapt(loader_of(12, 4), **options)
    for _ in range(2):
        pairs = [(ids_of(batch)[0], ids_of(it.peek())[0]) for batch, _ in zip(it, range(9))]
        assert pairs == [(0, 4), (4, 8), (8, 0)]


def test_the_first_batchs_type_holds_for_the_rest():
    it = DataLoaderIter([np.array([1]), np.array([1.5])], label_name=None, dtype=None)
    with pytest.raises(ValueError, match=r"holds 1\.5, which int64 would change"):
        list(it)


@pytest.mark.parametrize("label_shape", [(), (1,)])
def test_a_batchify_fn_may_change_the_rows_of_a_pair(label_shape):
    def frames(clips):
        x = np.repeat(clips, 3, 0)
        return [x, x[:, 0].reshape(-1, *label_shape)]

    it = DataLoaderIter(DataLoader(table(6)[0], 4, batchify_fn=frames))
    assert rows_of(it) == np.arange(6).repeat(3).tolist()


def test_a_named_pair_of_sequences_and_lengths_is_two_fields():
    batch = {"words": (np.ones((2, 5)), np.array([5, 3])), "label": np.zeros(2)}
    it = DataLoaderIter([batch], {"data": "words.0", "length": "words.1"}, "label")
    assert [array.shape for array in next(it).data] == [(2, 5), (2,)]
