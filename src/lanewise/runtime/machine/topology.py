"""The CPUs that this process may run on, as each OS describes them."""

import ctypes
import os
import struct
import sys
from pathlib import Path
from typing import NamedTuple

from lanewise.runtime.machine.linux import cpu_list, numbers

_LITTLE = 0.6  # of the fastest core's capacity: Arm's little cores have under half, and its middle ones over two thirds


class Cpu(NamedTuple):
    """One hardware thread. CPUs that have the same core or NUMA node have the same id for it."""

    id: int
    core: int
    node: int = 0
    is_efficiency_core: bool = False


def allowed_cpus(root: Path) -> list[Cpu]:
    if sys.platform == "win32":
        cpus = _on_windows()
    elif sys.platform == "linux":
        cpus = _on_linux(root / "sys/devices")
    else:
        cpus = _on_macos() if sys.platform == "darwin" else []
    return cpus or [Cpu(id, core=id) for id in range(os.cpu_count() or 1)]


if sys.platform == "linux":

    def _on_linux(devices: Path) -> list[Cpu]:
        folders = {id: devices / f"system/cpu/cpu{id}" for id in sorted(os.sched_getaffinity(0))}
        capacities = {id: sum(numbers(folder / "cpu_capacity")) for id, folder in folders.items()}
        little = {id for id, capacity in capacities.items() if capacity < _LITTLE * max(capacities.values())}
        efficient = little | cpu_list(devices / "cpu_atom/cpus") | cpu_list(devices / "cpu_lowpower/cpus")
        nodes = {
            id: int(node.name.removeprefix("node"))
            for node in devices.glob("system/node/node[0-9]*")
            for id in cpu_list(node / "cpulist")
        }
        cpus = []
        for id, folder in folders.items():
            core = min(cpu_list(folder / "topology/thread_siblings_list"), default=id)
            cpus.append(Cpu(id, core, nodes.get(id, 0), id in efficient))
        return cpus


if sys.platform == "win32":
    _CPU_SET = struct.Struct("<12xH5B13x")  # SYSTEM_CPU_SET_INFORMATION
    _GROUP_SIZE = 64

    def _on_windows() -> list[Cpu]:
        import psutil

        describe, size = ctypes.windll.kernel32.GetSystemCpuSetInformation, ctypes.c_ulong()
        describe(None, 0, ctypes.byref(size), None, 0)
        records = ctypes.create_string_buffer(size.value)
        if not describe(records, size, ctypes.byref(size), None, 0):
            return []
        sets = list(_CPU_SET.iter_unpack(records.raw))
        fastest = max((speed for *_, speed in sets), default=0)
        cpus = []
        for group, index, core, _, node, speed in sets:
            first = group * _GROUP_SIZE
            cpus.append(Cpu(first + index, first + core, node, speed < fastest))
        if len(cpus) > _GROUP_SIZE:  # a process that spans several groups has no one mask
            return cpus
        mask = psutil.Process().cpu_affinity()
        return [cpu for cpu in cpus if cpu.id in mask]


def _on_macos() -> list[Cpu]:
    """It has no affinity, so the ids are only a count."""

    def sysctl(name: str) -> int:
        value, size = ctypes.c_int(0), ctypes.c_size_t(4)
        ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
        return value.value

    cores = sysctl("hw.physicalcpu")
    fast = sysctl("hw.perflevel0.physicalcpu") or cores
    return [Cpu(id, core=id, is_efficiency_core=id >= fast) for id in range(cores)]
