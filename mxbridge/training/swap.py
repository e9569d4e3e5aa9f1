"""Puts mxbridge in the place of MXNet's classes, for a script that is run by the launcher."""

from __future__ import annotations

import inspect
import sys
import warnings
from typing import Any

import mxnet as mx
from mxnet.module.executor_group import DataParallelExecutorGroup

from ..memory.planner import Options
from ..memory.updates import Updates
from . import bucketing, module, stock
from .executor_group import Job, SlicedGroup
from .sliced import slice_all


def swap(**keywords: Any) -> None:
    """The classes are ours, with the launcher's flags for their keywords."""

    def keywords_for(group2ctxs: Any) -> dict[str, Any]:
        if group2ctxs and keywords.get("memory_limit"):
            warnings.warn("--memory-limit can't plan for group2ctxs, and is ignored.", stacklevel=2)
        return {**keywords, "memory_limit": None} if group2ctxs else keywords

    class Launched(module.SlicedLoops):
        def _new_job(self, context: Any, loads: Any, group2ctxs: Any) -> Job:
            self._keywords.update(keywords_for(group2ctxs))
            return super()._new_job(context, loads, group2ctxs)

        @classmethod
        def _loaded_as(cls) -> type:
            # Stock's load() is static: it never makes a subclass, whose arguments may be others.
            return Module if issubclass(cls, Module) else BucketingModule

    class Module(module.Module, Launched):
        pass

    class BucketingModule(bucketing.BucketingModule, Launched):
        pass

    class Group(SlicedGroup):
        """For toolkits that have a copy of Module's source."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            given = _GROUP.bind(self, *args, **kwargs).arguments
            flags = keywords_for(given.get("group2ctxs"))
            job = Job(Options(given["contexts"], given["workload"], **flags))
            if isinstance(given.get("shared_group"), SlicedGroup):
                job.account = given["shared_group"].job.account
            else:  # Only the module knows its optimizer.
                kvstore = "device" if len(job.options.devices) > 1 else ""
                job.account.updates = Updates(mx.optimizer.Adam(), kvstore)
            inputs = [*given["param_names"], *(given.get("state_names") or ())]
            inputs += [desc[0] for desc in given["data_shapes"]]
            labels = [name for name in given["symbol"].list_arguments() if name not in inputs]
            super().__init__(*args, job=job, labels=labels, **kwargs)

    _replace(stock.Module, Module)
    _replace(stock.BucketingModule, BucketingModule)
    _replace(DataParallelExecutorGroup, Group)
    if keywords:
        slice_all(Options([mx.cpu()], loss_scope="batch", **keywords))


_GROUP = inspect.signature(DataParallelExecutorGroup.__init__)


def _replace(theirs: Any, ours: type) -> None:
    ours.__module__, ours.__name__ = theirs.__module__, theirs.__name__
    ours.__qualname__ = theirs.__qualname__
    # It calls super(Module, self), and that name is about to mean another class.
    theirs.__init__ = stock.with_globals(theirs.__init__)
    for subclass in theirs.__subclasses__():
        if not subclass.__module__.startswith("mxbridge."):
            subclass.__bases__ = tuple(ours if b is theirs else b for b in subclass.__bases__)
    for name, package in list(sys.modules.items()):
        if name.partition(".")[0] == "mxnet" and vars(package).get(ours.__name__) is theirs:
            setattr(package, ours.__name__, ours)
