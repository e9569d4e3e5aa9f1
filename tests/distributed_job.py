"""One worker of a job under ``dist_sync`` or Horovod, from JSON options. It reports to a file."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
from checkpoint_support import bits, network, seed_all
from device_support import classifier, first_weights, mx, table
from mxnet.gluon.data import ArrayDataset, DataLoader

import mxbridge

#: Neither the rows nor the last step's five can be shared evenly between two workers.
ROWS, STEP, EPOCHS = 53, 12, 3


def train(rank=0, count=1, wrap=None, random=False, stop=None, module=(), loss=(), **options):
    """``random`` adds BatchNorm, Dropout and first weights that differ between the workers."""
    seed_all(rank)
    x, y = table(ROWS)
    sampler = mxbridge.EpochSampler(
        ROWS, STEP // count, shuffle=True, num_parts=count, part_index=rank
    )
    rows = [[] for _ in range(EPOCHS)]

    def watch(param):
        batch = param.locals["data_batch"].data[0].asnumpy()
        rows[param.epoch] += [int(np.flatnonzero((x == row).all(axis=1))[0]) for row in batch]
        if stop and stop[:3] == [rank, param.epoch, param.nbatch]:
            os.kill(os.getpid(), getattr(signal, stop[3]))

    settings = {
        "learning_rate": 0.05,
        "lr_scheduler": mx.lr_scheduler.FactorScheduler(4, 0.7, base_lr=0.05),
    }
    if loss:  # Adam would hide a step of the wrong size.
        sgd = mx.optimizer.SGD(momentum=0.9, rescale_grad=count if wrap else 1, **settings)
        options["optimizer"] = wrap(sgd) if wrap else sgd
    elif wrap:
        options["optimizer"] = wrap(mx.optimizer.Adam(rescale_grad=count / STEP, **settings))
    else:
        options.update(optimizer="adam", optimizer_params=settings)
    if not random:
        options["arg_params"] = first_weights(classifier(), data=(1, 4), softmax_label=(1,))
    trained = mxbridge.Module(network() if random else classifier(**dict(loss)), **dict(module))
    loader = DataLoader(ArrayDataset(x, y), batch_sampler=sampler)
    trained.fit(loader, num_epoch=EPOCHS, batch_end_callback=watch, **options)
    return {"weights": bits(trained), "rows": rows}


def assert_same_weights(report, expected):
    for name, weights in expected["weights"].items():
        pair = (np.frombuffer(bytes.fromhex(w), "f4") for w in (report["weights"][name], weights))
        np.testing.assert_allclose(*pair, atol=1e-5, err_msg=name)


MEANS = [
    {"loss": {"normalization": "batch"}, "module": {"loss_scope": "batch"}},
    {
        "loss": {"normalization": "valid", "use_ignore": True, "ignore_label": 1},
        "module": {"loss_scope": "batch", "micro_batch": 2},
    },
]


def work(reports, jobs):
    """Runs several jobs, since starting the processes takes longest."""
    if "HOROVOD_RANK" in os.environ:
        import horovod.mxnet as hvd

        hvd.init()
        shared = {"rank": hvd.rank(), "count": hvd.size(), "wrap": hvd.DistributedOptimizer}
    else:
        kvstore = mx.kv.create("dist_sync")
        shared = {"rank": kvstore.rank, "count": kvstore.num_workers, "kvstore": kvstore}
    found = []
    for options in jobs:
        try:
            found.append(train(**shared, **options))
        except ValueError as error:
            found.append({"error": str(error)})
        Path(reports, f"{shared['rank']}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    work(sys.argv[1], json.loads(sys.argv[2]))
