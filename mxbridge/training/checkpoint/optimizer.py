"""Stock's file of optimizer states, with the update counts after its end.

``pickle.loads`` stops at the end of the first pickle, so stock Module still opens the file.
"""

from __future__ import annotations

import pickle
from typing import Any

from .workers import is_horovods

_MARK = b"\nmxbridge update counts 1\n"


def optimizer_of(module: Any) -> Any:
    """The one that counts. Horovod's only forwards to it."""
    optimizer = module._optimizer
    return optimizer._optimizer if is_horovods(optimizer) else optimizer


def updater_of(module: Any) -> Any:
    return module._kvstore._updater if module._update_on_kvstore else module._updater


def append_counts(module: Any, file_name: Any) -> None:
    optimizer = optimizer_of(module)
    # An index is counted on the one device that updates it, which may be another next time.
    devices = optimizer._all_index_update_counts.values()
    by_index: dict[Any, int] = {}
    for index, count in (pair for counts in devices for pair in counts.items()):
        by_index[index] = max(count, by_index.get(index, 0))
    # Nadam keeps a running product over its updates.
    totals = {k: v for k, v in vars(optimizer).items() if k in ("num_update", "m_schedule")}
    with open(file_name, "ab") as file:
        file.write(_MARK + pickle.dumps((by_index, totals), 4))


def load_counts(module: Any, content: bytes) -> None:
    """A file of stock's has none, and leaves the optimizer as it is."""
    start = content.rfind(_MARK)
    if start < 0:
        return
    by_index, totals = pickle.loads(content[start + len(_MARK) :])
    optimizer, devices = optimizer_of(module), {0, *(ctx.device_id for ctx in module._context)}
    optimizer._all_index_update_counts = {device: dict(by_index) for device in devices}
    optimizer._set_current_context(0)
    vars(optimizer).update({name: totals[name] for name in totals.keys() & vars(optimizer).keys()})
