"""Where a reader finds a block: in packed panels, or in a file's own rows, which it regroups as it goes."""

from typing import NamedTuple

from lanewise.compiler import CACHE_LINE, I64, Index, Pointer, Target, Value, Variable, constant, scratch
from lanewise.kernels.panels.layout import BlockLayout, Layout
from lanewise.kernels.panels.regroup import regroup

TAIL_ROWS = (
    CACHE_LINE  # where a mapped matrix's `aside` has its last, partial panel; before that, the count of the others
)


class Operand(NamedTuple):
    """A matrix, as kernels are given it."""

    body: Pointer
    aside: Pointer
    blocks: Value  # in a row


class Place(NamedTuple):
    panel: Index
    block: Index


class Block(NamedTuple):
    vectors: Pointer
    aside: Pointer


def mapped_rows(target: Target, layout: Layout, matrix: Operand, place: Place) -> list[Pointer]:
    """Where each lane's row has the block."""
    stride = matrix.blocks * layout.format.block_bytes
    in_body = matrix.body + place.panel * stride * target.lanes
    start = in_body.unless(matrix.aside.load(I64) <= place.panel, matrix.aside + TAIL_ROWS)
    return [start + lane * stride + place.block * layout.format.block_bytes for lane in range(target.lanes)]


class PackedSource:
    def __init__(self, target: Target, layout: BlockLayout, matrix: Operand) -> None:
        self.target, self.layout, self.matrix = target, layout, matrix

    def _find(self, place: Place) -> Block:
        number, matrix = place.panel * self.matrix.blocks + place.block, self.matrix
        sizes = self.layout.block_size(self.target), self.layout.aside_size(self.target)
        return Block(matrix.body + number * sizes[0], matrix.aside + number * sizes[1])

    def start(self, place: Place) -> Pointer:
        """The vectors of the first block to be read."""
        return self._find(place).vectors

    def open(self, place: Place, following: Place, ahead: Place | None) -> tuple[Block, Pointer]:
        """The block; and for a reader that looks ahead, the following one's vectors."""
        block, target, layout = self._find(place), self.target, self.layout
        distance = target.prefetch_distance // layout.block_size(target) * layout.aside_size(target) + CACHE_LINE
        wanted = self._find(ahead) if ahead else Block(block.vectors + target.prefetch_distance, block.aside + distance)
        if layout.aside:
            wanted.aside.prefetch()
        self._ahead = wanted.vectors
        return block, self._find(following).vectors

    def prefetch(self, step: Index) -> None:
        """Asks for a step's share of the memory that lies ahead."""
        share = self.layout.block_size(self.target) // self.layout.steps
        for offset in range(0, share, CACHE_LINE):
            (self._ahead + step * share + offset).prefetch()


class MappedSource(PackedSource):
    def __init__(self, target: Target, layout: BlockLayout, matrix: Operand) -> None:
        super().__init__(target, layout, matrix)
        self._size = layout.block_size(target) + CACHE_LINE * 2
        self._room, self._turn = scratch(2 * self._size), Variable(constant(I64, 0))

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
        self._ahead = self.matrix.body + number * (self.layout.format.block_bytes * self.target.lanes)
        if not self.layout.has_indices:
            block = self._regroup(place, self._slot(0))
            return block, block.vectors
        turn = self._turn.value
        self._turn.value = turn ^ 1
        return self._slot(turn), self._regroup(following, self._slot(turn ^ 1)).vectors
