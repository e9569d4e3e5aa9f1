"""state_dict() and load_state_dict()."""

import itertools
import json
import signal
import subprocess
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon.data import ArrayDataset, DataLoader, SimpleDataset
from support import Rows, batches_of, classes, csv, ids_of, loader_of, mlp, rows_of, script, table

from mxbridge import BucketSampler, DataIterLoader, DataLoaderIter, EpochSampler


def seeded(dataset=None, batch_size=4, workers=0, **options):
    dataset = Rows(13) if dataset is None else dataset
    sampler = EpochSampler(len(dataset), batch_size, **{"shuffle": True, "seed": 5, **options})
    return DataLoader(dataset, batch_sampler=sampler, num_workers=workers)


def bucketed(_):
    samples = [([row] * (1 + row % 5), row) for row in range(13)]
    sampler = BucketSampler([len(x) for x, _ in samples], 4, buckets=[2, 5], shuffle=True)
    return DataLoader(SimpleDataset(samples), batch_sampler=sampler)


class OwnLoop(DataLoader):
    def __iter__(self):
        return super().__iter__()


SOURCES = {
    "subclass": lambda _: OwnLoop(Rows(13), batch_sampler=seeded()._batch_sampler),
    "EpochSampler": lambda _: seeded(),
    "BucketSampler": bucketed,
    "shuffle": lambda _: loader_of(13, 4, shuffle=True),
    "rollover": lambda _: loader_of(13, 4, shuffle=True, last_batch="rollover"),
    "workers": lambda _: DataLoader(Rows(13), 4, shuffle=True, num_workers=1),
    "list": lambda _: list(loader_of(13, 4)),
    "NDArrayIter": lambda _: mx.io.NDArrayIter(*table(13), 4),
    "CSVIter": lambda folder: csv(folder, 13, 4),
    "adapter": lambda _: DataLoaderIter(seeded()),
}
OPTIONS = {
    "plain": {},
    "prefetch": {"prefetch": 3},
    "discard": {"last_batch": "discard"},
    "borrowing": {"last_batch": "keep", "ctx": [mx.cpu(0), mx.cpu(1)]},
    "num_batches": {"num_batches": 3, "prefetch": 2},
}


def contents(batch):
    if isinstance(batch, mx.io.DataBatch):
        return batch.pad, batch.label[0].asnumpy().tolist()
    return [part.asnumpy().tolist() for part in batch[1]]


def through_epoch(it, first, last):
    for epoch in range(first, last + 1):
        for batch in it:
            yield epoch, contents(batch)


# The adapters share their stream, so they take turns.
@pytest.mark.parametrize(
    ("adapt", "source", "options"),
    [
        ([DataLoaderIter, DataIterLoader][(row + column) % 2], source, options)
        for (row, source), (column, options) in itertools.product(
            *map(enumerate, [SOURCES, OPTIONS])
        )
        if source != "workers" or options == "prefetch"
    ],
)
def test_restoring_at_any_step_gives_the_rest_and_the_next_epoch(adapt, source, options, tmp_path):
    def make(seed):
        np.random.seed(seed)
        return adapt(SOURCES[source](tmp_path), **OPTIONS[options])

    with make(0) as it:
        states, steps = [it.state_dict()], []
        for step in through_epoch(it, 0, 2):
            steps.append(step)
            states.append(it.state_dict())
    for done, state in enumerate(states):
        if state["epoch"] < 2:
            assert state["epoch"] == steps[done][0]
            with make(1) as resumed:
                resumed.load_state_dict(json.loads(json.dumps(state)))
                assert resumed.state_dict() == state or not state["step"]
                assert list(through_epoch(resumed, state["epoch"], 2)) == steps[done:]


def test_a_running_adapter_can_go_back():
    it = DataLoaderIter(seeded(), prefetch=2)
    next(it)
    state, rest = it.state_dict(), batches_of(it)
    list(it)
    it.load_state_dict(state)
    it.reset()
    assert batches_of(it) == rest


@pytest.mark.parametrize("prefetch", [0, 3])
def test_in_a_callback_the_state_is_after_the_batch_just_trained(prefetch):
    def make():
        return DataLoaderIter(seeded(ArrayDataset(*classes(13))), prefetch=prefetch)

    it, states, trained = make(), [], []

    def save(param):
        states.append(it.state_dict(param))
        trained.append(param.locals["data_batch"].data[0].asnumpy().tolist())

    mx.mod.Module(mlp()).fit(it, num_epoch=2, batch_end_callback=save)
    assert [(s["epoch"], s["step"]) for s in states] == [divmod(done, 4) for done in range(1, 9)]
    for state, following in zip(states, trained[1:]):
        with make() as resumed:
            resumed.load_state_dict(state)
            assert next(resumed).data[0].asnumpy().tolist() == following
    with pytest.raises(ValueError, match="Pass the DataLoaderIter itself"):
        mx.mod.Module(mlp()).fit(mx.io.ResizeIter(it, 2), num_epoch=1, batch_end_callback=save)


@pytest.mark.parametrize("make", [seeded, lambda dataset: DataLoader(dataset, 4, shuffle=True)])
def test_resuming_loads_no_skipped_sample(make):
    it, dataset = DataLoaderIter(make(Rows(13))), Rows(13)
    done = ids_of(next(it)) + ids_of(next(it))
    resumed = DataLoaderIter(make(dataset))
    resumed.peek()
    dataset.loaded.clear()
    resumed.load_state_dict(it.state_dict())
    assert rows_of(resumed) == dataset.loaded
    assert sorted(done + dataset.loaded) == list(range(13))


def test_a_job_resumes_with_another_number_of_parts():
    old = [DataLoaderIter(seeded(Rows(29), 3, num_parts=2, part_index=part)) for part in range(2)]
    new = [DataLoaderIter(seeded(Rows(29), 2, num_parts=3, part_index=part)) for part in range(3)]
    for it in old * 2:
        next(it)
    for it in new:
        it.load_state_dict(old[1].state_dict())
    for _ in range(2):
        steps = [
            [sorted(rows_of(step)) for step in zip(*[list(it) for it in job])] for job in (old, new)
        ]
        assert steps[0] == steps[1] != []


@pytest.mark.parametrize("epoch", [0, 1, 7])
def test_the_samplers_epoch_can_be_set_after_wrapping(epoch):
    loader = seeded()
    it = DataLoaderIter(loader)
    loader._batch_sampler.epoch = epoch
    assert batches_of(it) == [rows.tolist() for rows in loader._batch_sampler.batches(epoch)]


def test_a_generator_is_replayed():
    it, resumed = (DataLoaderIter(batch for batch in loader_of(13, 4)) for _ in range(2))
    next(it)
    resumed.peek()
    resumed.load_state_dict(it.state_dict())
    assert rows_of(resumed) == list(range(4, 13))


class Scrambled(mx.gluon.data.Sampler):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(40))


@pytest.mark.parametrize(
    "make",
    [
        lambda: mx.io.NDArrayIter(*table(40), 10, shuffle=True),
        lambda: loader_of(40, 10, sampler=Scrambled()),
    ],
)
def test_an_order_that_cannot_be_reproduced_is_refused_and_a_whole_pass_follows(make):
    it, resumed = DataLoaderIter(make()), DataLoaderIter(make())
    next(it)
    with pytest.raises(ValueError, match="can't reproduce the order"):
        resumed.load_state_dict(it.state_dict())
    assert sorted(rows_of(resumed)) == list(range(40))


def test_state_can_be_saved_after_an_error():
    x, y = table(6)
    it = DataLoaderIter([(x[:2], y[:2]), (x[2:4], y[2:3]), (x[4:], y[4:])])
    next(it)
    before = it.state_dict()
    with pytest.raises(ValueError, match="same number of rows"):
        next(it)
    mended = DataLoaderIter(list(loader_of(6, 2)))
    mended.load_state_dict(it.state_dict())
    assert (it.state_dict(), rows_of(mended)) == (before, [2, 3, 4, 5])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: DataLoaderIter(seeded(Rows(14))), "samples is 14 here and 13 in the state"),
        (lambda: DataLoaderIter(seeded(seed=6)), "seed is 6 here and 5 in the state"),
        (lambda: DataLoaderIter(seeded(batch_size=5)), "is 5 here and 4 in the state"),
        (lambda: DataLoaderIter(seeded(), last_batch="keep"), "'keep' here and 'auto'"),
        (lambda: DataLoaderIter(loader_of(13, 4)), "'SequentialSampler' here and 'EpochSampler'"),
    ],
)
def test_state_from_other_data_or_settings_is_refused(other, message):
    it = other()
    with pytest.raises(ValueError, match=message):
        it.load_state_dict(DataLoaderIter(seeded()).state_dict())
    assert batches_of(it) == batches_of(other())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {**state, "version": 2}, "version 2, but this mxbridge reads version 1"),
        (lambda state: {**state, "offset": None}, "whole dict"),
        (lambda state: {**state, "lap": {}}, "whole dict"),
        (json.dumps, r"json.load\(\)"),
    ],
)
def test_a_newer_or_damaged_state_is_refused(change, message):
    it = DataLoaderIter(seeded())
    with pytest.raises(ValueError, match=message):
        it.load_state_dict(change(it.state_dict()))


def test_state_from_a_longer_source_is_refused():
    it = DataLoaderIter(iter(loader_of(20, 2)))
    list(itertools.islice(it, 6))
    with pytest.raises(ValueError, match=r"after 6 batches.*fewer"):
        DataLoaderIter(iter(loader_of(8, 2))).load_state_dict(it.state_dict())


STORED = json.loads((Path(__file__).parents[1] / "state_v1.json").read_text())


@pytest.mark.parametrize("source", STORED)
def test_stored_version_1_states_still_open(source, tmp_path):
    with DataLoaderIter(SOURCES[source](tmp_path), last_batch="pad") as it:
        it.load_state_dict(STORED[source]["state"])
        assert [batches_of(it), batches_of(it)] == STORED[source]["then"]
    with DataLoaderIter(SOURCES[source](tmp_path)) as it:  # The default was "pad" then.
        it.load_state_dict(STORED[source]["state"])
        for batches in STORED[source]["then"]:
            assert rows_of(it) == [row for batch in batches for row in batch]


def test_another_order_is_noticed_in_rows_that_begin_alike():
    images = np.zeros((12, 100, 100))
    images[:, 50, 50] = range(12)
    it, resumed = (DataIterLoader(mx.io.NDArrayIter(images, None, 4, True)) for _ in range(2))
    next(iter(it))
    with pytest.raises(ValueError, match="can't reproduce the order"):
        resumed.load_state_dict(it.state_dict())


def test_a_stored_state_between_two_batches_that_shared_rows_opens():
    # Release 0.2 saved this after batches of 10 and 8 rows, and didn't say where it had cut.
    settings = {"source": "DataLoader", "fields": ["0", "1"], "batch_size": 10, "samples": 22}
    settings.update({"last_batch": "keep", "num_batches": None, "row shapes": [[3], []]})
    settings.update({"sampler": "SequentialSampler", "sampler last_batch": "keep"})
    settings["cut for"] = [10, 1.0, 1.0, 1.0, 1.0]
    state = {"version": 1, "epoch": 0, "step": 2, "settings": settings, "offset": 1, "skip": 1}
    state["lap"] = {"seed": 2957044694, "number": 0, "rollover": []}
    loader = DataIterLoader(loader_of(22, 10), ctx=[mx.cpu(n) for n in range(4)])
    loader.load_state_dict(state)
    assert list(map(contents, loader)) == [[[18], [19], [20], [21]]]
    with pytest.raises(ValueError, match="cut for"):
        DataIterLoader(loader_of(22, 10), ctx=[mx.cpu(0), mx.cpu(1)]).load_state_dict(state)


JOB = """
    import json, os, signal, sys
    import mxnet as mx, numpy as np
    from mxnet.gluon.data import ArrayDataset, DataLoader

    x = np.random.RandomState(0).randn(50, 5)
    jitter = lambda row: row + np.random.randn(5)
    dataset = ArrayDataset(x, x.argmax(1)).transform_first(jitter)
    sampler = mxbridge.EpochSampler(50, 8, shuffle=True)
    loader = DataLoader(dataset, batch_sampler=sampler, num_workers=2)
    it = mxbridge.DataLoaderIter(loader, prefetch=2)
    scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=5, name="scores")
    module, epoch = mx.mod.Module(mx.sym.SoftmaxOutput(scores, name="softmax")), 0
    mx.random.seed(0)
    if sys.argv[1] == "resume":
        module = mx.mod.Module.load("job", 0, load_optimizer_states=True)
        state = json.load(open("job.json"))
        it.load_state_dict(state)
        epoch = state["epoch"]

    def checkpoint(param):
        if sys.argv[1] == "kill" and (param.epoch, param.nbatch) == (1, 2):
            module.save_checkpoint("job", 0, save_optimizer_states=True)
            with open("job.json", "w") as file:
                json.dump(it.state_dict(param), file)
        if sys.argv[1] == "kill" and (param.epoch, param.nbatch) == (1, 4):
            os.kill(os.getpid(), signal.SIGKILL)

    settings = {"optimizer_params": {"learning_rate": 0.1, "momentum": 0.9}, "num_epoch": 3}
    module.fit(it, begin_epoch=epoch, batch_end_callback=checkpoint, **settings)
    print(module.get_params()[0]["scores_weight"].asnumpy().tobytes().hex())
"""


@pytest.mark.slow
def test_a_killed_job_ends_with_the_uninterrupted_weights(tmp_path):
    # Reading the output to its end also shows that the killed job's workers have gone.
    whole, killed, resumed = (
        subprocess.run(
            [*script(tmp_path, JOB), mode], cwd=tmp_path, capture_output=True, timeout=90
        )
        for mode in ("whole", "kill", "resume")
    )
    assert [job.returncode for job in (whole, killed, resumed)] == [0, -signal.SIGKILL, 0]
    assert resumed.stdout == whole.stdout != b""


@pytest.mark.parametrize(
    "make",
    [
        lambda: mx.io.NDArrayIter(*table(22), 5, last_batch_handle="roll_over"),
        lambda: mx.io.ResizeIter(mx.io.NDArrayIter(*table(22), 5), 3, reset_internal=False),
        lambda: DataIterLoader(loader_of(22, 5), num_batches=3),
    ],
)
def test_passes_that_go_on_from_each_other_are_refused_at_an_epochs_start(make):
    it = DataLoaderIter(make())
    list(it)
    with pytest.raises(ValueError, match="can't reproduce the order"):
        DataLoaderIter(make()).load_state_dict(it.state_dict())


@pytest.mark.parametrize(
    ("source", "damage"),
    [
        ("shuffle", lambda state: state["lap"]["numpy"].update(key="AAAA")),
        ("shuffle", lambda state: state["lap"]["numpy"].update(rest=[9999, 0, 0.0])),
        ("shuffle", lambda state: state.update(offset=5)),
        ("rollover", lambda state: state["lap"].update(rollover=None)),
        ("EpochSampler", lambda state: state["lap"].update(number=None)),
        ("EpochSampler", lambda state: state.update(offset=999)),
        ("EpochSampler", lambda state: state.update(cut=None)),
        ("EpochSampler", lambda state: state["settings"].update({"row shapes": [[4], []]})),
        ("adapter", lambda state: state["lap"].update(number=-1)),
        ("subclass", lambda state: state["lap"].pop("seed")),
        ("list", lambda state: state.update(step=7)),
    ],
)
def test_a_damaged_state_is_refused_before_anything_changes(source, damage):
    def begun():
        np.random.seed(0)
        it = DataLoaderIter(SOURCES[source](None), num_batches=5 if source == "list" else None)
        next(it)
        return it

    twin = begun()
    expected = batches_of(twin), batches_of(twin)
    it = begun()
    state = it.state_dict()
    damage(state)
    with pytest.raises(ValueError, match="state"):
        it.load_state_dict(state)
    assert (batches_of(it), batches_of(it)) == expected


def test_a_whole_pass_follows_a_state_that_only_reading_could_refuse():
    it = DataLoaderIter(list(loader_of(13, 4)))
    with pytest.raises(ValueError, match=r"after 9 batches.*fewer"):
        it.load_state_dict({**it.state_dict(), "epoch": 3, "step": 9, "offset": 9})
    assert (it.state_dict()["epoch"], rows_of(it)) == (0, list(range(13)))
