"""One device's copy of a model, which runs any number of rows and keeps memory for one."""

from __future__ import annotations

import math
from typing import Mapping, Sequence

import mxnet as mx
from mxnet.executor import Executor
from mxnet.io import DataDesc

from .adding import adding_to, overwritten


class Replica:
    """Derives executors from ``base``, which holds the weights and gradients and never runs.

    An executor that has run keeps private buffers (RNN reserves, MKLDNN's layout copies), often
    larger than its activations. So only one is alive at a time.
    """

    def __init__(
        self,
        symbol: mx.sym.Symbol,
        ctx: mx.Context,
        base: Executor,
        grad_req: Mapping[str, str],
        params: Sequence[str],
        group2ctx: Mapping[str, mx.Context] | None = None,
    ) -> None:
        self.monitor: mx.mon.Monitor | None = None
        self.gradients = {name: base.grad_dict[name] for name in params if grad_req[name] != "null"}
        #: Keeps the current executor's activations, but none of its private buffers.
        self.pool: Executor | None = None
        self._symbol, self._ctx, self._base = symbol, ctx, base
        by_hand = overwritten(symbol) if "add" in grad_req.values() else set()
        self._added = {
            name: gradient
            for name, gradient in self.gradients.items()
            if grad_req[name] == "add" and (name in by_hand or gradient.stype != "default")
        }
        self._sparse = [name for name, array in self.gradients.items() if array.stype != "default"]
        self._inputs = {name: base.arg_dict[name] for name in set(base.arg_dict) - set(params)}
        self._options = {
            "grad_req": {**grad_req, **dict.fromkeys(self._added, "write")},
            "type_dict": {name: array.dtype for name, array in base.arg_dict.items()},
            "shared_arg_names": list(params),
            "group2ctx": group2ctx,
        }
        self._current: tuple[list[DataDesc], Executor] | None = None

    def executor(self, descs: list[DataDesc]) -> Executor:
        """An executor for these inputs. It uses the base's memory as far as that reaches."""
        if self._current is None or descs != self._current[0]:
            self.release()
            # An executor keeps whatever those derived from it allocate, so go through a spare one.
            self.pool = self._derive(self._base, {n: a.shape for n, a in self._inputs.items()})
            executor = self._derive(self.pool, {desc.name: desc.shape for desc in descs})
            if self.monitor is not None:
                executor.set_monitor_callback(self.monitor.stat_helper, self.monitor.monitor_all)
            self._current = descs, executor
        return self._current[1]

    def backward(self, executor: Executor, heads: list[mx.nd.NDArray]) -> None:
        with adding_to(list(self._added.values())):
            executor.backward(heads)
            # Executors don't share a sparse gradient.
            for name in self._sparse:
                executor.grad_dict[name].copyto(self.gradients[name])

    def release(self) -> None:
        """Free the current executor's memory before anything else is allocated."""
        if self._current is not None:
            self._current = self.pool = None
            mx.nd.waitall()

    def _derive(self, parent: Executor, shapes: dict[str, tuple[int, ...]]) -> Executor:
        needed = {name: math.prod(shape) for name, shape in shapes.items()}
        grown = any(needed[name] > math.prod(self._inputs[name].shape) for name in needed)
        # MXNet logs a complaint about a buffer that is too small. States must stay in theirs.
        buffers = {
            name: array
            for name, array in self._inputs.items()
            if array.stype == "default" and not (grown and name in needed)
        }
        # Executor.reshape would be shorter, but it fails on sparse inputs.
        return self._symbol.simple_bind(
            self._ctx, shared_exec=parent, shared_buffer=buffers, **self._options, **shapes
        )
