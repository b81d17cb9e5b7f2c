"""From a file's rows to what kernels read, and back."""

from lanewise.compiler import U8, Index, Kernel, Pointer, Target, Value, loop, minimum, when
from lanewise.kernels.panels.floats import bits_of
from lanewise.kernels.panels.layout import FloatLayout, Layout
from lanewise.kernels.panels.regroup import regroup, ungroup
from lanewise.kernels.panels.sources import TAIL_ROWS, Operand, packed_blocks
from lanewise.kernels.panels.transpose import store_tile, tile_shape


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
