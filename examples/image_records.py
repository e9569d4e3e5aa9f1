"""Train a Module from .rec files of JPEGs, with random crops, and print held-out accuracy.

Without arguments, it first packs scikit-learn's handwritten digits into two such files.
"""

import argparse
import io
import random
import tempfile
from pathlib import Path

import mxbridge

# isort: split
import mxnet as mx
import numpy as np
from mxnet.gluon.data import DataLoader
from mxnet.gluon.data.vision import transforms
from PIL import Image

SIDE, BATCH_SIZE = 16, 64


def pack_digits(folder):
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    samples = list(zip(np.uint8(digits.images * 15), digits.target))
    paths = folder / "train.rec", folder / "test.rec"
    for path, part in zip(paths, train_test_split(samples, test_size=0.2, random_state=0)):
        with mxbridge.RecordWriter(path) as writer:
            for pixels, label in part:
                jpeg = io.BytesIO()
                Image.fromarray(pixels).resize((32, 32)).save(jpeg, "JPEG")
                writer.write(jpeg.getvalue(), label)
    return paths


def loader(path, *augmentation):
    steps = [transforms.Resize(SIDE), *augmentation, transforms.ToTensor()]
    records = mxbridge.ImageRecords(path, transform=transforms.Compose(steps))
    return DataLoader(records, BATCH_SIZE, shuffle=bool(augmentation))


def network(classes):
    net = mx.sym.var("data")
    for filters in 16, 32:
        net = mx.sym.relu(mx.sym.Convolution(net, kernel=(3, 3), pad=(1, 1), num_filter=filters))
        net = mx.sym.Pooling(net, kernel=(2, 2), stride=(2, 2), pool_type="max")
    return mx.sym.SoftmaxOutput(mx.sym.FullyConnected(net, num_hidden=classes), name="softmax")


def train(train_path, test_path, classes, epochs):
    augmented = loader(train_path, mxbridge.RandomCrop(SIDE, 1), transforms.RandomBrightness(0.2))
    train_data = mxbridge.DataLoaderIter(augmented)
    module = mx.mod.Module(network(classes))
    module.fit(
        train_data,
        num_epoch=epochs,
        initializer=mx.init.Xavier(),
        optimizer="adam",
        optimizer_params={"learning_rate": 0.01},
    )
    print(f"Path: {train_data.stats.path} ({train_data.stats.reason})")
    test_data = mxbridge.DataLoaderIter(loader(test_path))
    print(f"Held-out accuracy {module.score(test_data, 'acc')[0][1]:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", nargs=2, metavar=("TRAIN.rec", "TEST.rec"))
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--epochs", type=int, default=8)
    args = parser.parse_args()
    for generator in random, np.random, mx.random:
        generator.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        train(*(args.records or pack_digits(Path(folder))), args.classes, args.epochs)


if __name__ == "__main__":
    main()
