"""Copies float32 activations into the order in which they will be read."""

from lanewise.compiler import F32, Kernel, Pointer, Target, Value, loop, when
from lanewise.kernels.activations.records import source_of


@Kernel
def arrange_floats(
    target: Target,
    span: int,
    *,
    begin: Value,
    end: Value,
    x: Pointer,
    cols: Value,
    order: Pointer,
    tokens: Value,
    records: Pointer,
) -> None:
    """An item is a record: `span` columns of a token, or as many as are left."""
    for item in loop(begin, end):
        first, record = item // tokens * span, records + item * (4 * span)
        source = source_of(item, span, x, cols, order, tokens)
        with when(first + span <= cols):
            record.store(source.load(F32[span]))
        with when(first + span > cols):
            for column in loop(cols - first):
                (record + 4 * column).store((source + 4 * column).load(F32))
