"""Times bands of a kernel's items from native code, since some last less than a microsecond. It needs POSIX."""

import ctypes
import time
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import I64, WORD, Array, Call, Kernel, Pointer, Target, Value, loop
from lanewise.runtime import Plan, Step, address

_MOST_WORK_TIMED = 1 << 34  # about a fifth of a second
_WORK_IN_A_SAMPLE = 1 << 32
_LEAST_SECONDS = 0.02  # a short step has more rounds


@Kernel
def _run_bands(
    target: Target,
    *,
    begin: Value,
    end: Value,
    bounds: Pointer,
    read_clock: Pointer,
    clock: Value,
    stamps: Pointer,
    kernel: Pointer,
    rest: Pointer,
) -> None:
    """An item is a band of `kernel`, whose arguments are `rest`. It writes a `timespec` before and after each."""
    words = Array(I64, 0, bounds)
    for band in loop(begin, end):
        read_clock.call(clock, stamps + band * 2 * WORD)
        kernel.call(rest, words[2 * band], words[2 * band + 1])
    read_clock.call(clock, stamps + end * 2 * WORD)


def _best_times(target: Target, call: Call, bands: Sequence[range], clock: int, rounds: int) -> NDArray[np.float64]:
    bounds = np.array([(band.start, band.stop) for band in bands], np.int64)
    stamps = np.zeros((len(bands) + 1, 2), np.int64)
    timed = _run_bands.bind(
        target,
        bounds=address(bounds),
        read_clock=ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value,
        clock=clock,
        stamps=address(stamps),
        kernel=call.address,
        rest=call.arguments,
    )
    plan, best = Plan([Step(timed, len(bands), work=0)]), np.full(len(bands), np.inf)
    soonest_end = time.perf_counter() + _LEAST_SECONDS
    while rounds > 0 or time.perf_counter() < soonest_end:
        plan.run(1)
        best = np.minimum(best, np.diff(stamps @ (10**9, 1)) / 1e9)
        rounds -= 1
    return best


def time_bands(target: Target, call: Call, bands: Sequence[range], work: int, rounds: int) -> list[float]:
    """The best time of each. `work` is that of them all.

    A long step's items are nearly alike, so each of its bands is given the mean of some that have as many items.
    """
    if work <= _MOST_WORK_TIMED:
        return list(_best_times(target, call, bands, time.CLOCK_MONOTONIC, rounds))
    by_length, one_in = defaultdict(list), work // _WORK_IN_A_SAMPLE
    for band in bands:
        by_length[len(band)].append(band)
    samples = [band for alike in by_length.values() for band in alike[min(one_in, len(alike)) // 2 :: one_in]]
    times = _best_times(target, call, samples, time.CLOCK_THREAD_CPUTIME_ID, rounds)
    lengths = np.array([len(band) for band in samples])
    means = {length: times[lengths == length].mean() for length in by_length}
    return [means[len(band)] for band in bands]
