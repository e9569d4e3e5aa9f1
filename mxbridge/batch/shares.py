"""How many rows of a batch each device gets. Plain arithmetic, with no MXNet in it."""

from __future__ import annotations

import math
from typing import Sequence


def work_loads(devices: int, work_load_list: Sequence[float] | None) -> tuple[float, ...]:
    """The checked weight of each device."""
    if work_load_list is None:
        return (1,) * devices
    loads = tuple(work_load_list)
    if len(loads) != devices or not all(0 < load < math.inf for load in loads):
        raise ValueError(
            f"work_load_list needs one positive number for each of the {devices} contexts in ctx, "
            f"but is {list(loads)}."
        )
    return loads


def fair_shares(rows: int, loads: Sequence[float]) -> list[int]:
    """Rows per device, in proportion to ``loads``; only the first devices if rows are too few.

    Rows are dealt by highest quotient, so a smaller batch never gives a device more.
    """
    if rows <= len(loads):
        return [1] * rows
    total = sum(loads)
    shares = [max(1, int((rows - len(loads)) * load / total)) for load in loads]
    for _ in range(rows - sum(shares)):
        shares[min(range(len(loads)), key=lambda each: (shares[each] + 0.5) / loads[each])] += 1
    return shares


def module_shares(rows: int, loads: Sequence[float]) -> list[int]:
    """Rows per device as stock Module cuts them; it fails if that leaves a device out.

    Module rounds each share on its own and gives the last device whatever is left.
    """
    total = sum(loads)
    shares = []
    left = rows
    for load in loads[:-1]:
        shares.append(min(left, round(load * rows / total)))
        left -= shares[-1]
    return [share for share in [*shares, left] if share]
