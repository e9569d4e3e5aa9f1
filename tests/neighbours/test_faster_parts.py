"""GluonCV's and GluonNLP's crops and batchify functions run in NumPy, to their own bits."""

import random
import warnings

import mxnet as mx
import numpy as np
import pytest
from gluoncv.data import batchify as cv
from gluoncv.data.transforms import RandomCrop
from gluonnlp.data import batchify as nlp
from hypothesis import given, settings
from hypothesis import strategies as st
from mxnet.gluon.data import ArrayDataset, DataLoader, SimpleDataset
from mxnet.gluon.data.vision import transforms as T

from mxbridge import DataIterLoader


def bits(item):
    if isinstance(item, mx.nd.NDArray):
        return [(item.shape, item.dtype, item.asnumpy().tobytes())]
    return [field for part in item for field in bits(part)]


def check_same(loader):
    outcomes, ours = [], DataIterLoader
    for wrap in iter, ours:
        for generator in random, np.random, mx.random:
            generator.seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # GluonNLP's Pad would rather not get NDArrays.
            outcomes.append((bits(source := wrap(loader)), random.random()))
    assert outcomes[0] == outcomes[1]
    return source.stats


@settings(max_examples=60)
@given(
    size=st.sampled_from([8, (6, 10), 14]),
    pad=st.sampled_from([None, 0, 2, ((1, 0), (0, 3), (0, 0))]),
    interpolation=st.sampled_from([2, 10]),
    before=st.sampled_from([[], [T.RandomFlipTopBottom()]]),
    after=st.sampled_from([[], [T.RandomFlipLeftRight()], [T.RandomBrightness(0.3)]]),
    ending=st.sampled_from([[], [T.ToTensor(), T.Normalize(0.4, 0.2)]]),
    listed=st.booleans(),
)
def test_gluoncvs_random_crop(size, pad, interpolation, before, after, ending, listed):
    pixels = mx.nd.array(np.random.RandomState(0).randint(0, 256, (7, 10, 12, 3)), dtype="uint8")
    chain = T.Compose([*before, RandomCrop(size, pad, interpolation), *after, *ending])
    dataset = ArrayDataset(list(pixels) if listed else pixels, np.arange(7)).transform_first(chain)
    stats = check_same(DataLoader(dataset, 4, shuffle=True))
    assert stats.path == "whole-batch" or isinstance(pad, tuple)


HOLDERS = {
    "NumPy": lambda values: values,
    "NDArray": lambda values: mx.nd.array(values, dtype=values.dtype),
    "list": lambda values: values.tolist(),
}
PADS = {
    "GluonCV": lambda: cv.Pad(pad_val=-1),
    "GluonCV with lengths": lambda: cv.Pad(ret_length=True),
    "GluonNLP": lambda: nlp.Pad(pad_val=1),
    "GluonNLP with lengths": lambda: nlp.Pad(pad_val=0.5, ret_length=True),
    "GluonNLP with a type": lambda: nlp.Pad(pad_val=0, dtype="int32"),
    "GluonNLP rounded": lambda: nlp.Pad(pad_val=0, round_to=4),
}


@settings(max_examples=200)
@given(
    pad=st.sampled_from(list(PADS)),
    stack=st.sampled_from([cv.Stack(), nlp.Stack()]),
    join=st.sampled_from([cv.Tuple, nlp.Tuple]),
    holder=st.sampled_from(list(HOLDERS)),
    dtype=st.sampled_from(["int32", "int64", "float32", "float64"]),
    rest=st.sampled_from([(), (5,)]),
    width=st.sampled_from([2, 9000]),
    lengths=st.lists(st.integers(1, 6), min_size=1, max_size=7),
)
def test_stack_and_pad(pad, stack, join, holder, dtype, rest, width, lengths):
    def made(*shape):
        return HOLDERS[holder]((np.random.rand(*shape) * 99).astype(dtype))

    samples = [(made(width), made(length, *rest), length) for length in lengths]
    batchify = join(stack, PADS[pad](), nlp.Stack("float16"))
    check_same(DataLoader(SimpleDataset(samples), 3, batchify_fn=batchify))


@pytest.mark.parametrize("pad", [cv.Pad(), cv.Pad(axis=(0, 1)), cv.Pad(axis=1)])
def test_a_pad_along_other_axes_is_left_to_gluoncv(pad):
    samples = [np.ones((3, 4), "float32"), np.ones((2, 3), "float32")]
    check_same(DataLoader(SimpleDataset(samples), 2, batchify_fn=pad))
