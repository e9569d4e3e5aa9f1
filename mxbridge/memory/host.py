"""How much of the host's memory a job on CPU contexts may plan for."""

from __future__ import annotations

import os
import re
import resource
from pathlib import Path

# The rest is for batches, a copy of the weights, threads and what MKLDNN allocates for itself.
_SHARE = 0.4


def spare_bytes() -> int:
    """A share of the least that the machine, a container's cap and ``ulimit -v`` leave."""
    if not os.path.exists("/proc/meminfo"):
        raise ValueError("--memory-limit auto reads Linux's /proc. Give a size, such as 6GiB.")
    rooms = [_kilobytes("/proc/meminfo", "MemAvailable")]
    cap = resource.getrlimit(resource.RLIMIT_AS)[0]
    if cap != resource.RLIM_INFINITY:
        rooms.append(cap - _kilobytes("/proc/self/status", "VmSize"))
    for path in map(
        Path, ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]
    ):
        if path.exists() and (text := path.read_text().strip()).isdigit():
            rooms.append(int(text) - _kilobytes("/proc/self/status", "VmRSS"))
    return max(1, int(_SHARE * min(rooms)))


def _kilobytes(path: str, name: str) -> int:
    return int(re.findall(rf"{name}:\s+(\d+)", Path(path).read_text())[0]) << 10
