"""Plans: kernel calls recorded once, then run natively with the GIL released."""

import ctypes
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from time import perf_counter

from lanewise.runtime import dispatch
from lanewise.runtime.arrays import address, aligned_bytes
from lanewise.runtime.openmp import OpenMpTeam
from lanewise.runtime.pool import POOL, pool_target
from lanewise.runtime.steps import Argument, Input, Step, Symbol, as_word, as_words, value_at
from lanewise.runtime.workspace import INTERPRETER, Workspace

WORK_FOR_A_THREAD = 1 << 19  # some microseconds: any less is done sooner alone
_WORK_WORTH_A_WAKE = 12 * WORK_FOR_A_THREAD  # it costs the caller a system call, and the thread is slow to arrive
_BUSY_GAP = 200e-6  # seconds; calls that come closer together than this keep the workers awake
_LARGEST_SPARE = 64 << 20
_SHAPES_KEPT = 1024
_ZERO, _FIRST_INPUT = 0, 2  # places among the words that an argument is an offset from; the workspace is between
_spare_workspaces: list[Workspace] = []  # fresh memory is slow to touch
_last_finish = 0.0


@cache
def _runner() -> Callable[[bytes], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(dispatch.run_plan.address(pool_target()))


class Plan:
    """Steps that run in order. Whoever runs them keeps alive the memory that they point to, but for `tables`.

    With `from_ram`, no weights are expected in cache, so smaller steps are worth sharing.
    """

    def __init__(
        self, steps: Iterable[Step], inputs: int = 0, workspace: int = 0, tables: object = None, from_ram: bool = False
    ) -> None:
        self.steps, self.workspace_size = list(steps), workspace
        self.work_for_a_thread = max(WORK_FOR_A_THREAD // 4, 1) if from_ram else WORK_FOR_A_THREAD
        self._inputs, self._tables = inputs, tables
        self._symbols: dict[Symbol, int] = {}
        self._values: dict[Sequence[int], bytes] = {}  # of the symbols, by shape
        self._words = as_words(word for step in self.steps for word in self._encode(step))
        self._steps_at = address(self._words), self._words.nbytes, self.work_for_a_thread
        self._pack = struct.Struct(f"7q 8x q {inputs}q").pack  # the arguments of `run_plan`, then its `rest`
        self._run = _runner()
        self._long = bool(self._symbols) or sum(self._work(step, ()) for step in self.steps) > _WORK_WORTH_A_WAKE

    def _encode(self, step: Step) -> list[int]:
        """A count, and then each word as an offset from a place among the `rest` of `run_plan`."""
        assert len(step.call.arguments) <= dispatch.MAX_ARGUMENTS
        header = dispatch.StepHeader.words(
            kernel=step.call.address, begin=step.begin, end=step.end, together=step.together, work=step.work
        )
        pairs = [self._place_and_offset(word) for word in (*header, *step.call.arguments)]
        assert len(self._symbols) < (1 << dispatch.PLACE_BITS) - _FIRST_INPUT - self._inputs
        return [len(pairs), *((offset << dispatch.PLACE_BITS) | place for place, offset in pairs)]

    def _place_and_offset(self, word: Argument) -> tuple[int, int]:
        if isinstance(word, Input):
            return _FIRST_INPUT + word.number, word.offset
        if isinstance(word, Symbol):
            return _FIRST_INPUT + self._inputs + self._symbols.setdefault(word, len(self._symbols)), 0
        return _ZERO, as_word(word)

    @staticmethod
    def _work(step: Step, shape: Sequence[int]) -> int:
        return (value_at(step.end, shape) - step.begin) * value_at(step.work, shape)

    @property
    def is_shared(self) -> bool:
        """Whether it may be worth a second thread."""
        return self._long or any(self._work(step, ()) >= 2 * self.work_for_a_thread for step in self.steps)

    def run(self, threads: int, *inputs: int, team: OpenMpTeam | None = None) -> None:
        """For a plan with no symbols."""
        try:
            workspace = _spare_workspaces.pop()
        except IndexError:
            workspace = Workspace(aligned_bytes, self.workspace_size)
        if workspace.size < self.workspace_size:
            workspace = Workspace(aligned_bytes, self.workspace_size)
        self.run_in(workspace, threads, inputs, (), team)
        if workspace.size <= _LARGEST_SPARE:
            _spare_workspaces.append(workspace)

    def run_in(
        self,
        workspace: Workspace,
        threads: int,
        inputs: Sequence[int],
        shape: Sequence[int],
        team: OpenMpTeam | None = None,
    ) -> bool:
        """Returns False if `workspace.stop` cut it short. An exception from a signal's handler does, and is raised."""
        global _last_finish
        values = self._values.get(shape) or self._evaluate(shape) if shape else b""
        takes_signals = self._long and threading.get_ident() == threading.main_thread().ident
        interpreter = INTERPRETER if takes_signals else 0
        if team:
            pool, eager = team.pool.address, False
        else:
            pool, eager = POOL.address, self._long or perf_counter() - _last_finish < _BUSY_GAP
            if threads > 1 and threads > POOL.size:
                threads = POOL.grow(threads)
        arguments = self._pack(pool, threads, eager, interpreter, *self._steps_at, workspace.address, *inputs) + values
        if team:
            team.run(threads, arguments)
        else:
            self._run(arguments)
        _last_finish = perf_counter()
        return not self._long or workspace.has_finished()

    def _evaluate(self, shape: Sequence[int]) -> bytes:
        if len(self._values) >= _SHAPES_KEPT:
            self._values.clear()
        self._values[shape] = values = as_words(symbol.at(shape) for symbol in self._symbols).tobytes()
        return values
