"""What is in a checkpoint folder, what it refuses, and the counts in stock's files."""

import json
import resource
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from checkpoint_support import Crash, at, bits, contents, crash, network, run
from device_support import classifier, first_weights, loader, mx, table

import mxbridge

SAMPLES = Path(__file__).parents[1] / "checkpoints_v1"
FILES = [
    "checkpoint.json",
    "checksums.json",
    "model-0000.params",
    "model-0000.states",
    "model-symbol.json",
    "workers.pickle",
]


def test_the_last_two_are_kept_and_mxnet_opens_them(tmp_path):
    (tmp_path / "checkpoint-1").mkdir()
    weights, _ = run(tmp_path)
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["checkpoint-000005", "checkpoint-000006", "checkpoint-1", "lock"]
    assert sorted(path.name for path in (tmp_path / names[1]).iterdir()) == FILES

    prefix = str(tmp_path / names[1] / "model")
    symbol, arguments, auxiliary = mx.model.load_checkpoint(prefix, 0)
    assert symbol.list_arguments() == network().list_arguments()
    assert {
        n: a.asnumpy().tobytes().hex() for n, a in {**arguments, **auxiliary}.items()
    } == weights
    stock = mx.mod.Module.load(prefix, 0, load_optimizer_states=True)
    stock.bind([("data", (8, 4))], [("softmax_label", (8,))])
    stock.init_optimizer(optimizer="adam")
    assert len(stock._updater.states) == len(arguments)


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "name, damage",
    [
        *((name, flip) for name in FILES),
        ("checksums.json", Path.unlink),
        ("model-0000.params", Path.unlink),
        ("checksums.json", lambda path: path.write_bytes(b"")),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_older(tmp_path, name, damage):
    weights, _ = run(tmp_path, num_epoch=1)
    damage(tmp_path / "checkpoint-000002" / name)
    with pytest.warns(UserWarning, match="000002 is damaged.*from checkpoint-000001"):
        resumed, seen = run(tmp_path, num_epoch=1)
    assert resumed == weights and len(seen) == 2
    assert [path.name[-1] for path in sorted(tmp_path.glob("checkpoint-*"))] == ["1", "3"]


def test_with_none_whole_the_job_stops_and_deletes_nothing(tmp_path):
    run(tmp_path, num_epoch=1)
    for path in tmp_path.glob("*/model-0000.params"):
        flip(path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="no checkpoint is whole"):
        run(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("hidden, optimizer, room", [(6, "adam", 100), (400, "sgd", 19_000)])
def test_a_full_disk_leaves_the_checkpoints_before_it(tmp_path, hidden, optimizer, room):
    options = {"symbol": network(hidden), "optimizer": optimizer}
    run(tmp_path / "a", num_epoch=1, **options)
    before, limits = contents(tmp_path / "a"), resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(OSError, match=r"could not be written.*go on from checkpoint-000002"):
            fill = at(1, 1, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1])))
            run(tmp_path / "a", watch=fill, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path / "a") == before
    assert run(tmp_path / "a", **options)[0] == run(tmp_path / "b", **options)[0]


@pytest.mark.parametrize(
    "source, change, message",
    [
        ("array_iter", {"symbol": network(7)}, r"\(7, 4\) float32' here and .*\(6, 4\)"),
        ("array_iter", {"symbol": network(dropout=0.5)}, "p=0.5.* here and .*p=0.3"),
        ("array_iter", {"optimizer": "sgd"}, "'SGD with FactorScheduler' here and 'Adam with"),
        ("array_iter", {"optimizer_params": {"learning_rate": 0.2}}, "lr is 0.2 here and 0.05"),
        ("array_iter", {"rows": 44}, "length is 44 here and 43"),
        ("array_iter", {"data_seed": 1}, r"magnitude .* is 0\.\d+ here and 0\.\d+"),
        ("array_iter", {"source": "loader"}, "'DataLoader' here and 'NDArrayIter'"),
        ("array_iter", {"devices": 2}, "devices is 2 here and 1"),
        ("array_iter", {"begin_epoch": 2}, "begin_epoch is 2 here, but it stands at epoch 1"),
        ("loader", {"rows": 44}, "samples is 44 here and 43"),
        ("loader", {"data_seed": 1, "num_epoch": 1}, "magnitude"),
    ],
)
def test_another_jobs_checkpoint_is_refused_untouched(tmp_path, source, change, message):
    run(tmp_path, source, num_epoch=1)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"from another job.*{message}"):
        run(tmp_path, **{"source": source, **change})
    assert contents(tmp_path) == before


def test_a_second_job_in_the_same_process_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="still running"):
        run(tmp_path, watch=lambda param: run(tmp_path))
    assert len(run(tmp_path)[1]) == 18


def test_a_later_format_is_refused(tmp_path):
    run(tmp_path, num_epoch=1, checkpoint_every=None)
    summary, checksums = (tmp_path / "checkpoint-000001" / name for name in FILES[:2])
    summary.write_text('{"version": 2}')
    checksums.write_text(json.dumps({summary.name: zlib.crc32(summary.read_bytes())}))
    with pytest.raises(ValueError, match=r"format version 2, but .* version 1"):
        run(tmp_path)


@pytest.mark.parametrize(
    "folder, every, message",
    [(None, 3, "needs a folder"), (True, 3, "path of a folder"), ("x", 0, "1 or more")],
)
def test_bad_arguments_are_named(folder, every, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(folder, checkpoint_every=every)


def sample_job(folder, source, watch=None):
    """The stored folders hold this job, stopped at batch 3 of epoch 1. Never change either."""
    np.random.seed(3)
    x, y = table(43)
    data = (
        mx.io.NDArrayIter(x, y, 8, shuffle=True)
        if source == "iterator"
        else mx.gluon.data.DataLoader(mx.gluon.data.ArrayDataset(x, y), 8, shuffle=True)
    )
    symbol, metric = network(dropout=0), mx.metric.CrossEntropy()
    module = mxbridge.Module(symbol, context=[mx.cpu(0), mx.cpu(1)])
    module.fit(
        data,
        eval_metric=metric,
        # Not Adam, which would magnify the rounding errors that are the first bias's gradient.
        optimizer_params={"momentum": 0.9, "lr_scheduler": mx.lr_scheduler.FactorScheduler(4, 0.7)},
        arg_params=first_weights(symbol, data=(8, 4), softmax_label=(8,)),
        allow_missing=True,
        num_epoch=2,
        batch_end_callback=watch,
        checkpoint=folder,
        checkpoint_every=None if folder is None else 3,
    )
    weights = {name: np.frombuffer(bytes.fromhex(a), "f4") for name, a in bits(module).items()}
    return {**weights, "metric": metric.get()[1]}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("source", ["iterator", "loader"])
def test_stored_checkpoints_of_format_1_resume(tmp_path, source):
    shutil.copytree(SAMPLES / source, tmp_path / "job")
    seen = []
    resumed = sample_job(tmp_path / "job", source, lambda param: seen.append(param[:2]))
    assert seen == [(1, 3), (1, 4), (1, 5)]
    for name, expected in sample_job(None, source).items():
        np.testing.assert_allclose(resumed[name], expected, atol=1e-5, err_msg=name)


def test_a_stored_job_with_a_mean_loss_must_be_told_its_scope(tmp_path):
    options = {"symbol": network(normalization="batch"), "devices": 2}
    told = {"module": {"loss_scope": "batch"}, **options}
    run(tmp_path / "a", num_epoch=1, checkpoint_every=None, **told)
    # As the release saved it, whose default took the mean of the whole batch.
    summary, checksums = (tmp_path / "a" / "checkpoint-000001" / name for name in FILES[:2])
    saved, sums = json.loads(summary.read_text()), json.loads(checksums.read_text())
    del saved["settings"]["loss_scope"]
    summary.write_text(json.dumps(saved))
    checksums.write_text(json.dumps({**sums, summary.name: zlib.crc32(summary.read_bytes())}))
    with pytest.raises(ValueError, match="Pass loss_scope='batch' if every loss is a mean"):
        run(tmp_path / "a", **options)
    assert len(run(tmp_path / "a", **told)[1]) == 12


def test_a_crash_before_the_first_checkpoint_starts_again(tmp_path):
    with pytest.raises(Crash):
        run(tmp_path / "a", watch=at(0, 1, crash))
    assert run(tmp_path / "a") == run(tmp_path / "b")


def fit(module, first, last, optimizer="adam", **options):
    schedule = mx.lr_scheduler.FactorScheduler(3, 0.5, base_lr=0.1)
    module.fit(
        mxbridge.DataLoaderIter(loader(*table(12), 4)),
        optimizer=optimizer,
        optimizer_params={"learning_rate": 0.1, "lr_scheduler": schedule, **options},
        arg_params=None if first else first_weights(classifier(), data=(4, 4), softmax_label=(4,)),
        begin_epoch=first,
        num_epoch=last,
    )
    return module


@pytest.mark.filterwarnings("ignore:Parameters already initialized")
@pytest.mark.parametrize(
    "optimizer, devices, on_kvstore",
    [("adam", 1, "1"), ("nadam", 1, "1"), ("adam", 2, "1"), ("adam", 2, "0")],
)
def test_load_keeps_the_update_counts(tmp_path, monkeypatch, optimizer, devices, on_kvstore):
    monkeypatch.setenv("MXNET_UPDATE_ON_KVSTORE", on_kvstore)
    prefix, context = str(tmp_path / "m"), [mx.cpu(i) for i in range(devices)]
    first = fit(mxbridge.Module(classifier(), context=context), 0, 2, optimizer)
    first.save_checkpoint(prefix, 2, True)
    resumed = fit(mxbridge.Module.load(prefix, 2, True, context=context), 2, 4, optimizer)
    assert bits(resumed) == bits(
        fit(mxbridge.Module(classifier(), context=context), 0, 4, optimizer)
    )


@pytest.mark.filterwarnings("ignore:Parameters already initialized")
@pytest.mark.parametrize(
    "saver, options",
    [
        (mxbridge.Module, {"begin_num_update": 0}),
        (mxbridge.Module, {"begin_num_update": 2}),
        (mx.mod.Module, {}),
    ],
)
def test_begin_num_update_and_stocks_files_give_stocks_run(tmp_path, saver, options):
    prefix = str(tmp_path / "m")
    fit(saver(classifier()), 0, 2).save_checkpoint(prefix, 2, True)
    ours, stocks = (
        fit(kind.load(prefix, 2, True), 2, 4, **options)
        for kind in (mxbridge.Module, mx.mod.Module)
    )
    assert bits(ours) == bits(stocks)
