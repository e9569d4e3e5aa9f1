import mxnet as mx
import numpy as np
import pytest
from gluoncv.data import RandomTransformDataLoader
from gluoncv.data.batchify import Append, Pad, Stack, Tuple
from mxnet.gluon.data import DataLoader, SimpleDataset
from neighbour_support import RATE, descend, run_docs
from support import cut, ids_of, rows_of

from mxbridge import DataIterLoader, DataLoaderIter

ROWS = 22
ADAPTERS = pytest.mark.parametrize("adapter", [DataLoaderIter, DataIterLoader])


def image(row, side):
    return np.full((3, side, side), row, "float32")


def boxes(row):
    return np.full((1 + row % 3, 5), row, "float32")


class Resize:
    def __init__(self, side):
        self.side = side

    def __call__(self, row):
        return image(row, self.side), np.float32(row)


def multi_scale(**options):
    np.random.seed(0)
    rows = SimpleDataset(list(range(ROWS)))
    return RandomTransformDataLoader(
        [Resize(4), Resize(6), Resize(8)], rows, batch_size=4, **options
    )


@pytest.mark.parametrize("num_workers", [0, 2])
def test_fit_follows_images_that_change_size(num_workers):
    pooled = mx.sym.Pooling(mx.sym.var("data"), global_pool=True, pool_type="max")
    line = mx.sym.FullyConnected(pooled, num_hidden=1, no_bias=True, name="line")
    module = mx.mod.Module(mx.sym.LinearRegressionOutput(line, name="softmax"))
    batches = []
    with DataLoaderIter(multi_scale(num_workers=num_workers), last_batch="keep") as data_iter:
        module.fit(
            data_iter,
            num_epoch=2,
            eval_metric="mse",
            initializer=mx.init.Zero(),
            optimizer_params={"learning_rate": RATE / 10, "rescale_grad": 1.0},
            batch_end_callback=lambda p: batches.append(p.locals["data_batch"]),
        )
    assert list(map(ids_of, batches)) == cut(range(ROWS), 4) * 2
    assert {batch.data[0].shape[-1] for batch in batches} == {4, 6, 8}
    weights = module.get_params()[0]["line_weight"].asnumpy().ravel()
    np.testing.assert_allclose(weights, descend(cut(range(ROWS), 4) * 2, RATE / 10), rtol=1e-5)


@ADAPTERS
def test_each_row_comes_once_when_the_last_batch_has_a_size_of_its_own(adapter):
    assert rows_of(adapter(multi_scale())) == list(range(ROWS))


@pytest.mark.parametrize("num_workers", [0, 2])
def test_padded_boxes_come_as_gluoncv_gives_them(num_workers):
    samples = SimpleDataset([(image(row, 4), boxes(row)) for row in range(7)])
    batchify_fn = Tuple(Stack(), Pad(pad_val=-1))
    loader = DataLoader(samples, 2, batchify_fn=batchify_fn, num_workers=num_workers)
    with DataLoaderIter(loader, last_batch="keep") as data_iter:
        batches = list(data_iter)
    expected = list(DataLoader(samples, 2, batchify_fn=batchify_fn))
    assert [batch.provide_label[0].shape for batch in batches] == [b.shape for _, b in expected]
    for batch, fields in zip(batches, expected):
        for ours, theirs in zip(batch.data + batch.label, fields):
            np.testing.assert_array_equal(ours.asnumpy(), theirs.asnumpy())


UNEVEN = SimpleDataset([(image(row, 4 + row), boxes(row)) for row in range(6)])
LOADERS = {
    "gluon": lambda **options: DataLoader(UNEVEN, **options),
    "random-transform": lambda **options: RandomTransformDataLoader(
        [lambda *fields: fields], UNEVEN, **options
    ),
}


@ADAPTERS
@pytest.mark.parametrize("expand", [True, False])
@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_append_gets_an_error_that_names_the_batchify(make, expand, adapter):
    loader = make(batch_size=3, batchify_fn=Tuple(Append(expand), Append(expand)))
    with pytest.raises(ValueError, match="Stack or Pad"):
        adapter(loader).peek()


def test_append_works_with_one_image_in_a_batch():
    loader = DataLoader(UNEVEN, 1, batchify_fn=Tuple(Append(), Append()))
    shapes = [(images.shape, labels.shape) for images, labels in DataIterLoader(loader)]
    assert shapes == [((1, *picture.shape), (1, *labels.shape)) for picture, labels in UNEVEN]


@ADAPTERS
def test_uneven_images_get_an_error_that_names_the_batchify(adapter):
    with pytest.raises(ValueError, match=r"ragged.*Pad"):
        adapter(DataLoader(UNEVEN, 3)).peek()


def test_the_advised_batchify_works():
    loader = DataLoader(UNEVEN, 3, batchify_fn=Tuple(Pad(axis=(1, 2)), Pad(pad_val=-1)))
    batches = list(DataLoaderIter(loader))
    assert [batch.data[0].shape for batch in batches] == [(3, 3, 6, 6), (3, 3, 9, 9)]
    assert list(map(ids_of, batches)) == cut(range(6), 3)


def test_the_docs_run(tmp_path):
    assert "(8, 3, 5)" in run_docs("GluonCV", tmp_path)
