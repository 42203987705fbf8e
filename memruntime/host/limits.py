"""The cores and memory that this process may use, which in a container are not the machine's."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import re
import time
from pathlib import Path, PurePosixPath

_PROC = Path("/proc")
_COMPILER_BYTES = 512 << 20


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.ceil(min(cores or 1, _core_quota(int(time.monotonic())))))


def memory_limit() -> int:
    """The machine's memory, or the tightest quota if that is less."""
    return min([_machine_memory()[0], *_memory_quotas().values()])


def return_freed_memory() -> None:
    """glibc keeps what a CPU driver frees, in pieces of up to 32 MiB."""
    with contextlib.suppress(AttributeError, OSError, TypeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def compiler_has_room() -> bool:
    """PoCL hangs if it runs out of memory in a build, so one that is only for speed asks first."""
    try:
        mmap.mmap(-1, _COMPILER_BYTES).close()
    except OSError:
        return False
    return True


def available_memory() -> int:
    """What can still be allocated. File pages that the kernel would drop count as free."""
    total, free = _machine_memory()
    for group, quota in _memory_quotas().items():
        if quota < total:
            used = _numbers(group, "memory.current", "memory.usage_in_bytes") or [0]
            stat = _table(group / "memory.stat")
            droppable = stat.get("total_inactive_file", stat.get("inactive_file", 0))
            free = min(free, quota, quota - used[0] + droppable)
    return max(0, free)


@functools.lru_cache(1)
def _core_quota(second: int) -> float:
    """Read again each second, as a running container can be resized."""
    quotas = (
        _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for group in _groups("cpu")
    )
    return min((pair[0] / pair[1] for pair in quotas if len(pair) == 2), default=math.inf)


def _memory_quotas() -> dict[Path, int]:
    return {
        group: min(quotas)
        for group in _groups("memory")
        if (quotas := _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes"))
    }


def _machine_memory() -> tuple[int, int]:
    """Total and available."""
    if kib := _table(_PROC / "meminfo"):
        return kib["MemTotal"] << 10, kib.get("MemAvailable", kib["MemFree"]) << 10
    import psutil  # slow to import, and Linux does without

    memory = psutil.virtual_memory()
    return memory.total, memory.available


@functools.cache
def _groups(controller: str) -> list[Path]:
    """The folders of this process's cgroup, v1 or v2, and of all above it that are mounted."""
    own = {}  # by controller; version 2 has "" for all of them
    for line in _read(_PROC / "self/cgroup").splitlines():
        _, names, path = line.split(":", 2)
        own.update(dict.fromkeys(names.split(","), PurePosixPath(path)))
    groups = []
    mounts = r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    for root, folder, kind, options in re.findall(mounts, _read(_PROC / "self/mountinfo"), re.M):
        group = own.get("" if kind == "cgroup2" else controller)
        if group and (kind == "cgroup2" or controller in options.split(",")):
            root = _unescape(root)
            inner = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            groups += [Path(_unescape(folder), part) for part in (inner, *inner.parents)]
    return groups


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


def _numbers(group: Path, *files: str) -> list[int]:
    """Leaves out "max" and -1, which mean no limit."""
    return [int(word) for file in files for word in _read(group / file).split() if word.isdecimal()]


def _table(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):? +(\d+)", _read(file), re.M)}


def _read(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
