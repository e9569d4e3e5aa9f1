"""``python -m mxbridge``: the launcher of old scripts, and the report on an installation."""

from __future__ import annotations

import argparse
import os
import sys
import types

from .install import old_names, repairs, report
from .memory.sizes import parse_size


def launch(
    script: str, args: list[str], micro_batch: int | None = None, memory_limit: str | None = None
) -> None:
    """Run a script as ``python script args`` would, with MXNet importable."""
    if not os.path.isfile(script):
        sys.exit(f"There is no script named {script!r}.\n\n{_parser().format_help()}")
    try:
        repairs.require_mxnet()
    except ImportError as error:
        sys.exit(str(error))
    repairs.restore_old_names()
    old_names.restore()

    def swap(_: types.ModuleType) -> None:
        from .training.swap import swap

        swap(micro_batch, memory_limit)

    if micro_batch or memory_limit:
        # Not now: MXNet reads the environment as it loads, and the script may still set that.
        repairs.after_import("mxnet", swap)
    sys.argv = [script, *args]
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    # runpy would put this module back while the script's threads and exit handlers still run.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = os.path.abspath(script)
    with open(script, "rb") as file:
        code = compile(file.read(), main.__file__, "exec", dont_inherit=True)
    exec(code, vars(main))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m mxbridge",
        usage="%(prog)s [--memory-limit SIZE|auto] [--micro-batch ROWS] [script.py [args ...]]",
        description="Runs an unchanged MXNet script on a current Python and NumPy. With either "
        "option, its Modules run their batches in slices. With no script, reports versions, "
        "devices, shared memory and install problems.",
        allow_abbrev=False,
    )
    parser.add_argument("--memory-limit", metavar="SIZE|auto", help="per device, such as 6GiB")
    parser.add_argument("--micro-batch", metavar="ROWS", type=int, help="per device at a time")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _main() -> None:
    parser = _parser()
    given = parser.parse_args()
    if given.micro_batch is not None and given.micro_batch < 1:
        parser.error(f"--micro-batch is a positive number of rows, not {given.micro_batch}.")
    if given.memory_limit not in (None, "auto"):
        try:
            parse_size(given.memory_limit)
        except ValueError as error:
            parser.error(str(error).replace("memory_limit", "--memory-limit"))
    if given.command:
        launch(given.command[0], given.command[1:], given.micro_batch, given.memory_limit)
    elif given.micro_batch or given.memory_limit:
        parser.error("name the script to run, after the options.")
    else:
        sys.exit(report.main())


if __name__ == "__main__":
    _main()
