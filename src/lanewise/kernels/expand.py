"""From a codebook format's compact layout to its expanded one, and back. An item is a block of a panel."""

import numpy as np

from lanewise.compiler import I64, U8, U16, Array, Kernel, Pointer, Target, Value, constant, loop, minimum, table
from lanewise.formats import BlockFormat
from lanewise.kernels.panels.codebooks import Lookup, choose_lookup, nibble_pairs, to_dense
from lanewise.kernels.panels.layout import GROUP, BlockLayout, block_layout
from lanewise.kernels.panels.reader import Reader
from lanewise.kernels.panels.sources import Operand, Place, packed_blocks
from lanewise.kernels.panels.stream import Stream, write_streams

Contents = list[tuple[Stream, list[Value]]]


def _as_one_column(target: Target, layout: BlockLayout, body: Pointer, count: Value) -> Operand:
    """Each of the `count` blocks is taken as a panel. The floats aside are not read."""
    return Operand(body, body + count * layout.block_size(target), constant(I64, 1))


def _scales(reader: Reader, layout: BlockLayout) -> Contents:
    """The streams that are the same in both layouts."""
    pairs = zip([*reader.layout.integers, reader.layout.d], [*layout.integers, layout.d], strict=True)
    return [(new, old.read_all(reader.target, reader.block)) for old, new in pairs if old and new]


@Kernel
def expand(
    target: Target, format: BlockFormat, *, begin: Value, end: Value, count: Value, compact: Pointer, expanded: Pointer
) -> None:
    source, layout = block_layout(format, "compact"), block_layout(format, "expanded")
    reader = Reader(target, source, _as_one_column(target, source, compact, count), Place(begin, 0))
    find = packed_blocks(target, layout, _as_one_column(target, layout, expanded, count))
    for number in loop(begin, end):
        reader.open(Place(number, 0), Place(minimum(number + 1, end - 1), 0))
        block = find(number).vectors
        signs = zip(source.signs, layout.signs, strict=False)  # where they stay apart
        copied = [(new, old.read_all(target, reader.block)) for old, new in signs]
        write_streams(target, block, copied + _scales(reader, layout))
        for step in reader.steps():
            for group in range(layout.groups_in_step):
                place = step * layout.groups_in_step + group
                if layout.signs:
                    layout.levels.locate(target, block, place).store(to_dense(reader.levels(step, group)))
                    continue
                for plane, nibbles in enumerate(reader.nibbles(step, group)):
                    layout.codes.locate(target, block, 2 * place + plane).store(nibbles)


@Kernel
def contract(
    target: Target, format: BlockFormat, *, begin: Value, end: Value, count: Value, compact: Pointer, expanded: Pointer
) -> None:
    source, layout = block_layout(format, "expanded"), block_layout(format, "compact")
    reader = Reader(target, source, _as_one_column(target, source, expanded, count), Place(begin, 0))
    find = packed_blocks(target, layout, _as_one_column(target, layout, compact, count))
    levels = [Array(target.vector(U8), format.block // GROUP) for _ in range(2)]
    signs = [Array(target.vector(U16), layout.steps) for _ in layout.signs]
    for number in loop(begin, end):
        reader.open(Place(number, 0), Place(number, 0))
        for step in reader.steps():
            minus = [constant(target.vector(U16), 0)] * 2
            for group in range(layout.groups_in_step):
                for plane, nibbles in enumerate(reader.nibbles(step, group)):
                    levels[plane][step * layout.groups_in_step + group] = nibbles ^ target.mirror_masks(~nibbles, 3)
                    minus[plane] |= (~nibbles.view(U16) & 0x8888) >> 3 - group
            for words, stream, bits in zip(signs, layout.signs, minus, strict=False):
                if stream.width == 1:  # each half of the lane keeps the sign of its own half of the step
                    bits = bits >> constant(U16, [0, 2] * target.lanes)
                words[step] = bits & (1 << stream.width) - 1
        streams = [*layout.signs, layout.low_indices, layout.high_indices]
        found = zip(streams, [*signs, *_find(choose_lookup(target, layout), levels)], strict=True)
        contents = [(stream, [array[i] for i in range(len(stream.bits))]) for stream, array in found if stream]
        write_streams(target, find(number).vectors, contents + _scales(reader, layout))


def _find(lookup: Lookup, levels: list[Array]) -> list[Array]:
    """The low and the high bytes of the indices of the entries that have these levels."""
    target, codebook = lookup.target, lookup.codebook
    pairs = nibble_pairs(codebook) if lookup.entries is None else nibble_pairs(codebook)[lookup.entries]
    size = pairs.shape[2]
    shift = {1: 8, 2: 2}[size]  # puts the second vector's levels where the first has none
    first, second = np.ascontiguousarray(pairs).view(f"<u{size}")[..., 0].astype(int).T
    keys = first | second << shift
    assert len(set(keys)) == len(keys), "two entries have one key"
    by_key = np.zeros(keys.max() + 1, "<u2")
    by_key[keys] = np.arange(len(keys))

    found = [Array(target.vector(U8), len(codebook.indices) // 4) for _ in range(2)]
    for entry in loop(len(codebook.indices)):
        source = entry * size // 4 * target.width + entry * size % 4
        destination = entry // 4 * target.width + entry % 4
        for lane in range(target.lanes):
            low, high = ((plane.start + source + 4 * lane).load(U8 if size == 1 else U16).to(I64) for plane in levels)
            index = (table(by_key) + (low | high << shift) * 2).load(U16)
            for byte, array in enumerate(found):
                (array.start + destination + 4 * lane).store((index >> 8 * byte).to(U8))
    return found
