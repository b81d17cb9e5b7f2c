"""The machine's limits, as they bind this process. Tests give each function a `root` with a mock /proc and /sys."""

from lanewise.runtime.machine.cores import CpuGroup, memory_nodes, usable_cores
from lanewise.runtime.machine.memory import free_address_space, free_memory

__all__ = ["CpuGroup", "free_address_space", "free_memory", "memory_nodes", "usable_cores"]
