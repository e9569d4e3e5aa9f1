"""The shared libraries that MXNet needs: loads NVIDIA's wheels, and explains what is missing."""

from __future__ import annotations

import ctypes
import re
import subprocess
import sys
from pathlib import Path

# The libraries of each CUDA 11 wheel, in the order of their dependencies. Wheels of CUDA 12 share
# these folders, so the names have their versions. cuDNN comes last, where the advice adds '<9'.
_WHEELS = {
    "cuda_runtime": ["libcudart.so.11.0"],
    "cublas": ["libcublasLt.so.11", "libcublas.so.11"],
    "cufft": ["libcufft.so.10"],
    "curand": ["libcurand.so.10"],
    "cusolver": ["libcusolver.so.11"],
    "cusparse": ["libcusparse.so.11"],
    "cuda_nvrtc": ["libnvrtc-builtins.so.11.*", "libnvrtc.so.11.2"],
    "nvtx": ["libnvToolsExt.so.1"],
    "nccl": ["libnccl.so.2"],
    "cudnn": ["libcudnn_ops_*.so.8", "libcudnn_cnn_*.so.8", "libcudnn_adv_*.so.8", "libcudnn.so.8"],
}
_ARM_CURE = """\
The Arm build asks for Arm Performance Libraries, but standard ones serve. On Debian or Ubuntu:
    apt-get install liblapacke libopenblas0 libgomp1
    mkdir -p ~/armpl && cd ~/armpl
    ln -s /usr/lib/aarch64-linux-gnu/liblapacke.so.3 libarmpl_lp64_mp.so
    ln -s /usr/lib/aarch64-linux-gnu/libopenblas.so.0 libamath.so
    ln -s /usr/lib/aarch64-linux-gnu/libm.so.6 libastring.so
    export LD_LIBRARY_PATH=~/armpl"""


def load_nvidia_wheels() -> None:
    """Load the installed wheels' libraries, which the system's loader wouldn't find."""
    for wheel, names in _WHEELS.items():
        for path in [path for name in names for path in _find(name, wheel)]:
            ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


def explain(first: str, mxnet_folder: str) -> str:
    """Name each missing library with the way to get it. The loader names only the first."""
    ldd = subprocess.run(["ldd", f"{mxnet_folder}/libmxnet.so"], capture_output=True, text=True)
    absent = [name for name in re.findall(r"(\S+) => not found", ldd.stdout) if not _find(name)]
    cures: dict[str, list[str]] = {}
    for name in dict.fromkeys([first, *absent]):
        cures.setdefault(_cure(name), []).append(name)
    return "\n".join(f"MXNet can't find {', '.join(cures[cure])}. {cure}" for cure in cures)


def _cure(library: str) -> str:
    if library.startswith(("libcuda.", "libnvidia-")):
        return (
            "NVIDIA's driver is missing, and pip can't install it. Install it so that nvidia-smi "
            "works (docker run --gpus all). Without a GPU, replace this build by the CPU build."
        )
    if any(library in names for names in _WHEELS.values()):
        wheels = " ".join(f"nvidia-{wheel.replace('_', '-')}-cu11" for wheel in _WHEELS)
        return f"Install NVIDIA's wheels:\n    {sys.executable} -m pip install {wheels}'<9'"
    if library.startswith(("libcu", "libnv")):
        return "Add the CUDA version in the build's name to LD_LIBRARY_PATH, or use mxnet-cu117."
    if library.startswith(("libgomp", "libopenblas", "libquadmath", "libz.")):
        package = library.replace("libz.so.1", "zlib1g").replace(".so.", "")
        return f"On Debian or Ubuntu:\n    apt-get install {package}"
    if library.startswith(("libarmpl", "libamath", "libastring")):
        return _ARM_CURE
    return f"Install the package that `apt-file search {library}` names."


def _find(name: str, wheel: str = "*") -> list[Path]:
    found = (sorted(Path(folder, "nvidia").glob(f"{wheel}/lib/{name}")) for folder in sys.path)
    return next(filter(None, found), [])
