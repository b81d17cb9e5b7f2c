"""Chooses what to load from a file's block, so that few shifts and masks are left to give a layout's words."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from math import inf
from typing import NamedTuple

import numpy as np

from lanewise.compiler import Pointer, Value
from lanewise.formats import Bits
from lanewise.kernels.panels.layout import BlockLayout
from lanewise.kernels.panels.transpose import RUN, four_words

Word = tuple[int, ...]  # four of a block's bytes


class Source(NamedTuple):
    """Where a bit is found."""

    word: Word
    bit: int


class Chunk(NamedTuple):
    """Sixteen bytes of every row, from which one shuffle makes up to four words."""

    last_start: int  # any later would pass the end of the block
    words: tuple[Word, ...] = ()

    @property
    def start(self) -> int:
        return min(self.last_start, *chain(*self.words))

    @property
    def _unshuffled(self) -> list[Word]:
        return [tuple(range(first, first + 4)) for first in range(self.start, self.start + RUN, 4)]

    @property
    def shuffles(self) -> bool:
        return not set(self.words) <= set(self._unshuffled)

    @property
    def cost(self) -> int:
        """In instructions, roughly."""
        return 14 + 4 * self.shuffles + 2 * len(self.words)

    def has_room_for(self, word: Word) -> bool:
        all_bytes = [*chain(word, *self.words)]
        return len(self.words) < 4 and max(all_bytes) - min(all_bytes) < RUN

    def load(self, rows: Sequence[Pointer]) -> dict[Word, Value]:
        """Each word, with a row in each lane."""
        words = (self.words * 4)[:4] if self.shuffles else self._unshuffled  # spare places repeat the words
        vectors = four_words([row + self.start for row in rows], [byte - self.start for byte in chain(*words)])
        return {word: vectors[words.index(word)] for word in self.words}


def _evenly_spaced(bits: Iterable[int], first: int, spacing: int, block_bytes: int) -> Iterator[Source]:
    """Words of bytes that lie `spacing` apart, where the block is cut up from byte `first` on, and back from it."""
    span = 4 * spacing
    for byte, bit in (divmod(position, 8) for position in bits):
        start = min(max(byte - (byte - first) % span, 0), block_bytes - span)
        index, offset = divmod(byte - start, spacing)
        yield Source(tuple(range(start + offset, start + span, spacing)), 8 * index + bit)


def _where_they_go(bits: Sequence[int], places: Sequence[int]) -> Iterator[Source]:
    """Words in which each byte is already where its bits are wanted.

    A wanted byte may have bits of several. Then one word has the first for each of four bytes, the next the second,
    and so on. Where a byte has no more, a neighbour's stands in.
    """
    givers: dict[int, dict[int, None]] = defaultdict(dict)  # to each wanted byte, in order
    for bit, place in zip(bits, places, strict=True):
        givers[place // 8][bit // 8] = None

    @cache
    def word(wanted: int, giver: int) -> Word:
        turn = [*givers[wanted]].index(giver)
        four = [[*givers[wanted - wanted % 4 + k]] for k in range(4)]
        stand_in = next(own[turn] for own in four if turn < len(own))
        return tuple(own[turn] if turn < len(own) else stand_in for own in four)

    for bit, place in zip(bits, places, strict=True):
        yield Source(word(place // 8, bit // 8), place % 32 // 8 * 8 + bit % 8)


def _with_words(chunks: list[Chunk], sources: Iterable[Source], empty: Chunk) -> list[Chunk]:
    """Each new word joins the first chunk that has room for it."""
    chunks, present = [*chunks], {word for chunk in chunks for word in chunk.words}
    for word in dict.fromkeys(word for word, _ in sources if word not in present):
        index = next((i for i, chunk in enumerate(chunks) if chunk.has_room_for(word)), len(chunks))
        if index == len(chunks):
            chunks.append(empty)
        chunks[index] = chunks[index]._replace(words=(*chunks[index].words, word))
    return chunks


@cache
def choose_chunks(layout: BlockLayout) -> tuple[list[tuple[Chunk, Word]], Bits]:
    """The words to load, and the layout's `lane_bits` as positions in them. Each stream takes what costs it least."""
    held, size = layout.lane_bits.ravel(), layout.format.block_bytes
    chunks, empty, found = list[Chunk](), Chunk(size - RUN), dict[int, Source]()
    aside = np.arange(32 * layout.vectors, len(held))
    for everywhere in (*(stream.places.ravel() for stream in layout.streams), aside):
        if not (places := sorted(everywhere[held[everywhere] >= 0].tolist())):
            continue
        bits = held[places].tolist()

        def cost(option: list[Source]) -> float:
            if not all(map(empty.has_room_for, {word for word, _ in option})):
                return inf
            moves = {(place // 32, word, place - bit) for place, (word, bit) in zip(places, option, strict=True)}
            return 3 * len(moves) + sum(chunk.cost for chunk in _with_words(chunks, option, empty))

        first = min(bits) // 8
        phases = sorted({first % 4, *(chunk.start % 4 for chunk in chunks)})
        options = [_evenly_spaced(bits, phase, 1, size) for phase in phases]
        options += _evenly_spaced(bits, first, 4, size), _where_they_go(bits, places)
        best = min(map(list, options), key=cost)
        chunks = _with_words(chunks, best, empty)
        found.update(zip(places, best, strict=True))

    words = [(chunk, word) for chunk in chunks for word in chunk.words]
    numbers = {word: number for number, (_, word) in enumerate(words)}
    held[[*found]] = [32 * numbers[word] + bit for word, bit in found.values()]
    return words, held.reshape(-1, 32)
