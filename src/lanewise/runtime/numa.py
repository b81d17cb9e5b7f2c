"""Keeps each worker on one memory node.

A step deals a matrix's rows to the nodes in the same way when it is packed and when it is multiplied. The OS puts a
page on the node that first writes it, so each row then lies beside the threads that read it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from lanewise.runtime.machine import CpuGroup, memory_nodes


@cache
def nodes() -> list[CpuGroup]:
    """Those that seats go to in turn. There are none unless there are several, with equal shares of the CPUs."""
    found = memory_nodes() if hasattr(os, "sched_setaffinity") else []
    return found if len(found) > 1 and len({len(node.cpus) for node in found}) == 1 else []


def node_count(threads: int) -> int:
    """How many nodes this many threads lie on."""
    return max(1, min(len(nodes()), threads))


@contextmanager
def on_node_of(seat: int) -> Iterator[None]:
    """A thread that is started inside inherits the node's CPUs."""
    if not nodes():
        yield
        return
    before = os.sched_getaffinity(0)
    try:
        with suppress(OSError):  # those CPUs have been taken from the process
            os.sched_setaffinity(0, nodes()[seat % len(nodes())].cpus)
        yield
    finally:
        os.sched_setaffinity(0, before)
