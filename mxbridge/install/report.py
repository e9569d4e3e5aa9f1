"""What ``python -m mxbridge`` says about an environment."""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
import sys
from importlib import import_module, metadata

from .repairs import import_mxnet

_LITTLE_SHARED_MEMORY = 128 << 20  # A container gets 64 MiB unless it asks for more.
_BUILD_NAME = re.compile(r"mxnet([-_](cu\d+\w*|mkl|native))?", re.IGNORECASE)


def main() -> int:
    """Print the report, and return the exit status: 1 if it found a problem."""
    installed = {(d.metadata["Name"] or "").lower(): d.version for d in metadata.distributions()}
    builds = sorted(name for name in installed if _BUILD_NAME.fullmatch(name))
    problems: list[str] = []
    _row("Python", f"{platform.python_version()} on {platform.machine()} ({sys.executable})")
    _row("mxbridge", installed.get("mxbridge", "not installed"))
    _row("NumPy", installed.get("numpy", "not installed"))
    _row("MXNet builds", ", ".join(f"{name} {installed[name]}" for name in builds) or "none")
    if len(builds) > 1:
        problems.append(
            f"{' and '.join(builds)} are installed together, and overwrite each other's files. "
            "Remove them all, then install one:\n"
            f"    {sys.executable} -m pip uninstall {' '.join(builds)}"
        )
    # Import MXNet in a child process, since a broken build can crash as it loads. Drop DMLC_ROLE,
    # since a parameter server never returns from the import.
    env = {name: value for name, value in os.environ.items() if name != "DMLC_ROLE"}
    done = subprocess.run([sys.executable, "-m", __name__], env=env, capture_output=True, text=True)
    print(done.stdout.strip() or "MXNet          does not import")
    if done.returncode:
        crash = f"Importing MXNet killed Python with signal {-done.returncode}.\n"
        problems.append(((crash if done.returncode < 0 else "") + done.stderr).strip())
    _row("CPU cores", os.cpu_count())
    if os.path.isdir("/dev/shm"):
        total, _, free = shutil.disk_usage("/dev/shm")
        _row("Shared memory", f"{_free_of(free, total)} (/dev/shm)")
        if free < _LITTLE_SHARED_MEMORY:
            problems.append(
                f"Gluon's workers pass batches through /dev/shm, which has only {free >> 20} MiB "
                "free. Enlarge it (docker run --shm-size=2g), or wrap the loader in an adapter."
            )
    print("".join(f"\nProblem: {problem}\n" for problem in problems) or "\nNo problems found.")
    return int(bool(problems))


def _describe_mxnet() -> str | None:
    """Print the rows that need MXNet itself, and return the problem if there is one."""
    try:
        import_mxnet()
    except ImportError as error:
        return str(error)
    mx = import_module("mxnet")
    _row("MXNet", f"{mx.__version__} ({mx.__path__[0]})")
    try:
        gpus = [mx.context.gpu_memory_info(n) for n in range(mx.context.num_gpus())]
    except mx.MXNetError:  # A GPU build without a working driver.
        gpus = []
    if not gpus and import_module("mxnet.runtime").Features().is_enabled("CUDA"):
        return "This GPU build of MXNet finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    found = [f"gpu({n}) {_free_of(*memory)}" for n, memory in enumerate(gpus)]
    _row("GPUs", "; ".join(found) or "none (this is a CPU build)")
    return None


def _row(label: str, value: object) -> None:
    print(f"{label:<15}{value}")


def _free_of(free: int, total: int) -> str:
    return f"{free / 2**30:.1f} of {total / 2**30:.1f} GiB free"


if __name__ == "__main__":
    sys.exit(_describe_mxnet())
