"""A plain MXNet script, which knows nothing of mxbridge and needs 1 GiB for its activations.

With the address space capped, it fails to allocate. The launcher's flag cures that::

    ulimit -v 2000000
    python -m mxbridge examples/unedited.py                       # Failed to allocate CPU Memory
    python -m mxbridge --memory-limit auto examples/unedited.py   # trains
"""

import mxnet as mx
import numpy as np

points = np.random.RandomState(0).randn(8192, 2)
outside = np.hypot(*points.T) > 1.2
batches = mx.io.NDArrayIter(points, outside, batch_size=len(points))

hidden = mx.sym.relu(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=16384))
net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(hidden, num_hidden=2), name="softmax")

mx.random.seed(0)
module = mx.mod.Module(net)
module.fit(batches, optimizer="adam", optimizer_params={"learning_rate": 0.003}, num_epoch=5)
print(f"Final accuracy {module.score(batches, 'acc')[0][1]:.1%}")
