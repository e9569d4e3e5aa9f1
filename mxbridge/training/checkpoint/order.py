"""Brings a source back to a place in an epoch, in the order that it had there."""

from __future__ import annotations

import collections
import itertools
import random
import zlib
from typing import Any, Callable, Iterator, Mapping, Tuple

import numpy as np
from mxnet.base import _as_list
from mxnet.io import DataBatch

from ...sources.base import too_short, warn_of_other_order
from ..sources import OpenSource

#: The states of NumPy's and Python's global generators, in types that any NumPy reads.
Generators = Tuple[Any, Any]


def get_generators() -> Generators:
    (name, key, *rest), (version, words, spare) = np.random.get_state(), random.getstate()
    packed = [np.asarray(each, "<u4").tobytes() for each in (key, words)]
    return (name, packed[0], *rest), (version, packed[1], spare)


def set_generators(states: Generators) -> None:
    (name, key, *rest), (version, words, spare) = states
    numpys: Any = name, np.frombuffer(key, "<u4"), *rest
    np.random.set_state(numpys)
    random.setstate((version, tuple(np.frombuffer(words, "<u4").tolist()), spare))


class DataOrder:
    """An adapter has a state. A plain DataIter stays as it is, and its batches are counted.

    Stock's iterators shuffle the order that they had before. So one that can't seek is taken
    through the start of every earlier epoch, with the random generators as they were then.
    """

    def __init__(self, train: OpenSource) -> None:
        self._batches, self._name = train.batches, type(train.source).__name__
        self._stream = None if train.is_direct else train.batches._stream
        #: For each epoch so far: the generators at its start, and its first batch's checksum.
        self.epochs: list[dict[str, Any]] = []
        #: An adapter's positions before the last two reads. A state from before the last trained
        #: batch lies within the pass, even if that batch was the pass's last.
        self._positions: collections.deque[Any] = collections.deque(maxlen=2)
        #: The batches of the coming pass that a loaded state has passed over.
        self._passed = 0

    def start_epoch(self) -> None:
        """Call it before the source is reset."""
        earlier = [] if self._stream and self._stream.state_is_complete else self.epochs
        self.epochs = [*earlier, {"generators": get_generators()}]

    def reset(self) -> None:
        self._positions.clear()
        self._batches.reset()

    def rest_of_pass(self, trained: int) -> Iterator[DataBatch]:
        batches, count, self._passed = self._noting_positions(), trained - self._passed, 0
        first = list(itertools.islice(batches, 1))
        if first and not self._stream and not _is_as_before(self.epochs[-1], first[0]):
            warn_of_other_order(self._name)
        batches = itertools.chain(first, batches)
        if sum(1 for _ in itertools.islice(batches, count)) < count:
            raise too_short(self._name, trained)
        return batches

    def state(self) -> dict[str, Any]:
        position = self._positions[0] if self._positions else None
        return {
            "epochs": self.epochs,
            "adapter": self._stream and self._stream.state_dict(position),
        }

    def differences(self, saved: Mapping[str, Any], workers: int, saved_workers: int) -> list[str]:
        """Why the state is not one of this source."""
        try:
            if self._stream and saved["adapter"]:
                self._stream.check_state(saved["adapter"])
        except ValueError as error:
            return [str(error).partition(". ")[0].rstrip(".")]
        settings = saved["adapter"]["settings"] if saved["adapter"] else {}
        if workers == saved_workers or "sampler batch_size * num_parts" in settings:
            return []
        return [
            f"the number of workers is {workers} here and {saved_workers} in the checkpoint, "
            "and only an EpochSampler or a BucketSampler can share out its rows anew"
        ]

    def go_to(self, adapter: Any, passed: int, seed: Callable[[int], None]) -> None:
        """``seed`` seeds MXNet's generator as at the start of the epoch that many epochs back."""
        repeated = True
        for back, epoch in zip(reversed(range(len(self.epochs))), self.epochs):
            set_generators(epoch["generators"])
            seed(back)
            if self._stream or epoch is not self.epochs[0]:
                self._batches.reset()
            if back:
                first = next(iter(self._batches))
                repeated &= self._stream is not None or _is_as_before(epoch, first)
        if self._stream:
            self._batches.load_state_dict(adapter)
            self._passed = passed
        elif not repeated and "checksum" not in self.epochs[-1]:
            warn_of_other_order(self._name)

    def _noting_positions(self) -> Iterator[DataBatch]:
        batches = iter(self._batches)
        if self._stream:
            self._batches.peek()  # Only now is its position that of the pass it will give.
        while True:
            self._positions.append(self._stream and self._stream.position)
            if (batch := next(batches, None)) is None:
                return
            yield batch


def _is_as_before(epoch: dict[str, Any], first_batch: Any) -> bool:
    total = 0
    for array in _as_list(first_batch)[0].data:
        array = array.data if getattr(array, "stype", "default") != "default" else array
        values = array.asnumpy() if hasattr(array, "asnumpy") else np.asarray(array)
        total = zlib.crc32(values.tobytes(), total)
    before, epoch["checksum"] = epoch.get("checksum", total), total
    return bool(before == total)
