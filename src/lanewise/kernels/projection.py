"""Any number of tokens times several matrices, as two steps. Tokens are cut into `tiles` of nearly equal length."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lanewise.compiler import (
    I64,
    Float,
    Kernel,
    Pointer,
    Struct,
    Target,
    Value,
    Variable,
    constant,
    loop,
    maximum,
    minimum,
    table,
    when,
)
from lanewise.kernels.activations.fixed import cut_into_planes
from lanewise.kernels.epilogue import Bias, Epilogue, Residual, multiply_with_epilogue
from lanewise.kernels.multiply import MAX_TOKENS, Product
from lanewise.kernels.multiply.call import Output


def _tiles(tokens: Value, tiles: Value) -> Iterator[tuple[Value, Value, Value]]:
    """A loop that gives each tile's number, its first token and its length."""
    for tile in loop(tiles):
        first = tokens * tile // tiles
        yield tile, first, tokens * (tile + 1) // tiles - first


@Kernel
def prepare(
    target: Target,
    *,
    begin: Value,
    end: Value,
    preparer: Pointer,
    planes: Value,
    x: Pointer,
    cols: Value,
    blocks: Value,
    tokens: Value,
    tiles: Value,
    records: Pointer,
    token_size: Value,
) -> None:
    """An item is a block of a token. `preparer` takes what `cut_into_planes` does, or all of that but `planes`."""
    order = table(np.arange(MAX_TOKENS, dtype=np.int64))
    for _, first, length in _tiles(tokens, tiles):
        start, stop = maximum(begin - first * blocks, 0), minimum(end - first * blocks, length * blocks)
        with when(start < stop):
            source, own = x + first * 4 * cols, records + first * token_size
            cut_into_planes.call(
                preparer, start, stop, x=source, cols=cols, order=order, tokens=length, records=own, planes=planes
            )


class Section(Struct):
    """Some of the output's columns: these rows of a matrix, or of a gate and an up. A `Factor` follows for each."""

    first_row: Value
    rows: Value
    column: Value


class Factor(Struct):
    """A `Product` follows it, with the records of the first tile."""

    bias: Pointer
    bias_stride: Value
    token_size: Value  # of the records


@Kernel
def project(
    target: Target,
    epilogue: Epilogue,
    group: int,
    nodes: int,
    *,
    begin: Value,
    end: Value,
    tokens: Value,
    tiles: Value,
    out: Pointer,
    out_stride: Value,
    residual: Pointer,
    residual_scale: Float,
    sections: Value,
    rest: Pointer,
) -> None:
    """An item is a `group` of panels and a tile. `rest` has the sections.

    Items go by memory node, section, group and tile: so a thread reads the same rows, whatever the tokens.
    """
    factor_size, before = Factor.size + Product.size, Variable(constant(I64, 0))
    for index in loop(nodes * sections):
        node, number = (index // sections, index % sections) if nodes > 1 else (0, index)
        words = rest + number * (Section.size + epilogue.products * factor_size)
        section = Section.load(words)
        first_panel = section.first_row // target.lanes
        stop_panel = (section.first_row + section.rows + target.lanes - 1) // target.lanes
        groups = (stop_panel - first_panel + group - 1) // group
        first_group = groups * node // nodes
        items = (groups * (node + 1) // nodes - first_group) * tiles
        start, stop = maximum(begin - before.value, 0), minimum(end - before.value, items)
        before.value += items
        with when(start < stop):
            places = [words + (Section.size + side * factor_size) for side in range(epilogue.products)]
            factors = [Factor.load(place) for place in places]
            for tile, token, length in _tiles(tokens, tiles):
                # The groups whose item for this tile lies from `start` up to `stop`.
                low, high = (first_group + (item - tile + tiles - 1) // tiles for item in (start, stop))
                with when(low < high):
                    panels = first_panel + low * group, minimum(first_panel + high * group, stop_panel)
                    products = [Product.load(place + Factor.size) for place in places]
                    products = [
                        replace(product, records=product.records + token * factor.token_size)
                        for product, factor in zip(products, factors, strict=True)
                    ]
                    offset = token * out_stride + 4 * section.column
                    output = Output(out + offset, out_stride, section.first_row, section.rows)
                    biases = [Bias(each.bias + token * each.bias_stride, each.bias_stride) for each in factors]
                    added = Residual(residual + offset, residual_scale)
                    multiply_with_epilogue(target, epilogue, products, panels, length, output, biases, added)
