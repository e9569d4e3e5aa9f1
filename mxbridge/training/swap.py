"""Puts our two module classes in place of MXNet's, for a script that is run by the launcher."""

from __future__ import annotations

import atexit
import sys
from typing import Any

from ..batch.placing import contexts
from ..memory import gpu, host
from ..memory.budget import Budget
from ..memory.sizes import show_size
from ..slicing.binding import Binding
from . import bucketing, module, stock
from .job import Job


def swap(micro_batch: int | None, memory_limit: str | None) -> None:
    """The classes are ours, with the launcher's flags for their keywords."""
    announcer = _Announcer()
    atexit.register(announcer.at_exit)
    # The limit is for the script, however many modules it has.
    budgets: dict[tuple[Any, ...], Budget] = {}

    class Launched(module.SlicedLoops):
        def _new_job(self, context: Any, loads: Any, group2ctxs: Any) -> Job:
            limit: int | str | None = None if group2ctxs else memory_limit
            devices = contexts(context)
            if limit == "auto" and not all(map(gpu.is_gpu, devices)):
                limit = host.spare_bytes() // len(devices)
            self._keywords.update(micro_batch=micro_batch, memory_limit=limit, recompute="auto")
            job = super()._new_job(devices, loads, group2ctxs)
            job.watcher = announcer
            if memory_limit and group2ctxs:
                job.warn("limit", "--memory-limit can't plan for group2ctxs. Use --micro-batch.")
            if limit is not None:
                job.budget = budgets.setdefault(tuple(devices), job.budget)
            return job

        @classmethod
        def _loaded_as(cls) -> type:
            # Stock's load() is static: it never makes a subclass, whose arguments may be others.
            return Module if issubclass(cls, Module) else BucketingModule

    class Module(module.Module, Launched):
        pass

    class BucketingModule(bucketing.BucketingModule, Launched):
        pass

    for theirs, ours in (stock.Module, Module), (stock.BucketingModule, BucketingModule):
        _replace(theirs, ours)


def _replace(theirs: Any, ours: type) -> None:
    ours.__module__, ours.__qualname__ = theirs.__module__, theirs.__qualname__
    # It calls super(Module, self), and that name is about to mean another class.
    theirs.__init__ = stock.with_globals(theirs.__init__)
    for subclass in theirs.__subclasses__():
        if not subclass.__module__.startswith("mxbridge."):
            subclass.__bases__ = tuple(ours if b is theirs else b for b in subclass.__bases__)
    for name, package in list(sys.modules.items()):
        if name.partition(".")[0] == "mxnet" and vars(package).get(ours.__name__) is theirs:
            setattr(package, ours.__name__, ours)


class _Announcer:
    """Prints one line, for the first batch that a module runs."""

    def __init__(self) -> None:
        self._done = False

    def at_exit(self) -> None:
        if not self._done:
            print("mxbridge: no Module ran a batch, so the flags had no effect", file=sys.stderr)

    def __call__(self, binding: Binding, limit: int | None) -> None:
        if self._done:
            return
        self._done, layout = True, binding.layout
        share, most = max(layout.shares.counts), max(each.rows for each in layout.rounds[0])
        how = f"in slices of {most}" if most < share else "at once"
        words = [f"mxbridge: each device runs its {share} rows {how}"]
        words += ["recomputing activations"] * binding.mirrors
        words += ["in two passes"] * (layout.program.two_passes and most < share)
        words += [f"within {show_size(limit)}"] if limit else []
        print(", ".join(words), file=sys.stderr, flush=True)
