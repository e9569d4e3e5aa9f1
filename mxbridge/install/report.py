"""What ``python -m mxbridge`` says about an environment."""

from __future__ import annotations

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from importlib import metadata
from typing import Any

_SHARED_MEMORY = "/dev/shm"
_LITTLE_SHARED_MEMORY = 128 << 20  # A container gets 64 MiB unless it asks for more.
_BUILD_NAME = re.compile(r"mxnet([-_](cu\d+\w*|mkl|native))?", re.IGNORECASE)
_PROBE = """
import json, sys
try:
    from mxbridge import Module
    import mxnet as mx, mxnet.runtime
except ImportError as error:
    sys.exit(str(error))
try:
    gpus = [mx.context.gpu_memory_info(n) for n in range(mx.context.num_gpus())]
except mx.MXNetError:  # a GPU build without a working driver
    gpus = []
cuda = mx.runtime.Features().is_enabled("CUDA")
print(json.dumps({"version": mx.__version__, "path": mx.__path__[0], "cuda": cuda, "gpus": gpus}))
"""


def main() -> int:
    """Print the report, and return the exit status: 1 if it found a problem."""
    installed = {(d.metadata["Name"] or "").lower(): d.version for d in metadata.distributions()}
    builds = sorted(name for name in installed if _BUILD_NAME.fullmatch(name))
    problems: list[str] = []
    if len(builds) > 1:
        problems.append(
            f"{' and '.join(builds)} are installed together, and overwrite each other's files. "
            "Remove them all, then install one:\n"
            f"    {sys.executable} -m pip uninstall {' '.join(builds)}"
        )
    mxnet = _probe(problems)
    rows = {
        "Python": f"{platform.python_version()} on {platform.machine()} ({sys.executable})",
        "mxbridge": installed.get("mxbridge", "not installed"),
        "NumPy": installed.get("numpy", "not installed"),
        "MXNet": f"{mxnet['version']} ({mxnet['path']})" if mxnet else "does not import",
        "MXNet builds": ", ".join(f"{name} {installed[name]}" for name in builds) or "none",
        "CPU cores": str(os.cpu_count()),
        "GPUs": _gpus(mxnet, problems) if mxnet else "unknown",
        "Shared memory": _shared_memory(problems),
    }
    for label, value in rows.items():
        print(f"{label:<15}{value}")
    print("".join(f"\nProblem: {problem}\n" for problem in problems) or "\nNo problems found.")
    return int(bool(problems))


def _probe(problems: list[str]) -> dict[str, Any]:
    # Import MXNet in a child process, since a broken build can crash as it loads. Drop DMLC_ROLE,
    # since a parameter server never returns from the import.
    env = {name: value for name, value in os.environ.items() if name != "DMLC_ROLE"}
    done = subprocess.run([sys.executable, "-c", _PROBE], env=env, capture_output=True, text=True)
    if done.returncode == 0:
        return json.loads(done.stdout.splitlines()[-1])
    crash = f"Importing MXNet killed Python with signal {-done.returncode}.\n"
    problems.append(((crash if done.returncode < 0 else "") + done.stderr).strip())
    return {}


def _gpus(mxnet: dict[str, Any], problems: list[str]) -> str:
    if mxnet["cuda"] and not mxnet["gpus"]:
        problems.append(
            "This GPU build of MXNet finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    found = [f"gpu({n}) {_free_of(*memory)}" for n, memory in enumerate(mxnet["gpus"])]
    return "; ".join(found) or ("none" if mxnet["cuda"] else "none (this is a CPU build)")


def _shared_memory(problems: list[str]) -> str:
    if not os.path.isdir(_SHARED_MEMORY):
        return "unknown"
    total, _, free = shutil.disk_usage(_SHARED_MEMORY)
    if free < _LITTLE_SHARED_MEMORY:
        problems.append(
            f"Loader workers pass batches through {_SHARED_MEMORY}, which has only {free >> 20} "
            "MiB free. Enlarge it (docker run --shm-size=2g), or use num_workers=0."
        )
    return f"{_free_of(free, total)} ({_SHARED_MEMORY})"


def _free_of(free: int, total: int) -> str:
    return f"{free / 2**30:.1f} of {total / 2**30:.1f} GiB free"
