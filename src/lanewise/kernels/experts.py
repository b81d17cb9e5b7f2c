"""A mixture of experts. A *slot* is a token's use of an expert, and a *tile* is up to 64 slots of one expert.

Slots are sorted by expert, so that each expert's weights are read once. The items of the kernels here run over all the
tiles, each of which has the same number: that is what lets threads share a few small experts.
"""

from collections.abc import Iterator

from lanewise.compiler import (
    F32,
    I64,
    WORD,
    Array,
    Float,
    Kernel,
    Pointer,
    Struct,
    Target,
    Value,
    Variable,
    constant,
    forever,
    loop,
    maximum,
    minimum,
    when,
)
from lanewise.kernels.activations.int8 import round_to_int8
from lanewise.kernels.epilogue import Bias, Epilogue, multiply_with_epilogue
from lanewise.kernels.multiply import MAX_TOKENS, Product
from lanewise.kernels.multiply.call import Output
from lanewise.kernels.rows import copy_row

MIXED_TOGETHER = 128  # columns


class Tile(Struct):
    """A table of them follows a word with their count."""

    expert: Value
    first: Value  # among the sorted slots
    slots: Value


class Expert(Struct):
    body: Pointer
    aside: Pointer
    scale: Float


class Experts(Struct):
    """A stack, and the activations that meet it."""

    table: Pointer  # an `Expert` for each
    blocks: Value
    kernels: Pointer  # the `multiply` for each count of slots
    records: Pointer
    slot_size: Value  # of the records
    biases: Pointer
    expert_stride: Value  # of the biases
    slot_stride: Value

    def bias(self, tile: Tile) -> Bias:
        return Bias(self.biases + (tile.expert * self.expert_stride + tile.first * self.slot_stride), self.slot_stride)

    def product(self, tile: Tile) -> Product:
        expert, kernel = Expert.load(self.table, tile.expert), (self.kernels + WORD * tile.slots).load_pointer()
        records = self.records + tile.first * self.slot_size
        return Product(kernel, expert.body, expert.aside, self.blocks, expert.scale, records)


def _words(start: Pointer) -> Array:
    return Array(I64, 0, start)


@Kernel
def route(
    target: Target,
    *,
    ids: Pointer,
    slots: Value,
    slots_in_token: Value,
    experts: Value,
    cursors: Pointer,
    tiles: Pointer,
    tokens: Pointer,
    places: Pointer,
) -> None:
    """A counting sort. Writes the tiles, each sorted slot's token, and each slot's place."""
    expert_of, cursor = _words(ids), _words(cursors)
    for expert in loop(experts):
        cursor[expert] = 0
    for slot in loop(slots):
        cursor[expert_of[slot]] += 1
    position, made = Variable(constant(I64, 0)), Variable(constant(I64, 0))
    for expert in loop(experts):
        stop = position.value + cursor[expert]
        cursor[expert] = position.value
        with forever() as break_if:
            break_if(position.value >= stop)
            count = minimum(stop - position.value, MAX_TOKENS)
            Tile(expert, position.value, count).store(tiles + WORD, made.value)
            position.value += count
            made.value += 1
    tiles.store(made.value)
    for slot in loop(slots):
        place = cursor[expert_of[slot]]
        cursor[expert_of[slot]] = place + 1
        _words(places)[slot] = place
        _words(tokens)[place] = slot // slots_in_token


def _by_tile(
    begin: Value, end: Value, tiles: Pointer, most_tiles: Value, each: Value, nodes: Value
) -> Iterator[tuple[Tile, Value, Value]]:
    """The tiles that these items touch, with the range of each one's own items. They go by memory node, then by tile.

    The step has items for `most_tiles`, and they are spread evenly over the tiles that there really are.
    """
    count = tiles.load(I64)
    begin, end = begin * count // most_tiles, end * count // most_tiles
    for node in loop(nodes):
        first = each * node // nodes
        share = each * (node + 1) // nodes - first
        start, stop = maximum(begin - first * count, 0), minimum(end - first * count, share * count)
        with when(start < stop):
            for index in loop(start // share, (stop - 1) // share + 1):
                low, high = maximum(start - index * share, 0), minimum(stop - index * share, share)
                yield Tile.load(tiles + WORD, index), first + low, first + high


@Kernel
def copy_records(
    target: Target,
    block: int,
    size: int,
    *,
    begin: Value,
    end: Value,
    x: Pointer,
    cols: Value,
    order: Pointer,
    tokens: Value,
    records: Pointer,
) -> None:
    """Stands in for a preparer, where `x` has each token's records already: one token goes to several experts."""
    blocks = (cols + block - 1) // block
    for item in loop(begin, end):
        source = x + (_words(order)[item % tokens] * blocks + item // tokens) * size
        copy_row(size // 4, source, records + item * size)


@Kernel
def prepare_tiles(
    target: Target,
    *,
    begin: Value,
    end: Value,
    tiles: Pointer,
    most_tiles: Value,
    blocks: Value,
    preparer: Pointer,
    x: Pointer,
    cols: Value,
    order: Pointer,
    records: Pointer,
    slot_size: Value,
) -> None:
    """An item is a block of activations. `preparer` makes records, and takes what `round_to_int8` takes."""
    for tile, first, stop in _by_tile(begin, end, tiles, most_tiles, blocks, constant(I64, 1)):
        round_to_int8.call(
            preparer,
            first * tile.slots,
            stop * tile.slots,
            x=x,
            cols=cols,
            order=order + WORD * tile.first,
            tokens=tile.slots,
            records=records + tile.first * slot_size,
        )


@Kernel
def multiply_tiles(
    target: Target,
    epilogue: Epilogue,
    *,
    begin: Value,
    end: Value,
    tiles: Pointer,
    most_tiles: Value,
    group: Value,
    nodes: Value,
    rows: Value,
    out: Pointer,
    rest: Pointer,
) -> None:
    """An item is a `group` of panels. Writes a row for each sorted slot. `rest` has `Experts` for each product."""
    panels = (rows + target.lanes - 1) // target.lanes
    for tile, first, stop in _by_tile(begin, end, tiles, most_tiles, (panels + group - 1) // group, nodes):
        stacks = [Experts.load(rest, side) for side in range(epilogue.products)]
        products, biases = [each.product(tile) for each in stacks], [each.bias(tile) for each in stacks]
        output = Output(out + tile.first * rows * 4, rows * 4, constant(I64, 0), rows)
        wanted = first * group, minimum(stop * group, panels)
        multiply_with_epilogue(target, epilogue, products, wanted, tile.slots, output, biases)


@Kernel
def mix(
    target: Target,
    has_residual: bool,
    *,
    begin: Value,
    end: Value,
    results: Pointer,
    places: Pointer,
    weights: Pointer,
    slots_in_token: Value,
    rows: Value,
    residual: Pointer,
    residual_scale: Float,
    out: Pointer,
) -> None:
    """Adds a token's experts' results by FMA, in slot order. It reads up to a vector past `results` and `residual`.

    An item is MIXED_TOGETHER columns of a token.
    """
    output, vector = Output(out, rows * 4, constant(I64, 0), rows), target.vector(F32)
    pieces, length = (rows + MIXED_TOGETHER - 1) // MIXED_TOGETHER, MIXED_TOGETHER // target.lanes
    for item in loop(begin, end):
        token, first = item // pieces, item % pieces * length
        for part in loop(first, minimum(first + length, (rows + target.lanes - 1) // target.lanes)):
            total = Variable(constant(vector, 0))
            for slot in loop(token * slots_in_token, (token + 1) * slots_in_token):
                result = (results + _words(places)[slot] * rows * 4 + part * target.width).load(vector)
                total.value = target.fma(result, target.broadcast(weights + 4 * slot, F32), total.value)
            if has_residual:
                before = (residual + token * rows * 4 + part * target.width).load(vector)
                total.value = before + total.value * residual_scale
            output.store(token, part, total.value)
