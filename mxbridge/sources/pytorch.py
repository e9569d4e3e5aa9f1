"""PyTorch's DataLoader. NumPy reads its tensors, which the stream then copies."""

from __future__ import annotations

from typing import Any, Iterator

from ..batch.record import Batch, unpack
from .base import Length, len_of
from .cursor import CursorSource
from .inspection import EpochsSet, kind_of

_END = object()


class TorchSource(CursorSource):
    def __init__(self, loader: Any) -> None:
        shared = loader if getattr(loader, "persistent_workers", False) else self
        super().__init__("PyTorch DataLoader", shared, text=True, background=loader.num_workers > 0)
        self._epochs_set = EpochsSet()
        self._loader = loader
        self._items: Iterator[Any] = iter(())
        self._streams = kind_of(loader.dataset, "torch", "IterableDataset")
        if self._streams:
            # Each worker has a short batch of its own, so the first may be one.
            self.learn(batch_size=loader.batch_size)
        elif (length := self.length()).batches == 1 and loader.batch_size:
            # Otherwise the first batch tells, since a collate_fn may make any number of rows.
            self.learn(batch_size=loader.batch_size, total_rows=length.last_rows)

    def steps(self, moved: bool) -> Iterator[Batch]:
        self.close()
        loader, batches = self._loader, self._loader.batch_sampler
        samplers = loader.sampler, batches, getattr(batches, "sampler", None)
        self._epochs_set = EpochsSet(loader.dataset, *samplers)
        self._items = iter(loader)
        while (item := next(self._items, _END)) is not _END:
            yield unpack(item)

    def place(self) -> Any:
        # Only with persistent_workers does the loader keep an iterator, which every pass shares.
        shared = getattr(self._loader, "_iterator", None)
        return None if shared is None else (shared._sampler_iter, shared._num_yielded)

    def disturbed(self) -> bool:
        return super().disturbed() or self._epochs_set.changed()

    def length(self) -> Length:
        loader = self._loader
        batches = None if self._streams else len_of(loader)  # A stream's len() is a guess.
        if batches is None:
            return Length()
        if loader.batch_size is None or loader.drop_last:
            return Length(batches, loader.batch_size)
        return Length.of(len(loader.sampler), loader.batch_size)

    def identity(self) -> dict[str, Any]:
        return {"samples": len_of(self._loader.dataset)}

    def close(self) -> None:
        self._items = iter(())  # An iterator ends its workers when the last reference to it goes.
