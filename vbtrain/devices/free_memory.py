"""Finds out how much more memory this process can take before it is killed or an allocation fails."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

# For cgroups v2 and v1: the folder, the files with limits, the file with the usage, and the statistic of the page
# cache that the kernel would give up.
_CGROUP_V2 = ("", ("memory.max", "memory.high"), "memory.current", "inactive_file")
_CGROUP_V1 = ("memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_inactive_file")


def free_memory(device: torch.device, sharers: int) -> int:
    """Return this process's part of the bytes that are free on a device, which it shares among `sharers` workers."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return min(free // sharers + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
    on_host = min([psutil.virtual_memory().available, *free_in_cgroups()])
    return max(0, min([on_host // sharers, *_free_under_ulimits()]))


def free_in_cgroups(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> Iterator[int]:
    """Yield the bytes left under each limit of this process's cgroup, and of those above it.

    In a container the process's own folder may be missing, since its cgroup is mounted as the root.
    """
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_files, usage_file, cache_key = _CGROUP_V1 if controllers else _CGROUP_V2
        own = Path(path.lstrip("/"))
        for folder in (root / mount / part for part in (own, *own.parents)):
            for limit_file in limit_files:
                with suppress(OSError, ValueError):  # there is no such file, or its limit is "max"
                    limit = int((folder / limit_file).read_text())
                    statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield limit - int((folder / usage_file).read_text()) + int(statistics.get(cache_key, 0))


def _free_under_ulimits() -> Iterator[int]:
    used = psutil.Process().memory_info()
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data)):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            yield limit - taken
