"""NVIDIA's wheels are loaded only where MXNet fails without them, and gaps are explained.

Tiny libraries with the real names stand in for 4 GB. nvidia_wheels/ tests the real ones.
"""

import configparser
import ctypes.util
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import mxbridge

ROOT = Path(__file__).parents[2]
NEEDED = {"libcudnn.so.8": "cudnn", "libcurand.so.10": "curand", "libcuda.so.1": None}

pytestmark = pytest.mark.skipif(
    any(map(ctypes.util.find_library, ["cuda", "cudnn"])), reason="CUDA is installed"
)


def build(path, *needs):
    path.parent.mkdir(parents=True, exist_ok=True)
    options = ["-shared", f"-Wl,-soname,{path.name}", "-Wl,--no-as-needed", *needs]
    subprocess.run(["gcc", *options, "-o", path, "-x", "c", os.devnull], check=True)
    return path


@pytest.fixture
def site(tmp_path):
    """A GPU build of MXNet, and in system/ all that it needs."""
    build(tmp_path / "mxnet/libmxnet.so", *(build(tmp_path / "system" / name) for name in NEEDED))
    (tmp_path / "mxnet/__init__.py").write_text("from . import base")
    (tmp_path / "mxnet/base.py").write_text(
        "import ctypes\n"
        "c_str = c_str_array = None\n"
        "ctypes.CDLL(__file__.replace('base.py', 'libmxnet.so'))"
    )
    return tmp_path


def load(site, wheels=(), without=()):
    for name in wheels:
        build(site / "nvidia" / NEEDED[name] / "lib" / name)
    for name in without:
        (site / "system" / name).unlink()
    path = os.pathsep.join([str(site), str(Path(mxbridge.__file__).parent.parent)])
    env = {**os.environ, "PYTHONPATH": path, "LD_LIBRARY_PATH": str(site / "system")}
    code = "import mxbridge, mxnet; print(open('/proc/self/maps').read())"
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    return done.stdout, done.stderr.rpartition("\nImportError: ")[2]


def test_an_installation_that_works_is_left_alone(site):
    maps, error = load(site, wheels=["libcudnn.so.8"])
    assert f"{site}/system/libcudnn.so.8" in maps, error
    assert f"{site}/nvidia" not in maps


def test_the_wheels_are_loaded_where_a_library_is_missing_but_not_those_of_a_later_cuda(site):
    build(site / "nvidia/cu13/lib/libcurand.so.10")
    maps, error = load(site, ["libcudnn.so.8", "libcurand.so.10"], without=["libcudnn.so.8"])
    assert f"{site}/nvidia/cudnn/lib/libcudnn.so.8" in maps, error
    assert f"{site}/nvidia/curand/lib/libcurand.so.10" in maps
    assert "/cu13/" not in maps


def test_a_missing_driver_is_not_blamed_on_the_wheels(site):
    _, error = load(site, ["libcudnn.so.8"], without=["libcudnn.so.8", "libcuda.so.1"])
    assert error.startswith("MXNet can't find libcuda.so.1. NVIDIA's driver is missing")
    assert "libcudnn" not in error and "pip install" not in error


def test_all_that_is_missing_is_named_at_once_with_the_wheels_of_the_extra(site):
    _, error = load(site, without=NEEDED)
    libraries, command, driver = error.splitlines()
    assert libraries.startswith("MXNet can't find libcudnn.so.8")
    assert driver.startswith("MXNet can't find libcuda.so.1. NVIDIA's driver")
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    wheels = [name for name in setup["options.extras_require"]["cu117"].split() if "nvidia" in name]
    assert shlex.split(command) == [sys.executable, "-m", "pip", "install", *wheels]
