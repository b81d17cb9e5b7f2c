"""What a step costs besides its kernel, timed on the real dispatcher."""

from functools import partial
from typing import NamedTuple

import numpy as np

from lanewise.compiler import Target
from lanewise.gates.speed.timing import alternate, best_time, pinned
from lanewise.kernels.rows import soft_cap
from lanewise.runtime import Plan, Step, address
from lanewise.runtime.plan import WORK_FOR_A_THREAD
from lanewise.runtime.pool import POOL

_STEPS, _ROUNDS = 50, 20
_ROW = 4096  # some microseconds of work, so that neither thread takes the other's


class Overheads(NamedTuple):
    step: float  # seconds, for any step
    barrier: float  # more, for one that is shared


def measure_overheads(target: Target) -> Overheads:
    """From steps with no row, with one, and with one for each of two threads. It pins the second thread for good."""
    with pinned(min):
        POOL.grow(2)
    x, out = np.ones((2, 2, _ROW), np.float32)
    call = soft_cap.bind(target, _ROW, x=address(x), cap=1.0, out=address(out))
    plans = [Plan([Step(call, rows, WORK_FOR_A_THREAD)] * _STEPS) for rows in range(3)]
    with pinned(max):
        empty, alone, shared = alternate([partial(best_time, partial(plan.run, 2)) for plan in plans], _ROUNDS)
    if shared > 1.8 * alone:
        raise RuntimeError("two threads were no faster than one: a barrier can be timed only on two idle cores")
    return Overheads(empty / _STEPS, (shared - alone) / _STEPS)
