import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
FASHION = Path("/usr/share/datasets/fashion-mnist")
needs_fashion = pytest.mark.skipif(
    not FASHION.exists() and "CI" not in os.environ, reason="needs dataset-fashion-mnist"
)


def run(name, *args):
    return subprocess.run([sys.executable, EXAMPLES / name, *args], capture_output=True, text=True)


def accuracies(done):
    assert done.returncode == 0, done.stderr
    return [float(number) for number in re.findall(r"accuracy ([\d.]+)%", done.stdout)]


@pytest.mark.slow
def test_digits_train_in_both_directions():
    module, gluon = accuracies(run("digits.py"))
    assert min(module, gluon) > 95


@pytest.mark.slow
@needs_fashion
def test_fashion_mnist_reaches_85_percent():
    (accuracy,) = accuracies(run("fashion_mnist.py", "--epochs", "2"))
    assert accuracy >= 85


@pytest.mark.slow
def test_fashion_mnist_says_where_to_get_its_data(tmp_path):
    assert "apt-get install dataset-fashion-mnist" in run("fashion_mnist.py", tmp_path).stderr


@pytest.mark.slow
@needs_fashion
def test_the_resnet_has_stocks_loss_in_stages():
    done = run("resnet.py", "--steps", "3")
    stock, ours = map(float, re.findall(r"loss ([\d.]+)", done.stdout))
    assert ours == pytest.approx(stock, rel=1e-3) and " stages" in done.stderr


@pytest.mark.slow
def test_the_detector_learns_in_a_tenth_of_the_memory():
    done = run("detector.py")
    assert accuracies(done)[0] > 85
    whole, limit = map(int, re.search(r"need (\d+) MiB. The limit is (\d+)", done.stdout).groups())
    assert whole >= 10 * limit


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's ulimit")
def test_an_unedited_script_fails_under_a_cap_and_trains_with_the_launchers_flag():
    def capped(*flags):
        launch = [sys.executable, "-m", "mxbridge", *flags, EXAMPLES / "unedited.py"]
        # Each thread takes address space, and their number follows the machine's cores.
        env = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        command = ["sh", "-c", 'ulimit -v 2000000 && exec "$@"', "sh", *launch]
        return subprocess.run(command, capture_output=True, text=True, env=env)

    assert "Failed to allocate" in capped().stderr
    assert accuracies(capped("--memory-limit", "auto"))[0] > 90
