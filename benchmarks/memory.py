"""Peak memory beside stock MXNet, as its profiler reports it, and what the saving costs in time.

    python benchmarks/memory.py

It runs on the last GPU if there is one, else on ``cpu(1)``.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import tempfile
from typing import Callable, Iterator

import numpy as np
from timing import race, speedup

import mxbridge

# isort: split
import mxnet as mx
from mxnet import gluon

MIB = 1 << 20
GPUS = [mx.gpu(i) for i in range(mx.context.num_gpus())]
# cpu(0) also holds the host's arrays.
DEVICE = GPUS[-1] if GPUS else mx.cpu(1)
DEVICES = [DEVICE, *GPUS[:-1]] if GPUS else [DEVICE] + [mx.cpu(0)] * 3
Job = Callable[[], object]


@contextlib.contextmanager
def profiling() -> Iterator[None]:
    """Set the profiler up for :func:`peak`."""
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"profile_symbolic": False, "profile_imperative": False, "profile_api": False}
        path = os.path.join(folder, "profile.json")
        mx.profiler.set_config(filename=path, profile_memory=True, aggregate_stats=True, **quiet)
        yield
        mx.profiler.dump()


def peak(make: Callable[[], Job]) -> float:
    """The most MiB that making and running a job holds on the device, beyond what was there."""

    def read() -> float:
        mx.nd.zeros(1, DEVICE)  # The profiler omits a device on which nothing happened.
        mx.nd.waitall()
        report = json.loads(mx.profiler.dumps(reset=True, format="json"))["Memory"]
        name = f"Memory: {DEVICE.device_type}/{DEVICE.device_id}"
        return report["Device Storage"][name]["Max"] * 1000 / MIB

    mx.profiler.set_state("run")
    read()
    before = read()
    make()()
    gc.collect()
    most = read()
    mx.profiler.set_state("stop")
    return most - before


def rows(count: int, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.RandomState(0)
    return random.rand(count, *shape).astype("f4"), random.randint(10, size=count).astype("f4")


def network(name: str) -> gluon.HybridBlock:
    net = gluon.nn.HybridSequential()
    if name == "dense":
        net.add(*(gluon.nn.Dense(128, activation="tanh") for _ in range(12)))
    elif name == "convolutional":
        net.add(*(gluon.nn.Conv2D(16, 3, padding=1, activation="relu") for _ in range(6)))
        net.add(gluon.nn.GlobalAvgPool2D())
    elif name == "recurrent":
        net.add(gluon.rnn.LSTM(32, 2, layout="NTC"))
    net.add(gluon.nn.Dense(10))
    return net


def module(kind: type, name: str, batch: mx.io.DataBatch, **options: object) -> mx.mod.Module:
    symbol = mx.sym.SoftmaxOutput(network(name)(mx.sym.var("data")), name="softmax")
    made = kind(symbol, context=DEVICE, **options)
    made.bind([("data", batch.data[0].shape)], [("softmax_label", batch.label[0].shape)])
    made.init_params()
    made.init_optimizer(optimizer="adam")
    return made


def training(name: str, *shape: int, steps: int = 1, **options: object) -> Callable[[bool], Job]:
    x, y = rows(*shape)
    batch = mx.io.DataBatch([mx.nd.array(x)], [mx.nd.array(y)])

    def make(ours: bool) -> Job:
        kind, extra = (mxbridge.Module, options) if ours else (mx.mod.Module, {})
        made, metric = module(kind, name, batch, **extra), mx.metric.Accuracy()

        def job() -> None:
            for _ in range(steps):
                made.forward_backward(batch)
                made.update()
                made.update_metric(metric, batch.label)

        return job

    return make


def gluon_step(ours: bool) -> Job:
    net, loss, batch = network("convolutional"), gluon.loss.SoftmaxCELoss(), rows(256, 3, 24, 24)
    net.initialize(ctx=DEVICE)
    net.hybridize()
    trainer = gluon.Trainer(net.collect_params(), "adam")
    batcher = mxbridge.MicroBatcher(net.collect_params(), DEVICE, micro_batch=16)

    def job() -> None:
        if ours:
            batcher.backward(lambda x, y: loss(net(x), y), batch)
        else:
            with mx.autograd.record():
                losses = loss(net(mx.nd.array(batch[0], DEVICE)), mx.nd.array(batch[1], DEVICE))
            losses.backward()
        trainer.step(256)

    return job


def never_waiting(ours: bool) -> Job:
    """60 steps of 4 MiB each, in a loop that reads no result."""
    x, y = rows(1024, 1024)
    source = mx.io.ResizeIter(mx.io.NDArrayIter(x, y, 1024), 60)
    net, loss = gluon.nn.HybridSequential(), gluon.loss.SoftmaxCELoss()
    net.add(gluon.nn.Dense(256, activation="relu"), gluon.nn.Dense(10))
    net.initialize(ctx=DEVICE)
    net.hybridize()
    trainer = gluon.Trainer(net.collect_params(), "sgd")
    loader = mxbridge.DataIterLoader(source, ctx=[DEVICE]) if ours else None

    def stock() -> object:
        source.reset()
        for batch in source:
            yield [gluon.utils.split_and_load(a, [DEVICE]) for a in batch.data + batch.label]

    def job() -> None:
        for data, labels in loader if ours else stock():
            with mx.autograd.record():
                losses = [loss(net(part), label) for part, label in zip(data, labels)]
            mx.autograd.backward(losses)
            trainer.step(1024)

    return job


def splitting(ours: bool) -> Job:
    x, _ = rows(1024, 4096)
    split = mxbridge.split_batch if ours else gluon.utils.split_and_load
    return lambda: [part.wait_to_read() for part in split(x, DEVICES)]


def predicting(ours: bool) -> Job:
    data = mx.io.NDArrayIter(rows(8192, 16)[0], batch_size=256)
    symbol = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2048)
    kind, limit = (mxbridge.Module, {"memory_limit": "16MiB"}) if ours else (mx.mod.Module, {})
    made = kind(symbol, label_names=None, context=DEVICE, **limit)
    made.bind(data.provide_data, for_training=False)
    made.init_params()
    return lambda: made.predict(data)


def main() -> None:
    cases = {"Loop that never waits": never_waiting}
    cases[f"16 MiB batch on {len(DEVICES)} devices"] = splitting
    cases["predict 64 MiB, limit 16 MiB"] = predicting
    for name, shape, limit in [
        ("dense", (8192, 32), 10),
        ("convolutional", (256, 3, 24, 24), 8),
        ("recurrent", (2048, 40, 8), 4),
    ]:
        cases[f"Module, {name}, limit {limit} MiB"] = training(
            name, *shape, memory_limit=limit * MIB
        )
    cases["MicroBatcher, 16 of 256 rows"] = gluon_step
    cases["Module, no limit, 64 small rows"] = training("dense", 64, 32, steps=50)

    rule = "=" * 40 + " =========" * 2 + " ===========" * 2
    print(rule, f"{'Job':40} Stock MiB  Ours MiB Peak ratio  Speed ratio", rule, sep="\n")
    with profiling():
        for title, make in cases.items():
            stock, ours = (peak(lambda: make(mine)) for mine in (False, True))  # noqa: B023
            speed = speedup(race({"stock": make(False), "ours": make(True)}, 7), "ours", "stock")
            gc.collect()
            mx.nd.waitall()
            print(f"{title:40} {stock:9.1f} {ours:9.1f} {ours / stock:11.2f} {speed:11.2f}")
    print(rule)


if __name__ == "__main__":
    main()
