"""Panels to float32 rows."""

from lanewise.compiler import F32, Array, Kernel, Pointer, Target, Value, each, loop, maximum, minimum
from lanewise.kernels.panels.columns import Columns, span_length
from lanewise.kernels.panels.layout import Layout
from lanewise.kernels.panels.sources import Operand


@Kernel
def dequantize(
    target: Target,
    layout: Layout,
    *,
    begin: Value,
    end: Value,
    body: Pointer,
    aside: Pointer,
    blocks: Value,
    out: Pointer,
    first_row: Value,
    rows: Value,
) -> None:
    """An item is a panel. Row `first_row + i` goes to `out[i]`, for i up to `rows`."""
    source = Columns(target, layout, Operand(body, aside, blocks), (begin, end), together=1)
    length = span_length(layout.format)
    staged = Array(target.vector(F32), length)
    for panel in source.firsts():
        first = panel * target.lanes - first_row
        for span in source.spans(panel):
            for column, weights in span.columns():
                staged[column] = weights(0)
            for row in loop(maximum(first, 0), minimum(first + target.lanes, rows)):
                lane = staged.start + (row - first) * 4
                destination = out + (row * blocks * layout.format.block + span.number * length) * 4
                for column in each(span.length):
                    (destination + column * 4).store((lane + column * target.width).load(F32))
