"""A short last batch costs stock Module no memory under cuDNN's autotuning."""

import mxbridge

# isort: split
import mxnet as mx
import numpy as np
from simulator import driver


def peak(last_batch):
    net = mx.sym.Convolution(mx.sym.var("data"), kernel=(1, 1), num_filter=64)
    net = mx.sym.Pooling(net, global_pool=True).flatten()
    module = mx.mod.Module(mx.sym.SoftmaxOutput(net, name="softmax"), context=mx.gpu())
    batches = [(np.zeros((rows, 1, 64, 64), "f"), np.zeros(rows)) for rows in (32, 32, 30)]
    module.fit(mxbridge.DataLoaderIter(batches, last_batch=last_batch), num_epoch=2)
    mx.nd.waitall()
    return driver.peaks()[0]


def test_the_short_batch_is_not_tuned(simulate):
    assert simulate(peak, "auto") < simulate(peak, "keep") - 16
