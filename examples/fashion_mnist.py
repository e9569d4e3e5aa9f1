"""Train a symbolic model on Fashion-MNIST (Zalando Research) through a Gluon loader."""

import argparse
import gzip
from pathlib import Path

import mxbridge

# isort: split
import mxnet as mx
import numpy as np
from mxnet.gluon.data import ArrayDataset, DataLoader
from mxnet.gluon.data.vision import transforms

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def read(folder: Path, name: str) -> np.ndarray:
    """An IDX file, gzipped or not, under any of the names that unpacking gives it."""
    spellings = name + ".gz", name, name.replace("-idx", ".idx")
    path = next((folder / each for each in spellings if (folder / each).is_file()), None)
    if path is None:
        raise SystemExit(
            f"{folder} has no {name}.gz. Run `apt-get install dataset-fashion-mnist`, or name a "
            "folder that holds the data set's four files."
        )
    raw = path.read_bytes()
    try:
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
        shape = np.frombuffer(raw, ">i4", count=raw[3], offset=4)
        return np.frombuffer(raw, "uint8", offset=4 + 4 * len(shape)).reshape(shape)
    except (EOFError, IndexError, OSError, ValueError) as error:
        raise SystemExit(
            f"{path} is damaged or not an IDX file ({error}). Fetch it again."
        ) from None


def load(folder: Path, part: str):
    """The images, as rows x 28 x 28 x 1 bytes, and their labels."""
    images, labels = (
        read(folder, f"{part}-images-idx3-ubyte"),
        read(folder, f"{part}-labels-idx1-ubyte"),
    )
    return images[..., None], labels


def dataset(folder: Path, part: str):
    images, labels = load(folder, part)
    normalise = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.286, 0.353)])
    return ArrayDataset(mx.nd.array(images, dtype="uint8"), labels).transform_first(normalise)


def mlp():
    net = mx.sym.var("data")
    for width in 256, 128:
        net = mx.sym.relu(mx.sym.FullyConnected(net, num_hidden=width))
    return mx.sym.SoftmaxOutput(mx.sym.FullyConnected(net, num_hidden=10), name="softmax")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=DEBIAN_FOLDER)
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()
    np.random.seed(0)
    mx.random.seed(0)

    train_loader = DataLoader(dataset(args.folder, "train"), 128, shuffle=True)
    test_loader = DataLoader(dataset(args.folder, "t10k"), 128)
    train = mxbridge.DataLoaderIter(train_loader, progress=True)
    module = mx.mod.Module(mlp())
    schedule = mx.lr_scheduler.CosineScheduler(args.epochs * len(train), base_lr=0.05)
    module.fit(
        train,
        num_epoch=args.epochs,
        initializer=mx.init.Xavier(),
        optimizer_params={"learning_rate": 0.05, "momentum": 0.9, "lr_scheduler": schedule},
    )
    print(train.stats)
    accuracy = module.score(mxbridge.DataLoaderIter(test_loader), "acc")[0][1]
    print(f"test accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
