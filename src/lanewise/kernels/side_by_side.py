"""Several matrices times the same activations, as if their rows were those of one matrix."""

from lanewise.compiler import I64, Kernel, Pointer, Target, Value, Variable, constant, loop, maximum, minimum, when
from lanewise.kernels.multiply import PRODUCT_SIZE, Product
from lanewise.kernels.multiply.call import Output


@Kernel
def side_by_side(
    target: Target,
    *,
    begin: Value,
    end: Value,
    tokens: Value,
    out: Pointer,
    out_stride: Value,
    matrices: Value,
    rest: Pointer,
) -> None:
    """An item is a panel, counted through all the matrices. For each, `rest` has a `Product` and its count of rows."""
    zero = constant(I64, 0)
    panels_before, rows_before = Variable(zero), Variable(zero)
    for index in loop(matrices):
        words = rest + index * (PRODUCT_SIZE + 8)
        rows = (words + PRODUCT_SIZE).load(I64)
        panels = (rows + target.lanes - 1) // target.lanes
        first, stop = maximum(begin - panels_before.value, 0), minimum(end - panels_before.value, panels)
        with when(first < stop):
            Product.load(words).run(first, stop, tokens, Output(out + 4 * rows_before.value, out_stride, zero, rows))
        panels_before.value += panels
        rows_before.value += rows
