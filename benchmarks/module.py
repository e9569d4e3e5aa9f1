"""mxbridge.Module beside stock Module: its speed, and two-pass losses in slices.

python benchmarks/module.py
"""

from __future__ import annotations

import itertools
import sys
import time
from pathlib import Path
from typing import Callable

import numpy as np
from memory import DEVICE, peak, profiling
from timing import race, speedup

import mxbridge

# isort: split
import mxnet as mx

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from detector import BATCH_SIZE, LIMIT, detector, squares

S = mx.sym
KINDS = {"stock": mx.mod.Module, "ours": mxbridge.Module}


def ready(
    kind: type, symbol: mx.sym.Symbol, batch: mx.io.DataBatch, **options: object
) -> mx.mod.Module:
    module = kind(symbol, label_names=["label"], **{"context": DEVICE, **options})
    module.bind([("data", batch.data[0].shape)], [("label", batch.label[0].shape)])
    mx.random.seed(0)
    module.init_params(mx.init.Xavier())
    module.init_optimizer(optimizer_params={"learning_rate": 0.01, "rescale_grad": 1})
    return module


def steps(module: mx.mod.Module, batches: list[mx.io.DataBatch]) -> Callable[[], None]:
    metric = mx.metric.Loss()

    def job() -> None:
        for batch in batches:
            module.forward_backward(batch)
            module.update()
            module.update_metric(metric, batch.label)

    return job


def speed_share(widths: range, ctx: list[mx.Context]) -> float:
    """Of stock's speed, for a small net whose batches cycle through these sequence lengths."""
    net = S.FullyConnected(S.var("data"), num_hidden=128, flatten=False).mean(axis=1)
    for _ in range(3):
        net = S.FullyConnected(S.tanh(net), num_hidden=128)
    net = S.SoftmaxOutput(net, S.var("label"), grad_scale=1 / 64)
    batches = [mx.io.DataBatch([mx.nd.ones((64, n, 32))], [mx.nd.zeros(64)]) for n in widths]
    cycle = list(itertools.islice(itertools.cycle(batches), 20))
    # Two equal modules can differ by where their memory lies, so each side has several.
    jobs = {
        name: [steps(ready(kind, net, batches[-1], context=ctx), cycle) for _ in range(3)]
        for name, kind in KINDS.items()
    }
    seconds = race({name: lambda own=own: [job() for job in own] for name, own in jobs.items()}, 31)
    return speedup(seconds, "ours", "stock")


def contrastive() -> mx.sym.Symbol:
    """Each image must pick its partner out of the batch."""
    features = detector().get_internals()["c5_output"]
    codes = S.L2Normalization(S.FullyConnected(S.relu(features), num_hidden=8, name="codes"))
    likeness = S.dot(codes, codes, transpose_b=True) * 5
    return S.SoftmaxOutput(likeness, S.var("label"), normalization="batch")


def two_passes(name: str, symbol: mx.sym.Symbol, batch: mx.io.DataBatch) -> str:
    def made(side: str) -> mx.mod.Module:
        return ready(
            KINDS[side], symbol, batch, **{"memory_limit": LIMIT} if side == "ours" else {}
        )

    start = time.perf_counter()
    modules = {"ours": made("ours")}
    modules["ours"].forward(batch)
    planning, modules["stock"] = time.perf_counter() - start, made("stock")
    jobs = {side: steps(module, [batch]) for side, module in modules.items()}
    for job in jobs.values():
        job()
    ours, stock = (module.get_params()[0] for module in modules.values())
    gap = max((ours[key] - stock[key]).abs().max().asscalar() for key in stock)
    slower = 1 / speedup(race(jobs, 15), "ours", "stock")
    del modules, jobs
    most, least = (peak(lambda: steps(made(side), [batch] * 2)) for side in KINDS)  # noqa: B023
    memory = f"{most:9.0f} {least:8.1f} {most / least:11.1f}"
    return f"{name:12} {memory} {slower:10.2f} {gap:10.0e} {planning:8.1f}"


def main() -> None:
    two = [mx.cpu(0), mx.cpu(1)]
    for title, widths, ctx in [
        ("One shape", range(8, 9), [DEVICE]),
        ("One shape, two devices", range(8, 9), two),
        ("Ten shapes in turn", range(3, 13), [DEVICE]),
    ]:
        print(f"{title}: {speed_share(widths, ctx):.2f} of stock's speed")

    images, boxes = map(mx.nd.array, squares(BATCH_SIZE))
    partners = mx.nd.array(np.arange(BATCH_SIZE) ^ 1)
    rule = " ".join("=" * width for width in (12, 9, 8, 11, 10, 10, 8))
    print(
        rule,
        "Network      Stock MiB Ours MiB Less memory Time ratio Weight gap Trials s",
        rule,
        sep="\n",
    )
    with profiling():
        print(two_passes("Detector", detector(), mx.io.DataBatch([images], [boxes])))
        print(two_passes("Contrastive", contrastive(), mx.io.DataBatch([images], [partners])))
    print(rule)


if __name__ == "__main__":
    main()
