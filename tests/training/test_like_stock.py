"""The same user code gives the same weights, outputs, metrics and calls on stock and on ours."""

import functools
import gc
import pickle
import subprocess
import sys
import time

import legacy_programs
import numpy as np
import pytest
from device_support import S, assert_close, classifier, devices, fit, loader, mx, slice_sizes, table
from legacy_programs import (
    PROGRAMS,
    STOCK,
    Logged,
    language_model,
    outcome,
    plain,
    ready,
    scores,
    train,
    watched,
)
from support import run

import mxbridge

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def ours(**keywords):
    def subclass(kind):
        return type(
            kind.__name__, (kind,), {"__init__": functools.partialmethod(kind.__init__, **keywords)}
        )

    return type(STOCK)(subclass(mxbridge.Module), subclass(mxbridge.BucketingModule))


def assert_alike(found, expected):
    if isinstance(expected, list):
        assert len(found) == len(expected)
        for pair in zip(found, expected):
            assert_alike(*pair)
    elif isinstance(expected, (float, np.ndarray, np.floating)):
        assert_close(found, expected)
    else:
        assert found == expected


def assert_as_stock(program, count, **keywords):
    assert_same_outcome(outcome(program, ours(**keywords), count), outcome(program, STOCK, count))


def assert_same_outcome(our_outcome, their_outcome):
    (found, calls), (expected, their_calls) = our_outcome, their_outcome
    assert_alike(found, expected)
    assert calls == their_calls


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(
    ("count", "keywords"),
    [
        (1, {}),
        (2, {}),
        (2, {"micro_batch": 3, "recompute": True}),
    ],
    ids=["one", "two", "sliced"],
)
def test_a_legacy_program_gives_stocks_results(name, count, keywords):
    assert_as_stock(PROGRAMS[name], count, **keywords)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["gan", "bucketed_lstm", "detector", "miner", "sparse_weights", "changing_shapes"]
)
def test_a_memory_limit_changes_none_of_them(name):
    assert_as_stock(PROGRAMS[name], 2, memory_limit="1MiB", micro_batch=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "said"), [("--micro-batch=3", "in slices of 3"), ("--memory-limit=1G", "at once")]
)
def test_the_legacy_programs_give_stocks_results_under_the_launcher(tmp_path, flag, said):
    launcher = [sys.executable, "-m", "mxbridge", flag]
    command = [*launcher, legacy_programs.__file__, tmp_path / "found"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and said in done.stderr, done.stderr
    found = pickle.loads((tmp_path / "found").read_bytes())
    for name, program in PROGRAMS.items():
        assert_same_outcome(found[name], outcome(program, STOCK, 2))


def test_the_loops_call_the_module_as_stocks_do_and_show_their_variables():
    def program(mod, ctx, calls):
        def noted(name):
            def method(self, *args, **kwargs):
                calls.append([name, len(args), sorted(kwargs)])
                return getattr(mod.Module, name)(self, *args, **kwargs)

            return method

        def show(param):
            seen.append([param.nbatch, *(param.locals.get(name) for name in plain_names)])
            seen.append([name for name in other_names if name in param.locals])

        plain_names, seen = ["epoch", "nbatch", "end_of_batch", "actual_num_batch"], []
        other_names = ["self", "train_data", "eval_data", "data_iter", "data_batch", "tic"]
        other_names += ["next_data_batch", "eval_batch", "eval_metric", "arg_params", "monitor"]
        methods = ["bind", "init_params", "init_optimizer", "forward_backward", "forward", "score"]
        methods += ["backward", "update", "update_metric", "prepare", "get_params", "set_params"]
        module = type("Noted", (mod.Module,), {name: noted(name) for name in methods})(classifier())
        callbacks = {f"{when}_end_callback": show for when in ("batch", "eval", "eval_batch")}
        train(module, Logged("train", calls), eval_data=Logged("val", calls), **callbacks)
        return seen

    assert_as_stock(program, 1)


@pytest.mark.parametrize("layout", [None, "TNC"])
def test_time_major_outputs_are_joined_as_in_stock(layout):
    def program(mod, ctx, calls):
        with mx.AttrScope(**{"__layout__": layout} if layout else {}):
            symbol = S.tanh(S.var("data"), name="tanh")
        module = mod.Module(symbol, label_names=None, context=ctx)
        module.bind([mx.io.DataDesc("data", (3, 8, 4), layout="TNC")], for_training=False)
        module.init_params()
        module.forward(mx.io.DataBatch([mx.nd.array(table(3, (8, 4))[0])]))
        return module.get_outputs()

    assert_as_stock(program, 2, micro_batch=3)


@pytest.mark.parametrize("count", [1, 3])
def test_monitors_and_hooks_see_the_executors_that_run(count):
    assert_as_stock(watched, count)


def test_a_hook_sees_every_slice():
    module, rows = fit(classifier(), [table(8)], None, 1, micro_batch=3), []

    def hook(name, handle):
        if name == b"fc2_output":
            rows.append(mx.nd.NDArray(mx.base.NDArrayHandle(handle), writable=False).shape[0])

    module._exec_group.execs[0].set_monitor_callback(hook)
    module.predict([table(8)])
    assert rows == [3, 3, 2]


def test_a_shuffled_iterator_draws_stocks_orders():
    def program(mod, ctx, calls):
        return train(
            mod.Module(classifier(), context=ctx), mx.io.NDArrayIter(*table(24), 8, shuffle=True)
        )

    assert_as_stock(program, 2)


@pytest.mark.parametrize("scored_first", [False, True])
def test_a_users_iterator_that_shuffles_in_reset_draws_stocks_orders(scored_first):
    class Shuffling(Logged):
        def reset(self):
            super().reset()
            order = np.random.permutation(len(self.x))
            self.x, self.y = self.x[order], self.y[order]

    def program(mod, ctx, calls):
        module, data = mod.Module(classifier(), context=ctx), Shuffling("train", calls)
        if scored_first:
            scorer = mod.Module(classifier())
            train(scorer, Logged("other", []))
            scorer.score(data, "acc")
            data.reset()
        return train(module, data)

    assert_as_stock(program, 1)


def test_checkpoints_add_no_reset_and_no_read(tmp_path):
    def calls_of(kind, **options):
        calls = []
        train(kind(classifier()), Logged("train", calls), eval_data=Logged("val", calls), **options)
        return calls

    assert calls_of(mxbridge.Module, checkpoint=tmp_path, checkpoint_every=2) == calls_of(STOCK[0])


@pytest.mark.parametrize("scored", [1, None])
def test_fit_starts_again_after_a_score_and_refuses_one_in_mid_epoch(scored):
    module, source, steps = fit(classifier(), [table(8)], None), Logged("train", []), []
    module.score(source, "acc", num_batch=scored)
    module.fit(source, num_epoch=1, batch_end_callback=steps.append)
    assert len(steps) == 3
    with pytest.raises(RuntimeError, match="read by something else"):
        module.fit(source, num_epoch=1, batch_end_callback=lambda _: module.score(source, "acc"))


def test_sparse_weights_reach_every_device_without_a_row_function():
    weight = S.var("w_weight", stype="row_sparse", shape=(4, 2))
    symbol = S.MakeLoss(S.square(S.sparse.dot(S.var("data", stype="csr"), weight)))
    rows, options = [mx.nd.array(table(8)[0]).tostype("csr")] * 5, {"initializer": mx.init.One()}
    one, two = (fit(symbol, rows, None, 1, options, context=devices("cpu", n)) for n in (1, 2))
    assert_close(one.get_params()[0]["w_weight"], two.get_params()[0]["w_weight"])


@pytest.mark.parametrize("allow_missing", [False, True])
@pytest.mark.parametrize("stype", ["default", "row_sparse"])
def test_weights_that_are_set_between_updates_stay_set(stype, allow_missing):
    weight = S.var("w_weight", stype=stype, shape=(5, 2))
    symbol = S.MakeLoss(S.sparse.Embedding(S.var("data"), weight, 5, 2, sparse_grad=True))
    module = mxbridge.Module(symbol, context=devices("cpu", 2))
    module.bind([("data", (4,))])
    module.init_params(mx.init.One())
    module.init_optimizer(optimizer_params={"learning_rate": 1, "rescale_grad": 1})
    for _ in range(2):
        sevens = {"w_weight": mx.nd.full((5, 2), 7).tostype(stype)}
        module.set_params(sevens, {}, allow_missing=allow_missing)
        module.forward_backward(mx.io.DataBatch([mx.nd.arange(4)]))
        module.update()
        assert module.get_params()[0]["w_weight"].asnumpy()[:, 0].tolist() == [6, 6, 6, 6, 7]


def mean_error(label, prediction):
    return float(np.abs(label.ravel() - prediction.ravel()).mean())


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("source", [loader, mx.io.NDArrayIter])
def test_a_metric_that_averages_by_batch_weighs_each_row_alike(count, source):
    x, y = table(101)
    line = S.LinearRegressionOutput(S.FullyConnected(S.var("data"), num_hidden=1), name="softmax")
    module = fit(
        line, [(x[:50], y[:50])], None, 1, {"eval_metric": "mse"}, context=devices("cpu", count)
    )
    y[-1] = 100
    errors = module.predict(x).asnumpy().ravel() - y
    found = module.score(source(x, y, 50), ["mse", "mae", mean_error])
    assert_close([value for _, value in found], [(errors**2).mean(), *[np.abs(errors).mean()] * 2])


@pytest.mark.parametrize(("count", "last"), [(1, 1), (1, 2), (4, 4), (4, 8), (4, 1)])
def test_a_short_last_batch_leaves_the_moving_variance_as_good_as_stocks(count, last):
    x, y = table(20 * 128 + last, (16,))
    symbol = S.SoftmaxOutput(scores(S.BatchNorm(S.var("data"), name="bn")), name="softmax")
    modules = [
        kind(symbol, context=devices("cpu", count)) for kind in (mxbridge.Module, mx.mod.Module)
    ]
    found, stock = (
        train(each, mx.io.NDArrayIter(x, y, 128), num_epoch=1)[1]["bn_moving_var"]
        for each in modules
    )
    assert abs(found.mean().asscalar() / stock.mean().asscalar() - 1) < 0.015


@pytest.mark.parametrize("count", [1, 4])
def test_buckets_from_a_loader_train_each_row_once(count):
    lengths = [2] * 7 + [5] * 9
    samples = [(words := np.random.randint(1, 9, n).astype("f4"), words[::-1]) for n in lengths]
    sampler = mxbridge.BucketSampler(lengths, 6, buckets=[2, 5])
    source = mx.gluon.data.DataLoader(mx.gluon.data.SimpleDataset(samples), batch_sampler=sampler)
    keywords = {"context": devices("cpu", count), "micro_batch": 2, "loss_scope": "batch"}
    results = []
    for kind, options in (mx.mod.BucketingModule, {}), (mxbridge.BucketingModule, keywords):
        mx.random.seed(0)
        module, metric = kind(language_model, 5, **options), mx.metric.Perplexity(0)
        batches = source if options else mxbridge.DataLoaderIter(source, last_batch="keep")
        results.append(
            plain([train(module, batches, eval_metric=metric), module.score(batches, metric)])
        )
        assert metric.num_inst == sum(lengths)
    assert_alike(*results)


def test_a_bucketing_checkpoint_loads_with_the_keywords(tmp_path):
    sentences = [[1, 2, 3]] * 4 + [[4, 5]] * 4
    source = mx.rnn.BucketSentenceIter(sentences, 4, buckets=[2, 3], invalid_label=0)
    stock = mx.mod.BucketingModule(language_model, 3)
    train(stock, source, eval_metric="loss")
    stock.save_checkpoint(str(tmp_path / "lm"), 1)
    module = mxbridge.BucketingModule.load(
        str(tmp_path / "lm"), 1, language_model, 3, micro_batch=1
    )
    module.bind(source.provide_data, source.provide_label, for_training=False)
    scored = [each.score(source, mx.metric.Perplexity(0))[0][1] for each in (module, stock)]
    assert_close(*scored)
    assert slice_sizes(module) == {1}


SYNCHRONIZED = """
import os, numpy as np, mxnet as mx
net = mx.sym.Convolution(mx.sym.var("data"), kernel=(1, 1), num_filter=3, name="first")
net = mx.sym.contrib.SyncBatchNorm(net, ndev=2, key="bn", name="bn")
net = mx.sym.FullyConnected(net, num_hidden=2, name="fc")
net = mx.sym.SoftmaxOutput(net, name="softmax", normalization="valid", use_ignore=True)
x, y = np.random.RandomState(0).rand(17, 3, 2, 2), np.arange(17) % 2
y[5:8] = -1  # The devices' counts differ.

def weights(kind, rows, **options):
    mx.random.seed(0)
    module = kind(net, context=[mx.cpu(0), mx.cpu(1)], **options)
    module.fit(mx.io.NDArrayIter(x[:rows], y[:rows], 8), num_epoch=2)
    return module.get_params()[0]["first_weight"].asnumpy()

if "MXNET_CPU_WORKER_NTHREADS" in os.environ:
    for options in {}, {"micro_batch": 3}:
        ours = weights(mxbridge.Module, 16, **options)
        np.testing.assert_allclose(ours, weights(mx.mod.Module, 16), atol=1e-6)
for options in [{}, {"micro_batch": 3}] * 10:
    assert np.isfinite(weights(mxbridge.Module, 17, **options)).all()
"""


@pytest.mark.slow
@pytest.mark.parametrize("threads", [None, "4"])
def test_sync_batch_norm_gives_stocks_weights_and_never_leaves_a_device_waiting(
    tmp_path, monkeypatch, threads
):
    # With one thread for each context, stock itself may wait for a copy for ever.
    if threads:
        monkeypatch.setenv("MXNET_CPU_WORKER_NTHREADS", threads)
    done = run(tmp_path, SYNCHRONIZED)
    assert done.returncode == 0, done.stderr


def test_a_short_last_batch_moves_the_statistics_alike_in_every_run():
    symbol = S.SoftmaxOutput(scores(S.BatchNorm(S.var("data"), name="bn")), name="softmax")
    x, y = table(10)
    runs = [fit(symbol, mx.io.NDArrayIter(x, y, 8), None, 1) for _ in range(10)]
    # Two rows have one degree of freedom, where eight have seven.
    expected = 0.1 * x[:8].mean(axis=0)
    expected += 0.1 / 7 * (x[8:].mean(axis=0) - expected)
    for module in runs:
        assert_close(module.get_params()[1]["bn_moving_mean"], expected)


def test_after_slices_the_executors_show_their_whole_share():
    def program(mod, ctx, calls):
        module, source = mod.Module(classifier(), context=ctx), Logged("data", calls)
        ready(module, source.provide_data, source.provide_label, inputs_need_grad=True)
        found = [module.get_outputs()[0].shape]
        module.forward(source.next())
        found += plain([each.outputs for each in module._exec_group.execs])
        module.backward()
        return found, [each.grad_dict["data"] for each in module._exec_group.execs]

    assert_as_stock(program, 2, micro_batch=3)


def test_an_unbound_module_can_be_pickled():
    module = pickle.loads(pickle.dumps(mxbridge.Module(classifier(), logger=None, micro_batch=2)))
    module.bind([("data", (8, 4))], [("softmax_label", (8,))])
    module.init_params()
    module.forward(mx.io.DataBatch([mx.nd.zeros((8, 4))]), is_train=False)
    assert slice_sizes(module) == {2}


def test_buckets_may_have_their_own_labels_and_batch_sizes():
    def task(key):
        logits = scores(S.var("data").reshape((key, 4)))
        return S.SoftmaxOutput(logits, S.var(f"label{key}")), ["data"], [f"label{key}"]

    def program(mod, ctx, calls):
        module = ready(mod.BucketingModule(task, 8), [("data", (8, 4))], [("label8", (8,))])
        for key in 8, 3, 8, 3:
            descs = [("data", (key, 4))], [(f"label{key}", (key,))]
            x, y = map(mx.nd.array, table(key))
            module.forward_backward(mx.io.DataBatch([x], [y], 0, None, key, *descs))
            module.update()
        return module.get_params()

    assert_as_stock(program, 1)


def test_backward_after_a_prediction_pass_does_not_drop_out():
    def program(mod, ctx, calls):
        symbol = S.SoftmaxOutput(scores(S.LayerNorm(S.Dropout(S.var("data")))), name="softmax")
        module, source = mod.Module(symbol, context=ctx), Logged("data", calls)
        ready(module, source.provide_data, source.provide_label, inputs_need_grad=True)
        module.forward(source.next(), is_train=False)
        module.backward()
        return module._exec_group.grad_arrays[-1]

    assert_as_stock(program, 1, micro_batch=3)


@pytest.mark.parametrize("keywords", [{}, {"memory_limit": "10MiB"}])
def test_a_subclass_may_choose_its_devices_late_and_run_the_executors_itself(keywords):
    def program(mod, ctx, calls):
        module, source = mod.Module(classifier()), Logged("data", calls)
        module._context, module._work_load_list = ctx, [1] * len(ctx)
        ready(module, source.provide_data, source.provide_label)
        for executor in module._exec_group.execs:
            executor.forward(True, data=mx.nd.ones((4, 4)), softmax_label=mx.nd.ones(4))
        module.backward()
        module.update()
        return module.get_params()

    assert_as_stock(program, 2, **keywords)


def test_a_subclass_may_bind_stocks_own_group():
    def program(mod, ctx, calls):
        kind = type("Own", (mod.Module,), {"bind": mx.mod.Module.bind})
        module = kind(classifier(), context=ctx)
        return train(module, Logged("own", [])), module.predict(Logged("own", []))

    assert_as_stock(program, 2)


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_a_module_that_is_dropped_waits_for_its_kvstore(in_a_cycle):
    done = []

    @mx.operator.register("slow")
    class Slow(mx.operator.CustomOpProp):
        def create_operator(self, ctx, shapes, dtypes):
            backward = {"backward": lambda self, **_: done.append(time.sleep(0.05))}
            return type("Operator", (mx.operator.CustomOp,), backward)()

    symbol, source = S.MakeLoss(S.Custom(scores(), op_type="slow")), Logged("data", [])
    module = ready(mxbridge.Module(symbol, context=devices("cpu", 2)), source.provide_data)
    module.forward_backward(source.next())
    module.update()
    module.owner = in_a_cycle and module
    del module
    if in_a_cycle:
        gc.collect()
    assert len(done) == 2


def test_a_training_pass_without_backward_runs_on_the_weights_of_its_time():
    def program(mod, ctx, calls):
        module, source = mod.Module(classifier(), context=ctx), Logged("data", calls)
        ready(module, source.provide_data, source.provide_label).forward_backward(source.next())
        module.forward(batch := source.next())
        module.update()
        found = plain(module.get_outputs())
        module.forward(batch)
        module.init_params(mx.init.One(), force_init=True)
        found += plain(module.get_outputs())
        seen = []
        module._exec_group.execs[0].set_monitor_callback(lambda name, _: seen.append(name))
        module.forward(batch)
        module.forward(batch)
        return found, bool(seen)

    assert_as_stock(program, 1, micro_batch=3)


@pytest.mark.parametrize("count", [1, 2])
def test_gradients_that_are_clipped_through_the_executors_include_the_heads(count):
    def program(mod, ctx, calls):
        hidden = S.FullyConnected(S.var("data"), num_hidden=4, name="trunk")
        symbol = S.SoftmaxOutput(scores(S.softmax(hidden, axis=0)), name="softmax")
        module, source = mod.Module(symbol, context=ctx), Logged("data", calls)
        ready(module, source.provide_data, source.provide_label)
        for batch in source:
            module.forward(batch)
            outputs = plain([each.output_dict for each in module._exec_group.execs])
            module.backward()
            for executor in module._exec_group.execs:
                gradients = [each for each in executor.grad_arrays if each is not None]
                mx.gluon.utils.clip_global_norm(gradients, 0.1)
            module.update()
        return module.get_params(), outputs, list(executor.arg_dict), executor.arg_dict["fc2_bias"]

    assert_as_stock(program, count, micro_batch=3)


def test_labels_beyond_the_bound_ones_may_be_file_names():
    def program(mod, ctx, calls):
        module, source = mod.Module(classifier(), context=ctx), Logged("data", calls)
        batch, metric = source.next(), mx.metric.CrossEntropy()
        batch.label.append(batch.paths)
        ready(module, source.provide_data, source.provide_label).forward_backward(batch)
        module.update_metric(metric, batch.label)
        predictor = ready(mod.Module(scores(), label_names=None), source.provide_data)
        predictor.forward(mx.io.DataBatch(batch.data, [batch.paths]), is_train=False)
        return metric.get(), predictor.get_outputs()

    assert_as_stock(program, 2)


def test_a_batch_that_was_scored_does_not_scale_the_gradient():
    module, source = mxbridge.Module(classifier(), micro_batch=3), Logged("data", [])
    module.bind(source.provide_data, source.provide_label)
    module.init_params()
    module.score(Logged("val", [], size=4), "acc")
    module.init_optimizer()
    assert module._optimizer.rescale_grad == 1 / 8
