"""The host's cores and memory, within a container's limits. torch and psutil see only the whole machine."""

import math
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def _numbers(*files: str) -> list[int]:
    """The numbers in these cgroup files; none if a file is absent or says that there is no limit."""
    try:
        return [int(word) for file in files for word in (CGROUP / file).read_text().split()]
    except (OSError, ValueError):
        return []


def core_limit() -> int | None:
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return math.ceil(quota[0] / quota[1]) if quota and quota[0] > 0 else None


def memory() -> tuple[int, int]:
    """Bytes in all, and bytes that are free now."""
    machine = psutil.virtual_memory()
    limit = _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes")
    return min([machine.total, *limit]), machine.available


def process_bytes() -> int:
    return psutil.Process().memory_info().rss
