"""The examples run: one with a real scheduler, server and two workers on loopback."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from device_support import assert_close, batches, mx

import mxbridge

EXAMPLES = Path(__file__).parents[2] / "examples"
needs_kvstore = pytest.mark.skipif(
    not mx.runtime.Features().is_enabled("DIST_KVSTORE"), reason="this MXNet has no dist_sync"
)


def accuracies(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=250)
    assert done.returncode == 0, done.stderr
    return [float(found) for found in re.findall(r"accuracy:? (\d\.\d{3})", done.stdout)]


@pytest.mark.slow
@needs_kvstore
def test_two_workers_match_one_process_at_twice_the_batch_size(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "distributed.py"))
    dataset, size = example["dataset"](), example["BATCH_SIZE"]
    x, y = dataset[:]
    steps = {len(mx.gluon.data.DataLoader(dataset.shard(2, part), size)) for part in (0, 1)}
    assert len(steps) == 2, "even shards of this dataset must differ in steps, which hangs"

    first, second = accuracies("distributed.py", "--micro-batch=12", "--save", tmp_path / "weights")
    assert first == second > 0.9

    alone = mx.mod.Module(example["symbol"]())
    alone.bind([("data", (2 * size, 8))], [("softmax_label", (2 * size,))])
    alone.init_params(mx.init.Zero())
    alone.init_optimizer(optimizer_params={"learning_rate": 0.5})
    sampler = mxbridge.EpochSampler(len(x), 2 * size, shuffle=True)
    for _ in range(example["EPOCHS"]):
        for rows in sampler:
            alone.forward_backward(next(batches(x[rows], y[rows], 2 * size)))
            alone.update()
    saved = mx.nd.load(str(tmp_path / "weights"))
    for name, expected in alone.get_params()[0].items():
        assert_close(saved[f"arg:{name}"], expected)


@pytest.mark.slow
@needs_kvstore
def test_stock_module_finishes_too():
    first, second = accuracies("distributed.py", "--stock")
    assert first == second > 0.9


@pytest.mark.slow
def test_the_multi_device_example_learns():
    assert [accuracy > 0.95 for accuracy in accuracies("multi_device.py")] == [True, True]
