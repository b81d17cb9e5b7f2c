"""Chooses what to load from a file's block, so that few shifts and masks are left to give a layout's words."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from lanewise.compiler import Pointer, Value
from lanewise.formats import Bits
from lanewise.kernels.panels.layout import BlockLayout
from lanewise.kernels.panels.transpose import RUN, four_words

Word = tuple[int, ...]  # four of a block's bytes
Place = tuple[Word, int]  # a word, and a bit in it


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
        words = (self.words * 4)[:4] if self.shuffles else self._unshuffled
        vectors = four_words([row + self.start for row in rows], [byte - self.start for byte in chain(*words)])
        return dict(reversed([*zip(words, vectors, strict=True)]))


def _as_they_lie(bits: Iterable[int], phase: int, block_bytes: int) -> list[Place]:
    """Words of adjacent bytes, which start at `phase`."""
    starts = ((min(max(bit // 8 - (bit // 8 - phase) % 4, 0), block_bytes - 4), bit) for bit in bits)
    return [(tuple(range(start, start + 4)), bit - 8 * start) for start, bit in starts]


def _where_they_go(bits: Sequence[int], places: Sequence[int]) -> list[Place]:
    """Words in which each byte is already where its bits are wanted."""
    sources: dict[int, dict[int, None]] = defaultdict(dict)  # of each wanted byte
    for bit, place in zip(bits, places, strict=True):
        sources[place // 8][bit // 8] = None

    @cache
    def word(wanted: int, byte: int) -> Word:
        layer = [*sources[wanted]].index(byte)
        found = [[*sources[wanted // 4 * 4 + k]][layer : layer + 1] for k in range(4)]
        return tuple((own or next(filter(None, found)))[0] for own in found)

    return [
        (word(place // 8, bit // 8), place % 32 // 8 * 8 + bit % 8) for bit, place in zip(bits, places, strict=True)
    ]


def _with_words(chunks: list[Chunk], words: Iterable[Word], empty: Chunk) -> list[Chunk]:
    chunks, present = [*chunks], {word for chunk in chunks for word in chunk.words}
    for word in (word for word in dict.fromkeys(words) if word not in present):
        index = next((i for i, chunk in enumerate(chunks) if chunk.has_room_for(word)), len(chunks))
        chunks[index : index + 1] = [empty._replace(words=(*[*chunks, empty][index].words, word))]
    return chunks


@cache
def choose_chunks(layout: BlockLayout) -> tuple[list[tuple[Chunk, Word]], Bits]:
    """The words to load, and the layout's `lane_bits` as positions in them. Each stream takes what costs it least."""
    held, size = layout.lane_bits.ravel(), layout.format.block_bytes
    chunks, empty, found = list[Chunk](), Chunk(size - RUN), dict[int, Place]()
    aside = np.arange(32 * layout.vectors, len(held))
    for everywhere in (*(stream.places.ravel() for stream in layout.streams), aside):
        if not (places := sorted(everywhere[held[everywhere] >= 0].tolist())):
            continue
        bits = held[places].tolist()

        def cost(option: list[Place]) -> int:
            moves = {(place // 32, word, place - bit) for place, (word, bit) in zip(places, option, strict=True)}
            return 3 * len(moves) + sum(chunk.cost for chunk in _with_words(chunks, dict(option), empty))

        phases = {min(bits) // 8 % 4, *(chunk.start % 4 for chunk in chunks)}
        options = [*(_as_they_lie(bits, phase, size) for phase in sorted(phases)), _where_they_go(bits, places)]
        best = min((option for option in options if all(map(empty.has_room_for, dict(option)))), key=cost)
        chunks = _with_words(chunks, dict(best), empty)
        found.update(zip(places, best, strict=True))

    words = [(chunk, word) for chunk in chunks for word in chunk.words]
    numbers = {word: number for number, (_, word) in enumerate(words)}
    held[[*found]] = [32 * numbers[word] + bit for word, bit in found.values()]
    return words, held.reshape(-1, 32)
