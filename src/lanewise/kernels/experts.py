"""A mixture of experts. A *slot* is a token's use of an expert, and a *tile* is up to 64 slots of one expert.

Slots are sorted by expert, so that each expert's weights are read once. The items of the kernels here run over all the
tiles, each of which has the same number: that is what lets threads share a few small experts.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lanewise.compiler import (
    F32,
    I64,
    Array,
    Kernel,
    Pointer,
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
from lanewise.kernels.gated import gated_product
from lanewise.kernels.multiply import MAX_TOKENS, Product
from lanewise.kernels.multiply.call import Output

TILE_SIZE = 24


class Tile(NamedTuple):
    expert: Value
    first: Value  # among the sorted slots
    slots: Value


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
    most_tiles: Value,
    tokens: Pointer,
    places: Pointer,
) -> None:
    """A counting sort. Writes the tiles, each sorted slot's token, and each slot's place. Spare tiles are empty."""
    expert_of, cursor, table = _words(ids), _words(cursors), _words(tiles)
    for expert in loop(experts):
        cursor[expert] = 0
    for slot in loop(slots):
        cursor[expert_of[slot]] += 1
    for tile in loop(most_tiles):
        table[3 * tile + 2] = 0
    position, made = Variable(constant(I64, 0)), Variable(constant(I64, 0))
    for expert in loop(experts):
        stop, cursor[expert] = position.value + cursor[expert], position.value
        with forever() as break_if:
            break_if(position.value >= stop)
            count = minimum(stop - position.value, MAX_TOKENS)
            for index, field in enumerate(Tile(expert, position.value, count)):
                table[3 * made.value + index] = field
            position.value += count
            made.value += 1
    for slot in loop(slots):
        place = cursor[expert_of[slot]]
        cursor[expert_of[slot]], _words(places)[slot], _words(tokens)[place] = place + 1, place, slot // slots_in_token


def _by_tile(begin: Value, end: Value, tiles: Pointer, each: Value) -> Iterator[tuple[Tile, Value, Value]]:
    """The tiles that these items touch, with the range of each one's own items."""
    for index in loop(begin // each, (end - 1) // each + 1):
        tile = Tile(*(_words(tiles)[3 * index + field] for field in range(3)))
        with when(tile.slots > 0):
            yield tile, maximum(begin - index * each, 0), minimum(end - index * each, each)


@Kernel
def prepare_tiles(
    target: Target,
    *,
    begin: Value,
    end: Value,
    tiles: Pointer,
    blocks: Value,
    kernel: Pointer,
    x: Pointer,
    cols: Value,
    order: Pointer,
    records: Pointer,
    slot_size: Value,
) -> None:
    """An item is a block of activations. `kernel` makes records, and takes what `round_to_int8` takes."""
    for tile, first, stop in _by_tile(begin, end, tiles, blocks):
        round_to_int8.call(
            kernel,
            first * tile.slots,
            stop * tile.slots,
            x=x,
            cols=cols,
            order=order + 8 * tile.first,
            tokens=tile.slots,
            records=records + tile.first * slot_size,
        )


def describe_stack(blocks: int, slot_size: int, matrices: int, kernels: Sequence[int]) -> list[int]:
    """As words. `matrices` points at each expert's body, aside and scale; `kernels` has `multiply` for each count."""
    assert len(kernels) == MAX_TOKENS + 1
    return [blocks, slot_size, matrices, *kernels]


def _product(stack: Pointer, records: Pointer, tile: Tile) -> Product:
    blocks, slot_size, kernels = _words(stack)[0], _words(stack)[1], stack + 24
    expert = (stack + 16).load_pointer() + 24 * tile.expert
    kernel, body, aside = (word.load_pointer() for word in (kernels + 8 * tile.slots, expert, expert + 8))
    return Product(kernel, body, aside, blocks, (expert + 16).load(F32), records + tile.first * slot_size)


@Kernel
def multiply_tiles(
    target: Target,
    gated: bool,
    *,
    begin: Value,
    end: Value,
    tiles: Pointer,
    rows: Value,
    out: Pointer,
    stack: Pointer,
    records: Pointer,
    up_stack: Pointer,
    up_records: Pointer,
    gated_kernel: Pointer,
) -> None:
    """An item is a panel. Writes a row of `out` for each sorted slot. The last three arguments are for `gated`."""
    for tile, first, stop in _by_tile(begin, end, tiles, (rows + target.lanes - 1) // target.lanes):
        product = _product(stack, records, tile)
        output = Output(out + tile.first * rows * 4, rows * 4, constant(I64, 0), rows)
        if gated:
            both = *product, *_product(up_stack, up_records, tile)
            gated_product.call(gated_kernel, first, stop, both, tokens=tile.slots, **output.arguments)
        else:
            product.run(first, stop, tile.slots, output)


@Kernel
def mix(
    target: Target,
    *,
    begin: Value,
    end: Value,
    results: Pointer,
    places: Pointer,
    weights: Pointer,
    slots_in_token: Value,
    rows: Value,
    out: Pointer,
) -> None:
    """An item is a token. Adds its experts' results by FMA, in slot order. It reads up to a vector past `results`."""
    output = Output(out, rows * 4, constant(I64, 0), rows)
    for token in loop(begin, end):
        for part in loop((rows + target.lanes - 1) // target.lanes):
            total = Variable(constant(target.vector(F32), 0))
            for slot in loop(token * slots_in_token, (token + 1) * slots_in_token):
                result = (results + _words(places)[slot] * rows * 4 + part * target.width).load(target.vector(F32))
                total.value = target.fma(result, target.broadcast(weights + 4 * slot, F32), total.value)
            output.store(token, part, total.value)
