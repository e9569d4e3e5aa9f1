"""Numbers of bytes: as users write them, as reports show them, and as the host has them free."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path

_SIZE = re.compile(r"(\d+\.?\d*(?:e\+?\d+)?|\.\d+) *(%|b?|([kmgt])(i?b|i)?)")


def parse_size(limit: object, total: int = 100) -> int:
    """``total`` is what a percentage is taken of. "6G" is 6 GiB, as in nvidia-smi and Docker."""
    match, count = _SIZE.fullmatch(str(limit).strip().lower()), 0.0
    if match and match[2] == "%":
        count = total * float(match[1]) / 100 * (float(match[1]) <= 100)
    elif match:
        power = " kmgt".index(match[3] or " ")
        count = float(match[1]) * (1000 if match[4] == "b" else 1024) ** power
    if count < 1:
        raise ValueError(
            "memory_limit is a positive number of bytes per device, a size such as '6GiB', '6G' or "
            f"'500MB', a share of the device such as '80%', or 'auto', not {limit!r}."
        )
    return int(count)


def show_size(count: float) -> str:
    power = min(4, int(math.log2(max(count, 1))) // 10)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count:.0f} B"


def host_bytes() -> float:
    """The least that the machine, a container's cap and ``ulimit -v`` leave. Only Linux tells."""
    if not os.path.exists("/proc/meminfo"):
        return math.inf
    import resource

    rooms = [_kilobytes("/proc/meminfo", "MemAvailable")]
    cap = resource.getrlimit(resource.RLIMIT_AS)[0]
    if cap != resource.RLIM_INFINITY:
        rooms.append(cap - _kilobytes("/proc/self/status", "VmSize"))
    for name in "memory.max", "memory/memory.limit_in_bytes":
        path = Path("/sys/fs/cgroup", name)
        if path.exists() and (text := path.read_text().strip()).isdigit():
            rooms.append(int(text) - _kilobytes("/proc/self/status", "VmRSS"))
    return max(1, min(rooms))


def _kilobytes(path: str, name: str) -> int:
    return int(re.findall(rf"{name}:\s+(\d+)", Path(path).read_text())[0]) << 10
