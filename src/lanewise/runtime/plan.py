"""Plans: kernel calls recorded once, then run natively with the GIL released."""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from operator import index
from struct import Struct
from time import perf_counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler.targets import PORTABLE
from lanewise.runtime.arrays import address, aligned_bytes
from lanewise.runtime.openmp import OpenMpTeam
from lanewise.runtime.pool import POOL
from lanewise.runtime.scheduler import MAX_ARGUMENTS, run_plan

# Work is counted in bytes handled, where multiplying by one more token counts as handling them again.
_WORK_FOR_A_THREAD = 1 << 19  # some microseconds: any less is done sooner alone
_WORK_BETWEEN_RETURNS = 1 << 31  # some tens of milliseconds: Python must get to see a Ctrl-C
_WORK_WORTH_A_WAKE = 12 * _WORK_FOR_A_THREAD  # it costs the caller a system call, and the thread is slow to arrive
_BUSY_GAP = 200e-6  # seconds; calls that come closer together than this keep the workers awake
_last_finish = 0.0


class Input(NamedTuple):
    """An argument that is not known until the plan runs: one of its inputs, plus an offset."""

    number: int
    offset: int = 0

    def plus(self, size: int) -> "Input":
        return Input(self.number, self.offset + size)


Argument = int | float | Input


WORKSPACE = -1  # as an input's number: aligned memory that is the plan's own while it runs
_LARGEST_SPARE = 64 << 20
_spare_workspaces: list[tuple[int, int, object]] = []  # size, address and owner; fresh memory is slow to touch


class Step(NamedTuple):
    """The kernel at an address, on items `begin` up to `end`, each of which is this much `work`.

    Threads take the items in multiples of `together`.
    """

    kernel: int
    begin: int
    end: int
    work: int
    arguments: Sequence[Argument]
    together: int = 1


def _as_word(number: float) -> int:
    """An integer as it is, and a float as the bits of a float32, which may be infinite."""
    return int.from_bytes(ctypes.c_float(number), "little") if isinstance(number, float) else index(number)


def as_words(numbers: Iterable[float]) -> NDArray[np.int64]:
    """As a kernel's arguments would be."""
    return np.array([number if type(number) is int else _as_word(number) for number in numbers], np.int64)


@cache
def _runner() -> Callable[[bytes], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(run_plan.address(PORTABLE))


def _in_pieces(step: Step) -> Iterator[Step]:
    items = (_WORK_BETWEEN_RETURNS // (step.work * step.together + 1) + 1) * step.together
    for begin in range(step.begin, step.end, items):
        yield Step(step.kernel, begin, min(begin + items, step.end), *step[3:])


class Plan:
    """Steps that run in order. Whoever runs them keeps alive the memory that they point to, but for `tables`.

    With `from_ram`, no weights are expected in cache, so smaller steps are worth sharing.
    """

    def __init__(
        self, steps: Iterable[Step], inputs: int = 0, workspace: int = 0, tables: object = None, from_ram: bool = False
    ) -> None:
        words: list[float] = []
        self._tables = tables
        self.kernels: set[int] = set()
        self.is_shared = False  # whether any step is worth a second thread
        stops, work = [0], 0
        for step in (piece for whole in steps for piece in _in_pieces(whole)):
            assert len(step.arguments) <= MAX_ARGUMENTS
            self.kernels.add(step.kernel)
            if work > _WORK_BETWEEN_RETURNS:
                stops, work = [*stops, len(words)], 0
            work += (step.end - step.begin) * step.work
            grain = _WORK_FOR_A_THREAD // (4 if from_ram else 1) // (step.work * step.together + 1) + 1
            self.is_shared |= -((step.begin - step.end) // step.together) >= 2 * grain
            words += step.kernel, step.begin, step.end, step.together, grain, len(step.arguments)
            for argument in step.arguments:  # as an index into the `rest` of `run_plan`, and an offset
                words += (argument.number + 2, argument.offset) if isinstance(argument, Input) else (0, argument)
        self._words = as_words(words)
        start = address(self._words)
        self._parts = [(start + 8 * a, 8 * (b - a)) for a, b in pairwise([*stops, len(words)])]
        self._pack = Struct(f"5q 8x q {inputs}q").pack  # the arguments of `run_plan`, then its `rest`
        self._run, self._workspace = _runner(), workspace
        self._long = len(stops) > 1 or work > _WORK_WORTH_A_WAKE

    def run(self, threads: int, *inputs: int, team: OpenMpTeam | None = None) -> None:
        global _last_finish
        if threads > 1 and threads > POOL.size and not team:
            threads = POOL.grow(threads)
        try:
            workspace = _spare_workspaces.pop()
        except IndexError:
            workspace = 0, 0, None
        if workspace[0] < self._workspace:
            memory = aligned_bytes(self._workspace)
            workspace = self._workspace, address(memory), memory
        for steps, size in self._parts:
            if team:
                team.run(threads, self._pack(team.pool.address, threads, False, steps, size, workspace[1], *inputs))
                continue
            eager = self._long or perf_counter() - _last_finish < _BUSY_GAP
            self._run(self._pack(POOL.address, threads, eager, steps, size, workspace[1], *inputs))
            _last_finish = perf_counter()
        if workspace[0] <= _LARGEST_SPARE:
            _spare_workspaces.append(workspace)
