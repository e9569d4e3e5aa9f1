"""Stock's executor group, running a batch's real rows in slices."""

from __future__ import annotations

import itertools
import types
from typing import Any, Callable, Sequence

import mxnet as mx
from mxnet.executor import Executor
from mxnet.io import DataDesc
from mxnet.module.executor_group import DataParallelExecutorGroup, _merge_multi_context
from mxnet.ndarray import NDArray

from ..memory import gpu
from ..memory.slicer import Slicer
from ..memory.trial import Model
from ..slicing.binding import Binding, Runner
from ..slicing.joining import add_zeros, concat, cut
from ..slicing.network import Network
from ..slicing.replica import Replica
from ..slicing.shapes import as_descs, batch_axis, count_rows
from ..slicing.statistics import after_queued_passes
from ..slicing.step import Step
from . import allocation, metrics
from .feeding import Case, Cases, fed, filled
from .job import Job
from .loops import Output
from .sources import Fields, mismatch
from .stock import in_legacy_mode, joining_axis


def _derived(get: Callable[[Any], Any]) -> Any:
    """An attribute that follows from the current binding. What stock's code sets is ignored."""
    return property(in_legacy_mode(get), lambda self, value: None)


class SlicedGroup(DataParallelExecutorGroup):
    """``labels`` are the module's label names. ``replicas`` are arrays that exist already."""

    def __init__(
        self,
        *stock: Any,
        job: Job,
        labels: Sequence[str] = (),
        replicas: Sequence[Replica] = (),
        **more: Any,
    ) -> None:
        self.job, self._module_labels, self.replicas = job, labels, list(replicas)
        self._case: Case | None = None
        self._step: Step | None = None
        #: Someone has asked for ``execs``.
        self._shown = False
        super().__init__(*stock, **more)

    def bind_exec(
        self, data_shapes: Any, label_shapes: Any, shared_group: Any = None, reshape: bool = False
    ) -> None:
        data, labels = as_descs(data_shapes), as_descs(label_shapes)
        if not reshape:
            unnamed = [name for name in self.param_names if name.endswith("label")]
            unfed = [*self.state_names, *self._module_labels, *unnamed * (not self._module_labels)]
            model = Model(self.grad_req, self.replicas)
            job, network = self.job, Network(self.symbol)
            self.slicer = Slicer(network, job.options, job.budget, job.account, model, unfed)
        known = [name for name in self._module_labels if name in self.arg_names]
        self._cases = Cases(self.job, self.slicer, data, labels, known)
        self.batch_size = self.slicer.usual = count_rows(data + labels)
        self._describe(data, labels)
        self._case = self._step = None
        if not self.replicas:
            self._allocate(data + labels, shared_group)
        self._collect_arrays()

    def reshape(self, data_shapes: Any, label_shapes: Any) -> None:
        if (data_shapes, label_shapes or []) != (self._cases.data, self._cases.labels):
            self.bind_exec(data_shapes, label_shapes, reshape=True)

    def check_memory(self) -> None:
        self.slicer.check(self._cases.data + self._cases.labels, run=True)

    def _allocate(self, descs: list[DataDesc], shared_group: Any) -> None:
        plan, options = self.slicer.plan(descs), self.job.options
        counts = self.slicer.shares(plan, self.batch_size).counts
        counts, graph = counts + [1] * (len(self.contexts) - len(counts)), plan.programs.graph
        if shared_group is not None:
            self.replicas += allocation.borrow(self, graph, counts, shared_group)
            return
        self.slicer.check(descs, run=False)
        planned = options.memory_limit is not None
        for ctx in self.contexts if planned else ():
            gpu.empty_pool(ctx)
        self.replicas += allocation.allocate(self, graph, counts, options.limited)
        for ctx in self.contexts if planned else ():
            gpu.empty_pool(ctx)
        self.slicer.model.in_use = False
        self.check_memory()
        self.slicer.model.in_use = True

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
        self.has_sparse_weights = any(each[0].stype != "default" for each in self.param_arrays)

    def _binding(self) -> Binding:
        """The last batch's, or that for the bound shapes, with room for its executors."""
        if self._case:
            binding, cost = self._case.binding, self._case.cost
        else:
            descs = self._cases.data + self._cases.labels
            # A Custom operator's trial may need a real batch.
            custom = "Custom" in self.slicer.network.operators
            plan = self.slicer.plan(descs) if custom else self.slicer.settled(descs, {})
            binding, cost = self.slicer.binding(plan, self.slicer.shares(plan, self.batch_size))
            binding.pinned = True
        self.job.budget.residents.use(binding, cost, may_grow=False)
        return binding

    def _runners(self) -> list[Runner]:
        return self._binding().main_runners()

    def _inputs(self, names: Sequence[str]) -> list[list[tuple[slice, NDArray]]]:
        pairs = list(zip(self.slices, self.execs))
        return [[(rows, each.arg_dict.get(name)) for rows, each in pairs] for name in names]

    def _input_grads(self) -> list[list[NDArray]]:
        binding = self._binding()
        if binding.layout.direct or not binding.input_grads:
            runners = self._runners()[: len(binding.layout.shares.counts)]
            return [[each.input_grads.get(name) for each in runners] for name in self.data_names]
        return [binding.input_grads[name] for name in self.data_names]

    def _executors(self) -> list[Executor]:
        """After slices, each shows the outputs and the data's gradients of its device's share."""
        step, self._shown = self._step and self.finished(), True
        binding, executors = self._binding(), [runner.executor for runner in self._runners()]
        if head := binding.layout.program.head:
            spans = {span.device: span for span in binding.layout.spans}
            for device, executor in enumerate(executors):
                inputs = binding.runner(head, spans.get(device, spans[0])).inputs
                self._show_all_arrays(executor, self.replicas[device], inputs)
        if step and not step.layout.direct:
            shares = zip(executors, step.results.for_metric())
            for device, (executor, (_, outputs)) in enumerate(shares):
                sums = {name: own[device] for name, own in step.binding.input_grads.items()}
                executor.outputs, executor._output_dict = outputs, None
                executor.grad_dict.update(sums)
                executor.grad_arrays = list(executor.grad_dict.values())
        return executors

    def _show_all_arrays(
        self, executor: Executor, replica: Replica, inputs: dict[str, NDArray]
    ) -> None:
        """Also the head's. Code that clips or reads gradients by executor would miss them."""
        arrays = {**replica.states, **inputs, **replica.weights, **executor.arg_dict}
        gradients = {**executor.grad_dict, **replica.gradients}
        executor._symbol = self.symbol
        executor._arg_dict = executor._grad_dict = executor._aux_dict = None
        executor.arg_arrays = [arrays[name] for name in self.arg_names]
        executor.grad_arrays = [gradients.get(name) for name in self.arg_names]
        executor.aux_arrays = [arrays[name] for name in self.aux_names]

    execs = _derived(lambda self: self._executors())
    slices = _derived(lambda self: [slice(*s[1:3]) for s in self._binding().layout.shares.ranges])
    data_arrays = _derived(lambda self: self._inputs(self.data_names))
    label_arrays = _derived(lambda self: self._inputs(self.label_names) or None)
    input_grad_arrays = _derived(
        lambda self: self._input_grads() if self.inputs_need_grad else None
    )

    def set_params(self, arg_params: Any, aux_params: Any, allow_extra: bool = False) -> None:
        self.run_waiting_pass()
        known = {*self.param_names, *self.state_names}
        inputs = {name for name in arg_params if name in self.arg_names and name not in known}
        arg_params = {name: array for name, array in arg_params.items() if name not in inputs}
        for replica in self.replicas:
            held = {**replica.weights, **replica.states}
            arguments, auxiliary = ({n: held[n] for n in side} for side in (known, self.aux_names))
            holder = types.SimpleNamespace(arg_dict=arguments, aux_dict=auxiliary)
            Executor.copy_params_from(holder, arg_params, aux_params, allow_extra)
        if self._case and not self.for_training:
            # For prediction, MKLDNN's fused operators keep copies of the weights.
            self.job.budget.residents.clear()

    def get_params(self, arg_params: Any, aux_params: Any) -> None:
        self.run_waiting_pass()
        for state in itertools.chain.from_iterable(self.aux_arrays):
            after_queued_passes(state)
        super().get_params(arg_params, aux_params)

    def install_monitor(self, mon: Any) -> None:
        for device in range(len(self.contexts)):
            mon.install(_CurrentExecutor(self, device))

    def forward(
        self, data_batch: Any, is_train: bool | None = None, declared: Fields | None = None
    ) -> None:
        self.run_waiting_pass()
        job, is_train = self.job, self.for_training if is_train is None else bool(is_train)
        batch = self._cases.parse(data_batch, declared, is_train)
        self._step, self._labels = None, batch.arrays[batch.data_count :]
        case = self._cases.of(batch, is_train)
        inputs, rows = fed(case.feeds, batch.arrays, exact=True), case.facts.rows
        if is_train and self.slicer.is_outdated_by(inputs):
            self._cases.forget()
            case = self._cases.of(batch, is_train)
        if case is not self._case:
            self._case = case
            self._describe(case.data, case.labels)
            if case.facts.rows == self.batch_size and case.data == self._cases.data:
                case.binding.pinned = True
        binding, layout = case.binding, case.binding.layout
        job.budget.residents.use(binding, case.cost)

        if sum(layout.shares.counts) > rows:
            inputs = {
                f.name: filled(inputs[f.name], f.axis, rows, layout.shares) for f in case.feeds
            }
        # Slices overwrite each other's activations, so their training pass waits for backward().
        waits = is_train and len(layout.rounds) > 1
        if is_train and not layout.direct and not job.at_once:
            inputs = {name: array.copyto(mx.cpu()) for name, array in inputs.items()}
        if binding.cut_states:
            inputs.update(self._states_for(binding))
        self._step = Step(binding, inputs, case.facts, is_train, job.salt)
        if not waits:
            self._step.forward()
        if not is_train:
            job.budget.residents.after_pass(is_train=False)

    def _states_for(self, binding: Binding) -> dict[str, NDArray]:
        """A copy of the states as a batch's input. A larger batch starts from zeros."""
        found, counts = {}, binding.layout.shares.counts
        for name, axis in binding.cut_states.items():
            for replica, count in zip(self.replicas, counts):
                if (old := replica.states[name]).shape[axis] < count:
                    replica.states[name] = allocation.new_state(
                        binding.graph, name, count, old.context
                    )
                    self._collect_arrays()
            parts = [cut(each.states[name], axis, 0, n) for each, n in zip(self.replicas, counts)]
            if any(name in runner.inputs for runner in self._runners()) or binding.layout.spans:
                found[name] = concat([part.copyto(mx.cpu()) for part in parts], axis, mx.cpu())
        return found

    def backward(self, out_grads: Any = None) -> None:
        assert self.for_training, "re-bind with for_training=True to run backward"
        if self._step is None and self._shown and self._binding().layout.direct:
            super().backward(out_grads)  # The caller has run the executors forward itself.
            return
        case, step = self._last()
        if not case.trained:
            if set(self._cases.label_names) - set(step.inputs):
                names = self._cases.label_names
                raise mismatch(self.data_names, names, self.data_names, list(case.label_places))
            case.trained = True
            self.job.before_backward(case.binding, case.facts.rows)
        self.job.budget.residents.use(case.binding, case.cost)
        step.backward([out_grads] if isinstance(out_grads, NDArray) else out_grads or ())
        self.job.budget.residents.after_pass(is_train=True)

    def _last(self) -> tuple[Case, Step]:
        if self._case is None or self._step is None:
            raise RuntimeError("There is no batch to work on. Call forward() first.")
        return self._case, self._step

    def finished(self) -> Step:
        """The last batch's step, with its outputs computed."""
        case, step = self._last()
        if not step.ran:
            self.job.budget.residents.use(case.binding, case.cost)
            step.forward()
        return step

    def run_waiting_pass(self) -> None:
        """For a training pass that no ``backward`` has followed, before the model moves on.

        Its outputs are those of today's weights, and on a GPU it moves BatchNorm's statistics.
        """
        if (step := self._step) and not step.ran:
            try:
                self.finished()
            finally:
                self._step = step if step.ran else None

    def get_output_shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        descs = self.data_shapes + (self.label_shapes or [])
        programs = self.slicer.plan(descs).programs
        values = [programs.whole.value(*place) for place in programs.whole.places]
        return [(n, v.shape_for(count_rows(descs))) for n, v in zip(self.output_names, values)]

    def get_outputs(
        self, merge_multi_context: bool = True, begin: int = 0, end: int | None = None
    ) -> list[Any]:
        if self._step is None and self._binding().layout.direct:
            return list(super().get_outputs(merge_multi_context, begin, end))
        if self._step is None:
            blank = [
                mx.nd.zeros(shape, mx.cpu()) for _, shape in self.get_output_shapes()[begin:end]
            ]
            return blank if merge_multi_context else [[each] for each in blank]
        step, indices = self.finished(), range(len(self.output_names))[begin:end]
        if not merge_multi_context:
            return [self._placed(step.results.per_device(i, None, step.facts.pad)) for i in indices]
        outputs = [self.output(index, step.facts.pad) for index in indices]
        placed = [(self._placed(parts), joining_axis(parts, axes)) for parts, axes in outputs]
        return [concat(parts, axis, parts[0].context) for parts, axis in placed]

    def output(self, index: int, filler: int = 0) -> Output:
        """The last batch's real rows and ``filler`` repeats. The parts are those that stock has."""
        results, axis = self.finished().results, self.output_layouts[index]
        if self.job.options.scope == "batch":
            parts = [results.whole(index, mx.cpu() if self.job.budget.limit else None, filler)]
        else:
            parts = results.per_device(index, None, filler)[: 1 if axis < 0 else None]
        rows = results.value(index).rows
        return Output(parts, (max(axis, 0), rows.axis if rows else 0))

    def _placed(self, parts: Sequence[NDArray]) -> list[NDArray]:
        # A lone executor's own output takes no more room.
        copied = len(parts) > 1 or parts[0].context != self.contexts[0]
        size = sum(part.size * part.dtype().itemsize for part in parts) * copied
        if not self.job.has_room_for(size):
            return [part.as_in_context(mx.cpu()) for part in parts]
        places = [part.context for part in parts] if any(self.group2ctxs) else self.contexts
        return [part.as_in_context(ctx) for part, ctx in zip(parts, places)]

    def get_input_grads(self, merge_multi_context: bool = True) -> list[Any]:
        assert self.inputs_need_grad
        found, shares = [], self._binding().layout.shares.ranges
        rows, pad = self._step.facts[:2] if self._step else (shares[-1].stop, 0)
        for parts, axis in zip(self._input_grads(), self.data_layouts):
            if axis >= 0:
                counts = [min(share.stop, rows) - share.start for share in shares]
                parts = [cut(part, axis, 0, n) for part, n in zip(parts, counts) if n > 0]
                parts[-1] = add_zeros(parts[-1], pad, axis)
            elif merge_multi_context:  # Stock takes the first device's alone.
                parts = [sum(part.as_in_context(parts[0].context) for part in parts)]
            found.append(self._placed(parts))
        return _merge_multi_context(found, self.data_layouts) if merge_multi_context else found

    def update_metric(self, eval_metric: Any, labels: Any, pre_sliced: bool = False) -> None:
        """As in stock, once for each device and with its outputs where they are."""
        case, step = self._last()[0], self.finished()
        labels = self._cases.named_labels(case, self._labels if pre_sliced else labels or ())
        # With all rows at once in some updates and a share in others, weights still go by rows.
        usual = self.batch_size / len(self.contexts)
        for rows, outputs in step.results.for_metric():
            real = {name: cut(array, axis, *rows[1:3]) for name, (array, axis) in labels.items()}
            named = dict(zip(self.output_names, outputs))
            metrics.update(eval_metric, real, named, rows.rows, rows.rows / usual)


class _CurrentExecutor:
    """A monitor keeps its executors, which change here, and must be free to go."""

    def __init__(self, group: SlicedGroup, device: int) -> None:
        self._group, self._device = group, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group.execs[self._device], name)
