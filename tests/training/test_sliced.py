"""A Gluon loop gets the same numbers from a sliced block as from a plain one, in float64."""

import gc
import logging
import random
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from device_support import SGD, devices, mx
from mxnet import autograd, gluon
from mxnet.autograd import backward as imported_backward
from mxnet.gluon import nn

import mxbridge
from mxbridge.memory.planner import Planner
from mxbridge.slicing.step import Step

ROWS = 10
both_forms = pytest.mark.parametrize("hybrid", [False, True], ids=["imperative", "hybridized"])


class Drawn(mx.init.Initializer):
    """Stock's initializers take no float64 in NumPy mode."""

    def _init_weight(self, name, array):
        array[:] = np.random.randn(*array.shape) / 2


class Net(nn.HybridBlock):
    def __init__(self, code, *layers):
        super().__init__()
        self.code, self.layers = code, layers
        for layer in layers:
            self.register_child(layer)

    def hybrid_forward(self, F, *inputs):
        return self.code(F, *self.layers, *inputs)


def stack(*layers, kind=nn.HybridSequential):
    net = kind()
    net.add(*layers)
    return net


def normed(width=4):
    return stack(
        nn.Dense(6, use_bias=False), nn.BatchNorm(), nn.Activation("tanh"), nn.Dense(width)
    )


def dense(width=4):
    return stack(nn.Dense(6, activation="tanh"), nn.Dense(width))


class Run:
    """One run of a loop, with its blocks sliced or plain. ``seen`` is what the loop computed."""

    def __init__(self, options, hybrid):
        self.options, self.hybrid, self.blocks, self.seen = options, hybrid, [], []
        for generator in random, np.random, mx.random:
            generator.seed(0)

    def block(self, block, ctx=None, plain=False, dtype="float64", **options):
        block.cast(dtype)
        block.initialize(Drawn(), ctx)
        block.hybridize(self.hybrid)
        self.blocks.append(block)
        if self.options and not plain:
            assert mxbridge.sliced(block, **(options or self.options)) is block
        return block

    def data(self, *shape, dtype="float64"):
        return (mx.np if mx.is_np_array() else mx.nd).array(np.random.randn(*shape), dtype=dtype)

    def params(self):
        return [param for block in self.blocks for param in block.collect_params().values()]

    def train(self, loss_of, shape=(ROWS, 4)):
        trainer = gluon.Trainer(self.params(), "sgd", SGD)
        for _ in range(2):
            x = self.data(*shape)
            with autograd.record():
                loss = loss_of(x)
            loss.backward()
            mx.nd.waitall()  # Stock doesn't wait for the moving statistics.
            trainer.step(ROWS)
            self.seen.append(loss)

    def numbers(self):
        mx.nd.waitall()
        arrays = [*self.seen, *(array for param in self.params() for array in param.list_data())]
        return [array.asnumpy() for array in arrays]


@pytest.fixture
def steps(monkeypatch):
    """The layout of each staged step."""
    layouts, make = [], Step.__init__

    def noting(step, *args):
        make(step, *args)
        layouts.append(step.layout)

    monkeypatch.setattr(Step, "__init__", noting)
    return layouts


@pytest.fixture
def alike(steps):
    def compare(loop, hybrid=False, staged=True, tolerance=1e-10, **options):
        found = []
        for own in None, options or {"micro_batch": 3}:
            loop(run := Run(own, hybrid))
            found.append(run.numbers())
        assert bool(steps) == staged
        assert len(found[0]) == len(found[1])
        for theirs, ours in zip(*found):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)

    return compare


def contrastive(z):
    """It relates the rows, and reads a number on the host."""
    return -mx.nd.diag(mx.nd.log_softmax(mx.nd.dot(z, z.T))) / (1 + (z > 0).sum().asscalar())


def any_loss(run):
    net = run.block(normed())
    run.train(lambda x: contrastive(net(x)))
    run.seen.append(net(run.data(7, 4)))


def convolutions(run):
    body = stack(nn.Conv2D(3, 3, padding=1), nn.BatchNorm(), nn.Activation("relu"))
    code = lambda F, body, skip, x: F.flatten(body(x) * 2 + skip(x))  # noqa: E731
    net = run.block(Net(code, body, nn.Conv2D(3, 1)))
    run.train(lambda x: contrastive(net(x) / 9), (ROWS, 2, 3, 3))


def several_devices(run):
    ctx = devices("cpu", 3)[1:]  # Neither is the default context.
    net = run.block(normed(), ctx)
    run.seen.append(net(run.data(4, 4).as_in_context(ctx[0])))
    net.hybridize(run.hybrid)
    trainer = gluon.Trainer(run.params(), "sgd", SGD)
    for backward in imported_backward, autograd.backward, lambda all: [a.backward() for a in all]:
        shares = gluon.utils.split_and_load(run.data(15, 4), ctx, even_split=False)
        with autograd.record():
            losses = [contrastive(net(x)) for x in shares]
        backward(losses)
        mx.nd.waitall()
        trainer.step(15)
        run.seen += losses


def added_gradients(run):
    net = run.block(normed())
    net.collect_params(".*weight").setattr("grad_req", "add")
    net[3].bias.grad_req = "null"
    run.train(lambda x: contrastive(net(x)))


def inputs_and_outputs(run):
    def code(F, left, right, x, pair, table):
        hidden = left(x) + F.dot(pair[0], table)
        anchors = F.slice_like(F.arange(9, dtype="float64").reshape((1, 9)), hidden, axes=1)
        return [right(hidden), (hidden * pair[1], anchors), F.sum(hidden), F.argmax(hidden, axis=1)]

    net = run.block(Net(code, normed(), dense(2)))

    def loss_of(x):
        a, (b, anchors), total, best = net(x, [x * 2, x + 1], run.data(4, 4))
        run.seen += [anchors, best]
        return a.sum(axis=1) * total + (b * anchors).sum(axis=1)

    run.train(loss_of)


def called_twice(run):
    net = run.block(dense())
    run.train(lambda x: contrastive(net(x) * net(x + 1) + net(net(x))))


def called_plain_and_staged(run):
    net = run.block(dense())
    run.train(lambda x: net(net(x[:2]).tile((5, 1)) + x) * net[1].weight.data().sum() + net(x))


def chain(run):
    first, second, third = run.block(normed()), run.block(normed()), run.block(dense())
    run.train(lambda x: contrastive(third(second(hidden := first(x)) + hidden) * hidden))


def chain_between_plain_blocks(run):
    before, net = run.block(normed(), plain=True), run.block(normed())
    after, last = run.block(normed(), plain=True), run.block(dense(), plain=True)
    last.hybridize(static_alloc=True, static_shape=True)
    run.train(lambda x: contrastive(last(after(net(hidden := before(x)) + hidden))))


def gradient_of_the_input(run):
    net, x = run.block(normed()), run.data(ROWS, 4)
    x.attach_grad()
    with autograd.record(train_mode=False):
        y = net(x) * x
    y.backward(run.data(ROWS, 4), train_mode=False)
    run.seen.append(x.grad)


def adversaries(run):
    maker, judge = run.block(dense()), run.block(dense(1))
    trainers = [gluon.Trainer(each.collect_params(), "adam") for each in (judge, maker)]
    for _ in range(2):
        with autograd.record():
            fake = maker(run.data(ROWS, 4))
            loss = judge(fake.detach()) ** 2 - judge(run.data(ROWS, 4)).tanh()
        loss.backward()
        trainers[0].step(ROWS)
        with autograd.record():
            loss = -(judge(fake) ** 2)
        loss.backward()
        trainers[1].step(ROWS)


def retained_graph(run):
    code = lambda F, a, b, x: b(F.dot(F.dot(a(x), x, transpose_b=True), x))  # noqa: E731
    for net in run.block(dense()), run.block(Net(code, dense(), dense())):
        with autograd.record():
            y = net(run.data(ROWS, 4))
            losses = y**2, y.tanh()
        for loss in losses:
            loss.backward(retain_graph=True)
            run.seen += [param.grad().copy() for param in net.collect_params().values()]


def asks_for_the_mode(run):
    def code(F, layer, x):
        return layer(x) * (1 + autograd.is_recording() + 2 * autograd.is_training())

    net = run.block(Net(code, normed()))
    run.train(lambda x: net(x) ** 2)
    run.seen.append(net(run.data(ROWS, 4)))
    with autograd.train_mode():
        run.seen.append(net(run.data(ROWS, 4)))


def time_major(run):
    cell = gluon.rnn.GRUCell(3)
    code = lambda F, cell, x, state: cell.unroll(4, x, [state], "TNC", True)[0]  # noqa: E731
    net = run.block(Net(code, cell))
    run.train(lambda x: net(x, run.data(ROWS, 3)) ** 2, (4, ROWS, 2))


def symbol_block(run):
    data = mx.sym.var("data", dtype="float64")
    hidden = mx.sym.BatchNorm(mx.sym.FullyConnected(data, num_hidden=3), fix_gamma=False)
    net = run.block(gluon.SymbolBlock(mx.sym.tanh(hidden), data))
    run.train(lambda x: contrastive(net(x)))


def odd_outputs(run):
    def code(F, layer, x, unused):
        y = layer(x)
        return y, y, x, F.split(y, 2), F.stop_gradient(y)

    before, net = run.block(dense(), plain=True), run.block(Net(code, nn.Dense(4, in_units=4)))

    def loss_of(x):
        y, same, own, (left, right), stopped = net(before(x), x)
        return y * same.tanh() * own * stopped + (left * right).sum()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Gluon's, of the unused input.
        run.train(loss_of)


def a_thread_for_each_device(run):
    ctx = devices("cpu", 2)
    net = run.block(normed(), ctx)
    trainer = gluon.Trainer(run.params(), "sgd", SGD)

    def work(x):
        with autograd.record():
            loss = net(x).tanh()
        loss.backward()
        return loss

    with ThreadPoolExecutor(2) as threads:
        for each in map, threads.map, threads.map:  # Gluon's first call isn't thread-safe.
            run.seen += each(work, gluon.utils.split_and_load(run.data(16, 4), ctx))
            mx.nd.waitall()
            trainer.step(16)


LOOPS = [
    *(any_loss, convolutions, several_devices, added_gradients, inputs_and_outputs, called_twice),
    *(called_plain_and_staged, chain, chain_between_plain_blocks, gradient_of_the_input),
    *(adversaries, retained_graph, asks_for_the_mode, time_major, symbol_block, odd_outputs),
    a_thread_for_each_device,
]


@both_forms
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_gets_its_own_numbers(alike, loop, hybrid):
    alike(loop, hybrid)


@pytest.mark.parametrize("loop", [any_loss, called_twice, chain, retained_graph, adversaries])
def test_recomputing_changes_no_number(alike, loop):
    alike(loop, recompute=True)


@both_forms
def test_numpy_mode(alike, np_mode, hybrid):
    def loop(run):
        first, second = run.block(normed()), run.block(Net(lambda F, a, x: a(x).sum(), dense()))
        run.train(lambda x: mx.np.tanh(second(first(x)) / 9))

    alike(loop, hybrid)


def test_float16(alike):
    def loop(run):
        net = run.block(stack(nn.Embedding(5, 3), nn.Activation("tanh")), dtype="float16")
        with autograd.record():
            y = net(mx.nd.arange(ROWS) % 5)
        y.backward()
        run.seen += [y, net[0].weight.grad()]

    alike(loop, tolerance=2e-3)


@both_forms
def test_a_share_that_fits_is_plain_gluon_with_its_draws(alike, hybrid):
    def loop(run):
        code = lambda F, net, x: net(x) * random.random()  # noqa: E731
        net = run.block(Net(code, stack(dense(), nn.Dropout(0.5), normed())))
        run.train(lambda x: contrastive(net(x)))

    alike(loop, hybrid, staged=False, tolerance=0, memory_limit="1GiB")


@pytest.mark.slow
def test_a_limit_takes_slices_in_training_and_in_prediction(alike, steps):
    def loop(run):
        wide = [nn.Dense(300, activation="tanh"), nn.BatchNorm(), nn.Dense(2)]
        first, second = run.block(stack(*wide)), run.block(stack(nn.Dense(300), nn.Dense(2)))
        run.train(lambda x: second(first(x)).tanh() / 100, (2000, 4))
        run.seen.append(first(run.data(3000, 4)))

    alike(loop, memory_limit="2MiB")
    assert len(steps) == 5 and all(len(layout.slices) > 1 for layout in steps)


@pytest.mark.parametrize(
    ("options", "sizes"),
    [({"micro_batch": 3}, [ROWS] * 3), ({"memory_limit": "1GiB"}, [ROWS, 7, 8, 2])],
)
def test_a_repeated_call_or_a_smaller_plain_one_is_not_planned_again(monkeypatch, options, sizes):
    made, graph = [], Planner.graph
    monkeypatch.setattr(Planner, "graph", lambda *args: made.append(graph(*args)) or made[-1])
    run = Run(options, False)
    net = run.block(normed())
    counts = []
    for rows in sizes:
        with autograd.record():
            y = net(run.data(rows, 4))
        y.backward()
        counts.append(len(set(made)))
    assert len(set(counts)) == 1


def test_dropout_has_one_mask_in_both_passes():
    net = stack(nn.Dense(50, in_units=1, use_bias=False), nn.Dropout(0.5))
    net.initialize(mx.init.One())
    mxbridge.sliced(net, micro_batch=3)
    with autograd.record():
        one, other = net(mx.nd.ones((ROWS, 1))), net(mx.nd.ones((ROWS, 1)))
    autograd.backward([one, other])
    assert len({row.tobytes() for y in (one, other) for row in y.asnumpy()}) == 2 * ROWS
    assert (net[0].weight.grad()[:, 0] == (one + other).sum(axis=0)).min() == 1


def pauses(F, layer, x):
    with autograd.pause():
        scale = layer(x * 2)
    return layer(x) * scale


@pytest.mark.parametrize(
    "code",
    [
        lambda F, layer, x: layer(x) / x.shape[0],
        lambda F, layer, x: layer(x) / len(x),
        lambda F, layer, x: layer(x).sum(axis=1).reshape(-1, 1),
        lambda F, layer, x: layer(x) * (2 if hasattr(x, "shape") else 3),
        lambda F, layer, x: F.broadcast_mul(layer(x), x[0]),
        lambda F, layer, x: layer(x) * x.mean(axis=0),
        lambda F, layer, x: F.contrib.boolean_mask(layer(x), x.sum(axis=1) > 0),
        pauses,
    ],
)
def test_code_that_symbols_would_change_runs_as_it_is(alike, caplog, code):
    def loop(run):
        net = run.block(Net(code, dense()))
        run.train(lambda x: net(x) ** 2)

    with caplog.at_level(logging.INFO, "mxbridge"):
        alike(loop)
    assert caplog.text.count("so the HybridBlocks inside it are sliced") == 1


def test_one_line_is_logged_for_all_devices(caplog):
    # On devices for which no other test's block has logged it.
    net, ctx = mxbridge.sliced(dense(), micro_batch=2), [mx.cpu(n) for n in (10, 11, 12)]
    net.initialize(ctx=ctx)
    with caplog.at_level(logging.INFO, "mxbridge"):
        for device in ctx:
            net(mx.nd.ones((5, 4), device))
    assert caplog.messages == ["each device runs its 5 rows in slices of 2"]


def test_a_hybridized_block_whose_shapes_depend_on_values_runs_whole(alike, caplog):
    def loop(run):
        code = lambda F, layer, x: F.contrib.boolean_mask(layer(x), F.sum(x, axis=1) > 0)  # noqa: E731
        run.seen.append(run.block(Net(code, nn.Dense(2, in_units=4)))(run.data(ROWS, 4)))

    with caplog.at_level(logging.INFO, "mxbridge"):
        alike(loop, hybrid=True, staged=False)
    assert "depend on its values), so it runs whole" in caplog.text


def test_a_block_keeps_its_state_and_its_hooks(alike):
    class Counting(nn.Block):
        def __init__(self, keeps):
            super().__init__()
            self.layer, self.calls, self.keeps, self._kept = dense(), 0, keeps, []

        def forward(self, x):
            self.calls += 1
            y = self.layer(x) * self.calls
            if self.keeps:
                self._kept.append(y)
            return y

    def loop(run):
        counting, keeping, hooked = (run.block(Counting(keeps)) for keeps in (False, True, False))
        for block in counting, hooked.layer[0]:
            block.register_forward_hook(lambda block, inputs, output: run.seen.append(output))
        run.train(lambda x: counting(x) * keeping(x) + hooked(x))
        run.seen += keeping._kept

    alike(loop)


def test_saving_loading_casting_and_exporting(alike, tmp_path):
    def loop(run):
        net, path = run.block(normed()), str(tmp_path / "net")
        run.train(lambda x: net(x) ** 2)
        net.save_parameters(path)
        net.export(path)
        run.train(lambda x: net(x) ** 2)
        net.load_parameters(path)
        net.collect_params().reset_ctx(mx.cpu())
        run.train(lambda x: net(x) ** 2)
        loaded = gluon.SymbolBlock.imports(f"{path}-symbol.json", "data", f"{path}-0000.params")
        run.seen.append(loaded(run.data(2, 4)))

    alike(loop, hybrid=True)


@pytest.mark.filterwarnings("ignore")
def test_estimator(alike):
    estimator = pytest.importorskip("mxnet.gluon.contrib.estimator")

    def loop(run):
        net = run.block(normed())
        dataset = gluon.data.ArrayDataset(run.data(25, 4), run.data(25, 4))
        loader, trainer = gluon.data.DataLoader(dataset, ROWS), gluon.Trainer(run.params(), "adam")
        fitter = estimator.Estimator(net, gluon.loss.L2Loss(), mx.metric.MSE(), trainer=trainer)
        fitter.fit(loader, loader, epochs=1)

    alike(loop, tolerance=1e-7)


def test_a_call_and_a_block_that_are_dropped_hold_nothing(monkeypatch):
    made, make = [], Step.__init__
    monkeypatch.setattr(Step, "__init__", lambda *a: made.append(weakref.ref(a[0])) or make(*a))
    net = Run({"micro_batch": 3}, False).block(dense())
    for backward in True, False:
        with autograd.record():
            loss = net(mx.nd.ones((ROWS, 4), dtype="float64"))
        if backward:
            loss.backward()
    made.append(weakref.ref(net[0].weight))
    del net, loss
    mx.nd.waitall()
    gc.collect()
    assert [each() for each in made] == [None] * 3


def halved_if_real(F, x):
    return x / 2 if F is mx.nd else x


class Asking(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.first, self.second = dense(), dense()

    def hybrid_forward(self, F, x):
        return self.second(self.between(self.first(x)))

    def between(self, x):
        return x * 3 if isinstance(x, mx.nd.NDArray) else x


@both_forms
@pytest.mark.parametrize(
    "make",
    [
        Asking,
        lambda: stack(dense(), nn.HybridLambda(halved_if_real), dense()),
        lambda: Net(lambda F, layer, x: halved_if_real(F, layer(x)), dense()),
    ],
)
def test_code_that_tells_arrays_from_symbols_takes_plain_gluons_branch(alike, make, hybrid):
    alike(lambda run: run.train(run.block(make())), hybrid)


def test_code_that_only_asks_for_numpys_arrays_is_traced(alike, caplog):
    def code(F, layer, x, scale=2.0):
        return layer(x) * (scale.mean() if isinstance(scale, np.ndarray) else scale)

    with caplog.at_level(logging.INFO, "mxbridge"):
        alike(lambda run: run.train(run.block(Net(code, dense()))))
    assert "can't be traced" not in caplog.text


class Tutorial(nn.Block):
    """As Gluon's tutorials write a net: no HybridBlock, and operators from ``nd``."""

    def __init__(self, code):
        super().__init__()
        self.code, self.layer, self.norm = code, nn.Dense(4, use_bias=False), nn.BatchNorm()

    def forward(self, x):
        return self.code(self.norm(self.layer(x)), x)


@pytest.mark.parametrize("code", [lambda h, x: mx.nd.relu(h + x), lambda h, x: h.reshape(x.shape)])
@pytest.mark.parametrize("options", [{"micro_batch": 3}, {"memory_limit": "auto"}], ids=str)
def test_single_layers_in_an_untraceable_block_run_as_plain_gluon(alike, code, options):
    alike(lambda run: run.train(run.block(Tutorial(code))), staged=False, **options)


def test_a_limit_that_an_untraceable_block_exceeds_names_the_cause():
    net = mxbridge.sliced(Tutorial(lambda h, x: h.reshape(x.shape)), memory_limit="1M")
    net.initialize(ctx=mx.cpu(1))
    with pytest.raises(MemoryError, match=r"(?s)too small.*Tutorial can't be traced.*shape"):
        net(mx.nd.ones((200_000, 4), mx.cpu(1)))


@pytest.mark.parametrize("is_number", [False, True])
def test_a_block_may_write_into_its_argument(alike, is_number):
    def code(F, layer, x, cache):
        hidden = layer(x)
        cache["hidden"] = cache["hidden"] + 1 if is_number else hidden
        return hidden * 2

    def loop(run):
        net, cache = run.block(Caching(code, dense())), {"hidden": 0}
        run.train(lambda x: net(x, cache) + cache["hidden"])

    class Caching(Net):
        def forward(self, *inputs):
            return self.code(None, *self.layers, *inputs)

    alike(loop)


@pytest.mark.parametrize("detached", [False, True])
def test_an_unused_output_that_would_make_the_gradient_nan_is_refused(alike, detached):
    def code(F, layer, x):
        hidden = layer(x)
        root = (hidden * 0).sqrt()
        return hidden, root.detach() if detached else root

    def loop(run):
        net = run.block(Net(code, dense()))
        run.train(lambda x: net(x)[0] ** 2)

    if detached:
        alike(loop)
    else:
        with pytest.raises(ValueError, match=r"doesn't use one of the block's outputs.*detach"):
            alike(loop)


@both_forms
def test_only_a_graph_is_trusted_to_free_its_arrays_in_prediction(steps, hybrid):
    """The layers' outputs come to 40 MiB, of which a graph holds two at a time."""
    net = stack(*(nn.Dense(64) for _ in range(40)))
    net.initialize(ctx=mx.cpu(1))
    net.hybridize(hybrid)
    mxbridge.sliced(net, memory_limit="31M")(mx.nd.ones((4096, 64), mx.cpu(1)))
    assert bool(steps) != hybrid


def test_an_input_may_be_refilled_before_the_backward_pass(alike):
    def loop(run):
        net, buffer = run.block(stack(nn.HybridLambda(lambda F, x: x / 2), dense())), run.data(9, 4)

        def loss_of(_):
            first = net(buffer)
            with autograd.pause():
                buffer[:] = run.data(9, 4)
            return first**2 + net(buffer)

        run.train(loss_of)

    alike(loop)


def test_what_cannot_be_exact_is_refused():
    with pytest.raises(TypeError, match="Gluon Block"):
        mxbridge.sliced(mx.sym.var("data"), micro_batch=2)
    with pytest.raises(ValueError, match="needs a memory_limit"):
        mxbridge.sliced(dense())
    run = Run({"micro_batch": 3}, False)
    net, x = run.block(dense()), run.data(ROWS, 4)
    x.attach_grad()
    with autograd.record(), pytest.raises(ValueError, match=r"autograd\.grad"):
        autograd.grad(net(x), x)
    together = run.block(gluon.contrib.nn.SyncBatchNorm(4, 2), dtype="float32")
    with autograd.record(), pytest.raises(ValueError, match="Use MicroBatcher"):
        together(x.astype("float32"))
    drawing = run.block(stack(dense(), nn.Dropout(0.5)), recompute=True)
    with autograd.record():
        y = drawing(x)
    y.backward(retain_graph=True)
    with pytest.raises(ValueError, match="second backward pass"):
        y.backward()


SCRIPT = """
import mxnet as mx
from mxnet import autograd, gluon
mx.random.seed(0)
net = gluon.nn.Sequential()
net.add(gluon.nn.Dense(400, "tanh"), gluon.nn.BatchNorm(), gluon.nn.Dense(3))
net.cast("float64")
net.initialize()
trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
x = mx.nd.random.normal(shape=(1000, 5), dtype="float64")
for _ in range(3):
    with autograd.record():
        loss = gluon.loss.L2Loss()(net(x), x[:, :3])
    loss.backward()
    trainer.step(1000)
print(loss.sum().asscalar())
"""


def launched(folder, text, *flags):
    """A script's run in stock, and its run with the flags."""
    (script := folder / "train.py").write_text(text)
    commands = ([sys.executable, "-m", "mxbridge", *own, script] for own in ((), flags))
    return [subprocess.run(each, capture_output=True, text=True) for each in commands]


def numbers(done):
    assert done.returncode == 0, done.stderr
    return [float(word) for word in done.stdout.split()]


@pytest.mark.slow
def test_the_launcher_slices_an_unedited_script(tmp_path):
    stock, limited = launched(tmp_path, SCRIPT, "--memory-limit", "3MiB")
    assert "runs its 1000 rows in slices" in limited.stderr, limited.stderr
    assert numbers(limited) == pytest.approx(numbers(stock), rel=1e-10)


MIXED = """
import mxnet as mx
from mxnet.contrib import amp
mx.random.seed(0)
amp.init(target_precision_ops=["tanh"])  # A CPU has no float16 FullyConnected.
net = mx.gluon.nn.HybridSequential()
net.add(mx.gluon.nn.Embedding(5, 3), mx.gluon.nn.HybridLambda("tanh"))
net.initialize(mx.init.Normal(1))
trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1})
amp.init_trainer(trainer)
for step in range(8):
    net.hybridize(step > 3)
    with mx.autograd.record():
        y = net(mx.nd.arange(10) % 5)
        with amp.scale_loss(y.square().sum(axis=1), trainer) as scaled:
            mx.autograd.backward(scaled)
    trainer.step(10)
assert y.dtype.__name__ == "float16"
print(trainer._amp_loss_scaler.loss_scale, *net[0].weight.data().asnumpy().ravel())
"""


@pytest.mark.slow
def test_amp_casts_and_scales_as_in_stock(tmp_path):
    stock, limited = launched(tmp_path, MIXED, "--micro-batch", "3")
    assert "runs its 10 rows in slices" in limited.stderr, limited.stderr
    assert numbers(limited) == pytest.approx(numbers(stock), abs=2e-3)
