"""Columns of several panels of a float format, packed or as a file has them.

Each class has `read(start, length)`: a loop over those columns that gives each one's index from `start`, and its
weights by panel. Spans must be read in order, and all but the last must be whole.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product

from lanewise.compiler import CACHE_LINE, Index, Pointer, Target, Value, in_batches, loop, minimum, scratch, when
from lanewise.kernels.panels.floats import bits_of, load_floats
from lanewise.kernels.panels.layout import FloatLayout
from lanewise.kernels.panels.sources import Operand, Place, mapped_rows
from lanewise.kernels.panels.transpose import store_tile, tile_shape

ColumnLoop = Iterator[tuple[Index, Callable[[int], Value]]]
_PREFETCH_DISTANCE = 1024  # in each of the panels
_SKEW = 3 * CACHE_LINE  # between the leads of neighbouring tiles
_STREAMS = 4  # that are prefetched at once


class PackedColumns:
    def __init__(self, target: Target, layout: FloatLayout, matrix: Operand, panels: Sequence[Value]) -> None:
        self.target, self.kind, self.size = target, layout.format.name, layout.block_size(target)
        self.bodies = [matrix.body + panel * matrix.blocks * self.size for panel in panels]

    def read(self, start: Value, length: Value) -> ColumnLoop:
        size, run = self.size, max(2, CACHE_LINE // self.size)
        for batch in in_batches(length, run):
            sources = [body + (start + batch[0]) * size for body in self.bodies]
            # With more streams, the CPU's own prefetcher does better left alone.
            wanted = run * size if len(batch) == run and len(sources) <= _STREAMS else 0
            for source, line in product(sources, range(0, wanted, CACHE_LINE)):
                (source + (_PREFETCH_DISTANCE + line)).prefetch()
            for i, column in enumerate(batch):
                yield column, lambda panel: load_floats(self.target, self.kind, sources[panel] + i * size)


class MappedColumns:
    """Tiles are regrouped into a ring on the stack some way ahead of their use, while the chains of FMAs wait.

    Rows a power of two apart compete for one cache set, so every other tile's rows are read further ahead.
    """

    def __init__(self, target: Target, layout: FloatLayout, matrix: Operand, panels: Sequence[Value]) -> None:
        self.target, self.kind, self.cols = target, layout.format.name, matrix.blocks
        self.element, self.column_size = bits_of(layout.format.name), layout.block_size(target)
        self.first_rows = [mapped_rows(target, layout, matrix, Place(panel, 0))[0] for panel in panels]
        self.height, self.width = tile_shape(target, self.element)
        tiles = product(range(len(panels)), range(0, target.lanes, self.height))  # a panel and its first lane
        self.leads = {tile: self.width + i % 2 * _SKEW // self.element.size for i, tile in enumerate(tiles)}
        self.ring = 1 << max(self.leads.values()).bit_length()
        assert all(lead % self.width == 0 for lead in self.leads.values()), (
            "a tile would overwrite weights that are still unread"
        )
        self.rings = [scratch(self.ring * self.column_size) for _ in panels]

    def read(self, start: Value, length: Value) -> ColumnLoop:
        width, whole = self.width, length // self.width
        with when(whole > 0):
            with when(start.equals(0)):
                for tile, lead in self.leads.items():
                    for index in loop(lead // width):
                        self._regroup(*tile, index * width)
            for first in (index * width for index in loop(whole)):
                ahead = self._lines_ahead(start + first)
                for i in range(width):
                    for tile, lead in _share([*self.leads.items()], i, width):
                        self._regroup(*tile, start + first + lead)
                    for line in _share(ahead, i, width):
                        line.prefetch()
                    yield first + i, lambda panel: self._weights(panel, start + first, i)
        with when(whole * width < length):
            for column in loop(whole * width, length):
                for panel in range(len(self.rings)):
                    for lane in loop(self.target.lanes):
                        weight = self._in_file(panel, lane, start + column).load(self.element)
                        self._in_ring(panel, lane, start + column).store(weight)
                yield column, lambda panel: self._weights(panel, start + column, 0)

    def _in_file(self, panel: int, lane: Index, column: Value) -> Pointer:
        return self.first_rows[panel] + (lane * self.cols + column) * self.element.size

    def _in_ring(self, panel: int, lane: Index, column: Value) -> Pointer:
        return self.rings[panel] + column % self.ring * self.column_size + lane * self.element.size

    def _weights(self, panel: int, first: Value, offset: int) -> Value:
        return load_floats(self.target, self.kind, self._in_ring(panel, 0, first) + offset * self.column_size)

    def _regroup(self, panel: int, lane: int, column: Value) -> None:
        """Where a tile would pass the end of the rows, an earlier one stands in, and is never read."""
        row = self._in_file(panel, lane, minimum(column, self.cols - self.width)).opaque()
        rows = [row + i * self.element.size * self.cols for i in range(self.height)]
        store_tile(self.target, self.element, rows, self._in_ring(panel, lane, column))

    def _lines_ahead(self, column: Value) -> list[Pointer]:
        """These columns' share of the next panels. A panel's rows lie end to end, so it is fetched as a few streams."""
        count = len(self.first_rows)
        streams = max(1, _STREAMS // count)
        part = self.column_size // streams
        return [
            row + ((count * streams + stream) * self.cols + column) * part + line
            for line in range(0, self.width * part, CACHE_LINE)
            for stream in range(streams)
            for row in self.first_rows
        ]


def _share[T](work: list[T], turn: int, turns: int) -> list[T]:
    """What falls to this turn, if the work is spread evenly."""
    return work[-(-turn * len(work) // turns) : -(-(turn + 1) * len(work) // turns)]
