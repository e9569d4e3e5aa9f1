"""Module's high-level half: ``fit``, ``score`` and ``predict`` over any source."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, Iterator

import mxnet as mx
import numpy as np
from mxnet.io import DataBatch, DataIter
from mxnet.ndarray import NDArray

from ..adapters.data_iter import DataLoaderIter
from ..batch import arrays, host
from ..batch.casting import to_ndarray
from ..sources.data_batch import acts_as_data_iter
from ..stream.naming import IfPresent
from .execution import SlicedModule
from .graph import ROWS, batch_axis
from .inputs import as_data_batch
from .legacy import in_legacy_mode
from .pieces import merge


class Module(SlicedModule):
    """An ``mx.mod.Module`` that ignores filler rows and can stay within a memory budget.

    It takes the arguments of ``mx.mod.Module``, and two more:

    :param micro_batch: The most rows that a device runs at once. Larger batches run in slices whose
        gradients add up, so the optimizer takes the same steps.
    :param memory_limit: Bytes per device, a size such as ``"6GiB"``, or ``"auto"`` for what the
        GPUs have free. The slices are made as large as fits.
    """

    @classmethod
    def load(
        cls, prefix: str, epoch: int, load_optimizer_states: bool = False, **kwargs: Any
    ) -> Module:
        """A module from a checkpoint, whether this class or stock Module saved it."""
        symbol, arg_params, aux_params = mx.model.load_checkpoint(prefix, epoch)
        module = cls(symbol, **kwargs)
        module._arg_params, module._aux_params = arg_params, aux_params
        module.params_initialized = True
        if load_optimizer_states:
            module._preload_opt_states = f"{prefix}-{epoch:04d}.states"
        return module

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
            eval_metric = "acc" if self.label_names else "loss"
        with contextlib.ExitStack() as stack:
            train = stack.enter_context(self._reading(train_data))
            if eval_data is not None:
                same = eval_data is train_data
                eval_data = train if same else stack.enter_context(self._reading(eval_data))
            super().fit(train, eval_data, eval_metric, *args, **kwargs)
        if train is not train_data and acts_as_data_iter(train_data):
            train_data.reset()  # As stock fit leaves it.

    def score(
        self,
        eval_data: Any,
        eval_metric: Any,
        num_batch: int | None = None,
        batch_end_callback: Any = None,
        score_end_callback: Any = None,
        reset: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> list[tuple[str, float]]:
        """Stock ``score``, over any source, with each row counted once."""
        options = num_batch, batch_end_callback, score_end_callback, reset
        with self._reading(eval_data, reset) as batches:
            return super().score(batches, eval_metric, *options, *args, **kwargs)

    def iter_predict(
        self,
        eval_data: Any,
        num_batch: int | None = None,
        reset: bool = True,
        sparse_row_id_fn: Any = None,
    ) -> Iterator[tuple[list[NDArray], int, DataBatch]]:
        """Yields each batch's outputs (its real rows, on the host), its number and the batch."""
        assert self.binded and self.params_initialized
        with self._reading(eval_data, reset, need_labels=False) as batches:
            if reset:
                batches.reset()
            for number, batch in enumerate(itertools.islice(batches, num_batch)):
                self.prepare(batch, sparse_row_id_fn=sparse_row_id_fn)
                self.forward(batch, is_train=False)
                outputs = in_legacy_mode(self._last_step().merged_outputs)()
                yield _on_host(outputs), number, batch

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
        if isinstance(eval_data, (NDArray, np.ndarray)):
            name, dtype = self.data_names[0], np.dtype(self._bound_shapes[0][0].dtype)
            return _on_host([super().predict(to_ndarray(name, eval_data, dtype, True)[0])])[0]
        batches = [
            (outputs, self._last_step().rows)
            for outputs, _, _ in self.iter_predict(eval_data, num_batch, reset, sparse_row_id_fn)
        ]
        if not batches or not merge_batches:
            return [outputs for outputs, _ in batches]
        graph, merged = self._last_step().graph, []
        for index, value in enumerate(graph.outputs):
            parts = [(outputs[index], rows) for outputs, rows in batches]
            if value.kind == ROWS and (value.laps > 1 or value.axis):
                merged.append(in_legacy_mode(merge)(value, graph.rows, parts))
            elif len({part.shape[1:] for part, _ in parts}) > 1:
                raise ValueError(
                    f"output {self.output_names[index]!r} changes shape between batches, so they "
                    "can't be joined. Pass merge_batches=False."
                )
            else:
                merged.append(arrays.join([(part, 0, part.shape[0]) for part, _ in parts], 0))
        return merged[0] if len(merged) == 1 and not always_output_list else merged

    @contextlib.contextmanager
    def _reading(self, source: Any, reset: bool = True, need_labels: bool = True) -> Iterator[Any]:
        """The source as an iterator whose names are this module's and whose ``pad`` is right."""
        with contextlib.ExitStack() as stack:
            # Wrapping starts a pass, so it would lose the place that reset=False asks to keep.
            if not reset and not isinstance(source, DataIter):
                raise ValueError(
                    f"reset=False needs an iterator that keeps its place, which a "
                    f"{type(source).__name__} doesn't. Wrap it in a DataLoaderIter first."
                )
            if reset and not isinstance(source, DataLoaderIter):
                source = stack.enter_context(self._wrap(source, need_labels))
            data = [desc[0] for desc in source.provide_data]
            labels = [desc[0] for desc in source.provide_label or ()]
            if need_labels and sorted(labels) != sorted(self.label_names):
                raise self._mismatch(data, labels)
            self._check_names(data, [])
            # A stock iterator's batches don't say which array is which.
            named = isinstance(source, DataLoaderIter)
            yield source if named else (as_data_batch(batch, source) for batch in source)

    def _wrap(self, source: Any, need_labels: bool) -> DataLoaderIter:
        # Bound in the iterator's order, as stock Module is, its own batches fit later on too.
        data = _in_order(self.data_names, getattr(source, "provide_data", None))
        labels = _in_order(self.label_names, getattr(source, "provide_label", None))
        formats = self._formats([*data, *labels], hasattr(source, "provide_data"))
        wanted = labels if need_labels else IfPresent(labels)
        return DataLoaderIter(source, data, wanted, last_batch="keep", **formats)

    def _formats(self, names: list[str], described: bool) -> dict[str, Any]:
        """The types and layouts to ask of a source: as bound, else as the symbol declares them."""
        if self.binded:
            bound = [d for side in self._bound_shapes for d in side if d.name in names]
            types = {d.name: d.dtype for d in bound}
            layouts = {d.name: d.layout for d in bound if batch_axis(d)}
        else:
            declared = {name: self.symbol.attr_dict().get(name, {}) for name in names}
            codes = {str(code): dtype for dtype, code in host.TYPE_CODES.items()}
            types = {n: codes.get(a.get("__dtype__"), "float32") for n, a in declared.items()}
            layouts = {n: a["__layout__"] for n, a in declared.items() if "__layout__" in a}
        if described:
            return {"dtype": types if self.binded else None}
        return {"dtype": types, "layout": layouts}


def _in_order(names: list[str], descs: Any) -> list[str]:
    declared = [desc[0] for desc in descs or () if desc[0] in names]
    return declared if len(declared) == len(names) else names


def _on_host(outputs: list[NDArray]) -> list[NDArray]:
    # Complete copies, which also keep a loop over batches from outrunning the engine.
    return [arrays.join([(output, 0, output.shape[0])], 0) for output in outputs]
