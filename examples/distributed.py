"""Train on several machines through MXNet's ``dist_sync`` kvstore.

With no arguments, it starts a scheduler, a server and two workers on this machine's loopback:

    python examples/distributed.py

On several machines, run this same file once for each process, with the scheduler's address:

    export DMLC_PS_ROOT_URI=<address> DMLC_PS_ROOT_PORT=9091 DMLC_NUM_SERVER=1 DMLC_NUM_WORKER=2
    DMLC_ROLE=scheduler python examples/distributed.py    # on the machine with that address
    DMLC_ROLE=server python examples/distributed.py       # on any one machine
    DMLC_ROLE=worker python examples/distributed.py       # on each of two machines
"""

import argparse
import os
import socket
import subprocess
import sys
import time

import numpy as np

# The scheduler and the server do all their work inside this import, and never get past it.
import mxbridge

# isort: split
import mxnet as mx

# Dataset.shard would give two workers 129 and 128 rows: 9 and 8 steps, and a job that never ends.
ROWS, BATCH_SIZE, EPOCHS = 257, 16, 3


def dataset():
    x = np.random.RandomState(0).randn(ROWS, 8).astype("float32")
    return mx.gluon.data.ArrayDataset(x, x[:, :3].argmax(axis=1).astype("float32"))


def symbol():
    scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=3, name="fc")
    return mx.sym.SoftmaxOutput(scores, name="softmax")


def train(kvstore, arguments):
    sampler = mxbridge.EpochSampler(
        ROWS, BATCH_SIZE, shuffle=True, num_parts=kvstore.num_workers, part_index=kvstore.rank
    )
    loader = mx.gluon.data.DataLoader(dataset(), batch_sampler=sampler)
    ctx = [mx.gpu(i) for i in range(mx.context.num_gpus())] or [mx.cpu()]
    if arguments.stock:
        module, loader = mx.mod.Module(symbol(), context=ctx), mxbridge.DataLoaderIter(loader)
    else:
        module = mxbridge.Module(symbol(), context=ctx, micro_batch=arguments.micro_batch)
    options = {"initializer": mx.init.Zero(), "optimizer_params": {"learning_rate": 0.5}}
    if arguments.checkpoint:
        options["checkpoint"] = arguments.checkpoint
    module.fit(loader, kvstore=kvstore, num_epoch=EPOCHS, **options)
    return module


def work(arguments):
    kvstore = mx.kv.create("dist_sync")
    module = train(kvstore, arguments)
    everything = mxbridge.DataLoaderIter(mx.gluon.data.DataLoader(dataset(), BATCH_SIZE))
    print(f"worker {kvstore.rank}: accuracy {module.score(everything, 'acc')[0][1]:.3f}")
    if arguments.save and kvstore.rank == 0:
        module.save_params(arguments.save)


def launch(arguments):
    """Run every role on this machine, and stop them all if one fails or time runs out."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {
        **os.environ,
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(port),
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_INTERFACE": "lo",
        "DMLC_NUM_SERVER": "1",
        "DMLC_NUM_WORKER": str(arguments.workers),
    }
    roles = ["scheduler", "server", *["worker"] * arguments.workers]
    command = [sys.executable, *sys.argv]
    processes = [subprocess.Popen(command, env={**env, "DMLC_ROLE": role}) for role in roles]
    deadline = time.monotonic() + arguments.timeout
    try:
        while (codes := [process.poll() for process in processes]) != [0] * len(roles):
            if any(codes) or time.monotonic() > deadline:
                sys.exit(f"The job failed or ran out of time: {list(zip(roles, codes))}")
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=2, help="how many to start on this machine")
    parser.add_argument("--timeout", type=float, default=200, help="seconds to give them")
    parser.add_argument("--micro-batch", type=int, help="the most rows to run at once")
    parser.add_argument("--stock", action="store_true", help="train with mx.mod.Module")
    parser.add_argument("--save", metavar="FILE", help="where to save the weights")
    parser.add_argument(
        "--checkpoint", metavar="FOLDER", help="save and resume; needs MXNET_UPDATE_ON_KVSTORE=0"
    )
    (work if os.environ.get("DMLC_ROLE") == "worker" else launch)(parser.parse_args())
