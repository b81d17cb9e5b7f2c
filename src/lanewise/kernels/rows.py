"""What a network does to each token's row of float32 between its products. An item is a row."""

from collections.abc import Callable

from lanewise.compiler import (
    F32,
    F64,
    Float,
    Index,
    Kernel,
    Pointer,
    Target,
    Type,
    Value,
    Variable,
    constant,
    loop,
    maximum,
    pieces,
    square_root,
)
from lanewise.kernels.across import WIDTH, add_lanes, largest
from lanewise.kernels.dequantize import dequantize
from lanewise.kernels.elementary import sigmoid, softmax_weight, tanh
from lanewise.kernels.tokens import Token


def _padded(vector: Value, filler: float) -> Value:
    """Lengthened to WIDTH."""
    length = vector.type.length
    if length == 1:
        vector, length = vector.splat(2).shuffle([0, 2], constant(vector.type[2], filler)), 2
    return vector.shuffle((min(i, length) for i in range(WIDTH)), constant(vector.type, filler))


def row_total(size: int, type: Type, term: Callable[[Index, int], Value]) -> Value:
    """The sum of `term(first, length)` over a row."""
    sums = Variable(constant(type[WIDTH], 0))
    for first, length in pieces(size, WIDTH):
        sums.value += _padded(term(first, length), 0)
    return add_lanes(sums.value)


def load_floats(row: Pointer, first: Index, length: int) -> Value:
    return (row + 4 * first).load(F32[length])


def dot(size: int, left: Pointer, right: Pointer) -> Value:
    return row_total(
        size, F32, lambda first, length: load_floats(left, first, length) * load_floats(right, first, length)
    )


def copy_row(size: int, x: Pointer, out: Pointer) -> None:
    for first, length in pieces(size, WIDTH):
        (out + 4 * first).store(load_floats(x, first, length))


@Kernel
def gather(target: Target, size: int, *, begin: Value, end: Value, tokens: Pointer, x: Pointer, out: Pointer) -> None:
    """The rows of some of a pass's tokens, from those of them all."""
    for index in loop(begin, end):
        copy_row(size, x + Token.load(tokens, index).row * 4 * size, out + index * 4 * size)


def normalize_row(size: int, x: Pointer, weight: Pointer, epsilon: Value, out: Pointer) -> None:
    """RMS norm. `out` may be `x`."""
    factor = 1.0 / square_root(dot(size, x, x) / size + epsilon)
    for first, length in pieces(size, WIDTH):
        (out + 4 * first).store(load_floats(x, first, length) * factor * load_floats(weight, first, length))


@Kernel
def normalize(
    target: Target, size: int, *, begin: Value, end: Value, x: Pointer, weight: Pointer, epsilon: Float, out: Pointer
) -> None:
    for row in loop(begin, end):
        normalize_row(size, x + row * 4 * size, weight, epsilon, out + row * 4 * size)


@Kernel
def add_scaled(
    target: Target, size: int, *, begin: Value, end: Value, x: Pointer, term: Pointer, scale: Float, out: Pointer
) -> None:
    """`out = x + term * scale`."""
    for row in loop(begin, end):
        for first, length in pieces(size, WIDTH):
            place = row * size + first
            (out + 4 * place).store(load_floats(x, place, length) + load_floats(term, place, length) * scale)


@Kernel
def scale_rows(target: Target, size: int, *, begin: Value, end: Value, x: Pointer, scale: Float, out: Pointer) -> None:
    for row in loop(begin, end):
        for first, length in pieces(size, WIDTH):
            place = row * size + first
            (out + 4 * place).store(load_floats(x, place, length) * scale)


@Kernel
def multiply_rows(target: Target, size: int, *, begin: Value, end: Value, x: Pointer, y: Pointer, out: Pointer) -> None:
    for row in loop(begin, end):
        for first, length in pieces(size, WIDTH):
            place = row * size + first
            (out + 4 * place).store(load_floats(x, place, length) * load_floats(y, place, length))


@Kernel
def copy_columns(
    target: Target,
    size: int,
    *,
    begin: Value,
    end: Value,
    runs: Value,
    x: Pointer,
    x_size: Value,
    x_step: Value,
    out: Pointer,
    out_size: Value,
    out_step: Value,
) -> None:
    """Some `runs` of `size` floats from each row. Sizes of rows, and steps from run to run, are in floats."""
    for row in loop(begin, end):
        for run in loop(runs):
            copy_row(size, x + 4 * (row * x_size + run * x_step), out + 4 * (row * out_size + run * out_step))


@Kernel
def gate_rows(
    target: Target, size: int, *, begin: Value, end: Value, x: Pointer, weight: Pointer, term: Pointer, out: Pointer
) -> None:
    """`out = term * sigmoid(dot(x, weight))`."""
    for row in loop(begin, end):
        factor = sigmoid(dot(size, x + row * 4 * size, weight))
        for first, length in pieces(size, WIDTH):
            place = row * size + first
            (out + 4 * place).store(load_floats(term, place, length) * factor)


@Kernel
def embed(
    target: Target,
    size: int,
    *,
    begin: Value,
    end: Value,
    tokens: Pointer,
    kernel: Pointer,
    body: Pointer,
    aside: Pointer,
    blocks: Value,
    scale: Float,
    out: Pointer,
) -> None:
    """Each token's row of a packed matrix, which `kernel` dequantises."""
    for index in loop(begin, end):
        row, own = Token.load(tokens, index).id, out + index * 4 * size
        panel = row // target.lanes
        dequantize.call(kernel, panel, panel + 1, body=body, aside=aside, blocks=blocks, out=own, first_row=row, rows=1)
        for first, length in pieces(size, WIDTH):
            (own + 4 * first).store(load_floats(own, first, length) * scale)


@Kernel
def soft_cap(target: Target, size: int, *, begin: Value, end: Value, x: Pointer, cap: Float, out: Pointer) -> None:
    for row in loop(begin, end):
        for first, length in pieces(size, WIDTH):
            place = row * size + first
            (out + 4 * place).store(tanh(load_floats(x, place, length) / cap) * cap)


def exponentiate_row(target: Target, size: int, x: Pointer, factor: Value | float, out: Pointer) -> tuple[Value, Value]:
    """`out = 2 ** ((x - peak) * factor)`. Returns the peak, and the sum in float64. `out` may be `x`."""
    peaks = Variable(constant(F32[WIDTH], -float("inf")))
    for first, length in pieces(size, WIDTH):
        peaks.value = maximum(_padded(load_floats(x, first, length), -float("inf")), peaks.value)
    peak = largest(peaks.value)

    def weights(first: Index, length: int) -> Value:
        (out + 4 * first).store(piece := softmax_weight(target, (load_floats(x, first, length) - peak) * factor))
        return piece.to(F64)

    return peak, row_total(size, F64, weights)
