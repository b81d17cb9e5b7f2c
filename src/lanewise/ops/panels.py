"""The packed weights of one matrix, and the steps that read them."""

import itertools
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import CACHE_LINE, Target
from lanewise.kernels.dequantize import dequantize
from lanewise.kernels.expand import contract
from lanewise.kernels.pack import pack
from lanewise.kernels.panels.layout import Layout, find_layout
from lanewise.kernels.peak import peak_weights
from lanewise.runtime import Plan, Step, address, aligned_bytes

REGROUP_WORK = 16  # regrouping a byte takes about as long as multiplying it by this many tokens
_PLANS_KEPT = 256
_serials = itertools.count()


class Panels:
    """`memory` has every panel's blocks, then every panel's float scales."""

    def __init__(self, target: Target, layout: Layout, rows: int, blocks: int, memory: NDArray[np.uint8]) -> None:
        self.target, self.layout, self.rows, self.blocks = target, layout, rows, blocks
        self.cols, self.lanes, self.count = blocks * layout.format.block, target.lanes, -(-rows // target.lanes)
        self.panel_size, self.all_rows = blocks * layout.block_size(target), range(rows)
        self._peak: float | None = None
        self.place(memory)

    def place(self, memory: NDArray[np.uint8]) -> None:
        self.memory, self.body, self.aside = memory, address(memory), address(memory) + self.count * self.panel_size
        self.plans: dict[Hashable, Any] = {}  # recorded for the shapes that it has been called with
        self.serial = next(_serials)  # names it in another matrix's plans, without keeping it alive

    @staticmethod
    def size(target: Target, layout: Layout, rows: int, blocks: int) -> int:
        exact = -(-rows // target.lanes) * blocks * (layout.block_size(target) + layout.aside_size(target))
        return -(-exact // CACHE_LINE) * CACHE_LINE

    def remember[T](self, key: Hashable, recorded: T) -> T:
        if len(self.plans) >= _PLANS_KEPT:
            self.plans.clear()
        self.plans[key] = recorded
        return recorded

    @property
    def operand(self) -> dict[str, int]:
        """As kernels' arguments."""
        return {"body": self.body, "aside": self.aside, "blocks": self.blocks}

    def covering(self, rows: range) -> range:
        """The panels that have these rows."""
        return range(rows.start // self.lanes, -(-rows.stop // self.lanes))

    def peak(self, threads: int) -> float:
        """The largest magnitude of a weight; infinity if one is not finite."""
        if self._peak is None:
            peaks = np.empty(self.count * self.lanes, np.float32)
            call = peak_weights.bind(self.target, self.layout, **self.operand, out=address(peaks))
            Plan([Step(call, self.count, REGROUP_WORK * self.panel_size)]).run(threads)
            self._peak = float(np.nan_to_num(peaks, nan=np.inf, posinf=np.inf).max(initial=0))
        return self._peak

    def to_bytes(self, threads: int) -> NDArray[np.uint8]:
        self.empty_into(raw := np.empty((self.rows, self.blocks * self.layout.format.block_bytes), np.uint8), threads)
        return raw

    def empty_into(self, raw: NDArray[np.uint8], threads: int) -> None:
        """`raw` is [rows, row_bytes], with the bytes of a row adjacent."""
        w = self._contracted(threads) if self.layout.expanded else self
        call = pack.bind(
            w.target, w.layout, True, **w.operand, raw=address(raw), raw_stride=raw.strides[0], rows=w.rows
        )
        Plan([Step(call, w.count, REGROUP_WORK * w.panel_size)]).run(threads)

    def dequantize_step(self, first_row: int, out: NDArray[np.float32]) -> Step:
        """Fills the contiguous `out` with rows from `first_row` on."""
        panels = self.covering(range(first_row, first_row + len(out)))
        call = dequantize.bind(
            self.target, self.layout, **self.operand, out=address(out), first_row=first_row, rows=len(out)
        )
        return Step(call, panels.stop, REGROUP_WORK * self.panel_size, begin=panels.start)

    def _contracted(self, threads: int) -> Panels:
        """A compact copy."""
        shape = self.target, find_layout(self.layout.format, "compact"), self.rows, self.blocks
        compact, count = Panels(*shape, aligned_bytes(Panels.size(*shape))), self.count * self.blocks
        compact._aside()[:] = self._aside()
        call = contract.bind(self.target, self.layout.format, count=count, compact=compact.body, expanded=self.body)
        Plan([Step(call, count, REGROUP_WORK * self.layout.block_size(self.target))]).run(threads)
        return compact

    def _aside(self) -> NDArray[np.uint8]:
        return self.memory[self.aside - self.body :][: self.count * self.blocks * self.layout.aside_size(self.target)]
