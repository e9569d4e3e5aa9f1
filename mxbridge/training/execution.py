"""Module's low-level half: binding, and passes over one batch's real rows."""

from __future__ import annotations

import logging
from typing import Any, Sequence

import mxnet as mx
from mxnet.io import DataDesc

from .crew import Crew
from .graph import Graph, as_descs, check_symbol, count_rows, draws, with_rows
from .inputs import as_data_batch, by_name
from .legacy import outside_np_mode
from .pieces import cut
from .replica import Replica
from .slicing import Slicer, fill
from .step import Step
from .store import overwrite
from .updates import Updates


@outside_np_mode
class SlicedModule(mx.mod.Module):
    """Stock Module keeps the weights, kvstore and checkpoints; a :class:`Crew` runs the rows.

    This class is the home of stock Module's private attributes.
    """

    def __init__(
        self,
        symbol: mx.sym.Symbol,
        data_names: Sequence[str] | None = ("data",),
        label_names: Sequence[str] | None = ("softmax_label",),
        logger: Any = logging,
        context: mx.Context | Sequence[mx.Context] = mx.cpu(),  # noqa: B008  (as in stock)
        work_load_list: Sequence[float] | None = None,
        fixed_param_names: Sequence[str] | None = None,
        state_names: Sequence[str] | None = None,
        group2ctxs: Any = None,
        compression_params: Any = None,
        *,
        micro_batch: int | None = None,
        memory_limit: float | str | None = None,
    ) -> None:
        check_symbol(symbol)
        self._slicer = slicer = Slicer(context, work_load_list, micro_batch, memory_limit)
        if slicer.limited and state_names:
            raise ValueError(
                f"Slices would overwrite each other's states {list(state_names)}. Pass the states "
                "as data, or drop micro_batch and memory_limit."
            )
        if memory_limit is not None and group2ctxs:
            raise ValueError(
                "memory_limit plans for whole replicas, not group2ctxs. Use micro_batch."
            )
        labelled = any(name.endswith("label") for name in symbol.list_arguments())
        if label_names == ("softmax_label",) and not labelled:
            label_names = None
        stock = (slicer.devices, list(slicer.loads), fixed_param_names, state_names, group2ctxs)
        super().__init__(symbol, data_names, label_names, logger, *stock, compression_params)
        self._step: Step | None = None

    def bind(
        self,
        data_shapes: Any,
        label_shapes: Any = None,
        for_training: bool = True,
        inputs_need_grad: bool = False,
        force_rebind: bool = False,
        shared_module: mx.mod.Module | None = None,
        grad_req: Any = "write",
    ) -> None:
        if self.binded and not force_rebind:
            self.logger.warning("Already bound, ignoring bind()")
            return
        data, labels = as_descs(data_shapes), as_descs(label_shapes)
        self._check_names([d.name for d in data], [d.name for d in labels])
        if self._params_dirty:
            self._sync_params_from_devices()
        slicer, self._rows = self._slicer, count_rows(data + labels)
        self._step = None
        slicer.start_over(self._updates())

        asked = self._requests(grad_req if for_training else "null", inputs_need_grad)
        fresh = [name for name in self._param_names if asked[name] == "write"]
        self._requested = {**asked, **dict.fromkeys(fresh if slicer.limited else (), "add")}
        graph, most = self._plan(data + labels)
        shares = slicer.shares(graph, self._rows)
        shares += [1] * (len(slicer.devices) - len(shares))
        # Under a limit, the optimizer is still to take its part, so the size comes later.
        most = [1] * len(most) if slicer.limit else most
        self._places = [graph.rows if graph.fixed else min(pair) for pair in zip(shares, most)]

        # With these as its work loads, stock Module gives each device exactly its places.
        self._work_load_list: Sequence[float] = self._places
        small = with_rows(graph.descs, sum(self._places))
        shapes = small[: len(data)], small[len(data) :] or None
        super().bind(*shapes, for_training, inputs_need_grad, True, shared_module, self._requested)
        group = self._exec_group
        self._work_load_list = list(slicer.loads)
        self._take_shapes(data, labels)

        replicas = [
            Replica(self.symbol, ctx, base, self._requested, self._param_names, groups)
            for ctx, base, groups in zip(slicer.devices, group.execs, group.group2ctxs)
        ]
        self._crew = Crew(replicas, fresh, slicer.limited)

    def _check_names(self, data: Sequence[str], labels: Sequence[str]) -> None:
        """Raise unless these are the module's inputs. Labels may be left out altogether."""
        if sorted(data) != sorted(self.data_names) or (
            labels and sorted(labels) != sorted(self.label_names)
        ):
            raise self._mismatch(data, labels)

    def _mismatch(self, data: Sequence[Any], labels: Sequence[Any]) -> ValueError:
        return ValueError(
            f"The module takes data {self.data_names} and labels {self.label_names}, but was given "
            f"data {list(data)} and labels {list(labels)}. Make the module's data_names and "
            "label_names agree with the iterator's."
        )

    def _requests(self, grad_req: Any, inputs_need_grad: bool) -> dict[str, str]:
        names = self.symbol.list_arguments()
        trained = set(self._param_names) - set(self._fixed_param_names)
        usual = grad_req if isinstance(grad_req, str) else "write"
        requests = {name: usual if name in trained else "null" for name in names}
        requests.update(dict.fromkeys(self.data_names if inputs_need_grad else (), "write"))
        if not isinstance(grad_req, str):
            requests.update(grad_req if isinstance(grad_req, dict) else zip(names, grad_req))
        return requests

    def _plan(self, descs: Sequence[DataDesc]) -> tuple[Graph, list[int]]:
        others = self._label_names + self._state_names
        return self._slicer.plan(self.symbol, descs, self._requested, others, self._rows)

    def _updates(self) -> Updates:
        kind = self._kvstore.type if self._kvstore else ""
        return Updates(self._optimizer, kind, bool(self._update_on_kvstore))

    def init_params(self, *args: Any, **kwargs: Any) -> None:
        super().init_params(*args, **kwargs)
        self._tell_kvstore()

    def set_params(self, *args: Any, **kwargs: Any) -> None:
        super().set_params(*args, **kwargs)
        if self._params_dirty:  # With allow_missing, it doesn't go through init_params().
            self._tell_kvstore()

    def _tell_kvstore(self) -> None:
        if self.for_training and self._update_on_kvstore and "dist" not in self._kvstore.type:
            overwrite(self._kvstore, self._exec_group)

    def init_optimizer(self, kvstore: Any = "local", *args: Any, **kwargs: Any) -> None:
        if kvstore is None and len(self._context) > 1:
            # Without one, each replica would follow its own rows' gradient.
            kvstore = "local"
        super().init_optimizer(kvstore, *args, **kwargs)
        if self._slicer.limit:
            self._slicer.start_over(self._updates())
            self._plan(self._data_shapes + (self._label_shapes or []))

    def reshape(self, data_shapes: Any, label_shapes: Any = None) -> None:
        assert self.binded
        data, labels = as_descs(data_shapes), as_descs(label_shapes)
        self._check_names([d.name for d in data], [d.name for d in labels])
        self._take_shapes(data, labels)

    def _take_shapes(self, data: list[DataDesc], labels: list[DataDesc]) -> None:
        self._data_shapes, self._label_shapes = data, labels or None
        self._bound_shapes = data, labels
        # The optimizer's rescale_grad comes from this.
        self._rows = self._exec_group.batch_size = count_rows(data + labels)

    @property
    def output_shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        assert self.binded
        descs = self._data_shapes + (self._label_shapes or [])
        return list(zip(self.output_names, self._plan(descs)[0].output_shapes(count_rows(descs))))

    def forward(self, data_batch: Any, is_train: bool | None = None) -> None:
        assert self.binded and self.params_initialized
        data_batch = as_data_batch(data_batch)
        bound_data, bound_labels = self._bound_shapes
        own = {d.name: d for d in as_descs(data_batch.provide_label)}
        known = bound_labels or [own.get(name, DataDesc(name, ())) for name in self.label_names]
        data = by_name(bound_data, data_batch.data, data_batch.provide_data)
        labels = by_name(known, data_batch.label, data_batch.provide_label)
        if len(data_batch.data) != len(bound_data):
            raise self._mismatch([a.shape for a in data_batch.data], [d.name for d, _ in labels])
        self._batch_labels = [desc for desc, _ in labels]
        inputs = {desc.name: array for desc, array in data + labels}
        given = {desc.name: desc for desc, _ in data + labels}
        self._data_shapes = [given[d.name] for d in bound_data]
        size = count_rows(list(given.values()))
        if labels or with_rows(bound_data, size) != self._data_shapes:
            self._label_shapes = [given[d.name] for d in known if d.name in given] or None
        else:
            # Keeps prediction on the plan that training uses.
            self._label_shapes = with_rows(bound_labels, size) or None

        self._filler = int(data_batch.pad or 0)
        if not 0 <= self._filler < size:
            raise ValueError(f"A batch of {size} rows can't have pad={self._filler}.")
        graph, most = self._plan(self._data_shapes + (self._label_shapes or []))
        rows = size - self._filler
        # A row must stay on the device that holds its state.
        stays = self._state_names and rows <= sum(self._places)
        shares = fill(self._places, rows) if stays else self._slicer.shares(graph, rows)
        self._step = Step(graph, inputs, shares, most)
        self._is_train = self.for_training if is_train is None else is_train
        # Slices overwrite each other's activations, so their training pass waits for backward().
        if not self._is_train or len(self._step.rounds) == 1:
            self._crew.forward(self._step, self._is_train)
        else:
            # The caller may refill its arrays until then.
            self._step.inputs = {name: array.copyto(mx.cpu()) for name, array in inputs.items()}

    def backward(self, out_grads: Any = None) -> None:
        assert self.for_training, "re-bind with for_training=True to run backward"
        step = self._last_step()
        if set(self.label_names) & set(self.symbol.list_arguments()) - set(step.inputs):
            raise self._mismatch(self.data_names, [d.name for d in self._batch_labels])
        out_grads = [out_grads] if isinstance(out_grads, mx.nd.NDArray) else out_grads or []
        again = out_grads and len(step.rounds) > 1 and step.outputs
        if again and (node := next(filter(draws, step.graph.nodes), None)):
            raise ValueError(
                f"backward(out_grads) runs each slice again, and {node['op']} would draw other "
                "numbers than the outputs had. Put the loss in the symbol, or drop micro_batch "
                "and memory_limit."
            )
        self._crew.backward(step, out_grads)

    def _last_step(self) -> Step:
        if self._step is None:
            raise RuntimeError("There is no batch to work on. Call forward() first.")
        return self._step

    def _finished_step(self) -> Step:
        step = self._last_step()
        if not step.outputs:
            self._crew.forward(step, self._is_train)
        return step

    def get_outputs(self, merge_multi_context: bool = True) -> list[Any]:
        """The last batch's outputs. Like the batch, they end in ``pad`` rows of filler."""
        return self._placed(self._finished_step().padded_outputs(self._filler, merge_multi_context))

    def get_input_grads(self, merge_multi_context: bool = True) -> list[Any]:
        """The gradients of the last batch's data; zero for filler."""
        assert self.inputs_need_grad
        step = self._last_step()
        return self._placed(
            [step.input_grad(d, self._filler, merge_multi_context) for d in self._data_shapes]
        )

    def _placed(self, results: list[Any]) -> list[Any]:
        """Where stock Module has them, unless a whole batch may not fit there."""
        devices = [mx.cpu()] * len(self._context) if self._slicer.limited else self._context
        return [
            [part.as_in_context(ctx) for part, ctx in zip(result, devices)]
            if isinstance(result, list)
            else result.as_in_context(devices[0])
            for result in results
        ]

    def update_metric(self, eval_metric: Any, labels: Any, pre_sliced: bool = False) -> None:
        """Show the metric the last batch's real rows, all at once."""
        step = self._finished_step()
        if pre_sliced:
            labels = [step.inputs[d.name] for d in self._batch_labels]
        descs = self._batch_labels or self._label_shapes or []
        given = {desc.name: label for desc, label in zip(descs, labels or ())}
        real = {
            d.name: step.real_rows(d.name, given[d.name])
            for d in self._label_shapes or ()
            if d.name in given
        }
        if not given:
            # Labels that only the metric uses.
            real = {f"label{i}": cut(a, 0, 0, step.rows) for i, a in enumerate(labels or ())}
        eval_metric.update_dict(real, dict(zip(self.output_names, step.merged_outputs())))

    def install_monitor(self, mon: mx.mon.Monitor) -> None:
        super().install_monitor(mon)
        for replica in self._crew.replicas:
            replica.monitor = mon
            replica.release()
