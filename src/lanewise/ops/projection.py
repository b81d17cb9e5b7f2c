"""The plan for one shape of `linear` or `swiglu`: for each tile of tokens, prepare the activations, then multiply."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import prod

from lanewise.kernels.swiglu import swiglu
from lanewise.ops.panels import Panels
from lanewise.ops.precisions import Precision
from lanewise.runtime import WORKSPACE, Input, Plan, Step

X, OUT = range(2)  # the plan's inputs


class Projection:
    """`factors` has one matrix, or a gate and an up, each with its precision."""

    def __init__(self, factors: Sequence[tuple[Panels, Precision]], x_shape: tuple[int, ...], rows: range) -> None:
        self._factors, self._rows, cols = factors, rows, factors[0][0].cols
        tokens, tile = prod(x_shape[:-1]) if rows else 0, min(precision.tile for _, precision in factors)
        tiles = -(-tokens // tile)
        self.shape = (*x_shape[:-1], len(rows))
        # A tile's input is all read before its output is written, so only several tiles can be hurt by an overlap.
        self.allows_overlap = tiles <= 1

        self._records, workspace = dict[Precision, Input](), 0
        for precision in dict.fromkeys(precision for _, precision in factors):
            self._records[precision] = Input(WORKSPACE, workspace)
            workspace += -(-precision.size(cols, min(tokens, tile)) // 64) * 64
        edges = pairwise(tokens * i // max(tiles, 1) for i in range(tiles + 1))
        steps = [step for first, stop in edges for step in self._tile(first, stop - first)]
        self.plan = Plan(steps, inputs=2, workspace=workspace)
        del self._factors  # a matrix keeps its plans, which must not keep it or another alive

    def _tile(self, first: int, tokens: int) -> Iterator[Step]:
        (w, _), rows = self._factors[0], self._rows
        for precision, records in self._records.items():
            yield precision.prepare(w, Input(X, first * 4 * w.cols), tokens, records)
        products: list[tuple[int | Input, ...]] = [
            (precision.multiplier(matrix, tokens), matrix.body, matrix.aside, matrix.blocks, self._records[precision])
            for matrix, precision in self._factors
        ]
        kernel, *operands = (
            products[0] if len(products) == 1 else (swiglu.address(w.target), *products[0], *products[1])
        )
        assert isinstance(kernel, int)
        output = tokens, Input(OUT, first * 4 * len(rows)), 4 * len(rows), rows.start, len(rows)
        work = sum(matrix.panel_size * (tokens * precision.records_in_token + 1) for matrix, precision in self._factors)
        together = max(precision.panels_together for _, precision in self._factors)
        yield Step(kernel, *w.covering(rows), work, (*operands, *output), together)
