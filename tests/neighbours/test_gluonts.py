import functools
import logging

import mxnet as mx
import numpy as np
import pytest
from gluonts.dataset.common import ListDataset
from gluonts.dataset.loader import TrainDataLoader, ValidationDataLoader, as_stacked_batches
from gluonts.itertools import Cyclic
from gluonts.mx import SimpleFeedForwardEstimator, Trainer
from gluonts.mx.batchify import batchify
from neighbour_support import descend, fit, run_docs, through_gluon, through_module
from support import batches_of, cut, loader_of, table

from mxbridge import DataIterLoader, DataLoaderIter, sliced

NAMES = {"data_name": {"data": "target"}, "label_name": {"label": "level"}}


class Line(mx.gluon.Block):
    """Notes the first column of its inputs, for the steps that the Trainer records."""

    def __init__(self):
        super().__init__()
        self.dense = mx.gluon.nn.Dense(1, in_units=3)
        self.initialize(mx.init.Zero())
        self.trained, self.validated = [], []

    def forward(self, *fields):
        if mx.autograd.is_recording():
            notes = self.trained if mx.autograd.is_training() else self.validated
            notes.append([field.asnumpy().reshape(len(field), -1)[:, 0] for field in fields])
        return (self.dense(fields[0]).reshape(-1) - fields[-1]) ** 2


def rows(notes, field=0):
    return [fields[field].tolist() for fields in notes]


def run_trainer(train, validation=None, epochs=2, batches=3):
    net = Line()
    trainer = Trainer(
        epochs=epochs, num_batches_per_epoch=batches, hybridize=False, add_default_callbacks=False
    )
    trainer(net, train, validation)
    return net


def array_iter(count, batch_size, folder):
    return mx.io.NDArrayIter(*table(count), batch_size)


def gluon_loader(count, batch_size, folder):
    return loader_of(count, batch_size)


def csv_iter(count, batch_size, folder):
    paths = [str(folder / f"{count}-{name}.csv") for name in "xy"]
    for path, values in zip(paths, table(count)):
        np.savetxt(path, values, delimiter=",")
    return mx.io.CSVIter(
        data_csv=paths[0], data_shape=(3,), label_csv=paths[1], batch_size=batch_size
    )


SOURCES = pytest.mark.parametrize("source", [array_iter, csv_iter, gluon_loader])


@SOURCES
def test_the_trainer_trains_and_validates_as_on_plain_dicts(source, tmp_path):
    train, validation = (DataIterLoader(source(n, 4, tmp_path), as_dict=True) for n in (10, 7))
    net = run_trainer(train, validation)
    assert rows(net.trained) == rows(net.trained, -1) == cut(range(10), 4) * 2
    assert rows(net.validated) == cut(range(7), 4) * 2

    data, labels = table(10)
    plain = [{"x": mx.nd.array(data[i]), "y": mx.nd.array(labels[i])} for i in cut(range(10), 4)]
    expected = run_trainer(plain).dense.weight.data().asnumpy()
    assert expected.all()
    np.testing.assert_array_equal(net.dense.weight.data().asnumpy(), expected)


@SOURCES
def test_short_epochs_train_every_row(source, tmp_path):
    loader = DataIterLoader(source(18, 4, tmp_path), as_dict=True, num_batches=2)
    net = run_trainer(loader, epochs=5, batches=2)
    assert rows(net.trained) == cut(range(18), 4) * 2


def test_the_network_gets_fields_in_the_declared_order():
    data, labels = table(4)
    source = mx.io.NDArrayIter({"a": data + 100, "z": data}, {"m": labels + 200}, 4)
    declared = DataLoaderIter(source, ["z", "a"], "m")
    loader = DataIterLoader(declared, as_dict=True)
    assert list(loader.peek()) == ["z", "a", "m"]
    (fields,) = run_trainer(loader, epochs=1).trained
    assert [field[0] for field in fields] == [0, 100, 200]


def series(count):
    entries = [
        {
            "start": "2020-01-01",
            "item_id": f"shop {row}",
            "level": np.full(1, row),
            "target": values,
        }
        for row, values in enumerate(table(count)[0])
    ]
    return ListDataset(entries, freq="D")


def endless(count=10, **options):
    return TrainDataLoader(series(count), batch_size=4, stack_fn=batchify, **options)


def finite(count=10):
    return ValidationDataLoader(series(count), batch_size=4, stack_fn=batchify)


def test_fit_trains_on_the_endless_loader_and_validates_on_the_finite_one():
    scored = []
    seen, weights = fit(
        DataLoaderIter(endless(), **NAMES, num_batches=2),
        epochs=3,
        eval_data=DataLoaderIter(finite(7), **NAMES),
        eval_batch_end_callback=lambda p: scored.extend(batches_of([p.locals["eval_batch"]])),
    )
    expected = [row % 10 for row in range(24)]
    assert seen == cut(expected, 8)
    assert scored == cut(range(7), 4) * 3
    np.testing.assert_allclose(weights, descend(cut(expected, 4)), rtol=1e-5)


def test_fit_trains_on_the_finite_loader():
    seen, weights = through_module(finite(), epochs=2, **NAMES)
    assert seen == [list(range(10))] * 2
    np.testing.assert_allclose(weights, descend(cut(range(10), 4) * 2), rtol=1e-5)


def test_a_counted_loader_brings_its_own_length():
    data_iter = DataLoaderIter(endless(num_batches_per_epoch=2), **NAMES)
    assert len(data_iter) == 2
    assert fit(data_iter, epochs=3)[0] == cut([row % 10 for row in range(24)], 8)


def test_a_gluon_loop_trains_on_the_endless_loader():
    seen, _ = through_gluon(DataLoaderIter(endless(), **NAMES, num_batches=2), epochs=2)
    assert seen == cut([row % 10 for row in range(16)], 8)


@pytest.mark.parametrize(
    "make", [finite, lambda: as_stacked_batches(series(10), batch_size=4)], ids=["mxnet", "numpy"]
)
def test_strings_arrive_and_dates_are_left_out(make):
    assert {"start", "item_id"} < set(next(iter(make())))
    batches = list(DataIterLoader(make(), as_dict=True))
    assert [list(batch) for batch in batches] == [["item_id", "level", "target"]] * 3
    assert batches_of((batch["target"], batch["level"]) for batch in batches) == cut(range(10), 4)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_stack_fn_that_refills_its_buffers_changes_no_batch(prefetch):
    buffers = {"target": mx.nd.zeros((4, 3)), "level": mx.nd.zeros((4, 1))}

    def refill(entries):
        for name, buffer in buffers.items():
            buffer[:] = np.array([entry[name] for entry in entries])
        return buffers

    loader = TrainDataLoader(series(24), batch_size=4, stack_fn=refill)
    data_iter = DataLoaderIter(loader, **NAMES, num_batches=6, prefetch=prefetch)
    assert batches_of(data_iter) == cut(range(24), 4)


def test_the_arrays_that_batchify_made_are_served_without_a_copy():
    stack_fn = functools.partial(batchify, ctx=mx.cpu(1))
    loader = TrainDataLoader(series(10), batch_size=4, stack_fn=stack_fn)
    # A copy would be on cpu(0).
    assert next(DataLoaderIter(loader, **NAMES, num_batches=1)).data[0].context == mx.cpu(1)


def test_asking_for_a_date_is_an_error_that_names_it():
    with pytest.raises(TypeError, match="field 'start' holds Period values"):
        DataLoaderIter(finite(), "target", "start").peek()


ENDLESS = {
    "plain": endless,
    "shuffled": lambda: endless(shuffle_buffer_length=5),
    "stacked": lambda: as_stacked_batches(Cyclic(series(10)).stream(), batch_size=4),
}


@pytest.mark.parametrize("make", ENDLESS.values(), ids=ENDLESS)
def test_an_endless_loader_needs_a_count(make):
    with pytest.raises(ValueError, match=r"endless.*num_batches"):
        DataLoaderIter(make(), **NAMES)
    with pytest.raises(ValueError, match=r"endless.*num_batches"):
        DataIterLoader(make())
    assert len(list(DataIterLoader(make(), num_batches=7))) == 7


def test_an_estimators_own_loader_feeds_fit():
    np.random.seed(0)
    estimator = SimpleFeedForwardEstimator(prediction_length=1, context_length=1, batch_size=4)
    loader = estimator.create_training_data_loader(
        estimator.create_transformation().apply(series(10))
    )
    names = {"data": "future_target"}, {"label": "future_target"}
    with pytest.raises(ValueError, match=r"endless.*num_batches"):
        DataLoaderIter(loader, *names)
    (seen,), _ = fit(DataLoaderIter(loader, *names, num_batches=20))
    assert len(seen) == 80
    assert set(seen) == set(range(10))


def test_the_docs_run(tmp_path):
    assert "mse" in run_docs("GluonTS", tmp_path)


@pytest.mark.parametrize("wrap", [list, lambda dataset: dataset])
def test_a_dataset_is_not_taken_for_batches(wrap):
    dataset = ListDataset([{"start": "2024-01-01", "target": np.arange(60.0)}], freq="D")
    with pytest.raises(TypeError, match="GluonTS dataset"):
        DataIterLoader(wrap(dataset)).peek()


def test_the_trainer_gives_a_sliced_block_the_same_weights(caplog):
    class Loss(mx.gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.norm, self.dense = mx.gluon.nn.BatchNorm(), mx.gluon.nn.Dense(1)

        def hybrid_forward(self, F, x, y):
            return F.square(self.dense(self.norm(x)).reshape(-1) - y)

    def weights(net):
        x, y = map(mx.nd.array, table(16))
        batches = [{"x": x[at : at + 8], "y": y[at : at + 8]} for at in (0, 8)]
        net.initialize(mx.init.One())
        Trainer(epochs=2, num_batches_per_epoch=2, add_default_callbacks=False)(
            net, batches, batches
        )
        mx.nd.waitall()
        return np.hstack([p.data().asnumpy().ravel() for p in net.collect_params().values()])

    with caplog.at_level(logging.INFO, "mxbridge"):
        np.testing.assert_allclose(weights(sliced(Loss(), micro_batch=3)), weights(Loss()), 1e-4)
    assert "runs its 8 rows in slices" in caplog.text
