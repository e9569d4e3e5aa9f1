"""Sequential, shuffled, block-shuffled and weighted order."""

from __future__ import annotations

from typing import Any, Iterator

import numpy as np

from ..checks import whole
from .base import SeededSampler, StepCuts, digest, index_type, per_sample

# Changing either of these changes the order that saved states refer to.
_ONE_PILE, _PILES = 1 << 20, 32


class EpochSampler(SeededSampler):
    """Batches of indices for ``DataLoader(batch_sampler=...)``, in a reproducible order.

    :param length: The number of samples in the dataset.
    :param batch_size: The most rows in a batch of one part.
    :param shuffle: Give each epoch a random order, which depends on ``seed`` and the epoch.
    :param weights: One number for each sample. An epoch is then ``length`` random draws, with
        replacement, in proportion to the weights.
    :param block_size: Shuffle blocks of this many neighbouring samples, and then the samples of
        each ``buffer_blocks`` blocks among themselves. A reader then needs few blocks at a time.
    :param num_parts: Split each step among this many workers, and give share ``part_index``.
    :param last_batch: ``"keep"`` or ``"discard"`` the samples that don't fill a step.
    """

    def __init__(
        self,
        length: int,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        weights: Any = None,
        block_size: int | None = None,
        buffer_blocks: int = 16,
        num_parts: int = 1,
        part_index: int = 0,
        last_batch: str = "keep",
    ) -> None:
        shuffle = shuffle or weights is not None
        super().__init__(batch_size, shuffle, seed, num_parts, part_index, last_batch)
        self.length = whole("length", length, 0)
        self.block_size = None if block_size is None else whole("block_size", block_size, 1)
        self.buffer_blocks = whole("buffer_blocks", buffer_blocks, 1)
        if block_size is not None and weights is not None:
            raise ValueError(
                f"weights draw from the whole dataset, so they can't keep to block_size="
                f"{block_size}. Leave one out, or weight the loss instead."
            )
        if block_size is not None and not shuffle:
            raise ValueError(
                f"block_size={block_size} is a way to shuffle, but shuffle is off. "
                "Add shuffle=True, or leave block_size out to read in order."
            )
        self._totals = None if weights is None else _running_totals(weights, self.length)
        self._weights = None if self._totals is None else digest(self._totals)
        self._cuts = StepCuts(self.length, self._step_size, last_batch)

    def __len__(self) -> int:
        return len(self._cuts)

    def _steps(self, epoch: int, start: int) -> Iterator[np.ndarray]:
        spans = map(self._cuts.span, range(start, len(self)))
        if self._totals is not None:
            for first, stop in spans:
                # A double takes one draw from the stream, so any step can be reached at once.
                random = np.random.RandomState(self._bits(epoch).advance(first))
                yield self._totals.searchsorted(random.random_sample(stop - first), "right")
        elif self.shuffle:
            random = np.random.RandomState(self._bits(epoch))
            piles = self._random_piles(random) if self.block_size is None else self._buffers(random)
            yield from _deal(piles, spans, random)
        else:
            yield from (np.arange(first, stop) for first, stop in spans)

    def _random_piles(self, random: np.random.RandomState) -> Iterator[np.ndarray]:
        """Each sample thrown on a random pile.

        Shuffling the piles in turn makes every order equally likely, as one big shuffle does, but
        starts far sooner and keeps a byte for each sample instead of its index.
        """
        if self.length <= _ONE_PILE:
            yield np.arange(self.length)
        else:
            pile = random.randint(_PILES, size=self.length, dtype=np.uint8)
            yield from (np.flatnonzero(pile == number) for number in range(_PILES))

    def _buffers(self, random: np.random.RandomState) -> Iterator[np.ndarray]:
        """The samples of a few random blocks at a time."""
        size = max(1, min(self.block_size or 1, self.length))
        blocks = np.arange(0, self.length, size, index_type(self.length))
        random.shuffle(blocks)
        # A buffer smaller than a step would only reorder the step.
        count = max(self.buffer_blocks, self._step_size // size)
        for first in range(0, len(blocks), count):
            rows = (blocks[first : first + count, None] + np.arange(size, dtype=np.int64)).ravel()
            yield rows[rows < self.length]

    def _step_sizes(self) -> np.ndarray:
        return self._cuts.sizes()

    def _settings(self) -> dict[str, Any]:
        return {
            "length": self.length,
            "weights": self._weights,
            "block_size": self.block_size,
            "buffer_blocks": self.block_size and self.buffer_blocks,
        }


def _deal(
    piles: Iterator[np.ndarray], spans: Iterator[tuple[int, int]], random: np.random.RandomState
) -> Iterator[np.ndarray]:
    """Ascending spans of the order that results from shuffling each pile and joining them."""
    held, end = np.empty(0, np.int64), 0
    for first, stop in spans:
        while end < stop:
            pile = next(piles)
            random.shuffle(pile)
            held = np.concatenate([held[max(0, first - (end - len(held))) :], pile])
            end += len(pile)
        start = end - len(held)
        yield held[first - start : stop - start]


def _running_totals(weights: Any, length: int) -> np.ndarray:
    """The weights' running sum, scaled to end at exactly 1."""
    totals = per_sample("weights", weights, np.float64)
    if len(totals) != length:
        raise ValueError(
            f"weights needs one number for each of the {length} samples, but has {len(totals)}. "
            "For weights by class, pass class_weights[labels]."
        )
    if not length:
        return totals
    lowest = totals.min()
    np.cumsum(totals, out=totals)
    if not (lowest >= 0 and 0 < totals[-1] < np.inf):
        raise ValueError(
            "weights must be 0 or more, with a finite sum above 0, "
            f"but the smallest is {lowest} and the sum is {totals[-1]}."
        )
    totals /= totals[-1]
    return totals
