"""Rounds a matrix's columns in turn, each making up for the errors of those before it (GPTQ, in LDLQ's form)."""

import numpy as np

from lanewise.formats import BlockFormat
from lanewise.kernels.quantize import quantize_with_feedback
from lanewise.ops.quantize import SEARCH_WORK, as_shares
from lanewise.quantizer.machine import Bytes, Floats, Machine
from lanewise.quantizer.rounding.objective import Factored
from lanewise.runtime import Plan, Step, address, divide_up

_ROWS_IN_CACHE = 64


class Feedback:
    """Its arrays are transposed, in the order of rounding, and padded to whole vectors."""

    def __init__(
        self, weights: Floats, pull: Floats | None, factored: Factored, format: BlockFormat, machine: Machine
    ) -> None:
        (self._order, self._triangle), self._format, self._machine = factored, format, machine
        self._rows, cols = weights.shape
        padded = divide_up(self._rows, machine.target.lanes) * machine.target.lanes
        self._errors = np.zeros((cols, padded), np.float32)  # a column's weights, until they are rounded
        places = np.argsort(self._order)
        for first in range(0, self._rows, _ROWS_IN_CACHE):
            own = weights[first : first + _ROWS_IN_CACHE]
            self._errors[places, first : first + len(own)] = own.T
        self._owed = np.zeros_like(self._errors)  # L times what the columns so far leave to be made up for
        if pull is not None:
            self._owed[places, : self._rows] = pull
            self._triangle.solve_transposed(self._owed, self._triangle.whole)
        self._raw = np.empty((padded, cols // format.block * format.block_bytes), np.uint8)

    def run(self) -> Bytes:
        """Raises `ValueError` for a weight that the format cannot reach."""
        self._round(self._triangle.whole)
        return self._raw[: self._rows]

    def _round(self, columns: slice) -> None:
        if not (halves := self._triangle.halves(columns)):
            self._round_block(columns)
            return
        first, second = halves
        self._round(first)
        self._owed[second] += self._triangle.lower[second, first] @ self._errors[first]
        self._round(second)

    def _round_block(self, block: slice) -> None:
        format, (target, threads) = self._format, self._machine
        inverse, diagonal = self._triangle.inverse(block), self._triangle.lower[block, block].diagonal()
        columns = self._errors[block] + inverse @ self._owed[block]
        importance = as_shares(diagonal * diagonal, format.block)
        feedback = np.ascontiguousarray((inverse * -diagonal).T)
        index, places = np.divmod(self._order[block].astype(np.int64), format.block)
        failed = np.zeros(1, np.int64)
        call = quantize_with_feedback.bind(
            target,
            format,
            columns=address(columns),
            column_stride=columns.strides[0],
            importance=address(importance),
            feedback=address(feedback),
            places=address(places),
            raw=address(self._raw) + int(index[0]) * format.block_bytes,
            raw_stride=self._raw.strides[0],
            failed=address(failed),
        )
        Plan([Step(call, len(self._raw) // target.lanes, 4 * SEARCH_WORK * format.block * target.lanes)]).run(threads)
        if failed[0]:
            raise ValueError(f"a weight is out of {format.name}'s reach")
        self._errors[block] -= columns
