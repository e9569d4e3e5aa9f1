"""The processes of one job. Only the first uses the folder, and the others talk to it."""

from __future__ import annotations

import os
import pickle
import weakref
from typing import Any, Callable, TypeVar

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from ...sources.inspection import kind_of
from ..stock import in_legacy_mode

Result = TypeVar("Result")

#: Bytes in each round of a message.
_BLOCK = 1 << 17
#: The keys that each kvstore has been given. It takes each only once.
_KEYS: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


class Workers:
    """A job of one process. All workers must make the same calls in the same order."""

    rank, count = 0, 1

    def each(self, work: Callable[[], Result]) -> list[Result]:
        """Every worker's result. An error in one is raised in all, so that none is left waiting."""
        if self.count == 1:
            return [work()]
        try:
            message = pickle.dumps((work(), None))
        except Exception as error:
            self._gather(pickle.dumps((None, error)))
            raise
        results, errors = zip(*map(pickle.loads, self._gather(message)))
        for failure in filter(None, errors):
            raise failure
        return list(results)

    def first(self, work: Callable[[], Result]) -> Result:
        """The result of work that only the first worker does."""
        result: Any = self.each(work if self.rank == 0 else lambda: None)[0]
        return result

    @in_legacy_mode
    def vote(self, yes: bool) -> NDArray:
        """How many say yes. Nothing waits for the others until the array is read."""
        return self._add_up("vote", mx.nd.full(1, int(yes), mx.cpu()))

    def _add_up(self, name: str, array: NDArray) -> NDArray:
        raise NotImplementedError

    @in_legacy_mode
    def _gather(self, message: bytes) -> list[bytes]:
        """A kvstore can only add arrays of fixed shapes, so each sends zeros around its bytes."""

        def add_up(name: str, values: np.ndarray) -> np.ndarray:
            # A server refuses integers, and gives back even float64 with float32's precision.
            total = self._add_up(name, mx.nd.array(values.view("uint16"), mx.cpu(), "float32"))
            return total.asnumpy().astype("uint16").view(values.dtype)

        sizes = np.zeros(self.count, "int64")
        sizes[self.rank] = len(message)
        edges = [0, *add_up("sizes", sizes).cumsum()]
        joined = np.zeros(-(-edges[-1] // _BLOCK) * _BLOCK, "uint8")
        joined[edges[self.rank] : edges[self.rank + 1]] = np.frombuffer(message, "uint8")
        for block in joined.reshape(-1, _BLOCK):
            block[:] = add_up("block", block)
        return [joined[start:stop].tobytes() for start, stop in zip(edges, edges[1:])]


class _OnKVStore(Workers):
    def __init__(self, kvstore: Any) -> None:
        self._kvstore, self.rank, self.count = kvstore, kvstore.rank, kvstore.num_workers

    def _add_up(self, name: str, array: NDArray) -> NDArray:
        key, known = f"mxbridge {name}", _KEYS.setdefault(self._kvstore, set())
        if key not in known:
            known.add(key)
            self._kvstore.init(key, array)
        self._kvstore.push(key, array)
        self._kvstore.pull(key, out=array)
        return array


class _OnHorovod(Workers):
    def __init__(self) -> None:
        import horovod.mxnet as hvd

        self._allreduce, self.rank, self.count = hvd.allreduce, hvd.rank(), hvd.size()

    def _add_up(self, name: str, array: NDArray) -> NDArray:
        return self._allreduce(array, average=False, name=f"mxbridge {name}")


def is_horovods(optimizer: Any) -> bool:
    return kind_of(optimizer, "horovod", "DistributedOptimizer")


def workers_of(module: Any, options: dict[str, Any]) -> Workers:
    """Those that a ``fit`` with these options trains with. It starts their kvstore, if need be."""
    kvstore, optimizer = options.get("kvstore"), options.get("optimizer")
    on_servers = bool(int(os.environ.get("MXNET_UPDATE_ON_KVSTORE", "1")))
    if module.optimizer_initialized:
        own = module._default()
        kvstore, optimizer, on_servers = own._kvstore, own._optimizer, own._update_on_kvstore
    if is_horovods(optimizer):
        return _OnHorovod()
    kind = getattr(kvstore, "type", kvstore) or ""
    if "dist" not in kind:
        return Workers()
    if isinstance(kvstore, str):
        # Before any refusal: the servers wait until every worker has come and gone.
        kvstore = options["kvstore"] = mx.kv.create(kvstore)
    if on_servers or "async" in kind:
        raise ValueError(
            f"with kvstore {kind!r} the optimizer's state lives on the servers, where checkpoint= "
            "can't save it. Use 'dist_sync', and set MXNET_UPDATE_ON_KVSTORE=0 in every worker's "
            "environment, so that the workers run the optimizer."
        )
    if module._compression_params:
        raise ValueError(
            "gradient compression keeps what it hasn't sent inside the kvstore, where checkpoint= "
            "can't save it. Leave out compression_params."
        )
    return _OnKVStore(kvstore)
