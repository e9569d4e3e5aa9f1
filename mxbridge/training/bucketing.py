"""Stock BucketingModule, with one of our Modules for each bucket."""

from __future__ import annotations

import contextlib
import logging
from typing import Any, Callable, Sequence

import mxnet as mx
from mxnet.io import DataDesc

from ..slicing.graph import as_descs, count_rows, with_rows
from . import stock
from .feeding import places_of
from .module import Module, SlicedLoops
from .sources import Inputs
from .state import DEFAULT_SCOPE


class BucketingModule(SlicedLoops, stock.BucketingModule):
    """An ``mx.mod.BucketingModule`` with the sources and the five keywords of :class:`Module`.

    Under ``memory_limit`` each bucket gets a slice size of its own, and all stay within the one
    limit together.
    """

    def __init__(
        self,
        sym_gen: Callable[[Any], Any],
        default_bucket_key: Any = None,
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
        loss_scope: str = DEFAULT_SCOPE,
        recompute: bool | str = "auto",
        batch_norm: str = "share",
    ) -> None:
        self._keywords = {
            "micro_batch": micro_batch,
            "memory_limit": memory_limit,
            "loss_scope": loss_scope,
            "recompute": recompute,
            "batch_norm": batch_norm,
        }
        self._job = self._new_job(context, work_load_list, group2ctxs)
        rest = work_load_list, fixed_param_names, state_names, group2ctxs, compression_params
        self._default_inputs: Any = None
        super().__init__(sym_gen, default_bucket_key, logger, context, *rest)

    @classmethod
    def load(cls, *args: Any, **kwargs: Any) -> BucketingModule:
        """From ``save_checkpoint``'s files, as in stock. It takes the class's keywords too."""
        return cls._load_with(stock.BucketingModule.load, *args, **kwargs)

    @classmethod
    def load_dict(cls, *args: Any, **kwargs: Any) -> BucketingModule:
        """From symbols and weights, as in stock. It takes the class's keywords too."""
        return cls._load_with(stock.BucketingModule.load_dict, *args, **kwargs)

    @classmethod
    def _load_with(cls, load: Any, *args: Any, **kwargs: Any) -> BucketingModule:
        classes = {"BucketingModule": cls._loaded_as(), "Module": _Bucket}
        loaded = stock.with_globals(load, **classes)(*args, **kwargs)
        for module in loaded._buckets.values():
            module._job = loaded._job
        return loaded

    def _call_sym_gen(self, key: Any) -> Any:
        made = super()._call_sym_gen(key)
        self._default_inputs = self._default_inputs or made
        return made

    def _inputs(self) -> Inputs:
        symbol, data, labels = self._default_inputs
        return Inputs(symbol, list(data or ()), list(labels or ()))

    def _new_bucket(self, *args: Any, **kwargs: Any) -> Module:
        module = _Bucket(*args, **kwargs)
        module._job = self._job
        return module

    def bind(self, *args: Any, **kwargs: Any) -> None:
        bind = stock.with_globals(stock.BucketingModule.bind, Module=self._new_bucket)
        try:
            bind(self, *args, **kwargs)
        except Exception:
            self.binded = bool(self._curr_module and self._curr_module.binded)
            raise

    def switch_bucket(self, bucket_key: Any, data_shapes: Any, label_shapes: Any = None) -> None:
        if getattr(self._buckets.get(bucket_key), "binded", False):
            switch = stock.BucketingModule.switch_bucket
        elif data_shapes:
            switch = stock.with_globals(
                stock.BucketingModule.switch_bucket, Module=self._new_bucket
            )
        else:
            raise ValueError(
                "A BucketingModule needs bucket_key, provide_data and provide_label on every "
                f"batch, but one has bucket_key={bucket_key!r} and no provide_data. Set them in "
                "the iterator, or wrap a Gluon loader that has a BucketSampler."
            )
        switch(self, bucket_key, data_shapes, label_shapes)
        self._curr_module._declared = self._declared

    def save_optimizer_states(self, fname: str) -> None:
        """As :meth:`Module.save_optimizer_states`. All buckets share one optimizer."""
        self._curr_module.save_optimizer_states(fname)

    def load_optimizer_states(self, fname: str) -> None:
        """As :meth:`Module.load_optimizer_states`."""
        self._buckets[self._default_bucket_key].load_optimizer_states(fname)


class _Bucket(Module):
    def bind(self, data_shapes: Any, label_shapes: Any = None, *args: Any, **kwargs: Any) -> None:
        default = kwargs.get("shared_module")
        if default is not None:
            data_shapes = _for(self.data_names, data_shapes)
            label_shapes = _for(self.label_names, label_shapes)
            # A short batch may be a bucket's first, but the bucket is bound for the full ones,
            # unless its symbol takes only fewer.
            rows = max(count_rows(data_shapes), default._exec_group.batch_size)
            full = with_rows(data_shapes, rows), with_rows(label_shapes, rows)
            with contextlib.suppress(ValueError):
                super().bind(*full, *args, **kwargs)
                return
        super().bind(data_shapes, label_shapes, *args, **kwargs)


def _for(names: Sequence[str], shapes: Any) -> list[DataDesc]:
    """The descriptors of these inputs, in the batch's order."""
    descs = as_descs(shapes)
    places = places_of(names, [desc.name for desc in descs], range(len(descs)))
    found = [(name, descs[places[name]]) for name in sorted(places, key=places.__getitem__)]
    return [DataDesc(name, desc.shape, desc.dtype, desc.layout) for name, desc in found]
