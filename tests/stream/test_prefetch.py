"""The prefetch thread, the statistics and the progress bar."""

import gc
import threading
import weakref

import mxnet as mx
import pytest
from mxnet.gluon.data import ArrayDataset, DataLoader
from support import classes, ids_of, loader_of, mlp, rows_of, run, table

from mxbridge import DataIterLoader, DataLoaderIter

adapters = pytest.mark.parametrize("adapt", [DataLoaderIter, DataIterLoader])


@pytest.fixture(autouse=True)
def _no_thread_from_another_test():
    gc.collect()


class Watched:
    def __init__(self, fail_at=None):
        self.made, self.fail_at, self.seen = threading.Semaphore(0), fail_at, []
        self.threads = set()

    def __iter__(self):
        x, y = table(20)
        for row in range(20):
            if row == self.fail_at:
                self.fail_at = None
                raise KeyError("lost")
            self.seen.append((mx.util.is_np_array(), mx.current_context()))
            self.threads.add(threading.current_thread())
            self.made.release()
            yield x[row : row + 1], y[row : row + 1]


@adapters
def test_it_reads_ahead_by_the_given_number_and_no_further(adapt):
    # A DataLoaderIter has to see the batch behind the current one.
    source, looks = Watched(), adapt is DataLoaderIter
    with adapt(source, prefetch=3) as it:
        next(iter(it))
        assert all(source.made.acquire(timeout=30) for _ in range(4 + looks))
        assert not source.made.acquire(timeout=0.1)


@adapters
def test_an_error_comes_after_the_batches_before_it(adapt):
    it, seen = adapt(Watched(fail_at=5), prefetch=8), []
    with pytest.raises(KeyError, match="lost"):
        seen.extend(row for batch in it for row in ids_of(batch))
    assert seen == list(range(5))
    assert rows_of(it) == list(range(20))


@adapters
@pytest.mark.parametrize("ending", ["close", "drop"])
def test_an_adapter_that_has_ended_leaves_its_thread_to_the_next(adapt, ending):
    # MXNet keeps 5 MiB for each thread that has drawn a random number, ended or not.
    used = set()
    for _ in range(3):
        source = Watched()
        it, gone = adapt(source, prefetch=2), weakref.ref(source)
        list(it)
        next(iter(it))
        used |= source.threads - {threading.current_thread()}
        if ending == "close":
            it.close()
        del it, source
        assert gone() is None
    assert len(used) == 1


def test_the_threads_draws_follow_the_callers_seed():
    def draws(seed):
        mx.random.seed(seed)
        source = (mx.nd.random.uniform(shape=(1,)) for _ in range(4))
        return [batch.asscalar() for batch in DataIterLoader(source, prefetch=2)]

    assert draws(1) == draws(1)
    assert len({*draws(1), *draws(2)}) == 8


def test_the_thread_has_the_callers_mode_and_context(np_mode):
    source = Watched()
    with mx.cpu(3):
        list(DataIterLoader(source, prefetch=2))
    assert source.seen == [(True, mx.cpu(3))] * 20


@pytest.mark.slow
def test_a_stuck_source_does_not_hold_up_the_exit(tmp_path):
    done = run(
        tmp_path,
        """
        import threading, numpy as np
        def stuck():
            yield np.ones(2)
            threading.Event().wait()
        loader = mxbridge.DataIterLoader(stuck(), prefetch=2)
        next(iter(loader))
        """,
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_stats_count_real_rows_and_say_who_waits(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("mxbridge.stream.perf_counter", lambda: clock[0])

    def source():
        for batch in loader_of(10, 4):
            yield batch
            clock[0] += 1

    it = DataLoaderIter(source())
    for _ in it:
        clock[0] += 3
    stats = it.stats
    assert (stats.batches, stats.rows, stats.wait_seconds, stats.wait_share) == (3, 10, 3, 0.25)
    assert "3 batches, 10 rows; waited for data 25% of the time; ordinary path" in str(stats)


def test_progress_shows_a_bar_for_each_epoch_of_fit(capsys):
    before = threading.active_count()
    it = DataLoaderIter(DataLoader(ArrayDataset(*classes(22)), 8), progress=True)
    mx.mod.Module(mlp()).fit(it, num_epoch=2)
    bars = [line.split("\r")[-1] for line in capsys.readouterr().err.split("\n") if line]
    assert [(bar[:7], "3/3" in bar) for bar in bars] == [("epoch 0", True), ("epoch 1", True)]
    assert threading.active_count() <= before
