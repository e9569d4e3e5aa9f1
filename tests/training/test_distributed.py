"""Jobs with a real scheduler, server and workers on loopback, and the examples."""

import json
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path

import distributed_job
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


def run_job(folder, workers, on_servers=False, **options):
    """The workers' exit codes, and their reports if they finished."""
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
        "DMLC_NUM_WORKER": str(workers),
        "MXNET_UPDATE_ON_KVSTORE": str(int(on_servers)),
    }
    command = [sys.executable, distributed_job.__file__, ".", json.dumps([options])]
    roles = [*["worker"] * workers, "scheduler", "server"]
    processes = [subprocess.Popen(command, cwd=folder, env={**env, "DMLC_ROLE": r}) for r in roles]
    try:
        codes = [process.wait(120) for process in processes[:workers]]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    ranks = () if any(codes) else range(workers)
    return codes, [json.loads((folder / f"{rank}.json").read_text())[0] for rank in ranks]


@pytest.mark.slow
@needs_kvstore
def test_sigterm_to_one_worker_stops_both_and_they_resume_to_the_same_bits(tmp_path):
    job = {"random": True, "checkpoint": "job", "checkpoint_every": 4}
    assert run_job(tmp_path, 2, stop=[1, 1, 0, "SIGTERM"], **job)[0] == [-signal.SIGTERM] * 2
    resumed = run_job(tmp_path, 2, **job)[1]
    unbroken = run_job(tmp_path, 2, **{**job, "checkpoint": "unbroken"})[1]
    assert [each["weights"] for each in resumed] == [each["weights"] for each in unbroken]
    assert resumed[0]["weights"]["fc1_weight"] == resumed[1]["weights"]["fc1_weight"]
    assert resumed[0]["rows"][:2] == [[], unbroken[0]["rows"][1][12:]]


@pytest.mark.slow
@needs_kvstore
def test_a_job_of_two_workers_resumes_on_three(tmp_path):
    assert any(run_job(tmp_path, 2, checkpoint="job", stop=[0, 1, 0, "SIGTERM"])[0])
    resumed, alone = run_job(tmp_path, 3, checkpoint="job")[1], distributed_job.train()
    rows = [row for report in resumed for row in report["rows"][1]]
    assert sorted(rows) == sorted(alone["rows"][1][24:])
    distributed_job.assert_same_weights(resumed[2], alone)


@pytest.mark.slow
@needs_kvstore
@pytest.mark.parametrize("job, folder", list(zip(distributed_job.MEANS, [None, "job"])))
def test_with_the_batch_for_scope_a_mean_loss_is_over_all_workers_rows(tmp_path, job, folder):
    # The servers would run the optimizer, as they do by default. The last step has 3 and 2 rows.
    codes, reports = run_job(tmp_path, 2, on_servers=True, checkpoint=folder, **job)
    assert codes == [0, 0] and reports[0]["weights"] == reports[1]["weights"]
    distributed_job.assert_same_weights(reports[0], distributed_job.train(loss=job["loss"]))


@pytest.mark.slow
@needs_kvstore
def test_an_optimizer_on_the_servers_is_refused_at_the_start(tmp_path):
    (report,) = run_job(tmp_path, 1, on_servers=True, checkpoint="job")[1]
    assert "set MXNET_UPDATE_ON_KVSTORE=0" in report["error"]
    assert not (tmp_path / "job").exists()


@pytest.mark.slow
def test_the_multi_device_example_learns():
    assert [accuracy > 0.95 for accuracy in accuracies("multi_device.py")] == [True, True]
