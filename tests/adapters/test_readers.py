"""With default options, each of stock's readers counts each row once, or is refused in time."""

import mxnet as mx
import numpy as np
import pytest
import scipy.sparse
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from mxnet.gluon.data import ArrayDataset, DataLoader, SimpleDataset
from support import batches_of, classes, cut, ids_of, loader_of, mlp, rows_of, table

from mxbridge import BucketSampler, DataIterLoader, DataLoaderIter, EpochSampler, Module, merge
from mxbridge.adapters.readers import _untuned
from mxbridge.batch.shares import module_shares

pytestmark = pytest.mark.filterwarnings("ignore:Data provided by", "ignore:Parameters already")
SOURCES = {
    "loader": lambda x, y, size: DataLoader(ArrayDataset(x, y), size),
    "sampler": lambda x, y, size: DataLoader(
        ArrayDataset(x, y), batch_sampler=EpochSampler(len(x), size)
    ),
    "NDArrayIter": lambda x, y, size: mx.io.NDArrayIter(x, y, size),
    "list": lambda x, y, size: [(x[rows], y[rows]) for rows in cut(range(len(x)), size)],
}


def cpus(count):
    return list(map(mx.cpu, range(count)))


def splits(rows, devices):
    return len(module_shares(rows, [1] * devices)) == devices


@mx.optimizer.register
class Tally(mx.optimizer.Optimizer):
    """Leaves the weights alone, and adds up the steps that SGD would take."""

    total = 0

    def update(self, index, weight, grad, state):
        self.total = self.total + grad.asnumpy() * self.rescale_grad


def softmax_net(data=None):
    data = mx.sym.var("data") if data is None else data
    scores = mx.sym.FullyConnected(data, num_hidden=3, no_bias=True, name="fc")
    return mx.sym.SoftmaxOutput(scores, name="softmax")


W = np.random.RandomState(1).randn(3, 5).astype("float32")


def ready(module, it, **options):
    module.bind(it.provide_data, it.provide_label or None, **options)
    module.init_params(arg_params={"fc_weight": mx.nd.array(W)}, allow_missing=True)
    return module


def check_against_numpy(module, it, x, y, order=slice(None)):
    """Score, then fit for two epochs, then predict. The score must not change the step."""
    chances = np.exp(x @ W.T) / np.exp(x @ W.T).sum(1, keepdims=True)
    right = (chances.argmax(1) == y).mean()
    assert ready(module, it).score(it, "acc")[0][1] == pytest.approx(right)
    metric = mx.metric.Accuracy()
    module.fit(it, eval_metric=metric, optimizer="tally", num_epoch=2, kvstore=None)
    assert (metric.num_inst, metric.get()[1]) == (len(x), pytest.approx(right))
    gradient = (chances - np.eye(3)[y]).T @ x / it.batch_size
    optimizer = getattr(module, "_curr_module", module)._optimizer
    np.testing.assert_allclose(optimizer.total, 2 * gradient, atol=1e-4)
    np.testing.assert_allclose(module.predict(it).asnumpy(), chances[order], atol=1e-5)


@settings(max_examples=60, deadline=None)
@given(st.integers(1, 70), st.integers(1, 24), st.integers(1, 8), st.sampled_from(list(SOURCES)))
@example(6, 4, 4, "sampler")
@example(6, 4, 4, "loader")
@example(28, 16, 8, "loader")
def test_fit_score_and_predict_agree_with_numpy(rows, size, devices, source):
    declares = source in ("loader", "sampler")
    assume(splits(size, devices) and rows >= (devices if declares else size))
    x, y = classes(rows)
    it = DataLoaderIter(SOURCES[source](x, y, size))
    assert it.batch_size == size
    check_against_numpy(mx.mod.Module(softmax_net(), context=cpus(devices)), it, x, y)


@pytest.mark.parametrize("rows", [8, 12, 13, 21])
def test_a_set_below_one_batch_reaches_every_device(rows):
    x, y = classes(rows)
    it = DataLoaderIter(SOURCES["loader"](x, y, 32))
    check_against_numpy(mx.mod.Module(softmax_net(), context=cpus(8)), it, x, y)


def test_stock_module_takes_a_short_batch_in_numpy_mode(np_mode):
    x, y = classes(20)
    it, metric = DataLoaderIter(SOURCES["list"](x, y, 8)), mx.metric.Accuracy()
    mx.mod.Module(softmax_net()).fit(it, None, metric, initializer=mx.init.Zero(), num_epoch=2)
    assert metric.num_inst == 20


def test_the_executor_that_a_gpu_does_not_tune_works_on_the_modules_own_arrays():
    maps = mx.sym.Convolution(mx.sym.var("data"), kernel=(1,), num_filter=3, name="maps")
    module = mx.mod.Module(softmax_net(mx.sym.BatchNorm(maps)), fixed_param_names=["maps_bias"])
    module.bind([("data", (4, 2, 5))], [("softmax_label", (4,))])
    module.init_params(mx.init.Normal(1))
    (executor,), found = module._exec_group.execs, []
    executor.arg_dict["data"][:] = np.random.rand(4, 2, 5)
    executor.arg_dict["softmax_label"][:] = 1
    for each in executor, _untuned(executor):
        executor.grad_dict["maps_weight"][:] = 0
        each.forward(is_train=True)
        each.backward()
        found.append(executor.grad_dict["maps_weight"].asnumpy())
    assert found[0].any()
    np.testing.assert_allclose(*found, atol=1e-5)


def bucketed(counts, size, devices, **options):
    """Sample i is row i, spread over as many steps as its bucket is wide."""
    x, y = classes(sum(counts))
    lengths = np.repeat(np.arange(1, len(counts) + 1), counts)
    samples = [(np.tile(row / n, (n, 1)), label) for row, label, n in zip(x, y, lengths)]
    sampler = BucketSampler(lengths, size, **options)
    it = DataLoaderIter(DataLoader(SimpleDataset(samples), batch_sampler=sampler))
    net = softmax_net(mx.sym.var("data").sum(axis=1)), ["data"], ["softmax_label"]
    return mx.mod.BucketingModule(lambda _: net, len(counts), context=cpus(devices)), it, x, y


@pytest.mark.parametrize(("devices", "shuffle"), [(1, False), (4, True), (8, False), (8, True)])
def test_bucketing_module_agrees_with_numpy(devices, shuffle):
    module, it, x, y = bucketed([12, 29, 17, 14], 16, devices, shuffle=shuffle)
    sampler = it._stream.wrapped._batch_sampler
    order = np.concatenate(list(sampler.batches(3)))
    check_against_numpy(module, it, x, y, order)


def test_a_bucket_with_fewer_samples_than_devices_is_refused_before_the_first_step():
    module, it, _, _ = bucketed([40, 3], 8, 4, shuffle=True)
    with pytest.raises(ValueError, match=r"3 rows.*4 devices.*mxbridge\.Module"):
        module.fit(it, num_epoch=1)
    assert it.stats.batches == 0


@pytest.mark.parametrize(("size", "devices"), [(8, 1), (8, 3), (10, 4)])
def test_metrics_that_average_by_batch_weigh_each_row_alike(size, devices):
    x, y = table(27, 1)
    net = mx.sym.LinearRegressionOutput(mx.sym.var("data") * 2, name="softmax")
    it = DataLoaderIter(SOURCES["loader"](x, y, size))
    own = mx.metric.np(lambda label, _: label.mean(), "own")
    scores = ready(mx.mod.Module(net, context=cpus(devices)), it).score(it, ["mse", "mae", own])
    assert dict(scores) == pytest.approx({"mse": (y**2).mean(), "mae": y.mean(), "own": y.mean()})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [lambda it: it, mx.io.PrefetchingIter])
def test_a_loop_of_ones_own_before_fit_leaves_the_step_alone(wrap):
    it = DataLoaderIter(SOURCES["loader"](*classes(20), 8))
    module = ready(mx.mod.Module(softmax_net()), it)
    for batch in it:
        module.forward(batch, is_train=False)
    it.reset()
    module.fit(wrap(it), num_epoch=1)
    assert module._optimizer.rescale_grad == 1 / 8


def test_a_module_that_holds_a_stock_one_reads_as_a_loop_of_ones_own():
    class Holding(mx.mod.BaseModule):
        def __init__(self, inner):
            super().__init__()
            self._curr_module, self.binded, self.params_initialized = inner, True, True
            self.forward, self.update_metric = inner.forward, inner.update_metric

    it, metric = DataLoaderIter(SOURCES["loader"](*classes(20), 8)), mx.metric.Accuracy()
    Holding(ready(mx.mod.Module(softmax_net()), it)).score(it, metric)
    assert metric.num_inst == 20


def test_a_score_that_stops_early_leaves_the_module_as_it_was():
    it = DataLoaderIter(SOURCES["loader"](*classes(12), 8))
    module = ready(mx.mod.Module(softmax_net()), it)
    module.score(it, "acc", num_batch=1)
    module.reshape(data_shapes=[("data", (2, 5))], label_shapes=[("softmax_label", (2,))])
    assert module.output_shapes[0][1] == (2, 3)


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("bound_with_labels", [False, True])
@pytest.mark.parametrize("times", [1, 2])
def test_predict_without_labels_gives_each_rows_outputs_once(times, bound_with_labels, devices):
    x, y = classes(17)
    net = mx.sym.SoftmaxOutput(mx.sym.var("data"), name="softmax")
    labelled = DataLoaderIter(SOURCES["loader"](x, y, 8))
    it = DataLoaderIter(DataLoader(x, 8), label_name=None)
    module = mx.mod.Module(mx.sym.repeat(net, times, axis=0), context=cpus(devices))
    ready(module, labelled if bound_with_labels else it, for_training=False)
    expected = np.repeat(np.exp(x) / np.exp(x).sum(1, keepdims=True), times, 0)
    for _ in range(2):
        np.testing.assert_allclose(module.predict(it).asnumpy(), expected, atol=1e-6)


def test_predict_gives_time_major_outputs_without_filler():
    x = np.arange(40, dtype="float32").reshape(4, 10)
    it = DataLoaderIter([x[:, rows] for rows in cut(range(10), 4)], "data", None, layout="TN")
    module = ready(mx.mod.Module(mx.sym.var("data") + 1, label_names=None), it)
    parts = [outputs[0].asnumpy() for outputs in module.predict(it, merge_batches=False)]
    assert np.concatenate(parts, 1).tolist() == (x + 1).tolist()
    with pytest.raises(ValueError, match="merge_batches=False"):
        module.predict(it)


def chain():
    first = mx.mod.Module(mx.sym.var("data") * 1, label_names=None)
    last = mx.mod.Module(softmax_net())
    return mx.mod.SequentialModule().add(first).add(last, take_labels=True, auto_wiring=True)


def with_state():
    data = mx.sym.var("data") + 0 * mx.sym.var("state")
    return mx.mod.Module(softmax_net(data), state_names=["state"])


def sparse():
    scores = mx.sym.sparse.dot(
        mx.sym.var("data", stype="csr"), mx.sym.var("w_weight", shape=(5, 3))
    )
    return mx.mod.Module(mx.sym.SoftmaxOutput(scores, name="softmax"))


FIXED = {
    "written into": lambda: mx.mod.Module(softmax_net(mx.sym.var("data").reshape((8, 5)))),
    "'state' has the batch size": with_state,
    "sparse input": sparse,
    "SequentialModule": chain,
    "FeedForward": lambda: mx.model.FeedForward(mlp(), num_epoch=1),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("why", FIXED)
def test_what_takes_no_short_batch_is_refused_before_the_first_step_and_still_predicts(why):
    def adapter(rows):
        x, y = (array[:rows] for array in classes(24))
        x = scipy.sparse.csr_matrix(x) if "sparse" in why else x
        return DataLoaderIter([(x[rows], y[rows]) for rows in cut(range(rows), 8)])

    module, short = FIXED[why](), adapter(20)
    options = {} if why == "FeedForward" else {"num_epoch": 1}
    with pytest.raises(ValueError, match=rf"4 rows.*{why}.*mxbridge\.Module.*'discard'.*'pad'"):
        FIXED[why]().fit(short, **options)
    assert short.stats.batches == 0
    module.fit(adapter(24), **options)
    found, whole = (mx.nd.array(module.predict(it)).asnumpy() for it in (short, adapter(24)))
    np.testing.assert_allclose(found, whole[:20], atol=1e-6)


@pytest.mark.parametrize(("rows", "steps"), [(20, 0), (24, 3)])
def test_a_libsvm_file_is_counted_before_a_sparse_module_starts(rows, steps, tmp_path):
    (tmp_path / "x.svm").write_text("1 0:2 3:9\n" * rows)
    source = mx.io.LibSVMIter(data_libsvm=str(tmp_path / "x.svm"), data_shape=(5,), batch_size=8)
    it = DataLoaderIter(source)
    try:
        sparse().fit(it, num_epoch=1)
    except ValueError as error:
        assert "sparse input" in str(error)
    assert it.stats.batches == steps


@settings(max_examples=40)
@given(st.integers(1, 40), st.sampled_from([8, 16, 24, 32]))
def test_a_loop_of_ones_own_gets_batches_that_stock_can_split_wherever_any_cut_can(more, size):
    def counts(sizes):
        return sum(all(splits(rows, n) for rows in [size, *sizes]) for n in range(1, 9))

    it, tail = DataLoaderIter(loader_of(size + more, size)), more % size
    batches = list(it)
    assert (rows_of(batches), len(batches)) == (list(range(size + more)), len(it))
    assert {batch.pad for batch in batches} == {0}
    best = max(counts([size - lent, tail + lent]) for lent in range(size - tail + 1))
    assert not tail or counts([len(rows) for rows in batches_of(batches)]) == best


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("rows", [17, 50])
@pytest.mark.parametrize("wrap", [mx.io.PrefetchingIter, lambda it: mx.io.ResizeIter(it, len(it))])
def test_stocks_wrappers_pass_on_a_short_batch(wrap, rows):
    x, y = classes(rows)
    it = wrap(DataLoaderIter(SOURCES["loader"](x, y, 16)))
    module, metric = mx.mod.Module(softmax_net(), context=cpus(4)), mx.metric.Accuracy()
    module.fit(it, eval_metric=metric, optimizer="tally", num_epoch=2, kvstore=None)
    assert (metric.num_inst, module._optimizer.rescale_grad) == (rows, 1 / 16)


@pytest.mark.parametrize("done", [1, 2])
def test_a_position_between_two_recut_batches_serves_any_reader(done):
    it, resumed = (DataLoaderIter(loader_of(33, 16)) for _ in range(2))
    before = [row for _ in range(done) for row in ids_of(next(it))]
    resumed.load_state_dict(it.state_dict())
    net = mx.sym.SoftmaxOutput(mx.sym.var("data"), name="softmax")
    module = ready(mx.mod.Module(net), resumed)
    after = [ids_of(batch) for _, _, batch in module.iter_predict(resumed)]
    assert before + [row for batch in after for row in batch] == list(range(33))


def part(index, dataset):
    sampler = EpochSampler(len(dataset), 1, num_parts=4, part_index=index)
    return DataLoader(dataset, batch_sampler=sampler)


@pytest.mark.parametrize("wrap", [lambda it: it, merge, DataLoaderIter])
def test_a_samplers_repeats_are_filler(wrap):
    parts = [DataLoaderIter(wrap(part(index, ArrayDataset(*table(5))))) for index in range(4)]
    assert {len(list(it)) for it in parts} == {2}
    assert sorted(row for it in parts for row in rows_of(it)) == list(range(5))


def test_stock_scores_no_repeat_and_trains_on_none():
    parts = [DataLoaderIter(part(index, ArrayDataset(*classes(5)))) for index in range(4)]
    module = ready(mx.mod.Module(softmax_net()), parts[0])
    assert sum(len(list(module.iter_predict(it))) for it in parts) == 5
    for it in parts:
        with pytest.raises(ValueError, match="stock fit would count the repeats"):
            mx.mod.Module(softmax_net()).fit(it, num_epoch=1)
    with pytest.raises(ValueError, match="a Gluon loop would count the repeats"):
        DataIterLoader(part(0, np.arange(5))).peek()


@pytest.mark.parametrize("wrap", [lambda it: it, DataLoaderIter])
@pytest.mark.parametrize("options", [{}, {"micro_batch": 1}])
def test_mxbridge_module_takes_a_step_on_a_repeat_and_counts_nothing(wrap, options):
    x, y = classes(5)
    counted = predicted = total = 0
    for index in range(4):
        data, metric = wrap(part(index, ArrayDataset(x, y))), mx.metric.Accuracy()
        module, steps = Module(softmax_net(), **options), []
        start = {"arg_params": {"fc_weight": mx.nd.array(W)}, "optimizer": "tally"}
        module.fit(data, None, metric, None, steps.append, None, num_epoch=1, **start)
        assert len(steps) == 2
        counted, predicted = counted + metric.num_inst, predicted + len(module.predict(data))
        total += module._optimizer.total
    chances = np.exp(x @ W.T) / np.exp(x @ W.T).sum(1, keepdims=True)
    np.testing.assert_allclose(total, (chances - np.eye(3)[y]).T @ x, atol=1e-5)
    assert counted == predicted == 5


def test_what_stock_would_fail_on_obscurely_is_named():
    unlabelled = DataLoaderIter([np.ones((4, 5))], label_name=None)
    module = mx.mod.Module(
        mx.sym.MakeLoss(softmax_net().get_internals()["fc_output"]), ["data"], []
    )
    with pytest.raises(ValueError, match=r"fit needs labels.*mxbridge\.Module"):
        module.fit(unlabelled, num_epoch=1)
    with pytest.raises(ValueError, match="score needs labels"):
        ready(module, unlabelled).score(unlabelled, "loss")

    with pytest.raises(ValueError, match=r"12 rows over 8 devices.*batch size of 15"):
        mx.mod.Module(mlp(), context=cpus(8)).fit(DataLoaderIter([classes(12)]), num_epoch=1)

    boxes = DataLoaderIter([(np.ones((4, 5)), np.ones((4, n))) for n in (2, 3)], "a", "b")
    module = mx.mod.Module(mx.sym.var("a").sum(1) + mx.sym.var("b").sum(1), ["a"], ["b"])
    with pytest.raises(
        ValueError, match=r"'b' has shape \(4, 3\) after \(4, 2\).*mxbridge\.Module"
    ):
        ready(module, boxes).score(boxes, "loss")

    one, other = (
        DataLoaderIter([table(4, 1)[:1] * 2], names, None) for names in ([*"ab"], [*"ba"])
    )
    module = mx.mod.Module(mx.sym.var("a") - mx.sym.var("b"), ["a", "b"], None)
    with pytest.raises(ValueError, match="by position"):
        ready(module, one).predict(other)
