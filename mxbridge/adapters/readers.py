"""Who reads a ``DataLoaderIter``, and what that reader needs of a short batch.

Stock's loops tell an iterator nothing, but their frame shows the module and what it reads for. This
file holds every look into that frame and into that module. Nothing here runs the module.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from types import FrameType
from typing import Any, Callable, Sequence

from mxnet import metric, model
from mxnet.base import MXNetError
from mxnet.io import DataDesc, PrefetchingIter
from mxnet.module import BaseModule
from mxnet.module.executor_group import DataParallelExecutorGroup

from ..batch.arrays import with_length
from ..batch.record import Batch
from ..batch.shares import fair_shares, module_shares
from ..sources.inspection import shadowed
from ..stream import Stream
from ..stream.last_batch import ReaderNeeds, repeats_error
from ..stream.pipeline import Pipeline

_VERBS = {
    BaseModule.fit.__code__: "fit",
    BaseModule.score.__code__: "score",
    BaseModule.predict.__code__: "predict",
    BaseModule.iter_predict.__code__: "predict",
    model._train_multi_device.__code__: "fit",
    model.FeedForward.score.__code__: "score",
    model.FeedForward.predict.__code__: "predict",
}
_METHODS = [
    "__getattr__",
    "__iter__",
    "__next__",
    "next",
    "iter_next",
    "peek",
    "_next_batch",
    "_epoch_of_fit",
]
_UP_TO_EIGHT_DEVICES = tuple((1,) * count for count in range(1, 9))
_SUMS = "sum_metric", "num_inst", "global_sum_metric", "global_num_inst"


def is_fit() -> bool:
    """Stock ``fit`` makes the same calls as ``predict(reset=False)``, but needs a whole pass."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_name == "__iter__":  # Ours, a subclass's or a wrapper's.
        frame = frame.f_back
    return bool(frame) and frame.f_code is BaseModule.fit.__code__


def asks_for_last_shapes(adapter: object) -> bool:
    frame: Any = _caller(adapter)
    while frame.f_back and frame.f_code.co_name in ("<listcomp>", "provide_data", "provide_label"):
        frame = frame.f_back
    return frame.f_code is PrefetchingIter.iter_next.__code__


def refuse_fit_without_labels(adapter: object) -> None:
    """Stock's ``bind`` would fail on a bare assertion."""
    frame = _caller(adapter)
    if frame.f_code is BaseModule.fit.__code__:
        module = frame.f_locals["self"]
        if not module.binded and type(module).bind.__module__.startswith("mxnet."):
            raise _no_labels("fit")


def meet(adapter: object, stream: Stream) -> PassReader:
    """The reader that is calling the adapter. The stream cuts its batches for that reader."""
    frame, options = _caller(adapter), stream.options
    verb, is_auto = _VERBS.get(frame.f_code, ""), options.last_batch == "auto"
    local = frame.f_locals if verb else {}
    reader = PassReader(verb)
    needs = ReaderNeeds((options.loads,) if options.devices else _UP_TO_EIGHT_DEVICES, least=2)
    if type(getattr(_leaf(local.get("self")), "_exec_group", None)) is DataParallelExecutorGroup:
        reader = StockReader(verb, local["self"], local.get("eval_metric"), is_auto)
        if is_auto:
            needs = reader.needs(stream.start().last_batch.size, local.get("merge_batches", False))
    elif verb and not isinstance(local.get("self"), BaseModule):
        objection = "FeedForward can't change its batch size"
        needs = ReaderNeeds(cuts_filler=verb == "predict", objection=objection)
    elif frame.f_globals.get("__name__", "").startswith("mxbridge.training"):
        needs = ReaderNeeds()
    if is_auto:
        if verb == "fit" and stream.pipeline.description.repeats:
            raise repeats_error("stock fit")
        stream.serve(needs)
    reader.skips_repeats = is_auto and bool(verb)
    return reader


class PassReader:
    """Any reader of a pass. ``verb`` is "fit", "score" or "predict" for one of stock's loops."""

    def __init__(self, verb: str) -> None:
        self.verb, self.skips_repeats = verb, False

    def next_batch(self, stream: Stream) -> Batch | None:
        batch = stream.next()
        while self.skips_repeats and batch is not None and batch.repeated:
            batch = stream.next()
        return batch


class StockReader(PassReader):
    """Stock's Module, BucketingModule or SequentialModule, in one of stock's loops."""

    def __init__(self, verb: str, module: Any, eval_metric: Any, is_auto: bool) -> None:
        super().__init__(verb)
        self._module, self._is_auto, self._is_chain = module, is_auto, hasattr(module, "_modules")
        self._metric = eval_metric
        #: The shapes and the bucket of the last batch that needed nothing done.
        self._usual: object = None

    def needs(self, size: int, merges_outputs: bool) -> ReaderNeeds:
        leaf = _leaf(self._module)
        group, loads = leaf._exec_group, tuple(leaf._work_load_list)
        share, outputs = group.slices[0].stop, [each.shape for each in group.execs[0].outputs]
        objection, larger = _try_one_more_row(leaf)
        if self._is_chain:
            objection = "SequentialModule can't change its batch size"
        by_rows = all(shape[0] == share for shape in outputs)
        by_rows &= all(s[0] == share + 1 for s in larger) if larger else not group.data_layouts[0]
        if merges_outputs and any(a[1:] != b[1:] for a, b in zip(outputs, larger)):
            objection = "predict joins time-major outputs along axis 0, unless merge_batches=False"
        if objection or (self.verb == "predict" and by_rows):
            return ReaderNeeds((), 1, len(loads), self.verb == "predict" and by_rows, objection)
        least = max(2, size // 2 // len(loads)) if self.verb == "fit" and leaf._aux_names else 1
        return ReaderNeeds((loads,) * (least * len(loads) > 1), least, len(loads))

    def next_batch(self, stream: Stream) -> Batch | None:
        batch = super().next_batch(stream)
        if batch is None or self._is_chain or (batch.shapes, batch.bucket_key) == self._usual:
            return batch
        module, pipeline = self._module, stream.pipeline
        rows, size = batch.rows + batch.pad, pipeline.last_batch.size
        buckets = getattr(module, "_buckets", {batch.bucket_key: module})
        leaf, self._usual = buckets.get(batch.bucket_key), None
        if leaf is None or not leaf.binded:
            leaf = self._bind_bucket(batch, pipeline)
        group, (data, labels) = leaf._exec_group, pipeline.descriptors(batch.shapes)
        self._check_inputs(leaf, data, labels)
        if self._is_auto and rows != group.slices[-1].stop:
            _once(leaf, "reshape", data, functools.partial(_reshape, leaf))
        even = rows == size and len(set(module_shares(size, group.workload))) == 1
        if self._is_auto and not even and _averaging_by_batch(self._metric):
            _once(group, "update_metric", self._metric, functools.partial(_by_rows, group, size))
        else:
            self._usual = batch.shapes, batch.bucket_key
        return batch

    def _bind_bucket(self, batch: Batch, pipeline: Pipeline) -> Any:
        """As stock would next, but to a full batch, whose size the optimizer may divide by."""
        module, rows = self._module, max(batch.rows + batch.pad, pipeline.last_batch.size)
        shapes = [with_length(*each, rows) for each in zip(batch.shapes, pipeline.fields.axes)]
        data, labels = pipeline.descriptors(shapes if self._is_auto else batch.shapes)
        current = module._curr_bucket_key
        module.switch_bucket(batch.bucket_key, data, labels or None)
        module.switch_bucket(current, None, None)
        return module._buckets[batch.bucket_key]

    def _check_inputs(self, leaf: Any, data: list[DataDesc], labels: list[DataDesc]) -> None:
        """Name what stock would fail on obscurely, or get wrong in silence."""
        if type(leaf).forward.__module__ != "mxnet.module.module":
            return
        bound, given = [*leaf._data_shapes, *(leaf._label_shapes or ())], data + labels
        if self.verb != "predict" and leaf._exec_group.label_layouts is None:
            raise _no_labels(self.verb)
        names = [desc.name for desc in bound]
        if len(set(names)) == len(given) and any(
            desc.name in names and desc.name != name for desc, name in zip(given, names)
        ):
            raise ValueError(
                f"stock Module takes inputs by position and is bound to {names}, but this adapter "
                f"gives {[desc.name for desc in given]}. Name them in the module's order."
            )
        changed = [(old, new) for old, new in zip(bound, given) if old.shape != new.shape]
        if changed and changed[0][1] in labels:
            raise ValueError(
                f"the label {changed[0][1].name!r} has shape {changed[0][1].shape} after "
                f"{changed[0][0].shape}, and stock Module reshapes only when the data's shape "
                "changes. Use mxbridge.Module, or pad the label to one shape."
            )


def _caller(adapter: object) -> FrameType:
    """The frame that has called the adapter, past the methods of the adapter or a subclass."""
    frame: Any = sys._getframe(2)
    # Reading a frame's locals keeps them alive, so the name is tested first.
    while frame.f_code.co_name in _METHODS and frame.f_locals.get("self") is adapter:
        if frame.f_back is None:
            break
        frame = frame.f_back
    return frame


def _leaf(module: Any) -> Any:
    """The plain Module that gives a module's outputs."""
    if getattr(module, "_modules", None):
        return _leaf(module._modules[-1])
    return getattr(module, "_curr_module", module)


def _no_labels(verb: str) -> ValueError:
    return ValueError(
        f"stock Module's {verb} needs labels, and it has none here. Use mxbridge.Module, or give "
        "the adapter a label_name and bind the module with provide_label."
    )


def _try_one_more_row(leaf: Any) -> tuple[str, Sequence[tuple[int, ...]]]:
    """Why the module can't change its batch size, or else its output shapes with one more row."""
    arguments, shapes = leaf._exec_group.execs[0].arg_dict, {}
    for desc in [*leaf._data_shapes, *(leaf._label_shapes or ())]:
        shape, axis = arguments[desc.name].shape, DataDesc.get_batch_axis(desc.layout)
        if arguments[desc.name].stype != "default":
            return f"MXNet can't reshape the sparse input {desc.name!r}", ()
        shapes[desc.name] = with_length(shape, axis, shape[axis] + 1)
    try:
        found, outputs, _ = leaf.symbol.infer_shape_partial(**shapes)
    except MXNetError:
        return "the batch size is written into its symbol", ()
    for name, shape in zip(leaf.symbol.list_arguments(), found):
        if name not in [*shapes, *leaf._label_names] and shape != arguments[name].shape:
            return f"{name!r} has the batch size in its shape", ()
    return "", outputs


def _once(thing: object, name: str, expected: object, replacement: Callable[..., None]) -> None:
    """Replace a method for its next call, if that call's first argument is the expected one."""

    def method(*args: Any, **keywords: Any) -> None:
        delattr(thing, name)
        (replacement if args[:1] == (expected,) else getattr(thing, name))(*args, **keywords)

    setattr(thing, name, method)


def _reshape(leaf: Any, data: list[DataDesc], labels: list[DataDesc] | None = None) -> None:
    """Stock's ``reshape``, for any number of rows that gives each device one."""
    group, rows = leaf._exec_group, data[0][1][DataDesc.get_batch_axis(data[0].layout)]
    size, loads = group.batch_size, group.workload
    if len(module_shares(rows, loads)) < len(loads) <= rows:
        loads = fair_shares(rows, loads)
    # A batch without labels leaves the module its label inputs, whether bound or inferred.
    labels = labels or [
        DataDesc(desc.name, with_length(desc.shape, axis, rows), desc.dtype, desc.layout)
        for desc, axis in zip(leaf._label_shapes or (), group.label_layouts or ())
    ]
    with shadowed(group, workload=loads), contextlib.ExitStack() as stack:
        for executor in () if labels else group._default_execs or group.execs:
            stack.enter_context(
                shadowed(executor, reshape=functools.partial(executor.reshape, True))
            )
        leaf.reshape(data, labels or None)
    group.batch_size = size  # init_optimizer takes rescale_grad from this.


def _averaging_by_batch(given: Any) -> list[metric.EvalMetric]:
    if isinstance(given, metric.CompositeEvalMetric):
        return [each for child in given.metrics for each in _averaging_by_batch(child)]
    return [given] if isinstance(given, (metric.MSE, metric.MAE, metric.RMSE)) else []


def _by_rows(group: Any, size: int, given: Any, *args: Any) -> None:
    """Stock's ``update_metric``, for metrics that would count each share as one instance."""
    weights = iter([(rows.stop - rows.start) * len(group.slices) / size for rows in group.slices])
    update_dict, averages = given.update_dict, _averaging_by_batch(given)

    def weighted(labels: object, outputs: object) -> None:
        before = [(each, name, getattr(each, name)) for each in averages for name in _SUMS]
        update_dict(labels, outputs)
        weight = next(weights)
        for each, name, old in before:
            setattr(each, name, old + (getattr(each, name) - old) * weight)

    with shadowed(given, update_dict=weighted):
        group.update_metric(given, *args)
