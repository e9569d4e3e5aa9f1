"""Batches of samples that have similar lengths."""

from __future__ import annotations

import warnings
from typing import Any, Iterator, Sequence

import numpy as np

from ..checks import whole
from .base import SeededSampler, digest, index_type, per_sample
from .steps import Steps
from .widths import best_widths


class BucketSampler(SeededSampler):
    """Batches for ``DataLoader(batch_sampler=...)`` that each come from one bucket of lengths.

    Parameters
    ----------
    lengths
        The length of each sample.
    batch_size
        The most rows in a batch of one part.
    buckets
        The buckets' widths, or how many buckets to choose so that padding is least. A sample goes
        into the narrowest bucket that holds it.
    max_length
        Leave out longer samples, with a warning. ``skipped`` holds their indices.
    shuffle, seed, num_parts, part_index
        As for :class:`EpochSampler`. Both the samples of a bucket and the steps are shuffled.
    last_batch
        ``"keep"`` or ``"discard"`` the samples of each bucket that don't fill a step.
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
        self._cuts = [Steps(len(group), self._step_size, last_batch) for group in self._groups]

    def __len__(self) -> int:
        return sum(map(len, self._cuts))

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

    def _step_sizes(self) -> np.ndarray | None:
        sizes = np.concatenate([cuts.sizes() for cuts in self._cuts])
        return None if self.shuffle and (sizes != sizes[:1]).any() else sizes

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
        return tuple(best_widths(widths, whole("buckets", buckets, 1)))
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
