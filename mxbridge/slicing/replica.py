"""One device's copy of a model's arrays, which all its executors share."""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any, Callable, Mapping

import mxnet as mx
from mxnet.executor import Executor
from mxnet.ndarray import NDArray

from .gradients import Gradients


@dataclass(eq=False)
class Replica:
    ctx: mx.Context
    #: The ``grad_req`` of every argument.
    requests: Mapping[str, str]
    #: The parameters and the auxiliary states.
    weights: dict[str, NDArray]
    gradients: dict[str, NDArray]
    #: Inputs that keep their values from batch to batch, with the rows of this device's share.
    states: dict[str, NDArray] = field(default_factory=dict)
    group2ctx: Mapping[str, mx.Context] | None = None

    def __post_init__(self) -> None:
        self._hook: tuple[Callable[..., Any], bool] | None = None
        self._executors: weakref.WeakSet[Executor] = weakref.WeakSet()

    @functools.cached_property
    def fresh(self) -> Gradients:
        """The gradients that each step replaces. The others add up from step to step."""
        return Gradients(g for name, g in self.gradients.items() if self.requests[name] == "write")

    def adopt(self, executor: Executor) -> None:
        """Make a hook on one executor hold for all, as stock's holds after a reshape."""
        self._executors.add(executor)
        executor.set_monitor_callback = self._set_hook
        if self._hook:
            Executor.set_monitor_callback(executor, *self._hook)

    def _set_hook(self, callback: Callable[..., Any], monitor_all: bool = False) -> None:
        self._hook = callback, monitor_all
        for executor in self._executors:
            Executor.set_monitor_callback(executor, callback, monitor_all)
