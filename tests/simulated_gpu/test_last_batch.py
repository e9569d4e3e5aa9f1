"""A short last batch costs stock Module no memory under cuDNN's autotuning."""

import mxbridge

# isort: split
import mxnet as mx
import numpy as np
import pytest
from simulator import driver


def peak(last_batch, gpus):
    net = mx.sym.Convolution(mx.sym.var("data"), kernel=(1, 1), num_filter=64)
    net = mx.sym.Pooling(net, global_pool=True).flatten()
    ctx = list(map(mx.gpu, range(gpus)))
    module = mx.mod.Module(mx.sym.SoftmaxOutput(net, name="softmax"), context=ctx)
    batches = [(np.zeros((rows, 1, 64, 64), "f"), np.zeros(rows)) for rows in (32, 32, 30)]
    module.fit(mxbridge.DataLoaderIter(batches, last_batch=last_batch), num_epoch=2)
    mx.nd.waitall()
    return sum(driver.peaks())


@pytest.mark.parametrize("gpus", [1, 2])
def test_the_short_batch_is_not_tuned(simulate, gpus):
    assert simulate(peak, "auto", gpus) < simulate(peak, "keep", gpus) - 8
