"""Programs in the styles that people have. Each takes the module classes and gives results.

As a script, this file runs them all on two devices, and saves their outcomes.
"""

import collections
import contextlib
import logging
import pickle
import random
import sys
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest

S = mx.sym
SGD = {"learning_rate": 0.1, "momentum": 0.9}
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


class Logged(mx.io.DataIter):
    """Full batches, with a note of every call that it gets."""

    def __init__(self, name, calls, rows=24, size=8, names=("data", "softmax_label"), dtype="f4"):
        super().__init__(size)
        random = np.random.RandomState(len(name))
        self.x, self.y = (random.rand(rows, 4) * 3).astype(dtype), random.randint(3, size=rows)
        self.name, self.calls, self.names, self.at = name, calls, names, 0

    @property
    def provide_data(self):
        return [(self.names[0], (self.batch_size, 4))]

    @property
    def provide_label(self):
        return [(self.names[1], (self.batch_size,))]

    def __iter__(self):
        self.calls.append(f"{self.name}.iter")
        return self

    def reset(self):
        self.calls.append(f"{self.name}.reset")
        self.at = 0

    def next(self):
        self.calls.append(f"{self.name}.next")
        if self.at == len(self.x):
            raise StopIteration
        index = np.arange(self.at, self.at + self.batch_size)
        self.at += self.batch_size
        data, label = (
            mx.nd.array(self.x[index], dtype=self.x.dtype),
            mx.nd.array(self.y[index], dtype="int64"),
        )
        batch = mx.io.DataBatch([data], [label], pad=0, index=index)
        batch.paths = [f"{row}.jpg" for row in index]
        return batch


def scores(data=None):
    hidden = S.FullyConnected(S.var("data") if data is None else data, num_hidden=6, name="fc1")
    return S.FullyConnected(S.tanh(hidden, name="tanh"), num_hidden=3, name="fc2")


def classifier(**options):
    return S.SoftmaxOutput(scores(), name="softmax", **options)


def train(module, source, **options):
    defaults = {"initializer": mx.init.Xavier(), "optimizer_params": SGD, "num_epoch": 2}
    module.fit(source, **{**defaults, **options})
    return module.get_params()


def ready(module, data, label=None, **options):
    module.bind(data, label, **options)
    module.init_params(mx.init.Xavier())
    module.init_optimizer(optimizer_params=SGD)
    return module


@program
def classifier_with_callbacks(mod, ctx, calls):
    seen = []

    def note(param):
        batch, source = (
            param.locals.get("data_batch") or param.locals["eval_batch"],
            param.locals.get("train_data"),
        )
        seen.append([batch.paths, batch.index, source and source.at, param.eval_metric.get()])

    module, metric = mod.Module(classifier(), context=ctx), ["acc", "ce"]
    options = {"batch_end_callback": note, "eval_batch_end_callback": [note], "eval_metric": metric}
    weights = train(
        module, Logged("train", calls, dtype="u1"), eval_data=Logged("val", calls), **options
    )
    test = Logged("test", calls, names=("pixels", "class"))
    indices = [batch.index for _, _, batch in module.iter_predict(test, num_batch=2)]
    return weights, seen, indices, module.predict(test), module.score(test, "acc", num_batch=1)


@program
def gan(mod, ctx, calls):
    fake = S.tanh(S.FullyConnected(S.var("noise"), num_hidden=4, name="g"))
    verdict = S.LogisticRegressionOutput(
        S.FullyConnected(scores(), num_hidden=1, name="d"), S.var("label")
    )
    maker = ready(mod.Module(fake, ["noise"], None, context=ctx), [("noise", (8, 2))])
    judge = mod.Module(verdict, label_names=["label"], context=ctx)
    ready(judge, [("data", (8, 4))], [("label", (8,))], inputs_need_grad=True)
    label, metric = mx.nd.zeros(8), mx.metric.MSE()
    for real in Logged("real", calls):
        maker.forward(mx.io.DataBatch([mx.nd.array(np.random.randn(8, 2))]), is_train=True)
        made = maker.get_outputs()
        label[:] = 0
        judge.forward(mx.io.DataBatch(made, [label]), is_train=True)
        judge.backward()
        on_fakes = [[g.copyto(g.context) for g in each] for each in judge._exec_group.grad_arrays]
        judge.update_metric(metric, [label])
        label[:] = 1
        judge.forward(mx.io.DataBatch(real.data, [label]), is_train=True)
        judge.backward()
        for now, before in zip(judge._exec_group.grad_arrays, on_fakes):
            for gradient, other in zip(now, before):
                gradient += other
        judge.update()
        judge.forward(mx.io.DataBatch(made, [label]), is_train=True)
        judge.backward()
        maker.backward(judge.get_input_grads())
        maker.update()
    return maker.get_params(), judge.get_params(), metric.get(), maker.get_outputs()


def language_model(width):
    words = S.Embedding(S.var("data"), input_dim=9, output_dim=4, name="words")
    outputs = mx.rnn.LSTMCell(5).unroll(width, words, merge_outputs=True)[0]
    logits = S.FullyConnected(outputs.reshape((-1, 5)), num_hidden=9, name="next")
    loss = S.SoftmaxOutput(
        logits,
        S.var("softmax_label").reshape((-1,)),
        name="softmax",
        use_ignore=True,
        ignore_label=0,
        normalization="valid",
    )
    return loss, ["data"], ["softmax_label"]


@program
def bucketed_lstm(mod, ctx, calls):
    sentences = [np.random.randint(1, 9, length).tolist() for length in [2, 3, 5, 6] * 8]
    source = mx.rnn.BucketSentenceIter(sentences, 8, buckets=[3, 6], invalid_label=0)
    module = mod.BucketingModule(language_model, source.default_bucket_key, context=ctx)
    weights = train(module, source, eval_metric=mx.metric.Perplexity(0))
    return weights, module.score(source, mx.metric.Perplexity(0))


@program
def detector(mod, ctx, calls):
    features = S.relu(S.Convolution(S.var("data"), kernel=(3, 3), num_filter=4, name="body"))
    anchors = S.contrib.MultiBoxPrior(features, sizes=(0.4, 0.7))

    def per_anchor(name, width):
        return S.Convolution(features, kernel=(1, 1), num_filter=2 * width, name=name).transpose(
            (0, 2, 3, 1)
        )

    classes, boxes = (
        per_anchor("classes", 3).reshape((0, -1, 3)).transpose((0, 2, 1)),
        per_anchor("boxes", 4).flatten(),
    )
    target, mask, wanted = S.contrib.MultiBoxTarget(
        anchors, S.var("label"), classes, negative_mining_ratio=3
    )
    odds = S.SoftmaxOutput(
        classes, wanted, multi_output=True, use_ignore=True, normalization="valid"
    )
    misses = S.MakeLoss(S.smooth_l1(mask * (boxes - target), scalar=1), normalization="valid")
    found = S.MakeLoss(S.contrib.MultiBoxDetection(odds, boxes, anchors), grad_scale=0)
    symbol = S.Group([odds, misses, S.MakeLoss(wanted, grad_scale=0), found])
    corners = np.random.rand(16, 1, 2) * 0.4
    labels = np.concatenate([np.random.randint(2, size=(16, 1, 1)), corners, corners + 0.5], 2)
    source = mx.io.NDArrayIter(np.random.rand(16, 2, 5, 5), {"label": labels}, 8)
    module, metric = mod.Module(symbol, label_names=["label"], context=ctx), mx.metric.Loss()
    return train(module, source, eval_metric=metric), metric.get(), module.predict(source)[:3]


@program
def miner(mod, ctx, calls):
    module = mod.Module(classifier(), context=ctx)

    class Miner(Logged):
        def next(self):
            batch = super().next()
            module.forward(mx.io.DataBatch(batch.data, batch.label), is_train=False)
            return mx.io.DataBatch(batch.data, [module.get_outputs()[0].argmin(axis=1)], pad=0)

    return train(module, Miner("train", calls))


@program
def subclass_that_rebinds(mod, ctx, calls):
    class Growing(mod.Module):
        def forward(self, data_batch, is_train=None):
            shape = data_batch.data[0].shape
            if shape != self.data_shapes[0][1]:
                self.get_params()
                self.bind([("data", shape)], [("softmax_label", shape[:1])], force_rebind=True)
            super().forward(data_batch, is_train)

    module = Growing(classifier(), context=ctx)
    return train(module, Logged("train", calls), eval_data=Logged("val", calls, size=12))


@program
def shared_and_chained(mod, ctx, calls):
    body = mod.Module(
        S.tanh(S.FullyConnected(S.var("data"), num_hidden=4, name="body")),
        label_names=None,
        context=ctx,
    )
    top = mod.Module(classifier(normalization="batch"), context=ctx)
    chain = mx.mod.SequentialModule().add(body).add(top, take_labels=True, auto_wiring=True)
    weights, outputs = train(chain, Logged("chain", calls)), []
    for kind in mod.Module, STOCK.Module:
        reader = kind(scores(), label_names=None, context=ctx)
        reader.bind([("data", (4, 4))], for_training=False, shared_module=top)
        reader.forward(mx.io.DataBatch([mx.nd.ones((4, 4))]))
        outputs.append(reader.get_outputs()[0].asnumpy())
    return weights, outputs


@program
def accumulation(mod, ctx, calls):
    module, source = mod.Module(classifier(), context=ctx), Logged("data", calls)
    ready(module, source.provide_data, source.provide_label, inputs_need_grad=True, grad_req="add")
    for step, batch in enumerate(source):
        module.forward_backward(batch)
        if step == 1:
            module.update()
            for executor in module._exec_group.execs:
                for name in "fc1_weight", "fc1_bias", "fc2_weight", "fc2_bias":
                    executor.grad_dict[name][:] = 0
    module.update()
    return module.get_params(), module.get_input_grads()


@program
def compression(mod, ctx, calls):
    module = mod.Module(
        classifier(), context=ctx, compression_params={"type": "2bit", "threshold": 0.3}
    )
    return train(module, Logged("train", calls), kvstore="device", num_epoch=5)


@program
def sparse_weights(mod, ctx, calls):
    logits = S.sparse.dot(
        S.var("data", stype="csr"), S.var("weight", stype="row_sparse", shape=(4, 3))
    )
    module = mod.Module(S.SoftmaxOutput(logits, name="softmax"), context=ctx)
    rows = mx.nd.array(np.random.rand(16, 4) * (np.random.rand(16, 4) > 0.5)).tostype("csr")
    source = mx.io.NDArrayIter(rows, np.arange(16) % 3, 8, last_batch_handle="discard")
    pull = {
        "kvstore": mx.kv.create("local"),
        "sparse_row_id_fn": lambda batch: {"weight": mx.nd.arange(4)},
    }
    return train(module, source, **pull, initializer=mx.init.One())


@program
def device_groups(mod, ctx, calls):
    with mx.AttrScope(ctx_group="near"):
        hidden = S.FullyConnected(S.var("data"), num_hidden=4, name="near")
    with mx.AttrScope(ctx_group="far"):
        symbol = S.SoftmaxOutput(
            scores(hidden), name="softmax", normalization="valid", use_ignore=True, ignore_label=2
        )
    module = mod.Module(symbol, context=ctx, group2ctxs={"near": mx.cpu(4), "far": mx.cpu(5)})
    weights = train(module, Logged("train", calls))
    return weights, [str(each[0].context) for each in module._exec_group.param_arrays]


@program
def checkpoint_without_label_names(mod, ctx, calls):
    weights, source = (
        train(mod.Module(classifier()), Logged("train", calls))[0],
        Logged("val", calls),
    )
    module = mod.Module(classifier(), label_names=None, context=ctx)
    module.bind(source.provide_data, source.provide_label, for_training=False)
    module.set_params(weights, {}, allow_missing=True)
    return module.score(source, "ce")


@program
def changing_shapes(mod, ctx, calls):
    symbol = S.SoftmaxOutput(scores(S.mean(S.var("data"), axis=1)), name="softmax")
    module = ready(
        mod.Module(symbol, context=ctx), [("data", (8, 2, 4))], [("softmax_label", (8,))]
    )
    found = []
    for rows, width in [(8, 2), (4, 3), (12, 1), (8, 2), (4, 3)]:
        module.forward_backward(
            mx.io.DataBatch([mx.nd.array(np.random.rand(rows, width, 4))], [mx.nd.ones(rows)])
        )
        module.update()
        found.append(
            [module.get_outputs()[0].asnumpy(), module.output_shapes, module.data_shapes[0].shape]
        )
    return module.get_params(), found


@program
def factorization_machine(mod, ctx, calls):
    data = S.var("data", stype="csr")
    factors = S.var("factors", shape=(6, 2), stype="row_sparse", init=mx.init.Normal(0.3))
    alone = S.dot(S.square(data), S._internal._square_sum(factors, axis=1, keepdims=True))
    pairs = S.square(S.dot(data, factors)).sum(axis=1, keepdims=True) - alone
    module = mod.Module(S.LinearRegressionOutput(pairs, name="softmax"), context=ctx[0])
    rows = mx.nd.array(np.random.rand(16, 6) * (np.random.rand(16, 6) > 0.5)).tostype("csr")
    source = mx.io.NDArrayIter(rows, np.ones((16, 1)), 8, last_batch_handle="discard")
    return train(module, source, eval_metric="mse", optimizer="adagrad", optimizer_params={})


@program
def calibration(mod, ctx, calls):
    module, source = mod.Module(classifier(), context=ctx[0]), Logged("data", calls)
    module.bind(source.provide_data, source.provide_label, for_training=False)
    module.init_params(mx.init.Xavier())
    collect = mx.contrib.quantization._collect_layer_output_min_max
    layers = ["data", "fc1_weight", "softmax_output"]  # oneDNN renames the layers that it fuses.
    ranges, count = collect(module, source, "int8", layers)
    assert sorted(ranges) == layers
    return {name: np.array(pair) for name, pair in ranges.items()}, count


def watched(mod, ctx, calls):
    """Hooks see one run on each device, so these results hold only without slices."""
    symbol = S.SoftmaxOutput(scores(S.BatchNorm(S.var("data"), name="bn")), name="softmax")
    module, monitor, names = (
        mod.Module(symbol, context=ctx, logger=logging),
        mx.mon.Monitor(2, pattern="data|fc._(output|weight)$", sort=True),
        [],
    )
    reports, report = [], monitor.toc
    monitor.toc_print = lambda: reports.append([(*line[:2], float(line[2])) for line in report()])
    weights = train(module, Logged("train", calls, 30, 10), monitor=monitor)
    executor = module._exec_group.execs[0]
    # In 1.6, stock fails on a backward pass's inputs, and loses the hook when it reshapes.
    recent = not mx.__version__.startswith("1.6")
    executor.set_monitor_callback(lambda name, array: names.append(name), monitor_all=recent)
    module.forward_backward(Logged("once", calls, 10, 10).next())
    seen = (
        executor.outputs[0].asnumpy(),
        executor.arg_dict["data"].asnumpy(),
        executor.grad_dict["fc1_bias"].asnumpy(),
    )
    rows = 20 if recent else 10
    module.forward(mx.io.DataBatch([mx.nd.ones((rows, 4))], [mx.nd.ones(rows)]), is_train=False)
    mx.nd.waitall()
    return (
        weights,
        reports,
        seen,
        sorted(names),
        [(s.start, s.stop) for s in module._exec_group.slices],
    )


STOCK = collections.namedtuple("Classes", "Module BucketingModule")(
    mx.mod.Module, mx.mod.BucketingModule
)


@contextlib.contextmanager
def steady_stock():
    """Takes out two races of stock's Module, which would fail a comparison now and then."""
    group = mx.module.executor_group.DataParallelExecutorGroup
    stores, create, get_params = [], mx.kvstore.create, group.get_params
    with pytest.MonkeyPatch.context() as patch:
        # It frees a kvstore whose work is still queued, which can crash the process.
        patch.setattr(mx.kvstore, "create", lambda n: stores.append(create(n)) or stores[-1])
        # It reads BatchNorm's moving statistics while the last step may be writing them.
        patch.setattr(group, "get_params", lambda *a: mx.nd.waitall() or get_params(*a))
        yield
    mx.nd.waitall()


def outcome(program, classes, count):
    for generator in random, np.random, mx.random:
        generator.seed(0)
    calls = []
    with steady_stock() if classes is STOCK else contextlib.nullcontext():
        found = plain(program(classes, [mx.cpu(i) for i in range(count)], calls))
    mx.nd.waitall()
    return found, calls


def plain(value):
    if isinstance(value, dict):
        return [[key, plain(value[key])] for key in sorted(value)]
    if isinstance(value, (list, tuple)):
        return list(map(plain, value))
    return value.asnumpy() if hasattr(value, "asnumpy") else value


if __name__ == "__main__":
    outcomes = {name: outcome(program, STOCK, 2) for name, program in PROGRAMS.items()}
    Path(sys.argv[1]).write_bytes(pickle.dumps(outcomes))
