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
from ..sources.data_batch import read_batch
from . import allocation, metrics
from .cases import Case, Cases
from .feeding import as_ndarray, fed, filled, mismatch
from .job import Job
from .stock import in_legacy_mode

# Under the launcher, an output stays on its device if it is at most this part of the limit.
_SMALL = 0.02


def _derived(get: Callable[[Any], Any]) -> Any:
    """An attribute of stock's that follows from the current binding. Its constructor sets them."""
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
            self.slicer = Slicer(
                Network(self.symbol),
                self.job.options,
                self.job.budget,
                self.job.account,
                model,
                unfed,
            )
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
        self.label_names, self.label_layouts = (
            [d.name for d in labels],
            list(map(batch_axis, labels)),
        )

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
            descs, custom = (
                self._cases.data + self._cases.labels,
                "Custom" in self.slicer.network.operators,
            )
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
        executors = [runner.executor for runner in self._runners()]
        if step and len(step.layout.rounds) > 1:
            shares = zip(executors, step.results.for_metric())
            for device, (executor, (_, outputs)) in enumerate(shares):
                sums = {name: own[device] for name, own in step.binding.input_grads.items()}
                executor.outputs, executor._output_dict = (
                    outputs,
                    dict(zip(self.output_names, outputs)),
                )
                executor.grad_dict.update(sums)
                executor.grad_arrays = list(executor.grad_dict.values())
        return executors

    execs = _derived(_executors)
    slices = _derived(lambda self: [slice(*s[1:3]) for s in self._binding().layout.shares.ranges])
    data_arrays = _derived(lambda self: self._inputs(self.data_names))
    label_arrays = _derived(lambda self: self._inputs(self.label_names) or None)
    input_grad_arrays = _derived(
        lambda self: self._input_grads() if self.inputs_need_grad else None
    )

    def set_params(self, arg_params: Any, aux_params: Any, allow_extra: bool = False) -> None:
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
        for state in itertools.chain.from_iterable(self.aux_arrays):
            after_queued_passes(state)
        super().get_params(arg_params, aux_params)

    def forward(self, data_batch: Any, is_train: bool | None = None) -> None:
        job, is_train = self.job, self.for_training if is_train is None else bool(is_train)
        declared = job.declared if job.declared[0] else self._cases.unsized
        batch = read_batch(data_batch, *declared, ignore_pad=job.as_stock)
        given = [as_ndarray(place, each) for place, each in enumerate([*batch.data, *batch.label])]
        self._step, self._labels = None, given[len(batch.data) :]
        case = self._cases.of(batch, given, is_train)
        inputs, rows = fed(case.feeds, given, not job.as_stock), case.facts.rows
        if is_train and self.slicer.is_outdated_by(inputs):
            self._cases.forget()
            case = self._cases.of(batch, given, is_train)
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
            if not self.job.as_stock and set(self._cases.label_names) - set(step.inputs):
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

    def _place(self, device: int, size: int = 0) -> mx.Context | None:
        """Results go where stock has them, unless a whole batch's may not fit there."""
        job = self.job
        if job.options.limited and not job.as_stock:
            return mx.cpu()
        if job.budget.limit and (job.gathering or size > job.budget.limit * _SMALL):
            return mx.cpu()
        return None if any(self.group2ctxs) else self.contexts[device]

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
        if merge_multi_context and not self.job.as_stock:
            return [step.results.whole(index, self._place(0), step.facts.pad) for index in indices]
        parts = [self._placed(step.results.per_device(i, None, step.facts.pad)) for i in indices]
        return (
            _merge_multi_context(parts, self.output_layouts[begin:end])
            if merge_multi_context
            else parts
        )

    def _placed(self, parts: Sequence[NDArray]) -> list[NDArray]:
        # A lone executor's own output takes no more room.
        copied = len(parts) > 1 or parts[0].context != self.contexts[0]
        size = sum(part.size * part.dtype().itemsize for part in parts) * copied
        places = [self._place(device, size) for device in range(len(parts))]
        return [part.as_in_context(ctx or part.context) for part, ctx in zip(parts, places)]

    def get_input_grads(self, merge_multi_context: bool = True) -> list[Any]:
        assert self.inputs_need_grad
        found, shares = [], self._binding().layout.shares.ranges
        rows, pad = self._step.facts[:2] if self._step else (shares[-1].stop, 0)
        for parts, axis in zip(self._input_grads(), self.data_layouts):
            if axis >= 0:
                counts = [min(share.stop, rows) - share.start for share in shares]
                parts = [cut(part, axis, 0, n) for part, n in zip(parts, counts) if n > 0]
                parts[-1] = add_zeros(parts[-1], pad, axis)
            parts = self._placed(parts)
            if merge_multi_context and axis < 0 and not self.job.as_stock:
                parts = [sum(part.as_in_context(parts[0].context) for part in parts)]
            found.append(parts)
        return _merge_multi_context(found, self.data_layouts) if merge_multi_context else found

    def update_metric(self, eval_metric: Any, labels: Any, pre_sliced: bool = False) -> None:
        """As in stock, once for each device and with its outputs where they are."""
        case, step = self._last()[0], self.finished()
        labels = self._cases.named_labels(case, self._labels if pre_sliced else labels or ())
        # With all rows at once in some updates and a share in others, weights still go by rows.
        usual = None if self.job.as_stock else self.batch_size / len(self.contexts)
        for rows, outputs in step.results.for_metric():
            real = {name: cut(array, axis, *rows[1:3]) for name, (array, axis) in labels.items()}
            weight = rows.rows / usual if usual else 1
            metrics.update(
                eval_metric, real, dict(zip(self.output_names, outputs)), rows.rows, weight
            )

    def install_monitor(self, mon: Any) -> None:
        for device in range(len(self.contexts)):
            mon.install(_CurrentExecutor(self, device))


class _CurrentExecutor:
    """A monitor keeps its executors, which change here, and must be free to go."""

    def __init__(self, group: SlicedGroup, device: int) -> None:
        self._group, self._device = group, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group.execs[self._device], name)
