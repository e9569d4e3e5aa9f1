"""Pipelines from GluonCV and GluonNLP, wrapped against bare, without workers.

It needs gluoncv and gluonnlp, which import on Python 3.10 without PyTorch.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from images import BATCH, MEAN, STD, gluon_loader, packed, windows, write
from timing import race_on, show, speedup

from mxbridge import DataIterLoader

# isort: split
import mxnet as mx
import numpy as np
from gluoncv.data import batchify as cv
from gluoncv.data import transforms as cv_transforms
from gluoncv.data.transforms.presets.ssd import SSDDefaultTrainTransform, SSDDefaultValTransform
from gluonnlp.data import batchify as nlp
from mxnet.gluon.data import ArrayDataset, DataLoader, SimpleDataset
from mxnet.gluon.data.vision import transforms as T

DRAW = np.random.RandomState(0)


def cifar():
    pixels = mx.nd.array(np.stack(list(windows(16 * BATCH, 32, 32))), dtype="uint8")
    steps = [cv_transforms.RandomCrop(32, pad=4), T.RandomFlipLeftRight()]
    return gluon_loader(ArrayDataset(pixels, np.arange(len(pixels))), steps)


class Annotated(mx.gluon.data.RecordFileDataset):
    """Decodes in a ``__getitem__`` of its own, as GluonCV's datasets do."""

    def __init__(self, path, annotate):
        super().__init__(path)
        self.annotations = [annotate() for _ in range(len(self))]

    def __getitem__(self, row):
        image = mx.image.imdecode(mx.recordio.unpack(super().__getitem__(row))[1])
        return image, self.annotations[row].copy()


def some_boxes():
    corners = DRAW.uniform(0, 180, (DRAW.randint(1, 8), 2))
    return np.hstack([corners, corners + 150, np.ones((len(corners), 1))])


def boxes(path, transform):
    dataset = Annotated(path, some_boxes).transform(transform)
    return DataLoader(dataset, 32, shuffle=True, batchify_fn=cv.Tuple(cv.Stack(), cv.Pad(0, -1)))


def masks(path):
    def crop(image, mask):
        image, (left, top, *_) = mx.image.random_crop(image, (320, 320))
        image = mx.nd.image.normalize(mx.nd.image.to_tensor(image), MEAN, STD)
        return image, mask[top : top + 320, left : left + 320]

    dataset = Annotated(path, lambda: DRAW.randint(0, 21, (375, 500), "uint8")).transform(crop)
    return DataLoader(dataset, 16, shuffle=True, batchify_fn=cv.Tuple(cv.Stack(), cv.Stack()))


def pairs(batchify, hold):
    def sentence():
        return hold(DRAW.randint(1, 30_000, DRAW.randint(5, 60), "int32"))

    samples = [(sentence(), sentence(), row % 3) for row in range(40 * BATCH)]
    return DataLoader(SimpleDataset(samples), BATCH, shuffle=True, batchify_fn=batchify)


def pipelines(path):
    pad = nlp.Tuple(nlp.Pad(0, 0, True), nlp.Pad(0, 0, True), nlp.Stack())
    yield "CIFAR with GluonCV's RandomCrop, flip", cifar()
    yield "Boxes, SSD's training transform", boxes(path, SSDDefaultTrainTransform(300, 300))
    yield "Boxes, SSD's validation transform", boxes(path, SSDDefaultValTransform(300, 300))
    yield "Masks, cropped to 320 x 320", masks(path)
    yield "Sequence pairs in arrays", pairs(pad, np.asarray)
    yield "Sequence pairs in lists", pairs(pad, np.ndarray.tolist)
    yield "The arrays behind a batchify_fn of your own", pairs(lambda rows: pad(rows), np.asarray)


def consume(loader):
    for _ in loader:
        mx.nd.waitall()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="time the pipelines whose titles hold this")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    rows = [["Pipeline", "Bare, µs a sample", "By CPU time", "By wall time"]]
    with tempfile.TemporaryDirectory() as folder:
        path = write(Path(folder) / "large.rec", packed(windows(BATCH, 500, 375)))
        for title, bare in pipelines(path):
            if args.only in title:
                loaders = {"bare": bare, "wrapped": DataIterLoader(bare)}
                passes = {name: lambda each=each: consume(each) for name, each in loaders.items()}
                cpu, wall = race_on([time.process_time, time.perf_counter], passes, args.rounds)
                cost = statistics.median(cpu["bare"]) / len(bare._dataset) * 1e6
                gains = [f"{speedup(by, 'wrapped', 'bare'):.2f}" for by in (cpu, wall)]
                rows.append([title, f"{cost:,.0f}", *gains])
    show(rows)


if __name__ == "__main__":
    main()
