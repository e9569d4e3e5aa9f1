"""What a short last batch costs stock Module on a simulated GPU, under cuDNN's autotuning.

    make simulate ARGS=benchmarks/last_batch.py

Each run is a new process, since MXNet tunes a shape only once.
"""

from __future__ import annotations

import subprocess
import sys

from simulator import driver

import mxbridge

# isort: split
import mxnet as mx
import numpy as np

SIZE, SHAPE = 32, (3, 224, 224)


def peak(last_batch: str, last_rows: int) -> float:
    """MiB at the driver for two epochs of ResNet-18."""
    scores = mx.gluon.model_zoo.vision.resnet18_v1()(mx.sym.var("data"))
    module = mx.mod.Module(mx.sym.SoftmaxOutput(scores, name="softmax"), context=mx.gpu())
    batches = [(np.zeros((rows, *SHAPE), "f"), np.zeros(rows)) for rows in (SIZE, SIZE, last_rows)]
    data = mxbridge.DataLoaderIter(batches, last_batch=last_batch)
    module.fit(data, num_epoch=2, initializer=mx.init.Zero())
    mx.nd.waitall()
    return driver.peaks(this_process=True)[0]


if __name__ == "__main__":
    if sys.argv[1:]:
        print(f"{sys.argv[1]}, {sys.argv[2]} rows: {peak(sys.argv[1], int(sys.argv[2])):.0f} MiB")
    else:
        for run in ("pad", "31"), ("keep", "31"), ("auto", "31"), ("keep", "16"), ("auto", "16"):
            subprocess.run([sys.executable, __file__, *run], check=True)
