"""How many cores are worth a thread, and which of them lie together."""

from collections.abc import Iterator
from math import ceil
from pathlib import Path
from typing import NamedTuple

from lanewise.runtime.machine.linux import ROOT, control_groups, numbers
from lanewise.runtime.machine.topology import allowed_cpus


class CpuGroup(NamedTuple):
    id: int
    cpus: tuple[int, ...]  # all that the affinity mask allows, in the OS's numbering


def usable_cores(root: Path = ROOT) -> int:
    """A second thread on one core's vector units gains nothing, and each step would wait for an efficiency core."""
    cpus = allowed_cpus(root)
    fast = [cpu for cpu in cpus if not cpu.is_efficiency_core] or cpus
    return min([len({cpu.core for cpu in fast}), *_quotas(root)])


def memory_nodes(root: Path = ROOT) -> list[CpuGroup]:
    """The NUMA nodes that this process may run on; or node 0, where that is unknown."""
    cpus = allowed_cpus(root)
    nodes = sorted({cpu.node for cpu in cpus})
    return [CpuGroup(node, tuple(cpu.id for cpu in cpus if cpu.node == node)) for node in nodes]


def _quotas(root: Path) -> Iterator[int]:
    for group in control_groups(root, "cpu"):
        match numbers(group / "cpu.max") or numbers(group / "cpu.cfs_quota_us") + numbers(group / "cpu.cfs_period_us"):
            case [quota, period]:
                yield ceil(quota / period)
