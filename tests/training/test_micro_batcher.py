"""MicroBatcher leaves the gradient that a plain Gluon loop on one device would."""

import numpy as np
import pytest
from device_support import SGD, assert_close, devices, loader, mx, on_each_kind, table
from hypothesis import given, settings
from hypothesis import strategies as st

import mxbridge

nn = mx.gluon.nn
CROSS_ENTROPY = mx.gluon.loss.SoftmaxCrossEntropyLoss()


class Seeded(mx.init.Initializer):
    """The same values for the same shape, whenever and wherever they are drawn."""

    def _init_weight(self, name, array):
        array[:] = np.random.RandomState(array.size).randn(*array.shape) * 0.3


class Clipped(nn.HybridBlock):
    """clip() overwrites a gradient that it is asked to add to."""

    def __init__(self):
        super().__init__()
        self.weight = self.params.get("weight", shape=(4, 4))

    def hybrid_forward(self, F, x, weight):
        return F.dot(x, F.clip(weight, -0.3, 0.3))


def model(ctx, *layers, hybrid=None):
    net = nn.HybridSequential()
    net.add(*layers, nn.Dense(6, activation="tanh"), nn.Dense(3))
    net.initialize(Seeded(), ctx)
    if hybrid is not None:
        net.hybridize(**hybrid)
    return net


def train(net, steps, batcher=None, kvstore="device", axis=0):
    trainer, losses = mx.gluon.Trainer(net.collect_params(), "sgd", SGD, kvstore=kvstore), []
    for x, y in steps:
        if batcher:
            loss = batcher.backward(lambda x, y: CROSS_ENTROPY(net(x), y), (x, y))
        else:
            with mx.autograd.record():
                loss = CROSS_ENTROPY(net(x), y)
            loss.backward()
        trainer.step(len(loss))
        losses.append(loss.asnumpy())
    return np.concatenate(losses)


def assert_trains_alike(ctx, steps, layers=lambda: (), hybrid=None, kvstore="device", **options):
    plain, net = model(mx.cpu(), *layers()), model(ctx, *layers(), hybrid=hybrid)
    batcher = mxbridge.MicroBatcher(net.collect_params(), ctx, **options)
    assert_close(train(net, steps, batcher, kvstore), train(plain, steps))
    for ours, theirs in zip(net.collect_params().values(), plain.collect_params().values()):
        assert ours.grad_req == theirs.grad_req
        assert_close(ours.data(ctx[0]), theirs.data())
        assert len({replica.asnumpy().tobytes() for replica in ours.list_data()}) == 1
    return net, plain


@pytest.mark.slow
@on_each_kind
@settings(max_examples=40)
@given(
    count=st.integers(1, 8),
    size=st.integers(1, 16),
    tail=st.integers(1, 16),
    micro_batch=st.none() | st.integers(1, 4),
    hybrid=st.sampled_from([None, {}, {"static_alloc": True, "static_shape": True}]),
    kvstore=st.sampled_from(["local", "device"]),
)
def test_weights_match_one_device(kind, count, size, tail, micro_batch, hybrid, kvstore):
    steps = [*loader(*table(size + tail), size)][:3] * 2
    options = {"hybrid": hybrid, "kvstore": kvstore, "micro_batch": micro_batch}
    assert_trains_alike(devices(kind, count), steps, **options)


@on_each_kind
@pytest.mark.parametrize(
    "layers",
    [
        lambda: [mx.gluon.rnn.LSTM(4, layout="NTC")],
        lambda: [nn.Conv1D(8, 2), nn.LayerNorm()],
        lambda: [Clipped()],
        lambda: [nn.HybridLambda("abs"), nn.Embedding(5, 2, sparse_grad=True)],
    ],
)
def test_other_layers_add_up_their_slices(kind, layers):
    steps = [*loader(*table(11, (3, 4)), 10)] * 2
    assert_trains_alike(devices(kind, 2), steps, layers, micro_batch=2)


@pytest.mark.slow
@on_each_kind
def test_a_memory_limit_changes_no_step(kind):
    steps = [*loader(*table(201, (3, 4)), 200)] * 2
    layers = lambda: [mx.gluon.rnn.GRU(4, layout="NTC")]  # noqa: E731
    assert_trains_alike(devices(kind, 2), steps, layers, hybrid={}, memory_limit="40KiB")


@pytest.mark.slow
def test_a_traced_loss_may_change_between_steps(monkeypatch):
    net, x = model(mx.cpu()), mx.nd.array(table(5)[0])
    batcher = mxbridge.MicroBatcher(net.collect_params(), mx.cpu(), memory_limit="1MiB")
    for scale in (1, 3):
        batcher.backward(lambda x: scale * net(x).sum(axis=1), x)  # noqa: B023
        assert net[1].bias.grad().asnumpy().tolist() == [5 * scale] * 3
        monkeypatch.delattr("os.fork", raising=False)  # Another constant needs no new trial.


@pytest.mark.parametrize(
    "options", [{"micro_batch": 2}, pytest.param({"memory_limit": "1MiB"}, marks=pytest.mark.slow)]
)
def test_numpy_mode_trains_alike(options):
    mx.npx.set_np()
    try:
        steps = [[mx.np.array(a) for a in table(rows)] for rows in (7, 1)]
        assert_trains_alike(devices("cpu", 2), steps, **options)
    finally:
        mx.npx.reset_np()


def test_a_plain_loop_works_afterwards():
    steps = [*loader(*table(8), 8)] * 2
    net, plain = assert_trains_alike([mx.cpu()], steps, micro_batch=3)
    assert_close(train(net, steps * 2), train(plain, steps * 2))


def test_every_form_of_batch_gives_the_same_gradient():
    ctx, (x, y) = devices("cpu", 2), table(7)
    net = model(ctx)
    batcher = mxbridge.MicroBatcher(net.collect_params(), ctx, micro_batch=2)
    padded = mxbridge.DataLoaderIter(loader(x, y, 9), last_batch="pad").next()
    results = []
    for batch in [(x, y), {"x": x, "y": y}, mxbridge.split_batch((x, y), ctx), padded]:
        losses = batcher.backward(lambda x, y: CROSS_ENTROPY(net(x), y), batch)
        results.append((losses, sum(g.asnumpy() for g in net[0].weight.list_grad())))
    time_major = mxbridge.MicroBatcher(net.collect_params(), ctx, micro_batch=2, batch_axis=1)
    losses = time_major.backward(lambda x, y: CROSS_ENTROPY(net(x.T), y), (x.T, y))
    for other_losses, gradient in results:
        assert_close(other_losses, losses)
        assert_close(gradient, sum(g.asnumpy() for g in net[0].weight.list_grad()))


def test_a_parameter_that_the_loss_does_not_reach_gets_zeros():
    ctx = devices("cpu", 2)
    params = [mx.gluon.Parameter(name, shape=(1,), init="ones") for name in "ab"]
    for param in params:
        param.initialize(ctx=ctx)
    batcher = mxbridge.MicroBatcher(params, ctx, micro_batch=1)

    def loss(x):
        return x * params[int(x[0].asscalar() > 2)].data(x.context)

    for values, expected in [([1, 3, 4, 5], [13, 0]), ([3, 1, 2, 2], [0, 8])]:
        batcher.backward(loss, mx.nd.array(values))
        assert [sum(g.asscalar() for g in p.list_grad()) for p in params] == expected


@pytest.mark.parametrize("layer", [nn.BatchNorm, lambda: nn.PReLU(mx.init.Constant(0.2))])
def test_batch_norm_and_prelu_train_as_on_the_whole_batch(layer):
    steps = [*loader(*table(16), 8)]
    assert_trains_alike([mx.cpu()], steps, lambda: [nn.Dense(5), layer()], micro_batch=3)


def test_sync_batch_norm_takes_all_devices_rows():
    counts = iter([1, 2])
    layers = lambda: [mx.gluon.contrib.nn.SyncBatchNorm(4, next(counts))]  # noqa: E731
    assert_trains_alike(devices("cpu", 2), [*loader(*table(16), 8)], layers, micro_batch=3)


@pytest.mark.parametrize("options", [{"micro_batch": 2}, {"memory_limit": "1GiB"}])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: nn.HybridLambda("broadcast_div")(z.sum(axis=1), y.sum()),
        lambda z, y: nn.HybridLambda("dot")(z, z.transpose()).max(axis=1),
        lambda z, y: z.sum(axis=1) / y.sum().asscalar(),
        lambda z, y: z.astype("float32", copy=False).sum(axis=1) / len(y),
        lambda z, y: z.sum(axis=1) * (1 + mx.autograd.is_recording()),
    ],
)
def test_any_loss_gets_the_whole_batchs_gradient(loss, count, options):
    ctx, (x, y) = devices("cpu", count), map(mx.nd.array, table(9))
    plain, net = model(mx.cpu()), model(ctx)
    with mx.autograd.record():
        expected = loss(plain(x), y)
    expected.backward()
    batcher = mxbridge.MicroBatcher(net.collect_params(), ctx, **options)
    for _ in range(2):
        assert_close(batcher.backward(lambda x, y: loss(net(x), y), (x, y)), expected)
        assert_close(sum(g.asnumpy() for g in net[0].weight.list_grad()), plain[0].weight.grad())


def test_parameters_of_the_same_name_keep_their_own_values():
    student, teacher = (nn.Dense(1, in_units=1, use_bias=False, prefix="net_") for _ in range(2))
    student.initialize(mx.init.Constant(2))
    teacher.initialize(mx.init.Constant(5))
    batcher = mxbridge.MicroBatcher(student.collect_params(), mx.cpu(), micro_batch=2)
    losses = batcher.backward(lambda x: student(x) * teacher(x), mx.nd.ones((4, 1)))
    assert (losses.asnumpy().sum(), student.weight.grad().asnumpy().item()) == (40, 20)


def test_fields_reach_the_loss_as_they_were_meant():
    net = nn.Dense(1, in_units=1, use_bias=False)
    net.initialize(mx.init.Constant(2))
    batcher = mxbridge.MicroBatcher(net.collect_params(), mx.cpu(), micro_batch=2)
    x, y = mx.nd.ones((4, 1)), mx.nd.full((4, 1), 5)
    for loss, batch, expected in [
        (lambda data, label: net(data) - label, {"label": y, "data": x}, -3),
        (lambda views: net(views[0] - views[1]), [[x, y]], -8),
        (lambda data, scale: net(data) * scale, (x, 0.5), 1),
    ]:
        assert batcher.backward(loss, batch).asnumpy().tolist() == [[expected]] * 4
    with pytest.raises(ValueError, match="parameter named for each field"):
        batcher.backward(lambda data, y: net(data) - y, {"label": y, "data": x})


@pytest.mark.slow
def test_mistakes_are_named():
    net, (x, y) = model(mx.cpu()), table(4)
    params = net.collect_params()
    with pytest.raises(TypeError, match="collect_params"):
        mxbridge.MicroBatcher(net, mx.cpu())
    with pytest.raises(ValueError, match=r"is on \[cpu\(0\)\], but ctx is \[cpu\(1\)\]"):
        mxbridge.MicroBatcher(params, mx.cpu(1)).backward(net, x)
    with pytest.raises(ValueError, match=r"have \[4, 3\]"):
        mxbridge.MicroBatcher(params, mx.cpu()).backward(net, (x, y[:3]))
    for options in ({}, {"memory_limit": "1MiB"}):
        with pytest.raises(ValueError, match="one loss per row"):
            mxbridge.MicroBatcher(params, mx.cpu(), **options).backward(lambda x: net(x).mean(), x)


def test_a_traced_loss_follows_its_fields_types_and_may_leave_some_unused():
    net = nn.Dense(1, in_units=2, use_bias=False)
    net.initialize(mx.init.One())
    batcher = mxbridge.MicroBatcher(net.collect_params(), mx.cpu(), memory_limit="1MiB")
    for rows, expected in (np.ones((4, 2), "uint8"), 2), (np.full((4, 2), 0.75, "float32"), 1.5):
        losses = batcher.backward(lambda _, x: net(x.astype("float32")), (np.arange(4), rows))
        assert losses.asnumpy().ravel().tolist() == [expected] * 4


def test_a_pad_that_counts_real_rows_drops_none():
    net, ids = model(mx.cpu()), np.arange(10, dtype="float32")
    batcher = mxbridge.MicroBatcher(net.collect_params(), mx.cpu(), micro_batch=2)

    def rows_in(batch):
        losses = batcher.backward(lambda x, y: net(x).sum(axis=1) * 0 + y, batch)
        return losses.asnumpy().tolist()

    rolling, trained = mx.io.NDArrayIter(ids[:, None], ids, 4, last_batch_handle="roll_over"), []
    for _ in range(2):
        trained += [row for batch in rolling for row in rows_in(batch)]
        rolling.reset()
    assert sorted(trained) == sorted([*ids] * 2)
    arrays = [mx.nd.ones((3, 1))], [mx.nd.arange(3)]
    assert rows_in(mx.io.DataBatch(*arrays, 1, provide_data=[("data", (4, 1))])) == [0, 1, 2]


def doubled_if_real(loss):
    return loss * 2 if isinstance(loss, mx.nd.NDArray) else loss


def test_a_loss_that_tells_arrays_from_symbols_takes_plain_gluons_branch():
    net, (x, y) = model(mx.cpu()), map(mx.nd.array, table(9))
    batcher = mxbridge.MicroBatcher(net.collect_params(), mx.cpu(), micro_batch=2)
    losses = batcher.backward(lambda x, y: doubled_if_real(CROSS_ENTROPY(net(x), y)), (x, y))
    assert_close(losses, CROSS_ENTROPY(net(x), y) * 2)
