"""A matrix that stays in the caller's memory, as a file has it."""

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import Target
from lanewise.kernels.panels.layout import Layout
from lanewise.kernels.panels.sources import TAIL_ROWS
from lanewise.ops.panels import Panels
from lanewise.runtime import address


class MappedPanels(Panels):
    """Kernels get the caller's rows as `body`. They read whole panels: `aside` has a padded copy of a partial one."""

    @staticmethod
    def size(target: Target, layout: Layout, rows: int, blocks: int) -> int:
        return TAIL_ROWS + (rows % target.lanes > 0) * target.lanes * blocks * layout.format.block_bytes

    @property
    def body(self) -> int:
        return address(self._raw)

    @property
    def aside(self) -> int:
        return address(self.memory)

    def fill(self, raw: NDArray[np.uint8], threads: int) -> None:
        self._raw, whole = raw.view(), self.rows // self.lanes
        last = self._raw[whole * self.lanes :].ravel()
        self.memory[:] = 0
        self.memory[:8].view(np.int64)[0] = whole
        self.memory[TAIL_ROWS:][: last.size] = last

    def empty_into(self, raw: NDArray[np.uint8], threads: int) -> None:
        raw[...] = self._raw
