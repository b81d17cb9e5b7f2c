"""How much more memory this process may take."""

import ctypes
import sys
from collections.abc import Iterator
from pathlib import Path

from lanewise.runtime.machine.linux import ROOT, control_groups, numbers, table

_STRICT_OVERCOMMIT = 2
_AVAILABLE_COMMIT = 4


def free_memory(root: Path = ROOT) -> int:
    """The bytes that can be allocated and written to, under every limit. Page cache counts as free."""
    rooms = [*_room_in_machine(root), free_address_space(root), _room_under_ulimit(root, "Max data size", "VmData")]
    for group in control_groups(root, "memory"):
        rooms += _room_in_group(group)
    return max(0, min(rooms))


def free_address_space(root: Path = ROOT) -> int:
    """What `ulimit -v` leaves. Mapped files and untouched pages count against this, though they take no memory."""
    return _room_under_ulimit(root, "Max address space", "VmSize")


def _room_under_ulimit(root: Path, limit: str, use: str) -> int:
    allowed = table(root / "proc/self/limits").get(limit)
    return sys.maxsize if allowed is None else max(0, allowed - table(root / "proc/self/status").get(use, 0))


def _room_in_machine(root: Path) -> Iterator[int]:
    sizes = table(root / "proc/meminfo")
    if "MemAvailable" in sizes:
        yield sizes["MemAvailable"]
    else:
        import psutil

        yield psutil.virtual_memory().available
    if sys.platform == "win32":  # it never overcommits, and an allocation fails once its commit limit is reached
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size
        if ctypes.windll.kernel32.GlobalMemoryStatusEx(status):
            yield status[_AVAILABLE_COMMIT]
    if numbers(root / "proc/sys/vm/overcommit_memory") == [_STRICT_OVERCOMMIT]:
        yield sizes["CommitLimit"] - sizes["Committed_AS"]


def _room_in_group(group: Path) -> list[int]:
    """Under each of its limits. Past memory.high a process lives, but crawls."""
    sizes = table(group / "memory.stat")
    limits = [limit for name in ("max", "high", "limit_in_bytes") for limit in numbers(group / f"memory.{name}")]
    if "hierarchical_memory_limit" in sizes:  # version 1 also tells of ancestors that are out of sight
        limits.append(sizes["hierarchical_memory_limit"])
    charged = sum(numbers(group / "memory.current") or numbers(group / "memory.usage_in_bytes"))
    reclaimable = sum(sizes.get(f"total_{name}", sizes.get(name, 0)) for name in ("active_file", "inactive_file"))
    return [limit - max(0, charged - reclaimable) for limit in limits]
