"""The filler of a batch that has one real row for each device."""

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon.data import ArrayDataset, DataLoader
from support import Rows, loader_of, table

from mxbridge import DataIterLoader, DataLoaderIter, merge


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("options", [lambda _: {}, lambda ctx: {"ctx": ctx, "last_batch": "pad"}])
def test_batchnorm_learns_the_variance_that_it_learns_from_ndarrayiter(devices, options):
    x = np.random.randn(20 * 64 + devices, 16).astype("float32")
    y, ctx = np.arange(len(x)) % 3, list(map(mx.cpu, range(devices)))

    def variance(data):
        normed = mx.sym.BatchNorm(mx.sym.var("data"), name="bn")
        net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(normed, num_hidden=3), name="softmax")
        module = mx.mod.Module(net, context=ctx)
        module.fit(data, num_epoch=1)
        return module.get_params()[1]["bn_moving_var"].asnumpy().mean()

    ours = DataLoaderIter(DataLoader(ArrayDataset(x, y), 64), **options(ctx))
    assert variance(ours) == pytest.approx(variance(mx.io.NDArrayIter(x, y, 64)), rel=0.015)


class Noisy(Rows):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + np.random.rand(3), y


@pytest.mark.parametrize(
    "make",
    [
        lambda: loader_of(9, 4, shuffle=True),
        lambda: DataLoader(Noisy(9), 4, shuffle=True, num_workers=1),
        lambda: list(loader_of(9, 4)),
        lambda: DataIterLoader(loader_of(9, 4, shuffle=True)),
        lambda: merge(*(DataLoader(column, 4) for column in table(9))),
    ],
)
def test_a_pass_resumed_at_the_last_batch_has_the_same_filler(make):
    def rest(it):
        return [batch.data[0].asnumpy().tolist() for _ in range(2) for batch in it]

    with DataLoaderIter(make(), last_batch="pad") as it:
        next(it), next(it)
        state = it.state_dict()
        expected = rest(it)
    with DataLoaderIter(make(), last_batch="pad") as resumed:
        resumed.load_state_dict(state)
        assert rest(resumed) == expected
    assert len(np.unique(expected[0], axis=0)) == 4


def test_changing_a_batch_in_place_does_not_reach_the_next_ones_filler():
    labels = []
    for batch in DataLoaderIter(loader_of(9, 4), last_batch="pad"):
        labels = batch.label[0].asnumpy().tolist()
        batch.label[0][:] = -1
    assert labels == [8, 4, 5, 6]
