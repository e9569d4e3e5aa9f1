"""MXNet's GPU build loads on NVIDIA's real wheels and a stub of the driver: `.ci/run nvidia`.

It needs the cu117 extra, and a machine with neither NVIDIA's driver nor CUDA 11.
"""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

PACKAGES = Path(sysconfig.get_path("platlib"))
TRAIN = Path(__file__).parents[3] / ".ci" / "train.py"
LOADED = """
import ctypes, mxbridge, mxnet as mx
assert mx.runtime.Features().is_enabled("CUDNN")
# cuDNN and NVRTC open further libraries by name, at their first use.
cudnn, nvrtc = ctypes.CDLL("libcudnn.so.8"), ctypes.CDLL("libnvrtc.so.11.2")
for part in "OpsInfer", "OpsTrain", "CnnInfer", "CnnTrain", "AdvInfer", "AdvTrain":
    assert getattr(cudnn, f"cudnn{part}VersionCheck")() == 0
program = ctypes.c_void_p()
nvrtc.nvrtcCreateProgram(ctypes.byref(program), b"__global__ void f() {}", None, 0, None, None)
assert nvrtc.nvrtcCompileProgram(program, 0, None) == 0
print(open("/proc/self/maps").read())
"""


def python(*args, libraries=""):
    env = {**os.environ, "LD_LIBRARY_PATH": str(libraries), "LD_BIND_NOW": "1"}
    return subprocess.run([sys.executable, *args], env=env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """A folder with a libcuda.so.1 whose functions all answer that there is no GPU."""
    users = [PACKAGES / "mxnet/libmxnet.so", *PACKAGES.glob("nvidia/cudnn/lib/*.so.8")]
    symbols = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *users], text=True)
    names = set(re.findall(r" (cu[A-Z]\w+)$", symbols, re.MULTILINE))
    source = "".join(f"int {name}(void) {{ return 100; }}\n" for name in names)
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    command = ["gcc", "-shared", "-fPIC", "-o", library, "-x", "c", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    return library.parent


def test_mxnet_does_not_load_unaided(driver):
    assert "cannot open shared object file" in python("-c", "import mxnet", libraries=driver).stderr


def test_every_symbol_resolves_and_every_library_comes_from_a_wheel(driver):
    done = python("-c", LOADED, libraries=driver)
    assert done.returncode == 0, done.stderr
    loaded = set(re.findall(r"\S+/lib(?:cu(?!da\.)|nv|nccl)\S+", done.stdout))
    assert len(loaded) >= 18
    assert all(PACKAGES / "nvidia" in Path(path).parents for path in loaded), loaded


def test_the_gpu_build_then_trains_on_the_cpu(driver):
    done = python(TRAIN, libraries=driver)
    assert done.returncode == 0, done.stderr


def test_the_report_tells_a_missing_driver_from_a_missing_gpu(driver):
    without = python("-m", "mxbridge").stdout
    assert "can't find libcuda.so.1. NVIDIA's driver is missing" in without
    assert "pip install" not in without
    assert "finds no GPU" in python("-m", "mxbridge", libraries=driver).stdout


def test_the_report_names_missing_libraries_and_its_command_gets_them(driver):
    pip = [sys.executable, "-m", "pip"]
    subprocess.run([*pip, "uninstall", "-y", "nvidia-nvtx-cu11", "nvidia-cuda-runtime-cu11"])
    report = python("-m", "mxbridge", libraries=driver).stdout
    assert "can't find libcudart.so.11.0, libnvToolsExt.so.1." in report
    assert "driver" not in report
    subprocess.run(re.search(".* -m pip install .*", report)[0], shell=True, check=True)
    assert python("-c", LOADED, libraries=driver).returncode == 0
