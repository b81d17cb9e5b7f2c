"""Between one block of `lanes` rows, as a file has them, and that block of a panel in the compact layout.

Both directions are the same two moves: every row's 32-bit words go to (or come from) that row's lane, and the bits of
each lane are permuted as the layout says.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from lanewise.compiler import U8, U32, Array, Index, Pointer, Target, Value, loop, new_block
from lanewise.formats import Bits
from lanewise.kernels.panels.codebooks import choose_lookup
from lanewise.kernels.panels.floats import UNSIGNED
from lanewise.kernels.panels.layout import BlockLayout, lane_order
from lanewise.kernels.panels.transpose import four_columns

_CHUNK = 16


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


class _Chunk(NamedTuple):
    """Sixteen bytes of every row, loaded as four words of its lane: as they are, or in lane order."""

    start: int
    reordered: bool

    def load(self, rows: Sequence[Pointer]) -> list[Value]:
        def reorder(vector: Value) -> Value:
            return (
                vector.shuffle(lane_order(np.arange(vector.type.length)).ravel().tolist()) if self.reordered else vector
            )

        return four_columns([row + self.start for row in rows], U8[_CHUNK], reorder)


@cache
def _choose_chunks(layout: BlockLayout) -> tuple[list[_Chunk], Bits]:
    """The chunks to load, and the layout's bits as positions in them. Each stream takes those that cost it least."""
    held, chunks = layout.lane_bits.ravel(), list[_Chunk]()
    wanted = held.copy()
    aside = np.arange(32 * layout.vectors, len(held))
    for everywhere in (*(stream.places.ravel() for stream in layout.streams), aside):
        if not len(places := everywhere[held[everywhere] >= 0]):
            continue
        byte, bit = np.divmod(held[places], 8)

        def option(phase: int, reordered: bool) -> tuple[int, list[_Chunk], Bits]:
            starts = np.clip((byte - phase) // _CHUNK * _CHUNK + phase, 0, layout.format.block_bytes - _CHUNK)
            distinct, which = np.unique(starts, return_inverse=True)
            needed = [_Chunk(start, reordered) for start in distinct.tolist()]
            loaded = [*dict.fromkeys(chunks + needed)]
            within = (byte - starts) % 4 * 4 + (byte - starts) // 4 if reordered else byte - starts
            positions = (np.take([*map(loaded.index, needed)], which) * _CHUNK + within) * 8 + bit
            moves = len(np.unique((places // 32 * 4096 + positions // 32) * 64 + places % 32 - positions % 32))
            return 3 * moves + (12 + 4 * reordered) * (len(loaded) - len(chunks)), loaded, positions

        phases = {int(byte.min()) % _CHUNK, *(chunk.start % _CHUNK for chunk in chunks)}
        options = (option(phase, reordered) for phase in sorted(phases) for reordered in (False, True))
        _, chunks, wanted[places] = min(options, key=lambda found: found[0])
    return chunks, wanted.reshape(-1, 32)


def _renumber(target: Target, layout: BlockLayout, block: Pointer, *, to_file: bool) -> None:
    """Where the target numbers the codebook its own way, changes a block's indices to that way or from it."""
    if layout.has_indices and (entries := choose_lookup(target, layout).entries) is not None:
        table, stream = (entries if to_file else np.argsort(entries)).tolist(), layout.low_indices
        for vector in loop(len(stream.bits)):
            indices = stream.locate(target, block, vector)
            indices.store(target.look_up(table, [[indices.load(target.vector(U8))]])[0])


def _aside_places(target: Target, layout: BlockLayout, aside: Pointer) -> Iterator[tuple[Pointer, int]]:
    for number in layout.aside:
        yield aside, len(number)
        aside += len(number) // 8 * target.lanes


def regroup(target: Target, layout: BlockLayout, rows: Sequence[Pointer], block: Pointer, aside: Pointer) -> None:
    """`rows` has where each lane's row has the block."""
    chunks, wanted = _choose_chunks(layout)
    load = cache(lambda index: chunks[index].load(rows))
    words = move_bits(lambda word: load(word // 4)[word % 4], wanted)
    for index in range(layout.vectors):
        (block + index * target.width).store(next(words))
        if layout.has_indices and not layout.mapped:  # signs move a bit at a time, which is a lot of code
            new_block()
    for place, bits in _aside_places(target, layout, aside):
        place.store(next(words).to(UNSIGNED[bits]))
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
    for index, word in enumerate(move_bits(source, places.reshape(-1, 32))):
        words[index] = word
    for lane in loop(rows):
        destination, column = row(lane), words.start + 4 * lane
        for offset in range(0, size, 4):
            (destination + offset).store((column + offset * target.lanes).load(U8[min(4, size - offset)]))
