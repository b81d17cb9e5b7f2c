"""The machine's own limits, measured."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from lanewise.compiler import CACHE_LINE, F32, I8, I32, U8, Array, Kernel, Pointer, Target, Value, constant, loop
from lanewise.gates.speed.timing import best_time
from lanewise.runtime import Plan, Step, address, aligned_bytes

_RUN = 4 * CACHE_LINE
_CHAINS = 12


@Kernel
def read_memory(
    target: Target, streams: int, *, begin: Value, end: Value, data: Pointer, size: Value, out: Pointer
) -> None:
    """An item is a run of bytes from each of `streams` parts of `data`."""
    vector = target.vector(I32)
    seen = Array.of([constant(vector, 0)] * 4)
    for item in loop(begin, end):
        for stream in range(streams):
            start = data + size // streams * stream + item * _RUN
            for index, offset in enumerate(range(0, _RUN, target.width)):
                if offset % CACHE_LINE == 0:
                    (start + (offset + target.schedule.prefetch_distance)).prefetch()
                seen[index % 4] |= (start + offset).load(vector)
    out.store(seen[0] | seen[1] | seen[2] | seen[3])


def read_bandwidth(target: Target, size: int, rounds: int, threads: int = 1) -> float:
    """Bytes a second that these threads read from a buffer of this size, with the best number of streams."""
    data, out = aligned_bytes(size), aligned_bytes(target.width)
    data.fill(1)  # untouched pages would all be the one page of zeros

    def reader(streams: int) -> Callable[[], None]:
        call = read_memory.bind(target, streams, data=address(data), size=size, out=address(out))
        return partial(Plan([Step(call, size // streams // _RUN, _RUN * streams)]).run, threads)

    return size / min(best_time(reader(streams)) for _ in range(rounds) for streams in (1, 2, 4, 8))


@Kernel
def multiply_and_add(target: Target, floats: bool, *, begin: Value, end: Value, data: Pointer) -> None:
    """An item advances _CHAINS independent sums, with every operand in a register."""
    vector = target.vector(F32 if floats else I32)
    sums = Array.of([(data + i * target.width).load(vector) for i in range(_CHAINS)])
    for _ in loop(begin, end):
        left, right = (data.reload(vector) for _ in range(2))
        for i in range(_CHAINS):
            if floats:
                sums[i] = target.fma(left, right, sums[i])
            else:  # each product differs, or it would be made only once
                sums[i] = target.accumulate(sums[i], sums[(i + 1) % _CHAINS].view(U8), right.view(I8))
    for i in range(_CHAINS):
        (data + i * target.width).store(sums[i])


def multiply_add_rate(target: Target, floats: bool, rounds: int) -> float:
    """Multiply-adds a second on one thread, of float32 or of int8."""
    data, items = aligned_bytes(_CHAINS * target.width), 100_000
    data.fill(0)
    plan = Plan([Step(multiply_and_add.bind(target, floats, data=address(data)), items, 1)])
    seconds = min(best_time(partial(plan.run, 1)) for _ in range(rounds))
    return items * _CHAINS * (target.lanes if floats else target.width) / seconds


class Limits(NamedTuple):
    """Of one core: gigabytes a second from RAM, and billions of multiply-adds a second."""

    read_gb_per_second: float
    int8_g_per_second: float
    float_g_per_second: float

    @staticmethod
    def measure(target: Target, ram_bytes: int, rounds: int) -> Limits:
        rates = (multiply_add_rate(target, floats, rounds) / 1e9 for floats in (False, True))
        return Limits(read_bandwidth(target, ram_bytes, rounds) / 1e9, *rates)
