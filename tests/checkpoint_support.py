"""A small job with all that a checkpoint must carry. As a script, it runs one from JSON options."""

import json
import os
import random
import signal
import sys

import numpy as np
from device_support import S, mx, table
from mxnet.gluon.data import ArrayDataset, DataLoader

import mxbridge

ROWS, SIZE, EPOCHS = 43, 8, 3


class Crash(BaseException):
    pass


def network(hidden=6, dropout=0.3, **loss):
    net = S.FullyConnected(S.var("data"), num_hidden=hidden, name="fc1")
    net = S.Dropout(S.tanh(S.BatchNorm(net, fix_gamma=False, name="bn")), p=dropout)
    return S.SoftmaxOutput(S.FullyConnected(net, num_hidden=3, name="fc2"), name="softmax", **loss)


def noisy(x):
    drawn = mx.nd.random.uniform(shape=1).asscalar() + np.random.rand() + random.random()
    return (x + drawn / 10).astype("float32")


class Generated(mx.io.DataIter):
    """Written as many old examples are, with a generator of its own that each epoch draws from."""

    def __init__(self, x, y):
        super().__init__(SIZE)
        self.x, self.y, self.random = x, y, np.random.RandomState(5)
        self.provide_data, self.provide_label = [("data", (SIZE, 4))], [("softmax_label", (SIZE,))]

    def __iter__(self):
        order = self.random.permutation(len(self.x))
        for rows in order[: len(order) // SIZE * SIZE].reshape(-1, SIZE):
            yield mx.io.DataBatch([mx.nd.array(self.x[rows])], [mx.nd.array(self.y[rows])], 0)


def drawing_from(generator):
    class Drawing(Generated):
        def __init__(self, x, y):
            super().__init__(x, y)
            self.own = generator(5)

        def __iter__(self):
            self.random = np.random.RandomState(int(self.own.random() * 1000))
            return super().__iter__()

    return Drawing


class Indexed(Generated):
    """Each reset shuffles the order that it had, and counts an epoch that changes the data."""

    def __init__(self, x, y):
        super().__init__(x, y)
        self.index, self.epoch = np.arange(len(x)), 0
        self.reset()

    def reset(self):
        np.random.shuffle(self.index)
        self.epoch += 1

    def __iter__(self):
        for rows in self.index[: len(self.x) // SIZE * SIZE].reshape(-1, SIZE):
            x = self.x[rows] / self.epoch
            yield mx.io.DataBatch([mx.nd.array(x)], [mx.nd.array(self.y[rows])], 0)


def sampled(x, y, **options):
    sampler = mxbridge.EpochSampler(len(x), SIZE, shuffle=True)
    return DataLoader(ArrayDataset(x, y).transform_first(noisy), batch_sampler=sampler, **options)


SOURCES = {
    "array_iter": lambda x, y: mx.io.NDArrayIter(x, y, SIZE, shuffle=True),
    "users_iter": Generated,
    "indexed": Indexed,
    "numpy_generator": drawing_from(np.random.default_rng),
    "python_generator": drawing_from(random.Random),
    "loader": lambda x, y: DataLoader(ArrayDataset(x, y).transform_first(noisy), SIZE, True),
    "workers": lambda x, y: DataLoader(
        ArrayDataset(x, y).transform_first(noisy), SIZE, True, num_workers=2
    ),
    "sampler": sampled,
    "adapter": lambda x, y: mxbridge.DataLoaderIter(mx.io.NDArrayIter(x, y, SIZE, shuffle=True)),
    "prefetching": lambda x, y: mx.io.PrefetchingIter(SOURCES["array_iter"](x, y)),
    "counted": lambda x, y: mxbridge.DataLoaderIter(
        DataLoader(ArrayDataset(x, y), SIZE, True), num_batches=5
    ),
    "list": lambda x, y: [(x[i : i + SIZE], y[i : i + SIZE]) for i in range(0, len(x), SIZE)],
}


def seed_all(seed=1):
    for generator in random, np.random, mx.random:
        generator.seed(seed)


def run(
    folder,
    source="array_iter",
    devices=1,
    rows=ROWS,
    symbol=None,
    module=(),
    seed=1,
    data_seed=0,
    watch=None,
    **options,
):
    """Gives the weights, and what the callbacks saw. ``watch`` is called after each batch."""
    seed_all(seed)
    seen = []

    def note(param):
        seen.append([param.epoch, param.nbatch, param.eval_metric.get()[1]])
        if watch:
            watch(param)

    schedule = mx.lr_scheduler.FactorScheduler(4, 0.7, base_lr=0.05)
    options = {
        "optimizer": "adam",
        "optimizer_params": {"learning_rate": 0.05, "lr_scheduler": schedule},
        "eval_metric": ["acc", "ce"],
        "num_epoch": EPOCHS,
        "checkpoint_every": 4,
        **options,
    }
    contexts = [mx.cpu(i) for i in range(devices)]
    trained = mxbridge.Module(
        network() if symbol is None else symbol, context=contexts, **dict(module)
    )
    data = SOURCES.get(source, source)(*table(rows, seed=data_seed))
    trained.fit(data, batch_end_callback=note, checkpoint=folder, **options)
    return bits(trained), seen


def bits(module):
    arguments, auxiliary = module.get_params()
    return {name: a.asnumpy().tobytes().hex() for name, a in {**arguments, **auxiliary}.items()}


def at(epoch, nbatch, action):
    return lambda param: action() if (param.epoch, param.nbatch) == (epoch, nbatch) else None


def crash(*_):
    raise Crash


def terminate(*_):
    signal.raise_signal(signal.SIGTERM)


def contents(folder):
    return {path: path.read_bytes() for path in folder.glob("checkpoint-*/*")}


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    if stop := given.pop("stop", None):
        epoch, nbatch, name, whole_group = stop
        send = os.killpg if whole_group else os.kill
        given["watch"] = at(epoch, nbatch, lambda: send(os.getpid(), getattr(signal, name)))
    print(json.dumps(run(**given)))
