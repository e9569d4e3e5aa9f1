"""usage: python -m mxbridge [script.py [args ...]]

Runs an unchanged MXNet script on a current Python and NumPy.
With no script, reports versions, devices, shared memory and install problems.
"""

from __future__ import annotations

import os
import sys
import types

from .install import repairs, report


def launch(script: str, args: list[str]) -> None:
    """Run a script as ``python script args`` would, with MXNet importable."""
    if not os.path.isfile(script):
        sys.exit(f"There is no script named {script!r}.\n\n{__doc__}")
    try:
        repairs.require_mxnet()
    except ImportError as error:
        sys.exit(str(error))
    repairs.restore_old_names()
    sys.argv = [script, *args]
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    # runpy would put this module back while the script's threads and exit handlers still run.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = os.path.abspath(script)
    with open(script, "rb") as file:
        code = compile(file.read(), main.__file__, "exec", dont_inherit=True)
    exec(code, vars(main))


if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.exit(report.main())
    elif sys.argv[1] in ("-h", "--help"):
        print(__doc__, end="")
    else:
        launch(sys.argv[1], sys.argv[2:])
