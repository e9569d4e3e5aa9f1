"""The simulator behaves as the tests that rest on it assume."""

import signal
import subprocess
import sys

import pytest
import simulator_jobs as jobs
from simulator import driver
from simulator.job import JobFailed
from simulator_jobs import MIB


def test_the_driver_sees_the_pools_rounding(simulate):
    taken = simulate(jobs.bytes_taken_for, [1, 4097, 2 * MIB + 1, 5 * MIB])
    assert taken == [4096, 8192, 4 * MIB, 6 * MIB]


def test_pooled_memory_stays_taken_until_the_cache_is_emptied(simulate):
    # The threaded engine may return a dropped array to the pool a moment after waitall().
    readings = simulate(jobs.drop_and_allocate_again, env={"MXNET_ENGINE_TYPE": "NaiveEngine"})
    # MiB used, peak MiB, mallocs and frees.
    assert readings == {
        "first": [10, 10, 1, 0],
        "same size": [10, 10, 1, 0],
        "other size": [30, 30, 2, 0],
        "emptied": [0, 30, 2, 2],
        "reset": [0, 0, 2, 2],
    }


def test_a_full_gpu_gives_mxnets_own_error_and_takes_nothing(simulate):
    error, peak = simulate(jobs.allocate_too_much_and_then_less, settings={"mib": 100})
    assert "cudaMalloc" in error and "out of memory" in error
    assert peak == 50


def test_a_context_costs_memory_on_the_opened_gpu_alone(simulate):
    assert simulate(jobs.open_gpu, 1, settings={"count": 3, "mib": 1000, "context_mib": 300}) == {
        "opened": [[], [1]],
        "used": [0, 300, 0],
        "free and total": [700, 1000],
        "count": 3,
    }


def test_a_gpu_past_the_count_is_refused(simulate):
    with pytest.raises(JobFailed, match="invalid device ordinal"):
        simulate(jobs.open_gpu, 2, settings={"count": 2})


def test_copies_are_counted_each_way_and_the_host_receives_zeros(simulate):
    counts, values = simulate(jobs.copy_around)
    assert counts["bytes_to_device"] == 4000
    assert counts["bytes_between_devices"] == 400
    assert counts["bytes_to_host"] == 40
    assert values == [0] * 10


def test_touching_device_memory_from_the_host_crashes(simulate):
    with pytest.raises(JobFailed, match="Segmentation fault"):
        simulate(jobs.read_device_memory)


def test_cuda_fails_in_a_child_forked_after_it_started(simulate):
    assert "initialization error" in simulate(jobs.error_in_a_forked_child, True)


def test_cuda_works_in_a_child_forked_before_it_started(simulate):
    assert simulate(jobs.error_in_a_forked_child, False) is None


def test_processes_share_a_gpu_and_a_dead_one_gives_its_memory_back(simulate, tmp_path):
    settings = {"mib": 200, "context_mib": 10, "log": tmp_path / "log"}
    readings = simulate(jobs.allocate_beside_another_process, settings=settings)
    assert "out of memory" in readings.pop("error")
    assert readings == {"together": 140, "alone": 30, "after its death": 30, "peaks": [140, 30]}

    lines = [line.split() for line in settings["log"].read_text().splitlines()]
    assert len({process for process, _, _ in lines}) == 2
    assert [(gpu, int(mib)) for _, gpu, mib in lines] == [("0", n) for n in (10, 30, 40, 140)]


def test_a_convolution_takes_a_workspace_from_the_given_rows_on(simulate):
    without, taken = (
        simulate(jobs.convolve, 8, settings={"workspace_rows": rows, "workspace_ratio": 5})
        for rows in (9, 8)
    )
    assert taken - without == pytest.approx(5 * 8, abs=0.1)  # A row is 1 MiB.


@pytest.mark.parametrize(("mode", "gates", "ratio"), [("lstm", 4, 0), ("gru", 3, 2)])
def test_an_rnn_takes_its_reserve_and_its_workspace(simulate, mode, gates, ratio):
    steps, rows, layers, directions, hidden = 32, 64, 2, 2, 256
    reserve = 4 * steps * rows * layers * directions * hidden * gates / MIB
    output = 4 * steps * rows * directions * hidden / MIB
    arrays = 3 * output  # The layer's output, its gradient and the loss are allocated at first use.
    taken = simulate(jobs.recur, mode, settings={"rnn_ratio": ratio})
    assert taken == pytest.approx(arrays + reserve * (1 + ratio), abs=2.1)


@pytest.mark.parametrize("kvstore", ["device", "nccl"])
def test_stock_module_trains_a_fused_resnet_on_two_gpus(simulate, kvstore):
    weights, peaks = simulate(jobs.train_a_resnet, kvstore)
    assert min(peaks[:2]) > 2 * weights  # Each holds the weights and their gradients.
    assert peaks[2:] == [0, 0]


def test_a_job_gets_its_arguments_but_not_the_callers_settings(simulate, monkeypatch):
    monkeypatch.setenv("SIMULATED_GPU_COUNT", "1")
    result = simulate(jobs.echo, 1, "it's", env={"GREETING": "hello"}, function=None)
    assert result == [[1, "it's"], {"function": None}, "hello", 4]


def test_a_misspelt_setting_is_refused():
    with pytest.raises(ValueError, match=r"no setting 'gpus'.*count"):
        driver.run(["-c", ""], {"gpus": 2})


@pytest.mark.parametrize("count", ["9", "-1", "two", ""])
def test_a_bad_value_is_refused_with_its_variable(count):
    script = "from simulator import driver; driver.used()"
    done = driver.run(["-c", script], {"count": count}, capture_output=True, text=True)
    assert done.returncode == 1
    assert f"SIMULATED_GPU_COUNT must be a number from 0 to 8, not '{count}'" in done.stderr


@pytest.mark.parametrize(
    ("ending", "status"), [("exit(3)", 3), ("os.kill(os.getpid(), 9)", 128 + signal.SIGKILL)]
)
def test_the_command_passes_on_settings_arguments_and_status(monkeypatch, ending, status):
    monkeypatch.setenv("SIMULATED_GPU_COUNT", "2")
    script = f"import os, sys, simulator.driver as d; print(d.used(), sys.argv[1:]); {ending}"
    command = [sys.executable, "-m", "simulator", "-u", "-c", script, "two words"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("[0.0, 0.0] ['two words']\n", status)


def test_free_memory_falls_by_pages_and_by_cudnns_code(simulate):
    assert simulate(jobs.free_mib_at_each_moment, settings={"mib": 1000}) == [1000, 998, 598]
