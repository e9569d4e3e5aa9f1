"""Who reads a ``DataLoaderIter``, and what that reader needs of a short batch.

Stock's loops tell an iterator nothing, but their frame shows the module and what it reads for. This
file holds every look into that frame and into that module. Nothing here runs the module.
"""

from __future__ import annotations

import contextlib
import functools
import json
import sys
from types import SimpleNamespace
from typing import Any, Callable, Iterator, Sequence

from mxnet import model, symbol, util
from mxnet.base import MXNetError
from mxnet.executor import Executor
from mxnet.io import DataDesc, PrefetchingIter
from mxnet.module import BaseModule
from mxnet.module.executor_group import DataParallelExecutorGroup

from .. import metrics
from ..batch.arrays import with_length
from ..batch.record import Batch
from ..batch.shares import fair_shares, module_shares
from ..sources.inspection import shadowed
from ..stream import Stream
from ..stream.last_batch import ReaderNeeds, check_split, repeats_error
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
_READING = "__iter__", "__next__", "next", "iter_next", "peek", "_epoch_of_fit"
_UP_TO_EIGHT_DEVICES = tuple((1,) * count for count in range(1, 9))


def _caller(*names: str, owner: object = None) -> Any:
    """The frame that has called the adapter, past functions of these names and this ``self``."""
    frame: Any = sys._getframe(2)
    # Reading a frame's locals keeps them alive, so the name is tested first.
    while frame.f_back and frame.f_code.co_name in names:
        if owner is not None and frame.f_locals.get("self") is not owner:
            break
        frame = frame.f_back
    return frame


def is_fit() -> bool:
    """Stock ``fit`` makes the same calls as ``predict(reset=False)``, but needs a whole pass."""
    return _caller("__iter__").f_code is BaseModule.fit.__code__


def asks_for_last_shapes() -> bool:
    """PrefetchingIter describes each batch by asking its iterator."""
    frame = _caller("__getattr__", "<listcomp>", "provide_data", "provide_label")
    return frame.f_code is PrefetchingIter.iter_next.__code__


def meet_fit(has_labels: bool, size: int) -> None:
    """Stock ``fit`` asks for ``provide_label`` before it binds and makes its optimizer."""
    frame = _caller("__getattr__", "<listcomp>", "provide_label")
    if frame.f_code is BaseModule.fit.__code__:
        module = frame.f_locals["self"]
        if not module.binded and type(module).bind.__module__.startswith("mxnet."):
            if not has_labels:
                raise _no_labels("fit")  # Stock would fail on a bare assertion.
            check_split(size, getattr(module, "_work_load_list", None) or [1])
        # A loop of the user's has ended on a short batch, and rescale_grad comes from this.
        if (group := _stock_group(module)) and group._default_execs:
            group.batch_size = size


def batches_for_caller(adapter: object, stream: Stream) -> Iterator[Batch]:
    """The rest of the pass, cut for the reader that is calling the adapter."""
    frame, options = _caller(*_READING, owner=adapter), stream.options
    verb, is_auto = _VERBS.get(frame.f_code, ""), options.last_batch == "auto"
    local, batches = frame.f_locals if verb else {}, iter(stream.next, None)
    needs = ReaderNeeds((options.loads,) if options.devices else _UP_TO_EIGHT_DEVICES, least=2)
    if is_auto and verb:
        if verb == "fit" and stream.pipeline.description.repeats:
            raise repeats_error("stock fit")
        batches = filter(lambda batch: not batch.repeated, batches)
    if _stock_group(local.get("self")):
        stock = StockReader(verb, local["self"], local.get("eval_metric"), stream.start())
        needs, batches = stock.needs(local.get("merge_batches", False)), map(stock.prepare, batches)
    elif verb and not isinstance(local.get("self"), BaseModule):
        objection = "FeedForward can't change its batch size"
        needs = ReaderNeeds(cuts_filler=verb == "predict", objection=objection)
    elif frame.f_globals.get("__name__", "").startswith("mxbridge.training"):
        needs = ReaderNeeds()
    if is_auto:
        stream.serve(needs)
    return batches


class StockReader:
    """Stock's Module, BucketingModule or SequentialModule, in "fit", "score" or "predict"."""

    def __init__(self, verb: str, module: Any, eval_metric: Any, pipeline: Pipeline) -> None:
        self._verb, self._module, self._metric, self._pipeline = verb, module, eval_metric, pipeline
        self._is_auto, self._size = pipeline.options.last_batch == "auto", pipeline.last_batch.size
        self._is_chain = hasattr(module, "_modules")
        self._weighs = self._is_auto and metrics.may_average_batches(eval_metric)
        #: The shapes and the bucket of the last batch that needed nothing done.
        self._usual: object = None

    def needs(self, merges_outputs: bool) -> ReaderNeeds:
        if not self._is_auto:
            return ReaderNeeds()
        leaf, predicts = _leaf(self._module), self._verb == "predict"
        group, loads = leaf._exec_group, tuple(leaf._work_load_list)
        share, outputs = group.slices[0].stop, [each.shape for each in group.execs[0].outputs]
        objection, larger = _try_one_more_row(leaf)
        if self._is_chain:
            objection = "SequentialModule can't change its batch size"
        by_rows = all(shape[0] == share for shape in outputs)
        by_rows &= all(s[0] == share + 1 for s in larger) if larger else not group.data_layouts[0]
        if merges_outputs and any(a[1:] != b[1:] for a, b in zip(outputs, larger)):
            objection = "predict joins time-major outputs along axis 0, unless merge_batches=False"
        if objection or (predicts and by_rows):
            return ReaderNeeds((), 1, len(loads), predicts and by_rows, objection)
        has_statistics = self._verb == "fit" and leaf._aux_names
        least = max(2, self._size // 2 // len(loads)) if has_statistics else 1
        return ReaderNeeds((loads,) * (least * len(loads) > 1), least, len(loads))

    def prepare(self, batch: Batch) -> Batch:
        """Make the module ready for the batch that it gets next."""
        if self._is_chain or (batch.shapes, batch.bucket_key) == self._usual:
            return batch
        rows, size, self._usual = batch.rows + batch.pad, self._size, None
        leaf = self._module_for(batch)
        group, (data, labels) = leaf._exec_group, self._pipeline.descriptors(batch.shapes)
        if type(leaf).forward.__module__ == "mxnet.module.module":
            self._check_inputs(leaf, data, labels)
        if self._is_auto and rows != group.slices[-1].stop:
            is_rare = rows != size and batch.bucket_key is None
            _once(leaf, "reshape", data, functools.partial(_reshape, leaf, is_rare))
        if self._weighs:
            _once(group, "update_metric", self._metric, functools.partial(_by_rows, group, size))
        else:
            self._usual = batch.shapes, batch.bucket_key
        return batch

    def _module_for(self, batch: Batch) -> Any:
        """Bind a new bucket as stock would, but to a full batch, which the optimizer divides by."""
        module, key, axes = self._module, batch.bucket_key, self._pipeline.fields.axes
        if not hasattr(module, "_buckets"):
            return module
        if key not in module._buckets or not module._buckets[key].binded:
            rows = max(batch.rows + batch.pad, self._size * self._is_auto)
            shapes = [with_length(*each, rows) for each in zip(batch.shapes, axes)]
            (data, labels), current = self._pipeline.descriptors(shapes), module._curr_bucket_key
            module.switch_bucket(key, data, labels or None)
            module.switch_bucket(current, None, None)
        return module._buckets[key]

    def _check_inputs(self, leaf: Any, data: list[DataDesc], labels: list[DataDesc]) -> None:
        """Name what stock would fail on obscurely, or get wrong in silence."""
        bound, given = [*leaf._data_shapes, *(leaf._label_shapes or ())], data + labels
        if self._verb != "predict" and leaf._exec_group.label_layouts is None:
            raise _no_labels(self._verb)
        names, ours = ([desc.name for desc in descs] for descs in (bound, given))
        if len(set(names)) == len(ours) and any(a != b and b in names for a, b in zip(names, ours)):
            raise ValueError(
                f"stock Module takes inputs by position and is bound to {names}, but this adapter "
                f"gives {ours}. Name them in the module's order."
            )
        changed = [(old, new) for old, new in zip(bound, given) if old.shape != new.shape]
        if changed and changed[0][1] in labels:
            raise ValueError(
                f"the label {changed[0][1].name!r} has shape {changed[0][1].shape} after "
                f"{changed[0][0].shape}, and stock Module reshapes only when the data's shape "
                "changes. Use mxbridge.Module, or pad the label to one shape."
            )


def _leaf(module: Any) -> Any:
    """The plain Module that gives a module's outputs."""
    if getattr(module, "_modules", None):
        return _leaf(module._modules[-1])
    return module._curr_module if hasattr(module, "_buckets") else module


def _stock_group(module: Any) -> Any:
    group = getattr(_leaf(module), "_exec_group", None)
    return group if type(group) is DataParallelExecutorGroup else None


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


def _reshape(leaf: Any, is_rare: bool, data: list[DataDesc], labels: Any = None) -> None:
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
        for executor in group._default_execs or group.execs:
            resized = functools.partial(_resized, executor, not labels, is_rare)
            stack.enter_context(shadowed(executor, reshape=resized))
        leaf.reshape(data, labels or None)
    group.batch_size = size  # init_optimizer takes rescale_grad from this.


def _resized(full: Any, infers_labels: bool, is_rare: bool, **shapes: Any) -> Executor:
    """Tuning cuDNN for a shape takes a second copy of a layer's arrays. A rare one isn't tuned."""
    with util.np_array(False), util.np_shape(False):  # NumPy's rules forbid a smaller view.
        resized = Executor.reshape(full, infers_labels, **shapes)
    on_gpu = full._ctx.device_type == "gpu"
    return _untuned(resized) if is_rare and on_gpu and not full._monitor_callback else resized


def _untuned(executor: Any) -> Executor:
    graph = json.loads(executor._symbol.tojson())
    for node in graph["nodes"]:
        if node["op"] == "Convolution":
            node["attrs"]["cudnn_tune"] = "off"
    gradients = {name: grad for name, grad in executor.grad_dict.items() if grad is not None}
    arrays = executor.arg_arrays, gradients, executor._grad_req, executor.aux_arrays
    untuned = symbol.load_json(json.dumps(graph))
    return untuned.bind(executor._ctx, *arrays, executor._group2ctx, executor)


def _by_rows(group: Any, size: int, metric: Any, *args: Any) -> None:
    """Stock's ``update_metric``, for metrics that would count each share as one instance."""
    shares = iter([rows.stop - rows.start for rows in group.slices])

    def update_dict(labels: Any, outputs: Any) -> None:
        rows = next(shares)
        metrics.update(metric, labels, outputs, rows, rows * len(group.slices) / size)

    group.update_metric(SimpleNamespace(update_dict=update_dict), *args)
