"""Lets MXNet 1.x import on the Pythons and NumPys that came after it.

Nothing here imports NumPy or MXNet before the program does: both read environment variables as
they load, and a parameter server spends its whole life inside ``import mxnet``. So each repair
waits for the import that it belongs to.
"""

from __future__ import annotations

import base64
import collections.abc
import fractions
import functools
import importlib.util
import inspect
import math
import re
import sys
import threading
import time
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any, Callable

from . import libraries

#: Takes a module and the function that runs its code, and calls that function.
Importer = Callable[[Any, Callable[[], None]], None]
_ArgSpec = collections.namedtuple("_ArgSpec", "args varargs keywords defaults")
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)|np\.(True|False)_")


def import_mxnet() -> None:
    """Import MXNet, or raise an ImportError that says what to install."""
    if "mxnet" not in sys.modules:
        require_mxnet()
        prepare()
    import mxnet

    if not hasattr(mxnet, "mod") and hasattr(mxnet, "gluon"):
        raise ImportError(
            f"mxbridge needs the Module API, which MXNet {mxnet.__version__} doesn't have. "
            f"Uninstall it, then:\n{_install_commands()}"
        )


def require_mxnet() -> None:
    """Raise an ImportError with the commands to install MXNet, unless it is installed."""
    spec = importlib.util.find_spec("mxnet")
    # Uninstalling one of two builds leaves a folder without code, which Python would import.
    if spec is None or spec.origin is None:
        raise ImportError(f"mxbridge needs MXNet, which is not installed.\n{_install_commands()}")


def prepare() -> None:
    """Arrange for a later ``import mxnet`` to work."""
    importers = [hook.importer for hook in sys.meta_path if isinstance(hook, _ImportHook)]
    if "mxnet" in sys.modules or _importing_mxnet in importers:
        return
    # An import that failed earlier left submodules which the new package would never adopt.
    for name in [name for name in sys.modules if name.startswith("mxnet.")]:
        del sys.modules[name]
    _ImportHook("mxnet", _importing_mxnet)


def restore_old_names() -> None:
    """Bring back the names that old scripts use, such as ``np.float`` and ``time.clock``."""
    after_import("numpy", lambda numpy: _restore(numpy, _names_for_scripts))
    # Reading ByteString warns on Python 3.12, and no training script needs it.
    abstract = [name for name in collections.abc.__all__ if name != "ByteString"]
    old: list[tuple[object, dict[str, object]]] = [
        (collections, {name: getattr(collections.abc, name) for name in abstract}),
        (base64, {"encodestring": base64.encodebytes, "decodestring": base64.decodebytes}),
        (fractions, {"gcd": math.gcd}),
        (inspect, {"getargspec": lambda f: _ArgSpec(*inspect.getfullargspec(f)[:4])}),
        (threading.Thread, {"isAlive": threading.Thread.is_alive}),
        (time, {"clock": time.process_time}),
    ]
    for home, names in old:
        for name in names.keys() - vars(home).keys():
            setattr(home, name, names[name])


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call ``action`` with a module as soon as the program has imported it."""

    def importer(module: ModuleType, execute: Callable[[], None]) -> None:
        execute()
        action(module)

    if name in sys.modules:
        action(sys.modules[name])
    else:
        _ImportHook(name, importer)


class _ImportHook:
    """Hands a module's next import to ``importer``, and then removes itself."""

    def __init__(self, name: str, importer: Importer) -> None:
        self._name, self.importer, self._searching = name, importer, False
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.origin is not None:
            spec.loader.exec_module = functools.partial(self._execute, spec.loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        if self not in sys.meta_path:  # A zip archive's modules share one loader.
            return execute(module)
        sys.meta_path.remove(self)
        self.importer(module, lambda: execute(module))


def _importing_mxnet(mxnet: ModuleType, execute: Callable[[], None]) -> None:
    # The stand-in stays only for this import: other libraries would take it for real distutils.
    lend = sys.version_info >= (3, 12) and "distutils.version" not in sys.modules
    try:
        import numpy

        _restore(numpy, _names_for_mxnet)
        _ImportHook("mxnet.base", _importing_base)
        if not hasattr(numpy.ndarray, "tostring"):
            after_import("mxnet.recordio", _mend_pack)
        if lend:
            stand_in: Any = ModuleType("distutils.version")
            stand_in.LooseVersion = stand_in.StrictVersion = _version
            sys.modules["distutils.version"] = stand_in
        execute()
    except ModuleNotFoundError as error:
        raise ImportError(f"MXNet is incomplete: {error}.\n{_install_commands()}") from error
    except OSError as error:
        if missing := re.match(r"(\S+): cannot open shared object file", str(error)):
            raise ImportError(libraries.explain(missing[1], mxnet.__path__[0])) from error
        raise
    finally:
        if lend:
            sys.modules.pop("distutils.version", None)
    # From Python 3.14 on, Gluon's workers start in a forkserver, and import MXNet there.
    if sys.version_info >= (3, 14) and sys.platform != "win32":
        from multiprocessing import forkserver

        before = vars(vars(forkserver)["_forkserver"])["_preload_modules"]
        forkserver.set_forkserver_preload(["mxbridge", *before])


def _importing_base(base: Any, execute: Callable[[], None]) -> None:
    try:
        execute()  # This module loads libmxnet.so. CUDA libraries that work are left alone.
    except OSError:
        libraries.load_nvidia_wheels()
        execute()
    # MXNet hands its operators ``str(shape)``, and NumPy 2 prints that as "(np.int64(2), 3)".
    # NumPy's legacy print option would mend it too, but for the whole process.
    if _version(sys.modules["numpy"].__version__) >= (2,):
        c_str, c_str_array = base.c_str, base.c_str_array
        base.c_str = lambda text: c_str(_plain_numbers(text))
        base.c_str_array = lambda texts: c_str_array([_plain_numbers(text) for text in texts])


def _mend_pack(recordio: Any) -> None:
    # ``ndarray.tostring`` can't be put back, so make its two callers call ``tobytes``.
    for function in (recordio.pack, recordio.pack_img):
        names = ["tobytes" if name == "tostring" else name for name in function.__code__.co_names]
        function.__code__ = function.__code__.replace(co_names=tuple(names))


def _plain_numbers(text: str) -> str:
    if "np." in text and text[0] + text[-1] in ("()", "[]"):
        return _NUMPY_SCALAR.sub(r"\1\2", text)
    return text


def _version(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", text)[:3])


def _restore(numpy: ModuleType, names: Callable[[ModuleType], dict[str, object]]) -> None:
    if _version(numpy.__version__) >= (1, 24):  # Older versions have all of these names.
        for name, value in names(numpy).items():
            vars(numpy).setdefault(name, value)


def _names_for_mxnet(np: ModuleType) -> dict[str, object]:
    def financial(*args: object, **kwargs: object) -> None:
        raise RuntimeError("NumPy's financial functions have moved to the numpy-financial package.")

    return {
        "bool": bool,
        "compat": SimpleNamespace(basestring=str),
        "NAN": np.nan,
        "NaN": np.nan,
        "Inf": np.inf,
        "PINF": np.inf,
        "NINF": -np.inf,
        "PZERO": 0.0,
        "NZERO": -0.0,
        "alltrue": np.all,
        # MXNet dispatches on these by identity: a bare alias would take over its target's entry.
        "product": functools.partial(np.prod),
        "round_": functools.partial(np.round),
        "sometrue": functools.partial(np.any),
        "in1d": lambda values, among, *args, **kw: np.isin(values, among, *args, **kw).ravel(),
        "msort": functools.partial(np.sort, axis=0),
        "trapz": vars(np).get("trapezoid"),
        **dict.fromkeys(["mirr", "npv", "pmt", "ppmt", "pv", "rate"], financial),
    }


def _names_for_scripts(np: ModuleType) -> dict[str, object]:
    return {
        **_names_for_mxnet(np),
        **{kind.__name__: kind for kind in (complex, float, int, object, str)},
        "long": int,
        "unicode": str,
        "complex_": np.complex128,
        "float_": np.float64,
        "string_": np.bytes_,
        "unicode_": np.str_,
        "infty": np.inf,
        "Infinity": np.inf,
        "bool8": np.bool_,
        "int0": np.intp,
        "math": math,
        "warnings": warnings,
        "VisibleDeprecationWarning": getattr(np, "exceptions", np).VisibleDeprecationWarning,
        "asfarray": lambda values, dtype=float: np.asarray(values, dtype),
        "asscalar": lambda array: array.item(),
        "cumproduct": np.cumprod,
        "mat": np.asmatrix,
        "row_stack": np.vstack,
    }


def _install_commands() -> str:
    # Without --no-deps, pip would replace NumPy 2, and on Python 3.13 compile NumPy 1 to do so.
    pip = f"{sys.executable} -m pip install"
    return (
        f"    {pip} numpy requests graphviz\n"
        f"    {pip} --no-deps --force-reinstall mxnet==1.9.1\n"
        "For a GPU, put mxnet-cu117 in place of mxnet. `python -m mxbridge` then names the rest."
    )
