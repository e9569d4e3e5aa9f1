"""Stock Module on our executor group."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import weakref
from typing import Any, Iterator, Sequence

import mxnet as mx

from ..memory.slicer import Slicer
from ..memory.updates import Updates
from ..slicing.network import check_symbol
from ..slicing.shapes import as_descs, count_rows
from . import stock, store
from .executor_group import SlicedGroup
from .feeding import mismatch
from .resuming import Resumable


@stock.outside_np_mode
class Module(Resumable, stock.Module):
    """An ``mx.mod.Module`` that ignores filler rows and can stay within a memory budget.

    It takes the arguments of ``mx.mod.Module``, and four more:

    :param micro_batch: The most rows that a device runs at once. Larger batches run in slices whose
        gradients add up, so the optimizer takes the same steps.
    :param memory_limit: Bytes per device, a size such as ``"6GiB"``, or ``"auto"`` for what the
        GPUs have free. The slices are made as large as fits.
    :param loss_scope: ``"batch"`` shows the loss the whole batch, so any number of devices takes
        one device's step. ``"device"`` shows it each device's share, which is stock's step. None
        is ``"batch"`` for means and ``"device"`` for the rest, with a warning if that matters.
    :param recompute: True computes most activations again in the backward pass instead of keeping
        them. ``"auto"`` does so if ``memory_limit`` needs it and a trial shows that it helps.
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
        loss_scope: str | None = None,
        recompute: bool | str = False,
    ) -> None:
        check_symbol(symbol)
        self._keywords = micro_batch, memory_limit, loss_scope, recompute
        self._job = self._new_job(context, work_load_list, group2ctxs, *self._keywords)
        labelled = any(name.endswith("label") for name in symbol.list_arguments())
        if label_names == ("softmax_label",) and not labelled and not self._job.as_stock:
            label_names = None
        options = self._job.options
        rest = (
            list(options.devices),
            list(options.loads),
            fixed_param_names,
            state_names,
            group2ctxs,
        )
        super().__init__(symbol, data_names, label_names, logger, *rest, compression_params)
        #: The user's code pulls the rows of sparse weights that each batch needs.
        self._pulls_rows = False
        #: The weights for which the kvstore may have work queued.
        self._updated: list[Any] = []

    @classmethod
    def load(
        cls, prefix: str, epoch: int, load_optimizer_states: bool = False, **kwargs: Any
    ) -> Module:
        """A module from a checkpoint, whether this class or stock Module saved it."""
        load = stock.with_globals(stock.Module.load, Module=cls._loaded_as())
        return load(prefix, epoch, load_optimizer_states, **kwargs)

    @property
    def _slicer(self) -> Slicer:
        return self._group().slicer

    def _group(self) -> SlicedGroup:
        return self._exec_group

    def _inputs(self) -> tuple[mx.sym.Symbol, list[str], list[str]]:
        return self._symbol, self._data_names, self._label_names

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
        shapes, job = self._declared_for_fit(data_shapes, label_shapes), self._job
        if self.binded and not force_rebind:
            self.logger.warning("Already bound, ignoring bind()")
            return
        data, labels = self._checked(*shapes)
        store.wait_for_updates(self._updated)
        if self._params_dirty and self._exec_group is not None:
            self._sync_params_from_devices()
        if self._exec_group is not None and shared_module is None:
            job.budget.residents.clear()
        if self._context != job.options.devices:  # A subclass has changed them.
            loads = (
                self._work_load_list if len(self._work_load_list) == len(self._context) else None
            )
            job = self._job = self._new_job(self._context, loads, self._group2ctxs, *self._keywords)
        other = getattr(shared_module, "_job", job)
        if (other.budget.devices, other.budget.asked) == (job.budget.devices, job.budget.asked):
            job.budget, job.account = other.budget, other.account
        group = functools.partial(SlicedGroup, job=job, labels=self._label_names)
        bind = stock.with_globals(
            stock.Module.bind, DataParallelExecutorGroup=group, Module=stock.Module
        )
        bind(
            self,
            data,
            labels,
            for_training,
            inputs_need_grad,
            force_rebind,
            shared_module,
            grad_req,
        )

    def reshape(self, data_shapes: Any, label_shapes: Any = None) -> None:
        super().reshape(*self._checked(data_shapes, label_shapes))

    def _checked(self, data_shapes: Any, label_shapes: Any) -> tuple[Any, Any]:
        data, labels = as_descs(data_shapes), as_descs(label_shapes)
        if sorted(desc.name for desc in data) != sorted(self._data_names):
            given = ([desc.name for desc in side] for side in (data, labels))
            raise mismatch(self._data_names, self._label_names, *given)
        return data, labels or None

    def init_params(self, *args: Any, **kwargs: Any) -> None:
        super().init_params(*args, **kwargs)
        self._tell_kvstore()

    def set_params(self, *args: Any, **kwargs: Any) -> None:
        super().set_params(*args, **kwargs)
        self._tell_kvstore()

    def _tell_kvstore(self) -> None:
        if self._update_on_kvstore and not self._job.as_stock:
            store.outdate(self._kvstore, self._param_names)

    def init_optimizer(self, kvstore: Any = "local", *args: Any, **kwargs: Any) -> None:
        if kvstore is None and len(self._context) > 1 and not self._job.as_stock:
            # Without one, each replica would follow its own rows' gradient.
            kvstore = "local"
        before = self._optimizer, self._kvstore, self._updater
        with self._sized_as_in_stock():
            super().init_optimizer(kvstore, *args, **kwargs)
        if before[1] not in (None, self._kvstore):
            store.wait_for_updates(self._updated)
        if before != (self._optimizer, self._kvstore, self._updater):
            self._plan_updates()
        self._ready_to_fit()

    @contextlib.contextmanager
    def _sized_as_in_stock(self) -> Iterator[None]:
        """Stock's ``rescale_grad`` is for the last batch that ran, even if it was a ``score``'s."""
        assert self.binded
        group, bound = self._exec_group, self._exec_group.batch_size
        if self._job.as_stock and isinstance(group, SlicedGroup):
            group.batch_size = count_rows(group.data_shapes)
        try:
            yield
        finally:
            group.batch_size = bound

    def borrow_optimizer(self, shared_module: mx.mod.Module) -> None:
        super().borrow_optimizer(shared_module)
        if self._job.account.updates.optimizer is not self._optimizer:
            self._plan_updates()

    def _plan_updates(self) -> None:
        kind, on_kvstore = (
            self._kvstore.type if self._kvstore else "",
            bool(self._update_on_kvstore),
        )
        compressed = bool(self._compression_params)
        self._job.account.updates = Updates(self._optimizer, kind, on_kvstore, compressed)
        self._job.budget.version += self._job.options.memory_limit is not None
        if isinstance(self._exec_group, SlicedGroup):
            self._exec_group.check_memory()

    def load_optimizer_states(self, fname: str) -> None:
        if self._job.budget.limit and self._job.account.updates.begun and os.path.isfile(fname):
            # The old state and the new would not fit together.
            (self._kvstore._updater if self._update_on_kvstore else self._updater).states = {}
            self._job.budget.residents.clear()
        super().load_optimizer_states(fname)

    def prepare(self, data_batch: Any, sparse_row_id_fn: Any = None) -> None:
        self._pulls_rows |= sparse_row_id_fn is not None
        super().prepare(data_batch, sparse_row_id_fn=sparse_row_id_fn)

    def forward(self, data_batch: Any, is_train: bool | None = None) -> None:
        assert self.binded and self.params_initialized
        group, self._job.salt = self._exec_group, getattr(self._optimizer, "num_update", 0)
        if not isinstance(group, SlicedGroup):  # A subclass has bound a group of its own.
            super().forward(data_batch, is_train)
            return
        group.forward(data_batch, is_train)
        self._data_shapes, self._label_shapes = group.data_shapes, group.label_shapes

    def update(self) -> None:
        if isinstance(self._exec_group, SlicedGroup):
            self._exec_group.run_waiting_pass()
        if self._kvstore is not None and not self._updated:
            self._updated += self._exec_group.param_arrays
            # In a cycle, __del__ might come after the arrays' own.
            weakref.finalize(self, store.wait_for_updates, self._updated).atexit = False
        self._job.account.updates.begun = True
        if not self._update_on_kvstore or self._job.as_stock:
            super().update()
            return
        with store.catching_up(self._kvstore, self._exec_group):
            super().update()
        if getattr(self._exec_group, "has_sparse_weights", False) and not self._pulls_rows:
            store.pull_sparse_weights(self._kvstore, self._exec_group)

    def get_outputs(self, merge_multi_context: bool = True) -> list[Any]:
        """The last batch's outputs. Like the batch, they end in ``pad`` rows of filler."""
        return list(super().get_outputs(merge_multi_context))

    def get_input_grads(self, merge_multi_context: bool = True) -> list[Any]:
        """The gradients of the last batch's data; zero for filler."""
        return list(super().get_input_grads(merge_multi_context))
