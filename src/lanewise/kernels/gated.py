"""`activation(x @ gate.T) * (x @ up.T)` in one pass: the two products meet on the stack."""

from lanewise.compiler import F32, Kernel, Pointer, Target, Value, loop, minimum, scratch
from lanewise.kernels.elementary import ACTIVATIONS
from lanewise.kernels.multiply import MAX_TOKENS, PRODUCT_SIZE, Product
from lanewise.kernels.multiply.call import Output

_RESULTS = 8 * 16 * MAX_TOKENS  # that each product has room for: at least 8 panels


@Kernel
def gated_product(
    target: Target,
    activation: str,
    *,
    begin: Value,
    end: Value,
    tokens: Value,
    out: Pointer,
    out_stride: Value,
    first_row: Value,
    rows: Value,
    rest: Pointer,
) -> None:
    """An item is a panel. `rest` has two `Product`s: the gate's, then the other."""
    staged = scratch(4 * _RESULTS), scratch(4 * _RESULTS)
    output, band = Output(out, out_stride, first_row, rows), 8 * (_RESULTS // 8 // target.lanes // tokens)
    for index in loop((end - begin + band - 1) // band):
        first = begin + index * band
        stop = minimum(first + band, end)
        for side, results in enumerate(staged):
            place = Output(results, band * target.width, first * target.lanes, band * target.lanes)
            Product.load(rest + side * PRODUCT_SIZE).run(first, stop, tokens, place)
        for token in loop(tokens):
            for panel in loop(first, stop):
                offset = (token * band + panel - first) * target.width
                gate, up = ((results + offset).load(target.vector(F32)) for results in staged)
                output.store(token, panel, ACTIVATIONS[activation](gate) * up)
