"""``fit``, ``score`` and ``predict`` over any source, for Module and BucketingModule alike.

The loops make stock's calls on an iterator and on the module, in stock's order. Callbacks read
``param.locals``, so the local variables have stock's names too.
"""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any, Callable, Iterator, Mapping, Sequence, Union

import mxnet as mx
import numpy as np
from mxnet.base import _as_list
from mxnet.io import DataBatch
from mxnet.metric import EvalMetric
from mxnet.model import BatchEndParam
from mxnet.module import BaseModule
from mxnet.ndarray import NDArray

from ..batch import arrays
from ..batch.casting import to_ndarray
from ..memory.planner import Options
from ..sources.base import taken_over
from ..sources.inspection import shadowed
from .checkpoint.saver import Saver, folder_for_fit
from .executor_group import Job, Output, SlicedGroup
from .sources import Inputs, OpenSource
from .stock import in_legacy_mode, joining_axis

Callbacks = Union[Callable[..., Any], Sequence[Callable[..., Any]], None]
RowIds = Union[Callable[[DataBatch], Mapping[str, NDArray]], None]


class Loops(BaseModule):
    """What Module and BucketingModule share."""

    _job: Job
    #: The sources that ``fit`` keeps open, with their workers and their places.
    _open_sources: Any = ()
    _inputs: Callable[[], Inputs]

    def fit(
        self,
        train_data: Any,
        eval_data: Any = None,
        eval_metric: Any = None,
        epoch_end_callback: Callbacks = None,
        batch_end_callback: Callbacks = None,
        kvstore: str | mx.kv.KVStore | None = "local",
        optimizer: str | mx.optimizer.Optimizer = "sgd",
        optimizer_params: Any = (("learning_rate", 0.01),),
        eval_end_callback: Callbacks = None,
        eval_batch_end_callback: Callbacks = None,
        initializer: mx.init.Initializer = mx.init.Uniform(0.01),  # noqa: B008  (as in stock)
        arg_params: Mapping[str, NDArray] | None = None,
        aux_params: Mapping[str, NDArray] | None = None,
        allow_missing: bool = False,
        force_rebind: bool = False,
        force_init: bool = False,
        begin_epoch: int = 0,
        num_epoch: int | None = None,
        validation_metric: Any = None,
        monitor: mx.mon.Monitor | None = None,
        sparse_row_id_fn: RowIds = None,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
    ) -> None:
        """Stock ``fit``, over any source.

        :param eval_metric: By default the accuracy, or without labels the loss.
        :param checkpoint: A folder in which to save the job at each epoch's end and on SIGTERM.
            If it holds a checkpoint, the job goes on from there.
        :param checkpoint_every: Also save after every so many batches.
        """
        assert num_epoch is not None, "please specify number of epochs"
        if eval_metric is None:
            eval_metric = "acc" if self._inputs().labels else "loss"
        validation_metric = eval_metric if validation_metric is None else validation_metric
        eval_metric = mx.metric.create(eval_metric)

        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(folder_for_fit(checkpoint, checkpoint_every))
            stack.enter_context(shadowed(self, _open_sources=[]))
            for source in [train_data] if eval_data is None else [train_data, eval_data]:
                self._open_sources.append(stack.enter_context(self._opened(source)))
            train = self._open_sources[0]

            self.bind(**train.shapes_to_bind(), for_training=True, force_rebind=force_rebind)
            stack.enter_context(shadowed(self._job, declared=train.fields))
            if (last_rows := train.last_rows) and (group := self._own_group()):
                group.check_rows(last_rows)
            if monitor is not None:
                self.install_monitor(monitor)
            self.init_params(
                initializer=initializer,
                arg_params=arg_params,
                aux_params=aux_params,
                allow_missing=allow_missing,
                force_init=force_init,
            )
            self.init_optimizer(
                kvstore=kvstore, optimizer=optimizer, optimizer_params=optimizer_params
            )
            train.rewind()
            if saver := folder and Saver(self, train, eval_metric, folder, checkpoint_every):
                begin_epoch = stack.enter_context(saver).start(begin_epoch, num_epoch)

            for epoch in range(begin_epoch, num_epoch):
                tic = time.time()
                eval_metric.reset()
                nbatch, next_data_batch, data_iter = (saver or train).start_pass()
                eval_name_vals = None
                while next_data_batch is not None:
                    data_batch = next_data_batch
                    if monitor is not None:
                        monitor.tic()
                    self.forward_backward(data_batch)
                    self.update()
                    self._count(eval_metric, data_batch)

                    next_data_batch = next(data_iter, None)
                    end_of_batch = next_data_batch is None
                    train.in_mid_pass = not end_of_batch
                    if not end_of_batch:
                        self.prepare(next_data_batch, sparse_row_id_fn=sparse_row_id_fn)
                    if monitor is not None:
                        monitor.toc_print()
                    if end_of_batch:
                        eval_name_vals = eval_metric.get_global_name_value()
                    if batch_end_callback:
                        batch_end_params = BatchEndParam(epoch, nbatch, eval_metric, locals())
                        _call(batch_end_callback, batch_end_params)
                    nbatch += 1
                    if saver:
                        saver.end_batch(end_of_batch)

                if not (saver and saver.resumes_in_validation):
                    for name, value in eval_name_vals or eval_metric.get_global_name_value():
                        self.logger.info("Epoch[%d] Train-%s=%f", epoch, name, value)
                    self.logger.info("Epoch[%d] Time cost=%.3f", epoch, time.time() - tic)
                    # All devices get the mean of their auxiliary states.
                    arg_params, aux_params = self.get_params()
                    self.set_params(arg_params, aux_params)
                    _call(epoch_end_callback, epoch, self.symbol, arg_params, aux_params)

                if eval_data is not None:
                    watching = saver.validating if saver else contextlib.nullcontext
                    with watching(eval_batch_end_callback) as callbacks:
                        res = self.score(
                            eval_data,
                            validation_metric,
                            score_end_callback=eval_end_callback,
                            batch_end_callback=callbacks,
                            epoch=epoch,
                        )
                    for name, value in res:
                        self.logger.info("Epoch[%d] Validation-%s=%f", epoch, name, value)

                if saver:
                    saver.end_epoch()
                else:
                    train.batches.reset()
        train.leave_reset()

    def score(
        self,
        eval_data: Any,
        eval_metric: Any,
        num_batch: int | None = None,
        batch_end_callback: Callbacks = None,
        score_end_callback: Callbacks = None,
        reset: bool = True,
        epoch: int = 0,
        sparse_row_id_fn: RowIds = None,
    ) -> list[tuple[str, float]]:
        """Stock ``score``, over any source, with each row counted once."""
        eval_metric, actual_num_batch = mx.metric.create(eval_metric), 0
        eval_metric.reset()
        batches = self._forward_each(eval_data, num_batch, reset, sparse_row_id_fn, True)
        with contextlib.closing(batches):
            for nbatch, eval_batch in batches:
                self._count(eval_metric, eval_batch)
                _call(batch_end_callback, BatchEndParam(epoch, nbatch, eval_metric, locals()))
                actual_num_batch += 1
        _call(score_end_callback, BatchEndParam(epoch, actual_num_batch, eval_metric, locals()))
        return eval_metric.get_name_value()

    def iter_predict(
        self,
        eval_data: Any,
        num_batch: int | None = None,
        reset: bool = True,
        sparse_row_id_fn: RowIds = None,
    ) -> Iterator[tuple[list[NDArray], int, DataBatch]]:
        """Yields each batch's outputs without filler, its number and the batch."""
        for nbatch, batch in self._forward_each(eval_data, num_batch, reset, sparse_row_id_fn):
            yield self._gathered([self._on_host(batch)], merge=True)[0], nbatch, batch

    def predict(
        self,
        eval_data: Any,
        num_batch: int | None = None,
        merge_batches: bool = True,
        reset: bool = True,
        always_output_list: bool = False,
        sparse_row_id_fn: RowIds = None,
    ) -> Any:
        """Stock ``predict``, over any source, with each row's outputs once."""
        if isinstance(eval_data, (NDArray, np.ndarray)):
            name, dtype = self.data_names[0], np.dtype(self.data_shapes[0].dtype)
            batch = DataBatch([to_ndarray(name, eval_data, dtype, True)[0]])
            self.forward(batch, is_train=False)
            return self._gathered([self._on_host(batch)[:1]], merge=True)[0][0]
        batches = self._forward_each(eval_data, num_batch, reset, sparse_row_id_fn)
        found = self._gathered([self._on_host(batch) for _, batch in batches], merge_batches)
        if not found or not merge_batches:
            return found
        return found[0][0] if len(found[0]) == 1 and not always_output_list else found[0]

    def forward_backward(self, data_batch: Any) -> None:
        with shadowed(self._job, at_once=True):
            super().forward_backward(data_batch)

    def _new_job(self, options: Options, group2ctxs: Any) -> Job:
        if options.memory_limit is not None and group2ctxs:
            raise ValueError("memory_limit can't plan for group2ctxs. Use micro_batch.")
        return Job(options)

    def _own_group(self) -> SlicedGroup | None:
        """The current executor group, unless a subclass has bound one of its own."""
        group = vars(self).get("_curr_module", self)._exec_group
        return group if isinstance(group, SlicedGroup) else None

    def _forward_each(
        self, data: Any, count: int | None, reset: bool, row_ids: RowIds, labelled: bool = False
    ) -> Any:
        """Yields each batch with its number, after its prediction pass."""
        assert self.binded and self.params_initialized
        with self._opened(data, labelled, reset) as source:
            declared = source.fields
            for number, batch in enumerate(source.first_batches(count, reset)):
                if getattr(batch, "repeated", False):
                    continue
                with shadowed(self._job, declared=declared):
                    self.prepare(batch, sparse_row_id_fn=row_ids)
                    self.forward(batch, is_train=False)
                yield number, batch

    def _count(self, metric: EvalMetric, batch: DataBatch | list[DataBatch]) -> None:
        if isinstance(batch, list):
            self.update_metric(metric, [part.label for part in batch], pre_sliced=True)
        else:
            self.update_metric(metric, batch.label)

    @in_legacy_mode
    def _on_host(self, batch: DataBatch) -> list[Output]:
        """Complete copies, which also keep a loop over batches from outrunning the engine."""
        own = type(self).get_outputs.__module__.startswith(("mxbridge.", "mxnet."))
        if own and (group := self._own_group()):
            outputs = [group.output(index) for index in range(len(self.output_names))]
        else:  # A subclass's outputs are trimmed as stock does.
            pad = getattr(batch, "pad", None) or 0
            outputs = [Output([each[: len(each) - pad]]) for each in self.get_outputs()]
        return [Output([_joined([part], 0) for part in parts], axes) for parts, axes in outputs]

    @in_legacy_mode
    def _gathered(self, batches: list[list[Output]], merge: bool) -> list[list[NDArray]]:
        """The outputs of each batch, or with ``merge`` of all as one, in their final place."""
        if merge and batches:
            own_parts = ((own[0], [p for each in own for p in each.parts]) for own in zip(*batches))
            batches = [[first._replace(parts=parts) for first, parts in own_parts]]
        found = [[_joined(each.parts, joining_axis(*each)) for each in own] for own in batches]
        size = sum(each.size * each.dtype().itemsize for own in found for each in own)
        place = self._job.options.devices[0] if self._job.has_room_for(size) else mx.cpu()
        return [[each.as_in_context(place) for each in own] for own in found]

    def _opened(self, source: Any, labelled: bool = True, reset: bool = True) -> Any:
        """A context for the source: as ``fit`` has it open, or else newly opened."""
        for opened in self._open_sources:
            if opened.source is source:
                if opened.in_mid_pass:
                    raise taken_over(type(source).__name__)
                return contextlib.nullcontext(opened)
        return contextlib.closing(OpenSource(source, self, self._inputs(), labelled, reset))


def _call(callbacks: Callbacks, *arguments: Any) -> None:
    for callback in _as_list(callbacks or []):
        callback(*arguments)


def _joined(parts: list[NDArray], axis: int) -> NDArray:
    return arrays.join([(part, 0, part.shape[axis]) for part in parts], axis)
