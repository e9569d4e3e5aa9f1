"""RandomCrop gives a window of the zero-padded image, at any position with equal chance."""

import collections

import mxnet as mx
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from mxnet.gluon.data import ArrayDataset, DataLoader
from same_bits import check_same

from mxbridge import RandomCrop


def windows(image, width, height, pad):
    padded = np.pad(image, [(pad, pad), (pad, pad), (0, 0)])
    return {
        padded[top : top + height, left : left + width].tobytes()
        for top in range(padded.shape[0] - height + 1)
        for left in range(padded.shape[1] - width + 1)
    }


@settings(max_examples=50)
@given(
    shape=st.tuples(st.integers(1, 5), st.integers(1, 5), st.integers(1, 4)),
    size=st.tuples(st.integers(1, 8), st.integers(1, 8)),
    pad=st.integers(0, 4),
    dtype=st.sampled_from(["uint8", "float32"]),
)
def test_a_crop_is_a_window_of_the_padded_image_in_a_batch_too(shape, size, pad, dtype):
    image = np.arange(1, np.prod(shape) + 1, dtype=dtype).reshape(shape)
    possible = windows(image, *size, pad)
    assume(possible)
    crop = RandomCrop(size, pad)(mx.nd.array(image, dtype=dtype))
    assert crop.shape == (size[1], size[0], shape[2])
    assert crop.asnumpy().tobytes() in possible
    dataset = ArrayDataset(mx.nd.array([image] * 5, dtype=dtype))
    check_same(DataLoader(dataset.transform_first(RandomCrop(size, pad)), 3))


def test_every_position_is_equally_likely():
    image, crop = np.arange(1, 13, dtype="uint8").reshape(3, 4, 1), RandomCrop((4, 3), 1)
    counts = collections.Counter(crop(image).asnumpy().tobytes() for _ in range(1800))
    assert set(counts) == windows(image, 4, 3, 1)
    assert 150 < min(counts.values()) <= max(counts.values()) < 250


@pytest.mark.parametrize(
    ("size", "pad"), [(0, 0), (2.5, 0), ((1, 2, 3), 0), ("4", 0), (4, -1), (4, (1, 1)), (4, True)]
)
def test_a_bad_argument_is_named(size, pad):
    with pytest.raises((TypeError, ValueError), match="^pad must" if size == 4 else "^size must"):
        RandomCrop(size, pad)


@pytest.mark.parametrize("shape", [(3, 32, 32), (32, 32), (32, 23, 3)])
def test_an_image_that_does_not_fit_is_refused_with_the_way_out(shape):
    with pytest.raises(ValueError, match=r"before ToTensor.*Resize"):
        RandomCrop(32, 4)(mx.nd.zeros(shape))
