"""mxbridge.Module beside stock Module, without a limit.

python benchmarks/module.py
"""

from __future__ import annotations

import itertools
from typing import Callable

from memory import DEVICE
from timing import race, speedup

import mxbridge

# isort: split
import mxnet as mx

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


def main() -> None:
    two = [mx.cpu(0), mx.cpu(1)]
    for title, widths, ctx in [
        ("One shape", range(8, 9), [DEVICE]),
        ("One shape, two devices", range(8, 9), two),
        ("Ten shapes in turn", range(3, 13), [DEVICE]),
    ]:
        print(f"{title}: {speed_share(widths, ctx):.2f} of stock's speed")


if __name__ == "__main__":
    main()
