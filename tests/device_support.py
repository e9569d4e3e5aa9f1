"""Small models, and the reference for them: stock Module on one device, fed unpadded batches."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mxbridge

# isort: split
import mxnet as mx

S = mx.sym
#: Runs a test on CPU contexts, and again on GPUs where there are any.
on_each_kind = pytest.mark.parametrize(
    "kind",
    [
        "cpu",
        pytest.param("gpu", marks=pytest.mark.skipif(not mx.context.num_gpus(), reason="no GPU")),
    ],
)
SGD = {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.01}


def devices(kind, count):
    if kind == "cpu":
        return [mx.cpu(i) for i in range(count)]
    return [mx.gpu(i) for i in range(min(count, mx.context.num_gpus()))]


def scores(data=None):
    hidden = S.FullyConnected(S.var("data") if data is None else data, num_hidden=6, name="fc1")
    return S.FullyConnected(S.tanh(hidden), num_hidden=3, name="fc2")


def classifier(data=None, **options):
    return S.SoftmaxOutput(scores(data), name="softmax", **options)


def table(rows, shape=(4,), seed=0):
    random = np.random.RandomState(seed)
    return random.randn(rows, *shape).astype("float32"), random.randint(3, size=rows).astype("f4")


def loader(x, y, batch_size):
    dataset = mx.gluon.data.ArrayDataset(*(a for a in (x, y) if a is not None))
    return mx.gluon.data.DataLoader(dataset, batch_size)


def first_weights(symbol, **shapes):
    random = np.random.RandomState(1)
    sizes = zip(symbol.list_arguments(), symbol.infer_shape(**shapes)[0])
    return {n: mx.nd.array(random.randn(*shape) * 0.3) for n, shape in sizes if n not in shapes}


def batches(x, y, size, axis=0):
    for start in range(0, x.shape[axis], size):
        rows = range(start, min(start + size, x.shape[axis]))
        label = None if y is None else [mx.nd.array(y.take(rows, min(axis, y.ndim - 1)))]
        yield mx.io.DataBatch([mx.nd.array(x.take(rows, axis))], label)


def reference(symbol, x, y, size, epochs=2, optimizer="sgd", layout="N", steps=None):
    """Stock Module after training on one device, and the weights it started from."""
    axis = layout.find("N")
    descs = [
        [mx.io.DataDesc(name, (*a.shape[:axis], size, *a.shape[axis + 1 :]), layout=layout)]
        for name, a in {"data": x, "softmax_label": y}.items()
        if a is not None
    ]
    start = first_weights(symbol, **{desc.name: desc.shape for [desc] in descs})
    module = mx.mod.Module(symbol, label_names=None if y is None else ["softmax_label"])
    module.bind(*descs)
    module.init_params(arg_params=start, allow_missing=True)
    module.init_optimizer(optimizer=optimizer, optimizer_params=SGD if optimizer == "sgd" else {})
    for batch in steps or (b for _ in range(epochs) for b in batches(x, y, size, axis)):
        module.forward_backward(batch)
        module.update()
    return module, start


def fit(symbol, source, start, epochs=2, fit_options=(), **options):
    module = mxbridge.Module(symbol, **options)
    arguments = {"optimizer_params": SGD, "allow_missing": True, **dict(fit_options)}
    module.fit(source, arg_params=start, num_epoch=epochs, **arguments)
    return module


def stock_outputs(module, x):
    """Stock Module can't predict another number of rows without labels."""
    module.forward(next(batches(x, np.zeros(len(x)), len(x))), is_train=False)
    return module.get_outputs()[0].asnumpy()


def assert_same_weights(module, expected):
    ours, theirs = module.get_params()[0], expected.get_params()[0]
    assert sorted(ours) == sorted(theirs)
    for name in theirs:
        assert_close(ours[name], theirs[name])


def assert_close(ours, theirs):
    ours, theirs = (a.asnumpy() if hasattr(a, "asnumpy") else a for a in (ours, theirs))
    assert np.shape(ours) == np.shape(theirs)
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


def layout_of(module):
    """How the module's last batch ran."""
    return vars(module).get("_curr_module", module)._exec_group._step.layout


def slice_sizes(module):
    return {each.rows for each in layout_of(module).slices}


def run_job(*arguments, check=True):
    """Run ``memory_jobs.py`` in a process of its own, and return what it reports."""
    script = Path(__file__).with_name("memory_jobs.py")
    env = {**os.environ, "OMP_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
    command = [sys.executable, script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=250)
    if not check:
        return done
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


SLICED = {"context": devices("cpu", 2), "micro_batch": 2}


def bound(kind, symbol, rows, bind_options=(), **options):
    labels = [("softmax_label", (rows,))] if "softmax_label" in symbol.list_arguments() else None
    module = kind(symbol, label_names=labels and ["softmax_label"], **options)
    module.bind([("data", (rows, 4))], labels, **dict(bind_options))
    module.init_params(arg_params=first_weights(scores(), data=(1, 4)))
    return module
