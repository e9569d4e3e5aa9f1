"""What is in a checkpoint folder, what it refuses, and the counts in stock's files."""

import errno
import json
import os
import pickle
import resource
import shutil
import tempfile
import zlib
from collections import deque
from pathlib import Path

import numpy as np
import pytest
from checkpoint_support import SOURCES, Crash, Generated, at, bits, contents, crash, network, run
from device_support import classifier, first_weights, loader, mx, table
from image_support import encode, noise, write_images
from mxnet.gluon.data import ArrayDataset, DataLoader, SimpleDataset

import mxbridge
from mxbridge.training.checkpoint.folder import is_plain, loads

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
    assert names == [".mxbridge-lock", "checkpoint-000005", "checkpoint-000006", "checkpoint-1"]
    assert sorted(path.name for path in (tmp_path / names[2]).iterdir()) == FILES

    prefix = str(tmp_path / names[2] / "model")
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
        ("array_iter", {"data_seed": 1}, "fingerprint"),
        ("array_iter", {"source": "loader"}, "'DataLoader' here and 'NDArrayIter'"),
        ("array_iter", {"module": {"loss_scope": "batch"}}, "loss_scope is 'batch' here"),
        ("array_iter", {"module": {"batch_norm": "slice"}}, "batch_norm is 'slice' here"),
        ("array_iter", {"begin_epoch": 2}, "begin_epoch is 2 here, but it stands at epoch 1"),
        ("loader", {"rows": 44}, "samples is 44 here and 43"),
        ("loader", {"data_seed": 1, "num_epoch": 1}, "fingerprint"),
    ],
)
def test_another_jobs_checkpoint_is_refused_untouched(tmp_path, source, change, message):
    run(tmp_path, source, num_epoch=1)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"from another job.*{message}"):
        run(tmp_path, **{"source": source, **change})
    assert contents(tmp_path) == before


def test_a_second_job_is_refused_even_after_a_backup(tmp_path):
    def second(param):
        shutil.copytree(tmp_path / "job", tmp_path / "backup")
        run(tmp_path / "job")

    with pytest.raises(RuntimeError, match="still running"):
        run(tmp_path / "job", watch=second)
    assert len(run(tmp_path / "job")[1]) == 18


def test_a_later_format_is_refused(tmp_path):
    run(tmp_path, num_epoch=1, checkpoint_every=None)
    summary, checksums = (tmp_path / "checkpoint-000001" / name for name in FILES[:2])
    summary.write_text('{"version": 3}')
    checksums.write_text(json.dumps({summary.name: zlib.crc32(summary.read_bytes())}))
    with pytest.raises(ValueError, match=r"format version 3, but .* version 2"):
        run(tmp_path)


@pytest.mark.parametrize(
    "folder, every, message",
    [
        (None, 3, "needs a folder"),
        (True, 3, "path of a folder"),
        ("x", 0, "1 or more"),
        ("store://bucket/job", 3, "a path on this machine"),
        (Path("store://bucket"), 3, "a path on this machine"),
    ],
)
def test_bad_arguments_are_named(folder, every, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(folder, checkpoint_every=every)


def sample_job(folder, source, watch=None, symbol=None, **keywords):
    """The stored folders hold this job, stopped at batch 3 of epoch 1. Never change either."""
    np.random.seed(3)
    x, y = table(43)
    data = (
        mx.io.NDArrayIter(x, y, 8, shuffle=True)
        if source == "iterator"
        else mx.gluon.data.DataLoader(mx.gluon.data.ArrayDataset(x, y), 8, shuffle=True)
    )
    symbol, metric = network(dropout=0) if symbol is None else symbol, mx.metric.CrossEntropy()
    module = mxbridge.Module(symbol, context=[mx.cpu(0), mx.cpu(1)], **keywords)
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


@pytest.mark.parametrize("batch_norm", ["share", "slice"])
def test_a_stored_job_goes_on_in_slices_and_says_if_batch_norm_is_new(tmp_path, caplog, batch_norm):
    shutil.copytree(SAMPLES / "iterator", tmp_path / "job")
    with caplog.at_level("INFO"):
        resumed = sample_job(tmp_path / "job", "iterator", micro_batch=2, batch_norm=batch_norm)
    exact = batch_norm == "share"
    assert ("batch_norm is 'share' here and 'slice' in" in caplog.text) == exact
    whole = sample_job(None, "iterator")
    assert all(np.allclose(resumed[name], whole[name], atol=1e-5) for name in whole) == exact
    again = sample_job(tmp_path / "job", "iterator", batch_norm=batch_norm)  # Now from format 2.
    np.testing.assert_array_equal(again["fc1_weight"], resumed["fc1_weight"])


def rewrite(checkpoint, name, content):
    checksums = json.loads((checkpoint / "checksums.json").read_text())
    (checkpoint / name).write_bytes(content)
    (checkpoint / "checksums.json").write_text(json.dumps({**checksums, name: zlib.crc32(content)}))


def test_a_stored_job_with_a_mean_loss_must_be_told_its_scope(tmp_path):
    shutil.copytree(SAMPLES / "iterator", tmp_path / "job")
    newest = tmp_path / "job" / "checkpoint-000003"
    summary = (newest / "checkpoint.json").read_bytes()
    rewrite(newest, "checkpoint.json", summary.replace(b"label)", b"label, normalization=batch)"))
    symbol = network(dropout=0, normalization="batch")
    with pytest.raises(ValueError, match="Pass loss_scope='batch' if every loss is a mean"):
        sample_job(tmp_path / "job", "iterator", symbol=symbol)
    seen = []
    sample_job(tmp_path / "job", "iterator", seen.append, symbol, loss_scope="batch")
    assert len(seen) == 3


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("part", ["workers", "states", "counts"])
def test_opening_a_checkpoint_calls_nothing_that_its_files_name(tmp_path, version, part):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "called"),)

    if version == 1:
        shutil.copytree(SAMPLES / "iterator", tmp_path / "job")
    else:
        sample_job(tmp_path / "job", "iterator")
    newest, call = max(tmp_path.glob("job/checkpoint-*")), pickle.dumps([Call()])
    name = "workers.pickle" if part == "workers" else "model-0000.states"
    counts = pickle.dumps({}) + b"\nmxbridge update counts 1\n" + call
    rewrite(newest, name, counts if part == "counts" else call)
    with pytest.raises(ValueError, match=r"names \w+\.mkdir, and mxbridge runs no code"):
        sample_job(tmp_path / "job", "iterator")
    assert not (tmp_path / "called").exists()


def test_plain_values_come_back_as_they_were():
    numpys = [np.float16(1.5), np.arange(6, dtype=">i4").reshape(2, 3).T, np.array(["é", "ab"])]
    sparse = [mx.nd.eye(3).tostype(kind) for kind in ("csr", "row_sparse")]
    value = {(1, np.int64(2)): deque([None, b"x", {3}], 4), "a": [*numpys, mx.np.ones(2), *sparse]}
    assert is_plain(value) and not is_plain([np.array([print])])
    found = loads(pickle.dumps(value, 4), mx.cpu())
    assert repr(found) == repr(value)
    np.testing.assert_array_equal([each.asnumpy() for each in found["a"][-2:]], [np.eye(3)] * 2)


def test_an_optimizer_whose_state_cant_be_saved_is_refused_at_the_first_step(tmp_path):
    class Stateful(mx.optimizer.Optimizer):
        def create_state(self, index, weight):
            return object()

        def update(self, index, weight, grad, state):
            pass

    with pytest.raises(TypeError, match="create_state"):
        run(tmp_path, optimizer=Stateful(rescale_grad=1 / 8), watch=crash)


def test_what_the_job_did_not_write_stays(tmp_path):
    run(tmp_path / "other", num_epoch=1, seed=5)
    run(folder := tmp_path / "job", num_epoch=1)
    for name in "checkpoint-20261229", "checkpoint-2", "checkpoint-000004", "best":
        shutil.copytree(folder / "checkpoint-000001", folder / name)
    shutil.copytree(tmp_path / "other" / "checkpoint-000001", folder / "checkpoint-000000")
    for name in "checkpoint-unfinished/note", "checkpoint-500/checkpoint.json", "lock":
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")
    ours = [folder / f"checkpoint-00000{number}" for number in (1, 2)]
    files = (path for path in folder.rglob("[!.]*") if path.is_file() and path.parent not in ours)
    theirs = {path: path.read_bytes() for path in files}
    theirs[ours[0] / "note"] = b"mine"
    (ours[0] / "note").write_bytes(b"mine")

    weights, seen = run(folder)
    assert seen[0][:2] == [1, 0] and weights == run(tmp_path / "unbroken")[0]
    assert {path: path.read_bytes() for path in theirs} == theirs
    assert [path.name for path in ours[0].iterdir()] == ["note"] and not ours[1].exists()


def test_what_a_kill_left_half_done_is_cleared_or_passed_over(tmp_path):
    run(tmp_path, num_epoch=2)
    shutil.copytree(tmp_path / "checkpoint-000004", tmp_path / ".mxbridge-unfinished")
    for name in FILES[1:4]:
        (tmp_path / "checkpoint-000003" / name).unlink()
    (tmp_path / "checkpoint-000005").mkdir()
    (tmp_path / "checkpoint-000005" / FILES[2]).write_bytes(b"cut")
    with pytest.warns(UserWarning, match="000005 is damaged.*from checkpoint-000004"):
        assert len(run(tmp_path)[1]) == 6
    assert sorted(path.name[-1] for path in tmp_path.iterdir()) == ["5", "6", "7", "k"]


def test_the_last_finite_checkpoint_stays_and_fit_says_so(tmp_path):
    def spoilt(x, y):
        x[36] = np.nan
        return mx.io.NDArrayIter(x, y, 8)

    for steps in 6, 18:  # Running the finished job again says so too.
        with pytest.warns(UserWarning, match=f"NaN or infinity after {steps} steps") as said:
            run(tmp_path, spoilt)
        assert sum("NaN" in str(each.message) for each in said) == 1
    saved = [mx.nd.load(str(path)) for path in sorted(tmp_path.glob("*/*.params"))]
    finite = [np.isfinite(each["arg:fc1_weight"].asnumpy()).all() for each in saved]
    assert finite == [True, False, False]


def test_a_damaged_checkpoint_doesnt_count_as_the_last_finite_one(tmp_path):
    def spoil(param):
        param.locals["self"]._exec_group.param_arrays[0][0][:] = np.nan

    run(tmp_path, num_epoch=1)
    flip(tmp_path / "checkpoint-000002" / "model-0000.params")
    with pytest.warns(UserWarning, match="damaged|NaN"):
        run(tmp_path, watch=spoil)
    assert [path.name[-1] for path in sorted(tmp_path.glob("checkpoint-*"))] == ["1", "6", "7"]


@pytest.mark.parametrize(
    "call, cause", [("fcntl.flock", "locking a file"), ("os.rename", "renaming a folder")]
)
def test_a_file_system_that_cant_serve_is_refused_at_the_start(tmp_path, monkeypatch, call, cause):
    def lacking(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(call, lacking)
    with pytest.raises(OSError, match=f"{tmp_path} can't hold .* {cause} fails: Function not"):
        run(tmp_path, watch=crash)


def test_a_file_system_that_cant_flush_folders_serves(tmp_path, monkeypatch):
    def files_only(descriptor):
        if os.path.isdir(descriptor):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr("os.fsync", files_only)
    run(tmp_path, num_epoch=1)
    assert run(tmp_path)[1][0][:2] == [1, 0]


def records(x, y, folder):
    images = [encode(noise(2, 2, number)) for number in range(len(x))]
    found = mxbridge.ImageRecords(write_images(folder, images, y))
    return DataLoader(found.transform_first(lambda image: image.ravel().astype("f4")), 8)


def mapped_file(x, y, folder):
    np.save(folder / "y.npy", y)
    return DataLoader(ArrayDataset(x, np.load(folder / "y.npy", "r")), 8)


HOLDERS = {
    **{name: SOURCES[name] for name in ("array_iter", "loader", "adapter", "prefetching", "list")},
    "samples": lambda x, y: DataLoader(SimpleDataset(list(zip(x, y))), 8),
    "taken": lambda x, y: DataLoader(ArrayDataset(x, y).take(40), 8),
    "records": records,
    "mapped": mapped_file,
}


@pytest.mark.parametrize("name", HOLDERS)
def test_other_labels_for_the_same_rows_are_noticed(tmp_path, name):
    def job(labels):
        more = [Path(tempfile.mkdtemp(dir=tmp_path))] * (name in ("records", "mapped"))
        run(tmp_path / "job", lambda x, y: HOLDERS[name](x, labels(y), *more), num_epoch=1)

    job(lambda y: y)
    job(lambda y: y)
    with pytest.raises(ValueError, match=r"another job.*fingerprint"):
        job(lambda y: np.roll(y, 1))


@pytest.mark.parametrize("source", ["array_iter", "users_iter", "adapter"])
def test_size_and_work_of_resuming_dont_grow_with_the_epochs(tmp_path, source, monkeypatch):
    found, resets = [], []
    for kind in mx.io.NDArrayIter, Generated:
        monkeypatch.setattr(kind, "reset", lambda it, old=kind.reset: resets.append(old(it)))
    for epochs in 2, 8:
        run(tmp_path, source, rows=8, num_epoch=epochs)
        size = (max(tmp_path.glob("checkpoint-*")) / "workers.pickle").stat().st_size
        resets.clear()
        run(tmp_path, source, rows=8, num_epoch=epochs + 1)
        found.append((size, len(resets)))
    assert found[1][0] < found[0][0] + 100 and found[1][1] == found[0][1]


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
