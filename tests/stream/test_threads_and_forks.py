"""Other threads and forked processes get the right rows or an error, and never a hang."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon.data import DataLoader
from support import Feed, Rows, csv, cut, ids_of, loader_of, rows_of, run, table

from mxbridge import DataIterLoader, DataLoaderIter
from mxbridge.stream.prefetch import ReadAhead

pytestmark = [pytest.mark.timeout(60), pytest.mark.filterwarnings("ignore:.*use of fork")]


class Gated(Rows):
    """Waits at sample 4 until it is let through."""

    def __init__(self):
        super().__init__(12)
        self.reached, self.through = threading.Event(), threading.Event()

    def __getitem__(self, index):
        if index == 4:
            self.reached.set()
            self.through.wait(50)
        return super().__getitem__(index)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("prefetch", [0, 2])
def test_close_ends_a_pass_that_another_thread_reads_with_an_error(prefetch, nested):
    dataset = Gated()
    loader = DataIterLoader(DataLoader(dataset, 2), prefetch=prefetch)
    outer = DataIterLoader(loader, prefetch=1) if nested else loader
    with ThreadPoolExecutor(2) as threads:
        reading = threads.submit(list, outer)
        assert dataset.reached.wait(50)
        closing = threads.submit(loader.close)
        while not loader._stream.closed:
            time.sleep(0.001)
        dataset.through.set()
        closing.result()
        with pytest.raises(RuntimeError, match="closed"):
            reading.result()


def test_close_just_as_prefetch_starts_leaves_no_thread_reading(monkeypatch):
    loader, make, jobs = DataIterLoader(DataLoader(Rows(12), 2), prefetch=1), ReadAhead, []

    def closed_meanwhile(*args):
        jobs.append(make(*args))
        with ThreadPoolExecutor(1) as other:
            other.submit(loader.close).result()
        return jobs[0]

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="closed"):
        patch.setattr("mxbridge.stream.prefetch.ReadAhead", closed_meanwhile)
        list(loader)
    assert len(list(DataIterLoader(DataLoader(Rows(12), 2), prefetch=1))) == 6
    assert jobs[0]._ready.empty()


class Stuck(Rows):
    def __getitem__(self, index):
        time.sleep(600 * (index == 4))
        return super().__getitem__(index)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_close_frees_a_thread_that_waits_for_a_stuck_worker(prefetch):
    loader = DataIterLoader(DataLoader(Stuck(12), 2, num_workers=1), prefetch=prefetch)
    threading.Timer(0.2, loader.close).start()
    with pytest.raises(RuntimeError, match="closed"):
        list(loader)


def test_a_new_pass_waits_a_bounded_time_for_a_stuck_source(monkeypatch):
    monkeypatch.setattr("mxbridge.stream.prefetch.PATIENCE", 0.05)
    dataset = Gated()
    with DataIterLoader(DataLoader(dataset, 2), prefetch=3) as loader:
        next(iter(loader))
        assert dataset.reached.wait(50)
        with pytest.raises(TimeoutError, match="busy with one batch"):
            iter(loader)
        monkeypatch.undo()
        dataset.through.set()
        assert rows_of(loader) == list(range(12))


@pytest.mark.parametrize("prefetch", [0, 2])
def test_threads_that_share_an_iterator_share_out_its_rows(prefetch):
    class Yielding(DataLoaderIter):
        def getlabel(self):
            time.sleep(0.0005)
            return super().getlabel()

    with Yielding(loader_of(200, 2), prefetch=prefetch) as it, ThreadPoolExecutor(3) as threads:
        shares = threads.map(lambda _: rows_of(iter(it.next, None)), range(3))
        assert sorted(row for share in shares for row in share) == list(range(200))


def test_loading_an_inner_adapters_state_ends_the_outer_pass_with_an_error():
    inner = DataIterLoader(loader_of(40, 2), prefetch=2)
    state, outer = inner.state_dict(), DataIterLoader(inner, prefetch=2)
    with pytest.raises(RuntimeError, match="read by something else"):
        for _ in outer:
            inner.load_state_dict(state)
    assert rows_of(outer) == list(range(40))


def test_an_abandoned_adapters_thread_takes_no_rows_from_the_next():
    class Slow(Feed):
        def next(self):
            time.sleep(0.005)
            return super().next()

    source = Slow(cut(range(40), 4))
    with DataLoaderIter(source, prefetch=8) as abandoned:
        next(abandoned)
        assert rows_of(DataIterLoader(source)) == list(range(40))


def in_a_fork(function):
    """What ``function`` returns or raises in a forked child, as text."""
    mx.nd.waitall()
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)
        try:
            os.write(writing, repr(function()).encode())
        except Exception as error:
            os.write(writing, repr(error).encode())
        finally:
            os._exit(0)
    os.close(writing)
    os.waitpid(pid, 0)
    answer = os.read(reading, 4096).decode()
    os.close(reading)
    return answer


@pytest.mark.parametrize(
    ("make", "works"),
    [
        (lambda _: DataLoaderIter(loader_of(12, 2)), True),
        (lambda _: DataLoaderIter(loader_of(12, 2), prefetch=2), False),
        (lambda _: DataLoaderIter(DataLoader(Rows(12), 2, num_workers=2)), False),
        (lambda _: DataLoaderIter(DataLoader(Rows(12), 2, num_workers=2, thread_pool=True)), False),
        (lambda folder: DataLoaderIter(csv(folder, 12, 2)), False),
    ],
)
def test_a_forked_child_reads_rightly_or_is_refused_and_the_parent_loses_nothing(
    make, works, tmp_path
):
    with make(tmp_path) as it:
        first = ids_of(next(it))
        answer = in_a_fork(lambda: rows_of(it))
        assert answer == str(list(range(2, 12))) if works else "is a fork of it" in answer
        assert first + rows_of(it) == list(range(12))


def test_a_fork_waits_until_the_prefetch_thread_is_between_two_batches():
    inside, begun = [], threading.Event()

    def batches():
        yield table(2)
        inside.append(True)
        begun.set()
        time.sleep(0.2)
        inside.clear()
        yield table(2)

    with DataIterLoader(batches(), prefetch=1) as loader:
        next(iter(loader))
        assert begun.wait(50)
        assert in_a_fork(lambda: inside) == "[]"


@pytest.mark.slow
def test_workers_start_beside_a_thread_that_queues_operators():
    data = mx.gluon.data.SimpleDataset(np.ones((1280, 8))).transform(lambda x: mx.nd.array(x) / 2)
    validation = DataLoader(data.take(8), 8, num_workers=1, timeout=30)
    with DataIterLoader(DataLoader(data, 64), prefetch=4) as training:
        for _ in training:
            assert [x.asnumpy().mean() for x in DataIterLoader(validation)] == [0.5]


def test_a_thread_may_begin_to_load_after_the_main_one_has_ended(tmp_path):
    code = """
        import threading, h5py, mxnet as mx, numpy as np

        with h5py.File("a.h5", "w") as file:
            file.create_dataset("x", data=np.ones((2048, 64)), chunks=(256, 64), compression="gzip")

        def train():
            threading.main_thread().join()
            loader = mx.gluon.data.DataLoader(mxbridge.HDF5Dataset("a.h5", "x"), 1024)
            print(sum(map(len, mxbridge.DataIterLoader(loader))))

        threading.Thread(target=train).start()
    """
    done = run(tmp_path, code)
    assert done.stdout == "2048\n", done.stderr
