"""``python -m mxbridge --checkpoint`` makes an unedited script resumable."""

import json
import os
import signal
import subprocess
import sys

import pytest

# Buckets and Dropout on three devices. In slices, BatchNorm and the softmax over rows make stages.
SCRIPT = """
import json, os, random, signal, sys
import mxnet as mx
import numpy as np

def symbol(width):
    S = mx.sym
    words = S.Embedding(S.var("data"), input_dim=9, output_dim=4, name="embed")
    net = S.Dropout(S.BatchNorm(S.mean(words, axis=1), fix_gamma=False, name="bn"), p=0.3)
    net = S.FullyConnected(net, num_hidden=5, name="fc1")
    net = S.Dropout(S.tanh(net + S.softmax(net, axis=0)), p=0.2)
    scores = S.FullyConnected(net, num_hidden=9, name="fc2")
    first = S.var("softmax_label").slice_axis(1, 0, 1).reshape((-1,))
    return S.SoftmaxOutput(scores, first, name="softmax"), ["data"], ["softmax_label"]

def watch(param):
    places.append([fit, param.epoch, param.nbatch])
    if places[-1] == stop[:3]:
        os.kill(os.getpid(), stop[3])

os.chdir("/")
for generator in random, np.random, mx.random:
    generator.seed(1)
sentences = [random.choices(range(1, 9), k=width) for width in [2, 3, 5, 6] * 15]
data = mx.rnn.BucketSentenceIter(sentences, 15, [3, 6], invalid_label=0)
module = mx.mod.BucketingModule(symbol, 6, context=[mx.cpu(i) for i in range(3)])
stop, places, weights = json.loads(sys.argv[1]), [], []
for fit in 1, 2:
    module.fit(data, eval_metric="loss", optimizer="adam", num_epoch=2, batch_end_callback=watch)
    weights.append({n: a.asnumpy().tolist() for own in module.get_params() for n, a in own.items()})
print(json.dumps([places, weights]))
"""


def launch(folder, code, *flags, stop=()):
    (folder / "train.py").write_text(code)
    command = [sys.executable, "-m", "mxbridge", *flags, "train.py", json.dumps(stop)]
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.slow
def test_buckets_stages_and_dropout_on_three_devices_survive_kills(tmp_path):
    def job(name, *stop):
        flags = "--checkpoint", name, "--memory-limit", "64M", "--micro-batch", "2"
        return launch(tmp_path, SCRIPT, *flags, stop=stop)

    for stop in (1, 1, 2, signal.SIGKILL), (2, 0, 0, signal.SIGTERM), (2, 1, 0, signal.SIGTERM):
        assert (done := job("broken", *stop)).returncode == -stop[3], done.stderr
    resumed, unbroken = job("broken"), job("unbroken")
    assert "in slices of 2, in " in resumed.stderr and " stages" in resumed.stderr
    assert f"Resuming from {tmp_path / 'broken' / 'fit-2'}" in resumed.stderr
    places, weights = json.loads(resumed.stdout.splitlines()[-1])
    all_places, expected = json.loads(unbroken.stdout.splitlines()[-1])
    assert places == all_places[-3:] and weights == expected and weights[0] != weights[1]


@pytest.mark.slow
def test_the_flag_alone_saves_and_leaves_gluon_as_it_is(tmp_path):
    code = SCRIPT + "assert mx.gluon.Block.__call__.__code__.co_filename.endswith('block.py')"
    done = launch(tmp_path, code, "--checkpoint", "job")
    assert done.returncode == 0 and "mxbridge: " not in done.stderr, done.stderr
    assert sorted(path.name for path in (tmp_path / "job").iterdir()) == ["fit-1", "fit-2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, status, message",
    [
        ("job", 0, "saved nothing, since the script called no Module's fit"),
        ("store://bucket/job", 1, "a path on this machine"),
        ("", 2, "needs the path of a folder"),
    ],
)
def test_a_flag_that_cant_save_says_so(tmp_path, name, status, message):
    done = launch(tmp_path, "import mxnet", "--checkpoint", name)
    assert done.returncode == status and message in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]
