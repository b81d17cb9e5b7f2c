"""A matrix that stays in the caller's memory, as a file has it."""

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import Target
from lanewise.kernels.pack import pad_last_panel
from lanewise.kernels.panels.layout import Layout
from lanewise.kernels.panels.sources import TAIL_ROWS
from lanewise.ops.panels import Panels
from lanewise.runtime import Plan, Step, address


class MappedPanels(Panels):
    """`memory` has only what lies aside: kernels read whole panels, so they need a padded copy of a partial one."""

    _raw = np.empty((0, 0), np.uint8)

    @staticmethod
    def size(target: Target, layout: Layout, rows: int, blocks: int) -> int:
        return TAIL_ROWS + (rows % target.lanes > 0) * target.lanes * blocks * layout.format.block_bytes

    def place(self, memory: NDArray[np.uint8]) -> None:
        super().place(memory)
        self.body, self.aside = address(self._raw), address(memory)

    def fill(self, raw: NDArray[np.uint8], threads: int) -> None:
        self._raw = raw.view()
        self.place(self.memory)
        call = pad_last_panel.bind(self.target, self.layout, **self.operand, rows=self.rows)
        Plan([Step(call, self.count, 0)]).run(1)

    def empty_into(self, raw: NDArray[np.uint8], threads: int) -> None:
        raw[...] = self._raw
