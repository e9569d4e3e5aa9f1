"""mxbridge.Module reads each source once, whatever fields it has, in either array mode."""

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon.data import ArrayDataset, DataLoader, SimpleDataset
from support import classes, mlp, weights

from mxbridge import DataIterLoader, DataLoaderIter, Module

X, Y = classes(10)


def fitted(**options):
    mx.random.seed(0)
    module = Module(mlp(), **options)
    module.fit(DataLoader(ArrayDataset(X, Y), 4), num_epoch=2, initializer=mx.init.Xavier())
    return module


def stream():
    batches = iter(np.split(X, 5))
    return type("Stream", (), {"__iter__": lambda _: (batch for batch in batches)})()


@pytest.mark.parametrize(
    "source",
    [
        stream,
        lambda: DataIterLoader(DataLoader(X, 2), num_batches=5),
        lambda: DataIterLoader(batch for batch in np.split(X, 5)),
        lambda: DataLoader(SimpleDataset([(row, "name.jpg") for row in X]), 4),
        lambda: DataLoader(ArrayDataset(X, Y, Y), 4),
    ],
)
def test_predict_takes_each_row_once_and_needs_no_labels(source):
    module = fitted()
    expected = module.predict(X).asnumpy()
    np.testing.assert_allclose(module.predict(source()).asnumpy(), expected, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"micro_batch": 1, "context": [mx.cpu(0), mx.cpu(1)]}])
def test_np_mode_changes_nothing(options, request):
    loader = DataLoader(ArrayDataset(X, Y), 4)

    def results():
        module = fitted(**options)
        outputs = module.predict(loader).asnumpy().tolist()
        return weights(module), outputs, module.score(loader, "acc")

    expected = results()
    request.getfixturevalue("np_mode")
    assert results() == expected
    assert mx.util.is_np_array()


def test_an_integer_is_not_rounded_on_its_way_into_the_executor():
    module, ids = fitted(), np.full((4, 5), 2**24 + 1)
    for source in ids, DataLoaderIter([ids], label_name=None, dtype=None):
        with pytest.raises(ValueError, match="holds 16777217"):
            module.predict(source)


def test_reset_false_is_refused_for_a_source_with_no_place():
    with pytest.raises(ValueError, match="Wrap it in a DataLoaderIter"):
        fitted().predict(DataLoader(X, 4), reset=False)
