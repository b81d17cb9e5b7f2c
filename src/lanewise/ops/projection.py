"""The plan for one shape of `linear` or `swiglu`: round the activations, then multiply, a tile of tokens at a time."""

from collections.abc import Iterator
from itertools import pairwise
from math import prod

from lanewise.kernels.multiply import MAX_TOKENS, multiply
from lanewise.kernels.quantize import RECORD_SIZE, quantize
from lanewise.kernels.swiglu import swiglu
from lanewise.ops.panels import Panels
from lanewise.runtime import WORKSPACE, Input, Plan, Step

X, OUT = range(2)  # the plan's inputs
_QUANTIZE_WORK = 4096  # for each block of each token


class Projection:
    def __init__(self, w: Panels, up: Panels | None, x_shape: tuple[int, ...], rows: range) -> None:
        if x_shape[-1:] != (w.cols,):
            raise ValueError(f"x has shape {x_shape}, but its last axis must match the matrix's {w.cols} columns")
        tokens = prod(x_shape[:-1]) if rows else 0
        tiles = -(-tokens // MAX_TOKENS)
        self.shape = (*x_shape[:-1], len(rows))
        # A tile's input is all read before its output is written, so only several tiles can be hurt by an overlap.
        self.allows_overlap = tiles <= 1
        edges = pairwise(tokens * i // max(tiles, 1) for i in range(tiles + 1))
        steps = (step for first, stop in edges for step in _tile(w, up, rows, first, stop - first))
        self.plan = Plan(steps, inputs=2, workspace=min(tokens, MAX_TOKENS) * w.blocks * RECORD_SIZE)


def _tile(w: Panels, up: Panels | None, rows: range, first: int, tokens: int) -> Iterator[Step]:
    x_stride, out_stride, records = 4 * w.cols, 4 * len(rows), Input(WORKSPACE)
    source, out = Input(X, first * x_stride), Input(OUT, first * out_stride)
    yield Step(quantize.address(w.target), 0, tokens * w.blocks, _QUANTIZE_WORK, (source, x_stride, tokens, records))

    def kernel(matrix: Panels) -> int:
        return multiply.address(w.target, matrix.layout, tokens if tokens <= w.target.unrolled_tokens else None)

    panels, work = w.covering(rows), w.panel_size * (tokens + 1)
    shared = w.blocks, records, tokens, out, out_stride, rows.start, len(rows)
    if up is None:
        yield Step(kernel(w), *panels, work, (w.body, w.halves, *shared))
    else:
        both = kernel(w), w.body, w.halves, kernel(up), up.body, up.halves
        yield Step(swiglu.address(w.target), *panels, 2 * work, (*both, *shared))
