"""How many threads a large all-reduce may take on the CPU, where one core's memory traffic is its limit."""

import contextlib
import os
from pathlib import Path

import torch.distributed as dist

_MOST = 4
_CGROUP = Path("/sys/fs/cgroup")
_QUOTAS = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # in cgroups v2 and v1


def _cores() -> int:
    cores = len(os.sched_getaffinity(0))
    for files in _QUOTAS:
        with contextlib.suppress(OSError, ValueError):  # no such cgroup, or no limit
            quota, period = (int(word) for name in files for word in (_CGROUP / name).read_text().split())
            if quota > 0:
                cores = min(cores, quota // period)
    return cores


def spare_threads(size: int) -> int:
    """For a member of a group of that size. Ranks outside the group need cores too."""
    world = dist.get_world_size() if dist.is_initialized() else size
    ranks = max(int(os.environ.get("LOCAL_WORLD_SIZE") or world), size)
    return max(min(_cores() // (2 * ranks), _MOST), 1)
