"""Panels to float32 rows."""

from lanewise.compiler import F32, I32, Array, Kernel, Pointer, Target, Value, loop, maximum, minimum
from lanewise.formats import BLOCK
from lanewise.kernels.panels.encoding import from_zero
from lanewise.kernels.panels.layout import GROUP, GROUPS_IN_STEP, STEPS, Layout
from lanewise.kernels.panels.reader import Reader


@Kernel
def dequantize(
    target: Target,
    layout: Layout,
    *,
    begin: Value,
    end: Value,
    body: Pointer,
    halves: Pointer,
    blocks: Value,
    out: Pointer,
    first_row: Value,
    rows: Value,
) -> None:
    """An item is a panel. Row `first_row + i` goes to `out[i]`, for i up to `rows`."""
    format, reader = layout.format, Reader(target, layout, body, halves, begin * blocks, end * blocks)
    columns, encoding = Array(target.vector(F32), BLOCK), from_zero(target, format)
    for index in loop(begin * blocks, end * blocks):
        reader.advance()
        scales, *mins = (
            Array.of([target.bit_field(pair.view(I32), 16 * i, 16).to(F32) * d for pair in pairs for i in range(2)])
            for pairs, d in zip(reader.integers(), reader.floats(), strict=True)
        )
        for step in loop(STEPS):
            for group in range(GROUPS_IN_STEP):
                column = (step * GROUPS_IN_STEP + group) * GROUP
                sub_block = column // format.sub_block
                scale, offsets = scales[sub_block], [array[sub_block] for array in mins]
                for j, codes in enumerate(reader.weights(step, group, encoding.unsigned)):
                    for k in range(4):
                        value = target.bit_field(codes.view(I32), 8 * k, 8) * encoding.step + encoding.lowest
                        weight = value.to(F32) * scale
                        columns[column + (4 * k + j)] = weight - offsets[0] if offsets else weight

        first = index // blocks * target.lanes - first_row
        for row in loop(maximum(first, 0), minimum(first + target.lanes, rows)):
            source, destination = columns.start + (row - first) * 4, out + (row * blocks + index % blocks) * (4 * BLOCK)
            for run in loop(BLOCK // 8):
                for column in (run * 8 + i for i in range(8)):
                    (destination + column * 4).store((source + column * target.width).load(F32))
