"""Where a reader finds a block: in packed panels, or in a file's own rows, which it regroups as it goes."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from lanewise.compiler import CACHE_LINE, I64, Index, Pointer, Target, Value, Variable, constant, loop, scratch
from lanewise.kernels.panels.layout import GROUP, BlockLayout, FloatLayout, Layout
from lanewise.kernels.panels.regroup import regroup, word_mover

TAIL_ROWS = CACHE_LINE


class Operand(NamedTuple):
    """A matrix, as kernels are given it.

    Packed, `body` has the vectors of its blocks, and `aside` follows at once with their float scales. Mapped, `body`
    is the file's rows, and `aside` has the count of whole panels and, from TAIL_ROWS on, a padded copy of the last.
    """

    body: Pointer
    aside: Pointer
    blocks: Value  # in a row


class Place(NamedTuple):
    panel: Index
    block: Index
    offset: Value | None = None  # from the body to its vectors, or to its first row if mapped, where that is known


class Block(NamedTuple):
    vectors: Pointer
    aside: Pointer


def mapped_rows(target: Target, layout: Layout, matrix: Operand, place: Place) -> list[Pointer]:
    """Where each lane's row has the block."""
    stride = matrix.blocks * layout.format.block_bytes
    if place.offset is None:
        in_body = matrix.body + place.panel * stride * target.lanes
        start = in_body.unless(matrix.aside.load(I64) <= place.panel, matrix.aside + TAIL_ROWS)
        start += place.block * layout.format.block_bytes
    else:
        start = (matrix.body + place.offset).opaque()
    return [start + lane * stride for lane in range(target.lanes)]


def packed_blocks(target: Target, layout: Layout, matrix: Operand) -> Callable[[Index], Block]:
    """Finds a block by its number, counted through all the panels.

    The even blocks lie before the odd ones, since a core reads two streams from RAM faster than one. Floats stay in
    order: their kernel reads several panels at once.
    """
    size, aside_size = layout.block_size(target), layout.aside_size(target)
    if isinstance(layout, FloatLayout):
        return lambda number: Block(matrix.body + number * size, matrix.aside)
    odd_ones = (matrix.body.distance_to(matrix.aside) // size + 1) // 2 * size
    return lambda number: Block(
        matrix.body + (number // 2 * size + number % 2 * odd_ones), matrix.aside + number * aside_size
    )


class PackedSource:
    def __init__(self, target: Target, layout: BlockLayout, matrix: Operand) -> None:
        self.target, self.layout, self.matrix = target, layout, matrix
        self._numbered, self._stride = packed_blocks(target, layout, matrix), layout.block_size(target)

    def _find(self, place: Place) -> Block:
        block = self._numbered(place.panel * self.matrix.blocks + place.block)
        return block if place.offset is None else block._replace(vectors=self.matrix.body + place.offset)

    def walk(self, start: Place, stop: Value) -> Iterator[Place]:
        """A loop over a panel's blocks. Two offsets take turns, which costs less than working each one out."""
        firsts = (self._find(Place(start.panel, start.block + i)).vectors for i in range(2))
        this, other = (Variable(self.matrix.body.distance_to(first)) for first in firsts)
        for block in loop(start.block, stop):
            offset = this.value
            this.value, other.value = other.value, offset + self._stride
            yield Place(start.panel, block, offset)

    def start(self, place: Place) -> Pointer:
        """The vectors of the first block to be read."""
        return self._find(place).vectors

    def open(self, place: Place, following: Place, ahead: Place | None) -> tuple[Block, Pointer]:
        """The block; and for a reader that looks ahead, the following one's vectors."""
        block, target, layout = self._find(place), self.target, self.layout
        distance = target.schedule.prefetch_distance
        distance_aside = 2 * distance // layout.block_size(target) * layout.aside_size(target) + CACHE_LINE
        wanted = self._find(ahead) if ahead else Block(block.vectors + distance, block.aside + distance_aside)
        if layout.aside:
            wanted.aside.prefetch()
        self._ahead = wanted.vectors
        return block, self._find(following).vectors

    def require(self, step: Index, group: int) -> None:
        """The open block's codes are about to be read, as far as this group's."""

    def prefetch(self, step: Index) -> None:
        """Asks for a step's share of the memory that lies ahead."""
        share = self._stride // self.layout.steps
        for offset in range(0, share, CACHE_LINE):
            (self._ahead + step * share + offset).prefetch()


class MappedSource(PackedSource):
    def __init__(self, target: Target, layout: BlockLayout, matrix: Operand) -> None:
        super().__init__(target, layout, matrix)
        self._size, self._stride = layout.block_size(target) + CACHE_LINE * 2, layout.format.block_bytes * target.lanes
        self._room, self._turn = scratch(2 * self._size), Variable(constant(I64, 0))

    def walk(self, start: Place, stop: Value) -> Iterator[Place]:
        first = self.matrix.body.distance_to(mapped_rows(self.target, self.layout, self.matrix, start)[0])
        for block in loop(start.block, stop):
            yield Place(start.panel, block, first + (block - start.block) * self.layout.format.block_bytes)

    def _slot(self, turn: Index) -> Block:
        return Block(
            self._room + turn * self._size, self._room + turn * self._size + self.layout.block_size(self.target)
        )

    def _regroup(self, place: Place, slot: Block) -> Block:
        regroup(self.target, self.layout, mapped_rows(self.target, self.layout, self.matrix, place), *slot)
        return slot

    def start(self, place: Place) -> Pointer:
        return self._regroup(place, self._slot(0)).vectors

    def open(self, place: Place, following: Place, ahead: Place | None) -> tuple[Block, Pointer]:
        # A panel's rows lie end to end, so the next panel can be fetched as one stream.
        number = (place.panel + 1) * self.matrix.blocks + place.block
        self._ahead = self.matrix.body + number * self._stride
        if not self.layout.has_indices:
            block = self._regroup(place, self._slot(0))
            return block, block.vectors
        turn = self._turn.value
        self._turn.value = turn ^ 1
        return self._slot(turn), self._regroup(following, self._slot(turn ^ 1)).vectors


class JustInTimeSource(MappedSource):
    """Regroups codes as they are needed, so that they stay in registers. The block's steps must be unrolled."""

    def _regroup(self, place: Place, slot: Block) -> Block:
        layout = self.layout
        self._move = cache(word_mover(self.target, layout, mapped_rows(self.target, layout, self.matrix, place), *slot))
        for word in range(layout.codes.bits.size // 32, layout.vectors):  # the streams that follow the codes
            self._move(word)
        self.require(0, 1)  # the floats are used last, so the first two groups' codes go before them
        for word in range(layout.vectors, layout.vectors + len(layout.aside)):
            self._move(word)
        return slot

    def require(self, step: Index, group: int) -> None:
        assert isinstance(step, int)
        bits = (step * self.layout.groups_in_step + group + 1) * GROUP * self.layout.codes.width
        for word in range(-(-bits // 32)):
            self._move(word)
