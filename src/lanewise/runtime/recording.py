"""A plan in the making: its steps, and the memory that they need."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from lanewise.compiler import CACHE_LINE
from lanewise.runtime.arrays import address
from lanewise.runtime.plan import Plan
from lanewise.runtime.steps import WORKSPACE, Count, Input, Step, value_at


class Recording:
    """`largest` is the largest shape that the plan will be run with.

    Work is cut up to suit this many `threads`, on this many memory `nodes`. Any others give the same results.
    """

    def __init__(self, largest: Sequence[int] = (), threads: int = 1, nodes: int = 1) -> None:
        self.largest, self.threads, self.nodes = largest, threads, nodes
        self._steps: list[Step] = []
        self._tables: list[NDArray[Any]] = []
        self._rooms: dict[tuple[Hashable, int], list[Input]] = {}  # by use and length
        self._taken: set[Input] = set()
        self._size = 0

    def add(self, step: Step) -> None:
        self._steps.append(step)

    def room(self, size: Count, use: Hashable = None) -> Input:
        """Uninitialised workspace, with a cache line to spare so that a vector load may run past the end.

        Freed room is taken again only for the same `use`, so that its lines stay with the threads that write them.
        """
        length = (value_at(size, self.largest) // CACHE_LINE + 2) * CACHE_LINE
        rooms = self._rooms.setdefault((use, length), [])
        if self._taken.issuperset(rooms):
            rooms.append(Input(WORKSPACE, self._size))
            self._size += length
        room = next(each for each in rooms if each not in self._taken)
        self._taken.add(room)
        return room

    def free(self, room: Input) -> None:
        """Later steps may use it."""
        self._taken.remove(room)

    @contextmanager
    def temporary(self) -> Iterator[None]:
        """Room that is taken inside is free again afterwards."""
        taken = set(self._taken)
        yield
        self._taken = taken

    def constant(self, array: NDArray[Any]) -> int:
        """The address of an array, which then lives as long as the plan."""
        self._tables.append(array)
        return address(array)

    def plan(self, inputs: int, from_ram: bool = False) -> Plan:
        return Plan(self._steps, inputs, self._size, self._tables, from_ram)
