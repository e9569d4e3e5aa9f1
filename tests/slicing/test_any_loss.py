"""Slices and devices change no number: the reference is stock Module on one device."""

import numpy as np
import pytest
from device_support import (
    SGD,
    S,
    assert_close,
    assert_same_weights,
    batches,
    bound,
    classifier,
    devices,
    fit,
    loader,
    mx,
    reference,
    scores,
    table,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import mxbridge

LOSS_METRIC = {"eval_metric": "loss"}


@mx.operator.register("toy")
class Toy(mx.operator.CustomOpProp):
    """Squares, centres or marks the 7 hardest rows; or as a loss, pulls them to 1 by their mean."""

    rows_seen = []  # noqa: RUF012

    def __init__(self, kind):
        super().__init__(need_top_grad=kind != "loss")
        self.kind = kind

    def create_operator(self, ctx, shapes, dtypes):
        kind = self.kind

        class Operator(mx.operator.CustomOp):
            def forward(self, is_train, req, in_data, out_data, aux):
                [x] = in_data
                Toy.rows_seen.append(len(x))
                assert kind != "eight" or len(x) == 8
                result = x * x if kind == "square" else x - x.mean(0) if kind == "centre" else x
                if kind == "adapting" and not is_train:
                    result = x - x.mean(0)
                if kind == "hardest":
                    result = x >= x.sort()[max(0, len(x) - 7)]
                self.assign(out_data[0], req[0], result)

            def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
                [x], head = in_data, None if kind == "loss" else out_grad[0]
                self.calls = getattr(self, "calls", 0) + 1
                if kind == "fading":
                    result = head / self.calls
                elif kind in ("adapting", "eight"):
                    result = head
                elif kind == "hardest":
                    result = x * 0
                elif kind == "loss":
                    result = (x - 1) / len(x)
                else:
                    result = 2 * x * head if kind == "square" else head - head.mean(0)
                self.assign(in_grad[0], req[0], result)

        return Operator()


def toy(x, kind):
    return S.Custom(x, op_type="toy", kind=kind)


def dense(x, name, width=3):
    return S.FullyConnected(x, num_hidden=width, name=name)


def recurrent(x):
    steps = mx.rnn.GRUCell(3).unroll(2, x.reshape((0, 2, 2)), merge_outputs=False)[0]
    return S.concat(*steps, dim=0).reshape((2, -1, 3)).sum(axis=0)


def convolved(x):
    maps = S.Convolution(x.reshape((0, 1, 2, 2)), kernel=(1, 1), num_filter=3, name="c")
    return S.Pooling(S.tanh(maps), global_pool=True, pool_type="avg").flatten()


BODIES = {
    "dense": scores,
    "convolution": convolved,
    "recurrent": recurrent,
    "custom": lambda x: dense(toy(S.tanh(dense(x, "in")), "square"), "out"),
    "custom that mixes": lambda x: dense(toy(dense(x, "in"), "centre"), "out"),
    "centred": lambda x: dense(
        S.broadcast_sub(h := dense(x, "in"), h.mean(axis=0, keepdims=True)), "out"
    ),
    "transposed": lambda x: S.dot(S.var("w_weight", shape=(3, 4)), x.transpose()).transpose(),
}


def picked(x, y):
    return -S.pick(S.log_softmax(x), y)


def dice(x, y):
    truth, guess = y.one_hot(3), S.softmax(x)
    return S.MakeLoss(1 - 2 * S.sum(truth * guess) / (S.sum(truth) + S.sum(guess * guess)))


def contrastive(x, y):
    alike = S.broadcast_equal(y.expand_dims(0), y.expand_dims(1))
    return S.MakeLoss(S.mean(S.square(S.tanh(S.dot(x, x, transpose_b=True)) - alike)))


LOSSES = {
    "sum": lambda x, y: S.SoftmaxOutput(x, y),
    "batch": lambda x, y: S.SoftmaxOutput(x, y, normalization="batch", grad_scale=2),
    "valid": lambda x, y: S.SoftmaxOutput(x, y, normalization="valid"),
    "ignoring": lambda x, y: S.SoftmaxOutput(
        x, y, normalization="valid", use_ignore=True, ignore_label=1
    ),
    "valid count": lambda x, y: S.MakeLoss(S.relu(x), normalization="valid"),
    "rows by batch": lambda x, y: S.MakeLoss(S.square(x), normalization="batch"),
    "mean": lambda x, y: S.make_loss(S.mean(picked(x, y))),
    "sum and mean": lambda x, y: S.MakeLoss(S.sum(picked(x, y)) + S.mean(S.square(x))),
    "penalty": lambda x, y: S.MakeLoss(S.sum(S.square(dense(S.ones((1, 2)), "own") - 1))),
    "dice": dice,
    "contrastive": contrastive,
    "over rows": lambda x, y: S.MakeLoss(S.pick(S.softmax(x, axis=0), y)),
    "regression": lambda x, y: S.LinearRegressionOutput(x.transpose(), y.one_hot(3).transpose()),
    "custom": lambda x, y: toy(x, "loss"),
}
AFTER = [
    lambda loss: loss,
    S.BlockGrad,
    lambda loss: S.Cast(loss.expand_dims(-1), "float64"),
    lambda loss: S.BlockGrad(S.max(loss)),
]


@pytest.mark.slow
@settings(max_examples=250)
@given(
    body=st.sampled_from(sorted(BODIES)),
    # Stock merges two equal losses, and loses one of their gradients.
    losses=st.dictionaries(
        st.sampled_from(sorted(LOSSES)), st.sampled_from(AFTER), min_size=1, max_size=2
    ),
    count=st.integers(1, 4),
    micro_batch=st.none() | st.integers(1, 4),
    size=st.integers(2, 10),
    last=st.integers(1, 10),
    padded=st.booleans(),
)
def test_any_network_takes_one_devices_steps(body, losses, count, micro_batch, size, last, padded):
    (x, y), label = table(size + min(size, last)), S.var("softmax_label")
    features = BODIES[body](S.var("data"))
    outputs = [after(LOSSES[name](features, label)) for name, after in losses.items()]
    symbol = S.Group([*outputs, S.BlockGrad(S.pick(features, label))])
    expected, start = reference(symbol, x, y, size)
    source = mx.io.NDArrayIter(x, y, size) if padded else loader(x, y, size)
    options = {"context": devices("cpu", count), "micro_batch": micro_batch, "loss_scope": "batch"}
    module = fit(symbol, source, start, 2, LOSS_METRIC, **options)
    assert_same_weights(module, expected)
    batch = next(batches(x, y, size))
    for each in module, expected:
        each.forward(batch, is_train=False)
    for ours, theirs in zip(module.get_outputs(), expected.get_outputs()):
        assert_close(ours, theirs)


def two_steps(kind, symbol, rows=12, **options):
    x, y = table(rows)
    _, start = reference(symbol, x, y, rows, epochs=0)
    module = kind(symbol, **options)
    module.fit(
        mx.io.NDArrayIter(x, y, rows),
        arg_params=start,
        allow_missing=True,
        optimizer_params=SGD,
        num_epoch=2,
        **LOSS_METRIC,
    )
    return module


def network(loss, body="dense"):
    features, label = BODIES[body](S.var("data")), S.var("softmax_label")
    return S.Group([LOSSES[loss](features, label), S.BlockGrad(S.pick(features, label))])


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("micro_batch", [None, 2])
def test_the_device_scope_takes_stocks_step_on_those_devices(loss, micro_batch):
    symbol, ctx = network(loss), devices("cpu", 4)
    options = {"context": ctx, "micro_batch": micro_batch, "loss_scope": "device"}
    ours, stock = (
        two_steps(mxbridge.Module, symbol, 14, **options),
        two_steps(mx.mod.Module, symbol, 14, context=ctx),
    )
    assert_same_weights(ours, stock)
    if loss != "regression":  # Stock can't join its transposed output from uneven shares.
        assert_close(ours.get_outputs()[0], stock.get_outputs()[0])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("loss", ["sum", "batch", "mean", "valid", "dice", "over rows"])
def test_the_default_scope_takes_stocks_step(loss):
    symbol, ctx = network(loss), devices("cpu", 3)
    assert_same_weights(
        *(two_steps(kind, symbol, context=ctx) for kind in (mxbridge.Module, mx.mod.Module))
    )


@pytest.mark.parametrize("loss", ["sum", "valid", "mean", "ignoring"])
def test_a_custom_operator_runs_once_on_all_rows(loss):
    module = two_steps(mxbridge.Module, network(loss, "custom"), micro_batch=4)
    mx.nd.waitall()
    Toy.rows_seen.clear()
    module.forward_backward(next(batches(*table(12), 12)))
    mx.nd.waitall()
    assert Toy.rows_seen == [12]


def test_both_passes_use_the_same_dropout_masks():
    dropped = S.Dropout(S.var("data"))
    loss = S.MakeLoss(dropped, normalization="valid")
    module = mxbridge.Module(
        loss, label_names=None, micro_batch=2, loss_scope="batch", context=devices("cpu", 2)
    )
    module.bind([("data", (8, 30))], inputs_need_grad=True)
    module.init_params()
    module.forward_backward(mx.io.DataBatch([mx.nd.ones((8, 30))]))
    outputs = module.get_outputs()[0].asnumpy()
    assert_close(module.get_input_grads()[0], outputs / np.count_nonzero(outputs))
    assert len(np.unique(outputs, axis=0)) == 8


@pytest.mark.parametrize("loss", ["sum", "ignoring"])
def test_statistics_of_slices_move_once_for_each_slice(loss):
    symbol = LOSSES[loss](scores(S.BatchNorm(S.var("data"), name="bn")), S.var("softmax_label"))
    x, y = table(12)
    module, expected = (
        fit(symbol, [(x, y)], None, 1, micro_batch=4, batch_norm="slice"),
        np.zeros(4),
    )
    for rows in np.split(x, 3):
        expected = 0.9 * expected + 0.1 * rows.mean(axis=0)
    assert_close(module.get_params()[1]["bn_moving_mean"], expected)


@pytest.mark.parametrize("request_", ["write", "add"])
@pytest.mark.parametrize("loss", ["batch", "contrastive"])
def test_input_gradients_come_from_sliced_and_whole_stages(loss, request_):
    data = S.var("data")
    direct = S.MakeLoss(S.square(S.softmax(data, axis=0)))
    symbol, found = S.Group([LOSSES[loss](scores(data), S.var("softmax_label")), direct]), []
    x, y = table(7)
    _, start = reference(symbol, x, y, 7, epochs=0)
    sliced = {"context": devices("cpu", 2), "micro_batch": 3, "loss_scope": "batch"}
    for module in mxbridge.Module(symbol, **sliced), mx.mod.Module(symbol):
        request = request_ if isinstance(module, mxbridge.Module) else "write"
        module.bind([("data", (7, 4))], [("softmax_label", (7,))], True, True, grad_req=request)
        module.init_params(arg_params=start)
        for _ in range(2):
            module.forward_backward(next(batches(x, y, 7)))
        found.append(module.get_input_grads()[0])
    assert_close(found[0], found[1] * (2 if request_ == "add" else 1))


def triplets():
    anchor, near, far = S.split(scores(), 3, axis=0)
    gap = S.sum(S.square(anchor - near) - S.square(anchor - far), axis=1)
    return S.Group([S.MakeLoss(S.relu(gap + 1)), S.BlockGrad(S.var("softmax_label"))])


@pytest.mark.parametrize("source", [mx.io.NDArrayIter, loader])
def test_filler_that_a_loss_would_count_is_refused_before_the_first_step(source):
    steps = []
    with pytest.raises(ValueError, match=r"filler in a batch of 4.*'discard'"):
        options = {**LOSS_METRIC, "batch_end_callback": steps.append}
        fit(triplets(), source(*table(10), 6), None, 1, options)
    assert not steps


def test_such_filler_is_refused_at_its_batch_where_the_length_is_hidden():
    with pytest.raises(ValueError, match="filler in a batch of 4"):
        fit(triplets(), batches(*table(10), 6), None, 1, LOSS_METRIC)


@pytest.mark.parametrize(("rows", "handle"), [(16, "discard"), (15, "pad")])
def test_triplets_cut_by_position_train_on_any_batch_that_they_can_take(rows, handle):
    x, y = table(rows)
    expected, start = reference(triplets(), *(a[: 12 if rows == 16 else rows] for a in (x, y)), 6)
    source = mx.io.NDArrayIter(x, y, 6, last_batch_handle=handle)
    options = {"micro_batch": 2, "context": devices("cpu", 2), "loss_scope": "batch"}
    assert_same_weights(fit(triplets(), source, start, 2, LOSS_METRIC, **options), expected)


def test_a_reshape_written_for_a_share_does_not_hide_the_batch_from_the_loss():
    def over_rows(size):
        shaped = S.softmax(scores(), axis=0).reshape((size, 3))
        return S.MakeLoss(S.pick(shaped, S.var("softmax_label")))

    (x, y), options = table(8), {"context": devices("cpu", 2), "loss_scope": "batch"}
    expected, start = reference(over_rows(8), x, y, 8)
    assert_same_weights(fit(over_rows(4), [(x, y)], start, 2, LOSS_METRIC, **options), expected)


def test_a_loss_that_mixes_just_a_shares_rows_cannot_see_the_batch():
    symbol = S.MakeLoss(S.max(S.pick(S.dot(S.eye(4), scores()), S.var("softmax_label"))))
    options = {"context": devices("cpu", 2), "loss_scope": "batch"}
    with pytest.raises(ValueError, match=r"takes only 4 rows.*loss_scope='device'"):
        fit(symbol, [table(8)], None, 1, LOSS_METRIC, **options)


def test_a_slice_of_one_row_keeps_its_axis_through_squeeze():
    maps = S.Convolution(S.var("data"), kernel=(1, 1), num_filter=3, name="c")
    pooled = S.squeeze(S.Pooling(maps, global_pool=True, pool_type="avg"))
    symbol, (x, y) = (
        S.SoftmaxOutput(S.L2Normalization(pooled), name="softmax"),
        table(11, (1, 2, 2)),
    )
    expected, start = reference(symbol, x, y, 8)
    for options in {"context": devices("cpu", 2)}, {"micro_batch": 1}:
        assert_same_weights(fit(symbol, loader(x, y, 8), start, **options), expected)


def test_the_time_axis_of_an_rnn_is_not_cut_silently():
    steps = S.RNN(
        S.var("data"),
        S.var("p_weight"),
        S.zeros((1, 2, 3)),
        state_size=3,
        num_layers=1,
        mode="rnn_tanh",
    )
    symbol, x = S.MakeLoss(S.square(steps)), table(8, (2, 4))[0]
    expected, start = reference(symbol, x, None, 8)
    assert_same_weights(fit(symbol, [x], start, micro_batch=2), expected)
    with pytest.raises(ValueError, match="a part of every sequence"):
        fit(symbol, [x], start, context=devices("cpu", 2), loss_scope="device")


def test_states_are_carried_from_batch_to_batch_in_slices():
    cell = mx.rnn.LSTMCell(3)
    begin = cell.begin_state(func=S.Variable)
    outputs, ends = cell.unroll(2, S.var("data"), begin, merge_outputs=True)
    symbol = S.Group([S.MakeLoss(S.relu(outputs), normalization="valid"), *map(S.BlockGrad, ends)])
    options = {
        "label_names": None,
        "state_names": [s.name for s in begin],
        "context": devices("cpu", 2),
    }
    modules = [
        mx.mod.Module(symbol, **options),
        mxbridge.Module(symbol, **options, micro_batch=2, loss_scope="device"),
    ]
    for module in modules:
        module.bind([("data", (10, 2, 4))])
        mx.random.seed(0)
        module.init_params(mx.init.Xavier())
        module.init_optimizer(optimizer_params=SGD)
        module.set_states(value=0.5)
        for batch in batches(table(30, (2, 4))[0], None, 10):
            module.forward_backward(batch)
            module.update()
            module.set_states(module.get_outputs(merge_multi_context=False)[1:])
    assert_same_weights(*modules)


def test_amp_casts_survive_slices_and_recomputing():
    rounded = S.amp_cast(S.amp_cast(scores(), dtype="float16"), dtype="float32")
    symbol = S.SoftmaxOutput(rounded * 1000, name="softmax", normalization="valid", use_ignore=True)
    module = two_steps(mxbridge.Module, symbol, micro_batch=3, recompute=True)
    text = "".join(
        run.executor.debug_str() for run in module._exec_group._step.binding.runs.values()
    )
    assert "Op:amp_cast" in text
    assert (
        "Op:amp_cast"
        in mxbridge.recompute(symbol, data=(3, 4)).simple_bind(mx.cpu(), data=(3, 4)).debug_str()
    )


@pytest.mark.parametrize(
    "options", [{"loss_scope": "all"}, {"loss_scope": None}, {"recompute": "yes"}]
)
def test_other_values_of_the_keywords_are_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is "):
        mxbridge.Module(classifier(), **options)


def test_a_valid_softmax_is_exact_once_a_label_of_minus_one_turns_up():
    symbol, (x, y) = classifier(normalization="valid"), table(16)
    y[8:11] = -1
    expected, start = reference(symbol, x, y, 8)
    assert_same_weights(fit(symbol, loader(x, y, 8), start, micro_batch=3), expected)


@pytest.mark.parametrize("options", [{"micro_batch": 3}, {"memory_limit": "1GiB"}])
def test_an_operator_that_picks_the_hardest_rows_sees_them_all(options):
    logits = scores()
    hardest = toy(picked(logits, S.var("softmax_label")), "hardest")
    symbol, (x, y) = S.MakeLoss(hardest * picked(logits, hardest * 0)), table(12)
    expected, start = reference(symbol, x, y, 12)
    assert_same_weights(fit(symbol, [(x, y)], start, 2, LOSS_METRIC, **options), expected)


def test_an_operator_with_a_state_runs_once_in_a_step():
    symbol, (x, y) = S.SoftmaxOutput(toy(scores(), "fading"), name="softmax"), table(8)
    expected, start = reference(symbol, x, y, 8)
    assert_same_weights(fit(symbol, [(x, y)], start, micro_batch=3), expected)


def test_an_operator_that_relates_rows_only_in_prediction_sees_them_all():
    symbol, (x, y) = S.SoftmaxOutput(toy(scores(), "adapting"), name="softmax"), table(8)
    modules = [bound(mxbridge.Module, symbol, 8, micro_batch=3), bound(mx.mod.Module, symbol, 8)]
    assert_close(*(module.predict(mx.io.NDArrayIter(x, y, 8)) for module in modules))


def test_a_whole_stage_that_runs_once_for_all_devices_keeps_one_devices_statistics():
    normalized = S.BatchNorm(scores(), S.var("bn_gamma", shape=(3,)) * 2, name="bn")
    symbol, (x, y) = S.SoftmaxOutput(normalized, name="softmax"), table(16)
    expected, start = reference(symbol, x, y, 8)
    module = fit(symbol, loader(x, y, 8), start, context=devices("cpu", 3), loss_scope="batch")
    mx.nd.waitall()
    for name, state in expected.get_params()[1].items():
        assert_close(module.get_params()[1][name], state)


def test_no_trial_runs_a_whole_stage_on_another_number_of_rows():
    places = S.stack(S.arange(8), S.var("softmax_label"))
    symbol, (x, y) = S.MakeLoss(-S.gather_nd(S.log_softmax(scores()), places)), table(8)
    expected, start = reference(symbol, x, y, 8)
    assert_same_weights(fit(symbol, [(x, y)], start, 2, LOSS_METRIC, memory_limit="1GiB"), expected)


def test_an_output_that_a_whole_stage_reads_too_gets_both_gradients():
    logits, (x, y) = scores(), table(8)
    symbol = S.Group([LOSSES["over rows"](logits, S.var("softmax_label")), logits])
    modules = [bound(mxbridge.Module, symbol, 8, micro_batch=3), bound(mx.mod.Module, symbol, 8)]
    for module in modules:
        module.init_optimizer()
        module.forward(next(batches(x, y, 8)))
        module.backward([mx.nd.ones(8), mx.nd.array(x[:, :3])])
        module.update()
    assert_same_weights(*modules)


@pytest.mark.parametrize(
    ("loss", "plain"),
    [
        (
            lambda x, y: S.MakeLoss(-S.gather_nd(S.log_softmax(x), S.stack(S.arange(8), y))),
            lambda x, y: S.MakeLoss(picked(x, y)),
        ),
        (lambda x, y: S.SoftmaxOutput(toy(x, "eight"), y), S.SoftmaxOutput),
    ],
    ids=["arange", "custom"],
)
def test_filler_does_not_count_where_shapes_do_not_show_a_fixed_batch_size(loss, plain):
    (x, y), label = table(13), S.var("softmax_label")
    expected, start = reference(plain(scores(), label), x, y, 8)
    module = fit(loss(scores(), label), mx.io.NDArrayIter(x, y, 8), start, 2, LOSS_METRIC)
    assert_same_weights(module, expected)


@pytest.mark.parametrize("options", [{"micro_batch": 2}, {"recompute": True}])
def test_binding_a_custom_layer_leaves_another_modules_custom_loss_working(options):
    layered = S.SoftmaxOutput(toy(scores(), "square"), name="softmax")
    symbol, batch = toy(scores(), "loss"), next(batches(*table(6), 6))
    stock = bound(mx.mod.Module, symbol, 6)
    bound(mxbridge.Module, layered, 6, **options).forward_backward(batch)
    stock.forward_backward(mx.io.DataBatch(batch.data))
    assert_close(stock._exec_group.grad_arrays[-1][0], (stock.get_outputs()[0] - 1).mean(axis=0))
