"""ResNet-50 on a simulated GPU: memory at the driver and on the host, and the bytes copied.

    make simulate ARGS=benchmarks/simulated_gpu.py

Kernels take no time there, so these figures say nothing of a real GPU's speed.
"""

from __future__ import annotations

import gc
import time
from typing import Any

import psutil
from simulator import driver
from timing import show

import mxbridge

# isort: split
import mxnet as mx

MIB, SHAPE = 2**20, (3, 224, 224)


def measure(rows: int, **options: Any) -> list[str]:
    """Two steps of stock's class, or with options of ours."""
    gc.collect()
    mx.nd.zeros(1, mx.gpu()).wait_to_read()
    mx.nd.waitall()
    mx.gpu().empty_cache()
    driver.reset_peaks()
    on_device = driver.used()[0]
    batch = mx.io.DataBatch([mx.nd.zeros((rows, *SHAPE))], [mx.nd.zeros(rows)])
    scores = mx.gluon.model_zoo.vision.resnet50_v1()(mx.sym.var("data"))
    kind = mxbridge.Module if options else mx.mod.Module
    module = kind(mx.sym.SoftmaxOutput(scores, name="softmax"), context=mx.gpu(), **options)
    module.bind([("data", (rows, *SHAPE))], [("softmax_label", (rows,))])
    module.init_params(mx.init.Zero())
    module.init_optimizer(optimizer_params={"momentum": 0.9})
    mx.nd.waitall()
    on_host, seconds = psutil.Process().memory_info().rss, []
    for _ in range(2):
        before, start = driver.counts(), time.thread_time()
        module.forward_backward(batch)
        module.update()
        seconds.append(time.thread_time() - start)
        mx.nd.waitall()
    counts = driver.counts().since(before)
    host = max(0, psutil.Process().memory_info().rss - on_host)
    return [
        f"{driver.peaks()[0] - on_device:,.0f} MiB",
        f"{host / rows / MIB:.0f} MiB",
        f"{(counts.bytes_to_device + counts.bytes_to_host) / rows / MIB:.0f} MiB",
        *(f"{each:.2f} s" for each in seconds),
    ]


def main() -> None:
    # The host's allocator keeps what it has had, so the job that needs most of it comes last.
    cases = {
        "Stock": {},
        "16 GiB": {"memory_limit": "16GiB"},
        "8 GiB": {"memory_limit": "8GiB"},
        "1 GiB, slice": {"memory_limit": "1GiB", "batch_norm": "slice"},
        "1 GiB": {"memory_limit": "1GiB"},
    }
    heads = ["Limit", "Peak", "Host, a row", "Copied, a row", "Python, first step", "Second"]
    show([heads, *([name, *measure(128, **options)] for name, options in cases.items())])


if __name__ == "__main__":
    main()
