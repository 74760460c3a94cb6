"""This machine's memory and cores as they are now, within a container's limits."""

import ctypes
import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from steelyard.units import parse_bytes

# Past `memory.high` a process is not killed, but it is throttled until it all but stops.
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup folders and their ancestors, in both versions: a limit on any of them binds."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(group.lstrip("/"))
            yield from (mount / folder for folder in (relative, *relative.parents))


def _read(*paths: Path) -> str:
    return next((path.read_text().strip() for path in paths if os.access(path, os.R_OK)), "")


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that this process could take now. File cache counts as free: the kernel drops it first."""
    import psutil  # not needed for a named card, whose plan should be quick

    available = psutil.virtual_memory().available
    for group in _control_groups("memory", root):
        stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
        limits = [_read(group / name) for name in _MEMORY_LIMITS]
        limits.append(stat.get("hierarchical_memory_limit", ""))  # version 1: of ancestors that a container cannot see
        used = int(_read(group / "memory.current", group / "memory.usage_in_bytes") or 0)
        cache = sum(int(stat.get(f"total_{key}", stat.get(key, 0))) for key in ("active_file", "inactive_file"))
        for limit in filter(str.isdecimal, limits):
            available = min(available, max(0, int(limit) - used + cache))
    return available


def trim_heap() -> None:
    """Give the system all that has been freed. `free` returns only the top of a heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def available_threads(root: Path = Path("/")) -> int:
    """The number of physical cores that this process may use. A second hyperthread only contends for a core."""
    import psutil

    threads = psutil.cpu_count(logical=False) or psutil.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):  # which a cgroup's cpuset narrows too
        cpus = root / "sys/devices/system/cpu"
        cores = {_read(cpus / f"cpu{n}/topology/thread_siblings_list") or n for n in os.sched_getaffinity(0)}
        threads = min(threads, len(cores))
    for group in _control_groups("cpu", root):
        text = _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        quota, _, period = text.partition(" ")
        if quota.isdecimal() and period.isdecimal():
            threads = min(threads, max(1, math.floor(int(quota) / int(period))))
    return threads


def processor_name(root: Path = Path("/")) -> str:
    names = re.findall(r"^model name\s*:\s*(.+)$", _read(root / "proc/cpuinfo"), re.MULTILINE)
    return names[0] if names else platform.machine()


def cache_bytes(root: Path = Path("/")) -> int:
    """The size of all the processor's caches together; 0 where that is not known."""
    folders = (root / "sys/devices/system/cpu").glob("cpu[0-9]*/cache/index[0-9]*")
    sizes = {(folder.name, _read(folder / "shared_cpu_list")): _read(folder / "size") for folder in folders}
    return sum(parse_bytes(size or 0, "a cache's size", least=0) for size in sizes.values())
