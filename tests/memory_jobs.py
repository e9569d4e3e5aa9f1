"""Training jobs that need a process of their own: for the profiler, or for an address-space cap."""

import gc
import json
import os
import resource
import sys
import tempfile

import numpy as np
import psutil

import mxbridge

# isort: split
import mxnet as mx

nn = mx.gluon.nn
MIB = 1 << 20


def network(name):
    """A Gluon block and the shape of one row."""
    net = nn.HybridSequential()
    if name == "dense":
        net.add(*(nn.Dense(64, activation="tanh") for _ in range(12)))
    elif name == "convolutional":
        for _ in range(3):
            net.add(nn.Conv2D(16, 3, padding=1, activation="relu"), nn.HybridLambda("relu"))
        net.add(nn.GlobalAvgPool2D())
    else:
        net.add(mx.gluon.rnn.LSTM(32, 2, layout="NTC"))
    net.add(nn.Dense(10))
    return net, {"dense": (16,), "convolutional": (3, 16, 16), "recurrent": (40, 8)}[name]


def symbol_of(net):
    return mx.sym.SoftmaxOutput(net(mx.sym.var("data")), name="softmax")


def steps(rows, shape):
    """Two whole batches and a short one."""
    random = np.random.RandomState(0)
    x, y = random.randn(rows, *shape).astype("f4"), random.randint(10, size=rows).astype("f4")
    return [(x, y), (x, y), (x[: rows // 3], y[: rows // 3])]


class Profiler:
    """Runs throughout, so it also shows that planning leaves a user's profiler alone."""

    def __init__(self, ctx):
        self.ctx = ctx

    def __enter__(self):
        self.folder = tempfile.TemporaryDirectory()
        quiet = {"profile_symbolic": False, "profile_imperative": False, "profile_api": False}
        path = os.path.join(self.folder.name, "profile.json")
        mx.profiler.set_config(filename=path, profile_memory=True, aggregate_stats=True, **quiet)
        mx.profiler.set_state("run")
        return self

    def __exit__(self, *_):
        mx.profiler.dump()
        self.folder.cleanup()

    def peak(self, job, *args, **kwargs):
        gc.collect()
        mx.nd.waitall()
        mx.profiler.dumps(reset=True)
        job(*args, **kwargs)
        mx.nd.waitall()
        report = json.loads(mx.profiler.dumps(format="json"))["Memory"]["Device Storage"]
        return 1000 * report[f"Memory: {self.ctx.device_type}/{self.ctx.device_id}"]["Max"]


def train_module(name, ctx, rows, kvstore="local", **options):
    net, shape = network(name)
    module = mxbridge.Module(symbol_of(net), context=ctx, **options)
    data = steps(rows, shape)
    module.fit(data, data[2:], optimizer="adam", kvstore=kvstore, num_epoch=1)


def train_gluon(name, ctx, rows, **options):
    net, shape = network(name)
    net.initialize(ctx=ctx)
    loss, trainer = mx.gluon.loss.SoftmaxCELoss(), mx.gluon.Trainer(net.collect_params(), "adam")
    batcher = mxbridge.MicroBatcher(net.collect_params(), ctx, optimizer="adam", **options)
    for x, y in steps(rows, shape):
        batcher.backward(lambda x, y: loss(net(x), y), (x, y))
        trainer.step(len(x))


def limited(kind):
    """Peak over limit, for limits 10 and 50 times below what each job takes without one."""
    ctx, used = mx.cpu(1) if kind == "cpu" else mx.gpu(), {}
    jobs = [
        (train_module, "dense", 8000, (10, 50)),
        (train_module, "convolutional", 250, (10, 50)),
        (train_module, "recurrent", 2000, (10, 50)),
        (train_gluon, "convolutional", 250, (10,)),
    ]
    with Profiler(ctx) as profiler:
        for train, name, rows, times in jobs:
            whole = profiler.peak(train, name, ctx, rows)
            for each in times:
                peak = profiler.peak(train, name, ctx, rows, memory_limit=int(whole / each))
                used[f"{train.__name__} {name} {each}"] = peak / int(whole / each)
    return used


def planned(kind):
    """Peak over plan on the last of several devices, where weights and their state dominate."""
    gpus = [mx.gpu(i) for i in range(mx.context.num_gpus())]
    ctx, used = [mx.cpu(0), mx.cpu(1)] if kind == "cpu" else gpus, {}
    net, shape = network("dense")
    with Profiler(ctx[-1]) as profiler:
        for kvstore in ("local", "device"):
            options = {"ctx": ctx, "optimizer": "adam", "kvstore": kvstore}
            plan = mxbridge.plan_memory(symbol_of(net), {"data": (64, *shape)}, **options)
            peak = profiler.peak(train_module, "dense", ctx, 64, kvstore)
            used[kvstore] = peak / plan.devices[-1].total
    return used


@mx.operator.register("halve")
class Halve(mx.operator.CustomOpProp):
    def create_operator(self, ctx, shapes, dtypes):
        class Operator(mx.operator.CustomOp):
            def forward(self, is_train, req, in_data, out_data, aux):
                self.assign(out_data[0], req[0], in_data[0] / 2)

            def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
                self.assign(in_grad[0], req[0], out_grad[0] / 2)

        return Operator()


class Smoothed(mx.optimizer.Optimizer):
    def create_state(self, index, weight):
        return weight.zeros_like()

    def update(self, index, weight, grad, state):
        state[:] = 0.9 * state + self._get_lr(index) * grad.clip(-1, 1)
        weight -= state


def situations():
    """Peak over limit: with a count, with the script's own classes, and around validation."""
    S, ctx, used = mx.sym, mx.cpu(1), {}
    features = network("convolutional")[0](S.var("data"))
    heavy = S.var("data")
    for _ in range(4):
        heavy = S.Activation(S.Convolution(heavy, kernel=(3, 3), num_filter=256), "relu")
    ignoring = {"normalization": "valid", "use_ignore": True}
    jobs = {
        "count": (features, ignoring, 250, (3, 16, 16), "adam", 2),
        "own classes": (S.Custom(features, op_type="halve"), {}, 250, (3, 16, 16), Smoothed(), 2),
        "large weights": (heavy.flatten(), {}, 60, (3, 9, 9), "sgd", 18),
    }
    with Profiler(ctx) as profiler:
        for name, (scores, loss, rows, shape, optimizer, mib) in jobs.items():
            symbol, data = S.SoftmaxOutput(scores, name="softmax", **loss), steps(rows, shape)

            def train(symbol=symbol, data=data, optimizer=optimizer, limit=mib * MIB):
                module = mxbridge.Module(symbol, context=ctx, memory_limit=limit)
                module.fit(data, data, "loss", optimizer=optimizer, num_epoch=2)

            used[name] = profiler.peak(train) / (mib * MIB)
    return used


def recomputing():
    """Peak when recomputed over peak as it is, for residual nets written in three styles."""
    S, ctx, ratios = mx.sym, mx.cpu(1), []
    styles = [lambda x: S.Activation(x, "relu"), S.relu, lambda x: 0.3 * S.Activation(x, "relu")]
    with Profiler(ctx) as profiler:
        for activate in styles:
            net = S.Convolution(S.var("data"), num_filter=16, kernel=(1, 1))
            for _ in range(24):
                branch = activate(S.BatchNorm(net))
                net = net + S.Convolution(branch, num_filter=16, kernel=(3, 3), pad=(1, 1))
            symbol = S.SoftmaxOutput(S.Pooling(net, global_pool=True).flatten(), name="softmax")

            def train(recompute, symbol=symbol):
                module = mxbridge.Module(symbol, context=ctx, recompute=recompute)
                module.fit(steps(16, (3, 16, 16))[:2], num_epoch=1)

            ratios.append(profiler.peak(train, True) / profiler.peak(train, False))
    return ratios


def capped(library, kind, spare_mib):
    """The weights after training at 128 KiB a row, with only so much memory to spare."""
    wide = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1 << 14, name="wide")
    logits = mx.sym.FullyConnected(mx.sym.relu(wide), num_hidden=2, name="out")
    symbol = mx.sym.SoftmaxOutput(logits, name="softmax")
    random = np.random.RandomState(0)
    rows = {"cpu": 4096, "gpu": 32768}[kind]
    x, y = random.randn(rows, 2), random.randint(2, size=rows)
    shapes = zip(symbol.list_arguments(), symbol.infer_shape(data=x.shape)[0])
    start = {n: mx.nd.array(random.randn(*shape) / 100) for n, shape in list(shapes)[1:-1]}
    ctx = mx.cpu(1) if kind == "cpu" else mx.gpu()

    # Start the engine's threads first, since their stacks take address space too.
    mx.nd.ones((64, 64), ctx).sum().copyto(mx.cpu()).wait_to_read()
    if int(spare_mib) and kind == "cpu":
        with open("/proc/self/statm") as file:
            cap = int(file.read().split()[0]) * resource.getpagesize() + int(spare_mib) * MIB
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    ballast = []
    while (
        int(spare_mib) and kind == "gpu" and mx.context.gpu_memory_info()[0] > int(spare_mib) * MIB
    ):
        ballast.append(mx.nd.zeros(16 * MIB, ctx))
        ballast[-1].wait_to_read()

    if library == "stock":
        module = mx.mod.Module(symbol, context=ctx)
    else:
        module = mxbridge.Module(symbol, context=ctx, memory_limit="32MiB")
    print("training", flush=True)
    module.fit(mx.io.NDArrayIter(x, y, rows), arg_params=start, num_epoch=2)
    return {name: array.asnumpy().tolist() for name, array in module.get_params()[0].items()}


def added_by_buckets():
    """The MiB by which 35 narrower buckets raise the process's peak, in slices of 16."""

    def language_model(width):
        words = mx.sym.Embedding(mx.sym.var("data"), input_dim=100, output_dim=8, name="words")
        logits = mx.sym.FullyConnected(words.reshape((-1, 8)), num_hidden=2000, name="next")
        return mx.sym.SoftmaxOutput(logits, mx.sym.var("label").reshape((-1,))), ["data"], ["label"]

    module, peaks = mxbridge.BucketingModule(language_model, 40, micro_batch=16), []
    module.bind([("data", (64, 40))], [("label", (64, 40))])
    module.init_params()
    for width in [40, 40, *np.random.RandomState(0).permutation(range(5, 41)).tolist() * 2]:
        ones, shapes = [mx.nd.ones((64, width))], [[(n, (64, width))] for n in ("data", "label")]
        module.forward_backward(mx.io.DataBatch(ones, ones, 0, None, width, *shapes))
        module.get_outputs()[0].wait_to_read()
        peaks.append(psutil.Process().memory_info().rss / MIB)
    return max(peaks) - peaks[1]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
