"""``backward(out_grads)`` takes gradients in the shapes that ``get_outputs`` gives."""

import numpy as np
import pytest
from device_support import S, assert_close, devices, first_weights, mx

import mxbridge

ROWS, STEPS = 6, 2


def hidden():
    data = S.broadcast_add(S.var("data"), S.var("shift"))
    return S.tanh(S.FullyConnected(data, num_hidden=3, flatten=False, name="fc"))


OUTPUTS = {
    "rows first": hidden,
    "time first": lambda: hidden().swapaxes(0, 1),
    "rows and time merged": lambda: hidden().reshape((-1, 3)),
    "time and rows merged": lambda: hidden().swapaxes(0, 1).reshape((-1, 3)),
    "a sum": lambda: hidden().sum(axis=0),
    "mixed": lambda: S.softmax(hidden(), axis=0),
}


def gradients(symbol, x, pad, **options):
    """Of half the outputs' squares, which is a gradient that follows the outputs' own order."""
    module = mxbridge.Module(symbol, ["data", "shift"], None, **options)
    descs = [mx.io.DataDesc("data", x.shape), mx.io.DataDesc("shift", (1, 1, 4), layout="ABC")]
    module.bind(descs, inputs_need_grad=True)
    module.init_params(arg_params=first_weights(symbol, data=x.shape, shift=(1, 1, 4)))
    module.forward(mx.io.DataBatch([mx.nd.array(x), mx.nd.ones((1, 1, 4))], pad=pad))
    module.backward(module.get_outputs())
    weight, (data, shift) = module._exec_group.grad_arrays[0], module.get_input_grads(False)
    data = np.concatenate([part.asnumpy() for part in data])
    return sum(part.asnumpy() for part in weight), data, sum(part.asnumpy() for part in shift)


def by_an_executor(symbol, x):
    """Stock Module can't cut a gradient unless its rows are on axis 0."""
    executor = symbol.simple_bind(mx.cpu(), data=x.shape, shift=(1, 1, 4))
    executor.copy_params_from(first_weights(symbol, data=x.shape, shift=(1, 1, 4)))
    executor.backward(executor.forward(True, data=x, shift=np.ones((1, 1, 4))))
    return [executor.grad_dict[name].asnumpy() for name in ("fc_weight", "data", "shift")]


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("micro_batch", [None, 2])
@pytest.mark.parametrize("pad", [0, 2])
@pytest.mark.parametrize("scope", ["device", "batch"])
def test_each_row_gets_its_own_gradient(output, count, micro_batch, pad, scope):
    x, symbol = np.random.RandomState(0).randn(ROWS, STEPS, 4), OUTPUTS[output]()
    options = {"context": devices("cpu", count), "micro_batch": micro_batch, "loss_scope": scope}
    weight, data, shift = gradients(symbol, x, pad, **options)

    spans = np.split(x[: ROWS - pad], count if scope == "device" else 1)
    weights, datas, shifts = zip(*(by_an_executor(symbol, span) for span in spans))
    assert_close(weight, sum(weights))
    assert_close(data, np.concatenate([*datas, np.zeros((pad, STEPS, 4))]))
    assert_close(shift, sum(shifts))
