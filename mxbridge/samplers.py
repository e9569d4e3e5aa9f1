"""Batch samplers whose order depends on the seed and the epoch alone."""

from __future__ import annotations

import hashlib
import math
import warnings
from collections import deque
from typing import Any, Iterator, Sequence

import numpy as np

from .checks import whole

# Changing either of these changes the order that saved states refer to.
_ONE_PILE, _PILES = 1 << 20, 32


class SeededSampler:
    """A batch sampler whose every step is a function of its settings and the epoch."""

    #: How each group of samples is cut into steps, and the subclass's share of ``identity``.
    _cuts: list[StepCuts]
    _settings: dict[str, Any]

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
            **self._settings,
        }

    def __len__(self) -> int:
        return sum(cuts.count for cuts in self._cuts)

    def _steps(self, epoch: int, start: int) -> Iterator[np.ndarray]:
        """The samples of each step, for all parts together."""
        raise NotImplementedError

    def _step_sizes(self) -> np.ndarray:
        return np.concatenate([cuts.sizes() for cuts in self._cuts])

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
        self._cuts = [StepCuts(self.length, self._step_size, last_batch)]
        self._settings = {
            "length": self.length,
            "weights": None if self._totals is None else _digest(self._totals),
            "block_size": self.block_size,
            "buffer_blocks": self.block_size and self.buffer_blocks,
        }

    def _steps(self, epoch: int, start: int) -> Iterator[np.ndarray]:
        spans = map(self._cuts[0].span, range(start, len(self)))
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
        blocks = np.arange(0, self.length, size, _index_type(self.length))
        random.shuffle(blocks)
        # A buffer smaller than a step would only reorder the step.
        count = max(self.buffer_blocks, self._step_size // size)
        for first in range(0, len(blocks), count):
            rows = (blocks[first : first + count, None] + np.arange(size, dtype=np.int64)).ravel()
            yield rows[rows < self.length]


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
        fits = lengths <= (self.max_length or np.inf)
        #: The indices of the samples that ``max_length`` leaves out.
        self.skipped = np.flatnonzero(~fits)
        kept = np.flatnonzero(fits).astype(_index_type(self.length))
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
        self._settings = {
            "length": self.length,
            "lengths": _digest(lengths),
            "max_length": self.max_length,
            "buckets": " ".join(map(str, self.bucket_keys)),
            "samples per bucket": " ".join(str(len(group)) for group in self._groups),
        }

    def sizes(self) -> np.ndarray | None:
        return None if self.shuffle and len(set(self._step_sizes())) > 1 else super().sizes()

    def _steps(self, epoch: int, start: int) -> Iterator[np.ndarray]:
        groups, order = self._groups, np.arange(len(self))
        if self.shuffle:
            random = np.random.RandomState(self._bits(epoch))
            groups = [random.permutation(group) for group in groups]
            random.shuffle(order)
        firsts = np.cumsum([0, *(cuts.count for cuts in self._cuts)])
        for step in order[start:]:
            group = firsts.searchsorted(step, "right") - 1
            first, stop = self._cuts[group].span(step - firsts[group])
            yield groups[group][first:stop]


class StepCuts:
    """Cuts ``length`` samples into steps of ``size``. A step is one batch of every part.

    A last step too small to give every part a sample borrows from the one before. The cuts must
    not depend on the number of parts, so it borrows enough for the most parts that can share
    ``size`` at two or more samples each: the largest divisor of ``size`` below itself.
    """

    def __init__(self, length: int, size: int, last_batch: str) -> None:
        self._size = size
        self._end = length if last_batch == "keep" else length - length % size
        self.count = -(-self._end // size)
        factor = next((n for n in range(2, math.isqrt(size) + 1) if size % n == 0), size)
        self._last = max(0, min((self.count - 1) * size, self._end - size // factor))

    def span(self, step: int) -> tuple[int, int]:
        """The start and stop of a step."""
        if step == self.count - 1:
            return self._last, self._end
        return step * self._size, min((step + 1) * self._size, self._last)

    def sizes(self) -> np.ndarray:
        """The number of samples in each step."""
        sizes = np.full(self.count, self._size, np.int64)
        for step in range(self.count)[-2:]:
            start, stop = self.span(step)
            sizes[step] = stop - start
        return sizes


def _per_sample(name: str, values: Any, dtype: Any = None) -> np.ndarray:
    """A private NumPy copy of an argument that holds one number for each sample."""
    array = np.array(values.asnumpy() if hasattr(values, "asnumpy") else values, dtype)
    if array.ndim != 1:
        raise ValueError(
            f"{name} must be a list or array of one number for each sample, "
            f"but has shape {array.shape}."
        )
    return array


def _index_type(length: int) -> Any:
    """The type in which to keep an epoch's order: half of int64's memory, where that will do."""
    return np.uint32 if length < 2**32 else np.int64


def _digest(array: np.ndarray) -> str:
    """A short fingerprint of an array's values, the same on every machine."""
    little = array.astype(array.dtype.newbyteorder("<"), copy=False)
    return hashlib.sha256(little.data).hexdigest()[:16]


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
    totals = _per_sample("weights", weights, np.float64)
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


def _checked(lengths: Any) -> np.ndarray:
    given = _per_sample("lengths", lengths)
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
