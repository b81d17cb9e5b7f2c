"""Runs plans on PyTorch's own OpenMP threads.

Those spin for milliseconds after each operation, so a second pool would have to take its cores from them. Here they
take the seats of a pool that has no workers, for the length of one parallel region.
"""

import ctypes
import threading
from collections.abc import Callable
from ctypes import c_char_p, c_uint, c_void_p
from functools import cache
from struct import pack

import torch

from lanewise.compiler import Kernel, Pointer, Target, forever, when
from lanewise.compiler.system import ieee_float_mode, pause
from lanewise.compiler.targets import PORTABLE
from lanewise.runtime import Plan, address, aligned_bytes, scheduler
from lanewise.runtime.pool import Pool
from lanewise.runtime.threads import MAX_THREADS

_KEPT_WORKSPACE = 1 << 20  # a call that needs more is long enough to allocate its own
_WORK_WORTH_A_REGION = 1 << 20  # a region waits for every thread, even if the plan is too small to share
_DONE = -2 * MAX_THREADS  # still negative after the last thread has counted itself


@Kernel
def take_part(target: Target, *, run_plan: Pointer, pool: Pointer, arrived: Pointer, rest: Pointer) -> None:
    """The first thread to arrive runs the plan, whose arguments are `rest`. The others serve it until it is done."""
    index = arrived.atomic_update("add", 1)
    with when(index.equals(0)):
        run_plan.call(rest, index, index)
        arrived.publish(_DONE)
    with ieee_float_mode(target), forever() as break_if:
        break_if(arrived.atomic_load() < 0)
        ticket = (scheduler._seat(pool, index) + scheduler.TICKET).atomic_load()
        with when(scheduler._has_work(ticket, index)):
            scheduler._take_bands(pool, index, ticket >> scheduler._THREADS_SHIFT)
        pause(target)


class _Team:
    def __init__(self, openmp: ctypes.CDLL) -> None:
        self.parallel: Callable[[int, bytes, int, int], None] = ctypes.CFUNCTYPE(
            None, c_void_p, c_char_p, c_uint, c_uint
        )(("GOMP_parallel", openmp))
        self.kernel, self.pool = take_part.address(PORTABLE), Pool()
        self.pool._memory[:] = 0
        self.pool.grow(1)
        self.header = pack("2q", scheduler.run_plan.address(PORTABLE), self.pool.address)


@cache
def _find_team() -> _Team | None:
    """A library's symbols include those of its dependencies, so this is the OpenMP that PyTorch itself uses."""
    try:
        return _Team(ctypes.CDLL(torch._C.__file__))
    except (AttributeError, OSError):
        return None


class _Caller(threading.local):
    def __init__(self) -> None:
        self.arrived, self.workspace = ctypes.c_int64(), aligned_bytes(_KEPT_WORKSPACE)
        self.kept = self.arrived, pack("q", ctypes.addressof(self.arrived)), address(self.workspace)


_caller = _Caller()


def run(plan: Plan, work: int, *inputs: int) -> None:
    """`plan.run`, on as many threads as PyTorch is set to use. `work` is its steps', roughly."""
    threads, team = 1 if work < _WORK_WORTH_A_REGION else min(torch.get_num_threads(), MAX_THREADS), _find_team()
    if threads == 1 or team is None:
        return plan.run(threads, *inputs)
    arrived, its_address, workspace = _caller.kept
    if plan._workspace > _KEPT_WORKSPACE:
        workspace = address(_memory := aligned_bytes(plan._workspace))
    for steps, size in plan._parts:
        arrived.value = 0
        arguments = plan._pack(team.pool.address, threads, False, steps, size, workspace, *inputs)
        team.parallel(team.kernel, team.header + its_address + arguments, threads, 0)
