"""Interleaved timing: each round runs every contender once, and ratios are taken within a round."""

from __future__ import annotations

import random
import statistics
import time
from typing import Callable, Mapping, Sequence

import mxbridge  # noqa: F401  (makes MXNet importable)

# isort: split
import mxnet as mx


def race(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds per round for each contender, after one round to warm up, with all work finished."""
    return race_on([time.perf_counter], contenders, rounds)[0]


def race_on(
    clocks: Sequence[Callable[[], float]],
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
) -> list[dict[str, list[float]]]:
    """The same by each of several clocks."""
    readings: list[dict[str, list[float]]] = [{name: [] for name in contenders} for _ in clocks]
    order = random.Random(0)
    for turn in range(rounds + 1):
        # A contender pays for the heap that the one before it leaves, so their order varies.
        for name in order.sample(list(contenders), len(contenders)):
            starts = [clock() for clock in clocks]
            contenders[name]()
            mx.nd.waitall()
            # In reverse, so that no clock counts the reading of an earlier one.
            for seconds, clock, start in [*zip(readings, clocks, starts)][::-1] if turn else ():
                seconds[name].append(clock() - start)
    return readings


def speedup(seconds: Mapping[str, list[float]], ours: str, other: str) -> float:
    """The median, over the rounds, of how many times faster ``ours`` ran than ``other``."""
    return statistics.median(b / a for a, b in zip(seconds[ours], seconds[other]))


def show(rows: Sequence[Sequence[str]]) -> None:
    """Print a reStructuredText table."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    rule = ["=" * width for width in widths]
    for row in [rule, rows[0], rule, *rows[1:], rule]:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())
    print(flush=True)
