"""A plan in the making: its steps, and the memory that they need."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from lanewise.compiler import CACHE_LINE
from lanewise.runtime.arrays import address
from lanewise.runtime.plan import WORKSPACE, Input, Plan, Step, as_words


class Recording:
    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._tables: list[NDArray[Any]] = []
        self._used = self._peak = 0

    def add(self, step: Step) -> None:
        self._steps.append(step)

    def room(self, size: int) -> Input:
        """Uninitialised workspace, with a cache line to spare so that a vector load may run past the end."""
        place = Input(WORKSPACE, self._used)
        self._used += (size // CACHE_LINE + 2) * CACHE_LINE
        self._peak = max(self._peak, self._used)
        return place

    @contextmanager
    def temporary(self) -> Iterator[None]:
        """Room that is taken inside is free again afterwards."""
        used = self._used
        yield
        self._used = used

    def table(self, words: Iterable[int | float]) -> int:
        """Constant words, as a step's arguments would be."""
        return self.constant(as_words(words))

    def constant(self, array: NDArray[Any]) -> int:
        """The address of an array, which then lives as long as the plan."""
        self._tables.append(array)
        return address(array)

    def plan(self, inputs: int, from_ram: bool = False) -> Plan:
        return Plan(self._steps, inputs, self._peak, self._tables, from_ram)
