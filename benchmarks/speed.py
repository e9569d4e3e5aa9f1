"""The adapters beside their peers, on Fashion-MNIST. Prints the table and draws the chart."""

import argparse
import collections
import ctypes
import functools
import logging
import platform
import statistics
import sys
import tempfile
import time
from pathlib import Path

from timing import race, race_on, speedup

import mxbridge
from mxbridge.batch import host

# isort: split
import mxnet as mx
import numpy as np
import psutil
from mxnet.gluon.data import ArrayDataset, DataLoader, Dataset
from mxnet.gluon.data.vision import transforms

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import fashion_mnist

BATCH = 128
Figure = collections.namedtuple("Figure", "work value unit charted", defaults=["x", False])


class Plain(mx.io.DataIter):
    """The wrapper that people write by hand."""

    def __init__(self, loader, shape):
        super().__init__(BATCH)
        self.loader = loader
        self.provide_data = [("data", (BATCH, *shape))]
        self.provide_label = [("softmax_label", (BATCH,))]

    def __iter__(self):
        return (mx.io.DataBatch([x], [y], pad=0) for x, y in self.loader)


def epoch(source):
    def run():
        collections.deque(source, maxlen=0)
        if hasattr(source, "reset"):
            source.reset()

    return run


def reset_first(iterator):
    # After a reset, a C++ iterator's thread starts on the next pass, which must be on the clock.
    iterator.reset()
    collections.deque(iterator, maxlen=0)


def shuffled(*arrays, batch_size=BATCH):
    return DataLoader(ArrayDataset(*arrays), batch_size, shuffle=True)


def bare_take(x, y, batch_size=BATCH, take=lambda array, rows: np.take(array, rows, 0)):
    def run():
        order = np.random.permutation(len(x))
        for start in range(0, len(x), batch_size):
            indices = order[start : start + batch_size]
            _ = take(x, indices), take(y, indices)

    return run


def take_into_ndarray(array, rows):
    return array.take(rows, 0, host.empty((len(rows), *array.shape[1:]), array.dtype), "clip")


def by_cpu(contenders, rounds):
    return race_on([time.process_time], contenders, rounds)[0]


def flat(images, labels):
    return images.reshape(len(images), -1).astype("float32") / 255, labels.astype("float32")


def normalised(images, labels, workers=0):
    steps = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.286, 0.353)])
    dataset = ArrayDataset(
        mx.nd.array(images[:7680], dtype="uint8"), labels[:7680].astype("float32")
    )
    return DataLoader(dataset.transform_first(steps), BATCH, shuffle=True, num_workers=workers)


def fits(**sources):
    """An epoch on each source. They share one Module, since two like ones can differ by a fifth."""
    hidden = mx.sym.relu(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=128))
    mlp = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(hidden, num_hidden=10), name="softmax")
    fit = functools.partial(mx.mod.Module(mlp).fit, num_epoch=1, force_init=True)
    return {name: functools.partial(fit, source) for name, source in sources.items()}


def rows(images, labels):
    import torch

    torch.set_num_threads(1)  # Idle threads spin, which counts as CPU time.
    x, y = flat(images, labels)
    tensors = torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    ours = epoch(mxbridge.DataLoaderIter(shuffled(x, y)))
    peers = {
        "a plain wrapper": Plain(shuffled(x, y), (784,)),
        "contrib": mx.contrib.io.DataLoaderIter(shuffled(x, y)),
        "NDArrayIter": mx.io.NDArrayIter(x, y, BATCH, shuffle=True),
        "PyTorch": torch.utils.data.DataLoader(tensors, BATCH, shuffle=True),
    }
    others = {name: epoch(peer) for name, peer in peers.items()}
    seconds = by_cpu({"ours": ours, **others}, 5)
    for name in peers:
        yield Figure(f"float32 rows, against {name}", speedup(seconds, "ours", name), charted=True)
    takes = {"take": bare_take(x, y), "into": bare_take(x, y, take=take_into_ndarray)}
    seconds = by_cpu({"ours": ours, **takes}, 21)
    yield Figure("float32 rows, share of np.take", speedup(seconds, "ours", "take"), "")
    yield Figure("a bare take into new NDArrays, the same", speedup(seconds, "into", "take"), "")


def large_images(images, labels):
    x = (
        images[:640]
        .repeat(8, 1)
        .repeat(8, 2)
        .transpose(0, 3, 1, 2)
        .repeat(3, 1)
        .astype("float32", order="C")
    )
    y = labels[:640].astype("float32")
    for size in 32, 64:
        ours = epoch(mxbridge.DataLoaderIter(shuffled(x, y, batch_size=size)))
        share = speedup(by_cpu({"ours": ours, "take": bare_take(x, y, size)}, 9), "ours", "take")
        yield Figure(f"3x224x224 at batch {size}, share of np.take", share, "")


def transformed(images, labels):
    for workers in 0, 2:
        ours = mxbridge.DataLoaderIter(normalised(images, labels, workers))
        contenders = {"ours": epoch(ours), "stock": epoch(normalised(images, labels, workers))}
        seconds = (race if workers else by_cpu)(contenders, 3)
        work = f"ToTensor and Normalize, against stock with {workers} workers"
        yield Figure(work, speedup(seconds, "ours", "stock"), charted=True)


def training(images, labels):
    x, y = (array[: 120 * BATCH] for array in flat(images, labels))
    ready = Plain(list(shuffled(x, y)), (784,))
    seconds = race(fits(ours=mxbridge.DataLoaderIter(shuffled(x, y)), ready=ready), 61)
    yield Figure(
        "fit of an MLP, share of ready-made batches", speedup(seconds, "ours", "ready"), ""
    )

    ours = mxbridge.DataLoaderIter(normalised(images, labels))
    stock = mx.contrib.io.DataLoaderIter(normalised(images, labels))
    ready = Plain(list(normalised(images, labels)), (1, 28, 28))
    seconds = race(fits(ours=ours, stock=stock, ready=ready), 9)
    work = "fit with those transforms, against stock"
    yield Figure(work, speedup(seconds, "ours", "stock"), charted=True)
    work = "fit with those transforms, share of ready-made batches"
    yield Figure(work, speedup(seconds, "ours", "ready"), "")


def prefetch(images, labels):
    batches = list(shuffled(*flat(images[:12800], labels[:12800])))
    step = 0

    class Waiting:
        def __iter__(self):
            for batch in batches:
                time.sleep(step)
                yield batch

    off, on = (mxbridge.DataLoaderIter(Waiting(), prefetch=n) for n in (0, 2))
    contenders = fits(ready=Plain(batches, (784,)), off=off, on=on)
    step = statistics.median(race({"ready": contenders.pop("ready")}, 9)["ready"]) / len(batches)
    seconds = race(contenders, 21)
    yield Figure(
        "a source that waits one step, prefetch on against off",
        speedup(seconds, "on", "off"),
        charted=True,
    )


def overhead(images, labels):
    class Own(Dataset):
        def __len__(self):
            return len(x)

        def __getitem__(self, index):
            return x[index], y[index]

    x, y = flat(images[:12800], labels[:12800])
    sources = {
        "ready-made NDArrays": list(shuffled(x, y)) * 20,
        "a loader on the ordinary path": DataLoader(Own(), BATCH),
    }
    for name, source in sources.items():
        seconds = race({"ours": epoch(mxbridge.DataLoaderIter(source)), "bare": epoch(source)}, 21)
        extra = statistics.median(np.subtract(seconds["ours"], seconds["bare"])) / len(source)
        yield Figure(f"time added to each batch of {name}", extra * 1e6, " µs")


def stock_iterators(images, labels):
    import io

    from PIL import Image

    count = 10_000  # Not a multiple of the batch size, so that rows are carried between passes.
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(f"{folder}/x.csv", images[:count].reshape(count, -1), "%d", ",")
        writer = mx.recordio.MXRecordIO(f"{folder}/x.rec", "w")
        for row in range(count):
            Image.fromarray(images[row, :, :, 0]).save(jpeg := io.BytesIO(), "JPEG")
            header = mx.recordio.IRHeader(0, float(labels[row]), row, 0)
            writer.write(mx.recordio.pack(header, jpeg.getvalue()))
        writer.close()
        arguments = {
            "ImageRecordIter": {
                "path_imgrec": f"{folder}/x.rec",
                "data_shape": (1, 28, 28),
                "verbose": False,
            },
            "CSVIter": {"data_csv": f"{folder}/x.csv", "data_shape": (784,)},
        }
        for name, given in arguments.items():
            bare, inner = (getattr(mx.io, name)(batch_size=BATCH, **given) for _ in range(2))
            collections.deque(bare, maxlen=0)
            ours = epoch(mxbridge.DataIterLoader(inner))
            seconds = race({"ours": ours, "bare": functools.partial(reset_first, bare)}, 31)
            yield Figure(
                f"DataIterLoader, share of bare {name}", speedup(seconds, "ours", "bare"), ""
            )


def scaling(images, labels):
    small = flat(images, labels)
    large = [np.concatenate([array] * 10) for array in small]
    process = psutil.Process()
    loader = shuffled(*large)
    ctypes.CDLL(None).malloc_trim(0)  # Or the batches would hide in memory that others have freed.
    before = process.memory_info().rss
    ours = mxbridge.DataLoaderIter(loader)
    grown = max(process.memory_info().rss for _ in ours) - before
    seconds = race(
        {"large": epoch(ours), "small": epoch(mxbridge.DataLoaderIter(shuffled(*small)))}, 7
    )
    yield Figure("time per row at ten times the rows", speedup(seconds, "small", "large") / 10)
    yield Figure("memory added by an epoch over those 1.8 GiB", grown / 2**20, unit=" MiB")


def draw(figures, path):
    import matplotlib.pyplot as plt

    shown = [each for each in figures if each.charted][::-1]
    _, axes = plt.subplots(figsize=(8.5, 3.6), layout="constrained")
    bars = axes.barh([each.work for each in shown], [each.value for each in shown], color="#4c78a8")
    axes.bar_label(bars, [f"{each.value:.1f}x" for each in shown], padding=4)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log",
        xlabel="times as fast (1 is no gain)",
        xlim=(0.8, 2 * max(f.value for f in shown)),
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    plt.savefig(path, dpi=90)


def main():
    every = [
        rows,
        large_images,
        transformed,
        training,
        prefetch,
        overhead,
        stock_iterators,
        scaling,
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=fashion_mnist.DEBIAN_FOLDER)
    parser.add_argument("--only", nargs="+", choices=[each.__name__ for each in every])
    parser.add_argument(
        "--chart", type=Path, help="where to save the chart, such as docs/speed.png"
    )
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    data = fashion_mnist.load(args.data, "train")
    versions = f"Python {platform.python_version()}, MXNet {mx.__version__}, NumPy {np.__version__}"
    print(f"{psutil.cpu_count()} cores, {versions}")
    print("\n.. list-table::\n   :header-rows: 1\n\n   * - Work\n     - Result")
    figures = []
    for measure in every:
        if not args.only or measure.__name__ in args.only:
            for figure in measure(*data):
                figures.append(figure)
                value = float(f"{figure.value:.3g}")
                print(f"   * - {figure.work}\n     - {value:g}{figure.unit}", flush=True)
    if args.chart:
        draw(figures, args.chart)


if __name__ == "__main__":
    main()
