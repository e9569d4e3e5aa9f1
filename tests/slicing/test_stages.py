"""Stages change no number. The reference is stock Module on the same devices, in float64."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from device_support import S, devices, layout_of, mx
from hypothesis import given, settings
from hypothesis import strategies as st

import mxbridge

SHAPE = 4, 3, 3


@mx.operator.register("clip_norm")
class ClipNorm(mx.operator.CustomOpProp):
    """Scales the whole batch by its largest value, which no try on a few rows could show."""

    rows_seen = []  # noqa: RUF012

    def infer_type(self, types):
        return types, types, []

    def create_operator(self, ctx, shapes, dtypes):
        class Operator(mx.operator.CustomOp):
            def forward(self, is_train, req, in_data, out_data, aux):
                ClipNorm.rows_seen.append(len(in_data[0]))
                self.scale = 1 / (1 + in_data[0].abs().max().asscalar())
                self.assign(out_data[0], req[0], in_data[0] * self.scale)

            def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
                self.assign(in_grad[0], req[0], out_grad[0] * self.scale)

        return Operator()


@mx.operator.register("twelve_regions")
class TwelveRegions(mx.operator.CustomOpProp):
    """As a detector's sampler: its shape inference gives 12 rows for any batch."""

    def infer_shape(self, shapes):
        return shapes, [(12, 18)], []

    def create_operator(self, ctx, shapes, dtypes):
        class Operator(mx.operator.CustomOp):
            def forward(self, is_train, req, in_data, out_data, aux):
                self.assign(out_data[0], req[0], in_data[0].reshape((12, 18)))

            def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
                self.assign(in_grad[0], req[0], out_grad[0].reshape(in_data[0].shape))

        return Operator()


def conv(x, width=4, size=3):
    return S.Convolution(x, num_filter=width, kernel=(size, size), pad=(size // 2,) * 2)


def norm(x, **options):
    return S.BatchNorm(x, **{"fix_gamma": False, **options})


LAYERS = {
    "convolution": lambda x: S.tanh(conv(x)),
    "norm": norm,
    "fixed gamma": lambda x: norm(x, fix_gamma=True, momentum=0.7),
    "last axis": lambda x: norm(x, axis=-1, eps=0.01),
    "global": lambda x: norm(x, use_global_stats=True),
    "time-major norm": lambda x: norm(x.swapaxes(0, 2)).swapaxes(0, 2),
    "residual": lambda x: S.relu(x + norm(conv(S.relu(norm(conv(x)))))),
    "bottleneck": lambda x: conv(S.tanh(norm(conv(S.relu(norm(conv(x, 2, 1))), 9, 1))), 4, 1),
    "branches": lambda x: S.concat(norm(conv(x, 2)), S.tanh(conv(norm(norm(x)), 2)), dim=1),
    "over rows": lambda x: S.softmax(x, axis=0),
    "centred": lambda x: S.broadcast_sub(x, x.mean(axis=0, keepdims=True)),
    "by its size": lambda x: S.broadcast_div(x, S.sqrt(S.sum(x * x) + 1).reshape((1, 1, 1, 1))),
    "reversed": lambda x: x + S.reverse(conv(x), axis=0),
    "custom": lambda x: S.Custom(x, op_type="clip_norm"),
    "blocked": lambda x: x + S.BlockGrad(norm(conv(x))),
}


def scores(x):
    return S.FullyConnected(x, num_hidden=3)


LOSSES = {
    "sum": lambda x, y: S.SoftmaxOutput(scores(x), y),
    "batch": lambda x, y: S.SoftmaxOutput(norm(scores(x)), y, normalization="batch", grad_scale=3),
    "valid": lambda x, y: S.SoftmaxOutput(
        scores(x), y, normalization="valid", use_ignore=True, ignore_label=1, grad_scale=0.3
    ),
    "maps": lambda x, y: S.SoftmaxOutput(
        x,
        S.broadcast_to(y.reshape((-1, 1, 1)), (0, 3, 3)),
        multi_output=True,
        normalization="valid",
        use_ignore=True,
        ignore_label=2,
    ),
    "count": lambda x, y: S.MakeLoss(S.relu(scores(x)), normalization="valid"),
    "mean": lambda x, y: S.make_loss(S.mean(S.square(S.pick(scores(x), y)))),
    "pairs": lambda x, y: S.MakeLoss(S.tanh(S.dot(z := scores(x), z, transpose_b=True)).sum()),
}


def step(module, rows, dtype, frozen=0.0, steps=2):
    """The outputs and all gradients of the last step, and the moving statistics after it."""
    random, symbol = np.random.RandomState(0), module.symbol
    descs = [mx.io.DataDesc("data", (rows, *SHAPE), dtype), mx.io.DataDesc("label", (rows,), dtype)]
    labels = descs[1:] if "label" in symbol.list_arguments() else None
    requests = {name: "write" for name in symbol.list_arguments() if name != "label"}
    requests.update(dict.fromkeys(list(requests)[: int(frozen * len(requests))], "null"))
    module.bind(descs[:1], labels, inputs_need_grad=not frozen, grad_req=requests)
    module.init_params(mx.init.Zero())
    arguments, states = module.get_params()
    for name, array in sorted({**arguments, **states}.items()):
        array[:] = (
            random.uniform(0.5, 1.5, array.shape)
            if array.ndim == 1
            else random.randn(*array.shape) * 0.3
        )
        if name.endswith("gamma") and symbol.attr_dict()[name].get("fix_gamma") == "True":
            array[:] = 1
    module.set_params(arguments, states)
    for _ in range(steps):
        x, y = random.randn(rows, *SHAPE), random.randint(3, size=rows)
        fields = [[mx.nd.array(each, dtype=dtype)] for each in (x, y)]
        module.forward_backward(mx.io.DataBatch(fields[0], labels and fields[1]))
    mx.nd.waitall()
    group = module._exec_group
    found = {f"output {n}": [array] for n, array in enumerate(module.get_outputs())}
    found.update({} if frozen else {"data": module.get_input_grads()})
    found.update(zip(group.param_names + group.aux_names, group.grad_arrays + group.aux_arrays))
    return {k: np.array([a.asnumpy() for a in v]) for k, v in found.items() if v[0] is not None}


def assert_as_stock(symbol, rows, count=1, dtype="float64", frozen=0.0, **options):
    given = {"label_names": ["label"] if "label" in symbol.list_arguments() else None}
    # Stock's SyncBatchNorm can hang on cpu(0), whose thread also copies the batch.
    ctx = devices("cpu", count + 1)
    theirs = step(mx.mod.Module(symbol, context=ctx[1:], **given), rows, dtype, frozen)
    module = mxbridge.Module(symbol, context=ctx[:-1], **given, **options)
    ours = step(module, rows, dtype, frozen)
    assert list(ours) == list(theirs)
    scale = max(np.abs(values).max() for values in theirs.values())
    for name, values in theirs.items():
        error = (1e-10 if dtype == "float64" else 2e-4) * scale
        np.testing.assert_allclose(ours[name], values, rtol=0, atol=error, err_msg=name)
    return module


def network(layers, losses):
    x, label = S.var("data"), S.var("label")
    depths = [x := LAYERS[name](x) for name in layers]
    outputs = [LOSSES[name](depths[-1 - n % len(depths)], label) for n, name in enumerate(losses)]
    return S.Group(outputs)


models = st.tuples(
    st.lists(st.sampled_from(sorted(LAYERS)), min_size=1, max_size=5),
    st.lists(st.sampled_from(sorted(LOSSES)), min_size=1, max_size=2, unique=True),
)


@pytest.mark.slow
@settings(max_examples=150)
@given(
    model=models,
    count=st.integers(1, 3),
    share=st.integers(3, 7),
    extra=st.integers(0, 1),
    micro_batch=st.integers(1, 3),
    frozen=st.sampled_from([0, 0, 0.4]),
    recompute=st.booleans(),
)
def test_any_network_takes_stocks_step(model, count, share, extra, micro_batch, frozen, recompute):
    options = {"micro_batch": micro_batch, "recompute": recompute}
    assert_as_stock(network(*model), count * share + extra, count, frozen=frozen, **options)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("layer", LAYERS)
def test_each_layer_is_exact_between_batch_norms(layer, dtype):
    symbol = network(["residual", layer, "bottleneck"], ["valid"])
    assert_as_stock(symbol, 7, dtype=dtype, micro_batch=3)


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_is_exact_on_uneven_shares(loss):
    assert_as_stock(network(["convolution", "norm"], [loss]), 11, 2, micro_batch=2)


@pytest.mark.parametrize("losses", [["valid"], ["maps"], ["count"], ["valid", "sum"]])
def test_a_lone_counted_loss_is_divided_after_the_slices(losses):
    symbol = network(["convolution", "norm", "convolution"], losses)
    module = assert_as_stock(symbol, 11, 2, frozen=0.15, micro_batch=2)
    assert (layout_of(module).program.divided_last is not None) == (len(losses) == 1)


def test_a_sparse_gradient_is_divided_too():
    words = S.Embedding(S.var("data"), input_dim=9, output_dim=3, sparse_grad=True, name="words")
    symbol, found = S.SoftmaxOutput(words, name="softmax", normalization="valid"), []
    for module in mx.mod.Module(symbol), mxbridge.Module(symbol, micro_batch=2):
        module.bind([("data", (5,))], [("softmax_label", (5,))])
        module.init_params(mx.init.One())
        module.forward_backward(mx.io.DataBatch([mx.nd.arange(5)], [mx.nd.arange(5) % 3]))
        found.append(module._exec_group.grad_arrays[0][0].asnumpy())
    np.testing.assert_allclose(*found, atol=1e-7)


@pytest.mark.parametrize("limit", ["1GiB", "500KiB"])
def test_a_limit_changes_no_number(limit):
    assert_as_stock(network(["residual"] * 3, ["batch"]), 256, memory_limit=limit)


@pytest.mark.parametrize("rows", [8, 9])
def test_sync_batch_norm_takes_all_devices_statistics(rows):
    x = S.contrib.SyncBatchNorm(conv(S.var("data")), ndev=2, key=f"sync{rows}", fix_gamma=False)
    assert_as_stock(LOSSES["sum"](x, S.var("label")), rows, 2, "float32", micro_batch=3)


def test_a_custom_operator_sees_all_rows_once_and_slices_go_on_after_it():
    module = mxbridge.Module(
        network(["convolution", "custom", "convolution"], ["sum"]),
        ["data"],
        ["label"],
        micro_batch=2,
    )
    step(module, 6, "float32", steps=1)
    seen = {}
    module._exec_group.execs[0].set_monitor_callback(
        lambda name, handle: seen.setdefault(
            name, len(mx.nd.NDArray(mx.base.NDArrayHandle(handle), False))
        )
    )
    ClipNorm.rows_seen.clear()
    module.forward_backward(mx.io.DataBatch([mx.nd.ones((6, *SHAPE))], [mx.nd.ones(6)]))
    mx.nd.waitall()
    assert ClipNorm.rows_seen == [6]
    convolved = re.compile(rb"convolution\d+_output")
    assert [rows for name, rows in seen.items() if convolved.fullmatch(name)] == [2, 2]


def test_regions_of_a_fixed_number_can_be_regrouped_by_image():
    regions = S.Custom(conv(S.var("data")), op_type="twelve_regions")
    loss = S.MakeLoss(S.square(scores(regions)))
    assert_as_stock(loss.reshape((6, -1, 3)), 6, dtype="float32", micro_batch=2)


def bound(symbol, shape, **options):
    module = mxbridge.Module(symbol, label_names=None, **options)
    module.bind([("data", shape)])
    module.init_params(mx.init.One())
    return module


def moving(module):
    mx.nd.waitall()
    return {name[-4:]: a.asnumpy() for name, a in module._exec_group.execs[0].aux_dict.items()}


def test_statistics_of_each_slice_can_be_asked_for():
    x = np.random.randn(12, 4, 2)
    module = bound(S.make_loss(norm(S.var("data"))), x.shape, micro_batch=4, batch_norm="slice")
    module.forward_backward(mx.io.DataBatch([mx.nd.array(x)]))
    expected = np.zeros(4)
    for rows in np.split(x, 3):
        expected = 0.9 * expected + 0.1 * rows.mean(axis=(0, 2))
    np.testing.assert_allclose(moving(module)["mean"], expected, atol=1e-6)


def test_no_slice_gives_a_variance_from_one_number():
    x = np.random.randn(5, 4)
    module = bound(S.make_loss(norm(S.var("data"))), x.shape, micro_batch=2, batch_norm="slice")
    module.forward_backward(mx.io.DataBatch([mx.nd.array(x)]))
    np.testing.assert_allclose(moving(module)["_var"], 0.9 + 0.1 * x.var(axis=0), rtol=1e-5)


def test_float16_gradients_add_in_float32():
    weight = S.var("scale_weight", shape=(1, 1), dtype="float16")
    scaled = S.broadcast_mul(S.cast(S.var("data"), "float16"), weight)
    module = bound(S.MakeLoss(S.cast(scaled, "float32")), (1024, 1), micro_batch=1)
    for _ in range(2):
        module.forward_backward(mx.io.DataBatch([mx.nd.full((1024, 1), 0.1)]))
    assert module._exec_group.grad_arrays[0][0].asnumpy() == pytest.approx(102.4, rel=1e-3)


@pytest.mark.parametrize("micro_batch", [None, 2])
def test_the_slope_of_a_prelu_gets_its_true_gradient(micro_batch):
    x = np.random.randn(6, 3)
    y = S.LeakyReLU(S.var("data") * 1, act_type="prelu", name="slope")
    module = bound(S.make_loss(S.square(y)), x.shape, micro_batch=micro_batch)
    module.set_params({"slope_gamma": mx.nd.full(3, 0.25)}, {})
    module.forward_backward(mx.io.DataBatch([mx.nd.array(x)]))
    expected = (2 * 0.25 * np.minimum(x, 0) ** 2).sum(axis=0)
    np.testing.assert_allclose(module._exec_group.grad_arrays[0][0].asnumpy(), expected, rtol=1e-5)


def test_draws_repeat_in_whichever_thread_runs_the_step():
    dropped = S.Dropout(S.broadcast_mul(S.var("data"), S.var("w_weight", shape=(1, 50))))
    module = bound(dropped, (8, 50), micro_batch=2)

    def masks_and_gradient():
        module.forward(mx.io.DataBatch([mx.nd.ones((8, 50))]))
        output = module.get_outputs()[0].asnumpy()
        module.backward([mx.nd.ones((8, 50))])
        return output.sum(axis=0).tolist(), module._exec_group.grad_arrays[0][0].asnumpy()[
            0
        ].tolist()

    with ThreadPoolExecutor(1) as pool:
        found = [
            masks_and_gradient(),
            pool.submit(masks_and_gradient).result(),
            masks_and_gradient(),
        ]
    assert all(masks == gradient for masks, gradient in found)
    assert found[0] != found[2]


def test_the_programs_own_draws_do_not_repeat_after_a_backward_pass():
    module = bound(S.Dropout(S.FullyConnected(S.var("data"), num_hidden=4)), (8, 2), micro_batch=2)
    module.forward(mx.io.DataBatch([mx.nd.ones((8, 2))]))
    outputs, before = module.get_outputs(), mx.nd.random.normal(shape=5).asnumpy()
    module.backward(outputs)
    assert not np.isin(mx.nd.random.normal(shape=5).asnumpy(), before).any()


def test_a_second_backward_pass_gives_the_same_gradients():
    symbol = S.tanh(scores(S.Dropout(norm(conv(S.var("data"))))))
    module, found = bound(symbol, (6, *SHAPE), micro_batch=2), []
    module.init_params(mx.init.Xavier(), force_init=True)
    module.forward(mx.io.DataBatch([mx.nd.random.normal(shape=(6, *SHAPE))]))
    for scale in 1, 2:
        module.backward([mx.nd.full((6, 3), scale)])
        found.append(module._exec_group.grad_arrays[0][0].asnumpy() / scale)
    np.testing.assert_allclose(*found, rtol=1e-4, atol=1e-6)
    assert found[0].any()


def test_a_write_into_an_output_that_slices_would_ignore_is_refused():
    module = bound(S.sigmoid(S.FullyConnected(S.var("data"), num_hidden=2)), (8, 2), micro_batch=2)
    module.forward(mx.io.DataBatch([mx.nd.ones((8, 2))]))
    module.get_outputs()[0][:4] = 0
    with pytest.raises(ValueError, match="output was changed between forward and backward"):
        module.backward([mx.nd.ones((8, 2))])


@pytest.mark.parametrize("options", [{}, {"micro_batch": 5}, {"context": devices("cpu", 2)}])
def test_filler_does_not_count_in_a_symbol_with_a_fixed_batch_size(options):
    x, rows = np.eye(100, dtype="f"), 32 // len(options.get("context", "1"))
    line = S.FullyConnected(
        S.var("data").reshape((rows, -1)), num_hidden=1, no_bias=True, name="fc"
    )
    module = mxbridge.Module(S.LinearRegressionOutput(line, name="softmax"), **options)
    given = {"initializer": mx.init.Zero(), "optimizer_params": {"learning_rate": 32}}
    module.fit(mx.io.NDArrayIter(x, np.ones(100), 32), eval_metric="mse", num_epoch=1, **given)
    np.testing.assert_allclose(module.get_params()[0]["fc_weight"].asnumpy(), 1)


def test_one_line_says_what_was_chosen_and_what_it_costs(caplog):
    module = mxbridge.Module(
        network(["norm", "custom"], ["sum"]), ["data"], ["label"], micro_batch=2
    )
    with caplog.at_level(logging.INFO, "mxbridge"):
        step(module, 6, "float32")
    [line] = caplog.messages
    assert line.startswith("each device runs its 6 rows in slices of 2, in 4 stages; the forward")
    assert "on the host; clip_norm" in line


def test_freeing_a_finished_step_runs_nothing_again():
    module = bound(S.make_loss(norm(conv(S.var("data")))), (6, *SHAPE), micro_batch=2)
    module.forward_backward(mx.io.DataBatch([mx.nd.ones((6, *SHAPE))]))
    mx.nd.waitall()
    seen = []
    module._exec_group.execs[0].set_monitor_callback(lambda name, handle: seen.append(name))
    module.bind([("data", (4, *SHAPE))], force_rebind=True)
    mx.nd.waitall()
    assert not seen
