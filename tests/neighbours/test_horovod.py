"""Two Horovod ranks on loopback, with a memory limit, a sharded sampler and an uneven dataset."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import distributed_job
import pytest
from distributed_job import ROWS, assert_same_weights, train
from horovod.runner.common.util.hosts import get_host_assignments, parse_hosts
from horovod.runner.gloo_run import create_run_env_vars, create_slot_env_vars
from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

pytestmark = pytest.mark.slow
LIMITED = {"memory_limit": "64MiB", "micro_batch": 4}


def launch(folder, *arguments):
    """The ranks' exit codes. ``horovodrun`` would listen on every interface."""
    slots = get_host_assignments(parse_hosts("127.0.0.1:2"), 2)
    server = RendezvousHTTPServer(("127.0.0.1", 0), RendezvousHandler, verbose=0)
    server.init(slots)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    env = {**os.environ, **create_run_env_vars("127.0.0.1", ["lo"], str(server.server_port))}
    command = [sys.executable, *arguments]
    ranks = [
        subprocess.Popen(command, cwd=folder, env={**env, **create_slot_env_vars(slot)})
        for slot in slots
    ]
    deadline = time.monotonic() + 200
    try:
        while None in (codes := [rank.poll() for rank in ranks]) and -signal.SIGKILL not in codes:
            assert time.monotonic() < deadline, "a rank hangs"
            time.sleep(0.1)
        return codes
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
        server.shutdown()
        server.server_close()


def jobs(folder, *options):
    return launch(folder, distributed_job.__file__, ".", json.dumps(options))


def reports(folder):
    """For each job, each rank's."""
    return list(zip(*(json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1))))


def test_each_row_comes_once_and_the_weights_match_one_process(tmp_path):
    saving = {"module": LIMITED, "checkpoint": "job", "checkpoint_every": 2}
    assert jobs(tmp_path, {"module": LIMITED}, saving, {**saving, "random": True}) == [0, 0]
    *trained, refused = reports(tmp_path)
    for first, second in trained:
        for own, others in zip(first["rows"], second["rows"]):
            assert sorted(own + others) == list(range(ROWS))
        assert first["weights"] == second["weights"]
        assert_same_weights(first, train())
    assert all("from another job" in report["error"] for report in refused)


def test_with_the_batch_for_scope_a_mean_loss_is_over_all_ranks_rows(tmp_path):
    assert jobs(tmp_path, *distributed_job.MEANS) == [0, 0]
    for job, (first, second) in zip(distributed_job.MEANS, reports(tmp_path)):
        assert first["weights"] == second["weights"]
        assert_same_weights(first, train(loss=job["loss"]))


def test_a_killed_job_resumes_to_the_same_bits(tmp_path):
    job = {"module": LIMITED, "random": True, "checkpoint": "job", "checkpoint_every": 3}
    assert jobs(tmp_path, {**job, "stop": [1, 1, 2, "SIGKILL"]})[1] == -signal.SIGKILL
    assert jobs(tmp_path, {**job, "stop": [1, 2, 0, "SIGTERM"]}) == [-signal.SIGTERM] * 2
    assert jobs(tmp_path, job, {**job, "checkpoint": "unbroken"}) == [0, 0]
    for resumed, unbroken in zip(*reports(tmp_path)):
        assert resumed["weights"] == unbroken["weights"]
        assert resumed["rows"][:2] == [[], []]
        assert 0 < len(resumed["rows"][2]) < len(unbroken["rows"][2])


def test_the_manuals_example_learns(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "distributed.rst").read_text()
    first, block = re.findall(r"^\.\. code-block:: python3?\n((?:\n| +.*\n)+)", page, re.MULTILINE)
    block = first.partition("    kvstore = ")[0] + block
    check = "assert module.score(mx.io.NDArrayIter(*dataset[:], 16), 'acc')[0][1] > 0.9\n"
    (tmp_path / "train.py").write_text(textwrap.dedent(block) + check)
    assert launch(tmp_path, "train.py") == [0, 0]
