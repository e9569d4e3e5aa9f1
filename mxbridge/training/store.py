"""The weights that a kvstore keeps for itself when it runs the optimizer."""

from __future__ import annotations

from typing import Any

from mxnet.ndarray import waitall


def overwrite(kvstore: Any, group: Any) -> None:
    """Give it an executor group's weights, or its next update would replace them with its own."""
    # Only an updater can write there, and only a push calls one.
    updater = kvstore._updater
    try:
        for name, weights, grads in zip(group.param_names, group.param_arrays, group.grad_arrays):
            if weights[0].stype == "default" and grads[0] is not None:
                kvstore._set_updater(lambda *args, new=weights[0]: new.copyto(args[-1]))
                kvstore.push(name, [grad.zeros_like() for grad in grads])
                waitall()  # Or all the zeros would be allocated at once.
    finally:
        kvstore._set_updater(updater)
