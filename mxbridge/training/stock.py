"""Ways to run stock's own code: with other classes behind its names, and outside NumPy mode."""

from __future__ import annotations

import functools
import types
from typing import Any, Callable, Sequence, TypeVar

import mxnet as mx
from mxnet.ndarray import NDArray

from ..batch.arrays import with_length

Class = TypeVar("Class", bound=type)

# The launcher puts our classes in their place, so these are the only sure ways to stock's.
Module, BucketingModule = mx.mod.Module, mx.mod.BucketingModule


def with_globals(function: Any, **names: Any) -> Any:
    """A copy of a function in which these global names mean something else.

    Stock modules name the classes that they make, and offer no hook to make others.
    """
    scope = {**function.__globals__, **names}
    copy = types.FunctionType(
        function.__code__, scope, function.__name__, function.__defaults__, function.__closure__
    )
    return functools.update_wrapper(copy, function)


def outside_np_mode(module_class: Class) -> Class:
    """In np mode, shapes mean something else to an executor, and the random initializers fail."""
    own = [name for name, each in vars(Module).items() if isinstance(each, types.FunctionType)]
    for name in [*(name for name in own if name[0] != "_"), "save_params", "load_params"]:
        setattr(module_class, name, in_legacy_mode(getattr(module_class, name)))
    return module_class


def in_legacy_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a Module run under ``npx.set_np()``, while its source and callbacks keep that mode."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not mx.util.is_np_array():
            return function(*args, **kwargs)
        with mx.util.np_array(False), mx.util.np_shape(False):
            return function(*args, **kwargs)

    return wrapper


def joining_axis(parts: Sequence[NDArray], axes: Sequence[int]) -> int:
    """The first axis on which an output's parts fit together: stock's, or else that of the rows."""
    for axis in axes:
        if len({with_length(part.shape, axis, 0) for part in parts}) == 1:
            return axis
    raise ValueError(
        f"an output's parts have the shapes {sorted({part.shape for part in parts})}, so they "
        "can't be joined. Pass merge_batches=False or merge_multi_context=False."
    )
