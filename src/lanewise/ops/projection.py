"""Records products of activations and matrices: for each tile of tokens, prepare the activations, then multiply."""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from math import prod
from typing import NamedTuple

from lanewise.kernels.gated import gated_product
from lanewise.kernels.side_by_side import side_by_side
from lanewise.ops.panels import Panels
from lanewise.ops.precisions import Precision
from lanewise.runtime import Argument, Input, Recording, Step


class Factor(NamedTuple):
    w: Panels
    precision: Precision
    scale: float = 1.0  # of its results


class _Tile(NamedTuple):
    first: int
    tokens: int
    products: list[tuple[Argument, ...]]  # a `Product` for each factor
    work: int  # of one panel from each factor
    together: int


def _count_tiles(factors: Sequence[Factor], tokens: int) -> int:
    return -(-tokens // min(factor.precision.tile for factor in factors))


def _tiles(recording: Recording, factors: Sequence[Factor], x: Input, tokens: int) -> Iterator[_Tile]:
    """Records the preparation of each tile's activations, and leaves the multiplying to the caller."""
    w, count = factors[0].w, _count_tiles(factors, tokens)
    with recording.temporary():
        precisions = dict.fromkeys(factor.precision for factor in factors)
        records = {each: recording.room(each.size(w.cols, min(tokens, each.tile))) for each in precisions}
        for first, stop in pairwise(tokens * i // max(count, 1) for i in range(count + 1)):
            length = stop - first
            for precision, place in records.items():
                recording.add(precision.prepare(w, x.plus(first * 4 * w.cols), length, place))
            yield _Tile(
                first,
                length,
                [(p.multiplier(m, length), m.body, m.aside, m.blocks, scale, records[p]) for m, p, scale in factors],
                sum(m.panel_size * (length * p.records_in_token + 1) for m, p, _ in factors),
                max(precision.panels_together for precision in precisions),
            )


def record_projection(
    recording: Recording,
    factors: Sequence[Factor],
    x: Input,
    tokens: int,
    out: Input,
    rows: range,
    activation: str = "silu",
) -> None:
    """These rows of one matrix's product, or of a gate's and an up's."""
    w = factors[0].w
    for tile in _tiles(recording, factors, x, tokens):
        output = tile.tokens, out.plus(tile.first * 4 * len(rows)), 4 * len(rows), rows.start, len(rows)
        arguments: tuple[Argument, ...]
        if len(factors) == 1:
            kernel, arguments = tile.products[0][0], (*tile.products[0][1:], *output)
            assert isinstance(kernel, int)
        else:
            kernel, arguments = gated_product.address(w.target, activation), (*output, *chain(*tile.products))
        recording.add(Step(kernel, *w.covering(rows), tile.work, arguments, tile.together))


def record_side_by_side(recording: Recording, factors: Sequence[Factor], x: Input, tokens: int, out: Input) -> None:
    """Each token's results from up to three matrices, end to end. It is one step, so threads share it better."""
    kernel, stride = side_by_side.address(factors[0].w.target), 4 * sum(factor.w.rows for factor in factors)
    for tile in _tiles(recording, factors, x, tokens):
        described = ((*product, factor.w.rows) for product, factor in zip(tile.products, factors, strict=True))
        arguments = tile.tokens, out.plus(tile.first * stride), stride, len(factors), *chain(*described)
        panels = sum(factor.w.count for factor in factors)
        recording.add(Step(kernel, 0, panels, tile.work // len(factors), arguments, tile.together))


class Projection:
    """The plan for one shape of `linear` or `swiglu`. Its inputs are `x` and the output."""

    def __init__(self, factors: Sequence[Factor], x_shape: tuple[int, ...], rows: range) -> None:
        recording, tokens = Recording(), prod(x_shape[:-1]) if rows else 0
        record_projection(recording, factors, Input(0), tokens, Input(1), rows)
        self.plan, self.shape = recording.plan(inputs=2), (*x_shape[:-1], len(rows))
        # A tile's input is all read before its output is written, so only several tiles can be hurt by an overlap.
        self.allows_overlap = _count_tiles(factors, tokens) <= 1
