"""Gives each token the row of the one before it. The state is the last settled token's row, and then the guesses'."""

from lanewise.compiler import F32, Kernel, Pointer, Target, Value, constant, loop, pieces, when
from lanewise.kernels.across import WIDTH
from lanewise.kernels.rows import copy_row
from lanewise.kernels.tokens import MOST_GUESSES, Span


def state_size(size: int) -> int:
    return (1 + MOST_GUESSES) * 4 * size


@Kernel
def delay(
    target: Target, size: int, *, begin: Value, end: Value, spans: Pointer, offset: Value, x: Pointer, out: Pointer
) -> None:
    """An item is a span. A sequence's first token gets zeros."""
    stride = 4 * size
    for item in loop(begin, end):
        span = Span.load(spans, item)
        rows, delayed = x + span.first * stride, out + span.first * stride
        is_start = span.source.address.equals(0)
        with when(is_start):
            for first, length in pieces(size, WIDTH):
                (delayed + 4 * first).store(constant(F32[length], 0))
        with when(~is_start):
            copy_row(size, span.source + offset + span.replay * stride, delayed)
        with when(span.count > 1):
            for index in loop(1, span.count):
                copy_row(size, rows + (index - 1) * stride, delayed + index * stride)
        last_settled = span.settled - 1
        for index in loop(last_settled, span.count):
            copy_row(size, rows + index * stride, span.destination + offset + (index - last_settled) * stride)
