"""``recompute`` changes how much memory training takes, and nothing else."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mxbridge import recompute

# isort: split
import mxnet as mx

ROWS, WIDTH = 8, 6
S = mx.sym


def connect(net):
    return S.FullyConnected(net, num_hidden=WIDTH)


LAYERS = {
    "dense": lambda net, skip: S.Activation(connect(net), "tanh"),
    "norm": lambda net, skip: S.BatchNorm(connect(net), fix_gamma=False),
    "old_norm": lambda net, skip: S.BatchNorm_v1(connect(net), fix_gamma=False),
    "layer_norm": lambda net, skip: S.LayerNorm(net),
    "unit_length": lambda net, skip: S.L2Normalization(net),
    "frozen": lambda net, skip: net + S.BlockGrad(S.LayerNorm(skip)),
    "add": lambda net, skip: net + skip,
    "gate": lambda net, skip: net * S.sigmoid(skip),
    "concat": lambda net, skip: connect(S.concat(net, skip)),
    "halves": lambda net, skip: S.concat(*reversed(list(S.split(net, num_outputs=2)))),
}
NOISES = {
    "dropout": lambda net: S.Dropout(net, p=0.5),
    "uniform": lambda net: net * S.random.uniform(0.5, 1.5, shape=(1, WIDTH)),
    "normal_like": lambda net: net * S.BlockGrad(S.random.normal_like(net, loc=1, scale=0.3)),
}


def head(net):
    return S.SoftmaxOutput(S.FullyConnected(net, num_hidden=3), name="softmax")


def chain(depth, marks=()):
    net = S.var("data")
    for layer in range(depth):
        with mx.AttrScope(**({"mirror_stage": "True"} if layer in marks else {})):
            net = S.Activation(connect(net), "relu", name=f"relu{layer}")
    return head(net)


def residual(blocks):
    def convolve(net):
        net = S.Activation(S.BatchNorm(net, fix_gamma=False), "relu")
        return S.Convolution(net, num_filter=8, kernel=(3, 3), pad=(1, 1), no_bias=True)

    net = convolve(S.var("data"))
    for _ in range(blocks):
        net = net + convolve(convolve(net))
    return head(S.Pooling(net, global_pool=True, pool_type="avg"))


def lstm(steps):
    outputs, _ = mx.rnn.LSTMCell(WIDTH).unroll(steps, S.var("data"), merge_outputs=False)
    return head(outputs[-1])


def normalized_branches(depth):
    net = S.var("data")
    for _ in range(depth):
        net = net + S.LayerNorm(connect(net))
    return head(net)


def traced_gluon(depth):
    net = mx.gluon.nn.HybridSequential()
    for _ in range(depth):
        net.add(mx.gluon.nn.Dense(WIDTH, activation="tanh"), mx.gluon.nn.BatchNorm())
    return head(net(S.var("data")))


def recomputed(symbol, shape):
    """The nodes that MXNet's executor will really run twice."""
    return set(
        re.findall(r"Name=(\w+)_mirror\n", symbol.simple_bind(mx.cpu(), data=shape).debug_str())
    )


def two_steps(symbol, shape):
    """Outputs, gradients and moving statistics, from the same values whatever the symbol."""
    executor = symbol.simple_bind(mx.cpu(), data=shape)
    random = np.random.RandomState(0)
    for name, array in executor.arg_dict.items():
        array[:] = (
            random.randint(3, size=array.shape)
            if "label" in name
            else random.uniform(-0.5, 0.5, array.shape)
        )
    for _ in range(2):
        executor.forward(is_train=True)
        executor.backward()
    return [a.asnumpy() for a in [*executor.outputs, *executor.grad_arrays, *executor.aux_arrays]]


def assert_trains_alike(symbol, shape, tolerance=0):
    expected, found = two_steps(symbol, shape), two_steps(recompute(symbol, data=shape), shape)
    assert len(found) == len(expected)
    scale = max(np.abs(array).max() for array in expected)
    for ours, stock in zip(found, expected):
        assert np.isfinite(stock).all()
        np.testing.assert_allclose(ours, stock, rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (chain, (ROWS, WIDTH)),
        (residual, (4, 3, 8, 8)),
        (lstm, (ROWS, 9, WIDTH)),
        (normalized_branches, (ROWS, WIDTH)),
        (traced_gluon, (ROWS, WIDTH)),
    ],
)
def test_outputs_gradients_and_statistics_keep_their_bits(build, shape):
    symbol = build(9)
    assert recomputed(recompute(symbol, data=shape), shape)
    assert_trains_alike(symbol, shape)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(sorted(LAYERS)), st.integers(0, 30)), max_size=20))
def test_any_graph_trains_alike(layers):
    nets = [connect(S.var("data"))]
    for kind, skip in layers:
        nets.append(LAYERS[kind](nets[-1], nets[skip % len(nets)]))
    side_loss = S.MakeLoss(S.square(nets[len(nets) // 2]))
    # Where a value has many readers, their gradients may be added in another order.
    assert_trains_alike(S.Group([head(nets[-1]), side_loss]), (ROWS, WIDTH), tolerance=1e-4)


@pytest.mark.parametrize("noise", NOISES)
def test_the_gradient_sees_the_noise_that_the_output_saw(noise):
    # The output is a product with each scale as a factor, so scale * gradient must equal it.
    net = S.var("data")
    for layer in range(16):
        net = S.var(f"scale{layer}", shape=(1, WIDTH)) * (NOISES[noise](net) if layer == 1 else net)
    symbol = recompute(S.MakeLoss(net), data=(1, WIDTH))
    assert recomputed(symbol, (1, WIDTH))
    executor = symbol.simple_bind(mx.cpu(), data=(1, WIDTH))
    for array in executor.arg_arrays:
        array[:] = 1
    for _ in range(5):
        output = executor.forward(is_train=True)[0].asnumpy()
        executor.backward()
        for layer in range(1, 16):
            np.testing.assert_allclose(executor.grad_dict[f"scale{layer}"].asnumpy(), output, 1e-5)


def test_random_slopes_and_fused_recurrent_layers_run_once():
    net = S.LeakyReLU(S.var("data"), act_type="rrelu", name="slopes")[0]
    net = S.RNN(net, state_size=WIDTH, num_layers=1, mode="gru", name="fused")
    for layer in range(30):
        net = S.sin(net, name=f"sin{layer}")
    again = recomputed(recompute(head(net), data=(2, ROWS, WIDTH)), (2, ROWS, WIDTH))
    assert "sin0" in again
    assert not again & {"slopes", "fused"}


def test_about_the_square_root_of_the_activations_is_kept():
    for depth in (25, 100, 400):
        executor = recompute(chain(depth), data=(1 << 16, 4)).simple_bind(
            mx.cpu(), data=(1 << 16, 4)
        )
        planned = int(re.search(r"Total (\d+) MB", executor.debug_str())[1]) << 20
        assert planned / (4 * WIDTH << 16) < 2 * depth**0.5


@pytest.mark.slow
@pytest.mark.parametrize("net", ["Residual, 48 blocks", "Dense, 100 layers"])
def test_the_measured_peak_falls_at_least_fourfold(net):
    benchmark = Path(__file__).parents[2] / "benchmarks" / "recompute.py"
    commands = [[sys.executable, benchmark, net, recomputing] for recomputing in ("False", "True")]
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    stock, ours = (float(run.communicate()[0]) for run in runs)
    assert stock >= 4 * ours


def test_cuts_fall_only_at_mirror_stage_marks():
    symbol = chain(30, marks=(9, 19))
    again = recomputed(recompute(symbol, data=(ROWS, WIDTH)), (ROWS, WIDTH))
    kept = [layer for layer in range(30) if f"relu{layer}" not in again]
    assert kept == [9, *range(19, 30)]


def test_the_input_and_the_names_are_untouched():
    symbol = residual(6)
    before = symbol.tojson()
    result = recompute(symbol, data=(4, 3, 8, 8))
    assert symbol.tojson() == before
    assert result.list_inputs() == symbol.list_inputs()
    assert result.list_outputs() == symbol.list_outputs()
    assert set(result.get_internals().list_outputs()) >= set(symbol.get_internals().list_outputs())


def test_a_recomputed_symbol_can_be_recomputed():
    assert_trains_alike(recompute(chain(20), data=(ROWS, WIDTH)), (ROWS, WIDTH))


def test_nodes_may_share_a_name():
    graph = json.loads(chain(20).tojson())
    for node in graph["nodes"]:
        if node["op"] != "null":
            node["name"] = "fwd"
    symbol = S.load_json(json.dumps(graph))
    assert "fwd" in recomputed(recompute(symbol, data=(ROWS, WIDTH)), (ROWS, WIDTH))
    assert_trains_alike(symbol, (ROWS, WIDTH))


def test_a_graph_with_nothing_to_gain_recomputes_nothing():
    assert not recomputed(recompute(chain(1), data=(ROWS, WIDTH)), (ROWS, WIDTH))


def test_module_fits_to_the_same_weights_on_two_devices_at_another_batch_size():
    symbol, random = traced_gluon(9), np.random.RandomState(0)
    data, labels = random.randn(40, WIDTH), random.randint(3, size=40)
    weights = []
    for net in (symbol, recompute(symbol, data=(ROWS, WIDTH))):
        mx.random.seed(0)
        module = mx.mod.Module(net, context=[mx.cpu(0), mx.cpu(1)])
        module.fit(mx.io.NDArrayIter(data, labels, 20), num_epoch=2)
        weights.append({k: v.asnumpy() for part in module.get_params() for k, v in part.items()})
    np.testing.assert_equal(*weights)


@pytest.mark.parametrize(
    ("symbol", "shapes", "error", "message"),
    [
        (chain(3), {}, ValueError, r"can't infer \['data'.*recompute\(symbol, data=\(\.\.\.\)\)"),
        (chain(3), {"image": (2, 2)}, ValueError, r"\['image'\].*among \['data'"),
        (mx.gluon.nn.Dense(2), {}, TypeError, r"not a Dense.*mx\.sym\.var"),
    ],
)
def test_bad_input_is_told_the_way_out(symbol, shapes, error, message):
    with pytest.raises(error, match=message):
        recompute(symbol, **shapes)
