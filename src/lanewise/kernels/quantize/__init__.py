"""Floats to blocks of any format. Each lane has a block of its own, and the bytes are the same on every CPU."""

from lanewise.compiler import (
    CACHE_LINE,
    F32,
    I32,
    I64,
    Array,
    Kernel,
    Pointer,
    Target,
    Value,
    Variable,
    constant,
    loop,
    maximum,
    minimum,
    when,
)
from lanewise.formats import FORMATS, BlockFormat
from lanewise.kernels.across import largest
from lanewise.kernels.panels.transpose import four_words
from lanewise.kernels.quantize.encoding import write_blocks
from lanewise.kernels.quantize.search import Search

# NVFP4's scales are too short of range without one more for the whole tensor.
QUANTIZABLE = {
    name: format for name, format in FORMATS.items() if isinstance(format, BlockFormat) and len(format.d.bits) == 1
}
_TOO_LARGE = (127 + 32) << 23  # the bits of 2 ** 32, below which no sum of squares can overflow
_PREFETCH_DISTANCE = 2048


@Kernel
def quantize(
    target: Target,
    format: BlockFormat,
    is_weighted: bool,
    *,
    begin: Value,
    end: Value,
    floats: Pointer,
    blocks: Value,
    importance: Pointer,
    blocks_in_row: Value,
    raw: Pointer,
    failed: Pointer,
) -> None:
    """An item is a block for each lane. Sets `failed` if a weight is not finite, or a scale is out of range."""
    search, size = Search(target, format, is_weighted), 4 * format.block
    for item in loop(begin, end):
        first = item * target.lanes
        own = [minimum(first + lane, blocks - 1) for lane in range(target.lanes)]
        _load_lanes(target, [floats + block * size for block in own], format.block, search.x)
        if search.importance:
            columns = [importance + (block % blocks_in_row) * size for block in own]
            _load_lanes(target, columns, format.block, search.importance)
        _run(search, failed)
        count = minimum(blocks - first, target.lanes)
        write_blocks(search, lambda lane: raw + (first + lane) * format.block_bytes, count)


@Kernel
def quantize_with_feedback(
    target: Target,
    format: BlockFormat,
    *,
    begin: Value,
    end: Value,
    columns: Pointer,
    column_stride: Value,
    importance: Pointer,
    feedback: Pointer,
    places: Pointer,
    raw: Pointer,
    raw_stride: Value,
    failed: Pointer,
) -> None:
    """One block of each row. An item is a row for each lane.

    `columns` has the weights, transposed, in the order in which they are to be rounded, and gets the rounded ones.
    `places` has each one's place in the block. `feedback[i, j]` is how much of column i's error column j makes up for.
    """
    search = Search(target, format, True, feedback)
    assert search.importance
    for column in loop(format.block):
        search.importance[column] = (importance + 4 * column).load(F32)
    for item in loop(begin, end):
        start = columns + item * target.width
        for column in loop(format.block):
            search.x[column] = (start + column * column_stride).load(search.x.type)
        _run(search, failed)
        for column in loop(format.block):
            (start + column * column_stride).store(search.decoded[column])
        search.move_to(places)
        first = raw + item * target.lanes * raw_stride
        write_blocks(search, lambda lane: first + lane * raw_stride, constant(I64, target.lanes))


def _load_lanes(target: Target, starts: list[Pointer], count: int, into: Array) -> None:
    for run in loop(count // 4):
        for line in range(0, 4 * target.width, CACHE_LINE):  # the next item's blocks, as one stream
            (starts[0] + (count + 4 * run) * target.width + (_PREFETCH_DISTANCE + line)).prefetch()
        for i, column in enumerate(four_words([start + 16 * run for start in starts])):
            into[4 * run + i] = column.view(F32)


def _run(search: Search, failed: Pointer) -> None:
    peak = Variable(constant(search.target.vector(I32), 0))
    for run in loop(search.format.block // 4):
        for i in range(4):
            peak.value = maximum(peak.value, search.x[4 * run + i].view(I32) & 0x7FFFFFFF)
    search.run()
    for ladder in search.ladders:
        peak.value |= ladder.overflows.to(I32) * _TOO_LARGE
    with when(largest(peak.value) >= _TOO_LARGE):
        failed.store(constant(I64, 1))
