"""Opens a source for a module: as it is where stock's calls give each row once, else adapted."""

from __future__ import annotations

import contextlib
import functools
import inspect
from dataclasses import dataclass
from typing import Any, Iterator, Sequence

import mxnet as mx
from mxnet.io import DataDesc, DataIter

from ..adapters.data_iter import DataLoaderIter
from ..batch.host import TYPE_CODES
from ..slicing.shapes import batch_axis
from ..sources.data_batch import descriptors, pad_is_reliable
from ..sources.data_iter import refuse_mispaired_labels
from ..sources.inspection import acts_as_data_iter, at_start
from ..stream.naming import IfPresent


@dataclass
class Opened:
    #: The user's own object, and what the module reads.
    source: Any
    batches: Any
    declared: tuple[Sequence[DataDesc], Sequence[DataDesc]] | None = None
    #: A callback is running, and ``fit`` has more of this epoch to read.
    in_mid_pass: bool = False
    _rewound: bool = False

    @property
    def is_direct(self) -> bool:
        """Whether stock's loops call the user's DataIter themselves."""
        return self.batches is self.source and not isinstance(self.source, DataLoaderIter)

    @property
    def adapter(self) -> DataLoaderIter | None:
        """What the batches come through, unless they come directly."""
        if self.is_direct:
            return None
        return self.batches.adapter if isinstance(self.batches, _AdaptedLater) else self.batches

    def rewind(self) -> None:
        """Stock's ``fit`` starts wherever a ``score`` has left the iterator."""
        # A needless reset would draw another shuffle than stock's.
        if self.is_direct and not self._rewound and not at_start(self.source):
            self.source.reset()
        self._rewound = True

    def leave_reset(self) -> None:
        """As stock's ``fit`` leaves it."""
        if self.batches is not self.source and acts_as_data_iter(self.source):
            self.source.reset()


@contextlib.contextmanager
def open_for(module: Any, source: Any, need_labels: bool, reset: bool = True) -> Iterator[Opened]:
    if isinstance(source, DataLoaderIter) or not reset:
        yield Opened(source, source)
    elif not acts_as_data_iter(source) or not all(_declares(source, s) for s in ("data", "label")):
        with _adapted(module, source, need_labels) as batches:
            yield Opened(source, batches)
    elif _needs_adapter(module, source):
        with contextlib.closing(_AdaptedLater(source)) as batches:
            yield Opened(source, batches)
    else:
        refuse_mispaired_labels(source)
        yield Opened(source, source)


class _AdaptedLater(DataIter):
    """Declares what its source does, and reads nothing before the module is ready."""

    def __init__(self, source: Any) -> None:
        super().__init__(getattr(source, "batch_size", 0))
        self._source = source
        self.provide_data = descriptors(source, "data")
        self.provide_label = descriptors(source, "label") or None

    @functools.cached_property
    def adapter(self) -> DataLoaderIter:
        data, labels = (
            [d.name for d in side or ()] for side in (self.provide_data, self.provide_label)
        )
        return DataLoaderIter(self._source, data, IfPresent(labels), None, last_batch="keep")

    def __iter__(self) -> Any:
        return iter(self.adapter)

    def reset(self) -> None:
        self.adapter.reset()

    def close(self) -> None:
        if "adapter" in vars(self):
            self.adapter.close()


def _declares(iterator: Any, side: str) -> bool:
    """Without running a property, which stock will do."""
    name = f"provide_{side}"
    found = inspect.getattr_static(iterator, name, iterator)
    if found is iterator:
        return hasattr(iterator, name)
    return side == "label" or found is not None


def _needs_adapter(module: Any, iterator: Any) -> bool:
    kind = type(iterator)
    loops = hasattr(kind, "__iter__") and (hasattr(kind, "__next__") or not hasattr(kind, "next"))
    # PrefetchingIter hangs when its source raises. Both wrappers drop bucket_key.
    hides = kind is mx.io.PrefetchingIter or (
        kind is mx.io.ResizeIter and hasattr(module, "_buckets")
    )
    return not loops or hides or not pad_is_reliable(iterator)


def _adapted(module: Any, source: Any, need_labels: bool) -> DataLoaderIter:
    """With the module's names, and its types and layouts: as bound, else as the symbol declares."""
    symbol, data, labels = module._inputs()
    if module.binded:
        bound = [*module.data_shapes, *(module.label_shapes or ())]
        labels = labels or [desc.name for desc in bound if desc.name not in data]
        types = {d.name: d.dtype for d in bound if d.name in data + labels}
        layouts = {d.name: d.layout for d in bound if d.name in types and batch_axis(d)}
    else:
        declared = {name: symbol.attr_dict().get(name, {}) for name in data + labels}
        codes = {str(code): dtype for dtype, code in TYPE_CODES.items()}
        types = {name: codes.get(own.get("__dtype__"), "float32") for name, own in declared.items()}
        layouts = {name: own["__layout__"] for name, own in declared.items() if "__layout__" in own}
    wanted = labels if need_labels else IfPresent(labels)
    return DataLoaderIter(source, data, wanted, types, last_batch="keep", layout=layouts or None)
