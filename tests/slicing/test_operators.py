"""Whatever the table says of an operator holds for the real one, forward and backward.

An example names its inputs' axes by letters. Each letter in turn counts the rows, and the inputs
without that letter are weights.
"""

import numpy as np
import pytest
from device_support import S, mx
from hypothesis import given, settings
from hypothesis import strategies as st

from mxbridge.slicing import operators
from mxbridge.slicing.graph import Graph
from mxbridge.slicing.network import Network, Node
from mxbridge.slicing.rules import CONSTANT, MEAN, ROWS, WHOLE
from mxbridge.slicing.stages import Program
from mxbridge.slicing.tracing import Trace

LENGTHS = {"a": 4, "b": 2, "c": 4, "d": 6}
EXAMPLES = {}


def example(ops, inputs, *variants):
    for op in [ops] if isinstance(ops, str) else ops:
        EXAMPLES.setdefault(op, []).extend((inputs.split(), each) for each in variants or [{}])


SPECIAL = {
    "Activation": {"act_type": "softrelu"},
    "Cast": {"dtype": "float64"},
    "Dropout": {"p": 0},
    "amp_cast": {"dtype": "float32"},
    "clip": {"a_min": 0.3, "a_max": 0.6},
    "_random_normal_like": {"scale": 1e-9},
    "_random_uniform_like": {"low": 1, "high": 1},
    "add_n": {"num_args": 2},
}
AXES = [{"axis": axis} for axis in (0, 1, -1)]
for name in operators.UNARY:
    example(
        name,
        "abc",
        {"scalar": 2} if "smooth" in name or "multiplier" in name else SPECIAL.get(name, {}),
    )
example(operators.WITH_SCALAR, "abc", {"scalar": 0.5})
for name in operators.BINARY:
    example(name, "abc abc", SPECIAL.get(name, {}))
    if name.startswith(("broadcast", "_npi")):
        example(name, "a1c bc")
example("Convolution", "abcd 3b22 3", {"kernel": (2, 2), "num_filter": 3})
example("Deconvolution", "abcd b322", {"kernel": (2, 2), "num_filter": 3, "no_bias": True})
example("_contrib_DeformableConvolution", "ab33 a822 3b22 3", {"kernel": (2, 2), "num_filter": 3})
example("GroupNorm", "abcd 2 2", {"num_groups": 2})
example("InstanceNorm", "abcd b b")
example("LayerNorm", "abc c c")
example("LayerNorm", "abc a a", {"axis": 0})
example("BatchNorm", "abcd b b b b", {"use_global_stats": True, "fix_gamma": False})
example("BatchNorm", "abc c c c c", {"use_global_stats": True, "axis": 2})
example("BatchNorm_v1", "abcd b b b b", {"use_global_stats": True})
example(operators.SYNCHRONIZED, "abcd b b b b", {"use_global_stats": True, "key": "table"})
example("L2Normalization", "abcd", *({"mode": mode} for mode in ("instance", "channel", "spatial")))
example("LRN", "abcd", {"nsize": 3})
example("Pad", "abcd", {"mode": "edge", "pad_width": (0, 0, 0, 0, 1, 1, 1, 1)})
example("Pooling", "abcd", {"kernel": (2, 2)}, {"global_pool": True, "pool_type": "avg"})
example("SoftmaxActivation", "abc", {}, {"mode": "channel"})
example("_contrib_AdaptiveAvgPooling2D", "abcd", {"output_size": (2, 2)})
example("_contrib_BilinearResize2D", "abcd", {"height": 3, "width": 5})
example(["depth_to_space", "space_to_depth"], "a4cd", {"block_size": 2})
example("GridGenerator", "a6", {"transform_type": "affine", "target_shape": (2, 2)})
example("BilinearSampler", "abcd a233")
example(
    "SpatialTransformer",
    "abcd a6",
    {"target_shape": (2, 2), "transform_type": "affine", "sampler_type": "bilinear"},
)
example("UpSampling", "abcd", {"scale": 2, "sample_type": "nearest", "num_args": 1})
example("Crop", "abcd a133", {"num_args": 2})
example("Flatten", "abc")
example(
    "Reshape",
    "abc",
    *({"shape": s} for s in [(0, -1), (-1, 2), (-3, 0), (-1,), (2, -1), (0, 0, 2, -1)]),
)
example("_np_reshape", "abc", {"newshape": (-1, 2)})
example("_npx_reshape", "abc", {"newshape": (-2, -1)})
example("reshape_like", "abc acb")
example(["expand_dims"], "abc", *AXES)
example(["squeeze", "_np_squeeze"], "a1c", {}, {"axis": (1,)})
example("SwapAxis", "abc", {"dim1": 0, "dim2": 2}, {"dim1": 1, "dim2": 0})
example("transpose", "abc", {}, {"axes": (1, 2, 0)})
example("_np_transpose", "abc", {"axes": (1, 2, 0)})
example(
    ["sum", "nansum", "mean", "max", "min", "prod"],
    "abc",
    {},
    *AXES,
    {"axis": 0, "exclude": True},
    {"axis": (0, 2), "keepdims": True},
    {"axis": ()},
)
example(["sum", "mean"], "a", {"axis": 0, "exclude": True})
example(["_np_sum", "_npi_mean"], "abc", {}, {"axis": (1,)}, {"axis": (0, 2), "keepdims": True})
example(["argmax", "argmin", "norm"], "abc", *AXES, {"axis": 1, "keepdims": True})
example(["softmax", "log_softmax", "softmin", "argsort"], "abc", {}, *AXES)
example("sort", "abc", *AXES)
example("topk", "abc", {"k": 2, "ret_typ": "value"}, {"k": 1, "axis": 0, "ret_typ": "mask"})
example(["_np_cumsum", "reverse"], "abc", {"axis": 0}, {"axis": 2})
example("broadcast_axis", "a1c", {"axis": 1, "size": 3})
example("broadcast_to", "a1c", {"shape": (0, 3, 0)})
example("broadcast_like", "a1c abc")
example("broadcast_like", "11c db", {"lhs_axes": (0,), "rhs_axes": (1,)})
example(
    "slice_axis", "abc", {"axis": 0, "begin": 0, "end": 1}, {"axis": -1, "begin": 1, "end": None}
)
example(
    "slice",
    "abc",
    {"begin": (None, 0), "end": (None, 1)},
    {"begin": 1, "end": 2},
    {"begin": (None,), "end": (None,), "step": (-1,)},
)
example("slice_like", "adc abc", {}, {"axes": (1,)})
example(
    "SliceChannel",
    "abc",
    {"num_outputs": 2},
    {"num_outputs": 2, "axis": 0},
    {"num_outputs": 2, "squeeze_axis": True},
)
example("Concat", "abc abc", *({"num_args": 2, "dim": dim} for dim in (0, 1, -1)))
example("Concat", "ab db", {"num_args": 2, "dim": 0})
example("stack", "abc abc", *({"num_args": 2, **axis} for axis in AXES))
example("repeat", "abc", *({"repeats": 2, **axis} for axis in AXES), {"repeats": 2})
example("tile", "abc", {"reps": (2, 1, 3)}, {"reps": (2, 1, 2, 1)})
example("where", "abc abc abc")
example("where", "a abc abc")
example("pick", "abc ab", {}, {"keepdims": True})
example("pick", "abc bc", {"axis": 0})
example("take", "abc d2", *AXES)
example("Embedding", "ab 23", {"input_dim": 2, "output_dim": 3})
example("one_hot", "ab", {"depth": 2})
example("FullyConnected", "ab 3b 3", {"num_hidden": 3})
example("FullyConnected", "abc 3c 3", {"num_hidden": 3, "flatten": False})
example("LeakyReLU", "abc", {"act_type": "gelu"})
example("LeakyReLU", "abc b", {"act_type": "prelu"})
example("dot", "abc cd")
example("dot", "ca dc", {"transpose_a": True, "transpose_b": True})
example("dot", "ab ab", {"transpose_b": True})
example(["batch_dot", "_linalg_gemm2"], "abc acd")
example("_linalg_gemm2", "ab bc")
example(
    ["SequenceLast", "SequenceMask", "SequenceReverse"], "abc", {}, {"use_sequence_length": False}
)
example(
    ["SequenceLast", "SequenceMask", "SequenceReverse"], "abc !b", {"use_sequence_length": True}
)
example(["SequenceLast", "SequenceMask"], "abc !a", {"use_sequence_length": True, "axis": 1})
example("softmax", "ab #a", {"use_length": True})
example("RNN", "ab2 ? 1b3", {"mode": "gru", "state_size": 3, "num_layers": 1})
example("RNN", "ab2 ? 1b3 1b3", {"mode": "lstm", "state_size": 3, "num_layers": 1})
example("CTCLoss", "dbc !b2")
example("amp_multicast", "ab b", {"num_outputs": 2})
example("_contrib_div_sqrt_dim", "abc")
example("_contrib_arange_like", "abc", {"axis": 1})
example("_contrib_interleaved_matmul_selfatt_qk", "ab6", {"heads": 2})
example("_contrib_interleaved_matmul_selfatt_valatt", "ab6 baa", {"heads": 1})
example("_contrib_interleaved_matmul_encdec_qk", "ab2 cb4", {"heads": 2})
example("_contrib_interleaved_matmul_encdec_valatt", "cb4 bac", {"heads": 1})
example("_contrib_MultiBoxPrior", "abcd")
example("_contrib_MultiBoxTarget", "1d4 ab5 a3d", {"negative_mining_ratio": 1})
example("_contrib_MultiBoxDetection", "a32 a8 124")
example("_contrib_box_nms", "ab6")
example("softmax_cross_entropy", "ab a")
example("SVMOutput", "ab a")
example(operators.REGRESSIONS, "abc abc")
NORMALIZATIONS = [{"normalization": each} for each in ("null", "batch", "valid")]
example(
    ["MakeLoss", "make_loss"],
    "abc",
    *NORMALIZATIONS,
    {"normalization": "valid", "valid_thresh": 0.5},
)
example("MakeLoss", "a", *NORMALIZATIONS)
example("SoftmaxOutput", "ab a", *NORMALIZATIONS, {"normalization": "valid", "ignore_label": 0})
example("SoftmaxOutput", "ab ab", *NORMALIZATIONS)
example("SoftmaxOutput", "abc ac", *({"multi_output": True, **each} for each in NORMALIZATIONS))
example("SoftmaxOutput", "abc ab", *({"preserve_shape": True, **each} for each in NORMALIZATIONS))


def applied(op, attributes, count):
    """The operator on variables. Python's own functions don't reach all of them."""
    attrs = {name: str(value) for name, value in attributes.items()}
    nodes = [Node("null", f"x{n}") for n in range(count)]
    nodes.append(Node(op, "tested", [(n, 0) for n in range(count)], attrs))
    return Network(mx.sym.var("unused")).symbol_of(nodes, [(count, 0)])


def indices_of(symbol):
    """The input, if any, for which the operator refuses to give a gradient."""
    return {"Embedding": "x0", "softmax_cross_entropy": "x1"}.get(Network(symbol).nodes[-1].op)


def run(symbol, values, head):
    """The output, and the gradient of each input."""
    types = {name: array.dtype for name, array in values.items() if name in symbol.list_arguments()}
    shapes = {name: array.shape for name, array in values.items()}
    requests = {name: "write" for name in types if name != indices_of(symbol)}
    executor = symbol.simple_bind(mx.cpu(), requests, types, **shapes)
    for name, array in values.items():
        {**executor.arg_dict, **executor.aux_dict}[name][:] = array
    output = executor.forward(is_train=True)[0]
    result = output.asnumpy()
    executor.backward(mx.nd.array(head(result.shape), dtype=output.dtype))
    return result, {
        name: array.asnumpy() for name, array in executor.grad_dict.items() if name in requests
    }


def rows_of(array, rows, size, start, stop):
    unfolded = array.reshape(
        *array.shape[: rows.axis], rows.turns, size, -1, *array.shape[rows.axis + 1 :]
    )
    part = unfolded.take(range(start, stop), rows.axis + 1)
    return part.reshape(*array.shape[: rows.axis], -1, *array.shape[rows.axis + 1 :])


def check(symbol, values, axes, cut):
    """The table's verdict, after holding it to runs on rows ``:cut`` and ``cut:``."""
    descs = [
        mx.io.DataDesc(n, values[n].shape, values[n].dtype, "T" * a + "N") for n, a in axes.items()
    ]
    size, known = descs[0].shape[next(iter(axes.values()))], {n: a.shape for n, a in values.items()}
    graph = Graph(Network(symbol), descs, [size], (), known, dict.fromkeys(values, "f4"))
    trace = Trace(graph)
    value = trace.values[graph.network.outputs[0]]
    program = Program(graph, dict.fromkeys(values, "write"), direct=False)
    if trace.whole or program.totals or len(program.stages) > 1:
        return WHOLE  # It isn't one sliced stage.
    whole_head = np.random.uniform(size=value.shape)
    output, gradients = run(symbol, values, lambda _: whole_head)
    total, sums = 0, dict.fromkeys(gradients, 0)
    for start, stop in (0, cut), (cut, size):
        weight = (stop - start) / size
        own = {
            n: a.take(range(start, stop), axes[n]) if n in axes else a for n, a in values.items()
        }
        factor = weight if value.kind in (MEAN, CONSTANT) else 1
        head = (
            rows_of(whole_head, value.rows, size, start, stop)
            if value.rows
            else whole_head * factor
        )
        part, part_gradients = run(symbol, own, head.reshape)
        if value.kind == ROWS:
            assert_near(part, rows_of(output, value.rows, size, start, stop))
        total = total + (0 if value.rows else part * factor)
        for name, gradient in part_gradients.items():
            gradient = gradient * (weight if MEAN in trace.losses.values() else 1)
            if name in axes:
                assert_near(gradient, gradients[name].take(range(start, stop), axes[name]))
            else:
                sums[name] = sums[name] + gradient
    if not value.rows:
        assert_near(total, output)
    for name in sums.keys() - axes:
        assert_near(sums[name], gradients[name])
    return value.kind


def assert_near(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_every_entry_has_an_example():
    assert EXAMPLES.keys() == operators.TABLE.keys()


@pytest.mark.skipif(mx.__version__ < "1.9", reason="older versions lack some of the operators")
@pytest.mark.parametrize("op", operators.TABLE)
@settings(max_examples=2)
@given(cut=st.integers(2, 4))
def test_what_the_table_slices_gives_the_same_outputs_and_gradients(op, cut):
    verdicts = set()
    for inputs, attributes in EXAMPLES[op]:
        symbol = applied(op, attributes, len(inputs))
        for letter in sorted(LENGTHS.keys() & set("".join(inputs))):
            values, axes = inputs_for(symbol, inputs, letter)
            if op == "arccosh":
                values["x0"] += 1
            verdicts.add(check(symbol, values, axes, cut) if values else WHOLE)
    assert verdicts - {WHOLE}


def inputs_for(symbol, inputs, letter):
    """Six rows of values, and the axes that count them. '!' and '#' mark lengths, '?' any shape."""
    lengths, shapes, axes = {**LENGTHS, letter: 6}, {}, {}
    for place, text in enumerate(each.lstrip("!#") for each in inputs):
        if text != "?":
            shapes[f"x{place}"] = tuple(lengths.get(each) or int(each) for each in text)
        if text.count(letter) > 1:
            return {}, {}
        if letter in text and f"x{place}" in symbol.list_arguments():
            axes[f"x{place}"] = text.index(letter)
    try:
        arguments, _, auxiliary = symbol.infer_shape_partial(**shapes)
    except mx.MXNetError:
        return {}, {}
    names, values = symbol.list_arguments() + symbol.list_auxiliary_states(), {}
    for name, shape in zip(names, arguments + auxiliary):
        mark = inputs[int(name[1:])][0]
        drawn = (
            np.random.randint(1, 3, shape)
            if mark in "!#"
            else np.random.uniform(0.1, 1.9 if "Output" in symbol.tojson() else 0.9, shape)
        )
        values[name] = drawn.astype("int32" if mark == "#" else "float32")
    return values, axes


MOVES = [
    lambda x: x.transpose(),
    lambda x: x.swapaxes(0, 1),
    lambda x: x.reshape((-3, -2)).expand_dims(0),
    lambda x: x.reshape((0, -1)).expand_dims(2),
    lambda x: x.reshape((-1, 2)),
    lambda x: x.reshape((-4, 2, -1, -2)),
    lambda x: x.reshape((0, -4, -1, 2, -2)),
    lambda x: S.concat(x, x * 2, dim=0),
    lambda x: S.concat(x, -x, dim=1),
    lambda x: S.split(x, 2, axis=0)[1],
    lambda x: S.softmax(x, axis=0),
    lambda x: S.softmax(x, axis=-1),
    lambda x: S.broadcast_sub(x, x.mean(axis=1, keepdims=True)),
    lambda x: x.repeat(2, axis=0),
]


def test_rows_are_followed_through_chains_of_reshapes_and_transposes():
    verdicts = []

    @settings(max_examples=150)
    @given(st.lists(st.sampled_from(MOVES), min_size=2, max_size=5), st.integers(0, 2))
    def follow(moves, axis):
        symbol = S.var("x")
        for move in moves:
            symbol = move(symbol)
        values = {"x": np.random.rand(*np.roll([6, 4, 2], axis)).astype("float32")}
        try:
            symbol.infer_shape_partial(x=values["x"].shape)
        except mx.MXNetError:
            return
        verdicts.append(check(symbol, values, {"x": axis}, 2))

    follow()
    assert verdicts.count(ROWS) > 25 and verdicts.count(WHOLE) > 10


def attention(x):
    def heads(name):
        mapped = S.FullyConnected(x, num_hidden=8, flatten=False, name=name)
        return mapped.reshape((0, 0, 2, -1)).transpose((0, 2, 1, 3)).reshape((-3, 0, 0))

    scores = S.softmax(S.batch_dot(heads("q"), heads("k"), transpose_b=True) / 2)
    mixed = S.batch_dot(S.Dropout(scores), heads("v")).reshape((-4, -1, 2, 0, 0))
    return S.LayerNorm(mixed.transpose((0, 2, 1, 3)).reshape((0, 0, -1)))


def unrolled(cell, layout="NTC"):
    return lambda x: cell.unroll(
        3, x.swapaxes(0, 1) if layout == "TNC" else x, layout=layout, merge_outputs=True
    )[0]


def zoo(name):
    return mx.gluon.model_zoo.vision.get_model(name), (3, 299, 299) if "inception" in name else (
        3,
        224,
        224,
    )


CELLS = mx.rnn
ZOO = ["alexnet", "densenet121", "inceptionv3", "mobilenetv2_0.5", "resnet18_v1", "resnet18_v2"]
ZOO += ["squeezenet1.1", "vgg11_bn"]
NETWORKS = {
    "attention": lambda: (attention, (3, 4)),
    "rnn": lambda: (unrolled(CELLS.RNNCell(4)), (3, 4)),
    "gru": lambda: (unrolled(CELLS.ResidualCell(CELLS.GRUCell(4))), (3, 4)),
    "both ways": lambda: (
        unrolled(CELLS.BidirectionalCell(CELLS.LSTMCell(4, "l"), CELLS.LSTMCell(4, "r"))),
        (3, 4),
    ),
    "zoneout": lambda: (unrolled(CELLS.ZoneoutCell(CELLS.LSTMCell(4), 0.2, 0.2)), (3, 4)),
    "fused": lambda: (unrolled(CELLS.FusedRNNCell(4, 2, bidirectional=True), "TNC"), (3, 4)),
    "gluon lstm": lambda: (mx.gluon.rnn.LSTM(4, layout="NTC", input_size=4), (3, 4)),
    **{name: lambda name=name: zoo(name) for name in ZOO},
}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_usual_networks_need_no_whole_stage(name):
    build, shape = NETWORKS[name]()
    descs = [mx.io.DataDesc("data", (5, *shape))]
    trace = Trace(Graph(Network(build(S.var("data"))), descs, [5], ()))
    assert not [trace.graph.nodes[number].op for number in trace.whole]
