"""From a file's rows to what kernels read, and back."""

from typing import NamedTuple

from lanewise.compiler import (
    I64,
    U8,
    Index,
    Kernel,
    Pointer,
    Struct,
    Target,
    Value,
    Variable,
    constant,
    loop,
    maximum,
    minimum,
    scratch,
    when,
)
from lanewise.kernels.expand import expand
from lanewise.kernels.panels.floats import bits_of
from lanewise.kernels.panels.layout import FloatLayout, Layout, find_layout
from lanewise.kernels.panels.regroup import regroup, ungroup
from lanewise.kernels.panels.sources import TAIL_ROWS, Operand, packed_blocks
from lanewise.kernels.panels.transpose import store_tile, tile_shape

_EXPANDED_TOGETHER = 16  # blocks


@Kernel
def pack(
    target: Target,
    layout: Layout,
    backwards: bool,
    *,
    begin: Value,
    end: Value,
    body: Pointer,
    aside: Pointer,
    blocks: Value,
    raw: Pointer,
    raw_stride: Value,
    rows: Value,
) -> None:
    """An item is a panel. The last row fills the rest of the last panel."""
    size, find = layout.format.block_bytes, packed_blocks(target, layout, Operand(body, aside, blocks))
    for panel in loop(begin, end):
        first = panel * target.lanes
        starts = [raw + minimum(first + lane, rows - 1) * raw_stride for lane in range(target.lanes)]
        if isinstance(layout, FloatLayout):
            _copy_floats(target, layout, starts, find(panel * blocks).vectors, blocks, backwards)
            continue
        for index in loop(blocks):
            (block, its_aside), in_rows = find(panel * blocks + index), [start + index * size for start in starts]
            if backwards:
                present = minimum(rows - first, target.lanes)
                ungroup(target, layout, lambda lane: in_rows[0] + lane * raw_stride, present, block, its_aside)
            else:
                regroup(target, layout, in_rows, block, its_aside)


def _copy_floats(
    target: Target, layout: FloatLayout, rows: list[Pointer], panel: Pointer, cols: Value, backwards: bool
) -> None:
    """Tile by tile, and what is left one by one. `backwards`, which is rare, has no tiles."""
    element = bits_of(layout.format.name)
    height, width = tile_shape(target, element)

    def in_panel(lane: int, column: Value) -> Pointer:
        return panel + (column * target.lanes + lane) * element.size

    def one_by_one(start: Index) -> None:
        for column in loop(start, cols):
            for lane, row in enumerate(rows):
                source, destination = (row + column * element.size, in_panel(lane, column))[:: -1 if backwards else 1]
                destination.store(source.load(element))

    if backwards:
        one_by_one(0)
        return
    tiles = cols // width
    with when(tiles > 0):
        for column in (index * width for index in loop(tiles)):
            for lane in range(0, target.lanes, height):
                sources = [row + column * element.size for row in rows[lane : lane + height]]
                store_tile(target, element, sources, in_panel(lane, column))
    with when(tiles * width < cols):
        one_by_one(tiles * width)


class Packer(NamedTuple):
    """Fills a matrix of either packed layout, by calling the compiled `pack` for the compact one, and `expand`."""

    target: Target
    layout: Layout
    packer: Pointer
    expander: Pointer | None

    def fill(self, matrix: Operand, first: Value, stop: Value, raw: Pointer, stride: Value, rows: Value) -> None:
        """The panels from `first` up to `stop`."""
        if self.layout.expanded:
            self._expand(matrix, first * matrix.blocks, stop * matrix.blocks, raw, stride, rows)
        else:
            self._regroup(matrix, first, stop, raw, stride, rows)

    def _regroup(self, to: Operand, first: Index, stop: Index, raw: Pointer, stride: Value, rows: Value) -> None:
        pack.call(self.packer, first, stop, **to._asdict(), raw=raw, raw_stride=stride, rows=rows)

    def _expand(self, matrix: Operand, first: Value, stop: Value, raw: Pointer, stride: Value, rows: Value) -> None:
        """A range of blocks, by way of the stack. Every other one lies together, so a run of those goes at once."""
        assert self.expander
        target, format, find = self.target, self.layout.format, packed_blocks(self.target, self.layout, matrix)
        size = find_layout(format, "compact").block_size(target)
        staged = scratch(_EXPANDED_TOGETHER * size)
        for run in loop((stop - first + 2 * _EXPANDED_TOGETHER - 1) // (2 * _EXPANDED_TOGETHER) * 2):
            start = first + run // 2 * (2 * _EXPANDED_TOGETHER) + run % 2
            length = minimum((stop - start + 1) // 2, _EXPANDED_TOGETHER)
            with when(length > 0):
                for index in loop(length):
                    number = start + 2 * index
                    row = number // matrix.blocks * target.lanes
                    source = raw + row * stride + number % matrix.blocks * format.block_bytes
                    block = Operand(staged + index * size, find(number).aside, constant(I64, 1))
                    self._regroup(block, 0, 1, source, stride, rows - row)
                expand.call(self.expander, 0, length, count=length, compact=staged, expanded=find(start).vectors)


class Piece(Struct):
    """Some of a matrix's panels. `raw` is where its row 0 would be."""

    body: Pointer
    aside: Pointer
    raw: Pointer
    raw_stride: Value
    first_panel: Value
    panels: Value


@Kernel
def pack_pieces(
    target: Target,
    layout: Layout,
    *,
    begin: Value,
    end: Value,
    packer: Pointer,
    expander: Pointer,
    blocks: Value,
    rows: Value,
    pieces: Pointer,
    count: Value,
) -> None:
    """An item is a panel, counted through all the pieces. Their matrices have one shape."""
    before = Variable(constant(I64, 0))
    for index in loop(count):
        piece = Piece.load(pieces, index)
        start, stop = maximum(begin - before.value, 0), minimum(end - before.value, piece.panels)
        before.value += piece.panels
        with when(start < stop):
            matrix, panels = (
                Operand(piece.body, piece.aside, blocks),
                (piece.first_panel + start, piece.first_panel + stop),
            )
            Packer(target, layout, packer, expander).fill(matrix, *panels, piece.raw, piece.raw_stride, rows)


@Kernel
def pad_last_panel(
    target: Target, layout: Layout, *, end: Value, body: Pointer, aside: Pointer, blocks: Value, rows: Value
) -> None:
    """Fills a mapped matrix's `aside`, for reading its panels up to `end`."""
    size, whole = layout.format.block_bytes, rows // target.lanes
    aside.store(whole)
    with when(end > whole):
        for lane in loop(target.lanes):
            row = body + minimum(whole * target.lanes + lane, rows - 1) * blocks * size
            for block in loop(blocks):
                (aside + TAIL_ROWS + (lane * blocks + block) * size).store((row + block * size).load(U8[size]))
