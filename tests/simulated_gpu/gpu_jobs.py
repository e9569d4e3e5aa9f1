"""Training jobs for simulated GPUs. Each runs in a process of its own, and reports readings."""

import gc
import os
import random
import subprocess
import sys
import warnings

import numpy as np
from device_support import slice_sizes
from simulator import driver

import mxbridge

# isort: split
import mxnet as mx
from mxnet.base import _LIB

from mxbridge.memory.trial import CURVES
from mxbridge.slicing import gpu
from mxbridge.training.swap import swap

S, nn = mx.sym, mx.gluon.nn
SHAPES = {"dense": (512,), "convolutional": (3, 32, 32), "recurrent": (100, 32)}


def gpus():
    return [mx.gpu(i) for i in range(mx.context.num_gpus())]


def block(name):
    net = nn.HybridSequential()
    if name == "dense":
        net.add(*(nn.Dense(512, activation="relu") for _ in range(12)))
    elif name == "convolutional":
        for _ in range(8):
            net.add(nn.Conv2D(32, 3, padding=1), nn.BatchNorm(), nn.Activation("relu"))
        net.add(nn.GlobalAvgPool2D(), nn.Dropout(0.5))
    else:
        net.add(
            mx.gluon.rnn.LSTM(128, 2, layout="NTC"), nn.HybridLambda(lambda F, x: x.mean(axis=1))
        )
    net.add(nn.Dense(10))
    return net


def classifier(net, **options):
    return S.SoftmaxOutput(net(S.var("data")), name="softmax", **options)


def arrays(rows, *shape):
    return np.zeros((rows, *shape), "float32"), np.zeros(rows, "float32")


def batch(rows, *shape):
    return mx.io.DataBatch([mx.nd.zeros((rows, *shape))], [mx.nd.zeros(rows)])


def ready(module, rows, *shape, **updates):
    module.bind([("data", (rows, *shape))], [("softmax_label", (rows,))])
    module.init_params(mx.init.Zero())
    module.init_optimizer(**updates)
    return module


def step(module, data):
    module.forward_backward(data)
    module.update()
    mx.nd.waitall()


def peak():
    mx.nd.waitall()
    return max(driver.peaks())


def fit(name, rows, loss=(), kvstore="local", optimizer="adam", **options):
    """Two epochs with validation, over batches of several sizes and two shapes of row."""
    shape = SHAPES[name]
    other = (
        shape
        if name == "dense"
        else (
            shape[0] + (name == "recurrent") * 20,
            *(n + (name != "recurrent") * 8 for n in shape[1:]),
        )
    )
    data = [arrays(count, *shape) for count in (rows, rows - 7, rows * 2 // 3, 3)] + [
        arrays(rows, *other)
    ]
    module = mxbridge.Module(classifier(block(name), **dict(loss)), context=gpus(), **options)
    optimizer = Clipping() if optimizer == "own" else optimizer
    module.fit(
        data,
        data[1:3],
        kvstore=kvstore,
        optimizer=optimizer,
        num_epoch=2,
        initializer=mx.init.Zero(),
    )
    return peak()


def upsampling(limit):
    """Its largest array comes from a Deconvolution, which is always tuned."""
    net = nn.HybridSequential()
    net.add(nn.Conv2D(16, 3, padding=1), nn.Conv2DTranspose(16, 4, 4), nn.GlobalAvgPool2D())
    net.add(nn.Dense(10))
    module = mxbridge.Module(classifier(net), context=gpus(), memory_limit=limit)
    step(ready(module, 256, 3, 32, 32), batch(256, 3, 32, 32))
    return peak()


class Clipping(mx.optimizer.Optimizer):
    def create_state(self, index, weight):
        return weight.zeros_like()

    def update(self, index, weight, grad, state):
        state[:] = state * 0.9 + grad.clip(-1, 1) * self._get_lr(index)
        weight -= state


def gluon_loop(name, rows, **options):
    net, loss = block(name), mx.gluon.loss.SoftmaxCELoss()
    net.initialize(mx.init.Zero(), gpus())
    trainer = mx.gluon.Trainer(net.collect_params(), "adam")
    batcher = mxbridge.MicroBatcher(net.collect_params(), gpus(), **options)
    for count in rows, rows - 7, rows // 3, rows:
        batcher.backward(lambda x, y: loss(net(x), y), arrays(count, *SHAPES[name]))
        trainer.step(count)
    return peak()


def buckets(rows, **options):
    """The peak, and each bucket's slice size."""

    def language_model(width):
        words = S.Embedding(S.var("data"), input_dim=500, output_dim=64, name="words")
        outputs = mx.rnn.LSTMCell(64).unroll(width, words, merge_outputs=True)[0]
        logits = S.FullyConnected(outputs.reshape((-1, 64)), num_hidden=500, name="next")
        return (
            S.SoftmaxOutput(logits, S.var("softmax_label").reshape((-1,))),
            ["data"],
            ["softmax_label"],
        )

    sentences = [[1] * width for width in (4, 8, 16) for _ in range(2 * rows)]
    source = mx.rnn.BucketSentenceIter(sentences, rows, buckets=[4, 8, 16])
    module, sizes = mxbridge.BucketingModule(language_model, 16, context=gpus(), **options), {}

    def note(param):
        sizes[param.locals["data_batch"].bucket_key] = max(slice_sizes(module))

    module.fit(source, source, mx.metric.Perplexity(None), num_epoch=2, batch_end_callback=note)
    return peak(), [sizes[width] for width in (4, 8, 16)]


def shared_with_a_predictor(limit):
    net = S.var("data")
    for _ in range(6):
        net = S.relu(S.FullyConnected(net, num_hidden=2048))
    symbol, options = (
        S.SoftmaxOutput(net, name="softmax"),
        {"context": gpus(), "memory_limit": limit},
    )
    trainer = ready(mxbridge.Module(symbol, **options), 256, 2048, optimizer="adam")
    step(trainer, batch(256, 2048))
    predictor = mxbridge.Module(symbol, **options)
    shapes = [("data", (20000, 2048))], [("softmax_label", (20000,))]
    predictor.bind(*shapes, for_training=False, shared_module=trainer)
    predictor.forward(batch(20000, 2048))
    return peak()


def under_the_launcher(limit):
    """Two modules of one script, and outputs that are larger than the limit."""
    swap(memory_limit=limit)
    wide = S.SoftmaxOutput(S.FullyConnected(S.var("data"), num_hidden=20000), name="softmax")
    modules = [ready(mx.mod.Module(wide, context=gpus()), 2048, 64) for _ in range(2)]
    for module in modules * 2:
        step(module, batch(2048, 64))
        module.get_outputs()[0].asnumpy()
    modules[0].predict(mx.io.NDArrayIter(*arrays(4096, 64), 64))
    return peak()


def large_vocabulary(limit):
    def language_model(width):
        words = S.Embedding(S.var("data"), input_dim=10000, output_dim=64, name="words")
        logits = S.FullyConnected(words.reshape((-1, 64)), num_hidden=10000, name="next")
        return S.SoftmaxOutput(logits, S.var("label").reshape((-1,))), ["data"], ["label"]

    random.seed(1)  # The order of the buckets.
    widths = [5, 10, 20, 30, 40, 60]
    sentences = [[1] * width for width in widths for _ in range(64)]
    source = mx.rnn.BucketSentenceIter(sentences, 64, widths, label_name="label")
    module = mxbridge.BucketingModule(language_model, 60, context=gpus(), memory_limit=limit)
    module.fit(source, source, mx.metric.Perplexity(0), num_epoch=2, initializer=mx.init.Zero())
    return peak()


def plan_and_peaks(kvstore, frozen=False, compression_params=None):
    """Each GPU's planned MiB and its peak, where weights and their state dominate."""
    net = S.FullyConnected(
        S.var("data"), num_hidden=4096 if frozen else 1024, no_bias=True, name="first"
    )
    for _ in range(6):
        net = S.FullyConnected(net, num_hidden=1024, no_bias=True)
    symbol = S.SoftmaxOutput(net, name="softmax")
    options = {
        "fixed_param_names": ["first_weight"] * frozen,
        "compression_params": compression_params,
    }
    updates = {"kvstore": kvstore, "optimizer": "adam"}
    plan = mxbridge.plan_memory(symbol, {"data": (64, 1024)}, ctx=gpus(), **options, **updates)
    mxbridge.Module(symbol, context=gpus(), **options).fit(
        [arrays(64, 1024)] * 2, num_epoch=2, **updates
    )
    mx.nd.waitall()
    return [need.total / 2**20 for need in plan.devices], driver.peaks()


def auto_twice():
    """What each of two modules takes under "auto", the second after the first is gone."""
    taken = []
    for _ in range(2):
        module = mxbridge.Module(
            classifier(block("convolutional")), context=gpus(), memory_limit="auto"
        )
        step(ready(module, 2048, 3, 32, 32), batch(2048, 3, 32, 32))
        gpus()[0].empty_cache()
        taken.append(driver.used()[0])
        del module
        gc.collect()
    return taken


def auto_beside_large_weights():
    net = nn.HybridSequential()
    net.add(*(nn.Dense(2048, in_units=2048, use_bias=False) for _ in range(10)))
    net.initialize(mx.init.Zero(), gpus())
    batcher = mxbridge.MicroBatcher(
        net.collect_params(), gpus(), memory_limit="auto", optimizer="sgd"
    )
    return len(batcher.backward(lambda x: net(x).sum(axis=1), arrays(64, 2048)[0]))


def plans_for_small_nets():
    """The free MiB, the limit that "auto" finds, and the largest batches of two small nets."""
    free, plans = mx.context.gpu_memory_info()[0], []
    for shape in (32, 784), (32, 35, 100):
        logits = S.FullyConnected(S.var("data"), num_hidden=10, flatten=False)
        symbol = S.SoftmaxOutput(logits, preserve_shape=True, name="softmax")
        plans.append(
            mxbridge.plan_memory(symbol, {"data": shape}, ctx=mx.gpu(), memory_limit="auto")
        )
    return free >> 20, plans[0].limit >> 20, [plan.largest_batch for plan in plans]


@mx.operator.register("double")
class Double(mx.operator.CustomOpProp):
    def create_operator(self, ctx, shapes, dtypes):
        class Operator(mx.operator.CustomOp):
            def forward(self, is_train, req, in_data, out_data, aux):
                np.random.rand()
                self.assign(out_data[0], req[0], in_data[0] * 2)

            def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
                self.assign(in_grad[0], req[0], out_grad[0] * 2)

        return Operator()


def custom_loss(rows, **options):
    """The peak, and whether planning has moved NumPy's generator."""
    symbol = S.MakeLoss(S.Custom(block("dense")(S.var("data")), op_type="double"))
    module = mxbridge.Module(symbol, label_names=None, context=gpus(), **options)
    module.bind([("data", (rows, 512))])
    module.init_params(mx.init.Zero())
    module.init_optimizer()
    np.random.seed(0)
    module.forward(mx.io.DataBatch([mx.nd.zeros((rows, 512))]))
    undisturbed = np.random.rand() == np.random.RandomState(0).rand()
    module.backward()
    return peak(), undisturbed


def zoo_peak(name, rows, stock=False, recompute=True):
    """The peak of one step, and the warnings."""
    side = 299 if "inception" in name else 224
    symbol = classifier(mx.gluon.model_zoo.vision.get_model(name, classes=10))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if stock:
            module = mx.mod.Module(
                mxbridge.recompute(symbol, data=(rows, 3, side, side)), context=mx.gpu()
            )
        else:
            module = mxbridge.Module(symbol, context=mx.gpu(), recompute=recompute)
    driver.reset_peaks()
    step(ready(module, rows, 3, side, side), batch(rows, 3, side, side))
    found = peak()
    del module
    gc.collect()
    mx.nd.waitall()
    mx.gpu().empty_cache()
    return found, [str(each.message) for each in caught]


def zoo_peaks(jobs):
    return [zoo_peak(*job) for job in jobs]


def repeated_step(**options):
    """The binds, waits and allocations in a step like the one before, and its slices' sizes."""
    module = mxbridge.Module(classifier(block("convolutional")), context=gpus(), **options)
    data, calls = batch(2 * 61, 3, 32, 32), []
    ready(module, 2 * 61, 3, 32, 32)
    for _ in range(2):
        step(module, data)
    for name in "MXExecutorBindEX", "MXExecutorSimpleBindEx", "MXNDArrayWaitAll":
        function = getattr(_LIB, name)
        setattr(_LIB, name, lambda *args, f=function, name=name: calls.append(name) or f(*args))
    before = driver.counts()
    module.forward_backward(data)
    module.update()
    made = list(calls)
    mx.nd.waitall()
    sizes = slice_sizes(module)
    return made, driver.counts().since(before).mallocs, len(sizes)


def bytes_to_host():
    """For a language model's metric: in stock Module, in ours, and under a limit that it fits."""
    symbol, found = (
        S.SoftmaxOutput(S.FullyConnected(S.var("data"), num_hidden=5000), name="softmax"),
        [],
    )
    for kind, options in (
        (mx.mod.Module, {}),
        (mxbridge.Module, {}),
        (mxbridge.Module, {"memory_limit": "1GiB"}),
    ):
        module, data = ready(kind(symbol, context=gpus(), **options), 256, 8), batch(256, 8)
        step(module, data)
        before = driver.counts()
        module.update_metric(mx.metric.Perplexity(None), data.label)
        found.append(driver.counts().since(before).bytes_to_host)
    return found


def split_through_host():
    array, before = mx.nd.zeros((64, 100), mx.gpu(1)), driver.counts()
    places = [str(part.context) for part in mxbridge.split_batch(array, gpus())]
    mx.nd.waitall()
    return places, driver.counts().since(before).bytes_to_host


def workers_after_cuda():
    """The steps of a fit whose workers are forked inside a GPU's scope, after trials have run."""
    x, y = arrays(64, 512)
    rows = mx.gluon.data.ArrayDataset(x, y).transform_first(lambda row: mx.nd.array(row) * 2)
    loader, steps = mx.gluon.data.DataLoader(rows, 16, num_workers=2, timeout=30), []
    module = mxbridge.Module(classifier(block("dense")), context=gpus(), memory_limit="100MiB")
    with mx.gpu(0):
        module.fit(
            loader, loader, num_epoch=2, batch_end_callback=steps.append, initializer=mx.init.Zero()
        )
    return len(steps)


def saving(folder, device, epochs):
    """The steps that a job with checkpoints takes on this GPU, and the MiB held on each GPU."""
    net, steps = S.FullyConnected(S.var("data"), num_hidden=2048, name="fc"), []
    module = mxbridge.Module(S.SoftmaxOutput(net, name="softmax"), context=mx.gpu(device))
    options = {"optimizer": "adam", "batch_end_callback": steps.append, "checkpoint": folder}
    module.fit(mx.io.NDArrayIter(*arrays(8, 512), 4), num_epoch=epochs, **options)
    mx.nd.waitall()
    return len(steps), driver.used()


def mostly_whole(limit):
    """The peak or the refusal, for a net whose whole stage takes most of what it needs."""
    net = S.Convolution(S.var("data"), num_filter=32, kernel=(3, 3), pad=(1, 1))
    for _ in range(8):
        net = S.softmax(net, axis=0)
    for _ in range(12):
        net = S.tanh(net * 2)
    scores = S.FullyConnected(S.mean(net, axis=(2, 3)), num_hidden=10)
    module = mxbridge.Module(
        S.SoftmaxOutput(scores, name="softmax"), context=mx.gpu(), memory_limit=limit
    )
    try:
        step(ready(module, 256, 3, 32, 32), batch(256, 3, 32, 32))
    except MemoryError as error:
        return str(error)
    return peak()


def left_in_the_pool_on_a_busy_core():
    """The most MiB that stay taken after arrays are dropped and the pool is emptied."""
    ctx, left = mx.gpu(0), []
    mx.nd.ones(1, ctx).asnumpy()
    core = {min(os.sched_getaffinity(0))}
    for thread in map(int, os.listdir("/proc/self/task")):
        os.sched_setaffinity(thread, core)
    spin = "import time\nwhile time.process_time() < 30: pass"
    rivals = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(3)]
    try:
        gpu.empty_pool(ctx)
        free = gpu.free_bytes(ctx)
        for _ in range(60):
            mx.nd.ones(1 << 20, ctx).copyto(mx.cpu())
            gpu.empty_pool(ctx)
            left.append(free - gpu.free_bytes(ctx))
    finally:
        for rival in rivals:
            rival.kill()
    return max(left) / 2**20


def growing_sequences(limit):
    """The peak, and the trials after the first length."""
    steps, states = S.var("data").swapaxes(0, 1), [S.zeros((2, 0, 256)) for _ in range(2)]
    steps = S.RNN(steps, S.var("weight"), *states, state_size=256, num_layers=2, mode="lstm")
    symbol = S.SoftmaxOutput(S.FullyConnected(S.SequenceLast(steps), num_hidden=4), name="softmax")
    module, trials = mxbridge.Module(symbol, context=gpus(), memory_limit=limit), []
    module.bind([("data", (512, 100, 64))], [("softmax_label", (512,))])
    module.init_params(mx.init.Zero())
    for length in range(100, 201, 10):
        module.forward_backward(
            mx.io.DataBatch([mx.nd.ones((512, length, 64))], [mx.nd.zeros(512)])
        )
        trials.append(sum(len(curve.readings) for curve in CURVES.values()))
    return peak(), trials[-1] - trials[0]
