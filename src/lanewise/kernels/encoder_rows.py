"""What encoders do to rows besides: layer norm, learned positions and types, and the mean. An item is a row."""

from lanewise.compiler import (
    F32,
    Float,
    Index,
    Kernel,
    Pointer,
    Target,
    Value,
    Variable,
    constant,
    loop,
    pieces,
    square_root,
)
from lanewise.kernels.across import WIDTH
from lanewise.kernels.rows import dot, load_floats, row_total
from lanewise.kernels.tokens import Token


@Kernel
def standardize(
    target: Target,
    size: int,
    *,
    begin: Value,
    end: Value,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    epsilon: Float,
    out: Pointer,
) -> None:
    """Layer norm. The variance is that of the centred row, so a large mean costs it no precision."""
    for row in loop(begin, end):
        own = out + row * 4 * size
        _centre(size, x + row * 4 * size, own)
        factor = 1.0 / square_root(dot(size, own, own) / size + epsilon)
        for first, length in pieces(size, WIDTH):
            scaled = load_floats(own, first, length) * factor * load_floats(weight, first, length)
            (own + 4 * first).store(scaled + load_floats(bias, first, length))


def _centre(size: int, x: Pointer, out: Pointer) -> None:
    def term(first: Index, length: int) -> Value:
        return load_floats(x, first, length)

    mean = row_total(size, F32, term) / size
    for first, length in pieces(size, WIDTH):
        (out + 4 * first).store(term(first, length) - mean)


@Kernel
def add_looked_up(
    target: Target,
    size: int,
    field: str,
    *,
    begin: Value,
    end: Value,
    tokens: Pointer,
    x: Pointer,
    table: Pointer,
    stride: Value,
    out: Pointer,
) -> None:
    """Adds the row of `table` that a field of each `Token` names. The rows are `stride` bytes apart."""
    for row in loop(begin, end):
        entry = table + getattr(Token.load(tokens, row), field) * stride
        for first, length in pieces(size, WIDTH):
            place = row * size + first
            (out + 4 * place).store(load_floats(x, place, length) + load_floats(entry, first, length))


@Kernel
def average(target: Target, size: int, *, begin: Value, end: Value, tokens: Pointer, x: Pointer, out: Pointer) -> None:
    """For each of `tokens`, the mean of its text's rows up to its own. They must all be in this pass."""
    for index in loop(begin, end):
        token = Token.load(tokens, index)
        count = token.position + 1
        for first, length in pieces(size, WIDTH):
            total = Variable(constant(F32[length], 0))
            for row in loop(token.row - token.position, token.row + 1):
                total.value += load_floats(x, row * size + first, length)
            (out + 4 * (index * size + first)).store(total.value / count.to(F32))
