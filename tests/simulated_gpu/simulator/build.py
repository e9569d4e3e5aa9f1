"""Builds a stand-in for each NVIDIA library that MXNet's GPU build links to, except NVRTC.

All of ``src/`` becomes one library. Each stand-in depends on that one, and itself defines only the
remaining functions that MXNet imports, which report success and do nothing.
"""

from __future__ import annotations

import hashlib
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

CORE = "libsimulated_gpu.so"

_SOURCES = Path(__file__).parent / "src"
_PACKAGES = Path(sysconfig.get_path("platlib"))
_MXNET = _PACKAGES / "mxnet/libmxnet.so"
_NVRTC = _PACKAGES / "nvidia/cuda_nvrtc/lib"
_NVIDIA_LIBRARY = re.compile(r"\[(lib(?:cu|nccl|nvToolsExt)[\w.]*)\]")
_NVIDIA_FUNCTION = re.compile(r"_*cu|nccl|nvtx")
_WARNINGS = ["-Wall", "-Wextra", "-Wno-unused-parameter"]


def library_folders() -> list[Path]:
    """Returns the folders for ``LD_LIBRARY_PATH``, after building what is missing or outdated."""
    if not (_MXNET.exists() and _NVRTC.exists()):
        raise RuntimeError(
            f"The simulator needs mxnet-cu117 and NVRTC, which {sys.executable} lacks. "
            "`make simulate` and `make test-simulated-gpu` install them."
        )
    recipe = b"".join(path.read_bytes() for path in [Path(__file__), *sorted(_SOURCES.iterdir())])
    folder = Path(sys.prefix, "simulated-gpu", hashlib.sha256(recipe).hexdigest()[:16])
    if not (folder / CORE).exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _build(Path(scratch))
            # Another process may be building too, so each file appears whole, and the core last.
            for library in sorted(Path(scratch).iterdir(), key=lambda path: path.name == CORE):
                library.replace(folder / library.name)
    return [folder, _NVRTC]


def _build(folder: Path) -> None:
    core = folder / CORE
    _compile(core, "-O1", "-D_GNU_SOURCE", "-pthread", *_WARNINGS, *_SOURCES.glob("*.c"))
    implemented = set(_symbols(core, "--defined-only"))

    libraries = _NVIDIA_LIBRARY.findall(_output("readelf", "--dynamic", _MXNET))
    stubs = dict.fromkeys(libraries, "")
    for symbol in _symbols(_MXNET, "--undefined-only"):
        # NVIDIA names a symbol's version after its library. One without a version can be in any.
        name, _, library = symbol.partition("@")
        if _NVIDIA_FUNCTION.match(name) and name not in implemented:
            stubs[library or "libcuda.so.1"] += f"int {name}(void) {{ return 0; }}\n"

    for library, source in stubs.items():
        options = ["-Wl,--default-symver", "-Wl,--no-as-needed", str(core)]
        _compile(folder / library, *options, "-x", "c", "-", source=source)


def _compile(library: Path, *arguments: str | Path, source: str = "") -> None:
    shared = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    _output("gcc", *shared, "-o", library, *arguments, source=source)


def _symbols(library: Path, kind: str) -> list[str]:
    return [line.split()[-1] for line in _output("nm", "--dynamic", kind, library).splitlines()]


def _output(*command: str | Path, source: str = "") -> str:
    done = subprocess.run(command, input=source, stdout=subprocess.PIPE, text=True, check=True)
    return done.stdout
