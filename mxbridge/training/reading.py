"""``fit``, ``score`` and ``predict`` over any source, for Module and BucketingModule alike."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from typing import TYPE_CHECKING, Any, Callable, Iterator, Sequence

import mxnet as mx
import numpy as np
from mxnet.base import _as_list
from mxnet.io import DataBatch, DataDesc, DataIter
from mxnet.module import BaseModule
from mxnet.ndarray import NDArray

from ..batch import arrays
from ..batch.casting import to_ndarray
from ..memory.slicer import Options
from ..slicing.joining import merge
from ..slicing.tracing import Value
from ..sources.base import taken_over
from ..sources.data_batch import descriptors
from .feeding import mismatch
from .job import Job
from .sources import Opened, open_for
from .stock import in_legacy_mode

if TYPE_CHECKING:
    from .executor_group import SlicedGroup

_FIT, _SCORE = inspect.signature(BaseModule.fit), inspect.signature(BaseModule.score)


class Reader(BaseModule):
    """Leaves the loops to stock, so that a DataIter gets stock's calls in stock's order."""

    _job: Job
    #: While ``fit`` runs: its training source, and all the sources that it has opened.
    _fitting: Opened | None = None
    _opened: Sequence[Opened] = ()
    _stack = contextlib.ExitStack()

    @classmethod
    def _new_job(cls, context: Any, loads: Any, group2ctxs: Any, *keywords: Any) -> Job:
        options = Options(context, loads, *keywords)
        if options.memory_limit is not None and group2ctxs:
            raise ValueError(
                "memory_limit plans for whole replicas, not group2ctxs. Use micro_batch."
            )
        return Job(options)

    @classmethod
    def _loaded_as(cls) -> type:
        """The class that ``load`` makes."""
        return cls

    def _group(self) -> SlicedGroup:
        """The executor group that ran the last batch."""
        raise NotImplementedError

    def _inputs(self) -> tuple[mx.sym.Symbol, list[str], list[str]]:
        """The symbol, and the names of its data and of its labels."""
        raise NotImplementedError

    def fit(
        self,
        train_data: Any,
        eval_data: Any = None,
        eval_metric: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Stock ``fit``, over any source. Without labels, the default metric is the loss."""
        if eval_metric is None:
            eval_metric = "acc" if self._inputs()[2] or self._job.as_stock else "loss"
        if self._job.as_stock:
            super().fit(train_data, eval_data, eval_metric, *args, **kwargs)
            return
        options = _arguments(_FIT, train_data, eval_data, eval_metric, *args, **kwargs)
        with contextlib.ExitStack() as stack:
            for name in "_fitting", "_opened", "_stack":
                stack.callback(setattr, self, name, getattr(self, name))
            stack.callback(setattr, self._job, "declared", self._job.declared)
            train = stack.enter_context(open_for(self, train_data, True))
            self._fitting, self._opened, self._stack = train, [train], stack
            _show(options, "batch_end_callback", "train_data", train)
            self._fit_opened(train, {**options, "train_data": train.batches})
        train.leave_reset()

    def _fit_opened(self, train: Opened, options: dict[str, Any]) -> None:
        super().fit(**options)

    def _declared_for_fit(self, data_shapes: Any, label_shapes: Any) -> tuple[Any, Any]:
        """For ``bind``. In ``fit``, it notes the iterator's fields, and binds only the module's."""
        train = self._fitting
        if train is None or train.declared is not None:
            return data_shapes, label_shapes
        holder = DataBatch([], provide_data=data_shapes, provide_label=label_shapes)
        train.declared = self._job.declared = (
            descriptors(holder, "data"),
            descriptors(holder, "label"),
        )
        symbol, data, labels = self._inputs()
        fields = [*train.declared[0], *train.declared[1]]
        # To stock, a label that the module wasn't told of is an input all the same.
        labels = labels or [d.name for d in train.declared[1] if d.name in symbol.list_arguments()]
        found = [[desc for desc in fields if desc.name in side] for side in (data, labels)]
        found[1] = [desc for desc in found[1] if desc not in found[0]]
        if self.binded:
            self._check_names(train.declared, True)
        elif not {*data, *labels} <= {desc.name for desc in fields}:
            raise mismatch(data, labels, *([d.name for d in side] for side in train.declared))
        return (found[0], found[1] or None) if found[0] else (data_shapes, label_shapes)

    def _ready_to_fit(self) -> None:
        """For ``init_optimizer``, the last thing that stock's ``fit`` does before it reads."""
        if self._fitting is not None:
            self._fitting.rewind()

    def forward_backward(self, data_batch: Any) -> None:
        self._job.at_once = True
        try:
            super().forward_backward(data_batch)
        finally:
            self._job.at_once = False

    def score(self, eval_data: Any, eval_metric: Any, *args: Any, **kwargs: Any) -> Any:
        """Stock ``score``, over any source, with each row counted once."""
        if self._job.as_stock:
            return super().score(eval_data, eval_metric, *args, **kwargs)
        options = _arguments(_SCORE, eval_data, eval_metric, *args, **kwargs)
        with self._reading(eval_data, options.get("reset", True), True) as source:
            for name in "batch_end_callback", "score_end_callback":
                _show(options, name, "eval_data", source)
            return super().score(**{**options, "eval_data": source.batches})

    def iter_predict(
        self,
        eval_data: Any,
        num_batch: int | None = None,
        reset: bool = True,
        sparse_row_id_fn: Any = None,
    ) -> Iterator[tuple[list[NDArray], int, DataBatch]]:
        """Yields each batch's outputs (its real rows, on the host), its number and the batch."""
        if self._job.as_stock:
            yield from super().iter_predict(eval_data, num_batch, reset, sparse_row_id_fn)
            return
        assert self.binded and self.params_initialized
        outside = self._job.declared
        with self._reading(eval_data, reset, False) as source:
            if reset:
                source.batches.reset()
            # Stock reads one batch too many, which an iterator that is to go on would lose.
            as_stock = reset and source.is_direct and num_batch is not None
            batches = itertools.islice(source.batches, num_batch and num_batch + as_stock)
            for number, batch in enumerate(batches):
                if number == num_batch:
                    break
                self._job.declared = source.declared or outside
                self.prepare(batch, sparse_row_id_fn=sparse_row_id_fn)
                self.forward(batch, is_train=False)
                outputs, self._job.declared = self._real_outputs(), outside
                yield outputs, number, batch

    def predict(
        self,
        eval_data: Any,
        num_batch: int | None = None,
        merge_batches: bool = True,
        reset: bool = True,
        always_output_list: bool = False,
        sparse_row_id_fn: Any = None,
    ) -> Any:
        """Stock ``predict``, over any source. The outputs are gathered on the host."""
        if self._job.as_stock:
            options = num_batch, merge_batches, reset, always_output_list, sparse_row_id_fn
            self._job.gathering = True
            try:
                return super().predict(eval_data, *options)
            finally:
                self._job.gathering = False
        if isinstance(eval_data, (NDArray, np.ndarray)):
            name, dtype = self.data_names[0], np.dtype(self.data_shapes[0].dtype)
            return _on_host(super().predict(to_ndarray(name, eval_data, dtype, True)[0]))
        batches, values = [], []
        for outputs, _, _ in self.iter_predict(eval_data, num_batch, reset, sparse_row_id_fn):
            results = self._group().finished().results
            batches.append((outputs, results.rows))
            values.append([in_legacy_mode(results.value)(index) for index in range(len(outputs))])
        if not batches or not merge_batches:
            return [outputs for outputs, _ in batches]
        merged = [
            _joined(name, [own[i] for own in values], [(own[i], rows) for own, rows in batches])
            for i, name in enumerate(self.output_names)
        ]
        return merged[0] if len(merged) == 1 and not always_output_list else merged

    @in_legacy_mode
    def _real_outputs(self) -> list[NDArray]:
        step = self._group().finished()
        if type(self).get_outputs.__module__.startswith(("mxbridge.", "mxnet.")):
            outputs = [step.results.whole(i, mx.cpu()) for i in range(len(self.output_names))]
        else:  # A subclass's own outputs, trimmed as stock does.
            outputs = [each[: each.shape[0] - step.facts.pad] for each in self.get_outputs()]
        return list(map(_on_host, outputs))

    @contextlib.contextmanager
    def _reading(self, source: Any, reset: bool, need_labels: bool) -> Iterator[Opened]:
        # Wrapping starts a pass, so it would lose the place that reset=False asks to keep.
        if not reset and not isinstance(source, DataIter):
            raise ValueError(
                f"reset=False needs an iterator that keeps its place, which a "
                f"{type(source).__name__} doesn't. Wrap it in a DataLoaderIter first."
            )
        with contextlib.ExitStack() as stack:
            opened = next((each for each in self._opened if each.source is source), None)
            if opened and opened.in_mid_pass:
                raise taken_over(type(source).__name__)
            if opened is None and need_labels and reset and len(self._opened) == 1:
                # The first source that fit validates on stays open, with its workers and its place.
                opened = self._stack.enter_context(open_for(self, source, True))
                self._opened = [*self._opened, opened]
            opened = opened or stack.enter_context(open_for(self, source, need_labels, reset))
            if opened.declared is None:
                sides = (descriptors(opened.batches, side) for side in ("data", "label"))
                opened.declared = next(sides), next(sides)
                self._check_names(opened.declared, need_labels)
            stack.callback(setattr, self._job, "declared", self._job.declared)
            self._job.declared = opened.declared
            yield opened

    def _check_names(self, declared: Sequence[Sequence[DataDesc]], need_labels: bool) -> None:
        """Each side must have all of the module's names, or none: then it goes by position."""
        _, data, labels = self._inputs()
        names = [[desc.name for desc in side] for side in declared]
        for wanted in [data, labels][: 1 + need_labels]:
            if 0 < sum(name in names[0] + names[1] for name in wanted) < len(wanted):
                raise mismatch(data, labels, *names)


def _arguments(signature: inspect.Signature, *args: Any, **kwargs: Any) -> dict[str, Any]:
    given = signature.bind(None, *args, **kwargs).arguments
    return {name: value for name, value in given.items() if name != "self"}


def _show(options: dict[str, Any], option: str, name: str, source: Opened) -> None:
    """Have these callbacks find the user's own source under ``name`` in ``param.locals``."""

    def shown(callback: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def call(param: Any) -> Any:
            source.in_mid_pass = source.is_direct and not param.locals.get("end_of_batch", True)
            try:
                return callback(param._replace(locals={**param.locals, name: source.source}))
            finally:
                source.in_mid_pass = False

        return call

    if options.get(option):
        options[option] = [shown(callback) for callback in _as_list(options[option])]


def _on_host(output: NDArray) -> NDArray:
    # A complete copy, which also keeps a loop over batches from outrunning the engine.
    return arrays.join([(output, 0, output.shape[0])], 0)


@in_legacy_mode
def _joined(name: str, values: list[Value], parts: list[tuple[NDArray, int]]) -> NDArray:
    """One output of all batches."""
    rows = values[0].rows
    axis = rows.axis if rows else 0
    others = {arrays.with_length(part.shape, axis, 0) for part, _ in parts}
    if len(others) > 1:
        raise ValueError(
            f"output {name!r} changes shape between batches, so they can't be joined. Pass "
            "merge_batches=False."
        )
    if rows and rows.turns > 1 and len({value.shape_for(1) for value in values}) == 1:
        return merge(values[0], parts, mx.cpu())
    return arrays.join([(part, 0, part.shape[axis]) for part, _ in parts], axis)
