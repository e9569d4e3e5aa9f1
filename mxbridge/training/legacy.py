"""Lets a Module run under ``npx.set_np()``, while its data source and callbacks keep that mode."""

from __future__ import annotations

import functools
from typing import Any, Callable, TypeVar

import mxnet as mx

Class = TypeVar("Class", bound=type)

# In np mode, executors can't be reshaped and the random initializers fail.
_METHODS = (
    "bind",
    "init_params",
    "set_params",
    "init_optimizer",
    "forward",
    "backward",
    "update",
    "update_metric",
    "get_outputs",
    "get_input_grads",
    "get_params",
    "save_params",
    "load_params",
    "save_checkpoint",
)


def outside_np_mode(module_class: Class) -> Class:
    for name in _METHODS:
        setattr(module_class, name, in_legacy_mode(getattr(module_class, name)))
    return module_class


def in_legacy_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not mx.util.is_np_array():
            return function(*args, **kwargs)
        with mx.util.np_array(False), mx.util.np_shape(False):
            return function(*args, **kwargs)

    return wrapper
