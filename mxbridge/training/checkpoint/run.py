"""One ``fit`` with checkpoints. Stock's loop runs it, with this as its iterator and callbacks.

MXNet's generator can't be saved, and seeding it costs as much as a small step. So it is seeded
every so many batches, and a resumed job first runs the steps since then again, with the user's
callbacks left out and the results thrown away. That leaves the generator where it was.
"""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, Callable, Iterator

import mxnet as mx
from mxnet.base import _as_list

from ..sources import Opened
from . import generators
from .record import Moment, Record, Stage
from .sigterm import Sigterm

#: Changing it changes the draws of a job that an earlier release began.
_SEED_EVERY = 100


class Run:
    def __init__(
        self, module: Any, train: Opened, options: dict[str, Any], path: Any, every: int | None
    ) -> None:
        self._train, self._every, self._sigterm = train, every, Sigterm()
        self._stack, self._options = contextlib.ExitStack(), dict(options)
        # A GPU's kernels don't repeat their bits anyway.
        self._exact = all(ctx.device_type != "gpu" for ctx in module._job.options.devices)
        self._metric = options["eval_metric"]
        if not isinstance(self._metric, mx.metric.EvalMetric):
            self._metric = mx.metric.create(self._metric)
        self.record = Record(module, train, self._options, path, self._metric)
        #: The batch that a resumed job would start from, and the source's position before it.
        self._restart: tuple[int, Any] = 0, None
        #: The generators as they were before the batch that fit has read ahead, if it is to save.
        self._before_read: generators.States | None = None
        self._before_validation: generators.States | None = None
        self._voted: Callable[[], bool] = lambda: False
        self._stopping = False

    def __enter__(self) -> Run:
        with self._stack as stack:
            stack.enter_context(self._sigterm)
            stack.enter_context(contextlib.closing(self.record))
            self.record.open()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def options(self) -> dict[str, Any]:
        """The arguments for stock's ``fit``."""
        given = self._options
        theirs = {
            name: _as_list(given.get(f"{name}_end_callback") or [])
            for name in ("batch", "epoch", "eval_batch")
        }
        validation_metric = given.get("validation_metric")
        return {
            **given,
            "train_data": self,
            "begin_epoch": self.record.epoch,
            "eval_metric": self._metric,
            "validation_metric": given["eval_metric"]
            if validation_metric is None
            else validation_metric,
            "batch_end_callback": lambda param: self._after_batch(theirs["batch"], param),
            "epoch_end_callback": lambda *args: self._after_epoch(theirs["epoch"], *args),
            "eval_batch_end_callback": [*theirs["eval_batch"], self._in_validation],
        }

    @property
    def provide_data(self) -> Any:
        return self._train.batches.provide_data

    @property
    def provide_label(self) -> Any:
        return self._train.batches.provide_label

    def __iter__(self) -> Iterator[Any]:
        self.record.seek_source()
        # An adapter knows from the frames named __iter__ that it is fit that asks.
        batches = iter(self._train.batches)
        self.record.order.begin_pass()
        return self._epoch(batches)

    def reset(self) -> None:
        """The last thing that stock's ``fit`` does in an epoch."""
        record = self.record
        if self._before_validation:
            # A resumed job opens the validation data at another time, and so draws differently.
            generators.set_states(self._before_validation)
        record.start_epoch()
        self._train.batches.reset()
        self._stopping = any(record.workers.each(lambda: self._sigterm.pending))
        self._save(Stage.EPOCH, (0, None))

    def _epoch(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Between a yield and the next read, stock trains the batch. Its callbacks come after."""
        record, order = self.record, self.record.order
        record.batch = record.saved_restart()
        batches = order.skip(batches, record.batch)
        before = order.position()
        self._restart = record.batch, before
        batch = next(batches, None)
        if not record.batch:
            record.seed_mxnet(Moment.READ)
        self._voted = self._vote()
        for number in itertools.count(record.batch + 1):
            if batch is None:
                break
            yield batch
            record.batch, self._stopping = number, self._voted()
            if record.has_caught_up():
                record.restore_in_epoch()
            if self._is_due() or number % _SEED_EVERY == 0:
                record.seed_mxnet(Moment.READ)
                self._restart = number - 1, before
            elif not self._exact:
                self._restart = number - 1, before
            before, batch = order.position(), self._read(batches)
        mx.nd.waitall()  # Stock would read BatchNorm's statistics as a backward pass writes them.
        if record.saved and not record.has_caught_up():
            raise order.too_short(record.saved.summary["batch"])

    def _vote(self) -> Callable[[], bool]:
        """Whether to stop after the step that begins now. All workers must stop at the same one."""
        workers, sigterm = self.record.workers, self._sigterm
        if self.record.saved:
            if sigterm.pending and workers.count == 1:
                sigterm.deliver()  # There is nothing new to save yet.
            return lambda: False
        if workers.count == 1:
            return lambda: sigterm.pending
        votes = workers.vote(sigterm.pending)
        return lambda: bool(votes.asnumpy()[0])

    def _read(self, batches: Iterator[Any]) -> Any:
        saves = self._stopping or self._is_due()
        self._before_read = generators.get_states() if saves else None
        try:
            return next(batches, None)
        except Exception:
            # A SIGTERM to the whole process group ends a loader's workers too.
            if self._may_stop_alone():
                self._stopping = True
                self._save(Stage.STEP, self._restart, self._before_read or generators.get_states())
            raise

    def _after_batch(self, callbacks: list[Any], param: Any) -> None:
        record, number = self.record, self.record.batch - 1
        resumes = record.saved is not None and record.has_caught_up()
        if not record.saved or (resumes and record.saved_stage() is Stage.STEP):
            param = param._replace(nbatch=number, locals={**param.locals, "nbatch": number})
            for callback in callbacks:
                callback(param)
            if self._stopping or (self._is_due() and not param.locals["end_of_batch"]):
                self._save(Stage.BATCH_CALLBACKS, self._restart, self._before_read)
        if resumes and record.saved_stage() is not Stage.EPOCH_CALLBACKS:
            record.go_on()
        if self._is_due():
            record.seed_mxnet(Moment.CALLBACKS)
        if not param.locals["end_of_batch"]:
            self._voted = self._vote()

    def _after_epoch(self, callbacks: list[Any], *args: Any) -> None:
        if self.record.saved:
            self.record.restore_in_epoch()
            self.record.go_on()
        else:
            for callback in callbacks:
                callback(*args)
        self._before_validation = generators.get_states()
        self.record.keep_metric()

    def _in_validation(self, param: Any) -> None:
        # Several workers may validate on different numbers of batches, so they can't vote here.
        if self._may_stop_alone():
            self._stopping, now = True, generators.get_states()
            assert self._before_validation
            generators.set_states(self._before_validation)
            self._save(Stage.EPOCH_CALLBACKS, self._restart, self._before_validation)
            generators.set_states(now)

    def _may_stop_alone(self) -> bool:
        return self._sigterm.pending and self.record.workers.count == 1 and not self.record.saved

    def _is_due(self) -> bool:
        return self._every is not None and self.record.steps() % self._every == 0

    def _save(
        self, stage: Stage, restart: tuple[int, Any], before_read: generators.States | None = None
    ) -> None:
        self.record.save(stage, *restart, before_read)
        if self._stopping:
            self._stopping = False
            self._sigterm.deliver()
