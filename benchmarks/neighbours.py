"""How much of its own speed each library's loader keeps behind DataLoaderIter.

python benchmarks/neighbours.py gluonts nnabla deep500 gluonnlp gluoncv
python benchmarks/neighbours.py torch
"""

import argparse
import collections
import collections.abc
import contextlib
import itertools
import sys

from timing import race, speedup

# isort: split
import mxnet as mx
import numpy as np

from mxbridge import DataLoaderIter
from mxbridge.batch import host

BATCHES, BATCH_SIZE, ROUNDS = 16, 128, 15
ROWS = BATCHES * BATCH_SIZE
SHAPES = [(3, 32, 32), (64,)]

# Each function returns a source, and a function that gives one pass over its fields unaided.


def gluonts(x, y):
    from gluonts.dataset.loader import ValidationDataLoader
    from gluonts.mx.batchify import batchify

    entries = [{"data": row, "softmax_label": label} for row, label in zip(x, y[:, None])]
    loader = ValidationDataLoader(entries, batch_size=BATCH_SIZE, stack_fn=batchify)
    return loader, lambda: map(dict.values, loader)


def nnabla(x, y):
    from nnabla.utils.data_iterator import data_iterator_simple

    iterator = data_iterator_simple(lambda row: (x[row], y[row]), ROWS, BATCH_SIZE, shuffle=True)
    return iterator, lambda: itertools.islice(iterator, BATCHES)


def deep500(x, y):
    collections.Iterator = collections.abc.Iterator
    from deep500.lv2.dataset import Input, NumpyDataset
    from deep500.lv2.sampler import ShuffleSampler

    sampler = ShuffleSampler(NumpyDataset(Input("data", x), Input("softmax_label", y)), BATCH_SIZE)

    def one_pass():
        sampler.reset()
        return map(dict.values, sampler)

    return sampler, one_pass


def torch(x, y):
    from torch import from_numpy
    from torch.utils.data import DataLoader, TensorDataset

    loader = DataLoader(TensorDataset(from_numpy(x), from_numpy(y)), BATCH_SIZE, shuffle=True)
    return loader, lambda: loader


def gluonnlp(x, y):
    from gluonnlp.data.batchify import Pad, Stack, Tuple

    return _batchified(x, y, Tuple(Pad(pad_val=0), Stack()))


def gluoncv(x, y):
    from gluoncv.data.batchify import Stack, Tuple

    return _batchified(x, y, Tuple(Stack(), Stack()))


def _batchified(x, y, batchify_fn):
    dataset = mx.gluon.data.ArrayDataset(x, y)
    loader = mx.gluon.data.DataLoader(dataset, BATCH_SIZE, shuffle=True, batchify_fn=batchify_fn)
    return loader, lambda: loader


LIBRARIES = {
    "gluonts": ("GluonTS", gluonts),
    "nnabla": ("NNabla", nnabla),
    "deep500": ("Deep500", deep500),
    "torch": ("PyTorch", torch),
    "gluonnlp": ("GluonNLP", gluonnlp),
    "gluoncv": ("GluonCV", gluoncv),
}


def copy(field):
    """The copy into a new NDArray, made as the adapter makes it, so that only the rest counts."""
    values = host.view(field) if isinstance(field, mx.nd.NDArray) else np.asarray(field)
    return host.owner(host.duplicate(values))


def drain(batches):
    for _batch in batches:
        pass


def measure(make, shape):
    x = np.random.RandomState(0).rand(ROWS, *shape).astype("float32")
    y = np.arange(ROWS, dtype="float32")
    (source, _), (_, one_pass) = make(x, y), make(x, y)
    with DataLoaderIter(source) as data_iter:
        contenders = {
            "ours": lambda: drain(data_iter),
            "copied": lambda: drain([copy(field) for field in batch] for batch in one_pass()),
            "bare": lambda: drain(one_pass()),
        }
        seconds = race(contenders, ROUNDS)
    # The adapter doesn't copy GluonTS's arrays, so there is no copy to set aside.
    aside = "bare" if make is gluonts else "copied"
    return speedup(seconds, "ours", aside), speedup(seconds, "ours", "bare")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("libraries", nargs="+", choices=LIBRARIES)
    chosen = [LIBRARIES[name] for name in parser.parse_args().libraries]
    line, rule = "{:8}  {:11}  {:13}  {}".format, ["=" * n for n in (8, 11, 13, 16)]
    with contextlib.redirect_stdout(sys.stderr):  # NNabla and Deep500 log to stdout.
        rows = [
            line(
                name,
                " x ".join(map(str, shape)),
                *(f"{ratio:.2f}" for ratio in measure(make, shape)),
            )
            for name, make in chosen
            for shape in SHAPES
        ]
    head = line("Source", "Sample", "Copying aside", "Copying included")
    print(line(*rule), head, line(*rule), *rows, line(*rule), sep="\n")


if __name__ == "__main__":
    main()
