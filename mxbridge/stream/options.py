"""What an adapter asks of its stream, checked before any data is read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

from ..checks import whole
from .naming import Wanted


@dataclass
class Options:
    #: Module cuts the batches, so they may be padded, and must give every device a row.
    for_module: bool
    last_batch: str
    #: Each device's weight.
    loads: Sequence[float]
    num_batches: int | None
    prefetch: int
    progress: bool
    pad_value: Any
    length_name: str | None
    wanted: list[Wanted] | None = None
    dtype: Any = None
    layout: Any = None
    bucket_keys: Sequence[int] | None = None
    num_samples: int | None = None

    def __post_init__(self) -> None:
        policies = ["pad", "keep", "discard"][not self.for_module :]
        if self.last_batch not in policies:
            hint = " Give it to the loader instead." if "roll" in str(self.last_batch) else ""
            raise ValueError(
                f"last_batch must be one of {policies}, not {self.last_batch!r}.{hint}"
            )
        depth = int(self.prefetch) if isinstance(self.prefetch, bool) else self.prefetch
        self.prefetch = whole("prefetch", depth, 0, ValueError)
        for name in "num_batches", "num_samples":
            if getattr(self, name) is not None:
                setattr(self, name, whole(name, getattr(self, name), 1, ValueError))
