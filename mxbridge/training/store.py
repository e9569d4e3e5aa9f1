"""The weights that a kvstore keeps for itself when it runs the optimizer."""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from typing import Any, Iterator, Mapping

import mxnet as mx

#: For each kvstore, the weights that were set on the devices since it last updated them.
_OUTDATED: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def follow(kvstore: Any, weights: Mapping[str, Any]) -> None:
    """For weights that were set on the devices. The kvstore's next update would replace them."""
    if "dist" not in kvstore.type:
        _OUTDATED.setdefault(kvstore, set()).update(weights)
        # The devices may lose a sparse weight's rows before that update, so it can't wait.
        for name in (name for name in weights if weights[name].stype == "row_sparse"):
            updater = kvstore._updater
            kvstore._set_updater(lambda key, pushed, stored: pushed.copyto(stored))
            kvstore.push(name, weights[name].copyto(mx.cpu()))
            kvstore._set_updater(updater)


@contextlib.contextmanager
def catching_up(kvstore: Any, group: Any) -> Iterator[None]:
    """Have an update start from the devices' weights, wherever those were set.

    Only an updater can write into a kvstore, and only a push calls one. A push of our own would
    take memory, and use up what gradient compression has saved for later.
    """
    names, updater = _OUTDATED.get(kvstore), kvstore._updater
    if not names:
        yield
        return
    weights = {name: copies[0] for name, copies in zip(group.param_names, group.param_arrays)}

    def update(key: bytes, gradient: Any, stored: Any) -> None:
        if (name := key.decode()) in names and stored.stype == "default":
            weights[name].copyto(stored)
        updater(key, gradient, stored)

    kvstore._set_updater(update)
    try:
        yield
    finally:
        kvstore._set_updater(updater)
    names.difference_update(weights)


def pull_rows(kvstore: Any, weights: Mapping[str, list[Any]]) -> None:
    """An update leaves ``row_sparse`` weights in the kvstore, until their rows are asked for."""
    for name, copies in weights.items():
        rows = mx.nd.arange(copies[0].shape[0], ctx=mx.cpu(), dtype="int64")
        kvstore.row_sparse_pull(name, out=copies, row_ids=rows)


def wait_for_updates(weights: list[Any]) -> None:
    """Before a kvstore is freed, since its queued work would then crash the process."""
    # The garbage collector may also run inside a Custom operator, which the updates wait for.
    if threading.current_thread() is threading.main_thread():
        with contextlib.suppress(mx.MXNetError):
            for weight in itertools.chain.from_iterable(weights):
                weight.wait_to_read()
    weights.clear()
