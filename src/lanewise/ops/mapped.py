"""A matrix that stays in the caller's memory, as a file has it."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import Target
from lanewise.kernels.pack import pad_last_panel
from lanewise.kernels.panels.layout import Layout
from lanewise.kernels.panels.sources import TAIL_ROWS
from lanewise.ops.panels import Panels
from lanewise.runtime import Plan, Step, address, source_check

Bytes = NDArray[np.uint8]


class MappedPanels(Panels):
    """`memory` has only what lies aside: kernels read whole panels, so they need a padded copy of a partial one."""

    def __init__(self, target: Target, layout: Layout, rows: int, blocks: int, memory: Bytes, raw: Bytes) -> None:
        self._raw, self.check_source = raw.view(), source_check(raw)
        super().__init__(target, layout, rows, blocks, memory)

    @staticmethod
    def size(target: Target, layout: Layout, rows: int, blocks: int) -> int:
        return TAIL_ROWS + (rows % target.lanes > 0) * target.lanes * blocks * layout.format.block_bytes

    def place(self, memory: Bytes) -> None:
        super().place(memory)
        self.body, self.aside = address(self._raw), address(memory)

    def pad(self, read: Callable[[Bytes], Bytes] = np.asarray) -> None:
        """Fills `memory`, with the rows that `read` gives for a view of the last few."""
        whole = self._raw[: self.rows - self.rows % self.lanes]
        tail = read(self._raw[len(whole) :])
        operand = self.operand | {"body": address(tail) - whole.size}
        call = pad_last_panel.bind(self.target, self.layout, **operand, rows=self.rows)
        Plan([Step(call, self.count, 0)]).run(1)

    def peak(self, threads: int) -> float:
        self.check_source()
        return super().peak(threads)

    def empty_into(self, raw: Bytes, threads: int) -> None:
        self.check_source()
        raw[...] = self._raw
        self.check_source()


def checked(plan: Plan, matrices: Iterable[Panels | None]) -> Plan:
    """A plan that raises if the file of one of the matrices has changed. If none is mapped, that costs nothing."""
    mapped = [each for each in matrices if isinstance(each, MappedPanels)]
    return _CheckedPlan(plan, mapped) if mapped else plan


class _CheckedPlan(Plan):
    def __init__(self, plan: Plan, matrices: list[MappedPanels]) -> None:
        vars(self).update(vars(plan))
        self._matrices = [weakref.proxy(each) for each in matrices]  # one of them keeps this plan

    def run(self, threads: int, *inputs: int, **options: Any) -> None:
        self._check()
        super().run(threads, *inputs, **options)
        self._check()

    def _check(self) -> None:
        for matrix in self._matrices:
            matrix.check_source()
