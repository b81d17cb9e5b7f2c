"""From a codebook format's compact layout to its expanded one, and back. An item is a block of a panel."""

import numpy as np

from lanewise.compiler import I64, U8, U16, Array, Kernel, Pointer, Target, Value, constant, loop, table
from lanewise.formats import BLOCK, Format
from lanewise.kernels.panels.codebooks import Lookup, choose_lookup, nibble_pairs
from lanewise.kernels.panels.layout import GROUP, GROUPS_IN_STEP, STEPS, Layout, find_layout
from lanewise.kernels.panels.reader import Reader


def _copy_integers(target: Target, source: Layout, block: Pointer, destination: Layout, other: Pointer) -> None:
    destination.integers.write_all(target, other, source.integers.read_all(target, block))


@Kernel
def expand(target: Target, format: Format, *, begin: Value, end: Value, compact: Pointer, expanded: Pointer) -> None:
    source, layout = find_layout(format, "compact"), find_layout(format, "expanded")
    reader = Reader(target, source, compact, compact, begin, end)
    for index in loop(begin, end):
        reader.advance()
        block = expanded + index * layout.block_size(target)
        _copy_integers(target, source, reader.block, layout, block)
        for step in loop(STEPS):
            codes = layout.codes.locate(target, block, 0) + step * (2 * GROUPS_IN_STEP * target.width)
            for group in range(GROUPS_IN_STEP):
                for plane, nibbles in enumerate(reader.nibbles(step, group)):
                    (codes + (2 * group + plane) * target.width).store(nibbles)


@Kernel
def contract(target: Target, format: Format, *, begin: Value, end: Value, compact: Pointer, expanded: Pointer) -> None:
    source, layout = find_layout(format, "expanded"), find_layout(format, "compact")
    reader = Reader(target, source, expanded, expanded, begin, end)
    levels = [Array(target.vector(U8), BLOCK // GROUP) for _ in range(2)]
    signs = [Array(target.vector(U16), STEPS) for _ in range(2)]
    for index in loop(begin, end):
        reader.advance()
        block = compact + index * layout.block_size(target)
        _copy_integers(target, source, reader.block, layout, block)
        for step in loop(STEPS):
            minus = [constant(target.vector(U16), 0)] * 2
            for group in range(GROUPS_IN_STEP):
                for plane, nibbles in enumerate(reader.nibbles(step, group)):
                    levels[plane][step * GROUPS_IN_STEP + group] = nibbles ^ target.mirror_masks(~nibbles, 3)
                    minus[plane] |= (~nibbles.view(U16) & 0x8888) >> 3 - group
            for plane, stream in enumerate(layout.signs):
                signs[plane][step] = minus[plane] & (1 << stream.bits.shape[2]) - 1
        for stream, words in zip(layout.signs, signs, strict=True):
            stream.write_all(target, block, [words[step] for step in range(STEPS)])
        indices = _find(choose_lookup(target, layout), levels)
        for part, found in zip((layout.low_indices, layout.high_indices), indices, strict=True):
            if part:
                part.write_all(target, block, [found[vector] for vector in range(len(part.bits))])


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
