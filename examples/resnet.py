"""Trains a small ResNet on Fashion-MNIST (Zalando Research) in a tenth of the memory.

BatchNorm takes its statistics from the whole batch even in slices, so the accuracy is stock's,
apart from what rounding makes of it.
"""

from __future__ import annotations

import argparse
import logging
from pathlib import Path

from fashion_mnist import DEBIAN_FOLDER, load

import mxbridge

# isort: split
import mxnet as mx

S = mx.sym
BATCH_SIZE = 256


def convolve(x: mx.sym.Symbol, width: int, size: int = 3, stride: int = 1) -> mx.sym.Symbol:
    window = {"kernel": (size, size), "pad": (size // 2, size // 2), "stride": (stride, stride)}
    return S.BatchNorm(S.Convolution(x, num_filter=width, no_bias=True, **window), fix_gamma=False)


def resnet(blocks: int) -> mx.sym.Symbol:
    """It has ``6 * blocks + 2`` layers."""
    x = S.relu(convolve(S.var("data"), 16))
    for width in 16, 32, 64:
        for block in range(blocks):
            stride = 2 if width > 16 and not block else 1
            branch = convolve(S.relu(convolve(x, width, stride=stride)), width)
            x = S.relu(branch + (convolve(x, width, 1, stride) if stride > 1 else x))
    scores = S.FullyConnected(S.Pooling(x, global_pool=True, pool_type="avg"), num_hidden=10)
    return S.SoftmaxOutput(scores, S.var("label"))


def batches(folder: Path, part: str, rows: int) -> mx.io.NDArrayIter:
    images, labels = (array[:rows] for array in load(folder, part))
    pixels = images.transpose(0, 3, 1, 2).astype("float32") / 255
    return mx.io.NDArrayIter(pixels, {"label": labels}, BATCH_SIZE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=DEBIAN_FOLDER)
    parser.add_argument("--steps", type=int, default=100, help="up to 234, which is one epoch")
    args = parser.parse_args()
    train = batches(args.folder, "train", args.steps * BATCH_SIZE)
    test = batches(args.folder, "t10k", 8 * BATCH_SIZE)
    net, ctx = resnet(1), mx.gpu() if mx.context.num_gpus() else mx.cpu(1)

    plan = mxbridge.plan_memory(net, train.provide_data, train.provide_label, ctx=ctx)
    limit = plan.devices[0].total // 10
    print(f"The whole batch needs {plan.devices[0].total >> 20} MiB. The limit is {limit >> 20}.")
    modules = {
        "stock": mx.mod.Module(net, label_names=["label"], context=ctx),
        "mxbridge": mxbridge.Module(net, label_names=["label"], context=ctx, memory_limit=limit),
    }
    for name, module in modules.items():
        mx.random.seed(0)
        schedule = mx.lr_scheduler.CosineScheduler(args.steps, base_lr=0.1)
        sgd = {"learning_rate": 0.1, "momentum": 0.9, "lr_scheduler": schedule}
        module.fit(train, initializer=mx.init.MSRAPrelu(), optimizer_params=sgd, num_epoch=1)
        (_, accuracy), (_, loss) = module.score(test, ["acc", "ce"])
        print(f"{name}: test accuracy {accuracy:.1%}, loss {loss:.4f}")


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("mxbridge").setLevel(logging.INFO)
    main()
