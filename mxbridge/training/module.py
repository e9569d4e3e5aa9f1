"""Stock's Module and BucketingModule on our executor group."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, Sequence

import mxnet as mx
from mxnet.io import DataDesc

from ..memory.planner import Options
from ..slicing.binding import environment
from ..slicing.graph import as_descs, count_rows, with_rows
from ..slicing.network import check_symbol
from . import stock, store
from .checkpoint.workers import workers_of
from .executor_group import Job, SlicedGroup
from .feeding import places_of
from .loops import Loops
from .sources import Inputs, mismatch
from .state import DEFAULT_SCOPE, ModuleState


@stock.outside_np_mode
class Module(Loops, stock.Module):
    """An ``mx.mod.Module`` that ignores filler rows and can stay within a memory budget.

    It takes the arguments of ``mx.mod.Module``, and five more:

    :param micro_batch: The most rows that a device runs at once. Larger shares run in slices, and
        the optimizer takes the same steps.
    :param memory_limit: Bytes for each device: a number, a size such as ``"6G"`` or ``"80%"``, or
        ``"auto"`` for what is free. A share runs whole, recomputed or in slices, whichever is the
        first to fit. Modules with the same limit share it.
    :param loss_scope: ``"device"`` shows the loss each device's share, which is stock's step.
        ``"batch"`` shows it the whole batch, so any number of devices takes one device's step.
    :param recompute: True computes most activations again in the backward pass instead of keeping
        them. ``"auto"`` does so where that makes a batch fit.
    :param batch_norm: ``"share"`` gives BatchNorm the statistics of a device's whole share, as in
        stock. ``"slice"`` gives it each slice's own, which is faster and changes the training.
    """

    def __init__(
        self,
        symbol: mx.sym.Symbol,
        data_names: Sequence[str] | None = ("data",),
        label_names: Sequence[str] | None = ("softmax_label",),
        logger: Any = logging,
        context: mx.Context | Sequence[mx.Context] = mx.cpu(),  # noqa: B008  (as in stock)
        work_load_list: Sequence[float] | None = None,
        fixed_param_names: Sequence[str] | None = None,
        state_names: Sequence[str] | None = None,
        group2ctxs: Any = None,
        compression_params: Any = None,
        *,
        micro_batch: int | None = None,
        memory_limit: float | str | None = None,
        loss_scope: str = DEFAULT_SCOPE,
        recompute: bool | str = "auto",
        batch_norm: str = "share",
    ) -> None:
        check_symbol(symbol)
        keywords = micro_batch, memory_limit, loss_scope, recompute, batch_norm
        self._job = self._new_job(Options(context, work_load_list or (), *keywords), group2ctxs)
        labelled = any(name.endswith("label") for name in symbol.list_arguments())
        if label_names == ("softmax_label",) and not labelled:
            label_names = None
        devices, loads = list(self._job.options.devices), list(self._job.options.loads)
        rest = fixed_param_names, state_names, group2ctxs, compression_params
        super().__init__(symbol, data_names, label_names, logger, devices, loads, *rest)
        #: The user's code pulls the rows of sparse weights that each batch needs.
        self._pulls_rows = False
        #: The weights for which the kvstore may have work queued.
        self._updated: list[list[mx.nd.NDArray]] = []
        self._told_first_update = False

    @classmethod
    def load(
        cls, prefix: str, epoch: int, load_optimizer_states: bool = False, **kwargs: Any
    ) -> Module:
        """A module from a checkpoint, whether this class or stock Module saved it."""
        load = stock.with_globals(stock.Module.load, Module=cls)
        return load(prefix, epoch, load_optimizer_states, **kwargs)

    def _inputs(self) -> Inputs:
        return Inputs(self._symbol, self._data_names, self._label_names)

    def bind(
        self,
        data_shapes: Any,
        label_shapes: Any = None,
        for_training: bool = True,
        inputs_need_grad: bool = False,
        force_rebind: bool = False,
        shared_module: mx.mod.Module | None = None,
        grad_req: Any = "write",
    ) -> None:
        if self.binded and not force_rebind:
            self.logger.warning("Already bound, ignoring bind()")
            return
        shapes, job = self._checked(data_shapes, label_shapes), self._job
        store.wait_for_updates(self._updated)
        if self._params_dirty and self._exec_group is not None:
            self._sync_params_from_devices()
        if self._exec_group is not None and shared_module is None:
            job.account.clear()
        if self._context != job.options.devices:  # A subclass has changed them.
            fitting = len(self._work_load_list) == len(self._context)
            loads = self._work_load_list if fitting else ()
            job = self._job = Job(replace(job.options, devices=self._context, loads=loads))
        group = functools.partial(SlicedGroup, job=job, labels=self._label_names)
        bind = stock.with_globals(
            stock.Module.bind, DataParallelExecutorGroup=group, Module=stock.Module
        )
        bind(self, *shapes, for_training, inputs_need_grad, force_rebind, shared_module, grad_req)

    def reshape(self, data_shapes: Any, label_shapes: Any = None) -> None:
        super().reshape(*self._checked(data_shapes, label_shapes))

    def _checked(self, data_shapes: Any, label_shapes: Any) -> tuple[Any, Any]:
        data, labels = as_descs(data_shapes), as_descs(label_shapes)
        if sorted(desc.name for desc in data) != sorted(self._data_names):
            given = ([desc.name for desc in side] for side in (data, labels))
            raise mismatch(self._data_names, self._label_names, *given)
        return data, labels or None

    def init_optimizer(
        self,
        kvstore: Any = "local",
        optimizer: Any = "sgd",
        optimizer_params: Any = (("learning_rate", 0.01),),
        force_init: bool = False,
    ) -> None:
        # The optimizer can't show a begin_num_update of 0 that was asked for.
        self._told_first_update = "begin_num_update" in dict(optimizer_params or ())
        if kvstore is None and len(self._context) > 1:
            # Without one, each replica would follow its own rows' gradient.
            kvstore = "local"
        earlier = self._kvstore
        kind = getattr(kvstore, "type", kvstore) or ""
        together = (group := self._own_group()) and group.needs_all_rows()
        # The workers must add up their counts, which a server with an optimizer can't do.
        counts = together and "dist" in kind and "async" not in kind
        if counts and self._compression_params:
            raise ValueError(
                "loss_scope='batch' adds up the workers' rows in the kvstore, which gradient "
                "compression would distort. Leave out one of the two."
            )
        with environment(MXNET_UPDATE_ON_KVSTORE="0" if counts else None):
            super().init_optimizer(kvstore, optimizer, optimizer_params, force_init)
        if counts or (together and ModuleState(self).is_horovods):
            add_up = workers_of(ModuleState(self)).add_up
            one = mx.nd.ones(1, mx.cpu())
            self._job.add_up = lambda rows: add_up("mxbridge rows", one * rows).asscalar()
        if earlier not in (None, self._kvstore):
            store.wait_for_updates(self._updated)
        self._job.follow(self)

    def borrow_optimizer(self, shared_module: mx.mod.Module) -> None:
        super().borrow_optimizer(shared_module)
        self._job.follow(self)

    def save_optimizer_states(self, fname: str) -> None:
        """Stock's file, with the update counts that a schedule and Adam depend on."""
        super().save_optimizer_states(fname)
        with open(fname, "ab") as file:
            file.write(ModuleState(self).update_counts())

    def load_optimizer_states(self, fname: str) -> None:
        """With the update counts, if the file has them and ``begin_num_update`` wasn't set."""
        state = ModuleState(self)
        if self._job.account.ledgers and self._job.account.updates.begun and os.path.isfile(fname):
            state.updater.states = {}  # The old state and the new would not fit together.
            self._job.account.clear()
        super().load_optimizer_states(fname)
        if not self._told_first_update and not state.optimizer.begin_num_update:
            state.set_update_counts(Path(fname).read_bytes())

    def prepare(self, data_batch: Any, sparse_row_id_fn: Any = None) -> None:
        self._pulls_rows |= sparse_row_id_fn is not None
        super().prepare(data_batch, sparse_row_id_fn=sparse_row_id_fn)

    def forward(self, data_batch: Any, is_train: bool | None = None) -> None:
        assert self.binded and self.params_initialized
        self._job.follow(self)
        if not (group := self._own_group()):
            super().forward(data_batch, is_train)
            return
        group.forward(data_batch, is_train)
        self._data_shapes, self._label_shapes = group.data_shapes, group.label_shapes

    def update(self) -> None:
        if group := self._own_group():
            group.run_waiting_pass()
        if self._kvstore is not None and not self._updated:
            self._updated += self._exec_group.param_arrays
            # In a cycle, __del__ might come after the arrays' own.
            weakref.finalize(self, store.wait_for_updates, self._updated).atexit = False
        self._job.account.updates.begun = True
        if not self._update_on_kvstore:
            super().update()
            return
        with store.catching_up(self._kvstore, self._exec_group):
            super().update()
        if group and not self._pulls_rows:
            store.pull_rows(self._kvstore, group.sparse_weights)


class BucketingModule(Loops, stock.BucketingModule):
    """An ``mx.mod.BucketingModule`` with the sources and the five keywords of :class:`Module`.

    Under ``memory_limit`` each bucket gets a slice size of its own, and all stay within the one
    limit together.
    """

    def __init__(
        self,
        sym_gen: Callable[[Any], Any],
        default_bucket_key: Any = None,
        logger: Any = logging,
        context: mx.Context | Sequence[mx.Context] = mx.cpu(),  # noqa: B008  (as in stock)
        work_load_list: Sequence[float] | None = None,
        fixed_param_names: Sequence[str] | None = None,
        state_names: Sequence[str] | None = None,
        group2ctxs: Any = None,
        compression_params: Any = None,
        *,
        micro_batch: int | None = None,
        memory_limit: float | str | None = None,
        loss_scope: str = DEFAULT_SCOPE,
        recompute: bool | str = "auto",
        batch_norm: str = "share",
    ) -> None:
        keywords = micro_batch, memory_limit, loss_scope, recompute, batch_norm
        self._job = self._new_job(Options(context, work_load_list or (), *keywords), group2ctxs)
        rest = work_load_list, fixed_param_names, state_names, group2ctxs, compression_params
        super().__init__(sym_gen, default_bucket_key, logger, context, *rest)

    @classmethod
    def load(cls, *args: Any, **kwargs: Any) -> BucketingModule:
        """From ``save_checkpoint``'s files, as in stock. It takes the class's keywords too."""
        return cls._load_with(stock.BucketingModule.load, *args, **kwargs)

    @classmethod
    def load_dict(cls, *args: Any, **kwargs: Any) -> BucketingModule:
        """From symbols and weights, as in stock. It takes the class's keywords too."""
        return cls._load_with(stock.BucketingModule.load_dict, *args, **kwargs)

    @classmethod
    def _load_with(cls, load: Any, *args: Any, **kwargs: Any) -> BucketingModule:
        classes = {"BucketingModule": cls, "Module": _Bucket}
        loaded = stock.with_globals(load, **classes)(*args, **kwargs)
        for module in loaded._buckets.values():
            module._job = loaded._job
        return loaded

    def _inputs(self) -> Inputs:
        symbol, data, labels = self._call_sym_gen(self._default_bucket_key)
        return Inputs(symbol, list(data or ()), list(labels or ()))

    def _new_bucket(self, *args: Any, **kwargs: Any) -> Module:
        module = _Bucket(*args, **kwargs)
        module._job = self._job
        return module

    def bind(self, *args: Any, **kwargs: Any) -> None:
        bind = stock.with_globals(stock.BucketingModule.bind, Module=self._new_bucket)
        try:
            bind(self, *args, **kwargs)
        except Exception:
            self.binded = bool(self._curr_module and self._curr_module.binded)
            raise

    def switch_bucket(self, bucket_key: Any, data_shapes: Any, label_shapes: Any = None) -> None:
        if not (data_shapes or getattr(self._buckets.get(bucket_key), "binded", False)):
            raise ValueError(
                "A BucketingModule needs bucket_key, provide_data and provide_label on every "
                f"batch, but one has bucket_key={bucket_key!r} and no provide_data. Set them in "
                "the iterator, or wrap a Gluon loader that has a BucketSampler."
            )
        _switch_bucket(self, bucket_key, data_shapes, label_shapes)

    def save_optimizer_states(self, fname: str) -> None:
        """As :meth:`Module.save_optimizer_states`. All buckets share one optimizer."""
        self._curr_module.save_optimizer_states(fname)

    def load_optimizer_states(self, fname: str) -> None:
        """As :meth:`Module.load_optimizer_states`."""
        self._buckets[self._default_bucket_key].load_optimizer_states(fname)


class _Bucket(Module):
    def bind(self, data_shapes: Any, label_shapes: Any = None, *args: Any, **kwargs: Any) -> None:
        default = kwargs.get("shared_module")
        if default is not None:
            self._job = default._job
            data_shapes = _for(self.data_names, data_shapes)
            label_shapes = _for(self.label_names, label_shapes)
            # A short batch may be a bucket's first, but the bucket is bound for the full ones,
            # unless its symbol takes only fewer.
            rows = max(count_rows(data_shapes), default._exec_group.batch_size)
            full = with_rows(data_shapes, rows), with_rows(label_shapes, rows)
            with contextlib.suppress(ValueError):
                super().bind(*full, *args, **kwargs)
                return
        super().bind(data_shapes, label_shapes, *args, **kwargs)


_switch_bucket = stock.with_globals(stock.BucketingModule.switch_bucket, Module=_Bucket)


def _for(names: Sequence[str], shapes: Any) -> list[DataDesc]:
    """The descriptors of these inputs, in the batch's order."""
    descs = as_descs(shapes)
    places = places_of(names, [desc.name for desc in descs], range(len(descs)))
    found = [(name, descs[places[name]]) for name in sorted(places, key=places.__getitem__)]
    return [DataDesc(name, desc.shape, desc.dtype, desc.layout) for name, desc in found]
