"""What the samplers share: the epoch counter, the random streams, the steps and the parts."""

from __future__ import annotations

import abc
import hashlib
import math
from typing import Any, Iterator

import numpy as np

from ..checks import whole


class SeededSampler(abc.ABC):
    """A batch sampler whose every step is a function of its settings and the epoch."""

    def __init__(
        self,
        batch_size: int,
        shuffle: bool,
        seed: int,
        num_parts: int,
        part_index: int,
        last_batch: str,
    ) -> None:
        self.batch_size = whole("batch_size", batch_size, 1)
        self.shuffle = bool(shuffle)
        self.seed = whole("seed", seed, 0)
        self.num_parts = whole("num_parts", num_parts, 1)
        self.part_index = whole("part_index", part_index, 0)
        if self.part_index >= self.num_parts:
            raise ValueError(
                f"part_index must be below num_parts={num_parts}, but is {part_index}. "
                "Pass num_parts=kv.num_workers and part_index=kv.rank."
            )
        if last_batch not in ("keep", "discard"):
            raise ValueError(
                f"a sampler's last_batch must be 'keep' or 'discard', but is {last_batch!r}. "
                "To pad, keep the last batch and let DataLoaderIter fill it."
            )
        self.last_batch = last_batch
        self._step_size = self.batch_size * self.num_parts
        #: The epoch that the next loop over the sampler gives.
        self.epoch = 0

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, since PyTorch's loader with workers makes an iterator that it never reads.
        batches = self.batches(self.epoch)
        self.epoch += 1
        # Plain ints, since a dataset may hand its index to anything, an NDArray's shape included.
        yield from (batch.tolist() for batch in batches)

    def batches(self, epoch: int, start: int = 0) -> Iterator[np.ndarray]:
        """This part's batches of ``epoch`` from step ``start`` on, as int64 arrays. Pure."""
        steps = self._steps(whole("epoch", epoch, 0), whole("start", start, 0))
        return (self._share(step) for step in steps)

    def sizes(self) -> np.ndarray | None:
        """The rows in each of this part's batches; None if that differs between epochs."""
        sizes = self._step_sizes() + (self.num_parts - 1 - self.part_index)
        return np.maximum(1, sizes // self.num_parts)

    def fewest_rows(self) -> int:
        """The rows of the smallest batch of any part, or 0 if a part has to repeat a sample."""
        return int(self._step_sizes().min(initial=self._step_size)) // self.num_parts

    def repeats(self, epoch: int, start: int = 0) -> Iterator[bool]:
        """For each of ``batches(epoch, start)``, whether its only sample is another part's too."""
        return (len(step) <= self.part_index for step in self._steps(epoch, start))

    def identity(self) -> dict[str, Any]:
        """Everything that decides which samples each step holds, as flat JSON."""
        return {
            "sampler": type(self).__name__,
            "batch_size * num_parts": self._step_size,
            "shuffle": self.shuffle,
            "seed": self.seed,
            "last_batch": self.last_batch,
            **self._settings(),
        }

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of steps in an epoch, the same for every part."""

    @abc.abstractmethod
    def _steps(self, epoch: int, start: int) -> Iterator[np.ndarray]:
        """The samples of each step, for all parts together."""

    @abc.abstractmethod
    def _step_sizes(self) -> np.ndarray:
        """The length of each array from ``_steps``, before any shuffle of the steps."""

    @abc.abstractmethod
    def _settings(self) -> dict[str, Any]:
        """The subclass's share of ``identity``."""

    def _bits(self, epoch: int) -> np.random.PCG64:
        # Saved state relies on the order. NumPy freezes bit streams and RandomState's methods, but
        # not Generator's, and it changed what spawn keys give in 1.19.
        return np.random.PCG64(np.random.SeedSequence([epoch, self.seed]))

    def _share(self, step: np.ndarray) -> np.ndarray:
        if len(step) < self.num_parts:
            # If one part skipped a step, the other parts would wait for its gradient for ever.
            step = np.resize(step, self.num_parts)
        rows, extra = divmod(len(step), self.num_parts)
        start = self.part_index * rows + min(self.part_index, extra)
        return step[start : start + rows + (self.part_index < extra)].astype(np.int64)


class StepCuts:
    """Cuts ``length`` samples into steps of ``size``. A step is one batch of every part.

    A last step too small to give every part a sample borrows from the one before. The cuts must
    not depend on the number of parts, so it borrows enough for the most parts that can share
    ``size`` at two or more samples each: the largest divisor of ``size`` below itself.
    """

    def __init__(self, length: int, size: int, last_batch: str) -> None:
        self._size = size
        self._end = length if last_batch == "keep" else length - length % size
        self._count = -(-self._end // size)
        factor = next((n for n in range(2, math.isqrt(size) + 1) if size % n == 0), size)
        self._last = max(0, min((self._count - 1) * size, self._end - size // factor))

    def __len__(self) -> int:
        return self._count

    def span(self, step: int) -> tuple[int, int]:
        """The start and stop of a step."""
        if step == self._count - 1:
            return self._last, self._end
        return step * self._size, min((step + 1) * self._size, self._last)

    def sizes(self) -> np.ndarray:
        """The number of samples in each step."""
        sizes = np.full(self._count, self._size, np.int64)
        for step in range(self._count)[-2:]:
            start, stop = self.span(step)
            sizes[step] = stop - start
        return sizes


def per_sample(name: str, values: Any, dtype: Any = None) -> np.ndarray:
    """A private NumPy copy of an argument that holds one number for each sample."""
    array = np.array(values.asnumpy() if hasattr(values, "asnumpy") else values, dtype)
    if array.ndim != 1:
        raise ValueError(
            f"{name} must be a list or array of one number for each sample, "
            f"but has shape {array.shape}."
        )
    return array


def index_type(length: int) -> Any:
    """The type in which to keep an epoch's order: half of int64's memory, where that will do."""
    return np.uint32 if length < 2**32 else np.int64


def digest(array: np.ndarray) -> str:
    """A short fingerprint of an array's values, the same on every machine."""
    little = array.astype(array.dtype.newbyteorder("<"), copy=False)
    return hashlib.sha256(little.data).hexdigest()[:16]
