"""Starts processes on simulated GPUs, and from inside one, reads what the driver has seen.

MXNet works asynchronously, so call ``mx.nd.waitall()`` before a reading.
"""

from __future__ import annotations

import ctypes
import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

from . import build

SETTINGS = (
    "capability",
    "code_mib",
    "context_mib",
    "count",
    "log",
    "mib",
    "page_mib",
    "rnn_ratio",
    "workspace_ratio",
    "workspace_rows",
)

_PREFIX = "SIMULATED_GPU_"
_MIB = 2**20
# tests/simulated_gpu, tests and the project's root.
_IMPORT_FOLDERS = list(Path(__file__).resolve().parents)[1:4]


class Counts(NamedTuple):
    """What this process has asked of the driver since it started, on all GPUs together."""

    mallocs: int
    frees: int
    bytes_to_device: int
    bytes_to_host: int
    bytes_between_devices: int

    def since(self, earlier: Counts) -> Counts:
        return Counts(*(now - then for now, then in zip(self, earlier)))


def run(
    arguments: Sequence[str | Path],
    settings: Mapping[str, object] | None = None,
    env: Mapping[str, str] | None = None,
    **options: Any,
) -> subprocess.CompletedProcess:
    """Runs ``python ARGUMENTS`` on a new set of GPUs, which the process shares with its children.

    ``settings`` has keys from ``SETTINGS``, and the caller's own settings are not inherited.
    ``env`` adds environment variables. The other options go to ``subprocess.run``.
    """
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_PREFIX)}
    variables.update(env or {})
    for name, value in (settings or {}).items():
        if name not in SETTINGS:
            raise ValueError(f"There is no setting {name!r}. Choose from {', '.join(SETTINGS)}.")
        variables[_PREFIX + name.upper()] = str(value)

    _prepend(variables, "LD_LIBRARY_PATH", build.library_folders())
    _prepend(variables, "PYTHONPATH", _IMPORT_FOLDERS)
    variables.setdefault("MXNET_USE_OPERATOR_TUNING", "0")  # Timing CPU kernels slows each import.
    with tempfile.NamedTemporaryFile(prefix="simulated-gpu-") as ledger:
        variables[_PREFIX + "LEDGER"] = ledger.name
        return subprocess.run([sys.executable, *arguments], env=variables, **options)


def used(*, this_process: bool = False) -> list[float]:
    """Returns the MiB taken on each GPU by the run's processes: contexts, but no cuDNN code."""
    return _mib_on_each_gpu("gpu_own_used" if this_process else "gpu_used")


def peaks(*, this_process: bool = False) -> list[float]:
    """Returns the most that :func:`used` has been on each GPU."""
    return _mib_on_each_gpu("gpu_own_peak" if this_process else "gpu_peak")


def reset_peaks() -> None:
    """Lowers the run's peaks, and this process's own, to what is in use now."""
    _core().gpu_reset_peaks()


def opened() -> list[int]:
    """Returns the GPUs on which this process has a CUDA context."""
    return [gpu for gpu in _gpus() if _core().gpu_is_open(gpu)]


def counts() -> Counts:
    """Returns this process's calls and copies. A ``cudaMalloc`` that fails counts too."""
    fields = ctypes.c_size_t * len(Counts._fields)
    return Counts(*fields.in_dll(_core(), "gpu_counts"))


def _prepend(variables: dict[str, str], name: str, folders: Sequence[Path]) -> None:
    entries = [*map(str, folders), variables.get(name)]
    variables[name] = os.pathsep.join(filter(None, entries))


@functools.lru_cache(maxsize=None)
def _core() -> ctypes.CDLL:
    if _PREFIX + "LEDGER" not in os.environ:
        raise RuntimeError("This process has no simulated GPUs. Start it with `make simulate`.")
    return ctypes.CDLL(build.CORE)


def _gpus() -> range:
    count = ctypes.c_int()
    _core().cudaGetDeviceCount(ctypes.byref(count))
    return range(count.value)


def _mib_on_each_gpu(function_name: str) -> list[float]:
    read = _core()[function_name]
    read.restype = ctypes.c_size_t
    return [read(gpu) / _MIB for gpu in _gpus()]
