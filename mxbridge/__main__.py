"""``python -m mxbridge``: the launcher of old scripts, and the report on an installation."""

from __future__ import annotations

import argparse
import atexit
import logging
import mmap
import os
import runpy
import sys
import types
from typing import Any

from .install import repairs, report
from .memory.sizes import parse_size


def _launch(command: list[str], as_module: bool, keywords: dict[str, Any], folder: Any) -> None:
    try:
        repairs.require_mxnet()
    except ImportError as error:
        sys.exit(str(error))
    repairs.restore_old_names()
    # Forked children share this byte.
    planned, pid = mmap.mmap(-1, 1), os.getpid()

    def say(message: str, *values: object) -> None:
        planned[0] = 1
        print("mxbridge:", message % values if values else message, file=sys.stderr)

    def after_success() -> None:
        reach = "The flags don't reach other programs that it starts."
        if os.getpid() == pid and keywords and not planned[0]:
            say(f"the script ran no batch through a Module or a HybridBlock. {reach}")
        if os.getpid() == pid and folder and not os.path.isdir(os.path.join(folder, "fit-1")):
            say("--checkpoint saved nothing, since the script called no Module's fit.")

    def swap(_: types.ModuleType) -> None:
        from .training.checkpoint.saver import save_every_fit
        from .training.swap import swap

        # A handler would fall silent in a script that disables other loggers.
        vars(logging.getLogger("mxbridge"))["info"] = say
        swap(**keywords)
        if folder:
            save_every_fit(folder)

    if keywords or folder:
        # Not now: MXNet reads the environment as it loads, and the script may still set that.
        repairs.after_import("mxnet", swap)
    try:
        _run(command, as_module)
    except SystemExit as ending:
        if not ending.code:
            atexit.register(after_success)
        raise
    atexit.register(after_success)


def _run(command: list[str], as_module: bool) -> None:
    """As ``python`` itself would."""
    sys.argv, name = command, command[0]
    # runpy's public functions would put this module back while the script's threads still run.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if as_module:
        runpy._run_module_as_main(name)  # type: ignore[attr-defined]
        return
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = os.path.dirname(os.path.realpath(name))
    main.__file__ = os.path.abspath(name)
    with open(name, "rb") as file:
        code = compile(file.read(), main.__file__, "exec", dont_inherit=True)
    exec(code, vars(main))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m mxbridge",
        usage="%(prog)s [options] (script.py | -m module) [args ...]",
        description="Runs an unchanged MXNet script on a current Python and NumPy. The options "
        "reach its Modules and its Gluon blocks. With no script, reports versions, devices, shared "
        "memory and install problems.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--memory-limit", metavar="SIZE|auto", help="for each device, such as 6G or 80%%")
    add("--micro-batch", metavar="ROWS", type=int, help="the most that a device runs at once")
    add("--batch-norm", choices=["share", "slice"], help="'slice' is faster, and inexact")
    add("--checkpoint", metavar="FOLDER", help="save each Module.fit there, and resume it")
    add("-m", dest="as_module", action="store_true", help="run a module, as python -m does")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _main() -> None:
    parser = _parser()
    given = parser.parse_args()
    names = "memory_limit", "micro_batch", "batch_norm"
    keywords = {name: value for name in names if (value := getattr(given, name)) is not None}
    if keywords.get("micro_batch", 1) < 1:
        parser.error(f"--micro-batch is a positive number of rows, not {given.micro_batch}.")
    if given.memory_limit not in (None, "auto"):
        try:
            parse_size(given.memory_limit)
        except ValueError as error:
            parser.error(str(error).replace("memory_limit", "--memory-limit"))
    if list(keywords) == ["batch_norm"]:
        parser.error("--batch-norm is about slices, so it needs --memory-limit or --micro-batch.")
    if (folder := given.checkpoint) == "":
        parser.error("--checkpoint needs the path of a folder.")
    if folder and ":/" not in folder:  # The script may call chdir. A scheme is refused later.
        folder = os.path.abspath(os.path.expanduser(folder))
    if not given.command and sys.argv[1:]:
        parser.error("name the script to run, after the options.")
    if not given.command:
        sys.exit(report.main())
    if not given.as_module and not os.path.isfile(given.command[0]):
        sys.exit(f"There is no script named {given.command[0]!r}.\n\n{parser.format_help()}")
    _launch(given.command, given.as_module, keywords, folder)


if __name__ == "__main__":
    _main()
