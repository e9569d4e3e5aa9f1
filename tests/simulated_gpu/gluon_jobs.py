"""Gluon loops for simulated GPUs. Each runs in a process of its own, and reports its peak."""

from gpu_jobs import SHAPES, block, gpus, mx, nn, peak
from mxnet import autograd, gluon

import mxbridge


class Untraceable(nn.Block):
    def __init__(self, *blocks):
        super().__init__()
        for each in blocks:
            self.register_child(each)

    def forward(self, x):
        for each in self._children.values():
            x = each(x.reshape(x.shape))
        return x


def _stack(depth, width=512):
    net = nn.HybridSequential()
    net.add(*(nn.Dense(width, activation="relu") for _ in range(depth)))
    return net


def loop(name, rows, limit, hybrid=True, held_mib=0, amp=False, frozen=0):
    """Training on batches of several sizes, and validation on larger ones."""
    if amp:
        from mxnet.contrib import amp as mixed

        mixed.init()
    parts = {
        "chain": lambda: [_stack(8), _stack(9), block("dense")],
        "untraceable": lambda: [Untraceable(*(_stack(8) for _ in range(3)), block("dense"))],
    }.get(name, lambda: [block("dense" if name == "twice" else name)])()
    shape, params = SHAPES.get(name, (512,)), gluon.ParameterDict()
    for part in parts:
        part.initialize(mx.init.Zero(), gpus())
        part.hybridize(hybrid)
        params.update(part.collect_params())
        if limit:
            mxbridge.sliced(part, memory_limit=limit)
    for param in list(params.values())[:frozen]:
        param.grad_req = "null"
    held = [mx.nd.zeros(held_mib << 18 or 1, ctx) for ctx in gpus()]
    trainer, loss = gluon.Trainer(params, "adam"), gluon.loss.SoftmaxCELoss()
    if amp:
        mixed.init_trainer(trainer)

    def net(x):
        for part in parts:
            x = part(x) + part(x) if name == "twice" else part(x)
        return x

    for count in rows, rows, rows // 8, rows:
        xs, ys = mxbridge.split_batch((mx.nd.zeros((count, *shape)), mx.nd.zeros(count)), gpus())
        with autograd.record():
            losses = [loss(net(x), y) for x, y in zip(xs, ys)]
            if amp:
                with mixed.scale_loss(losses, trainer) as losses:
                    pass
        autograd.backward(losses)
        trainer.step(count)
        mx.nd.waitall()
    for x in xs:
        net(x).wait_to_read()
    del held
    return peak()
