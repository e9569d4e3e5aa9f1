"""mxbridge.Module trains as one device would on unpadded batches, however the rows are cut."""

import warnings

import numpy as np
import pytest
from device_support import (
    SGD,
    SLICED,
    S,
    assert_close,
    assert_same_weights,
    batches,
    classifier,
    devices,
    fit,
    loader,
    mx,
    on_each_kind,
    reference,
    scores,
    stock_outputs,
    table,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import mxbridge

SOURCES = {
    "gluon": loader,
    "padded": lambda x, y, size: mxbridge.DataLoaderIter(loader(x, y, size), last_batch="pad"),
    "stock": lambda x, y, size: (
        mx.io.NDArrayIter(x, y, size) if len(x) >= size else loader(x, y, size)
    ),
}


def row_losses():
    return -S.pick(S.log_softmax(scores()), S.var("softmax_label"))


LOSSES = {
    "sum": classifier,
    "batch": lambda: classifier(normalization="batch"),
    "mean": lambda: S.MakeLoss(2 * S.mean(row_losses())),
    "shifted": lambda: S.MakeLoss(1 - S.mean(-row_losses())),
    "total": lambda: S.make_loss(S.sum(row_losses())),
}


@pytest.mark.slow
@on_each_kind
@settings(max_examples=60)
@given(
    count=st.integers(1, 8),
    size=st.integers(1, 16),
    rows=st.integers(1, 30),
    micro_batch=st.none() | st.integers(1, 4),
    source=st.sampled_from(sorted(SOURCES)),
    loss=st.sampled_from(sorted(LOSSES)),
    loads=st.none() | st.lists(st.integers(1, 4), min_size=8, max_size=8),
)
def test_weights_match_one_device(kind, count, size, rows, micro_batch, source, loss, loads):
    x, y = table(rows)
    ctx, symbol = devices(kind, count), LOSSES[loss]()
    expected, start = reference(symbol, x, y, size if source == "padded" else min(size, rows))
    options = {"context": ctx, "work_load_list": loads and loads[: len(ctx)]}
    if loss not in ("sum", "total"):
        options["loss_scope"] = "batch"
    data = SOURCES[source](x, y, size)
    module = fit(
        symbol, data, start, 2, {"eval_metric": "loss"}, micro_batch=micro_batch, **options
    )
    assert_same_weights(module, expected)


@on_each_kind
@pytest.mark.parametrize("count", range(1, 9))
def test_every_tail_trains_scores_and_predicts_each_row_once(kind, count):
    size = 14
    x, y = table(size * size)
    tails = [next(batches(x[i * size :], y[i * size :], i + 1)) for i in range(size)]
    expected, start = reference(classifier(), x, y, size, steps=tails)
    module = mxbridge.Module(classifier(), context=devices(kind, count))
    module.bind([("data", (size, 4))], [("softmax_label", (size,))])
    module.init_params(arg_params=start)
    module.init_optimizer(optimizer_params=SGD)
    for i, batch in enumerate(batches(x, y, size)):
        batch.pad = size - i - 1
        module.forward_backward(batch)
        module.update()
    assert_same_weights(module, expected)

    for rows in range(size + 1, 2 * size + 1):
        data, metric = mx.io.NDArrayIter(x[:rows], y[:rows], size), mx.metric.Accuracy()
        outputs = expected.predict(data).asnumpy()
        module.score(data, metric)
        assert (metric.sum_metric, metric.num_inst) == (sum(outputs.argmax(1) == y[:rows]), rows)
        assert_close(module.predict(data), outputs)


@on_each_kind
@pytest.mark.parametrize("kvstore", [None, "local", "device", "object"])
@pytest.mark.parametrize("on_kvstore", "01")
def test_slices_take_the_same_steps_with_every_kvstore(kind, kvstore, on_kvstore, monkeypatch):
    x, y = table(25)
    expected, start = reference(classifier(), x, y, 12, optimizer="adam")
    monkeypatch.setenv("MXNET_UPDATE_ON_KVSTORE", on_kvstore)
    store = mx.kv.create("local") if kvstore == "object" else kvstore
    options = {"kvstore": store, "optimizer": "adam", "optimizer_params": {}}
    ctx = devices(kind, 3)
    module = fit(classifier(), loader(x, y, 12), start, 2, options, context=ctx, micro_batch=3)
    assert_same_weights(module, expected)


def recurrent(mode):
    cell = mx.rnn.FusedRNNCell(4, num_layers=2, mode=mode, bidirectional=True, prefix="rnn_")
    return cell.unroll(3, S.var("data"), layout="NTC", merge_outputs=True)[0]


def weight():
    return S.var("own_weight", shape=(4, 4), dtype="float32")


LAYERS = {
    "clip": lambda x: S.dot(x, S.clip(weight(), -0.3, 0.3)),
    "gemm2": lambda x: S.linalg.gemm2(x.reshape((-1, 4)), weight()).reshape((-1, 12)),
    "mean": lambda x: S.broadcast_mul(x, S.mean(weight(), axis=0)),
    "convolution": lambda x: S.Convolution(x.expand_dims(1), num_filter=8, kernel=(2, 2), name="c"),
    "deconvolution": lambda x: S.Deconvolution(
        x.expand_dims(1), num_filter=8, kernel=(2, 2), no_bias=False, name="d"
    ),
    "frozen_batch_norm": lambda x: S.BatchNorm(
        x.expand_dims(3), use_global_stats=True, fix_gamma=False, name="bn"
    ),
    "layer_norm": lambda x: S.LayerNorm(x, name="ln"),
    "instance_norm": lambda x: S.InstanceNorm(x, name="in"),
    "prelu": lambda x: S.LeakyReLU(x, act_type="prelu", name="p"),
    "embedding": lambda x: S.Embedding(S.abs(x), input_dim=5, output_dim=2, name="e"),
    "sparse_embedding": lambda x: S.Embedding(
        S.abs(x), input_dim=5, output_dim=2, sparse_grad=True, name="e"
    ),
    "lstm": lambda x: recurrent("lstm"),
    "gru": lambda x: recurrent("gru"),
    "shared_weights": lambda x: mx.rnn.LSTMCell(4).unroll(3, x, merge_outputs=True)[0],
}


@on_each_kind
@pytest.mark.parametrize("layer", LAYERS)
def test_each_kind_of_layer_adds_up_its_slices(kind, layer):
    if layer in ("gru", "lstm") and mx.__version__.startswith("1.6"):
        pytest.skip("fused RNNs give garbage on some row counts in MXNet 1.6, in stock too")
    x, y = table(17, (3, 4))
    symbol = classifier(LAYERS[layer](S.var("data")))
    expected, start = reference(symbol, x, y, 10)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        module = fit(symbol, loader(x, y, 10), start, context=devices(kind, 1), micro_batch=3)
    assert_same_weights(module, expected)


@pytest.mark.parametrize("flat", [False, True])
def test_time_major_rows_stay_with_their_labels(flat):
    x, y = table(3, (11, 4))[0], table(33)[1].reshape(3, 11)
    logits = S.FullyConnected(S.var("data"), num_hidden=3, flatten=False, name="fc")
    label = S.var("softmax_label")
    if flat:
        symbol = S.SoftmaxOutput(logits.reshape((-1, 3)), label.reshape((-1,)), name="softmax")
    else:
        symbol = S.SoftmaxOutput(logits, label, preserve_shape=True, name="softmax")
    expected, start = reference(symbol, x, y, 8, layout="TN")
    data = mxbridge.DataLoaderIter([(x[:, :8], y[:, :8]), (x[:, 8:], y[:, 8:])], layout="TN")
    metric = mx.metric.Accuracy(axis=-1)
    options = {"context": devices("cpu", 2), "micro_batch": 3}
    module = fit(symbol, data, start, 2, {"eval_metric": metric}, **options)
    assert_same_weights(module, expected)

    expected.forward(next(batches(x, y, 11, 1)), is_train=False)
    outputs = expected.get_outputs()[0].asnumpy()
    # As in stock, a flat output has one device's share after another.
    shares = np.split(outputs.reshape(3, 11, 3), [4, 8, 10], axis=1)
    joined = np.concatenate([share.reshape(-1, 3) for share in shares]) if flat else outputs
    assert_close(module.predict(data), joined)
    module.score(data, metric)
    assert (metric.sum_metric, metric.num_inst) == (
        sum(outputs.argmax(-1).ravel() == y.ravel()),
        33,
    )


def test_a_time_major_loss_is_normalised_by_time_as_in_stock():
    x, y = table(3, (8, 4))[0], table(24)[1].reshape(3, 8)
    logits = S.FullyConnected(S.var("data"), num_hidden=3, flatten=False, name="fc")
    losses = -S.pick(S.log_softmax(logits), S.var("softmax_label"))
    symbol = S.MakeLoss(losses, normalization="batch")
    expected, start = reference(symbol, x, y, 8, layout="TN")
    data = mxbridge.DataLoaderIter([(x, y)], layout="TN")
    assert_same_weights(fit(symbol, data, start, 2, {"eval_metric": "loss"}, **SLICED), expected)


def test_anchors_and_a_prediction_head_do_not_mix_rows():
    x = table(10, (2, 4, 4))[0]
    boxes = np.tile(np.float32([0, 0.1, 0.1, 0.7, 0.7]), (10, 1, 1))
    features = S.Convolution(S.var("data"), kernel=(3, 3), num_filter=2, name="c")
    logits = features.reshape((0, 2, -1))
    anchors = S.contrib.MultiBoxPrior(features, sizes=(0.5,))
    targets = S.contrib.MultiBoxTarget(anchors, S.var("softmax_label"), logits)[2]
    loss = S.SoftmaxOutput(logits, targets, multi_output=True, normalization="batch")
    symbol = S.Group([loss, S.argmax(logits, axis=1)])
    expected, start = reference(symbol, x, boxes, 8)
    options = {"loss_scope": "batch", **SLICED}
    module = fit(symbol, loader(x, boxes, 8), start, 2, {"eval_metric": "loss"}, **options)
    assert_same_weights(module, expected)


def test_regions_keep_their_numbers_in_the_batch():
    features = S.Convolution(S.var("data"), kernel=(1, 1), num_filter=2, name="c")
    pooled = S.ROIPooling(features, S.var("softmax_label").reshape((-1, 5)), (2, 2), 1)
    symbol, x = S.MakeLoss(S.square(pooled)), table(4, (1, 8, 8))[0]
    rois = np.float32([[[3 - image, 0, 0, 5, 5], [image, 2, 2, 7, 7]] for image in range(4)])
    expected, start = reference(symbol, x, rois, 4)
    module = fit(symbol, [(x, rois)], start, 2, {"eval_metric": "loss"}, micro_batch=2)
    assert_same_weights(module, expected)


def test_csr_batches_may_be_short(tmp_path):
    x, y = table(11)
    lines = [f"{b} " + " ".join(f"{i}:{v}" for i, v in enumerate(a)) for a, b in zip(x, y)]
    (tmp_path / "rows").write_text("\n".join(lines) + "\n")

    def linear(stype):
        logits = S.dot(S.var("data", stype=stype), S.var("weight", shape=(4, 3)))
        return S.SoftmaxOutput(logits, name="softmax")

    expected, start = reference(linear("default"), x, y, 8)
    data = mx.io.LibSVMIter(data_libsvm=str(tmp_path / "rows"), data_shape=(4,), batch_size=8)
    module = fit(linear("csr"), data, start, context=devices("cpu", 2), micro_batch=3)
    # fit leaves it reset, and freeing a LibSVMIter while its thread reads can crash MXNet.
    assert list(data)
    assert_same_weights(module, expected)


@pytest.mark.parametrize(
    "loss",
    [
        lambda: classifier(normalization="valid", use_ignore=True, ignore_label=0),
        lambda: S.MakeLoss(S.sqrt(S.sum(row_losses()))),
        lambda: S.MakeLoss(S.sum(row_losses()) + 1),
        lambda: S.MakeLoss(S.broadcast_div(losses := row_losses(), S.sum(losses))),
        lambda: S.Group(
            [classifier(), S.MakeLoss(S.sum(S.var("penalty", shape=(2,), dtype="float32") ** 2))]
        ),
    ],
)
def test_a_loss_that_slices_cannot_add_up_to_is_exact(loss):
    (x, y), symbol, options = table(8), loss(), {"eval_metric": "loss"}
    expected, start = reference(symbol, x, y, 8)
    assert_same_weights(fit(symbol, loader(x, y, 8), start, 2, options, micro_batch=3), expected)


@pytest.mark.parametrize(("count", "micro_batch"), [(1, None), (2, None), (1, 4), (3, 4)])
def test_a_fixed_batch_size_scores_and_trains_exactly(count, micro_batch):
    x, y = table(19)
    fixed = classifier(S.var("data").reshape((8 if (count, micro_batch) == (1, None) else 4, 4)))
    expected, start = reference(classifier(), x, y, 8)
    options = {"context": devices("cpu", count), "micro_batch": micro_batch}
    module = fit(fixed, loader(x, y, 8), start, **options)
    assert_same_weights(module, expected)
    outputs, metric = stock_outputs(expected, x), mx.metric.Accuracy()
    assert_close(module.predict(loader(x, y, 8)), outputs)
    module.score(loader(x, y, 8), metric)
    assert (metric.sum_metric, metric.num_inst) == (sum(outputs.argmax(1) == y), 19)


@pytest.mark.parametrize("micro_batch", [0, -1, 2.5, "4", True])
def test_micro_batch_must_be_a_count(micro_batch):
    with pytest.raises(ValueError, match="positive integer"):
        mxbridge.Module(classifier(), micro_batch=micro_batch)
