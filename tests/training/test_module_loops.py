"""mxbridge.Module stands in for stock Module in a loop of the user's own."""

from collections import namedtuple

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
    reference,
    scores,
    table,
)
from image_support import encode, noise, write_images
from support import csv_uri

import mxbridge


@pytest.mark.parametrize("options", [{}, SLICED])
def test_a_manual_pass_keeps_the_batchs_shape(options):
    x, heads = table(8)[0], mx.nd.array(table(8, (3,))[0])
    stock = bound(mx.mod.Module, scores(), 5, {"inputs_need_grad": True})
    stock.forward(next(batches(x, None, 5)))
    stock.backward([heads[:5]])
    module = bound(mxbridge.Module, scores(), 8, {"inputs_need_grad": True}, **options)
    module.forward(mx.io.DataBatch([mx.nd.array(x)], pad=3))
    outputs = module.get_outputs()[0].asnumpy()
    assert module.output_shapes == [("fc2_output", outputs.shape)] == [("fc2_output", (8, 3))]
    assert_close(outputs[:5], stock.get_outputs()[0])
    apart = np.concatenate([a.asnumpy() for a in module.get_outputs(False)[0]])
    assert len(apart) == 8
    assert_close(apart[:5], outputs[:5])
    module.backward([heads])
    assert_close(
        module.get_input_grads()[0], np.pad(stock.get_input_grads()[0].asnumpy(), [(0, 3), (0, 0)])
    )


@pytest.mark.parametrize(
    "noisy", [S.Dropout, lambda x: x * S.BlockGrad(S.random.normal_like(x))], ids=["mask", "noise"]
)
def test_head_gradients_meet_the_draws_that_the_outputs_had(noisy):
    module = mxbridge.Module(noisy(S.var("data")), label_names=None, **SLICED)
    module.bind([("data", (8, 50))], inputs_need_grad=True)
    module.init_params()
    seen = []
    for _ in range(2):
        module.forward(mx.io.DataBatch([mx.nd.ones((8, 50))]))
        seen += module.get_outputs()[0].asnumpy().tolist()
        module.backward([mx.nd.ones((8, 50))])
        assert module.get_input_grads()[0].asnumpy().tolist() == seen[-8:]
    assert len(set(map(tuple, seen))) == 16


@pytest.mark.parametrize("normalization", ["null", "batch"])
def test_grad_req_add_still_adds_across_batches(normalization):
    modules = [
        bound(kind, classifier(normalization=normalization), 7, {"grad_req": "add"}, **options)
        for kind, options in [
            (mxbridge.Module, {"loss_scope": "batch", **SLICED}),
            (mx.mod.Module, {}),
        ]
    ]
    for module in modules:
        module.init_optimizer()
        for batch in batches(*table(8), 7):
            module.forward_backward(batch)
        module.update()
    assert_same_weights(*modules)


def test_fixed_parameters_stay_fixed():
    start = first_weights(scores(), data=(1, 4))
    module = fit(
        classifier(), loader(*table(9), 8), start, fixed_param_names=["fc1_bias"], **SLICED
    )
    moved = {n for n, a in module.get_params()[0].items() if (a != start[n]).asnumpy().any()}
    assert moved == set(start) - {"fc1_bias"}


def test_batches_may_grow_and_change_shape():
    symbol = classifier(S.mean(S.var("data"), axis=1))
    steps = [table(rows, (width, 4)) for rows, width in [(4, 2), (3, 5), (9, 2), (7, 1), (4, 2)]]
    expected, start = reference(symbol, *steps[0], 4, steps=[next(batches(*s, 9)) for s in steps])
    for options in ({}, SLICED):
        assert_same_weights(fit(symbol, steps, start, 1, **options), expected)


def test_a_batch_per_device_counts_as_one():
    x, y = table(8)
    expected, _ = reference(classifier(), x, y, 8, epochs=1)
    module, metric = bound(mxbridge.Module, classifier(), 8, **SLICED), mx.metric.Accuracy()
    module.init_optimizer(optimizer_params=SGD)
    parts = list(batches(x, y, 4))
    module.forward_backward(parts)
    module.update()
    module.update_metric(metric, [part.label for part in parts], pre_sliced=True)
    assert_same_weights(module, expected)
    assert metric.num_inst == 8


def test_it_runs_inside_sequential_module():
    x, y = table(11)
    expected, start = reference(classifier(), x, y, 8)
    body = S.tanh(S.FullyConnected(S.var("data"), num_hidden=6, name="fc1"))
    head = S.SoftmaxOutput(
        S.FullyConnected(S.var("data"), num_hidden=3, name="fc2"), name="softmax"
    )
    chain = mx.mod.SequentialModule().add(mxbridge.Module(body, **SLICED))
    chain.add(mxbridge.Module(head, **SLICED), take_labels=True, auto_wiring=True)
    chain.bind([("data", (8, 4))], [("softmax_label", (8,))])
    chain.init_params(arg_params=start, allow_extra=True)
    chain.init_optimizer(optimizer_params=SGD)
    for batch in [*mxbridge.DataLoaderIter(loader(x, y, 8), last_batch="pad")] * 2:
        chain.forward_backward(batch)
        chain.update()
    assert_same_weights(chain, expected)


@pytest.mark.parametrize("micro_batch", [None, 1])
def test_states_stay_with_their_rows(micro_batch):
    options = {"state_names": ["total"], "context": devices("cpu", 2), "micro_batch": micro_batch}
    module = mxbridge.Module(S.var("data") + S.var("total"), **options)
    module.bind([("data", (4, 1))], for_training=False)
    module.init_params()
    module.set_states(value=0)
    x = mx.nd.arange(4).reshape((4, 1))
    module.forward(mx.io.DataBatch([x]))
    module.set_states(module.get_outputs(merge_multi_context=False))
    module.forward(mx.io.DataBatch([x[:2]]))
    assert_close(module.get_outputs()[0], 2 * x[:2])


def test_modules_share_weights_and_can_be_bound_again():
    x, y = table(11)
    trainer = bound(mxbridge.Module, classifier(), 8, **SLICED)
    reader = mxbridge.Module(classifier(), context=SLICED["context"])
    reader.bind([("data", (4, 4))], for_training=False, shared_module=trainer)
    trainer.init_optimizer()
    trainer.forward_backward(next(batches(x, y, 8)))
    trainer.update()
    outputs = trainer.predict(x)
    assert_close(reader.predict(x), outputs)
    trainer.bind([("data", (2, 4))], for_training=False, force_rebind=True)
    assert_close(trainer.predict(x), outputs)


def test_a_monitor_sees_the_outputs():
    module = bound(mxbridge.Module, classifier(), 4, **SLICED)
    monitor = mx.mon.Monitor(1, lambda array: array.max(), "softmax_output")
    module.install_monitor(monitor)
    monitor.tic()
    module.forward(next(batches(*table(4), 4)), is_train=False)
    largest = max(float(value) for _, _, value in monitor.toc())
    assert largest == pytest.approx(module.get_outputs()[0].asnumpy().max())


@pytest.mark.parametrize("kvstore", [None, "local", "device"])
@pytest.mark.parametrize("allow_missing", [False, True])
def test_weights_that_are_set_between_updates_hold(kvstore, allow_missing):
    modules = (
        bound(mx.mod.Module, classifier(), 4),
        bound(mxbridge.Module, classifier(), 4, **SLICED),
    )
    for module in modules:
        module.init_optimizer(kvstore, optimizer_params=SGD)
        for batch in batches(*table(12), 4):
            clipped = {name: w.clip(-0.1, 0.1) for name, w in module.get_params()[0].items()}
            module.set_params(clipped, {}, allow_missing)
            module.forward_backward(batch)
            module.update()
    assert_same_weights(*modules)


def test_the_step_follows_a_reshape_and_the_inputs_as_they_were_at_forward():
    modules = (
        bound(mx.mod.Module, classifier(), 4),
        bound(mxbridge.Module, classifier(), 4, **SLICED),
    )
    for module in modules:
        module.reshape([("data", (12, 4))], [("softmax_label", (12,))])
        module.init_optimizer(optimizer_params=SGD)
        batch = next(batches(*table(12), 12))
        module.forward(batch)
        batch.label[0][:] = 0
        module.backward()
        module.update()
    assert_same_weights(*modules)


def test_outputs_that_mix_rows_keep_the_batchs_shape():
    centred = S.broadcast_sub(logits := scores(), S.mean(logits, axis=0, keepdims=True))
    module = bound(mxbridge.Module, centred, 4, {"for_training": False})
    module.forward(mx.io.DataBatch([mx.nd.ones((4, 4))], pad=1))
    assert module.get_outputs()[0].shape == module.output_shapes[0][1] == (4, 3)


def test_a_batch_needs_only_its_data():
    x, outputs = mx.nd.array(table(4)[0]), []
    for kind in mx.mod.Module, mxbridge.Module:
        module = bound(kind, scores(), 4)
        module.forward(namedtuple("Batch", "data")([x]), is_train=False)
        outputs += module.get_outputs()
    assert_close(*outputs)


def test_a_metric_may_get_other_labels_than_the_symbol():
    x, y = map(mx.nd.array, table(4))
    module, metric = bound(mxbridge.Module, classifier(), 4), mx.metric.MSE()
    module.forward(mx.io.DataBatch([x], [y], pad=1))
    module.update_metric(metric, [y.one_hot(3)])
    assert_close(
        metric.get()[1], ((module.get_outputs()[0] - y.one_hot(3))[:3] ** 2).mean().asscalar()
    )


@pytest.mark.parametrize("micro_batch", [None, 3])
def test_results_are_where_stock_has_them(micro_batch):
    options = {"context": [mx.cpu(1), mx.cpu(2)], "micro_batch": micro_batch}
    module = bound(mxbridge.Module, classifier(), 8, {"inputs_need_grad": True}, **options)
    for batch in mx.io.NDArrayIter(*table(12), 8):
        module.forward_backward(batch)
        assert {a.context for a in module.get_outputs() + module.get_input_grads()} == {mx.cpu(1)}
        assert [a.context for a in module.get_outputs(False)[0]] == options["context"]


@pytest.mark.slow
def test_a_result_that_would_crowd_the_memory_limit_is_on_the_host():
    module = bound(mxbridge.Module, classifier(), 4096, context=mx.cpu(1), memory_limit="4MiB")
    x = table(8192)[0]
    assert module.predict(x[:4096]).context == mx.cpu(1)
    assert module.predict([x[:4096], x[4096:]]).context == mx.cpu(0)


def counted_in_each_epoch(source, epochs, is_train):
    symbol = classifier(S.flatten(S.var("data")))
    module, counts = mxbridge.Module(symbol), []
    module.bind(source.provide_data, source.provide_label)
    module.init_params()
    for _ in range(epochs):
        metric = mx.metric.Accuracy()
        for batch in source:
            module.forward(mx.io.DataBatch(batch.data, batch.label, batch.pad), is_train)
            module.update_metric(metric, batch.label)
        counts.append(metric.num_inst)
        source.reset()
    return counts


@pytest.mark.parametrize("is_train", [False, True])
def test_a_stale_pad_and_rolled_over_rows_lose_nothing(tmp_path, is_train):
    path = write_images(tmp_path, [encode(noise(4, 4, 0))] * 101, np.zeros(101))
    records = mx.io.ImageRecordIter(path_imgrec=path, data_shape=(3, 4, 4), batch_size=8)
    rolling = mx.io.NDArrayIter(*table(101), 8, last_batch_handle="roll_over")
    for source in records, rolling:
        assert sum(counted_in_each_epoch(source, 8, is_train)) == 8 * 101


@pytest.mark.parametrize(
    ("wraps", "is_train", "counts"),
    [(True, True, [12, 8]), (True, False, [10, 8]), (False, True, [10, 10])],
)
def test_rows_that_the_next_pass_will_lack_are_trained_on(tmp_path, wraps, is_train, counts):
    np.savetxt(tmp_path / "x", table(10)[0], delimiter=",")
    options = {"data_shape": (4,), "batch_size": 4, "label_name": "softmax_label"}
    source = mx.io.CSVIter(data_csv=csv_uri(tmp_path / "x"), round_batch=wraps, **options)
    assert counted_in_each_epoch(source, 2, is_train) == counts
