"""From a file's rows to what kernels read, and back."""

from lanewise.compiler import U8, Kernel, Pointer, Target, Value, loop, minimum, when
from lanewise.kernels.panels.layout import FloatLayout, Layout
from lanewise.kernels.panels.regroup import regroup, ungroup
from lanewise.kernels.panels.sources import TAIL_ROWS, Operand, packed_blocks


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
        for index in loop(blocks):
            (block, its_aside), in_rows = find(panel * blocks + index), [start + index * size for start in starts]
            if isinstance(layout, FloatLayout):
                for lane, in_row in enumerate(in_rows):
                    source, destination = (in_row, block + lane * size)[:: -1 if backwards else 1]
                    destination.store(source.load(U8[size]))
            elif backwards:
                present = minimum(rows - first, target.lanes)
                ungroup(target, layout, lambda lane: in_rows[0] + lane * raw_stride, present, block, its_aside)
            else:
                regroup(target, layout, in_rows, block, its_aside)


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
