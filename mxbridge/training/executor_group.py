"""Stock's executor group, running a batch's real rows through the stages."""

from __future__ import annotations

import functools
import itertools
import weakref
import zlib
from typing import Any, Callable, NamedTuple, Sequence

import mxnet as mx
from mxnet.executor import Executor
from mxnet.io import DataDesc
from mxnet.module.executor_group import DataParallelExecutorGroup, _merge_multi_context
from mxnet.ndarray import NDArray

from .. import metrics
from ..memory.ledger import Account
from ..memory.planner import Options, Planner
from ..memory.updates import Updates
from ..slicing import gpu
from ..slicing.binding import Replica
from ..slicing.graph import as_descs, batch_axis, count_rows, numbers_per_row, with_rows
from ..slicing.layout import Form, Slice, ranges
from ..slicing.network import Network
from ..slicing.rows import Held, filled, join, take
from ..slicing.rules import SUM, Rows
from ..slicing.step import Parts, Snapshot, Step, after_queued_passes
from ..slicing.totals import AddUp
from ..slicing.tracing import Value, trace_of
from . import allocation, store
from .feeding import Case, Cases
from .sources import Fields, mismatch
from .stock import in_legacy_mode, joining_axis

# A result goes to its device, as in stock, if it takes at most this part of the memory limit.
_SMALL = 0.02
# The backward pass of these never reads their output.
_FORGETFUL = {"BlockGrad", "Convolution", "FullyConnected", "MakeLoss", "make_loss", "BatchNorm"}


class Output(NamedTuple):
    """One output, without filler: its parts in the rows' order, and the axes to join them on."""

    parts: list[NDArray]
    axes: tuple[int, ...] = (0,)


class Job:
    """What a module shares with its executor group, and a BucketingModule with all its buckets."""

    def __init__(self, options: Options) -> None:
        self.options, self.account = options, Account(options.devices, options.memory_limit)
        #: The backward pass follows at once, so nobody can refill the batch before it.
        self.at_once = False
        #: A number that differs from step to step.
        self.salt = 0
        #: Adds a number over all workers, if the loss is to see all their rows.
        self.add_up: AddUp | None = None
        #: The group that ran the last batch. No other keeps a batch.
        self.latest: weakref.ref[SlicedGroup] | None = None
        self.has_predicted = False
        #: The kvstore, if it runs the optimizer on weights of its own.
        self.kvstore: Any = None
        #: What the iterator being read declares, for batches that have no names of their own.
        self.declared: Fields | None = None

    def share_account(self, other: Job) -> None:
        """For groups on the same weights, which then take turns in the same activations."""
        ours, theirs = self.options, other.options
        if (ours.devices, ours.memory_limit) == (theirs.devices, theirs.memory_limit):
            self.account = other.account

    def follow(self, module: Any) -> None:
        """Take a module's optimizer and kvstore, as they are now."""
        optimizer, kvstore, old = module._optimizer, module._kvstore, self.account.updates
        kind, on_kvstore = getattr(kvstore, "type", ""), bool(module._update_on_kvstore)
        self.salt = getattr(optimizer, "num_update", 0)
        self.kvstore = kvstore if on_kvstore else None
        if optimizer and (optimizer, kind) != (old.optimizer, old.kvstore):
            compressed = bool(getattr(module, "_compression_params", None))
            self.account.updates = Updates(optimizer, kind, on_kvstore, compressed)

    def has_room_for(self, size: int) -> bool:
        """Whether a result of ``size`` bytes may lie on a device."""
        return size <= self.account.limit * _SMALL


def _derived(get: Callable[[Any], Any]) -> Any:
    """An attribute that follows from the current step. What stock's code sets is ignored."""
    return property(in_legacy_mode(get), lambda self, value: None)


class SlicedGroup(DataParallelExecutorGroup):
    """``labels`` are the module's label names."""

    def __init__(self, *stock: Any, job: Job, labels: Sequence[str] = (), **more: Any) -> None:
        self.job, self._module_labels = job, labels
        self.replicas: list[Replica] = []
        self._case: Case | None = None
        self._step: Step | None = None
        super().__init__(*stock, **more)

    def bind_exec(
        self, data_shapes: Any, label_shapes: Any, shared_group: Any = None, reshape: bool = False
    ) -> None:
        data, labels, job = as_descs(data_shapes), as_descs(label_shapes), self.job
        if not reshape:
            job.share_account(getattr(shared_group, "job", job))
            unnamed = [name for name in self.param_names if name.endswith("label")]
            unfed = [*self.state_names, *self._module_labels, *unnamed * (not self._module_labels)]
            requests = {name: asked for name, asked in self.grad_req.items() if asked != "null"}
            net = Network(self.symbol)
            self.planner = Planner(net, job.options, job.account, requests, self.replicas, unfed)
            self.planner.arranger.has_states = bool(self.state_names)
        known = [name for name in self._module_labels if name in self.arg_names]
        self._cases = Cases(self.planner, data, labels, known)
        self.batch_size = self.planner.arranger.usual = count_rows(data + labels)
        self._describe(data, labels)
        self._forget_batch()
        #: The gradients of the data, where they add up from step to step.
        self._input_sums: dict[str, list[NDArray]] = {}
        if not self.replicas:
            self._allocate(shared_group)
        self._collect_arrays()

    def reshape(self, data_shapes: Any, label_shapes: Any) -> None:
        if (data_shapes, label_shapes or []) != (self._cases.data, self._cases.labels):
            self.bind_exec(data_shapes, label_shapes, reshape=True)

    def needs_all_rows(self) -> bool:
        """Whether the step would change if the loss saw other workers' rows, as it is to."""
        if self.job.options.loss_scope != "batch":
            return False
        trace = trace_of(self._bound_form().graph)
        return bool(trace.whole or trace.linear or set(trace.losses.values()) - {SUM})

    def check_rows(self, rows: int) -> None:
        """Raise now what a later batch of so many rows would raise."""
        self.planner.arranger.check_rows(self._bound_form()._replace(rows=rows))

    def _bound_form(self) -> Form:
        graph = self.planner.graph(self._cases.data + self._cases.labels)
        return Form(graph, self.batch_size, self.for_training, self.planner.learns)

    def _allocate(self, shared_group: Any) -> None:
        form, options = self._bound_form(), self.job.options
        counts = [share.rows for share in self.planner.arranger.lay_out(form, None).shares]
        counts += [1] * (len(self.contexts) - len(counts))
        if shared_group is not None:
            self.replicas += allocation.borrow(self, form.graph, counts, shared_group)
            return
        self.job.account.check_weights()
        small = bool(options.micro_batch or options.memory_limit)
        self.replicas += allocation.allocate(self, form.graph, counts, small)
        self.job.account.is_allocated = True
        for ctx in self.job.account.ledgers:
            gpu.empty_pool(ctx)

    def _describe(self, data: list[DataDesc], labels: list[DataDesc]) -> None:
        self.data_shapes, self.label_shapes = data, labels or None
        self.data_names, self.data_layouts = [d.name for d in data], list(map(batch_axis, data))
        self.label_names = [d.name for d in labels]
        self.label_layouts = list(map(batch_axis, labels))

    def _collect_arrays(self) -> None:
        replicas = self.replicas
        self.param_arrays = [[each.weights[name] for each in replicas] for name in self.param_names]
        self.aux_arrays = [[each.weights[name] for each in replicas] for name in self.aux_names]
        self.state_arrays = [[each.states[name] for each in replicas] for name in self.state_names]
        gradients = [[each.gradients.get(name) for each in replicas] for name in self.param_names]
        self.grad_arrays = gradients if self.for_training else None
        weights = zip(self.param_names, self.param_arrays)
        self.sparse_weights = {name: own for name, own in weights if own[0].stype == "row_sparse"}

    def _forget_batch(self) -> None:
        self._case = self._step = None
        self._labels: Sequence[NDArray] = ()
        #: The outputs given out before a backward pass in slices, each with its checksum.
        self._given: list[tuple[NDArray, int]] = []
        self._dampers: list[tuple[Snapshot, float]] = []
        #: The batch only keeps this worker in step. One row of it runs, and counts for nothing.
        self._idle = False

    def _direct_executors(self) -> list[Executor]:
        """Each busy device's one executor, if the last batch or else the bound one has such."""
        step = self._step
        if step is None and self.planner.is_ample(self._bound_form()):
            step = self.planner.step(self._bound_form(), {})
        return step.executors() if step else []

    def _executors(self) -> list[Executor]:
        direct = self._direct_executors()
        return direct + [_Share(self, each) for each in range(len(direct), len(self.contexts))]

    def _shares(self) -> Sequence[Slice]:
        counts = self.planner.arranger.counts(self.batch_size)
        return self._step.layout.shares if self._step else ranges(counts)

    def _inputs(self, names: Sequence[str]) -> list[list[tuple[slice, NDArray]]]:
        pairs = list(zip(self.slices, self.execs))
        return [[(rows, each.arg_dict.get(name)) for rows, each in pairs] for name in names]

    execs = _derived(lambda self: self._executors())
    slices = _derived(lambda self: [slice(*share[1:]) for share in self._shares()])
    data_arrays = _derived(lambda self: self._inputs(self.data_names))
    label_arrays = _derived(lambda self: self._inputs(self.label_names) or None)
    input_grad_arrays = _derived(
        lambda self: self.get_input_grads(False) if self.inputs_need_grad else None
    )

    def set_params(self, arg_params: Any, aux_params: Any, allow_extra: bool = False) -> None:
        self.run_waiting_pass()
        inputs = set(self.arg_names).difference(self.param_names, self.state_names)
        arg_params = {name: array for name, array in arg_params.items() if name not in inputs}
        for device in range(len(self.contexts)):
            _Share(self, device).copy_params_from(arg_params, aux_params, allow_extra)
        if self.job.kvstore is not None:
            own = self.replicas[0].weights
            store.follow(self.job.kvstore, {name: own[name] for name in arg_params if name in own})
        if self._case and not self.for_training:
            # For prediction, MKLDNN's fused operators keep copies of the weights.
            self.job.account.clear()

    def get_params(self, arg_params: Any, aux_params: Any) -> None:
        self.run_waiting_pass()
        for state in itertools.chain.from_iterable(self.aux_arrays):
            after_queued_passes(state)
        super().get_params(arg_params, aux_params)

    def install_monitor(self, mon: Any) -> None:
        for device in range(len(self.contexts)):
            mon.install(_Share(self, device))

    def forward(self, data_batch: Any, is_train: bool | None = None) -> None:
        job, is_train = self.job, self.for_training if is_train is None else bool(is_train)
        earlier, latest = self._case, job.latest() if job.latest else None
        if latest is not None:
            latest.run_waiting_pass()
            latest._forget_batch()
        job.latest = weakref.ref(self)
        self._idle = getattr(data_batch, "repeated", False)
        case, arrays = self._cases.of(data_batch, job.declared, is_train, self._idle)
        if case is not earlier:
            self._describe(case.data, case.labels)
        step = self._new_step(case.form, case.inputs(arrays))
        if case.pad and not self._runs_short_batch(step):
            del step
            self._cases.forget()
            self.forward(data_batch, is_train)
            return
        self._case, self._step = case, step
        self._labels = arrays[len(arrays) - case.label_count :]
        if is_train and case.form.rows < self.batch_size:
            self._dampers = list(self._new_dampers(case, step))
        # Slices overwrite each other's activations, so their training pass waits for backward().
        if step.layout.keeps or not step.pending:
            step.forward()
        elif not job.at_once:
            step.copy_inputs()
        job.has_predicted |= not is_train

    def _new_step(self, form: Form, inputs: dict[str, Held]) -> Step:
        job = self.job
        total, weight = form.learns and job.add_up, int(not self._idle)
        add_up = (lambda count: total(count * weight)) if total else float
        if total:
            form = form._replace(all_rows=int(add_up(form.rows)))
        if self.state_names:
            inputs.update(self._states_for(form))
        return self.planner.step(form, inputs, job.salt, add_up)

    def _runs_short_batch(self, step: Step) -> bool:
        """Only a run shows that a Custom operator needs as many rows as stock always gives it."""
        graph = step.layout.program.graph
        if "Custom" in graph.network.operators and not trace_of(graph).rigid:
            try:
                step.forward()
                mx.nd.waitall()
            except mx.MXNetError:
                trace_of(graph).rigid = True
                self.planner.forget()
                return False
        return True

    def _states_for(self, form: Form) -> dict[str, Held]:
        """The states as a batch's inputs. A larger batch starts from zeros."""
        graph, found = form.graph, {}
        shares = self.planner.arranger.lay_out(form, None).shares
        for name in self.state_names:
            rows, parts = trace_of(graph).values[graph.network.variables[name], 0].rows, []
            for share, replica in zip(shares, self.replicas):
                state = replica.states[name]
                if rows and state.shape[rows.axis] < share.rows:
                    state = allocation.new_state(graph, name, share.rows, state.context)
                    replica.states[name] = state
                    self._collect_arrays()
                count = state.shape[rows.axis] if rows else 0
                parts.append((share, take(state, rows, count, 0, share.rows) if rows else state))
            found[name] = Held(rows, parts)
        return found

    def _new_dampers(self, case: Case, step: Step) -> Any:
        """A share too small for a variance moves BatchNorm's statistics by its degrees of freedom.

        That applies where stock would have had filler to take them from, or just one number.
        """
        graph, usual = case.form.graph, self.batch_size / len(self.contexts)
        for share, replica in zip(step.layout.shares, self.replicas):
            small = 2 * share.rows <= usual and (case.pad or share.rows == 1)
            norms = [node for node in graph.nodes if small and node.takes_statistics]
            norms = [each for each in norms if case.pad or numbers_per_row(graph, each) == 1]
            if names := [name for each in norms for name in graph.network.names_read(each)[3:]]:
                yield Snapshot(replica.weights[n] for n in names), (share.rows - 1) / (usual - 1)

    def backward(self, out_grads: Any = None) -> None:
        assert self.for_training, "re-bind with for_training=True to run backward"
        if self._step is None and self._direct_executors():
            super().backward(out_grads)  # The caller has run the executors forward itself.
            return
        case, step = self._last()
        if set(names := self._cases.label_names) - set(step.inputs):
            raise mismatch(self.data_names, names, self.data_names, list(case.label_places))
        if any(zlib.crc32(array.asnumpy()) != checksum for array, checksum in self._given):
            raise ValueError(
                "An output was changed between forward and backward. Slices compute their outputs "
                "again, so the gradient would ignore that. Make the change in the symbol, or pass "
                "the gradients that you want to backward(out_grads)."
            )
        if step.layout.program.last_learning < 0 and self.planner.learns:
            step = self._step = self._new_step(case.form._replace(learns=True), dict(step.inputs))
        given = [out_grads] if isinstance(out_grads, NDArray) else out_grads or ()
        undone = [
            (grad, grad.copy() if self.grad_req[name] == "add" else grad.zeros_like())
            for name, grads in zip(self.param_names, (self._idle and self.grad_arrays) or ())
            for grad in grads
            if grad is not None
        ]
        step.backward({index: self._head(index, each) for index, each in enumerate(given)})
        for grad, before in undone:
            before.copyto(grad)
        self._given = []
        while self._dampers:
            Snapshot.restore(*self._dampers.pop())
        for name in self.data_names if self.inputs_need_grad else ():
            if self.grad_req[name] == "add":
                self._add_input_grads(name)
        if self.job.has_predicted and self.job.account.ledgers and not gpu.is_gpu(self.contexts[0]):
            # Prediction leaves MKLDNN's layout in the weights, and training queues its undoing
            # late. An update that came before that would convert all of them into copies.
            mx.nd.waitall()
        self.job.has_predicted = False

    def _head(self, index: int, whole: NDArray) -> Parts:
        """An output's gradient, cut as ``get_outputs`` has joined the output."""
        case, step = self._last()
        spans = step.layout.spans
        if len(spans) == 1 and not case.pad:
            return [(spans[0], whole)]
        rows = self._value(index).rows
        if rows and (len(spans) == 1 or rows == (self.output_layouts[index], 1)):
            held = Held(rows, [(Slice(0, 0, case.form.rows + case.pad), whole)])
            return [(span, held.read(span)) for span in spans]
        own = self.output(index, case.pad)
        axis, parts, start = joining_axis(*own), [], 0
        for span, output in zip(spans, own.parts):
            same = whole.shape == output.shape
            part = whole if same else whole.slice_axis(axis, start, start + output.shape[axis])
            if rows and span is spans[-1]:
                part = take(part, rows, span.rows + case.pad, 0, span.rows)
            parts.append((span, part))
            start += output.shape[axis]
        return parts + [(span, whole) for span in spans[len(parts) :]]

    def _last(self) -> tuple[Case, Step]:
        if self._case is None or self._step is None:
            raise RuntimeError("There is no batch to work on. Call forward() first.")
        return self._case, self._step

    def run_waiting_pass(self) -> None:
        """For a training pass that no ``backward`` has followed, before the model moves on.

        Its outputs are those of today's weights, and on a GPU it moves BatchNorm's statistics.
        """
        if (step := self._step) and not step.ran:
            try:
                step.forward()
            finally:
                self._step = step if step.ran else None

    def _value(self, index: int) -> Value:
        graph = self._case.form.graph if self._case else self._bound_form().graph
        return trace_of(graph).values[graph.network.outputs[index]]

    def get_output_shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        rows = count_rows(self.data_shapes)
        return [(name, self._value(n).shape_for(rows)) for n, name in enumerate(self.output_names)]

    def get_outputs(
        self, merge_multi_context: bool = True, begin: int = 0, end: int | None = None
    ) -> list[Any]:
        if self._step is None and self._direct_executors():
            return list(super().get_outputs(merge_multi_context, begin, end))
        if self._step is None:
            shapes = self.get_output_shapes()[begin:end]
            blank = [mx.nd.zeros(shape, mx.cpu()) for _, shape in shapes]
            return blank if merge_multi_context else [[each] for each in blank]
        (case, step), found = self._last(), []
        for index in range(len(self.output_names))[begin:end]:
            parts, axes = self.output(index, case.pad)
            parts = self._placed(parts)
            if merge_multi_context and len(parts) > 1:
                placed = [part.as_in_context(parts[0].context) for part in parts]
                found.append(mx.nd.concat(*placed, dim=joining_axis(parts, axes)))
                continue
            found.append(parts[0] if merge_multi_context else parts)
            if step.pending and not step.layout.direct and self._is_read_backward(index):
                self._given += [(part, zlib.crc32(part.asnumpy())) for part in parts]
        return found

    def _is_read_backward(self, index: int) -> bool:
        network = self.planner.network
        entry = network.outputs[index]
        is_input = any(entry in node.inputs for node in network.nodes)
        return is_input or network.nodes[entry[0]].op not in _FORGETFUL

    def output(self, index: int, filler: int = 0) -> Output:
        """The last batch's real rows and ``filler`` repeats. The parts are those that stock has."""
        parts, axis = self._last()[1].output(index), self.output_layouts[index]
        if len(parts) == 1 and not filler:
            return Output([parts[0][1]], (max(axis, 0), self._row_axis(index, parts)))
        rows = self._value(index).rows
        if rows is None:
            return Output([part for _, part in parts][: 1 if axis < 0 else None], (max(axis, 0), 0))
        if self.job.options.loss_scope == "batch":
            place = mx.cpu() if self.job.account.ledgers else parts[0][1].context
            whole = join([(array, own.rows) for own, array in parts], rows, place)
            parts = [(Slice(0, 0, parts[-1][0].stop), whole)]
        arrays = _with_filler(parts, rows, filler)
        return Output(arrays[: 1 if axis < 0 else None], (max(axis, 0), rows.axis))

    def _row_axis(self, index: int, parts: Parts) -> int:
        """Most outputs show theirs, and need no trace."""
        rows, array = parts[0]
        if array.shape[:1] == (rows.rows,) and rows.rows not in array.shape[1:]:
            return 0
        return (self._value(index).rows or Rows(0)).axis

    def _placed(self, parts: Sequence[NDArray]) -> list[NDArray]:
        # A lone executor's own output takes no more room.
        if len(parts) == 1 and parts[0].context == self.contexts[0]:
            return list(parts)
        size = sum(part.size * part.dtype().itemsize for part in parts)
        if not self.job.has_room_for(size):
            return [part.as_in_context(mx.cpu()) for part in parts]
        places = [part.context for part in parts] if any(self.group2ctxs) else self.contexts
        return [part.as_in_context(ctx) for part, ctx in zip(parts, places)]

    def get_input_grads(self, merge_multi_context: bool = True) -> list[Any]:
        assert self.inputs_need_grad
        found = [self._input_sums.get(name) or self._input_grads(name) for name in self.data_names]
        if not merge_multi_context:
            return found
        for parts, axis in zip(found, self.data_layouts):
            if axis < 0:  # Stock takes the first device's alone.
                parts[:] = [sum(part.as_in_context(parts[0].context) for part in parts)]
        return _merge_multi_context(found, self.data_layouts)

    def _input_grads(self, name: str) -> list[NDArray]:
        """For each share. They end in zeros for the filler."""
        if self._step is None and (executors := self._direct_executors()):
            return [each.grad_dict[name] for each in executors]
        desc = next(each for each in self.data_shapes if each.name == name)
        rows, parts = Rows(batch_axis(desc)), self._step and self._step.input_gradient(name)
        if not parts or self._case is None:
            shapes = (with_rows([desc], share.rows)[0].shape for share in self._shares())
            return self._placed([mx.nd.zeros(shape, mx.cpu(), desc.dtype) for shape in shapes])
        if rows.axis < 0:
            return self._placed([part for _, part in parts])
        return self._placed(_with_filler(parts, rows, self._case.pad, zeros=True))

    def _add_input_grads(self, name: str) -> None:
        terms, sums = self._input_grads(name), self._input_sums.get(name, [])
        if [each.shape for each in sums] != [each.shape for each in terms]:
            sums = self._input_sums[name] = list(map(mx.nd.zeros_like, terms))
        for total, term in zip(sums, terms):
            total += term

    def update_metric(self, eval_metric: Any, labels: Any, pre_sliced: bool = False) -> None:
        """As in stock, once for each device and with its outputs where they are."""
        case, step = self._last()
        labels = self._cases.named_labels(case, self._labels if pre_sliced else labels or ())
        outputs = [step.span_outputs(index) for index in range(len(self.output_names))]
        for span, own in zip(() if self._idle else step.layout.spans, zip(*outputs)):
            real = {
                name: array if axis < 0 else take(array, Rows(axis), array.shape[axis], *span[1:])
                for name, (array, axis) in labels.items()
            }
            # With all rows at once in some updates and a share in others, weights go by rows.
            named = dict(zip(self.output_names, own))
            weight = span.rows * len(self.contexts) / self.batch_size
            metrics.update(eval_metric, real, named, span.rows, weight)


def _with_filler(parts: Parts, rows: Rows, filler: int, zeros: bool = False) -> list[NDArray]:
    *others, (own, last) = parts
    return [*(array for _, array in others), filled(last, rows, own.rows, own.rows + filler, zeros)]


class _Share(Executor):
    """What stock's executor would show of a device's share, whichever executors run it now."""

    def __init__(self, group: SlicedGroup, device: int) -> None:
        self._group, self._device, self._replica = group, device, group.replicas[device]
        self._symbol, self.set_monitor_callback = group.symbol, self._replica.set_hook
        self._arg_dict = self._grad_dict = self._aux_dict = self._output_dict = None
        self.aux_arrays = [self._replica.weights[name] for name in group.aux_names]

    def __del__(self) -> None:
        """It has no handle to free."""

    @property
    def _step(self) -> Step | None:
        """The last batch's, unless the device was idle in it."""
        step = self._group._step
        return step if step and self._device < len(step.layout.shares) else None

    @property
    def arg_arrays(self) -> list[NDArray]:
        arrays, blank = {**self._replica.weights, **self._replica.states}, mx.nd.zeros(1, mx.cpu())
        if step := self._step:
            share = step.layout.shares[self._device]
            arrays = {**{name: held.read(share) for name, held in step.inputs.items()}, **arrays}
        return [arrays.get(name, blank) for name in self._group.arg_names]

    @property
    def grad_arrays(self) -> list[NDArray | None]:
        group, gradients = self._group, dict(self._replica.gradients)
        if self._step and group.inputs_need_grad:
            gradients.update(zip(group.data_names, map(self._own, group.get_input_grads(False))))
        return list(map(gradients.get, group.arg_names))

    @property
    def outputs(self) -> list[NDArray]:
        step, indices = self._step, range(len(self._group.output_names))
        return [self._own(step.output(index))[1] for index in indices] if step else []

    def _own(self, parts: Sequence[Any]) -> Any:
        return parts[min(self._device, len(parts) - 1)]

    @functools.cached_property
    def handle(self) -> Any:
        """A stock Module that shares ours takes the weights from a real executor."""
        graph, replica = self._group._bound_form().graph, self._replica
        shapes, arrays = graph.shapes_for(1) or graph.shapes, dict(replica.weights)
        for name, number in graph.network.variables.items():
            if name not in arrays:
                arrays[name] = mx.nd.empty(shapes[number, 0], replica.ctx, graph.types[number, 0])
        self._real = self._symbol.bind(replica.ctx, arrays, replica.gradients, "write", arrays)
        return self._real.handle

    def forward(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(
            "In stages, a device has many executors. Call the module's forward and backward."
        )

    backward = forward
