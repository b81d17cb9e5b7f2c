"""Between one block of `lanes` rows, as a file has them, and that block of a panel in the compact layout.

Both directions are the same two moves: every row's 32-bit words go to (or come from) that row's lane, and the bits of
each lane are permuted as the layout says. Going in, `chunks.py` chooses words that leave little to permute.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from operator import or_

import numpy as np

from lanewise.compiler import U8, U32, Array, Index, Pointer, Target, Value, loop, new_block
from lanewise.formats import Bits
from lanewise.kernels.panels.chunks import choose_chunks
from lanewise.kernels.panels.codebooks import choose_lookup
from lanewise.kernels.panels.encoding import stored_offset
from lanewise.kernels.panels.floats import UNSIGNED
from lanewise.kernels.panels.layout import BlockLayout


def shifted(word: Value, up: int) -> Value:
    return word << up if up > 0 else word >> -up


def move_bits(source: Callable[[int], Value], wanted: Bits) -> Value:
    """A word whose bit i is bit `wanted[i]` of the source's words, or 0 where that is negative."""
    masks: dict[tuple[int, int], int] = defaultdict(int)  # bits that travel together take one shift
    for bit, position in enumerate(wanted.tolist()):
        if position >= 0:
            masks[position // 32, bit - position % 32] |= 1 << bit
    words = {word: source(word) for word in dict(masks.keys())}
    return reduce(or_, (shifted(words[word], up) & mask for (word, up), mask in masks.items()))


def _renumber(target: Target, layout: BlockLayout, block: Pointer, *, to_file: bool) -> None:
    """Where the target numbers codes or entries its own way, changes a block to that way or from it."""
    if offset := stored_offset(target, layout):
        for index in range(len(layout.codes.bits)):
            codes = layout.codes.locate(target, block, index)
            codes.store(codes.load(target.vector(U8)) + (-offset if to_file else offset) % 256)
    if layout.has_indices and (entries := choose_lookup(target, layout).entries) is not None:
        table, stream = (entries if to_file else np.argsort(entries)).tolist(), layout.low_indices
        for vector in loop(len(stream.bits)):
            indices = stream.locate(target, block, vector)
            indices.store(target.look_up(table, [[indices.load(target.vector(U8))]])[0])


def _aside_places(target: Target, layout: BlockLayout, aside: Pointer) -> Iterator[tuple[Pointer, int]]:
    for number in layout.aside:
        yield aside, len(number)
        aside += len(number) // 8 * target.lanes


def word_mover(
    target: Target, layout: BlockLayout, rows: Sequence[Pointer], block: Pointer, aside: Pointer
) -> Callable[[int], None]:
    """Gives a function that writes one of the layout's `lane_bits`. `rows` has where each lane's row has the block."""
    (words, wanted), places = choose_chunks(layout), [*_aside_places(target, layout, aside)]
    load = cache(lambda chunk: chunk.load(rows))

    def move(index: int) -> None:
        word = move_bits(lambda number: load(words[number][0])[words[number][1]], wanted[index])
        if index < layout.vectors:
            (block + index * target.width).store(word)
        else:
            place, bits = places[index - layout.vectors]
            place.store(word.to(UNSIGNED[bits]))

    return move


def regroup(target: Target, layout: BlockLayout, rows: Sequence[Pointer], block: Pointer, aside: Pointer) -> None:
    move = word_mover(target, layout, rows, block, aside)
    for index in range(layout.vectors + len(layout.aside)):
        move(index)
        if layout.has_indices and not layout.mapped:  # signs move a bit at a time, which is a lot of code
            new_block()
    _renumber(target, layout, block, to_file=False)


def ungroup(
    target: Target, layout: BlockLayout, row: Callable[[Index], Pointer], rows: Value, block: Pointer, aside: Pointer
) -> None:
    """The inverse of `regroup`, for the first `rows` lanes."""
    vectors = [(block + index * target.width).load(target.vector(U32)) for index in range(layout.vectors)]
    floats = [place.load(UNSIGNED[bits][target.lanes]).to(U32) for place, bits in _aside_places(target, layout, aside)]
    stored = Array.of(vectors + floats)
    _renumber(target, layout, stored.start, to_file=True)

    write_rows(target, stored.__getitem__, layout.lane_bits, row, rows)


def write_rows(
    target: Target, source: Callable[[int], Value], held: Bits, row: Callable[[Index], Pointer], rows: Value
) -> None:
    """Writes a block of the format for each of the first `rows` lanes. `held` says which of its bits each word has."""
    size, flat = int(np.count_nonzero(held >= 0)) // 8, held.ravel()
    places = np.full(-(-size // 4) * 32, -1)
    places[flat[flat >= 0]] = np.flatnonzero(flat >= 0)
    words = Array(target.vector(U32), len(places) // 32)
    for index, wanted in enumerate(places.reshape(-1, 32)):
        words[index] = move_bits(source, wanted)
    for lane in loop(rows):
        destination, column = row(lane), words.start + 4 * lane
        for offset in range(0, size, 4):
            (destination + offset).store((column + offset * target.lanes).load(U8[min(4, size - offset)]))
