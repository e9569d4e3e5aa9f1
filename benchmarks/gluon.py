"""A Gluon loop under ``sliced``, beside the same loop in plain Gluon.

    python benchmarks/gluon.py
    make simulate ARGS=benchmarks/gluon.py

On a CPU context it measures memory and CPU time. On a simulated GPU it measures ResNet-50's memory,
which takes about 5 GiB on the host.
"""

from __future__ import annotations

import time
from typing import Callable

from memory import DEVICE, GPUS, MIB, peak, profiling, rows
from timing import race_on, speedup

import mxbridge

# isort: split
import mxnet as mx
from mxnet import autograd, gluon
from mxnet.gluon import nn


def loop(net: nn.HybridBlock, shape: tuple[int, ...], limit: int | None) -> Callable[[], None]:
    """One step of the usual loop, from the batch's copy to its metric."""
    net.initialize(mx.init.Xavier(), DEVICE)
    net.hybridize()
    if limit:
        mxbridge.sliced(net, memory_limit=limit)
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.01, "momentum": 0.9})
    cross_entropy, batch = gluon.loss.SoftmaxCELoss(), [mx.nd.array(a) for a in rows(*shape)]

    def step() -> None:
        [x], [y] = (gluon.utils.split_and_load(each, [DEVICE]) for each in batch)
        with autograd.record():
            loss = cross_entropy(net(x), y)
        loss.backward()
        trainer.step(len(x))
        loss.sum().asscalar()

    return step


def convolutional() -> nn.HybridBlock:
    net = nn.HybridSequential()
    net.add(*(nn.Conv2D(32, 3, padding=1, activation="relu") for _ in range(8)))
    net.add(nn.GlobalAvgPool2D(), nn.Dense(10))
    return net


def perceptron() -> nn.HybridBlock:
    net = nn.HybridSequential()
    net.add(*(nn.Dense(128, activation="relu") for _ in range(12)), nn.Dense(10))
    return net


def on_a_cpu(make: Callable[[], nn.HybridBlock], shape: tuple[int, ...]) -> None:
    def twice(limit: int | None) -> Callable[[], object]:
        step = loop(make(), shape, limit)
        return lambda: (step(), step())

    stock = peak(lambda: twice(None))
    limit = int(stock * MIB / 10)
    ours = peak(lambda: twice(limit))
    limits = {"stock": None, "tenth": limit, "ample": 64 << 30}
    steps = {name: loop(make(), shape, each) for name, each in limits.items()}
    [seconds] = race_on([time.process_time], steps, 7)
    print(
        f"{make.__name__}, {shape[0]} rows: {stock:.0f} MiB in stock, {ours:.1f} MiB under a tenth "
        f"of that, in {speedup(seconds, 'stock', 'tenth'):.2f} times the time (target: 1.5). "
        f"Speed under an ample limit: {speedup(seconds, 'ample', 'stock'):.2f} (target: 0.95)"
    )


def small_step() -> None:
    """The hooks cost the same for any net, so a short step shows them most."""
    steps = {
        name: loop(perceptron(), (64, 32), limit)
        for name, limit in [("stock", 0), ("ample", 64 << 30)]
    }
    [seconds] = race_on([time.process_time], steps, 300)
    print(
        f"perceptron, 64 rows, {1000 * min(seconds['stock']):.1f} ms a step. Speed under an ample "
        f"limit: {speedup(seconds, 'ample', 'stock'):.2f} (target: 0.95)"
    )


def on_a_simulated_gpu() -> None:
    from simulator import driver

    for limit in 1 << 30, None:
        step = loop(gluon.model_zoo.vision.resnet50_v1(), (128, 3, 224, 224), limit)
        for _ in range(3):
            step()
        name = "under 1 GiB" if limit else "in stock"
        print(f"ResNet-50, 128 rows, {name}: {max(driver.peaks()):.0f} MiB")


if __name__ == "__main__":
    if GPUS:
        on_a_simulated_gpu()
    else:
        with profiling():
            on_a_cpu(convolutional, (256, 3, 16, 16))
            on_a_cpu(perceptron, (16384, 32))
        small_step()
