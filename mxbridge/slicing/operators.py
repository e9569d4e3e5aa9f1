"""The table of operators that are known to treat rows apart, forward and backward.

An operator that is not here is never sliced. The tests hold every entry to the real operator.
"""

from __future__ import annotations

from typing import Callable

from . import rules
from .network import SYNCHRONIZED
from .rules import CONSTANT, MEAN, SUM, Answer, Call, Rows, Rule, along, batched

UNARY = """
    Activation BlockGrad Cast Dropout _copy abs amp_cast arccos arccosh arcsin arcsinh arctan
    arctanh cbrt ceil clip cos cosh degrees erf erfinv exp expm1 fix floor gamma gammaln
    hard_sigmoid log log10 log1p log2 logical_not negative ones_like radians rcbrt reciprocal relu
    rint round rsqrt sigmoid sign sin sinh smooth_l1 softsign sqrt square tan tanh trunc zeros_like
    _contrib_gradientmultiplier _contrib_round_ste _contrib_sign_ste _random_normal_like
    _random_uniform_like _npi_absolute _npi_exp _npi_log _npi_negative _npi_sqrt _npi_square
    _npi_tanh _npx_relu _npx_sigmoid
""".split()  # noqa: SIM905
WITH_SCALAR = """
    _div_scalar _equal_scalar _greater_equal_scalar _greater_scalar _lesser_equal_scalar
    _lesser_scalar _maximum_scalar _minimum_scalar _minus_scalar _mod_scalar _mul_scalar
    _not_equal_scalar _plus_scalar _power_scalar _rdiv_scalar _rminus_scalar _rpower_scalar
    _npi_add_scalar _npi_multiply_scalar _npi_power_scalar _npi_rsubtract_scalar
    _npi_subtract_scalar _npi_true_divide_scalar
""".split()  # noqa: SIM905
BINARY = """
    _equal _greater _greater_equal _hypot _lesser _lesser_equal _maximum _minimum _not_equal _power
    add_n elemwise_add elemwise_div elemwise_mul elemwise_sub broadcast_add broadcast_div
    broadcast_equal broadcast_greater broadcast_greater_equal broadcast_hypot broadcast_lesser
    broadcast_lesser_equal broadcast_logical_and broadcast_logical_or broadcast_maximum
    broadcast_minimum broadcast_mod broadcast_mul broadcast_not_equal broadcast_power broadcast_sub
    _npi_add _npi_multiply _npi_subtract _npi_true_divide
""".split()  # noqa: SIM905
#: Layers whose first input has the batch on axis 0, and whose other inputs are weights.
LAYERS = """
    Convolution Deconvolution GroupNorm InstanceNorm L2Normalization LRN Pad Pooling
    SoftmaxActivation _contrib_AdaptiveAvgPooling2D _contrib_BilinearResize2D depth_to_space
    space_to_depth GridGenerator
""".split()  # noqa: SIM905
RESHAPES = ["Flatten", "Reshape", "_np_reshape", "_npx_reshape", "expand_dims", "reshape_like"]
REGRESSIONS = ["LinearRegressionOutput", "LogisticRegressionOutput", "MAERegressionOutput"]
#: Operators without inputs, whose every row is alike, or as random as any other.
FILLERS = {"_full", "_ones", "_random_normal", "_random_uniform", "_zeros"}
NO_GRADIENT = {
    *("BlockGrad", "argmax", "argmin", "argsort", "one_hot", "ones_like", "zeros_like"),
    *("_contrib_MultiBoxDetection", "_contrib_MultiBoxPrior", "_contrib_MultiBoxTarget"),
}


def _softmax_output(call: Call) -> Answer:
    rows, (scores, labels) = call.rows[0], call.shapes
    if not rows:
        return None
    if call.get("multi_output"):
        apart = rows.axis == 0
    else:
        apart = rows.axis < len(scores) - 1 if call.get("preserve_shape") else rows.axis == 0
    paired = len(labels) > rows.axis and call.paired({0: rows.axis, 1: rows.axis})
    return rows if apart and paired else None


def _regression(call: Call) -> Answer:
    axis = next(rows.axis for rows in call.rows if rows)
    return batched({0: axis, 1: axis}, axis)(call)


def _up_sampling(call: Call) -> Answer:
    images = 1 if call.get("sample_type") == "bilinear" else len(call.shapes)
    return batched(dict.fromkeys(range(images), 0))(call)


def _boxes(call: Call) -> Answer:
    rows = call.only()
    return rows if rows and rows.axis < len(call.output) - 2 else None


TABLE: dict[str, Rule] = {
    **dict.fromkeys([*UNARY, *WITH_SCALAR, *BINARY, "MakeLoss", "make_loss"], rules.elementwise),
    **dict.fromkeys(LAYERS, batched({0: 0})),
    **dict.fromkeys([*RESHAPES, "squeeze", "_np_squeeze"], rules.reshape),
    **dict.fromkeys(["SwapAxis", "transpose", "_np_transpose"], rules.transpose),
    **dict.fromkeys(["sum", "nansum", "_np_sum"], rules.reduction(SUM)),
    **dict.fromkeys(["mean", "_npi_mean"], rules.reduction(MEAN)),
    **dict.fromkeys(["argmax", "argmin", "max", "min", "norm", "prod"], rules.reduction(None)),
    **dict.fromkeys(["log_softmax", "softmax", "softmin"], rules.softmax),
    **dict.fromkeys(["LayerNorm", "argsort", "sort", "topk"], along("axis", -1)),
    **dict.fromkeys(["_np_cumsum", "broadcast_axis", "reverse", "slice_axis"], along("axis", None)),
    **dict.fromkeys(["BatchNorm", "BatchNorm_v1", SYNCHRONIZED], rules.batch_norm),
    **dict.fromkeys(["Embedding", "one_hot"], Call.only),
    **dict.fromkeys(["SequenceLast", "SequenceMask", "SequenceReverse"], rules.sequence),
    **dict.fromkeys(["batch_dot", "_linalg_gemm2"], rules.batch_dot),
    **dict.fromkeys(REGRESSIONS, _regression),
    **dict.fromkeys(
        ["BilinearSampler", "SVMOutput", "SpatialTransformer", "_contrib_DeformableConvolution"],
        batched({0: 0, 1: 0}),
    ),
    "CTCLoss": batched({0: 1, 1: 0, 2: 0, 3: 0}),
    "Concat": rules.concat,
    "Crop": batched({0: 0, 1: 0}),
    "FullyConnected": rules.fully_connected,
    "LeakyReLU": rules.leaky_relu,
    "RNN": rules.recurrent,
    "SliceChannel": rules.split,
    "SoftmaxOutput": _softmax_output,
    "UpSampling": _up_sampling,
    "_contrib_MultiBoxDetection": batched({0: 0, 1: 0}),
    "_contrib_MultiBoxPrior": lambda call: CONSTANT if call.rows[0] == Rows(0) else None,
    "_contrib_MultiBoxTarget": batched({1: 0, 2: 0}),
    "_contrib_arange_like": rules.length_of,
    "_contrib_box_nms": _boxes,
    "_contrib_div_sqrt_dim": along("", -1),
    "_contrib_interleaved_matmul_encdec_qk": batched({0: 1, 1: 1}),
    "_contrib_interleaved_matmul_encdec_valatt": batched({0: 1, 1: 0}, 1),
    "_contrib_interleaved_matmul_selfatt_qk": batched({0: 1}),
    "_contrib_interleaved_matmul_selfatt_valatt": batched({0: 1, 1: 0}, 1),
    "amp_multicast": rules.own_input,
    "broadcast_like": rules.broadcast_like,
    "broadcast_to": rules.broadcast_to,
    "dot": rules.dot,
    "pick": rules.pick,
    "repeat": rules.repeat,
    "slice": rules.window,
    "slice_like": rules.slice_like,
    "softmax_cross_entropy": lambda call: call.paired({0: 0, 1: 0}) and SUM,
    "stack": rules.stack,
    "take": rules.take,
    "tile": rules.tile,
    "where": rules.where,
}


def _softmax_divisor(call: Call, rows: Rows) -> str:
    if call.shapes[0] == call.shapes[1]:
        return SUM  # Labels that are probabilities are never normalized.
    return {"null": SUM, "batch": MEAN, "valid": COUNTED}[call.get("normalization", "null")]


def _make_loss_divisor(call: Call, rows: Rows) -> str:
    normalization = call.get("normalization", "null")
    # "batch" divides by the product of all axes but the last.
    by_rows = normalization == "batch" and rows.axis < len(call.output) - 1
    return COUNTED if normalization == "valid" else MEAN if by_rows else SUM


#: A loss that divides by a count of labels or of values, as ``normalization="valid"`` does.
COUNTED = "counted"
#: The operators that make a gradient of their own, whatever comes after them. Each answers whether
#: that gradient is a SUM or a MEAN over the rows, or COUNTED.
LOSSES: dict[str, Callable[[Call, Rows], str]] = {
    # They divide by the product of all axes but the first.
    **dict.fromkeys(REGRESSIONS, lambda call, rows: MEAN if rows.axis else SUM),
    **dict.fromkeys(["SVMOutput", "make_loss"], lambda call, rows: SUM),
    "MakeLoss": _make_loss_divisor,
    "SoftmaxOutput": _softmax_divisor,
}

# Of sums and means over the rows: which operators give a sum or a mean again.
SCALING = {
    *("BlockGrad", "Flatten", "MakeLoss", "Reshape", "_copy", "_div_scalar", "_mul_scalar"),
    *("expand_dims", "make_loss", "mean", "negative", "squeeze", "sum", "transpose"),
}
ADDING = {"add_n", "broadcast_add", "broadcast_sub", "elemwise_add", "elemwise_sub"}
SHIFTING = {"_minus_scalar", "_plus_scalar", "_rminus_scalar"}
