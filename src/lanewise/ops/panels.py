"""The packed weights of one matrix, and the steps that fill and read them."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import CACHE_LINE, Kernel, Target
from lanewise.formats import BLOCK
from lanewise.kernels.dequantize import dequantize
from lanewise.kernels.expand import contract, expand
from lanewise.kernels.multiply import MAX_TOKENS, multiply
from lanewise.kernels.pack import pack, unpack
from lanewise.kernels.panels.layout import Layout, find_layout
from lanewise.runtime import address, aligned_bytes, run, step

_REGROUP_WORK = 16  # regrouping a byte takes about as long as multiplying it by this many tokens


class Panels:
    """`memory` has every panel's blocks, then every panel's float16 scales."""

    def __init__(self, target: Target, layout: Layout, rows: int, blocks: int, memory: NDArray[np.uint8]) -> None:
        self.target, self.layout, self.rows, self.blocks, self.memory = target, layout, rows, blocks, memory
        self.cols, self.lanes, self.count = blocks * BLOCK, target.lanes, -(-rows // target.lanes)
        self.panel_size = blocks * layout.block_size(target)
        self.body = address(memory)
        self.halves = self.body + self.count * self.panel_size
        self._multipliers = [0] * (MAX_TOKENS + 1)

    @staticmethod
    def size(target: Target, layout: Layout, rows: int, blocks: int) -> int:
        exact = -(-rows // target.lanes) * blocks * (layout.block_size(target) + layout.halves_size(target))
        return -(-exact // CACHE_LINE) * CACHE_LINE

    def multiplier(self, tokens: int) -> int:
        """The address of the `multiply` kernel for this many tokens."""
        if not (kernel := self._multipliers[tokens]):
            unrolled = tokens if tokens <= self.target.unrolled_tokens else None
            kernel = self._multipliers[tokens] = multiply.address(self.target, self.layout, unrolled)
        return kernel

    def fill(self, raw: NDArray[np.uint8], threads: int) -> None:
        """`raw` is [rows, row_bytes], with the bytes of a row adjacent."""
        compact = self._compact()
        run(compact._regroup(pack, raw) + self._convert(expand, compact), threads)
        if compact is not self:
            self._halves()[:] = compact._halves()

    def empty_into(self, raw: NDArray[np.uint8], threads: int) -> None:
        compact = self._compact()
        if compact is not self:
            compact._halves()[:] = self._halves()
        run(self._convert(contract, compact) + compact._regroup(unpack, raw), threads)

    def dequantize_step(self, first_row: int, out: NDArray[np.float32]) -> tuple[int, ...]:
        """Fills the contiguous `out` with rows from `first_row` on."""
        kernel, rows = dequantize.address(self.target, self.layout), len(out)
        begin, end = first_row // self.lanes, -(-(first_row + rows) // self.lanes)
        arguments = self.body, self.halves, self.blocks, address(out), first_row, rows
        return step(kernel, begin, end, _REGROUP_WORK * self.panel_size, *arguments)

    def _compact(self) -> Panels:
        """These panels if they are compact, or else room for them."""
        if not self.layout.expanded:
            return self
        shape = self.target, find_layout(self.layout.format, "compact"), self.rows, self.blocks
        return Panels(*shape, aligned_bytes(Panels.size(*shape)))

    def _halves(self) -> NDArray[np.uint8]:
        return self.memory[self.halves - self.body :][: self.count * self.blocks * self.layout.halves_size(self.target)]

    def _regroup(self, kernel: Kernel, raw: NDArray[np.uint8]) -> tuple[int, ...]:
        arguments = self.body, self.halves, self.blocks, address(raw), raw.strides[0], self.rows
        return step(kernel.address(self.target, self.layout), 0, self.count, _REGROUP_WORK * self.panel_size, *arguments)

    def _convert(self, kernel: Kernel, compact: Panels) -> tuple[int, ...]:
        if compact is self:
            return ()
        work = _REGROUP_WORK * self.layout.block_size(self.target)
        blocks = self.count * self.blocks
        return step(kernel.address(self.target, self.layout.format), 0, blocks, work, compact.body, self.body)
