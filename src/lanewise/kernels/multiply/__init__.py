"""The microkernel: panels of any format times activations, for any target and token count. A file to a precision."""

from lanewise.compiler import Float, Kernel, Pointer, Struct, Target, Value
from lanewise.kernels.multiply.call import MAX_TOKENS, Call, Output
from lanewise.kernels.multiply.fixed import multiply_fixed
from lanewise.kernels.multiply.floats import multiply_floats
from lanewise.kernels.multiply.int8 import multiply_int8
from lanewise.kernels.panels.layout import BlockLayout, Layout
from lanewise.kernels.panels.sources import Operand

__all__ = ["MAX_TOKENS", "Product", "multiply"]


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
    scale: Float,
    records: Pointer,
    tokens: Value,
    out: Pointer,
    out_stride: Value,
    first_row: Value,
    rows: Value,
) -> None:
    """An item is a panel. `unrolled` is the number of records for each block, or None for any up to MAX_TOKENS."""
    output = Output(out, out_stride, first_row, rows, scale)
    call = Call(begin, end, Operand(body, aside, blocks), records, tokens, output)
    if precision == "float":
        multiply_floats(target, layout, unrolled, call)
    else:
        assert isinstance(layout, BlockLayout)
        {"int8": multiply_int8, "fixed": multiply_fixed}[precision](target, layout, unrolled, call)


class Product(Struct):
    """A compiled `multiply` and its operands. A kernel that is given these serves every format."""

    kernel: Pointer
    body: Pointer
    aside: Pointer
    blocks: Value
    scale: Float
    records: Pointer

    def run(self, begin: Value, end: Value, tokens: Value, output: Output) -> None:
        operands = dict(vars(self))
        multiply.call(operands.pop("kernel"), begin, end, (), **operands, tokens=tokens, **output.arguments)
