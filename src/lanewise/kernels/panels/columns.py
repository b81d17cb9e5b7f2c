"""Several panels at once, as columns of float32 weights."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

from lanewise.compiler import (
    F32,
    I32,
    I64,
    U32,
    Array,
    Index,
    Target,
    Value,
    constant,
    loop,
    minimum,
    select,
)
from lanewise.formats import FloatFormat, Format
from lanewise.kernels.panels.encoding import from_zero
from lanewise.kernels.panels.float_columns import ColumnLoop, MappedColumns, PackedColumns
from lanewise.kernels.panels.layout import GROUP, STEP, BlockLayout, FloatLayout, Layout
from lanewise.kernels.panels.reader import Reader
from lanewise.kernels.panels.sources import Operand, Place


def span_length(format: Format) -> int:
    return STEP if isinstance(format, FloatFormat) else min(STEP, format.block)


class Span(NamedTuple):
    """Up to `span_length` columns. `columns()` is a loop that gives each one's index, and its weights by panel."""

    number: Index
    length: Index
    columns: Callable[[], ColumnLoop]


class Columns:
    """Reads panels `begin` up to `end`, `together` at a time. Past the end, the last panel stands in."""

    def __init__(
        self, target: Target, layout: Layout, matrix: Operand, panels: tuple[Value, Value], together: int
    ) -> None:
        self.target, self.layout, self.together = target, layout, together
        self.matrix, self.blocks = matrix, matrix.blocks
        self.begin, self.end = panels
        if isinstance(layout, BlockLayout):
            self._reader = Reader(target, layout, matrix, Place(self.begin, 0))

    def firsts(self) -> Iterator[Value]:
        """A loop that gives the first of each set of panels. Its body must run `spans`."""
        return (self.begin + index * self.together for index in loop((self.end - self.begin - 1) // self.together + 1))

    def spans(self, first: Value) -> Iterator[Span]:
        if isinstance(self.layout, FloatLayout):
            return self._float_spans(self.layout, first)
        return self._block_spans(self.layout, first)

    def _panel(self, panel: Value) -> Value:
        return minimum(panel, self.end - 1)

    def _float_spans(self, layout: FloatLayout, first: Value) -> Iterator[Span]:
        panels = [self._panel(first + i) for i in range(self.together)]
        read = (MappedColumns if layout.mapped else PackedColumns)(self.target, layout, self.matrix, panels).read
        for number in loop((self.blocks - 1) // STEP + 1):
            length = minimum(self.blocks - number * STEP, STEP)
            yield Span(number, length, partial(read, number * STEP, length))

    def _block_spans(self, layout: BlockLayout, first: Value) -> Iterator[Span]:
        """Each panel's block is decoded to bytes on the stack, and from there to floats in registers."""
        target, format, reader = self.target, layout.format, self._reader
        encoding, vectors, sub_blocks = from_zero(target, format), format.block // 4, format.block // format.sub_block
        codes = Array(target.vector(U32), self.together * vectors)
        scales, offsets = (Array(target.vector(F32), self.together * sub_blocks) for _ in range(2))
        # With a float16 scale every product here is exact and in range, so one FMA gives ggml's weight.
        fused = target.has_fma and format.d.kind == "F16"

        def group_columns(group: Index) -> Iterator[Callable[[int], Value]]:
            sub_block, words = group * GROUP // format.sub_block, codes.after(group * 4)
            own_scales, own_offsets = scales.after(sub_block), offsets.after(sub_block)
            offset = cache(lambda panel: own_offsets.reload(panel * sub_blocks))
            for k in range(4):
                shift = 8 * k % 24  # a byte can be converted where it lies, and the scale made to match
                factor = 2.0**-shift if fused else 1
                scale = cache(lambda panel: own_scales.reload(panel * sub_blocks) * factor)

                def weight(panel: int) -> Value:
                    word = words.reload(panel * vectors + j)
                    byte = (word >> 24 if k == 3 else word & 0xFF << shift).view(I32).to(F32)
                    if fused:
                        return target.fma(byte, scale(panel), offset(panel))
                    scaled = (byte * (encoding.step * 2.0**-shift) + encoding.lowest) * scale(panel)
                    return scaled + offset(panel) if format.dmin else scaled

                for j in range(4):  # noqa: B007 (`weight` reads it)
                    yield weight

        for block in loop(self.blocks):
            for panel in loop(self.together):
                same_block, same_panels = panel + 1 < self.together, block + 1 < self.blocks
                next_panel = first + select(same_block, panel + 1, select(same_panels, constant(I64, 0), self.together))
                next_block = select(same_block, block, select(same_panels, block + 1, 0))
                reader.open(Place(self._panel(first + panel), block), Place(self._panel(next_panel), next_block))
                for index, (scale, *lowered) in enumerate(self._sub_block_scales()):
                    scales[panel * sub_blocks + index] = scale * encoding.step if fused else scale
                    offsets[panel * sub_blocks + index] = -lowered[0] if lowered else scale * encoding.lowest
                for step in reader.steps():
                    for group in range(layout.groups_in_step):
                        for j, vector in enumerate(reader.weights(step, group, encoding.byte)):
                            codes[panel * vectors + (step * layout.groups_in_step + group) * 4 + j] = vector.view(U32)

            for step in loop(layout.steps):

                def columns() -> ColumnLoop:
                    for group in loop(layout.groups_in_step):
                        for i, weight in enumerate(group_columns(step * layout.groups_in_step + group)):
                            yield group * GROUP + i, weight

                yield Span(block * layout.steps + step, span_length(format), columns)

    def _sub_block_scales(self) -> Iterator[list[Value]]:
        """For each sub-block, `d * scale`, and `dmin * min` if there is one."""
        format, parts = self._reader.format, list(zip(self._reader.floats(), self._reader.integers(), strict=True))
        count = format.block // format.sub_block
        for index in range(count):
            yield [
                floats[index * len(floats) // count]
                * (pairs[index // 2].view(I32) << 16 - index % 2 * 16 >> 16).to(F32)
                for floats, pairs in parts
            ]
