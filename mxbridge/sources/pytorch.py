"""PyTorch's DataLoader. NumPy reads its tensors, which the stream then copies."""

from __future__ import annotations

from typing import Any, Iterator

from ..batch.record import Batch, unpack
from .base import Length, kind_of
from .cursor import CursorSource

_END = object()


class TorchSource(CursorSource):
    def __init__(self, loader: Any) -> None:
        super().__init__("PyTorch DataLoader")
        self._loader = loader
        self._items: Iterator[Any] = iter(())
        self._streams = kind_of(loader.dataset, "torch", "IterableDataset")
        if self._streams:
            # Each worker has a short batch of its own, so the first may be one.
            self.batch_size = loader.batch_size
        elif (length := self.length()).batches == 1 and loader.batch_size:
            # Otherwise the first batch tells, since a collate_fn may make any number of rows.
            self.batch_size, self.total_rows = loader.batch_size, length.tail

    def steps(self) -> Iterator[Batch]:
        self.close()
        self._items = iter(self._loader)
        while (item := next(self._items, _END)) is not _END:
            yield unpack(item)

    def place(self) -> Any:
        # Only with persistent_workers does the loader keep an iterator, which every pass shares.
        shared = getattr(self._loader, "_iterator", None)
        return None if shared is None else (shared._sampler_iter, shared._num_yielded)

    def length(self) -> Length:
        loader = self._loader
        if self._streams:
            return Length()  # With workers, its len() is a guess.
        try:
            batches = len(loader)
        except (TypeError, NotImplementedError):
            return Length()
        if loader.batch_size is None or loader.drop_last:
            return Length(batches, loader.batch_size)
        return Length.of(len(loader.sampler), loader.batch_size)

    def identity(self) -> dict[str, Any]:
        dataset = self._loader.dataset
        return {"samples": len(dataset) if hasattr(dataset, "__len__") else None}

    def close(self) -> None:
        self._items = iter(())  # An iterator ends its workers when the last reference to it goes.
