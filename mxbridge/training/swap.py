"""Puts mxbridge in the place of MXNet's classes, for a script that is run by the launcher."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import sys
import traceback
import warnings
import weakref
from typing import Any

import mxnet as mx
from mxnet.module.executor_group import DataParallelExecutorGroup

from ..memory.planner import Options
from ..memory.updates import Updates
from . import module, stock
from .executor_group import Job, SlicedGroup
from .sliced import slice_all


def swap(**keywords: Any) -> None:
    """The classes are ours, with the launcher's flags for their keywords."""

    def new_job(options: Options, group2ctxs: Any) -> Job:
        options = dataclasses.replace(options, **keywords)
        if group2ctxs and options.memory_limit:
            warnings.warn("--memory-limit can't plan for group2ctxs, and is ignored.", stacklevel=2)
            options.memory_limit = None
        return Job(options)

    class Module(module.Module):
        _new_job = staticmethod(new_job)

    class BucketingModule(module.BucketingModule):
        _new_job = staticmethod(new_job)

    class Group(SlicedGroup):
        """For toolkits that have a copy of Module's source."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            given = _GROUP.bind(self, *args, **kwargs).arguments
            job = new_job(Options(given["contexts"], given["workload"]), given.get("group2ctxs"))
            # The module that makes the group doesn't pass itself, but has the optimizer.
            callers = (
                frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe())
            )
            self._owners: weakref.WeakSet[Any]
            self._owners = weakref.WeakSet(itertools.islice(filter(_is_module, callers), 1))
            if not self._owners:
                kvstore = "device" if len(job.options.devices) > 1 else ""
                job.account.updates = Updates(mx.optimizer.Adam(), kvstore)
            inputs = [*given["param_names"], *(given.get("state_names") or ())]
            inputs += [desc[0] for desc in given["data_shapes"]]
            labels = [name for name in given["symbol"].list_arguments() if name not in inputs]
            super().__init__(*args, job=job, labels=labels, **kwargs)

        def forward(self, *args: Any, **kwargs: Any) -> None:
            for owner in self._owners:
                self.job.follow(owner)
            super().forward(*args, **kwargs)

    # Stock's are static: they never make a subclass, whose arguments may be others.
    for kind, name in (Module, "load"), (BucketingModule, "load"), (BucketingModule, "load_dict"):
        setattr(kind, name, getattr(kind, name))
    _replace(stock.Module, Module)
    _replace(stock.BucketingModule, BucketingModule)
    _replace(DataParallelExecutorGroup, Group)
    if keywords:
        slice_all(Options([mx.cpu()], loss_scope="batch", **keywords))


_GROUP = inspect.signature(DataParallelExecutorGroup.__init__)


def _is_module(thing: object) -> bool:
    return {"_optimizer", "_kvstore", "_update_on_kvstore"} <= set(getattr(thing, "__dict__", ()))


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
