"""The machine's limits, read from mock /proc and /sys trees and from the real ones."""

import os
import sys

import pytest

from lanewise.runtime.machine import free_address_space, free_memory, memory_nodes, usable_cores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the trees are Linux's")
MB = 1 << 20
UNLIMITED_V1 = 9223372036854771712
V2 = {
    "proc/self/cgroup": "0::/system.slice/job/step\n",
    "proc/self/mountinfo": "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n",
}
JOB = "sys/fs/cgroup/system.slice/job"


def version_1(group, top="/"):
    return {
        "proc/self/cgroup": f"5:cpuset:/\n4:memory:{group}\n2:cpu,cpuacct:{group}\n0::/\n",
        "proc/self/mountinfo": "".join(
            f"40 36 0:36 {top} /cgroup/{name} rw - cgroup cgroup rw,{name}\n"
            for name in ("cpuset", "memory", "cpu,cpuacct")
        ),
    }


def ulimits(space="unlimited", data="unlimited"):
    return {
        "proc/self/limits": f"Max data size  {data}  unlimited  bytes\nMax address space  {space}  {1 << 40}  bytes",
        "proc/self/status": "Name:\tpython\nVmSize:\t  307200 kB\nVmData:\t  102400 kB\n",
    }


def each_cpu(name, values):
    return {f"sys/devices/system/cpu/cpu{cpu}/{name}": value for cpu, value in enumerate(values)}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def build(files, mask=range(16)):
        memory = "MemAvailable:  8192000 kB\nCommitLimit:  2048000 kB\nCommitted_AS:  1024000 kB\n"
        for name, content in {"proc/meminfo": memory, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(mask))
        return tmp_path

    return build


MEMORY = {
    "no limit": ({**V2, f"{JOB}/memory.max": "max", **ulimits()}, 8000),
    "a container": ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": 500 * MB}, 500),
    "outside its namespace": ({"proc/self/cgroup": "0::/../other", "sys/fs/cgroup/memory.max": 500 * MB}, 500),
    "an ancestor": ({**V2, f"{JOB}/step/memory.max": "max", f"{JOB}/memory.max": 500 * MB}, 500),
    "a soft limit": ({**V2, f"{JOB}/memory.max": 500 * MB, f"{JOB}/step/memory.high": 300 * MB}, 300),
    "past a soft limit": ({**V2, f"{JOB}/memory.high": 300 * MB, f"{JOB}/memory.current": 310 * MB}, 0),
    "used by siblings, with page cache and shared memory": (
        {
            **V2,
            f"{JOB}/step/memory.max": 400 * MB,
            f"{JOB}/memory.max": 500 * MB,
            f"{JOB}/memory.current": 480 * MB,
            f"{JOB}/memory.stat": f"file {90 * MB}\nshmem {40 * MB}\ninactive_file {30 * MB}\nactive_file {20 * MB}",
        },
        70,
    ),
    "version 1, nested": (
        {
            **version_1("/slurm/job"),
            "cgroup/memory/slurm/job/memory.limit_in_bytes": UNLIMITED_V1,
            "cgroup/memory/slurm/memory.limit_in_bytes": 500 * MB,
            "cgroup/memory/slurm/memory.usage_in_bytes": 400 * MB,
            "cgroup/memory/slurm/memory.stat": f"inactive_file 0\ntotal_inactive_file {50 * MB}",
        },
        150,
    ),
    "version 1, in Docker": (
        {**version_1("/docker/a/inner", top="/docker/a"), "cgroup/memory/inner/memory.limit_in_bytes": 500 * MB},
        500,
    ),
    "version 1, an ancestor out of sight": (
        {**version_1("/pod/a", top="/pod/a"), "cgroup/memory/memory.stat": f"hierarchical_memory_limit {500 * MB}"},
        500,
    ),
    "ulimit -v": (ulimits(space=1000 * MB), 700),
    "ulimit -d": (ulimits(data=1000 * MB), 900),
    "no overcommit": ({"proc/sys/vm/overcommit_memory": 2}, 1000),
}


@pytest.mark.parametrize("case", MEMORY)
def test_free_memory(machine, case):
    files, megabytes = MEMORY[case]
    root = machine(files)
    assert free_memory(root) == megabytes * MB
    assert free_address_space(root) == (700 * MB if case == "ulimit -v" else sys.maxsize)


def test_a_real_ulimit_leaves_what_it_says(python):
    code = """
import mmap, resource
from lanewise.runtime.machine import free_address_space, free_memory
resource.setrlimit(resource.RLIMIT_AS, (64 << 30, -1))
def fits(size):
    try: return not mmap.mmap(-1, size, mmap.MAP_PRIVATE, prot=0).close()
    except OSError: return False
room = free_address_space()
print(fits(room - (8 << 20)), fits(room + (8 << 20)), 0 < free_memory() <= room)
"""
    assert python(code) == "True False True"


PAIRED = each_cpu("topology/thread_siblings_list", [f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)])
HYBRID = each_cpu("topology/thread_siblings_list", ["0-1", "0-1", "2-3", "2-3", "4-5", "4-5", *range(6, 16)])
HYBRID["sys/devices/cpu_atom/cpus"] = "6-15"
CORES = {
    "nothing known": ({}, range(16), 16),
    "a mask": ({}, {3, 5}, 2),
    "two threads a core": (PAIRED, range(16), 8),
    "a mask of siblings": (PAIRED, {0, 8, 1, 9}, 2),
    "Intel's efficiency cores": (HYBRID, range(16), 3),
    "only efficiency cores": (HYBRID, range(8, 12), 4),
    "Arm's three sizes": (each_cpu("cpu_capacity", [280] * 4 + [855] * 3 + [1024]), range(8), 4),
    "only little cores": (each_cpu("cpu_capacity", [414] * 4 + [1024] * 4), range(3), 3),
    "an Arm server": ({**each_cpu("cpu_capacity", [1024] * 16), "proc/cpuinfo": "processor : 0"}, range(16), 16),
    "no quota": ({**V2, f"{JOB}/cpu.max": "max 100000"}, range(16), 16),
    "half a core": ({**V2, f"{JOB}/step/cpu.max": "50000 100000"}, range(16), 1),
    "an ancestor's quota": ({**V2, f"{JOB}/step/cpu.max": "8000 1000", f"{JOB}/cpu.max": "2500 1000"}, range(16), 3),
    "a quota above the cores": ({**V2, **PAIRED, f"{JOB}/cpu.max": "1200000 100000"}, range(16), 8),
    "version 1, nested": (
        {
            **version_1("/a/b"),
            "cgroup/cpu,cpuacct/a/b/cpu.cfs_quota_us": -1,
            "cgroup/cpu,cpuacct/a/b/cpu.cfs_period_us": 100000,
            "cgroup/cpu,cpuacct/a/cpu.cfs_quota_us": 200000,
            "cgroup/cpu,cpuacct/a/cpu.cfs_period_us": 100000,
        },
        range(16),
        2,
    ),
}


@pytest.mark.parametrize("case", CORES)
def test_usable_cores(machine, case):
    files, mask, cores = CORES[case]
    assert usable_cores(machine(files, mask)) == cores


def test_nodes_hold_only_allowed_cpus(machine):
    files = {
        f"sys/devices/system/node/node{n}/cpulist": cpus for n, cpus in {0: "0-1", 2: "2-5", 3: "6-7", 4: ""}.items()
    }
    root = machine(files, mask={1, 2, 3, 5})
    assert memory_nodes(root) == [(0, (1,)), (2, (2, 3, 5))]


def test_an_unknown_topology_is_one_group(machine):
    root = machine({}, mask={1, 4})
    assert memory_nodes(root) == [(0, (1, 4))]


def test_the_default_thread_count_follows_the_real_mask_without_loky(python):
    code = """
import os, sys
from lanewise.runtime import thread_count
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(thread_count(None), "loky" in sys.modules)
"""
    assert python(code) == "1 False"
