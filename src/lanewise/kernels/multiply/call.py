"""What every precision's multiplication is given, and how it stores its results."""

from typing import Any, NamedTuple

from lanewise.compiler import F32, Array, Index, Pointer, Value, loop, maximum, minimum, when
from lanewise.kernels.panels.sources import Operand

MAX_TOKENS = 64  # in one call


class Output(NamedTuple):
    """Row `first_row + i` goes to `start[token, i]`, for i up to `rows`."""

    start: Pointer
    stride: Value
    first_row: Value
    rows: Value
    scale: Value | float = 1

    @property
    def arguments(self) -> dict[str, Any]:
        """As kernels name them."""
        return {"out": self.start, "out_stride": self.stride, "first_row": self.first_row, "rows": self.rows}

    def store(self, token: Index, panel: Value, results: Value) -> None:
        """At least one of the panel's rows must be wanted."""
        lanes, results = results.type.length, results * self.scale
        out, first = self.start + token * self.stride, panel * lanes - self.first_row
        whole = (first >= 0) & (first + lanes <= self.rows)
        with when(whole):
            (out + first * 4).store(results)
        with when(~whole):
            spilled = Array.of([results])
            for row in loop(maximum(first, 0), minimum(first + lanes, self.rows)):
                (out + row * 4).store((spilled.start + (row - first) * 4).load(F32))


class Call(NamedTuple):
    begin: Value  # the first panel
    end: Value
    matrix: Operand
    records: Pointer
    tokens: Value
    output: Output
