"""What a memory limit saves and costs, beside stock Module on a CPU context.

python benchmarks/stages.py [NAME ...]
"""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import Any, Callable

import numpy as np
from memory import DEVICE, MIB, peak, profiling
from timing import race_on, show, speedup

import mxbridge

# isort: split
import mxnet as mx

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from detector import detector, squares
from resnet import resnet

S, RANDOM = mx.sym, np.random.RandomState(0)


def contrastive() -> mx.sym.Symbol:
    """Each image must pick its partner out of the batch."""
    features = detector().get_internals()["c5_output"]
    codes = S.L2Normalization(S.FullyConnected(S.relu(features), num_hidden=8, name="codes"))
    likeness = S.dot(codes, codes, transpose_b=True) * 5
    return S.SoftmaxOutput(likeness, S.var("label"), normalization="batch")


def language_model() -> mx.sym.Symbol:
    """It has 32,000 words, and word 0 is padding."""
    words = S.Embedding(S.var("data"), input_dim=32000, output_dim=32, name="words")
    states = mx.rnn.GRUCell(32).unroll(20, words, merge_outputs=True)[0]
    logits = S.FullyConnected(states.reshape((-1, 32)), num_hidden=32000, name="next")
    ignoring = {"use_ignore": True, "ignore_label": 0, "normalization": "valid"}
    return S.SoftmaxOutput(logits, S.var("label").reshape((-1,)), **ignoring)


def pictures(rows: int) -> tuple[np.ndarray, np.ndarray]:
    return RANDOM.rand(rows, 3, 32, 32), RANDOM.randint(10, size=rows)


def sentences(rows: int) -> tuple[np.ndarray, np.ndarray]:
    words = RANDOM.randint(1, 32000, (rows, 21)) * (
        np.arange(21) < RANDOM.randint(5, 22, (rows, 1))
    )
    return words[:, :-1], words[:, 1:]


def ready(symbol: mx.sym.Symbol, batch: mx.io.DataBatch, **options: Any) -> mx.mod.Module:
    """Stock's class, unless there are options."""
    kind = mxbridge.Module if options else mx.mod.Module
    module = kind(symbol, label_names=["label"], context=DEVICE, **options)
    data, label = batch.data[0], batch.label[0]
    module.bind(
        [mx.io.DataDesc("data", data.shape, data.dtype)],
        [mx.io.DataDesc("label", label.shape, label.dtype)],
    )
    mx.random.seed(0)
    module.init_params(mx.init.Xavier())
    module.init_optimizer(optimizer_params={"learning_rate": 0.01})
    return module


def step(module: mx.mod.Module, batch: mx.io.DataBatch) -> Callable[[], None]:
    def job() -> None:
        module.forward_backward(batch)
        module.update()

    return job


def as_batch(arrays: tuple[np.ndarray, ...], dtype: str = "float32") -> mx.io.DataBatch:
    return mx.io.DataBatch(*([mx.nd.array(each, dtype=dtype)] for each in arrays))


def compare(symbol: mx.sym.Symbol, batch: mx.io.DataBatch, part: float, **more: Any) -> list[str]:
    """Under a limit that is this part of stock's peak."""
    most = peak(lambda: step(ready(symbol, batch), batch))
    options = {"memory_limit": int(most * part * MIB), **more}
    start = time.perf_counter()
    least = peak(lambda: step(ready(symbol, batch, **options), batch))
    first = time.perf_counter() - start
    jobs = {"stock": step(ready(symbol, batch), batch)}
    jobs["ours"] = step(ready(symbol, batch, **options), batch)
    clocks = race_on([time.perf_counter, time.process_time], jobs, 7)
    slower = [f"{speedup(seconds, 'stock', 'ours'):.2f}x" for seconds in clocks]
    return [f"{most:.0f} MiB", f"{least:.1f} MiB", *slower, f"{first:.1f} s"]


def error_in_float64() -> float:
    """The largest difference from stock in a ResNet's gradients, relative to the largest one."""
    symbol, batch, found = resnet(1), as_batch(pictures(16), "float64"), []
    for options in {}, {"micro_batch": 3}:
        module = ready(symbol, batch, **options)
        module.forward_backward(batch)
        gradients = module._exec_group.grad_arrays
        found.append(np.concatenate([each[0].asnumpy().ravel() for each in gradients]))
    return float(abs(found[0] - found[1]).max() / abs(found[0]).max())


def main() -> None:
    pairs = squares(128)[0], np.arange(128) ^ 1
    cases = {
        "ResNet-20": lambda: compare(resnet(3), as_batch(pictures(256)), 0.1),
        "ResNet-20, batch_norm='slice'": lambda: compare(
            resnet(3), as_batch(pictures(256)), 0.1, batch_norm="slice"
        ),
        "ResNet-20, recomputed": lambda: compare(resnet(3), as_batch(pictures(256)), 0.7),
        "ResNet-20, ample limit": lambda: compare(resnet(3), as_batch(pictures(256)), 4),
        "Language model": lambda: compare(language_model(), as_batch(sentences(128)), 0.1),
        "Detector": lambda: compare(detector(), as_batch(squares(128)), 1 / 15),
        "Contrastive": lambda: compare(contrastive(), as_batch(pairs), 1 / 14),
    }
    rows = [["Network", "Stock peak", "Our peak", "Time", "CPU time", "First step"]]
    with profiling():
        rows += [[name, *cases[name]()] for name in sys.argv[1:] or cases]
    show(rows)
    print(f"Error of a ResNet's gradient in float64, in slices of 3: {error_in_float64():.0e}")


if __name__ == "__main__":
    main()
