"""Brings a source back to a place in an epoch, in the order that it had there."""

from __future__ import annotations

import itertools
import zlib
from typing import Any, Callable, Iterator, Mapping

import numpy as np
from mxnet.base import _as_list

from ...adapters.data_iter import DataLoaderIter
from ...sources.base import too_short, warn_of_other_order
from ..sources import Opened
from . import generators


class Order:
    """An adapter has a state. A plain DataIter stays as it is, and its batches are counted.

    Stock's iterators shuffle the order that they had before. So one that can't seek is taken
    through the start of every earlier epoch, with the random generators as they were then.
    """

    def __init__(self, train: Opened) -> None:
        self._batches, self._name = train.batches, type(train.source).__name__
        self._adapter: DataLoaderIter | None = train.adapter
        self._replays = not (self._adapter and self._adapter._stream.state_is_complete)
        #: For each epoch so far: the generators at its start, and its first batch's checksum.
        self.epochs: list[dict[str, Any]] = []

    def start_epoch(self) -> None:
        """Call it before the source is reset."""
        earlier = self.epochs if self._replays else []
        self.epochs = [*earlier, {"generators": generators.get_states()}]

    def position(self) -> Any:
        """Where an adapter stands. It is cheap enough to ask for at every batch."""
        return self._adapter and self._adapter._stream.position

    def begin_pass(self) -> None:
        if self._adapter:
            self._adapter.peek()  # Only now is its position that of the pass it will give.

    def state(self, position: Any) -> dict[str, Any]:
        adapter = self._adapter and self._adapter._stream.state_dict(position)
        return {"epochs": self.epochs, "adapter": adapter}

    def check(self, saved: Mapping[str, Any], workers: int, saved_workers: int) -> None:
        """Raise a ValueError unless the state is one of this source."""
        if self._adapter and saved["adapter"]:
            self._adapter._stream.check_state(saved["adapter"])
        settings = saved["adapter"]["settings"] if saved["adapter"] else {}
        if workers != saved_workers and "sampler batch_size * num_parts" not in settings:
            raise ValueError(
                f"the number of workers is {workers} here and {saved_workers} in the checkpoint, "
                "and only an EpochSampler or a BucketSampler can share out its rows anew."
            )

    def go_to_epoch(self, saved: Mapping[str, Any], seed: Callable[[int], None]) -> None:
        """``seed`` seeds MXNet's generator as at the start of the epoch that many epochs back."""
        self.epochs, repeated = saved["epochs"], True
        for back, epoch in zip(reversed(range(len(self.epochs))), self.epochs):
            generators.set_states(epoch["generators"])
            seed(back)
            if self._adapter or epoch is not self.epochs[0]:
                self._batches.reset()
            if back:
                first = next(iter(self._batches))
                repeated &= self._adapter is not None or _is_as_before(epoch, first)
        if self._adapter:
            self._adapter.load_state_dict(saved["adapter"])
        elif not repeated and "checksum" not in self.epochs[-1]:
            warn_of_other_order(self._name)

    def skip(self, batches: Iterator[Any], count: int) -> Iterator[Any]:
        """A plain DataIter's batches from number ``count`` on. An adapter's start there."""
        if self._adapter:
            return batches
        first = list(itertools.islice(batches, 1))
        if first and not _is_as_before(self.epochs[-1], first[0]):
            warn_of_other_order(self._name)
        batches = itertools.chain(first, batches)
        if sum(1 for _ in itertools.islice(batches, count)) < count:
            raise self.too_short(count)
        return batches

    def too_short(self, count: int) -> ValueError:
        return too_short(self._name, count)


def _is_as_before(epoch: dict[str, Any], first_batch: Any) -> bool:
    total = 0
    for array in _as_list(first_batch)[0].data:
        array = array.data if getattr(array, "stype", "default") != "default" else array
        values = array.asnumpy() if hasattr(array, "asnumpy") else np.asarray(array)
        total = zlib.crc32(values.tobytes(), total)
    before, epoch["checksum"] = epoch.get("checksum", total), total
    return bool(before == total)
