"""Compares a wrapped loader with the bare one, under the same seeds."""

import random

import mxnet as mx
import numpy as np

from mxbridge import DataIterLoader


def bits(source):
    batches = [batch if isinstance(batch, (tuple, list)) else [batch] for batch in list(source)]
    return [
        [(type(a), a.shape, a.dtype, a.asnumpy().tobytes()) for a in batch] for batch in batches
    ]


def seed(value):
    np.random.seed(value)
    random.seed(value)
    mx.random.seed(value)


def check_same(loader, path="whole-batch", between=lambda: None):
    seed(0)
    ours = DataIterLoader(loader)
    for epoch in range(2):
        found = bits(ours)
        seed(epoch)
        assert found == bits(loader)
        between()
        seed(epoch + 1)
    assert ours.stats.path == path, ours.stats.reason
    return ours.stats.reason
