"""A job that is stopped and run again ends with the bits of an unbroken one."""

import collections
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
import types

import checkpoint_support
import numpy as np
import pytest
from checkpoint_support import (
    SOURCES,
    Crash,
    Generated,
    at,
    bits,
    contents,
    crash,
    network,
    run,
    seed_all,
    terminate,
)
from device_support import S, classifier, loader, mx, table
from distributed_job import assert_same_weights
from hypothesis import given, settings
from hypothesis import strategies as st
from image_support import encode, noise, write_images

import mxbridge
from mxbridge.training.checkpoint import saver


def _let_pools_end_this_worker():
    if signal.getsignal(signal.SIGTERM) is crash:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_let_pools_end_this_worker)


@pytest.fixture(autouse=True)
def _sigterm_crashes():
    before = signal.signal(signal.SIGTERM, crash)
    yield
    signal.signal(signal.SIGTERM, before)


def check_resumes(folder, stops, **options):
    weights, seen = run(folder / "unbroken", **options)
    for stop in stops:
        with pytest.raises(Crash):
            run(folder / "broken", watch=at(*stop), **options)
    resumed, last_seen = run(folder / "broken", **options)
    assert resumed == weights
    assert 0 < len(last_seen) < len(seen) and last_seen == seen[-len(last_seen) :]
    return last_seen


def resumed_at(place, job, folder):
    """The job's result. Being seeded, it would be the same if the job had started afresh."""
    places = []
    result = job(folder, watch=lambda param: places.append(param[:2]))
    assert places[0] == place
    return result


@pytest.mark.parametrize(
    "source", [pytest.param(s, marks=[pytest.mark.slow] * (s == "workers")) for s in SOURCES]
)
def test_every_source_resumes_to_the_same_bits(tmp_path, source):
    stops = [(0, 1, terminate), (0, 4, crash), (1, 0, crash), (1, 3, terminate), (2, 3, crash)]
    check_resumes(tmp_path, stops, source=source)


@pytest.mark.parametrize(
    "options",
    [
        {"devices": 3},
        {"devices": 2, "kvstore": "device", "module": {"micro_batch": 2}},
        {"module": {"memory_limit": "64MiB"}},
        {"optimizer": "nadam", "optimizer_params": {}},
        {"optimizer": "sgld", "optimizer_params": {}},
    ],
    ids=str,
)
def test_devices_slices_and_optimizers_resume_to_the_same_bits(tmp_path, options):
    check_resumes(tmp_path, [(1, 2, crash), (2, 2, terminate)], **options)


def test_a_loss_that_takes_two_passes_resumes_after_sigterm(tmp_path):
    symbol = network(normalization="valid", use_ignore=True)
    check_resumes(tmp_path, [(0, 1, terminate)], symbol=symbol, module={"micro_batch": 4})


def test_resuming_trains_nothing_twice(tmp_path, monkeypatch):
    steps, update = [], mxbridge.Module.update
    monkeypatch.setattr(mxbridge.Module, "update", lambda self: steps.append(update(self)))
    with pytest.raises(Crash):
        run(tmp_path, watch=at(1, 3, terminate))
    run(tmp_path)
    assert len(steps) == 18


def test_slices_keep_their_sizes_when_new_trials_would_choose_others(tmp_path, monkeypatch):
    def job(name, watch=None, devices=1):
        options = {"module": {"memory_limit": "64MiB", "micro_batch": 6}, "num_epoch": 1}
        return run(tmp_path / name, devices=devices, rows=40, watch=watch, **options)[0]

    with monkeypatch.context() as patch:
        patch.setattr("mxbridge.memory.search.Search._size", lambda *_: 3)
        unbroken = job("a")
        with pytest.raises(Crash):
            job("b", at(0, 1, terminate))
    assert job("b") == unbroken != job("c")


def test_a_job_in_slices_goes_on_on_more_devices(tmp_path):
    options = {"module": {"memory_limit": "64MiB", "micro_batch": 2}, "symbol": classifier()}
    run(tmp_path / "a", rows=16, num_epoch=1, **options)
    resumed = run(tmp_path / "a", rows=16, devices=2, **options)[0]
    unbroken = run(tmp_path / "b", rows=16, symbol=classifier())[0]
    assert_same_weights({"weights": resumed}, {"weights": unbroken})


@pytest.mark.parametrize("optimizer", ["adam", "nadam"])
def test_devices_that_each_run_the_optimizer_resume(tmp_path, monkeypatch, optimizer):
    monkeypatch.setenv("MXNET_UPDATE_ON_KVSTORE", "0")
    check_resumes(
        tmp_path, [(1, 2, terminate)], devices=3, optimizer=optimizer, optimizer_params={}
    )


@settings(max_examples=10)
@given(
    source=st.sampled_from(["array_iter", "loader"]),
    rows=st.integers(5, 26),
    every=st.none() | st.integers(1, 5),
    stops=st.lists(st.tuples(st.integers(1, 4), st.sampled_from([crash, terminate])), max_size=3),
)
def test_a_job_survives_any_stops(tmp_path_factory, source, rows, every, stops):
    folder = tmp_path_factory.mktemp("job")
    options = {"source": source, "rows": rows, "checkpoint_every": every}
    for after, stop in stops:
        calls = iter(range(1, 100))

        def watch(param, after=after, stop=stop, calls=calls):
            if next(calls) == after:
                stop()

        with contextlib.suppress(Crash):
            run(folder / "broken", watch=watch, **options)
    assert run(folder / "broken", **options)[0] == run(folder / "unbroken", **options)[0]


def test_sigterm_saves_at_the_batchs_end_even_in_a_long_epoch(tmp_path):
    options = {"rows": 8 * 106, "num_epoch": 1, "checkpoint_every": None}
    assert check_resumes(tmp_path, [(0, 102, terminate)], **options)[0][:2] == [0, 103]


def test_a_handler_that_returns_lets_the_job_go_on_and_is_put_back(tmp_path):
    found = []

    def handler(number, frame):
        found.extend(
            json.loads(p.read_text())["batch"] for p in tmp_path.glob("a/*/checkpoint.json")
        )

    signal.signal(signal.SIGTERM, handler)
    stopped = run(tmp_path / "a", watch=at(0, 1, terminate))
    assert found == [2]
    assert stopped == run(tmp_path / "b")
    assert signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.parametrize("where", ["epoch_end_callback", "eval_batch_end_callback"])
def test_sigterm_at_an_epochs_end_runs_each_callback_once(tmp_path, where):
    def job(folder, stop=None):
        seed_all()
        module, optimizer = mxbridge.Module(network()), mx.optimizer.SGD(rescale_grad=1 / 8)
        callbacks = {
            "epoch_end_callback": [lambda *_: optimizer.set_learning_rate(optimizer.lr / 2)],
            "eval_batch_end_callback": [],
            "eval_end_callback": lambda param: scores.append(param.epoch),
        }
        if stop:
            callbacks[where].append(lambda *_: stop() if scores == [0] else None)
        train, test = SOURCES["loader"](*table(20)), SOURCES["adapter"](*table(20))
        module.fit(train, test, optimizer=optimizer, num_epoch=3, checkpoint=folder, **callbacks)
        return bits(module), optimizer.lr

    scores = []
    with pytest.raises(Crash):
        job(tmp_path / "a", terminate)
    resumed = job(tmp_path / "a")
    assert scores == [0, 1, 2]
    assert resumed == job(tmp_path / "b")


def test_a_finished_job_returns_with_its_weights_and_can_be_extended(tmp_path):
    weights, _ = run(tmp_path / "a", devices=3, num_epoch=2)
    before = contents(tmp_path / "a")
    assert run(tmp_path / "a", devices=3, num_epoch=2, seed=7) == (weights, [])
    assert contents(tmp_path / "a") == before
    assert run(tmp_path / "a", devices=3)[0] == run(tmp_path / "b", devices=3)[0]


def test_one_fit_for_each_epoch_resumes_too(tmp_path):
    def job(folder, watch=None):
        seed_all()
        module, data = mxbridge.Module(network()), SOURCES["array_iter"](*table(20))
        for epoch in range(4):
            options = {"begin_epoch": epoch, "num_epoch": epoch + 1, "batch_end_callback": watch}
            module.fit(data, optimizer="adam", checkpoint=folder, **options)
            module._optimizer.lr /= 2
        return bits(module)

    for stop in (2, 0, crash), (2, 0, terminate):
        with pytest.raises(Crash):
            job(tmp_path / "a", at(*stop))
    assert resumed_at((2, 1), job, tmp_path / "a") == job(tmp_path / "b")


@pytest.mark.parametrize("source", ["array_iter", "workers"])
def test_checkpoints_change_nothing_in_a_job_that_draws_nothing_from_mxnet(tmp_path, source):
    options = {"source": source, "symbol": network(dropout=0), "devices": 3}
    assert run(tmp_path, **options) == run(None, checkpoint_every=None, **options)


def sparse_rows(x, y):
    return mx.io.NDArrayIter(mx.nd.array(x).tostype("csr"), y, 8, True, "discard")


def sentences(x, y):
    words = [[number + 1, 1, 2, 3] for number in range(len(x))]
    return mx.rnn.BucketSentenceIter(words, 8, [4], invalid_label=0)


@pytest.mark.parametrize("stop", [(0, 4), (2, 4)])
@pytest.mark.parametrize(
    "source", ["array_iter", "indexed", "adapter", "prefetching", "loader", sparse_rows, sentences]
)
def test_an_unseeded_job_goes_on_in_the_order_that_it_had(tmp_path, source, stop):
    def job(folder, seed, watch=None):
        def note(param):
            rows[param[:2]] = param.locals["data_batch"].data[0].asnumpy().tolist()

        rows, scores = {}, S.FullyConnected(S.var("data"), num_hidden=1, name="fc")
        net = S.make_loss(scores + S.var("softmax_label").reshape((0, -1)).sum(1, keepdims=True))
        seed_all(seed)
        data, callbacks = SOURCES.get(source, source)(*table(43)), [note, watch or len]
        options = {"checkpoint": folder, "checkpoint_every": 4, "batch_end_callback": callbacks}
        mxbridge.Module(net).fit(data, eval_metric="loss", num_epoch=3, **options)
        return rows

    with pytest.raises(Crash):
        job(tmp_path / "a", 1, at(*stop, crash))
    resumed, unbroken = job(tmp_path / "a", 2), job(tmp_path / "b", 1)
    assert min(resumed)[1] > 0
    assert resumed == {place: unbroken[place] for place in unbroken if place >= min(resumed)}


class Unrepeatable(Generated):
    def __iter__(self):
        self.random = np.random.RandomState()
        return super().__iter__()


@pytest.mark.parametrize("wrap", [lambda data: data, mxbridge.DataLoaderIter])
def test_a_pass_whose_order_is_lost_starts_again_from_the_saved_weights(tmp_path, wrap, caplog):
    def job(watch):
        return run(tmp_path, lambda x, y: wrap(Unrepeatable(x, y)), watch=watch, num_epoch=2)[1]

    with pytest.raises(Crash):
        job(at(1, 3, crash))
    updates = []
    with caplog.at_level("INFO"):
        seen = job(lambda param: updates.append(param.locals["self"]._optimizer.num_update))
    assert [each[:2] for each in seen] == [[1, number] for number in range(5)]
    assert updates == [9, 10, 11, 12, 13] and "the pass restarts" in caplog.text


@pytest.mark.parametrize("on_kvstore", ["0", "1"])
@pytest.mark.parametrize("before, after", [(2, 1), (1, 3), (3, 2)])
def test_a_job_goes_on_on_other_devices(tmp_path, monkeypatch, caplog, on_kvstore, before, after):
    monkeypatch.setenv("MXNET_UPDATE_ON_KVSTORE", on_kvstore)
    with pytest.raises(Crash):
        run(tmp_path / "a", devices=before, symbol=classifier(), watch=at(1, 3, crash))
    with caplog.at_level("INFO"):
        resumed = run(tmp_path / "a", devices=after, symbol=classifier(), module={"micro_batch": 2})
    assert f"devices is {after} here and {before} in" in caplog.text
    assert "micro_batch is 2 here and None in" in caplog.text
    unbroken = run(tmp_path / "b", devices=before, symbol=classifier())
    assert_same_weights({"weights": resumed[0]}, {"weights": unbroken[0]})


def test_a_schedule_may_follow_the_number_of_epochs(tmp_path):
    def job(epochs, planned):
        def note(param):
            optimizer = param.locals["self"]._optimizer
            rates[optimizer.num_update] = optimizer.learning_rate

        rates, schedule = {}, mx.lr_scheduler.CosineScheduler(6 * planned, 0.1)
        settings = {"learning_rate": 0.1, "lr_scheduler": schedule}
        run(tmp_path, watch=note, num_epoch=epochs, optimizer_params=settings)
        return rates

    job(1, 1)
    with pytest.raises(ValueError, match="max_update is 12 here and 6"):
        job(1, 2)
    expected = {step: 0.05 * (1 + np.cos(np.pi * step / 12)) for step in range(7, 13)}
    assert job(2, 2) == pytest.approx(expected)


def test_the_launchers_folder_serves_each_fit_of_a_script(tmp_path, monkeypatch):
    monkeypatch.setattr(saver, "_FOLDERS", [])

    def script(folder, watch=None):
        def inner(*_):
            mxbridge.Module(classifier()).fit([table(8)], num_epoch=1)

        saver.save_every_fit(str(folder))
        seed_all()
        module, data, found = mxbridge.Module(network()), SOURCES["array_iter"](*table(20)), []
        module.fit(data, optimizer="adam", num_epoch=2, epoch_end_callback=inner)
        found.append(bits(module))
        module._optimizer.lr /= 2
        module.fit(data, num_epoch=2, batch_end_callback=watch)
        found.append(bits(module))
        module = mxbridge.Module(classifier())
        module.fit(data, num_epoch=1)
        return [*found, bits(module)]

    for stop in (0, 0, crash), (1, 0, terminate):
        with pytest.raises(Crash):
            script(tmp_path / "a", at(*stop))
    assert resumed_at((1, 1), script, tmp_path / "a") == script(tmp_path / "b")
    assert sorted(path.name for path in (tmp_path / "a").iterdir()) == ["fit-1", "fit-2", "fit-3"]


def test_a_long_record_file_resumes_exactly_unless_mxnet_shuffles_it(tmp_path):
    path = write_images(tmp_path, [encode(noise(8, 8, n)) for n in range(61)], np.arange(61) % 3)

    def options(shuffle):
        def records(*_):
            return mx.io.ImageRecordIter(
                path_imgrec=path, data_shape=(3, 8, 8), batch_size=2, shuffle=shuffle
            )

        return {"source": records, "num_epoch": 2, "checkpoint_every": 20}

    check_resumes(tmp_path, [(1, 12, crash)], **options(False))
    with pytest.raises(Crash):
        run(tmp_path / "shuffled", watch=at(1, 12, crash), **options(True))
    seen = run(tmp_path / "shuffled", **options(True))[1]
    assert [each[:2] for each in seen] == [[1, number] for number in range(31)]


def test_a_bucketing_module_resumes(tmp_path):
    def symbol(width):
        words = S.Embedding(S.var("data"), input_dim=9, output_dim=4, name="embed")
        scores = S.FullyConnected(S.Dropout(words).reshape((-1, 4)), num_hidden=9, name="fc")
        net = S.SoftmaxOutput(scores, S.var("softmax_label").reshape((-1,)), name="softmax")
        return net, ["data"], ["softmax_label"]

    def job(folder, watch=None):
        seed_all()
        sentences = [random.choices(range(1, 9), k=random.randint(2, 6)) for _ in range(40)]
        data = mx.rnn.BucketSentenceIter(sentences, 4, [3, 6], invalid_label=0)
        module = mxbridge.BucketingModule(symbol, 6, context=[mx.cpu(0), mx.cpu(1)])
        metric = mx.metric.Perplexity(0)
        options = {"optimizer": "adam", "num_epoch": 3, "batch_end_callback": watch}
        module.fit(data, eval_metric=metric, checkpoint=folder, checkpoint_every=5, **options)
        return bits(module), metric.get()

    for stop in (1, 4, crash), (2, 3, terminate):
        with pytest.raises(Crash):
            job(tmp_path / "a", at(*stop))
    unbroken = job(tmp_path / "b")
    assert resumed_at((2, 4), job, tmp_path / "a") == unbroken
    assert job(tmp_path / "a")[0] == unbroken[0]


def test_sparse_weights_in_a_kvstore_resume(tmp_path):
    weight = S.var("words_weight", stype="row_sparse")
    words = S.Embedding(S.abs(S.var("data")), weight, 9, 3, sparse_grad=True)
    symbol = S.SoftmaxOutput(S.sum(words, axis=1), name="softmax")
    check_resumes(tmp_path, [(1, 3, terminate)], symbol=symbol, devices=2)


def test_an_iterator_in_a_helper_is_no_part_of_the_stored_fingerprint(tmp_path):
    """Stored checkpoints have none for it, and would be taken for another job's."""

    def job(epochs, hide):
        inner = mx.io.NDArrayIter(*table(16), 8)
        source = mx.io.DataIter(8)
        vars(source).update(provide_data=inner.provide_data, provide_label=inner.provide_label)
        source.reset, source.next = lambda: inner.reset(), lambda: inner.next()
        source.helper = None if hide else types.SimpleNamespace(inner=inner)
        seen = []
        mxbridge.Module(classifier()).fit(
            source, num_epoch=epochs, checkpoint=tmp_path, batch_end_callback=seen.append
        )
        return [each.epoch for each in seen]

    assert job(1, hide=True) + job(2, hide=False) == [0, 0, 1, 1]


def test_a_metric_with_a_lambda_or_a_helper_keeps_its_count(tmp_path):
    def job(folder, watch=None):
        seed_all()
        metric = mx.metric.create([mx.metric.F1(average="micro"), lambda y, p: float(p.max())])
        x, y = table(43)
        net = S.SoftmaxOutput(
            S.FullyConnected(S.var("data"), num_hidden=2, name="f"), name="softmax"
        )
        options = {"num_epoch": 1, "batch_end_callback": watch, "checkpoint": folder}
        mxbridge.Module(net).fit(loader(x, y % 2, 8), eval_metric=metric, **options)
        return metric.get()

    with pytest.raises(Crash):
        job(tmp_path / "a", at(0, 2, terminate))
    assert resumed_at((0, 3), job, tmp_path / "a") == job(tmp_path / "b")


class Tally(mx.metric.EvalMetric):
    """It counts in the standard library's containers, as detection metrics do."""

    def reset(self):
        self.rows, self.seen = collections.defaultdict(list), collections.Counter()
        self.latest, self.first = collections.deque(maxlen=20), collections.OrderedDict()
        self.unpicklable = collections.defaultdict(lambda: 0)

    def update(self, labels, outputs):
        for label, score in zip(labels[0].asnumpy().tolist(), outputs[0].asnumpy()[:, 0].tolist()):
            self.rows[label].append(score)
            self.seen[label] += 1
            self.latest.append(score)
            self.first.setdefault(label, score)

    def get(self):
        return self.name, repr([self.rows, self.seen, self.latest, self.first])

    get_global = get


def test_a_metric_that_counts_in_collections_keeps_its_count(tmp_path):
    check_resumes(tmp_path, [(2, 2, terminate)], eval_metric=Tally("tally"))


class Halving:
    """A schedule that is no LRScheduler, and that remembers where it is."""

    base_lr, last = 0.1, 0

    def __call__(self, update):
        if update > self.last + 3:
            self.base_lr, self.last = self.base_lr / 2, update
        return self.base_lr


class Around(mx.optimizer.Optimizer):
    """It hands its updates on, as Lookahead does."""

    def __init__(self):
        super().__init__(rescale_grad=1 / 8)
        self.inner = mx.optimizer.Adam(0.05, rescale_grad=1 / 8)

    def create_state(self, index, weight):
        return self.inner.create_state(index, weight)

    def update(self, index, weight, grad, state):
        self.inner.update(index, weight, grad, state)


@pytest.mark.parametrize(
    "make", [Around, lambda: mx.optimizer.SGD(rescale_grad=1 / 8, lr_scheduler=Halving())]
)
def test_a_schedule_of_any_class_and_an_inner_optimizer_resume(tmp_path, make):
    def job(folder, watch=None):
        return run(folder, optimizer=make(), watch=watch)[0]

    with pytest.raises(Crash):
        job(tmp_path / "a", at(1, 3, crash))
    assert resumed_at((1, 2), job, tmp_path / "a") == job(tmp_path / "b")


def test_it_works_in_numpy_mode(tmp_path):
    symbol = network()
    with mx.util.np_shape(True), mx.util.np_array(True):
        check_resumes(
            tmp_path, [(1, 2, terminate)], source="list", symbol=symbol, eval_metric="acc"
        )


def test_it_works_outside_the_main_thread(tmp_path):
    results = []
    thread = threading.Thread(target=lambda: results.append(run(tmp_path / "a")))
    thread.start()
    thread.join()
    assert results == [run(tmp_path / "b")]


def start(folder, **options):
    given = json.dumps({"folder": str(folder), "source": "workers", "devices": 2, **options})
    return subprocess.Popen(
        [sys.executable, checkpoint_support.__file__, given],
        stdout=subprocess.PIPE,
        start_new_session=True,
    )


@pytest.mark.slow
def test_real_signals_end_the_process_and_lose_nothing(tmp_path):
    for stop in [0, 4, "SIGKILL", False], [1, 0, "SIGTERM", True], [2, 2, "SIGTERM", False]:
        with start(tmp_path / "a", stop=stop) as job:
            assert job.wait(120) == -getattr(signal, stop[2])
        newest = json.loads(max(tmp_path.glob("a/*/checkpoint.json")).read_text())
        assert newest["batch"] == (stop[1] + 1 if stop[2] == "SIGTERM" else 4)
    resumed = json.loads(start(tmp_path / "a").communicate()[0])
    assert resumed[0] == run(tmp_path / "b", source="workers", devices=2)[0]


@pytest.mark.slow
def test_kills_in_mid_write_lose_nothing_and_a_live_job_keeps_others_out(tmp_path):
    options = {"source": "array_iter", "devices": 2, "checkpoint_every": 1, "num_epoch": 12}
    folder = tmp_path / "a"
    for delay in np.random.RandomState(0).uniform(0, 0.002, 3):
        before = max(folder.glob("checkpoint-0*"), default=None)
        with start(folder, **options) as job:
            try:
                while max(folder.glob("checkpoint-0*"), default=None) == before:
                    assert job.poll() is None
                    time.sleep(0.005)
                job.send_signal(signal.SIGSTOP)
                with pytest.raises(RuntimeError, match=f"still running .process {job.pid} "):
                    run(folder, **options)
                job.send_signal(signal.SIGCONT)
                while not (folder / ".mxbridge-unfinished").exists():
                    assert job.poll() is None
                time.sleep(delay)
            finally:
                job.kill()
    resumed, unbroken = run(folder, **options), run(tmp_path / "b", **options)
    assert resumed[0] == unbroken[0] and len(resumed[1]) <= len(unbroken[1]) - 3
