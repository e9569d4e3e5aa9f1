"""A bounded cache of slabs: runs of rows that lie in the same chunks and are read together."""

from __future__ import annotations

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from .column import Column
from .inflate import inflate

_THREADS = min(4, os.cpu_count() or 1)
_MOST_BUFFER_BLOCKS = 64
_PLAIN_BLOCK_BYTES = 1 << 20


class Plan(NamedTuple):
    """The block shuffle that suits some files, and each key's share of the cache, in slabs."""

    block_size: int
    buffer_blocks: int
    slots: list[int]


def plan(fields: Sequence[Sequence[Column]], starts: Sequence[int], cache_bytes: int) -> Plan:
    """Blocks that follow the largest slabs, and as many of them as the cache can hold."""
    slabs = [max(column.slab for column in field) for field in fields]
    sizes = [slab * field[0].row_bytes for slab, field in zip(slabs, fields)]
    if not max(sizes):
        row_bytes = max(1, sum(field[0].row_bytes for field in fields))
        return Plan(max(1, _PLAIN_BLOCK_BYTES // row_bytes), _MOST_BUFFER_BLOCKS, [1] * len(fields))
    block = slabs[sizes.index(max(sizes))]

    def touched(column: Column, start: int, most: int) -> int:
        if not column.slab:
            return 0
        slab = most - most % column.slab
        return -(-block // slab) + bool(block % slab or start % slab)

    needs = [
        max(touched(column, start, most) for column, start in zip(field, starts))
        for field, most in zip(fields, slabs)
    ]
    block_bytes = sum(need * size for need, size in zip(needs, sizes))
    return Plan(
        block,
        max(1, min(cache_bytes // block_bytes, _MOST_BUFFER_BLOCKS)),
        [max(1, need * cache_bytes // block_bytes) for need in needs],
    )


class SlabCache:
    """One key's latest slabs, in the slots of one array, so that one take() gathers a batch."""

    def __init__(self, field: Sequence[Column], slots: int) -> None:
        self._rows = max(column.slab for column in field)
        counts = {c: -(-c.shape[0] // self._slab(c)) for c in field if c.slab}
        slots = min(slots, sum(counts.values()))
        self._pool = np.empty((slots * self._rows, *field[0].shape[1:]), field[0].dtype)
        #: Each slab's slot, or -1.
        self._slots = {column: np.full(count, -1, np.int64) for column, count in counts.items()}
        self._owners: dict[int, tuple[Column, int]] = {}
        self._last_used, self._clock = np.zeros(slots, np.int64), 0
        self._lock = threading.Lock()

    def read(self, array: Any, column: Column, rows: np.ndarray, out: np.ndarray) -> int:
        """Fill ``out``, loading each slab at most once. Returns the bytes loaded."""
        size = self._slab(column)
        numbers = rows // size
        within = rows - numbers * size

        def load(slot: int, number: int, places: np.ndarray) -> int:
            slab = self._pool[slot * self._rows :][: min(size, column.shape[0] - number * size)]
            _fill(array, column, number * size, slab)
            out[places] = slab.take(within[places], 0)
            self._slots[column][number] = slot
            return slab.nbytes

        with self._lock:
            slots = self._slots[column][numbers]
            cached = slots >= 0
            # Cached rows go first, or the others would push them out before their turn.
            if cached.any():
                self._clock += 1
                self._last_used[slots[cached]] = self._clock
                self._pool.take(slots * self._rows + within, 0, out, "clip")
            missing = np.flatnonzero(~cached)
            wanted = [(number, missing[places]) for number, places in groups(numbers[missing])]
            loaded = 0
            # In waves, so that no two loads at a time share a slot.
            for start in range(0, len(wanted), len(self._last_used)):
                wave = wanted[start : start + len(self._last_used)]
                arguments = [self._claim(column, number) for number, _ in wave], *zip(*wave)
                if column.inflatable and len(wave) > 1:
                    with ThreadPoolExecutor(_THREADS) as threads:
                        loaded += sum(threads.map(load, *arguments))
                else:
                    loaded += sum(map(load, *arguments))
        return loaded

    def _slab(self, column: Column) -> int:
        """Files with smaller chunks fill a slot with several."""
        return self._rows - self._rows % column.slab

    def _claim(self, column: Column, number: int) -> int:
        """Empty the slot that has gone unused the longest, for another slab."""
        slot = int(self._last_used.argmin())
        if owner := self._owners.get(slot):
            self._slots[owner[0]][owner[1]] = -1
        self._clock += 1
        self._owners[slot], self._last_used[slot] = (column, number), self._clock
        return slot


def _fill(array: Any, column: Column, first: int, slab: np.ndarray) -> None:
    if column.inflatable and inflate(array, column, first, slab):
        return
    rows = slice(first, first + len(slab))
    if array.dtype == slab.dtype and slab.size:
        array.read_direct(slab, rows)
    else:
        # HDF5's own conversion would clip a uint64 that doesn't fit.
        slab[...] = array[rows]


def groups(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct label, with the places that hold it."""
    if len(labels):
        order = labels.argsort()
        ranked = labels[order]
        cuts = [0, *(np.flatnonzero(ranked[1:] != ranked[:-1]) + 1).tolist(), len(labels)]
        for start, stop in zip(cuts, cuts[1:]):
            yield int(ranked[start]), order[start:stop]
