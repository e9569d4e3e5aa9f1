"""Train on every GPU, or on two CPU contexts, with a batch that doesn't fit the memory limit.

python examples/multi_device.py [--memory-limit 6GiB]
"""

import argparse

import numpy as np

import mxbridge

# isort: split
import mxnet as mx
from mxnet import autograd, gluon

BATCH_SIZE = 512


def stripes(count, seed):
    """Noisy images of horizontal (0) or vertical (1) stripes."""
    random = np.random.RandomState(seed)
    labels = random.randint(2, size=count)
    across = np.tile([1.0, -1.0], (16, 8))
    images = np.stack([across.T, across])[labels] + random.randn(count, 16, 16)
    return gluon.data.ArrayDataset(images[:, None].astype("float32"), labels.astype("float32"))


def network():
    net = gluon.nn.HybridSequential()
    net.add(
        gluon.nn.Conv2D(16, 3, activation="relu"), gluon.nn.GlobalAvgPool2D(), gluon.nn.Dense(2)
    )
    return net


def with_module(ctx, limit, train, test):
    symbol = mx.sym.SoftmaxOutput(network()(mx.sym.var("data")), name="softmax")
    print(
        mxbridge.plan_memory(symbol, {"data": (BATCH_SIZE, 1, 16, 16)}, ctx=ctx, memory_limit=limit)
    )
    module = mxbridge.Module(symbol, context=ctx, memory_limit=limit)
    module.fit(
        train, initializer=mx.init.Xavier(), optimizer_params={"learning_rate": 1}, num_epoch=3
    )
    return module.score(test, "acc")[0][1]


def with_gluon(ctx, limit, train, test):
    net, loss = network(), gluon.loss.SoftmaxCrossEntropyLoss()
    net.initialize(mx.init.Xavier(), ctx)
    mxbridge.sliced(net, memory_limit=limit)
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1})
    for _ in range(3):
        for batch in train:
            images, labels = mxbridge.split_batch(batch, ctx)
            with autograd.record():
                losses = [loss(net(x), y) for x, y in zip(images, labels)]
            autograd.backward(losses)
            trainer.step(len(batch[0]))
    accuracy = mx.metric.Accuracy()
    for images, labels in mxbridge.DataIterLoader(test, ctx=ctx):
        accuracy.update(labels, [net(x) for x in images])
    return accuracy.get()[1]


def main():
    gpus = [mx.gpu(i) for i in range(mx.context.num_gpus())]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--memory-limit", default="auto" if gpus else "4MiB")
    limit = parser.parse_args().memory_limit
    ctx = gpus or [mx.cpu(1), mx.cpu(2)]
    mx.random.seed(0)
    train = gluon.data.DataLoader(stripes(3 * BATCH_SIZE + 75, seed=0), BATCH_SIZE)
    test = gluon.data.DataLoader(stripes(200, seed=1), 64)
    print(f"Module accuracy: {with_module(ctx, limit, train, test):.3f}")
    print(f"Gluon accuracy: {with_gluon(ctx, limit, train, test):.3f}")


if __name__ == "__main__":
    main()
