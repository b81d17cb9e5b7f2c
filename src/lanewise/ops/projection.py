"""Records products of activations and matrices: one step prepares the activations, and one multiplies."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

from lanewise.kernels import projection as kernels
from lanewise.kernels.epilogue import Epilogue
from lanewise.kernels.multiply import Product
from lanewise.ops.panels import Panels
from lanewise.ops.precisions import Precision
from lanewise.runtime import Argument, Count, Input, Recording, Step, derive, divide_up

_SHORT_TILE = 4  # tokens, where there are too few rows to go round the threads


class Factor(NamedTuple):
    w: Panels
    precision: Precision
    scale: float = 1.0  # of its results
    bias: int | Input = 0  # an address, with a vector to spare at its end
    bias_stride: int = 0  # where each token has its own


class Section(NamedTuple):
    """Some of the output's columns."""

    factors: Sequence[Factor]  # one matrix, or a gate and an up
    rows: range


class Residual(NamedTuple):
    """The output is `start + scale * result`."""

    start: Input
    scale: float


def record_projection(
    recording: Recording,
    sections: Sequence[Section],
    x: Input,
    tokens: Count,
    out: Input,
    activation: str | None = None,
    residual: Residual | None = None,
) -> None:
    """Each token's results from all the sections, end to end."""
    factors = [factor for section in sections for factor in section.factors]
    w, precisions = factors[0].w, dict.fromkeys(factor.precision for factor in factors)
    panels = [len(w.covering(section.rows)) for section in sections]
    group = min(max(each.panels_together for each in precisions), divide_up(sum(panels), recording.threads))
    groups = sum(divide_up(count, group) for count in panels)
    longest = min(each.tile for each in precisions)
    tiles = derive(_tiles, tokens, longest, divide_up(recording.threads, groups))
    length = derive(_tile_length, tokens, tiles)

    with recording.temporary():
        records = {each: record_preparation(recording, w, each, x, tokens, tiles) for each in precisions}
        words, column = list[Argument](), 0
        for own, rows in sections:
            words += kernels.Section.words(first_row=rows.start, rows=len(rows), column=column)
            for factor in own:
                words += _describe(factor, records[factor.precision], tokens, tiles)
            column += len(rows)
        call = kernels.project.bind(
            w.target,
            Epilogue(bool(factors[0].bias), activation, residual is not None, gated=len(sections[0].factors) == 2),
            group,
            recording.nodes,
            tokens=tokens,
            tiles=tiles,
            out=out,
            out_stride=4 * column,
            residual=residual.start if residual else 0,
            residual_scale=residual.scale if residual else 0,
            sections=len(sections),
            rest=words,
        )
        size = sum(count * each.w.panel_size for count, (own, _) in zip(panels, sections, strict=True) for each in own)
        records_in_tile = length * max(each.records_in_token for each in precisions)
        recording.add(Step(call, tiles * groups, (records_in_tile + 1) * (size // groups)))


def _tiles(tokens: int, longest: int, wanted: int) -> int:
    return max(divide_up(tokens, longest), min(divide_up(tokens, _SHORT_TILE), wanted))


def _tile_length(tokens: int, tiles: int) -> int:
    return tokens // max(tiles, 1)


def record_preparation(
    recording: Recording, w: Panels, precision: Precision, x: Input, tokens: Count, tiles: Count
) -> Input:
    blocks, token_size = precision.blocks(w.cols), precision.token_size(w.cols)
    records = recording.room(tokens * token_size)
    call = kernels.prepare.bind(
        w.target,
        preparer=precision.preparer(w),
        planes=precision.records_in_token,
        x=x,
        cols=w.cols,
        blocks=blocks,
        tokens=tokens,
        tiles=tiles,
        records=records,
        token_size=token_size,
    )
    recording.add(Step(call, tokens * blocks, precision.work))
    return records


def _describe(factor: Factor, records: Input, tokens: Count, tiles: Count) -> list[Argument]:
    w, precision = factor.w, factor.precision
    # Several tiles may differ in length, so they take the kernel for any count.
    count = derive(_if_one_tile, tokens, tiles, precision.tile)
    kernel = derive(Precision.multiplier, precision, w.target, w.layout, count)
    return [
        *kernels.Factor.words(
            bias=factor.bias, bias_stride=factor.bias_stride, token_size=precision.token_size(w.cols)
        ),
        *Product.words(kernel=kernel, body=w.body, aside=w.aside, blocks=w.blocks, scale=factor.scale, records=records),
    ]


def _if_one_tile(tokens: int, tiles: int, otherwise: int) -> int:
    return tokens if tiles <= 1 else otherwise


class Projection:
    """The plan for one shape of `linear` or `swiglu`. Its inputs are `x` and the output."""

    def __init__(self, factors: Sequence[Factor], x_shape: tuple[int, ...], rows: range) -> None:
        recording, tokens = Recording(), prod(x_shape[:-1]) if rows else 0
        sections, activation = [Section(factors, rows)], "silu" if len(factors) == 2 else None
        # A tile at a time, so that its records stay in cache.
        tiles = divide_up(tokens, min(factor.precision.tile for factor in factors))
        for first, stop in pairwise(tokens * i // max(tiles, 1) for i in range(tiles + 1)):
            x, out = Input(0, first * 4 * factors[0].w.cols), Input(1, first * 4 * len(rows))
            record_projection(recording, sections, x, stop - first, out, activation)
        self.plan, self.shape = recording.plan(inputs=2), (*x_shape[:-1], len(rows))
        # A tile's input is all read before its output is written, so only several tiles can be hurt by an overlap.
        self.allows_overlap = tiles <= 1
