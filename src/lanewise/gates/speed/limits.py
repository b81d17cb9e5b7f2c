"""The machine's own limits, measured."""

from collections.abc import Callable
from functools import partial

from lanewise.compiler import CACHE_LINE, I32, Array, Kernel, Pointer, Target, Value, constant, loop
from lanewise.gates.speed.timing import best_time
from lanewise.kernels.panels.sources import PREFETCH_DISTANCE
from lanewise.runtime import Plan, Step, address, aligned_bytes

_RUN = 4 * CACHE_LINE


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
                    (start + (offset + PREFETCH_DISTANCE)).prefetch()
                seen[index % 4] |= (start + offset).load(vector)
    out.store(seen[0] | seen[1] | seen[2] | seen[3])


def read_bandwidth(target: Target, size: int, rounds: int) -> float:
    """Bytes a second that one thread reads from a buffer of this size, with the better of one stream and two."""
    data, out = aligned_bytes(size), aligned_bytes(target.width)
    data.fill(1)  # untouched pages would all be the one page of zeros

    def reader(streams: int) -> Callable[[], None]:
        kernel = read_memory.address(target, streams)
        return partial(
            Plan([Step(kernel, 0, size // streams // _RUN, _RUN, (address(data), size, address(out)))]).run, 1
        )

    return size / min(best_time(reader(streams)) for _ in range(rounds) for streams in (1, 2))
