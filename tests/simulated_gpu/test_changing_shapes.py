"""A limit holds while a loop's rows, sizes and modes change, in Module and in Gluon alike."""

import re

import pytest
from gpu_jobs import S, gpus, mx, nn, peak
from mxnet import autograd, gluon
from simulator.job import JobFailed

import mxbridge


def network(name):
    net = nn.HybridSequential()
    if name == "convolutional":
        net.add(*(nn.Conv2D(32, 3, padding=1, activation="relu") for _ in range(3)))
        net.add(nn.GlobalAvgPool2D(), nn.Dense(10))
    elif name == "words":
        net.add(nn.Embedding(1000, 64), nn.Dense(4000, flatten=False))
    else:
        steps = gluon.rnn.LSTM(128, 2, layout="NTC", dropout=0.3 * (name == "dropping"))
        net.add(nn.Embedding(1000, 64), steps, nn.HybridLambda(lambda F, x: x.max(axis=1)))
    return net


def batch(name, rows, size):
    data = mx.nd.ones((rows, 3, size, size) if name == "convolutional" else (rows, size))
    return data, mx.nd.ones((rows, size) if name == "words" else rows)


def in_module(name, shapes, limit):
    symbol = S.SoftmaxOutput(network(name)(S.var("data")), name="softmax")
    module = mxbridge.Module(symbol, context=gpus(), memory_limit=limit << 20)
    batches = [batch(name, *shape) for shape in shapes]
    module.fit(batches, kvstore="device", initializer=mx.init.Zero(), num_epoch=1)
    return peak()


def in_gluon(name, shapes, limit):
    net, loss = network(name), gluon.loss.SoftmaxCELoss()
    net.initialize(mx.init.Zero(), gpus())
    net.hybridize()
    mxbridge.sliced(net, memory_limit=limit << 20)
    trainer = gluon.Trainer(net.collect_params(), "sgd")
    for rows, size in shapes:
        xs, ys = mxbridge.split_batch(batch(name, rows, size), gpus())
        with autograd.record():
            losses = [loss(net(x), y) for x, y in zip(xs, ys)]
        autograd.backward(losses)
        trainer.step(rows)
        for x in xs if name == "convolutional" else ():
            net(x).wait_to_read()
    return peak()


UNKIND = {"rnn_ratio": 2, "workspace_rows": 20, "workspace_ratio": 16}
SHORT = [(256, 160), (171, 160), (256, 160)]
WIDTHS = [(128, 40), (86, 40), (128, 30), (128, 20), (128, 40)]
SIDES = [(200, 32), (200, 21), (200, 32)]


@pytest.mark.parametrize(
    ("job", "name", "shapes", "limit", "count"),
    [
        pytest.param(in_module, "recurrent", SHORT, 640, 1, id="a short batch's reserve"),
        pytest.param(in_module, "recurrent", [(512, 80)], 132, 2, id="trials on the first GPU"),
        pytest.param(in_gluon, "words", WIDTHS, 400, 1, id="the loss's arrays in the pool"),
        pytest.param(in_gluon, "convolutional", SIDES, 200, 1, id="cuDNN in plain validation"),
    ],
)
def test_the_limit_holds(simulate, job, name, shapes, limit, count):
    assert simulate(job, name, shapes, limit, settings={**UNKIND, "count": count}) <= limit


def test_the_least_limit_counts_the_temporary_space_of_a_whole_stage(simulate):
    arguments, settings = (in_gluon, "dropping", [(128, 160)] * 2), {**UNKIND, "count": 1}
    with pytest.raises(JobFailed, match="is too small") as refusal:
        simulate(*arguments, 260, settings=settings)
    least = int(re.search(r"is (\d+)KiB", str(refusal.value))[1]) // 1024 + 1
    assert simulate(*arguments, least, settings=settings) <= least


class Bare(nn.HybridBlock):
    """Both kinds of convolution, and neither in one of Gluon's layers."""

    def __init__(self):
        super().__init__()
        self.weight = self.params.get("weight", shape=(64, 64, 3, 3))

    def hybrid_forward(self, F, x, weight):
        operators = (F.Convolution, F.Deconvolution)
        for op in (F.npx.convolution, F.npx.deconvolution) if mx.is_np_array() else operators:
            x = op(x, weight, kernel=(3, 3), pad=(1, 1), num_filter=64, no_bias=True)
        return x


def as_plain_gluon(hybridized, np_mode, limit):
    mx.npx.set_np(np_mode, np_mode)
    net, layer = nn.HybridSequential(), Bare()
    net.add(nn.HybridSequential())
    net[0].add(layer)
    net.initialize(mx.init.Zero(), gpus())
    (net if hybridized == "net" else net[0]).hybridize(bool(hybridized))
    mxbridge.sliced(net, memory_limit=limit << 20)
    for ctx in gpus():
        x = (mx.np if np_mode else mx.nd).zeros((64, 64, 64, 64), ctx=ctx)
        with autograd.record():
            output = net(x)
        autograd.grad(output, [layer.weight.data(ctx)])[0].wait_to_read()  # Stages refuse this.
    return peak(), [block._cached_graph[1].tojson() for block in (net, net[0]) if block._cached_op]


@pytest.mark.parametrize(
    ("hybridized", "np_mode", "autotune"),
    [("net", False, "1"), ("net", True, "0"), ("part", False, "0"), ("", True, "1")],
)
def test_plain_gluon_bounds_cudnn_and_exports_no_trace_of_that(
    simulate, hybridized, np_mode, autotune
):
    settings = {"workspace_rows": 40, "workspace_ratio": 128, "count": 2}  # That is 8 GiB.
    env = {"MXNET_CUDNN_AUTOTUNE_DEFAULT": autotune}
    most, exported = simulate(as_plain_gluon, hybridized, np_mode, 6000, settings=settings, env=env)
    assert most <= 6000
    assert len(exported) == bool(hybridized)
    assert "cudnn_tune" not in "".join(exported)
