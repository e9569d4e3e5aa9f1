"""Calls one function in a fresh process on simulated GPUs."""

from __future__ import annotations

import importlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable, Mapping

from . import driver


class JobFailed(Exception):
    """The process raised or crashed. The message holds all that it printed."""


def call(
    function: Callable[..., Any],
    /,
    *args: Any,
    settings: Mapping[str, object] | None = None,
    env: Mapping[str, str] | None = None,
    **kwargs: Any,
) -> Any:
    """Returns ``function(*args, **kwargs)``, whose arguments and result travel as JSON.

    The function stands at the top level of an importable module. ``settings`` and ``env`` are
    those of :func:`driver.run`.
    """
    request = json.dumps([function.__module__, function.__name__, args, kwargs])
    with tempfile.TemporaryDirectory() as folder:
        # The output goes to a file, because a pipe would wait for the job's own children.
        result, log = Path(folder, "result.json"), Path(folder, "log")
        command = ["-u", "-X", "faulthandler", "-m", "simulator.job", request, str(result)]
        with log.open("wb") as sink:
            done = driver.run(command, settings, env, stdout=sink, stderr=subprocess.STDOUT)
        output = log.read_text(errors="replace")
        if done.returncode or not result.exists():
            raise JobFailed(f"{function.__name__} ended with status {done.returncode}:\n{output}")
        print(output, end="")
        return json.loads(result.read_text())


def _answer(request: str, result: str) -> None:
    importlib.import_module("mxbridge")  # It makes MXNet importable beside any NumPy.
    module, name, args, kwargs = json.loads(request)
    function = getattr(importlib.import_module(module), name)
    Path(result).write_text(json.dumps(function(*args, **kwargs)))


if __name__ == "__main__":
    _answer(*sys.argv[1:])
