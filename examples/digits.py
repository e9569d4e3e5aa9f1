"""Train in both directions on scikit-learn's handwritten digits, and print held-out accuracy."""

import mxbridge

# isort: split
import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

EPOCHS, BATCH_SIZE = 20, 64


def train_module(x, y, x_test, y_test):
    """A symbolic model, trained by stock Module.fit from a Gluon DataLoader."""
    loader = gluon.data.DataLoader(gluon.data.ArrayDataset(x, y), BATCH_SIZE, shuffle=True)
    test_loader = gluon.data.DataLoader(gluon.data.ArrayDataset(x_test, y_test), BATCH_SIZE)

    hidden = mx.sym.relu(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=128))
    scores = mx.sym.FullyConnected(hidden, num_hidden=10)
    module = mx.mod.Module(mx.sym.SoftmaxOutput(scores, name="softmax"))
    module.fit(
        mxbridge.DataLoaderIter(loader),
        num_epoch=EPOCHS,
        initializer=mx.init.Xavier(),
        optimizer="adam",
        optimizer_params={"learning_rate": 0.005},
    )
    return module.score(mxbridge.DataLoaderIter(test_loader), "acc")[0][1]


def train_gluon(x, y, x_test, y_test):
    """A Gluon model, trained from a DataIter."""
    loader = mxbridge.DataIterLoader(mx.io.NDArrayIter(x, y, BATCH_SIZE, shuffle=True))
    test_loader = mxbridge.DataIterLoader(mx.io.NDArrayIter(x_test, y_test, BATCH_SIZE))

    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Dense(128, "relu"), gluon.nn.Dense(10))
    net.initialize(mx.init.Xavier())
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.005})
    loss_fn = gluon.loss.SoftmaxCrossEntropyLoss()
    for _ in range(EPOCHS):
        for data, label in loader:
            with autograd.record():
                loss = loss_fn(net(data), label)
            loss.backward()
            trainer.step(len(data))

    accuracy = mx.metric.Accuracy()
    for data, label in test_loader:
        accuracy.update(label, net(data))
    return accuracy.get()[1]


def main():
    np.random.seed(0)
    mx.random.seed(0)
    pixels, digits = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(pixels / 16, digits, test_size=0.2, random_state=0)
    for title, train in (
        ("Module from a DataLoader", train_module),
        ("Gluon from a DataIter", train_gluon),
    ):
        print(
            f"{title}: held-out accuracy {train(x, y, x_test, y_test):.1%} on {len(y_test)} digits"
        )


if __name__ == "__main__":
    main()
