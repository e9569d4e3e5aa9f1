"""Stock's executor group, running a batch's real rows in slices."""

from __future__ import annotations

from typing import Any, Sequence

import mxnet as mx
from mxnet.executor import Executor
from mxnet.module.executor_group import _merge_multi_context
from mxnet.ndarray import NDArray

from ..slicing.binding import Binding
from ..slicing.joining import add_zeros, concat, cut
from ..slicing.shapes import count_rows
from ..slicing.step import Step
from ..sources.data_batch import read_batch
from . import allocation, metrics
from .bound_group import BoundGroup
from .cases import Case
from .feeding import as_ndarray, fed, filled, label_arrays, mismatch

# Under the launcher, an output stays on its device if it is at most this part of the limit.
_SMALL = 0.02


class SlicedGroup(BoundGroup):
    """The half of the group that runs a batch, and gives its results."""

    def forward(self, data_batch: Any, is_train: bool | None = None) -> None:
        self.run_waiting_pass()
        job, is_train = self.job, self.for_training if is_train is None else bool(is_train)
        declared = job.declared if job.declared[0] else self._cases.unsized
        batch = read_batch(data_batch, *declared, ignore_pad=job.as_stock)
        batch = batch._replace(label=label_arrays(batch.label, len(self._cases.labels)))
        given = [*(as_ndarray(place, each) for place, each in enumerate(batch.data)), *batch.label]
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

    def run_waiting_pass(self) -> None:
        """For a training pass that no ``backward`` has followed, before the model moves on.

        Its outputs are those of today's weights, and on a GPU it moves BatchNorm's statistics.
        """
        if (step := self._step) and not step.ran:
            try:
                self.finished()
            finally:
                self._step = step if step.ran else None

    def set_params(self, arg_params: Any, aux_params: Any, allow_extra: bool = False) -> None:
        self.run_waiting_pass()
        super().set_params(arg_params, aux_params, allow_extra)

    def get_params(self, arg_params: Any, aux_params: Any) -> None:
        self.run_waiting_pass()
        super().get_params(arg_params, aux_params)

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

    def _executors(self) -> list[Executor]:
        """After slices, each shows the outputs and the data's gradients of its device's share."""
        step, executors = self._step and self.finished(), super()._executors()
        if step and not step.layout.direct:
            shares = zip(executors, step.results.for_metric())
            for device, (executor, (_, outputs)) in enumerate(shares):
                sums = {name: own[device] for name, own in step.binding.input_grads.items()}
                executor.outputs, executor._output_dict = outputs, None
                executor.grad_dict.update(sums)
                executor.grad_arrays = list(executor.grad_dict.values())
        return executors
