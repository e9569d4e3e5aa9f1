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
