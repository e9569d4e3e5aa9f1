"""A Gluon loader with workers, when things go wrong."""

import errno
import faulthandler
import gc
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import mxnet as mx
import numpy as np
import psutil
import pytest
from mxnet.gluon.data import DataLoader, RecordFileDataset
from support import Rows, ids_of, rows_of, run, script

from mxbridge import DataIterLoader, DataLoaderIter

adapters = pytest.mark.parametrize("adapt", [DataLoaderIter, DataIterLoader])
EVERYTHING = list(range(20))
IDLE = 2  # The workers of Gluon's own pool, which go with the loader.


class Faulty(Rows):
    """Sample 9 runs ``fault``, once."""

    def __init__(self, fault):
        super().__init__(20)
        self.fault, self.armed = fault, multiprocessing.RawValue("b", 1)

    def __getitem__(self, index):
        if index == 9 and self.armed.value:
            self.armed.value = 0
            self.fault()
        return super().__getitem__(index)


def raising(error):
    def the_broken_line():
        raise error

    return the_broken_line


def bus_error():
    faulthandler.disable()
    os.kill(os.getpid(), signal.SIGBUS)


def survives(adapt, fault, error, message, **options):
    with adapt(DataLoader(Faulty(fault), 4, **{"num_workers": 2, **options})) as it:
        with pytest.raises(error, match=message) as caught:
            list(it)
        assert rows_of(it) == rows_of(it) == EVERYTHING
    return caught.value


@adapters
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: os._exit(3), "dead.*exit code 3"),
        (
            lambda: os.kill(os.getpid(), signal.SIGKILL),
            r"(?s)signal 9 \(SIGKILL\).*memory runs out",
        ),
        (lambda: sys.exit(0), "exit code 0"),
    ],
)
def test_a_dead_worker_is_reported_and_replaced(adapt, fault, message):
    assert "8, 9, 10, 11" in str(survives(adapt, fault, RuntimeError, message, timeout=5))


def test_workers_killed_while_idle_are_reported_and_replaced():
    loader = DataLoader(Rows(20), 4, num_workers=2)
    others = set(multiprocessing.active_children())
    with DataLoaderIter(loader) as it:
        list(it)
        workers = set(multiprocessing.active_children()) - others
        assert len(workers) == 2
        for worker in workers:
            worker.kill()
        with pytest.raises(RuntimeError, match="SIGKILL"):
            list(it)
        it.reset()
        assert rows_of(it) == EVERYTHING


class Fussy(Exception):
    def __init__(self, two, arguments):
        super().__init__(f"{two} {arguments}")


@pytest.mark.parametrize("options", [{"num_workers": 0}, {}, {"thread_pool": True}])
@pytest.mark.parametrize(
    ("error", "arrives_as", "message"),
    [
        (KeyError("no such key"), KeyError, "no such key"),
        (Fussy(1, 2), RuntimeError, "Fussy: 1 2"),
        (StopIteration(), RuntimeError, "raised StopIteration"),
    ],
)
def test_an_error_arrives_with_its_traceback_and_indices(error, arrives_as, message, options):
    caught = survives(DataLoaderIter, raising(error), arrives_as, message, **options)
    assert "samples [8, 9, 10, 11], at sample 9" in str(caught)
    assert caught.__cause__ is error or "in the_broken_line" in str(caught)


@pytest.mark.parametrize("threads", [False, True])
def test_a_stuck_worker_times_out(threads):
    options = {"timeout": 1.5, "thread_pool": threads}  # On a busy machine, a worker starts slowly.
    survives(DataIterLoader, lambda: time.sleep(2.5), TimeoutError, r"1.5 s.*\[8, 9", **options)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (bus_error, RuntimeError, "Shared memory is probably full"),
        (
            raising(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))),
            OSError,
            "shared memory or the disk is full",
        ),
        (
            raising(OSError(errno.EMFILE, os.strerror(errno.EMFILE))),
            OSError,
            "descriptors are exhausted",
        ),
    ],
)
def test_exhaustion_in_a_worker_is_named(fault, error, message):
    survives(DataIterLoader, fault, error, message)


def test_exhausted_descriptors_are_named():
    limits, held = resource.getrlimit(resource.RLIMIT_NOFILE), []
    with DataIterLoader(DataLoader(Rows(20), 4, num_workers=2)) as loader:
        list(loader)
        resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 20, limits[1]))
        try:
            with pytest.raises(OSError, match="Too many open files"):
                held.extend(os.open(os.devnull, os.O_RDONLY) for _ in range(10_000))
            with pytest.raises(OSError, match=r"descriptors are exhausted.*ulimit -n"):
                list(loader)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            for descriptor in held:
                os.close(descriptor)
        assert rows_of(loader) == EVERYTHING


@pytest.mark.parametrize("prefetch", [0, 2])
def test_abandoned_passes_and_kept_batches_hold_nothing(prefetch):
    gc.collect()
    others = set(multiprocessing.active_children())
    with DataIterLoader(DataLoader(Rows(20), 2, num_workers=2), prefetch=prefetch) as loader:
        loader.peek()
        workers = set(multiprocessing.active_children()) - others
        processes = [psutil.Process(), *(psutil.Process(worker.pid) for worker in workers)]
        list(loader)
        before = sum(process.num_fds() for process in processes)
        kept = [next(iter(loader)) for _ in range(40)]
        assert rows_of(loader) == EVERYTHING
        # A worker may not yet have closed the file of its last batch.
        assert sum(process.num_fds() for process in processes) <= before + 2
    assert [ids_of(batch) for batch in kept] == [[0, 1]] * 40
    assert not set(multiprocessing.active_children()) - others


def test_dropping_the_adapter_ends_its_workers():
    others = set(multiprocessing.active_children())
    it = DataLoaderIter(DataLoader(Rows(20), 2, num_workers=2))
    it.peek()
    assert len(set(multiprocessing.active_children()) - others) == 2 + IDLE
    del it
    assert not set(multiprocessing.active_children()) - others


class Noise(Rows):
    def __getitem__(self, index):
        return np.array(
            [np.random.rand(), random.random(), mx.nd.random.uniform(dtype="float64").asscalar()]
        )


def test_workers_draw_different_numbers_reproducibly():
    def draws(seed, workers=2):
        np.random.seed(seed)
        with DataIterLoader(DataLoader(Noise(8), 2, num_workers=workers)) as loader:
            return (
                np.concatenate([batch.asnumpy() for _ in range(2) for batch in loader])
                .ravel()
                .tolist()
            )

    first = draws(0)
    assert len(set(first + draws(1))) == 2 * 2 * 8 * 3
    assert draws(0, workers=3) == first


class OwnNoise(Rows):
    """Draws from generators of its own, of each kind."""

    def __init__(self, seed):
        super().__init__(8)
        self.draws = [
            np.random.default_rng(seed).random,
            np.random.RandomState(seed).randn,
            np.random.RandomState(np.random.PCG64(seed + 9)).rand,
            random.Random(seed).random,
        ]

    def __getitem__(self, index):
        return np.array([draw() for draw in self.draws])


def test_generators_that_a_dataset_owns_follow_its_seed_and_never_repeat():
    def draws(seed, workers=2):
        np.random.seed(0)
        with DataIterLoader(DataLoader(OwnNoise(seed), 1, num_workers=workers)) as loader:
            return [value for _ in range(2) for batch in loader for value in batch.asnumpy()[0]]

    first = draws(0)
    assert len(set(first + draws(1))) == 2 * 2 * 8 * 4
    assert draws(0, workers=3) == first


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_scripts_global_generator_never_repeats(start, tmp_path):
    done = run(
        tmp_path,
        f"""
        import multiprocessing, numpy as np
        from mxnet.gluon.data import DataLoader, SimpleDataset
        rng = np.random.default_rng(0)

        def noise(_):
            return rng.random()

        if __name__ == "__main__":
            multiprocessing.set_start_method("{start}")
            loader = DataLoader(SimpleDataset(range(8)).transform(noise), 2, num_workers=2)
            print(len({{x for batch in mxbridge.DataIterLoader(loader) for x in batch.asnumpy()}}))
        """,
    )
    assert (done.stdout, done.stderr) == ("8\n", "")


@pytest.mark.parametrize("threads", [False, True])
def test_workers_read_the_right_records(threads, tmp_path):
    writer = mx.recordio.MXIndexedRecordIO(str(tmp_path / "a.idx"), str(tmp_path / "a.rec"), "w")
    for row in range(2000):
        writer.write_idx(row, np.full(50, row).tobytes())
    writer.close()
    dataset = RecordFileDataset(str(tmp_path / "a.rec")).transform(
        lambda raw: np.frombuffer(raw, int)
    )
    with DataIterLoader(DataLoader(dataset, 50, num_workers=4, thread_pool=threads)) as loader:
        assert np.concatenate([batch.asnumpy()[:, 0] for batch in loader]).tolist() == list(
            range(2000)
        )


TRAINING = """
    import sys, time, multiprocessing, numpy as np
    from mxnet.gluon.data import DataLoader, Dataset

    class Slow(Dataset):
        def __len__(self):
            return 100
        def __getitem__(self, index):
            time.sleep(600 * (index > 3))
            return np.ones(2)

    if __name__ == "__main__":
        multiprocessing.set_start_method("{start}")
        loader = mxbridge.DataIterLoader(DataLoader(Slow(), 2, num_workers=2), prefetch={prefetch})
        for step, batch in enumerate(loader):
            if step == 1:
                print(*(child.pid for child in multiprocessing.active_children()), flush=True)
                {then}
"""


def running(pids):
    return [
        pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"
    ]


@pytest.mark.slow
@pytest.mark.parametrize("prefetch", [0, 2])
def test_ctrl_c_ends_everything_while_the_workers_are_busy(prefetch, tmp_path):
    command = script(tmp_path, TRAINING.format(start="fork", prefetch=prefetch, then="pass"))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background job inherits an ignored SIGINT.
    default = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, **pipes, start_new_session=True, preexec_fn=default) as process:
        workers = list(map(int, process.stdout.readline().split()))
        os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate(timeout=30)[1]
    assert (len(workers), running(workers), errors.count("Traceback")) == (2 + IDLE, [], 1)
    assert errors.endswith("KeyboardInterrupt\n")


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn", "forkserver"])
def test_the_interpreter_exits_cleanly_with_nothing_closed(start, tmp_path):
    done = run(tmp_path, TRAINING.format(start=start, prefetch=2, then="break"))
    workers = list(map(int, done.stdout.split()))
    assert (done.returncode, done.stderr, len(workers), running(workers)) == (0, "", 2 + IDLE, [])


@pytest.mark.slow
def test_a_short_soak_stays_flat():
    soak = Path(__file__).parents[2] / "benchmarks" / "soak.py"
    # malloc's other arenas would still be filling in so short a run.
    command = [sys.executable, soak, "--resets", "300"]
    env = {**os.environ, "MALLOC_ARENA_MAX": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_new_adapter_over_a_loader_draws_new_numbers():
    loader = DataLoader(Noise(2), 2, num_workers=1)
    assert len({DataIterLoader(loader).peek().asnumpy().tobytes() for _ in range(3)}) == 3


def test_wrapping_leaves_a_loop_over_the_loader_itself_alone():
    loader, seen = DataLoader(Rows(6), 1, num_workers=1), []
    for batch in loader:
        while loader._worker_pool._cache:
            time.sleep(0.01)
        if not seen:
            assert rows_of(DataLoaderIter(loader)) == list(range(6))
        seen += ids_of(batch)
    assert seen == list(range(6))


def test_each_new_loader_draws_new_numbers_and_changes_no_draw_of_the_parent():
    def first_draw():
        return DataIterLoader(DataLoader(Noise(2), 2, num_workers=1)).peek().asnumpy().tobytes()

    np.random.seed(0)
    expected = np.random.randn(3).tolist()
    np.random.seed(0)
    assert len({first_draw() for _ in range(3)}) == 3
    assert np.random.randn(3).tolist() == expected


def test_a_large_task_behind_a_stuck_worker_does_not_outlast_the_timeout():
    class Stuck(Rows):
        def __getitem__(self, index):
            time.sleep(600)

    batches = [np.zeros(100_000, "int64")] * 4
    with pytest.raises(TimeoutError, match=r"within 0\.2 s"):
        list(
            DataIterLoader(DataLoader(Stuck(1), batch_sampler=batches, num_workers=1, timeout=0.2))
        )


def test_any_number_of_batches_may_be_asked_for_ahead():
    with DataIterLoader(DataLoader(Rows(700), 1, num_workers=1, prefetch=10**6)) as loader:
        assert rows_of(loader) == list(range(700))


def test_workers_start_on_the_host_and_outside_autograd():
    def scopes(_):
        return np.array([mx.current_context() != mx.cpu(), mx.autograd.is_recording()], "int8")

    loader = DataLoader(Rows(2).transform(lambda x, y: scopes(x)), 2, num_workers=1)
    with mx.gpu(0), mx.autograd.record():
        adapter = DataIterLoader(loader)
    assert not adapter.peek().asnumpy().any()


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "forkserver"])
@pytest.mark.parametrize(
    "stuck", ["time.sleep(600 * (index > 3))", "index > 3 and sum(range(10**12))"]
)
def test_stuck_workers_end_with_a_parent_that_is_killed(start, stuck, tmp_path):
    code = TRAINING.format(start=start, prefetch=0, then="pass")
    command = script(tmp_path, code.replace("time.sleep(600 * (index > 3))", stuck))
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        workers = list(map(int, process.stdout.readline().split()))
        process.kill()
    deadline = time.monotonic() + 20
    while running(workers) and time.monotonic() < deadline:
        time.sleep(0.05)
    left = running(workers)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert (len(workers), left) == (2 + IDLE, [])


@pytest.mark.slow
def test_the_interpreter_exits_after_gluons_idle_workers_were_killed(tmp_path):
    then = "time.sleep(1); [child.kill() for child in multiprocessing.active_children()]; "
    done = run(
        tmp_path, TRAINING.format(start="fork", prefetch=0, then=then + "time.sleep(1); break")
    )
    assert (done.returncode, done.stderr) == (0, "")
