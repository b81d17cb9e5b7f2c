"""From a file's rows to compact panels, and back. An item is a panel."""

from lanewise.compiler import Kernel, Pointer, Target, Value, loop, minimum
from lanewise.kernels.panels.layout import Layout
from lanewise.kernels.panels.regroup import regroup, ungroup


@Kernel
def pack(
    target: Target,
    layout: Layout,
    *,
    begin: Value,
    end: Value,
    body: Pointer,
    halves: Pointer,
    blocks: Value,
    raw: Pointer,
    raw_stride: Value,
    rows: Value,
) -> None:
    """The last row fills the rest of the last panel."""
    for index in loop(begin * blocks, end * blocks):
        first, start = index // blocks * target.lanes, raw + index % blocks * layout.format.block_bytes
        regroup(
            target,
            layout,
            lambda lane: start + minimum(first + lane, rows - 1) * raw_stride,
            body + index * layout.block_size(target),
            halves + index * layout.halves_size(target),
        )


@Kernel
def unpack(
    target: Target,
    layout: Layout,
    *,
    begin: Value,
    end: Value,
    body: Pointer,
    halves: Pointer,
    blocks: Value,
    raw: Pointer,
    raw_stride: Value,
    rows: Value,
) -> None:
    for index in loop(begin * blocks, end * blocks):
        first, start = index // blocks * target.lanes, raw + index % blocks * layout.format.block_bytes
        ungroup(
            target,
            layout,
            lambda lane: start + (first + lane) * raw_stride,
            minimum(rows - first, target.lanes),
            body + index * layout.block_size(target),
            halves + index * layout.halves_size(target),
        )
