"""Columns of several panels of a float format, packed or as a file has them.

Each function gives `read(start, length)`: a loop over those columns that gives each one's index from `start`, and its
weights by panel.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import product

from lanewise.compiler import CACHE_LINE, F32, Index, Target, Value, in_batches, loop, scratch, when
from lanewise.kernels.panels.floats import UNSIGNED, load_floats, widen
from lanewise.kernels.panels.layout import STEP, FloatLayout
from lanewise.kernels.panels.sources import Operand, Place, mapped_rows
from lanewise.kernels.panels.transpose import four_columns

ColumnLoop = Iterator[tuple[Index, Callable[[int], Value]]]
_PREFETCH_DISTANCE = 1024  # in each of the panels


def packed_columns(
    target: Target, layout: FloatLayout, matrix: Operand, panels: Sequence[Value]
) -> Callable[[Value, Value], ColumnLoop]:
    size = layout.block_size(target)
    bodies, run = [matrix.body + panel * matrix.blocks * size for panel in panels], max(2, CACHE_LINE // size)

    def read(start: Value, length: Value) -> ColumnLoop:
        for batch in in_batches(length, run):
            sources = [body + (start + batch[0]) * size for body in bodies]
            # With more than four streams, the CPU's own prefetcher does better left alone.
            wanted = run * size if len(batch) == run and len(panels) <= 4 else 0
            for source, line in product(sources, range(0, wanted, CACHE_LINE)):
                (source + (_PREFETCH_DISTANCE + line)).prefetch()
            for i, column in enumerate(batch):
                yield column, lambda panel: load_floats(target, layout.format.name, sources[panel] + i * size)

    return read


def mapped_columns(
    target: Target, layout: FloatLayout, matrix: Operand, panels: Sequence[Value]
) -> Callable[[Value, Value], ColumnLoop]:
    """Rows a power of two apart compete for one cache set, so each row's part is first copied out, whole."""
    size, together = layout.format.block_bytes, len(panels)
    bits, row_size, column_size = UNSIGNED[8 * size], STEP * size, together * layout.block_size(target)
    copies = scratch(STEP * column_size + 4 * size)
    # The next panels' rows lie end to end, so they can be fetched as one stream.
    ahead = matrix.body + (panels[0] + together) * matrix.blocks * layout.block_size(target)

    def read(start: Value, length: Value) -> ColumnLoop:
        for index, panel in enumerate(panels):
            first_row = mapped_rows(target, layout, matrix, Place(panel, start))[0]
            for lane in loop(target.lanes):
                row, copy = first_row + lane * matrix.blocks * size, copies + (index * target.lanes + lane) * row_size
                with when(length >= STEP):
                    copy.store(row.load(bits[STEP]))
                with when(length < STEP):
                    for offset in (column * size for column in loop(length)):
                        (copy + offset).store((row + offset).load(bits))

        for batch in in_batches(length, 4):
            for line in range(0, len(batch) * column_size, CACHE_LINE):
                (ahead + (start + batch[0]) * column_size + line).prefetch()

            @cache
            def load(panel: int) -> list[Value]:
                rows = [
                    copies + batch[0] * size + (panel * target.lanes + lane) * row_size for lane in range(target.lanes)
                ]
                return four_columns(rows, bits[4], lambda loaded: widen(target, layout.format.name, loaded))

            for i, column in enumerate(batch):
                yield column, lambda panel: load(panel)[i].view(F32)

    return read
