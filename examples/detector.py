"""Trains a small single-shot detector in a tenth of the memory that stock Module needs.

    python examples/detector.py

Both of its losses divide by a count over the whole batch, so slices can't simply be added up.
mxbridge takes the counts first, and matches the anchors in a stage of its own, on all the rows.
"""

from __future__ import annotations

import logging

import numpy as np

import mxbridge

# isort: split
import mxnet as mx

S = mx.sym
SIDE, BATCH_SIZE, LIMIT = 32, 128, "20MiB"


def detector() -> mx.sym.Symbol:
    """Its outputs are each anchor's class probabilities, its box loss and its true class."""
    features = S.var("data")
    for layer in range(6):
        features = S.Convolution(
            features, num_filter=16, kernel=(3, 3), pad=(1, 1), name=f"c{layer}"
        )
        features = S.relu(features)
    features = S.Pooling(features, kernel=(8, 8), stride=(8, 8), pool_type="avg")
    anchors = S.contrib.MultiBoxPrior(features, sizes=(0.3,))

    def for_each_anchor(name: str, count: int) -> mx.sym.Symbol:
        maps = S.Convolution(features, num_filter=count, kernel=(1, 1), name=name)
        return maps.transpose((0, 2, 3, 1)).reshape((0, -1, count))

    classes = for_each_anchor("classes", 3).transpose((0, 2, 1))
    boxes = for_each_anchor("boxes", 4).flatten()
    offsets, mask, truth = S.contrib.MultiBoxTarget(
        anchors, S.var("label"), classes, negative_mining_ratio=3
    )
    odds = S.SoftmaxOutput(
        classes, truth, multi_output=True, use_ignore=True, normalization="valid"
    )
    misses = S.MakeLoss(S.smooth_l1(mask * (boxes - offsets), scalar=1), normalization="valid")
    return S.Group([odds, misses, S.BlockGrad(truth)])


def squares(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Noisy images with one red or green square, and for each its class and corners."""
    random = np.random.RandomState(0)
    images = random.normal(0, 0.1, (count, 3, SIDE, SIDE)).astype("float32")
    labels = np.empty((count, 1, 5), "float32")
    for image, label in zip(images, labels):
        colour, (left, top) = random.randint(2), random.randint(SIDE - 10, size=2)
        image[colour, top : top + 10, left : left + 10] += 1
        label[0] = colour, *np.array([left, top, left + 10, top + 10]) / SIDE
    return images, labels


class AnchorAccuracy(mx.metric.EvalMetric):
    """Over the anchors that the loss uses. The others have the class -1."""

    def update(self, labels: list[mx.nd.NDArray], outputs: list[mx.nd.NDArray]) -> None:
        guesses, truth = outputs[0].argmax(axis=1).asnumpy(), outputs[2].asnumpy()
        self.sum_metric += (guesses == truth).sum()
        self.num_inst += (truth >= 0).sum()


def main() -> None:
    mx.random.seed(0)
    images, labels = squares(4 * BATCH_SIZE)
    batches = mx.io.NDArrayIter(images, {"label": labels}, BATCH_SIZE)
    ctx = mx.gpu() if mx.context.num_gpus() else mx.cpu(1)

    whole = mxbridge.plan_memory(detector(), batches.provide_data, batches.provide_label, ctx=ctx)
    print(f"The whole batch would need {whole.devices[0].total >> 20} MiB. The limit is {LIMIT}.")

    module = mxbridge.Module(detector(), label_names=["label"], context=ctx, memory_limit=LIMIT)
    module.fit(
        batches,
        eval_metric=AnchorAccuracy("accuracy"),
        initializer=mx.init.MSRAPrelu(),
        optimizer="adam",
        optimizer_params={"learning_rate": 0.005, "rescale_grad": 1.0},
        num_epoch=5,
    )
    print(f"Anchor accuracy {module.score(batches, AnchorAccuracy(''))[0][1]:.1%}")


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    main()
