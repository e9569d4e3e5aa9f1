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


class Drawn(mx.io.DataIter):
    """Each reset draws an order, and so does the first read."""

    provide_data, provide_label = [("data", (2, X.shape[1]))], [("softmax_label", (2,))]

    def __init__(self):
        super().__init__(2)
        self.random, self.left = np.random.RandomState(0), None

    def reset(self):
        self.left = np.split(self.random.permutation(10), 5)

    def next(self):
        if self.left is None:
            self.reset()
        if not self.left:
            raise StopIteration
        rows = self.left.pop()
        return mx.io.DataBatch([mx.nd.array(X[rows])], [mx.nd.array(Y[rows])], 0)


def test_fit_sees_stocks_orders_behind_a_prefetching_iter():
    def labels_seen(kind):
        def note(param):
            seen.append(param.locals["data_batch"].label[0].asnumpy().tolist())

        seen, module, batches = [], kind(mlp()), mx.io.PrefetchingIter(Drawn())
        for _ in range(2):
            module.fit(batches, num_epoch=2, batch_end_callback=note)
        return seen

    assert labels_seen(Module) == labels_seen(mx.mod.Module)
