"""The half of the executor group that binds: its arrays, and the executors that stock shows."""

from __future__ import annotations

import itertools
import types
from typing import Any, Callable, Sequence

from mxnet.executor import Executor
from mxnet.io import DataDesc
from mxnet.module.executor_group import DataParallelExecutorGroup
from mxnet.ndarray import NDArray

from ..memory import gpu
from ..memory.slicer import Slicer
from ..memory.trial import Model
from ..slicing.binding import Binding, Runner
from ..slicing.network import Network
from ..slicing.replica import Replica
from ..slicing.shapes import as_descs, batch_axis, count_rows
from ..slicing.statistics import after_queued_passes
from ..slicing.step import Step
from . import allocation
from .cases import Case, Cases
from .job import Job
from .stock import in_legacy_mode


def _derived(get: Callable[[Any], Any]) -> Any:
    """An attribute of stock's that follows from the current binding. Its constructor sets them."""
    return property(in_legacy_mode(get), lambda self, value: None)


class BoundGroup(DataParallelExecutorGroup):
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
        self._shown = True
        binding, executors = self._binding(), [runner.executor for runner in self._runners()]
        if head := binding.layout.program.head:
            spans = {span.device: span for span in binding.layout.spans}
            for device, executor in enumerate(executors):
                inputs = binding.runner(head, spans.get(device, spans[0])).inputs
                self._show_all_arrays(executor, self.replicas[device], inputs)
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

    def install_monitor(self, mon: Any) -> None:
        for device in range(len(self.contexts)):
            mon.install(_CurrentExecutor(self, device))


class _CurrentExecutor:
    """A monitor keeps its executors, which change here, and must be free to go."""

    def __init__(self, group: BoundGroup, device: int) -> None:
        self._group, self._device = group, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group.execs[self._device], name)
