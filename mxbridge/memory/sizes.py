"""Numbers of bytes, as users write them and as reports show them."""

from __future__ import annotations

import math
import re

_UNITS = {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12}
_UNITS.update(kib=2**10, mib=2**20, gib=2**30, tib=2**40)


def parse_size(limit: object) -> int:
    match = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d+)?)\s*([kmgt]i?b|b)?\s*", str(limit).lower())
    count = int(float(match[1]) * _UNITS[match[2] or "b"]) if match else 0
    if count < 1:
        raise ValueError(
            "memory_limit is a positive number of bytes per device, a size such as '6GiB' or "
            f"'500MB', or 'auto', not {limit!r}."
        )
    return count


def show_size(count: float) -> str:
    power = min(4, int(math.log2(max(count, 1))) // 10)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count:.0f} B"
