"""A table of what each device needs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import mxnet as mx

from .sizes import show_size


class Need(NamedTuple):
    """One device's bytes while it runs ``rows`` rows at a time."""

    ctx: mx.Context
    rows: int
    parameters: int
    gradients: int
    optimizer_state: int
    kvstore: int
    activations: int
    scratch: int

    @property
    def total(self) -> int:
        return sum(self[2:])


@dataclass(frozen=True, repr=False)
class MemoryPlan:
    """The answer of :func:`plan_memory`. Printing it gives a table."""

    devices: list[Need]
    limit: int | None = None
    #: The largest batch that runs within the limit without slices. It may be a few percent low.
    largest_batch: int | None = None

    @property
    def fits(self) -> bool:
        return self.limit is None or all(need.total <= self.limit for need in self.devices)

    def __repr__(self) -> str:
        table = [["", *(str(need.ctx) for need in self.devices)]]
        table.append(["rows at a time", *(str(need.rows) for need in self.devices)])
        for name in (*Need._fields[2:], "total"):
            sizes = [show_size(getattr(need, name)) for need in self.devices]
            table.append([name.replace("_", " "), *sizes])
        lines = [row[0].ljust(15) + "".join(cell.rjust(13) for cell in row[1:]) for row in table]
        if self.limit is not None:
            lines.append(
                f"{'Fits' if self.fits else 'Does not fit'} in {show_size(self.limit)} per device."
            )
        if self.largest_batch is not None:
            lines.append(f"The largest batch that fits at once has {self.largest_batch} rows.")
        return "\n".join(lines)
