"""How anything is timed: pinned, at its best, and in turns with what it is compared to."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter

ROUND_SECONDS = 0.03


def best_time(run: Callable[[], object]) -> float:
    """One round: the fastest of as many calls as fit in it, and at least one. Noise only ever adds time."""
    best, stop = float("inf"), perf_counter() + ROUND_SECONDS
    while True:
        start = perf_counter()
        run()
        end = perf_counter()
        best = min(best, end - start)
        if end > stop:
            return best


def alternate(timers: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """Each timer's best round. Taking turns makes a slow spell hit every side alike."""
    return [min(times) for times in zip(*([timer() for timer in timers] for _ in range(rounds)), strict=True)]


@contextmanager
def pinned(choose: Callable[[set[int]], int] = max) -> Iterator[int | None]:
    """Keeps this thread, and processes that it starts, on one core. Gives the core, or None where the OS cannot."""
    if not hasattr(os, "sched_setaffinity"):
        yield None
        return
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {choose(allowed)})
    try:
        yield choose(allowed)
    finally:
        os.sched_setaffinity(0, allowed)
