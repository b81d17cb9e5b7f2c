"""The microkernel: panels of any format times activations, for any target and token count. A file to a precision."""

from lanewise.compiler import Kernel, Pointer, Target, Value
from lanewise.kernels.multiply.call import MAX_TOKENS, Call, Output
from lanewise.kernels.multiply.fixed import multiply_fixed
from lanewise.kernels.multiply.floats import multiply_floats
from lanewise.kernels.multiply.int8 import multiply_int8
from lanewise.kernels.panels.layout import BlockLayout, Layout
from lanewise.kernels.panels.sources import Operand

__all__ = ["MAX_TOKENS", "multiply"]


@Kernel
def multiply(
    target: Target,
    layout: Layout,
    precision: str,
    unrolled: int | None,
    *,
    begin: Value,
    end: Value,
    body: Pointer,
    aside: Pointer,
    blocks: Value,
    records: Pointer,
    tokens: Value,
    out: Pointer,
    out_stride: Value,
    first_row: Value,
    rows: Value,
) -> None:
    """An item is a panel. `unrolled` is the number of records for each block, or None for any up to MAX_TOKENS."""
    call = Call(begin, end, Operand(body, aside, blocks), records, tokens, Output(out, out_stride, first_row, rows))
    if precision == "float":
        multiply_floats(target, layout, unrolled, call)
    else:
        assert isinstance(layout, BlockLayout)
        {"int8": multiply_int8, "fixed": multiply_fixed}[precision](target, layout, unrolled, call)
