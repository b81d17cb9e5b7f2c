"""Which scales a format's search tries. Twice as many gain about 1%."""

from itertools import product
from typing import NamedTuple

import numpy as np

from lanewise.formats import BlockFormat, Codebook
from lanewise.kernels.quantize.grids import CodebookGrid, Grid, UnevenGrid

_FINE_GRID = 128  # values, among which a search finds too little to be worth its time
_GOLDEN = 0.618  # steps of this spread any number of points evenly

type Stretch = tuple[float, ...]  # the value that a sub-block's extent is scaled to; with an offset, then a shift


class Effort(NamedTuple):
    stretches: list[Stretch]  # to fit a real scale
    moves: list[tuple[int, ...]]  # the rungs from that to try, of the scale and of any offset
    rung: float  # of a float16, as a share of it


def effort_for(format: BlockFormat, grid: Grid, has_feedback: bool) -> Effort:
    top, rung = grid.values[-1], 0.5 / len(grid.values)
    if len(grid.values) > _FINE_GRID:
        return Effort([(top,)], _moves(format, 0), rung)
    if format.d.kind == "E8M0":
        return Effort([(top,)], _moves(format, 1), rung)
    reach = 1 if format.scales else 0
    if has_feedback:  # which moves the weights after their scale was fitted
        reach = 2 if isinstance(grid, CodebookGrid) else 3
    if isinstance(grid, CodebookGrid):
        return Effort(_for_codebook(grid.codebook), _moves(format, reach), rung)
    return Effort(_for_line(top) if format.dmin else _for_scale(format, grid), _moves(format, reach), rung)


def _moves(format: BlockFormat, reach: int) -> list[tuple[int, ...]]:
    """The shortest come first, so that they win a tie."""
    return list(product(sorted(range(-reach, reach + 1), key=abs), repeat=len(format.floats)))


def _for_codebook(codebook: Codebook) -> list[Stretch]:
    """A sub-block's peak is about twice its root mean square. Each try at a shifted codebook is two searches."""
    entries = np.array(codebook.plus)[codebook.levels]
    root_mean_square = float(np.sqrt(np.mean(entries**2)))
    return [(root_mean_square * ratio,) for ratio in ((1.8, 2.4) if codebook.minus else (1.65, 2.1, 2.55))]


def _for_line(top: int) -> list[Stretch]:
    spans = np.linspace(top - 0.8, top + 1.2, 10 if top < 16 else 28).tolist()  # a finer grid has more ways to fit
    return [(span, 0.8 * ((index * _GOLDEN + 0.5) % 1 - 0.5)) for index, span in enumerate(spans)]


def _for_scale(format: BlockFormat, grid: Grid) -> list[Stretch]:
    """The peak may take either end of the values. The longer the sub-block, the more it pays to clip the peak."""
    values = grid.values
    ends = [values[-2:]] if grid.is_symmetric else [values[1::-1], values[-2:]]
    clipping = 3 if format.block > 32 and not format.scales else 1
    count = 3 if isinstance(grid, UnevenGrid) else 5  # rounding to those takes three times as long
    return [
        (each,)
        for inner, end in ends
        for each in np.linspace(0.87 * end, end + clipping * (end - inner), count).tolist()
    ]
