"""Batches of samples that have similar lengths."""

from __future__ import annotations

import warnings
from collections import deque
from typing import Any, Iterator, Sequence

import numpy as np

from ..checks import whole
from .base import SeededSampler, StepCuts, digest, index_type, per_sample


class BucketSampler(SeededSampler):
    """Batches for ``DataLoader(batch_sampler=...)`` that each come from one bucket of lengths.

    :param lengths: The length of each sample.
    :param batch_size: The most rows in a batch of one part.
    :param buckets: The buckets' widths, or how many buckets to choose so that padding is least. A
        sample goes into the narrowest bucket that holds it.
    :param max_length: Leave out longer samples, with a warning. ``skipped`` holds their indices.
    :param shuffle: Shuffle the samples of each bucket, and the steps of all buckets.
    :param last_batch: ``"keep"`` or ``"discard"`` the samples of a bucket that don't fill a step.

    ``seed``, ``num_parts`` and ``part_index`` are as for :class:`EpochSampler`.
    """

    def __init__(
        self,
        lengths: Any,
        batch_size: int,
        *,
        buckets: int | Sequence[int] = 10,
        max_length: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        num_parts: int = 1,
        part_index: int = 0,
        last_batch: str = "keep",
    ) -> None:
        super().__init__(batch_size, shuffle, seed, num_parts, part_index, last_batch)
        lengths = _checked(lengths)
        self.length = len(lengths)
        self.max_length = None if max_length is None else whole("max_length", max_length, 1)
        self._lengths = digest(lengths)
        fits = lengths <= (self.max_length or np.inf)
        #: The indices of the samples that ``max_length`` leaves out.
        self.skipped = np.flatnonzero(~fits)
        kept = np.flatnonzero(fits).astype(index_type(self.length))
        # MXNet has no arrays of width 0.
        widths = np.maximum(lengths[kept], 1)
        #: The buckets' widths, ascending.
        self.bucket_keys = _keys(buckets, widths)
        if len(self.skipped):
            warnings.warn(
                f"max_length={max_length} leaves out {len(self.skipped)} of {self.length} samples, "
                f"the longest of length {lengths.max()}; the sampler's `skipped` lists them. "
                "To keep them, raise max_length or shorten them in the dataset.",
                stacklevel=2,
            )
        self._groups = _groups(kept, np.searchsorted(self.bucket_keys, widths), self.num_parts)
        self._cuts = [StepCuts(len(group), self._step_size, last_batch) for group in self._groups]

    def __len__(self) -> int:
        return sum(map(len, self._cuts))

    def sizes(self) -> np.ndarray | None:
        return None if self.shuffle and len(set(self._step_sizes())) > 1 else super().sizes()

    def _steps(self, epoch: int, start: int) -> Iterator[np.ndarray]:
        groups, order = self._groups, np.arange(len(self))
        if self.shuffle:
            random = np.random.RandomState(self._bits(epoch))
            groups = [random.permutation(group) for group in groups]
            random.shuffle(order)
        firsts = np.cumsum([0, *map(len, self._cuts)])
        for step in order[start:]:
            group = firsts.searchsorted(step, "right") - 1
            first, stop = self._cuts[group].span(step - firsts[group])
            yield groups[group][first:stop]

    def _step_sizes(self) -> np.ndarray:
        return np.concatenate([cuts.sizes() for cuts in self._cuts])

    def _settings(self) -> dict[str, Any]:
        return {
            "length": self.length,
            "lengths": self._lengths,
            "max_length": self.max_length,
            "buckets": " ".join(map(str, self.bucket_keys)),
            "samples per bucket": " ".join(str(len(group)) for group in self._groups),
        }


def _checked(lengths: Any) -> np.ndarray:
    given = per_sample("lengths", lengths)
    if given.dtype.kind not in "iuf":
        raise TypeError(
            f"lengths must be numbers, but has type {given.dtype}. "
            "Pass [len(sequence) for sequence in sequences]."
        )
    wrong = np.flatnonzero(~np.isfinite(given) | (given < 0) | (given != given.round()))
    if len(wrong):
        raise ValueError(
            f"lengths must be whole numbers, 0 or more, but sample {wrong[0]} has "
            f"{given[wrong[0]]}. Count each sample's steps or frames."
        )
    return given.astype(np.int64, copy=False)


def _keys(buckets: Any, widths: np.ndarray) -> tuple[int, ...]:
    if not len(widths):
        raise ValueError(
            "BucketSampler needs at least one sample, but lengths is empty or max_length leaves "
            "none. Check lengths, or raise max_length."
        )
    if not np.iterable(buckets):
        return tuple(_best_widths(widths, whole("buckets", buckets, 1)))
    keys = sorted({whole("each width in buckets", width, 1) for width in buckets})
    if not keys:
        raise ValueError("buckets is empty. Give at least one width, or a number of buckets.")
    if widths.max() > keys[-1]:
        raise ValueError(
            f"every sample must fit a bucket, but {(widths > keys[-1]).sum()} are longer than the "
            f"widest, {keys[-1]}. Add a bucket of {widths.max()}, or leave them out with "
            f"max_length={keys[-1]}."
        )
    return tuple(keys)


def _groups(samples: np.ndarray, buckets: np.ndarray, least: int) -> list[np.ndarray]:
    """The samples bucket by bucket; a bucket with fewer than ``least`` joins its neighbour.

    On its own, such a bucket could give every part a batch only by repeating samples.
    """
    cuts = [0]
    for end in np.cumsum(np.bincount(buckets)):
        if min(end - cuts[-1], len(samples) - end) >= least:
            cuts.append(end)
    return np.split(samples[np.argsort(buckets, kind="stable")], cuts[1:])


def _best_widths(lengths: np.ndarray, count: int) -> list[int]:
    """At most ``count`` ascending widths that hold all the lengths in the fewest cells."""
    values, counts = np.unique(lengths, return_counts=True)
    widths = values.tolist()
    if len(widths) <= count:
        return widths
    # With the distinct lengths in order, below[j] samples have one of the first j, and cells[j]
    # is the least room they take in the buckets allowed so far.
    below = [0, *np.cumsum(counts).tolist()]
    cells = [0, *(width * samples for width, samples in zip(widths, below[1:]))]
    choices = []
    for _ in range(count - 1):
        cells, starts = _add_bucket(widths, below, cells)
        choices.append(starts)
    ends = [len(widths)]
    for starts in reversed(choices):
        ends.append(starts[ends[-1]])
    return [widths[end - 1] for end in reversed(ends) if end]


def _add_bucket(
    widths: list[int], below: list[int], cells: list[int]
) -> tuple[list[int], list[int]]:
    """For each j, the least of ``cells[i] + width * (below[j] - below[i])``, and its i.

    Each i is a line in ``width``. Slopes fall as widths rise, so keeping only the lines' lower
    envelope makes this linear in the distinct lengths, of which audio has very many.
    """

    def hidden(a: int, b: int, c: int) -> bool:
        rise, run = cells[b] - cells[a], below[b] - below[a]
        return (cells[c] - cells[b]) * run <= rise * (below[c] - below[b])

    best, starts = [0], [0]
    lines = deque([0])
    for end, width in enumerate(widths, 1):
        while len(lines) > 1 and (
            cells[lines[1]] - cells[lines[0]] <= width * (below[lines[1]] - below[lines[0]])
        ):
            lines.popleft()
        starts.append(lines[0])
        best.append(cells[lines[0]] + width * (below[end] - below[lines[0]]))
        while len(lines) > 1 and hidden(lines[-2], lines[-1], end):
            lines.pop()
        lines.append(end)
    return best, starts
