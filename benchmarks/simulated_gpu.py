"""ResNet-50 on simulated GPUs: memory at the driver, and the Python thread's time in a step.

    make simulate ARGS=benchmarks/simulated_gpu.py

Kernels take no time there, so these figures say nothing of a real GPU's speed.
"""

from __future__ import annotations

import gc
import statistics
import time
import warnings
from typing import Callable

from simulator import driver

import mxbridge

# isort: split
import mxnet as mx
from mxnet import gluon

GPUS = [mx.gpu(i) for i in range(4)]
ROWS, SHAPE = 256, (3, 224, 224)
IMAGES, LABELS = mx.nd.zeros((ROWS, *SHAPE)), mx.nd.zeros(ROWS)
Job = Callable[[], object]


def resnet() -> mx.sym.Symbol:
    scores = gluon.model_zoo.vision.resnet50_v1()(mx.sym.var("data"))
    return mx.sym.SoftmaxOutput(scores, name="softmax")


def module(rows: int, ctx: list[mx.Context], **options: object) -> mxbridge.Module:
    made = mxbridge.Module(resnet(), context=ctx, **options)
    made.bind([("data", (rows, *SHAPE))], [("softmax_label", (rows,))])
    made.init_params(mx.init.Zero())
    made.init_optimizer(optimizer_params={"momentum": 0.9})
    return made


def peak(sizes: list[int], **options: object) -> float:
    """MiB at the driver for a step on each of these batch sizes."""
    gc.collect()
    mx.nd.waitall()
    GPUS[0].empty_cache()
    driver.reset_peaks()
    before, made = driver.used()[0], module(sizes[0], GPUS[:1], **options)
    for rows in sizes:
        made.forward_backward(mx.io.DataBatch([IMAGES[:rows]], [LABELS[:rows]]))
        made.update()
    mx.nd.waitall()
    return driver.peaks()[0] - before


def python_time(ours: Job, other: Job) -> float:
    """The median ratio of this thread's CPU time, over interleaved rounds."""

    def seconds(job: Job) -> float:
        start = time.thread_time()
        job()
        spent = time.thread_time() - start
        mx.nd.waitall()
        return spent

    return statistics.median([seconds(ours) / seconds(other) for _ in range(17)][2:])


def sliced(micro_batch: int) -> Job:
    made = module(ROWS, GPUS, micro_batch=micro_batch)
    return lambda: made.forward_backward(mx.io.DataBatch([IMAGES], [LABELS]))


def accumulating(by_hand: bool) -> Job:
    net, loss = gluon.model_zoo.vision.resnet50_v1(), gluon.loss.SoftmaxCELoss()
    net.initialize(mx.init.Zero(), GPUS)
    net.hybridize(static_alloc=True, static_shape=True)
    params = net.collect_params()
    if not by_hand:
        batcher = mxbridge.MicroBatcher(params, GPUS, micro_batch=16)
        return lambda: batcher.backward(lambda x, y: loss(net(x), y), (IMAGES, LABELS))
    net.collect_params("(?!.*running)").setattr("grad_req", "add")

    def job() -> None:
        params.zero_grad()
        for start in range(0, ROWS, 64):
            parts = [
                gluon.utils.split_and_load(a[start : start + 64], GPUS) for a in (IMAGES, LABELS)
            ]
            with mx.autograd.record():
                losses = [loss(net(x), y) for x, y in zip(*parts)]
            mx.autograd.backward(losses)

    return job


def main() -> None:
    warnings.simplefilter("ignore")
    mx.nd.zeros(1, GPUS[0]).wait_to_read()
    symbol, start = resnet(), time.perf_counter()
    mxbridge.plan_memory(symbol, {"data": IMAGES.shape}, ctx=GPUS[0], memory_limit="2GiB")
    print(f"Planning: {time.perf_counter() - start:.1f} s")
    print(f"Peak under 2048 MiB: {peak([256, 250, 130, 77], memory_limit='2GiB'):.0f} MiB")
    print(f"Peak at 32 rows: {peak([32]):.0f} MiB, recomputed {peak([32], recompute=True):.0f} MiB")
    print(f"Slices of 22, 22 and 20 over four of 16: {python_time(sliced(22), sliced(16)):.2f}")
    gc.collect()
    print(f"MicroBatcher over a loop: {python_time(accumulating(False), accumulating(True)):.2f}")
    splits = (
        lambda f=f: f(IMAGES, GPUS) for f in (mxbridge.split_batch, gluon.utils.split_and_load)
    )
    print(f"split_batch over split_and_load: {python_time(*splits):.2f}")


if __name__ == "__main__":
    main()
