"""mxbridge.Module stands in for stock Module, and takes any source."""

import inspect

import numpy as np
import pytest
from device_support import (
    SGD,
    SLICED,
    S,
    assert_close,
    assert_same_weights,
    batches,
    bound,
    classifier,
    devices,
    first_weights,
    fit,
    loader,
    mx,
    on_each_kind,
    reference,
    scores,
    stock_outputs,
    table,
)
from support import csv_uri

import mxbridge


def test_csv_filler_never_trains(tmp_path):
    x, y = table(10)
    np.savetxt(tmp_path / "x", x, delimiter=",")
    np.savetxt(tmp_path / "y", y, delimiter=",")
    data = mx.io.CSVIter(
        data_csv=csv_uri(tmp_path / "x"),
        data_shape=(4,),
        label_csv=csv_uri(tmp_path / "y"),
        batch_size=4,
        label_name="softmax_label",
    )
    expected, start = reference(classifier(), x, y, 4, epochs=3)
    module = fit(classifier(), data, start, 3, {"eval_data": data}, **SLICED)
    assert_same_weights(module, expected)
    assert_close(module.predict(data), stock_outputs(expected, x))


def test_training_metric_counts_each_row_once():
    metric = mx.metric.Accuracy()
    fit(classifier(), mx.io.NDArrayIter(*table(10), 8), None, 1, {"eval_metric": metric}, **SLICED)
    assert metric.num_inst == 10


def test_a_state_saved_in_a_callback_goes_on_after_the_batch_just_trained():
    (x, y), seen = table(10), []
    data = mxbridge.DataLoaderIter(loader(x, y, 4), last_batch="pad")
    callback = lambda param: seen.append((param.locals["data_batch"], data.state_dict(param)))  # noqa: E731
    fit(classifier(), data, None, 1, {"batch_end_callback": callback}, **SLICED)
    assert [batch.pad for batch, _ in seen] == [0, 0, 2]
    for trained, (_, state) in enumerate(seen[:2], 1):
        resumed = mxbridge.DataLoaderIter(loader(x, y, 4), last_batch="pad")
        resumed.load_state_dict(state)
        rest = [batch.data[0].asnumpy()[: 4 - batch.pad] for batch in resumed]
        assert_close(np.concatenate(rest), x[4 * trained :])


def test_fit_shows_stocks_arguments_and_its_own():
    ours, stocks = (inspect.signature(k.fit).parameters for k in (mxbridge.Module, mx.mod.Module))
    assert list(ours) == [*stocks, "checkpoint", "checkpoint_every"]


def test_a_source_without_batches_is_named():
    empty = mx.io.ResizeIter(mx.io.NDArrayIter(*table(8), 4), 0)
    with pytest.raises(ValueError, match="no batch, even after reset"):
        fit(classifier(), empty, None)


def test_predicting_on_one_array_does_not_drop_out():
    module, x = bound(mxbridge.Module, scores(S.Dropout(S.var("data"))), 8), table(8)[0]
    assert_close(module.predict(x), bound(mx.mod.Module, scores(), 8).predict(x))


def test_inputs_are_matched_by_name():
    (a, y), (b, _) = table(10), table(10, seed=1)
    symbol = classifier(S.var("b") - 2 * S.var("a"))
    module = fit(symbol, mx.io.NDArrayIter({"a": a, "b": b}, y, 4), None, data_names=["b", "a"])
    stock = mx.mod.Module(classifier())
    stock.bind([("data", (10, 4))], [("softmax_label", (10,))])
    stock.set_params(*module.get_params())
    for source in [
        [(b, a, y)],
        [{"softmax_label": y, "a": a, "b": b}],
        mxbridge.DataLoaderIter([(a, b, y)], ["a", "b"]),
        mxbridge.DataLoaderIter([(b, a, y)], ["b", "a"]),
    ]:
        assert_close(module.predict(source), stock.predict(b - 2 * a))


@pytest.mark.parametrize(
    "source",
    [
        lambda x, y: mx.io.NDArrayIter(x, y, 4, label_name="target"),
        lambda x, y: mxbridge.DataLoaderIter(loader(x, y, 4), label_name="target"),
        lambda x, y: [{"data": x, "target": y}],
    ],
)
def test_a_mismatch_lists_both_sides(source):
    with pytest.raises(ValueError, match=r"(?s)softmax_label.*target"):
        fit(classifier(), source(*table(8)), None)


def test_a_label_that_the_symbol_lacks_is_named():
    symbol = S.SoftmaxOutput(scores(), S.var("label"))
    with pytest.warns(UserWarning), pytest.raises(ValueError, match=r"softmax_label.*'label'"):
        fit(symbol, loader(*table(8), 4), None)


def test_missing_labels_are_not_replaced_by_old_ones():
    module = bound(mxbridge.Module, classifier(), 4)
    with pytest.raises(ValueError, match="softmax_label"):
        module.forward_backward(next(batches(table(4)[0], None, 4)))


@pytest.mark.parametrize("source", [loader, mx.io.NDArrayIter])
def test_training_needs_no_labels(source):
    x, _ = table(11, (3,))
    data = S.var("data")
    symbol = S.MakeLoss(S.square(scores(data) - data))
    expected, start = reference(symbol, x, None, 8)
    assert_same_weights(fit(symbol, source(x, None, 8), start, **SLICED), expected)


@pytest.mark.parametrize("source", [loader, mx.io.NDArrayIter])
def test_column_labels_serve_as_flat_ones(source):
    x, y = table(11)
    expected, start = reference(classifier(), x, y, 8)
    module = fit(classifier(), source(x, y[:, None], 8), start, **SLICED)
    assert_same_weights(module, expected)
    assert module.score(source(x, y[:, None], 8), "acc") == module.score(source(x, y, 8), "acc")


def test_a_loader_gets_the_types_that_the_symbol_declares():
    ids = np.arange(5) + 2**24
    module = mxbridge.Module(S.var("data", dtype="int64") + 0, label_names=None)
    module.bind([mx.io.DataDesc("data", (4,), "int64")], for_training=False)
    module.init_params()
    assert module.predict(loader(ids, None, 4)).asnumpy().tolist() == ids.tolist()


@on_each_kind
def test_predict_gathers_on_the_first_device_with_or_without_labels(kind):
    x, y = table(11)
    ctx = devices(kind, 3)[::-1]
    expected = bound(mx.mod.Module, classifier(), 11).predict(x)
    module = bound(mxbridge.Module, classifier(), 8, context=ctx)
    plain = bound(mxbridge.Module, S.softmax(scores()), 8, {"for_training": False}, context=ctx)
    for each in (module, plain):
        generator = (part for part in (x[:8], x[8:]))
        for source in (
            loader(x, y, 8),
            loader(x, None, 8),
            mx.io.NDArrayIter(x, None, 8),
            generator,
            x,
        ):
            outputs = each.predict(source)
            assert outputs.context == ctx[0]
            assert_close(outputs, expected)
    assert [b[0].shape for b in module.predict(loader(x, y, 8), merge_batches=False)] == [
        (8, 3),
        (3, 3),
    ]


def test_reset_false_goes_on_where_the_iterator_stands():
    x, y = table(11)
    module, data = bound(mxbridge.Module, classifier(), 4), mx.io.NDArrayIter(x, y, 4)
    data.next()
    assert_close(module.predict(data, reset=False), module.predict(x[4:]))


def test_a_module_without_label_names_predicts_through_softmax_output():
    x, _ = table(11)
    module = mxbridge.Module(classifier(), label_names=None, context=devices("cpu", 2))
    module.bind([("data", (8, 4))], for_training=False)
    module.set_params(first_weights(scores(), data=(1, 4)), {}, allow_missing=True)
    assert_close(
        module.predict(loader(x, None, 8)), bound(mx.mod.Module, classifier(), 11).predict(x)
    )


@pytest.mark.parametrize("saver", [mxbridge.Module, mx.mod.Module])
def test_checkpoints_load_in_the_other_class(saver, tmp_path):
    x, y = table(16)
    expected, start = reference(classifier(), x, y, 8)
    options = {"optimizer_params": SGD}
    first = saver(classifier())
    first.fit(mx.io.NDArrayIter(x, y, 8), arg_params=start, num_epoch=1, **options)
    first.save_checkpoint(str(tmp_path / "net"), 1, save_optimizer_states=True)
    if saver is mx.mod.Module:
        second = mxbridge.Module.load(str(tmp_path / "net"), 1, True, micro_batch=3)
        assert isinstance(second, mxbridge.Module)
    else:
        second = mx.mod.Module.load(str(tmp_path / "net"), 1, True)
    second.fit(mx.io.NDArrayIter(x, y, 8), begin_epoch=1, num_epoch=2, **options)
    assert_same_weights(second, expected)


def test_a_stock_iterator_serves_after_fit_as_it_does_with_stock_module():
    (a, y), (b, _) = table(12), table(12, seed=1)
    heads = [S.SoftmaxOutput(scores(S.var("b") - 2 * S.var("a")), name="first")]
    heads.append(S.SoftmaxOutput(-heads[0].get_children()[0], name="second"))
    labels = {"first_label": y, "second_label": (y + 1) % 3}
    start, results = first_weights(scores(), data=(1, 4)), []
    for kind in mx.mod.Module, mxbridge.Module:
        data = mx.io.NDArrayIter({"a": a, "b": b}, labels, 4)
        module = kind(S.Group(heads), ["b", "a"], ["second_label", "first_label"])
        module.fit(data, arg_params=start, optimizer_params=SGD, num_epoch=3)
        module.forward(next(data), is_train=False)
        results.append([*module.get_outputs()[0].asnumpy().flat, module.score(data, "ce")[0][1]])
    assert_close(*results)


def test_reset_false_matches_inputs_by_name():
    (a, y), (b, _) = table(8), table(8, seed=1)
    module = fit(classifier(S.var("b") - 2 * S.var("a")), [(b, a, y)], None, data_names=["b", "a"])
    data = mx.io.NDArrayIter({"a": a, "b": b}, y, 4)
    assert_close(module.predict(data, reset=False), module.predict([(b, a)]))


@pytest.mark.parametrize("use", [mxbridge.Module, lambda net: mxbridge.plan_memory(net, {})])
def test_a_block_is_told_how_to_become_a_symbol(use):
    with pytest.raises(TypeError, match="Trace a HybridBlock"):
        use(mx.gluon.nn.Dense(3))


def test_a_shape_needs_a_name():
    with pytest.raises(TypeError, match="inputs' names"):
        mxbridge.plan_memory(classifier(), (8, 4))
