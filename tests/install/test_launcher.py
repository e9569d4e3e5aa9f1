"""``python -m mxbridge`` runs old scripts unchanged, and describes an environment."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mxbridge
from mxbridge.install import report

# isort: split
import mxnet as mx

LEGACY = """
import numpy as np
import mxnet as mx

x = np.random.RandomState(0).randn(200, 4).astype(np.float)
y = (x[:, 0] > 0).astype(np.int)
assert np.asfarray([np.math.floor(1.5)]).tolist() == [1.0]
image = mx.sym.reshape(mx.sym.var("data"), shape=(-1, np.prod([2, 2])))
scores = mx.sym.FullyConnected(image, num_hidden=2)
module = mx.mod.Module(mx.sym.SoftmaxOutput(scores, name="softmax"))
batches = mx.io.NDArrayIter(x, y, 20)
module.fit(batches, num_epoch=5, optimizer_params={"learning_rate": np.float_(0.5)})
print(module.score(batches, "acc")[0][1])
"""
INTROSPECTIVE = """
import json, sys
loaded = [name for name in ("numpy", "mxnet") if name in sys.modules]
import sibling
from mxbridge import recompute
print(json.dumps([__name__, sys.argv, loaded, sibling.ANSWER, recompute.__name__]))
sys.exit(7)
"""
# The server can only unpickle this optimizer if it finds the script's folder.
OPTIMIZER = """
import mxnet as mx
import numpy as np

class Doubling(mx.optimizer.Optimizer):
    def update(self, index, weight, grad, state):
        weight += 2 * grad.reshape(tuple(np.array(weight.shape)))
"""
NODE = """
import os, sys
os.environ["DMLC_ROLE"] = sys.argv[1]
import mxnet as mx
from doubling import Doubling

store = mx.kv.create("dist_sync")
store.set_optimizer(Doubling())
store.init(0, mx.nd.zeros(2))
store.push(0, mx.nd.ones(2) * (1 + store.rank))
result = mx.nd.zeros(2)
store.pull(0, result)
print(result.asnumpy().tolist())
"""


def launch(*args, flags=(), path=(), **options):
    folders = [*path, Path(mxbridge.__file__).parent.parent]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders)), **options.pop("env", {})}
    command = [sys.executable, *flags, "-m", "mxbridge", *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=env, text=True, **pipes, **options)


def run(*args, **options):
    """The exit status, the output and the errors."""
    with launch(*args, **options) as process:
        output, errors = process.communicate()
    return process.returncode, output, errors


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


def test_a_legacy_script_trains_unchanged(tmp_path):
    status, output, errors = run(write(tmp_path / "old.py", LEGACY))
    assert status == 0, errors
    assert float(output) > 0.9


def test_a_script_starts_and_ends_as_under_python_itself(tmp_path):
    write(tmp_path / "sibling.py", "ANSWER = 42")
    script = write(tmp_path / "main.py", INTROSPECTIVE)
    status, output, errors = run(script, "--help", "two words")
    assert status == 7, errors
    assert json.loads(output) == [
        "__main__",
        [str(script), "--help", "two words"],
        [],
        42,
        "recompute",
    ]


def test_another_package_run_with_dash_m_gets_all_of_mxbridge(tmp_path):
    write(tmp_path / "app" / "__init__.py", "from mxbridge import recompute")
    write(tmp_path / "app" / "__main__.py", "import app; print(app.recompute.__name__)")
    output = subprocess.check_output([sys.executable, "-m", "app"], cwd=tmp_path, text=True)
    assert output == "recompute\n"


@pytest.mark.slow
def test_dist_sync_servers_run_under_the_launcher(tmp_path):
    write(tmp_path / "doubling.py", OPTIMIZER)
    script = write(tmp_path / "node.py", NODE)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(port),
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_INTERFACE": "lo",
        "DMLC_NUM_SERVER": "1",
        "DMLC_NUM_WORKER": "2",
    }
    with contextlib.ExitStack() as cleanup:
        nodes = []
        for role in ("worker", "worker", "server", "scheduler"):
            nodes.append(cleanup.enter_context(launch(script, role, env=env)))
            cleanup.callback(nodes[-1].kill)
        results = [node.communicate(timeout=120) for node in nodes]
    assert [node.returncode for node in nodes] == [0] * 4, results
    assert [output for output, _ in results] == ["[6.0, 6.0]\n", "[6.0, 6.0]\n", "", ""]


def test_a_missing_script_gets_the_usage(tmp_path):
    status, _, errors = run(tmp_path / "absent.py")
    assert status == 1
    assert "no script named" in errors
    assert "usage: python -m mxbridge" in errors


def test_the_report_gives_versions_devices_and_shared_memory_even_on_a_server():
    _, output, errors = run(env={"DMLC_ROLE": "server"})
    rows = {line[:15].strip(): line[15:] for line in output.splitlines()}
    assert rows["NumPy"] == np.__version__, errors
    assert rows["MXNet"].startswith(mx.__version__)
    assert rows["CPU cores"] == str(os.cpu_count())
    assert rows["GPUs"].count("gpu(") == mx.context.num_gpus()
    assert f"of {shutil.disk_usage('/dev/shm').total / 2**30:.1f} GiB" in rows["Shared memory"]


def test_the_launcher_says_how_to_install_a_missing_mxnet(tmp_path):
    status, _, errors = run(write(tmp_path / "old.py", LEGACY), flags=["-S"])
    assert (status, "mxnet==1.9.1" in errors, "Traceback" in errors) == (1, True, False)


def test_the_report_says_how_to_install_a_missing_mxnet(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    done = subprocess.run(
        [tmp_path / "bare" / "bin" / "python", "-m", "mxbridge"],
        cwd=Path(mxbridge.__file__).parent.parent,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "Problem: mxbridge needs MXNet, which is not installed" in done.stdout


def test_the_report_survives_a_crashing_mxnet_and_names_two_builds(tmp_path):
    write(tmp_path / "mxnet" / "__init__.py", "import os; os.kill(os.getpid(), 9)")
    for name in ("mxnet_cu112", "mxnet_cu117", "mxnet_model_server"):
        metadata = f"Name: {name.replace('_', '-')}\nVersion: 1.9.1\n"
        write(tmp_path / f"{name}-1.9.1.dist-info" / "METADATA", metadata)
    status, output, _ = run(path=[tmp_path])
    assert status == 1
    assert "killed Python with signal 9" in output
    assert "mxnet-cu112 and mxnet-cu117 are installed together" in output
    assert "model-server" not in output


def test_the_report_warns_of_a_containers_small_shared_memory(monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: (64 << 20, 0, 64 << 20))
    assert report.main() == 1
    assert "only 64 MiB free. Enlarge it (docker run --shm-size" in capsys.readouterr().out


def test_a_script_stays_main_and_finds_itself_to_the_end(tmp_path):
    (tmp_path / "late.py").write_text(
        "import atexit, os, pickle\n"
        "class Saved: pass\n"
        "os.chdir('/')\n"
        "atexit.register(lambda: print(os.path.exists(__file__), len(pickle.dumps(Saved())) > 0))\n"
    )
    command = [sys.executable, "-m", "mxbridge", "late.py"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "True True\n"


SWAPPED = """
import collections, json, time
import numpy as np
import mxnet as mx
from mxnet.contrib.svrg_optimization.svrg_module import SVRGModule
from mxnet.module import BucketingModule
from mxnet.module.module import Module

calls, rows = [], set()

class Noted(mx.io.NDArrayIter):
    def reset(self):
        calls.append("reset")
        super().reset()

    def next(self):
        calls.append("next")
        return super().next()

class Mine(Module):
    def __init__(self, symbol):
        super(Mine, self).__init__(symbol, context=[mx.cpu(0), mx.cpu(1)])

    def update(self):
        step = getattr(self._exec_group, "_step", None)
        rows.add(step.layout.slices[0].rows if step else self._exec_group.slices[0].stop)
        super().update()

scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=3, name="fc")
net = mx.sym.SoftmaxOutput(scores, name="softmax", normalization="batch")
source = Noted(np.random.RandomState(0).randn(24, 4), np.arange(24) % 3, 8)
module = Mine(net)
module.fit(source, source, num_epoch=2, initializer=mx.init.Zero())
module.save_checkpoint("net", 1)
assert type(Mine.load("net", 1)) is mx.mod.Module is mx.module.Module is Module
assert isinstance({}, collections.Mapping) and time.clock() > 0
print(json.dumps({
    "ours": [hasattr(kind, "_new_job") for kind in (Mine, BucketingModule, SVRGModule)],
    "rows": sorted(rows),
    "calls": calls,
    "numbers": [
        *module.get_params()[0]["fc_weight"].asnumpy().ravel().tolist(),
        float(module.score(source, "ce")[0][1]),
        *module.predict(source).asnumpy().ravel().tolist(),
    ],
}))
"""


@pytest.mark.slow
def test_a_flag_gives_a_script_stocks_run_in_slices(tmp_path):
    script = write(tmp_path / "old.py", SWAPPED)
    runs = [run(*flags, script, cwd=tmp_path) for flags in ([], ["--micro-batch", "3"])]
    assert [status for status, _, _ in runs] == [0, 0], runs
    stock, ours = (json.loads(output) for _, output, _ in runs)
    assert (stock["ours"], stock["rows"]) == ([False] * 3, [4])
    assert (ours["ours"], ours["rows"]) == ([True] * 3, [3])
    assert ours["calls"] == stock["calls"]
    np.testing.assert_allclose(ours["numbers"], stock["numbers"], atol=1e-6)
    said = [[line for line in errors.splitlines() if "mxbridge" in line] for _, _, errors in runs]
    assert said == [[], ["mxbridge: each device runs its 4 rows in slices of 3"]]


PADDED = """
import mxnet as mx
import numpy as np

x = np.eye(3)[np.arange(100) % 3]
rows = mx.io.NDArrayIter(x, (x.argmax(axis=1) + (np.arange(100) < 4)) % 3, 32)
module, steps = mx.mod.Module(mx.sym.SoftmaxOutput(mx.sym.var("data"), name="softmax")), []
module.bind(rows.provide_data, rows.provide_label)
module.init_params()
accuracy = module.score(rows, "acc")[0][1]
module.score(rows, "acc", num_batch=1)
module.fit(rows, num_epoch=1, batch_end_callback=steps.append)
print(accuracy, len(steps))
"""


def test_a_flag_gives_a_script_the_classes_corrections(tmp_path):
    _, output, errors = run("--micro-batch", "8", write(tmp_path / "old.py", PADDED))
    assert output == "0.96 4\n", errors


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--memory-limit", "lots", "a.py"], "such as '6GiB'"),
        (["--micro-batch", "0", "a.py"], "positive number of rows"),
        (["--micro-batch", "2"], "name the script"),
        (["--batch-norm", "slice", "a.py"], "needs --memory-limit or --micro-batch"),
    ],
)
def test_a_bad_flag_is_refused_before_the_script_starts(flags, message):
    status, _, errors = run(*flags)
    assert status == 2
    assert message in errors


def test_a_module_runs_as_under_dash_m(tmp_path):
    (tmp_path / "toolkit").mkdir()
    write(tmp_path / "toolkit/__init__.py", "")
    write(tmp_path / "toolkit/train.py", PADDED + "import sys; print(__name__, sys.argv[1:])")
    flags = "--micro-batch", "8", "-m", "toolkit.train", "--micro-batch", "-m"
    _, output, errors = run(*flags, cwd=tmp_path)
    assert output == "0.96 4\n__main__ ['--micro-batch', '-m']\n", errors


# As toolkits have it: Module's source in a file of their own, which binds MXNet's executor group.
COPIED = """
import inspect, sys
import mxnet as mx
import numpy as np

toolkit = {"__name__": "toolkit", "__package__": "mxnet.module"}
exec(inspect.getsource(sys.modules["mxnet.module.module"]), toolkit)
hidden = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2000, name="fc1")
hidden = mx.sym.tanh(mx.sym.BatchNorm(hidden, name="bn"))
net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(hidden, num_hidden=3, name="fc2"), name="softmax")
x = np.random.RandomState(0).randn(1200, 100)
batches = mx.io.NDArrayIter(x, x[:, :3].argmax(axis=1), 600)
mx.random.seed(0)
module = toolkit["Module"](net, context=[mx.cpu(1), mx.cpu(2)])
module.fit(batches, batches, num_epoch=2)
np.save(sys.argv[1], module.predict(batches).asnumpy())
if job := getattr(module._exec_group, "job", None):
    print(type(job.account.updates.optimizer).__name__, job.account.updates.kvstore)
"""


@pytest.mark.slow
def test_a_limit_reaches_a_copy_of_module_and_plans_for_its_optimizer(tmp_path):
    script = write(tmp_path / "toolkit.py", COPIED)
    assert run(script, tmp_path / "stock")[0] == 0
    _, output, errors = run("--memory-limit", "6M", script, tmp_path / "ours")
    assert (output, "300 rows in slices of" in errors) == ("SGD local\n", True), errors
    ours, stock = (np.load(tmp_path / f"{name}.npy") for name in ("ours", "stock"))
    np.testing.assert_allclose(ours, stock, atol=1e-5)


FORKING = f"""
import multiprocessing, mxnet
child = multiprocessing.get_context("fork").Process(target=exec, args=({PADDED!r}, {{}}))
child.start()
child.join()
"""
STARTING = f"import mxnet, subprocess, sys; subprocess.run([sys.executable, '-c', {PADDED!r}])"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("pass", "ran no batch"),
        ("import mxnet; raise SystemExit", "ran no batch"),
        ("import mxnet; 1 / 0", None),
        ("import mxnet; raise SystemExit(3)", None),
        (f"import logging; logging.disable(){PADDED}", "32 rows in slices of 8"),
        (FORKING, "32 rows in slices of 8"),
        (STARTING, "don't reach other programs that it starts"),
    ],
    ids=["idle", "exit", "crash", "failure", "quiet", "fork", "program"],
)
def test_the_launcher_says_truly_whether_its_flags_had_an_effect(tmp_path, script, words):
    _, _, errors = run("--micro-batch", "8", write(tmp_path / "old.py", script))
    said = [line for line in errors.splitlines() if line.startswith("mxbridge: ")]
    assert [words in line for line in said] == [True] * bool(words), errors
