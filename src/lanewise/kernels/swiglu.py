"""`silu(x @ gate.T) * (x @ up.T)` in one pass: the two products meet on the stack."""

from lanewise.compiler import F32, Kernel, Pointer, Target, Value, loop, minimum, scratch
from lanewise.kernels.elementary import silu
from lanewise.kernels.multiply import MAX_TOKENS, multiply
from lanewise.kernels.multiply.call import Output

_RESULTS = 8 * 16 * MAX_TOKENS  # that each product has room for: at least 8 panels


@Kernel
def swiglu(
    target: Target,
    *,
    begin: Value,
    end: Value,
    gate_kernel: Pointer,
    gate_body: Pointer,
    gate_aside: Pointer,
    gate_blocks: Value,
    gate_records: Pointer,
    up_kernel: Pointer,
    up_body: Pointer,
    up_aside: Pointer,
    up_blocks: Value,
    up_records: Pointer,
    tokens: Value,
    out: Pointer,
    out_stride: Value,
    first_row: Value,
    rows: Value,
) -> None:
    """Like `multiply`, whose compiled forms it is given: so any two formats can be paired without compiling again."""
    gate, up = scratch(4 * _RESULTS), scratch(4 * _RESULTS)
    output, band = Output(out, out_stride, first_row, rows), 8 * (_RESULTS // 8 // target.lanes // tokens)
    products: list[tuple[Pointer, Pointer, dict[str, Value | Pointer]]] = [
        (gate, gate_kernel, {"body": gate_body, "aside": gate_aside, "blocks": gate_blocks, "records": gate_records}),
        (up, up_kernel, {"body": up_body, "aside": up_aside, "blocks": up_blocks, "records": up_records}),
    ]
    for index in loop((end - begin + band - 1) // band):
        first = begin + index * band
        stop = minimum(first + band, end)
        place = {"out_stride": band * target.width, "first_row": first * target.lanes, "rows": band * target.lanes}
        for product, kernel, operands in products:
            multiply.call(kernel, first, stop, **operands, tokens=tokens, out=product, **place)
        for token in loop(tokens):
            for panel in loop(first, stop):
                offset = (token * band + panel - first) * target.width
                gated = silu((gate + offset).load(target.vector(F32))) * (up + offset).load(target.vector(F32))
                output.store(token, panel, gated)
