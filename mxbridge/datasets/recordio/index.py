"""Reads an .idx file, whose lines each hold a key and the offset of that key's record."""

from __future__ import annotations

import array
import re
import warnings
from typing import Iterator

import numpy as np

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}").fullmatch
_BLOCK = 1 << 18


class Index:
    """Each row's key and offset, at 16 bytes a row. Row i is the i-th line that isn't blank.

    A key that isn't an integer is held as a negative hash. Its text stays in the file.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        keys, offsets = array.array("q"), array.array("q")
        for first, lines in _blocks(path):
            table = self._parse(first, lines)
            keys.frombytes(table[:, 0].tobytes())
            offsets.frombytes(table[:, 1].tobytes())
        self.keys, self.offsets = np.frombuffer(keys, np.int64), np.frombuffer(offsets, np.int64)
        self._resolve_repeats()

    def names(self, rows: list[int]) -> list[str]:
        """The keys of these rows, as text."""
        names = {row: str(self.keys[row]) for row in rows}
        hashed = {row for row in rows if self.keys[row] < 0}
        lines = (line for _, block in _blocks(self.path) for line in block if line.strip())
        for row, line in zip(range(max(hashed, default=-1) + 1), lines):
            if row in hashed:
                names[row] = _fields(line)[0].strip()
        return [names[row] for row in rows]

    def _parse(self, first: int, lines: list[str]) -> np.ndarray:
        delimiter = "\t" if any("\t" in line for line in lines) else None
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")  # NumPy 1 only warns when it reads 1.5 as 1.
                return np.loadtxt(lines, np.int64, None, delimiter, usecols=(0, 1), ndmin=2)
        except (ValueError, Warning):
            pass
        numbers = array.array("q")
        for number, line in enumerate(lines, first):
            if not line.strip():
                continue
            try:
                key, offset = _fields(line)[:2]
                numbers.extend((_code(key.strip()), int(offset)))
            except (ValueError, OverflowError):
                raise ValueError(
                    f"line {number} of {self.path} is {line[:80]!r}, but each line of an index "
                    "must be a key, a tab and a byte offset, in UTF-8. Correct the line, or move "
                    "the index away to have the records found without it."
                ) from None
        return np.frombuffer(numbers, np.int64).reshape(-1, 2)

    def _resolve_repeats(self) -> None:
        """Give every row of a repeated key that key's last offset, as Gluon does."""
        ordered = np.sort(self.keys)
        repeated = ordered[1:][ordered[1:] == ordered[:-1]]
        del ordered
        if not repeated.size:
            return
        rows = np.flatnonzero(np.isin(self.keys, repeated))
        names, before = self.names(rows.tolist()), self.offsets[rows]
        last = dict(zip(names, before))
        self.offsets[rows] = [last[name] for name in names]
        hidden = np.flatnonzero(self.offsets[rows] != before)
        if hidden.size:
            warnings.warn(
                f"{self.path} repeats keys, such as {names[hidden[0]]}. As in Gluon, such a key "
                f"always gives its last record, which hides {hidden.size} of the records. Give "
                "each line a key of its own to read them all.",
                stacklevel=4,
            )


def _blocks(path: str) -> Iterator[tuple[int, list[str]]]:
    """The file's lines, a block at a time, with the number of each block's first line."""
    first = 1
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        while text := file.read(_BLOCK) + file.readline():
            lines = text.split("\n")
            yield first, lines
            first += len(lines) - 1


def _fields(line: str) -> list[str]:
    # A key may hold spaces, so they separate fields only where no tab does.
    line = line.strip()
    return list(filter(None, line.split("\t"))) if "\t" in line else line.split()


def _code(key: str) -> int:
    return int(key) if _INTEGER(key) else ~abs(hash(key))
