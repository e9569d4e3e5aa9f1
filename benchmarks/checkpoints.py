"""What ``fit(checkpoint=...)`` adds to a step between checkpoints, and the CPU time of one save.

python benchmarks/checkpoints.py [folder on the disk to measure]
"""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import mxbridge

# isort: split
import mxnet as mx

ROUNDS, STEPS, ROWS, FEATURES = 5, 100, 64, 256
MODELS = {"2 layers of 128": (2, 128), "4 layers of 512": (4, 512), "4 layers of 1,024": (4, 1024)}


def network(layers, width):
    net = mx.sym.var("data")
    for _ in range(layers):
        net = mx.sym.Dropout(mx.sym.relu(mx.sym.FullyConnected(net, num_hidden=width)), p=0.1)
    return mx.sym.SoftmaxOutput(mx.sym.FullyConnected(net, num_hidden=10), name="softmax")


class Idle(mxbridge.Module):
    """Skips its steps, which vary by more than checkpoints add to them."""

    def forward_backward(self, data_batch):
        pass

    def update(self):
        pass

    def update_metric(self, *args, **kwargs):
        pass


def seconds_per_step(kind, symbol, steps, **options):
    """CPU time from the first batch's end to the last one's, so without the epoch's own save."""
    x = np.random.RandomState(0).randn(ROWS, FEATURES).astype("float32")
    times = []

    def note(param):
        if param.nbatch in (0, steps):
            mx.nd.waitall()
            times.append(time.process_time())

    data = [(mx.nd.array(x), mx.nd.array(x[:, :10].argmax(axis=1)))] * (steps + 1)
    kind(symbol).fit(data, optimizer="adam", num_epoch=1, batch_end_callback=note, **options)
    return (times[1] - times[0]) / steps


def one_round(symbol, disk):
    with tempfile.TemporaryDirectory(dir=disk) as folder:
        idle, saving = Path(folder, "idle"), Path(folder, "saving")
        step = seconds_per_step(mxbridge.Module, symbol, STEPS // 4)
        added = seconds_per_step(Idle, symbol, STEPS, checkpoint=idle)
        added -= seconds_per_step(Idle, symbol, STEPS)
        save = seconds_per_step(mxbridge.Module, symbol, 4, checkpoint=saving, checkpoint_every=1)
        size = sum(path.stat().st_size for path in max(saving.glob("checkpoint-*")).iterdir())
        save -= step + added
        return step, added, added / step, size, save, save / step


def main(disk=None):
    print(".. list-table::\n   :header-rows: 1\n")
    rows = [
        [
            "Model, with Adam",
            "Step",
            "Added between checkpoints",
            "Checkpoint",
            "One save",
        ]
    ]
    for name, sizes in MODELS.items():
        rounds = [one_round(network(*sizes), disk) for _ in range(ROUNDS)]
        step, added, share, size, save, steps = map(statistics.median, zip(*rounds))
        rows.append(
            [
                name,
                f"{step * 1e3:.1f} ms",
                f"{added * 1e3:.1f} ms ({share:.0%})",
                f"{size / 2**20:.1f} MiB",
                f"{save * 1e3:.0f} ms ({steps:.1f} steps)",
            ]
        )
    for row in rows:
        print("   * - " + "\n     - ".join(row))


if __name__ == "__main__":
    main(*sys.argv[1:])
