"""Plans: kernel calls written down as int64 words, and run in one native call that releases the GIL."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from struct import Struct
from time import perf_counter

from lanewise.compiler.targets import PORTABLE
from lanewise.runtime.pool import POOL
from lanewise.runtime.scheduler import run_plan

# A step's work is counted in bytes handled, where multiplying by one more token counts as handling them again.
_LEAST_WORK_FOR_A_THREAD = 1 << 19  # some microseconds
_BUSY_GAP = 200e-6  # seconds; calls that come closer together than this keep the workers awake
_last_finish = 0.0


def step(kernel: int, begin: int, end: int, work: int, *arguments: int) -> tuple[int, ...]:
    """The kernel at this address, on items `begin` up to `end`, each of which is this much `work`."""
    return kernel, begin, end, _LEAST_WORK_FOR_A_THREAD // (work + 1) + 1, len(arguments), *arguments


@cache
def _runner() -> Callable[[bytes], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(run_plan.address(PORTABLE))


@lru_cache(maxsize=64)
def _packer(words: int) -> Callable[..., bytes]:
    return Struct(f"{4 + words}q").pack


def run(steps: Sequence[int], threads: int) -> None:
    """Runs steps, laid end to end, in order. The caller keeps alive all the memory that they point to."""
    global _last_finish
    size = len(steps)
    if threads == 1:
        return _runner()(_packer(size)(0, 1, 0, size, *steps))
    if threads > POOL.size:
        threads = POOL.grow(threads)
    _runner()(_packer(size)(POOL.address, threads, perf_counter() - _last_finish < _BUSY_GAP, size, *steps))
    _last_finish = perf_counter()
