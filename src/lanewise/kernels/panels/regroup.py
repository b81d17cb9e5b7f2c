"""Between one block of `lanes` rows, as a file has them, and that block of a panel in the compact layout.

Both directions are the same two moves: every row's 32-bit words go to (or come from) that row's lane, and the bits of
each lane are permuted as the layout says.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import reduce
from operator import or_

import numpy as np

from lanewise.compiler import U8, U16, U32, Array, Index, Pointer, Target, Type, Value, loop
from lanewise.formats import Bits
from lanewise.kernels.panels.codebooks import choose_lookup
from lanewise.kernels.panels.layout import Layout


def move_bits(source: Callable[[int], Value], wanted: Bits) -> Iterator[Value]:
    """A word for each row of `wanted`, whose bit i is bit `wanted[row, i]` of the source's words; 0 where negative."""
    for positions in wanted.tolist():
        masks: dict[tuple[int, int], int] = defaultdict(int)  # bits that travel together take one shift
        for bit, position in enumerate(positions):
            if position >= 0:
                masks[position // 32, bit - position % 32] |= 1 << bit
        words = {word: source(word) for word in dict(masks.keys())}
        moved = ((words[word] << up if up > 0 else words[word] >> -up) & mask for (word, up), mask in masks.items())
        yield reduce(or_, moved)


def _panel_bits(layout: Layout) -> Bits:
    """What each lane holds: the block's vectors, then a word for each float16."""
    halves = [np.pad(half.reshape(1, 16), [(0, 0), (0, 16)], constant_values=-1) for half in layout.format.halves]
    return np.vstack([*(stream.stored_bits for stream in layout.streams), *halves])


def _renumber(target: Target, layout: Layout, block: Pointer, *, to_file: bool) -> None:
    """Where the target numbers the codebook its own way, changes a block's indices to that way or from it."""
    if layout.has_indices and (entries := choose_lookup(target, layout).entries) is not None:
        table, stream = (entries if to_file else np.argsort(entries)).tolist(), layout.low_indices
        for vector in loop(len(stream.bits)):
            indices = stream.locate(target, block, 8 * vector)
            indices.store(target.look_up(table, [[indices.load(target.vector(U8))]])[0])


def _words(layout: Layout) -> list[tuple[int, Type]]:
    size = layout.format.block_bytes
    return [(word, U32 if 4 * word + 4 <= size else U16) for word in range(-(-size // 4))]


def regroup(target: Target, layout: Layout, row: Callable[[Index], Pointer], block: Pointer, halves: Pointer) -> None:
    """`row(lane)` is where that lane's row has the block."""
    words = Array(target.vector(U32), len(_words(layout)))
    for lane in loop(target.lanes):
        source, column = row(lane), words.start + 4 * lane
        for word, type in _words(layout):
            (column + word * target.width).store((source + 4 * word).load(type).to(U32))
    for index, vector in enumerate(move_bits(words.__getitem__, _panel_bits(layout))):
        if index < layout.vectors:
            (block + index * target.width).store(vector)
        else:
            (halves + (index - layout.vectors) * 2 * target.lanes).store(vector.to(U16))
    _renumber(target, layout, block, to_file=False)


def ungroup(
    target: Target, layout: Layout, row: Callable[[Index], Pointer], rows: Value, block: Pointer, halves: Pointer
) -> None:
    """The inverse of `regroup`, for the first `rows` lanes."""
    stored = Array(target.vector(U32), len(_panel_bits(layout)))
    for index in range(layout.vectors):
        stored[index] = (block + index * target.width).load(stored.type)
    for index in range(len(layout.format.halves)):
        stored[layout.vectors + index] = (halves + index * 2 * target.lanes).load(U16[target.lanes]).to(U32)
    _renumber(target, layout, stored.start, to_file=True)

    held = _panel_bits(layout).ravel()
    places = np.full(32 * len(_words(layout)), -1)
    places[held[held >= 0]] = np.flatnonzero(held >= 0)
    words = Array.of(list(move_bits(stored.__getitem__, places.reshape(-1, 32))))
    for lane in loop(rows):
        destination, column = row(lane), words.start + 4 * lane
        for word, type in _words(layout):
            (destination + 4 * word).store((column + word * target.width).load(type))
