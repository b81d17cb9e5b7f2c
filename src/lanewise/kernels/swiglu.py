"""`silu(x @ gate.T) * (x @ up.T)` in one pass: the two products meet on the stack."""

from lanewise.compiler import F32, Kernel, Pointer, Target, Value, loop, minimum, scratch
from lanewise.kernels.elementary import silu
from lanewise.kernels.multiply import MAX_TOKENS, multiply
from lanewise.kernels.output import store_rows

_RESULTS = 64 * MAX_TOKENS  # that each product has room for


@Kernel
def swiglu(
    target: Target,
    *,
    begin: Value,
    end: Value,
    gate_kernel: Pointer,
    gate_body: Pointer,
    gate_halves: Pointer,
    up_kernel: Pointer,
    up_body: Pointer,
    up_halves: Pointer,
    blocks: Value,
    records: Pointer,
    tokens: Value,
    out: Pointer,
    out_stride: Value,
    first_row: Value,
    rows: Value,
) -> None:
    """Like `multiply`, whose compiled forms it is given: so any two formats can be paired without compiling again."""
    gate, up = scratch(4 * _RESULTS), scratch(4 * _RESULTS)
    band = _RESULTS // target.lanes // tokens
    for index in loop((end - begin + band - 1) // band):
        first = begin + index * band
        stop = minimum(first + band, end)
        for kernel, body, halves, product in (
            (gate_kernel, gate_body, gate_halves, gate),
            (up_kernel, up_body, up_halves, up),
        ):
            multiply.call(
                kernel,
                first,
                stop,
                body=body,
                halves=halves,
                blocks=blocks,
                records=records,
                tokens=tokens,
                out=product,
                out_stride=band * target.width,
                first_row=first * target.lanes,
                rows=band * target.lanes,
            )
        for token in loop(tokens):
            for panel in loop(first, stop):
                offset = (token * band + panel - first) * target.width
                gated = silu((gate + offset).load(target.vector(F32))) * (up + offset).load(target.vector(F32))
                store_rows(gated, out + token * out_stride, panel * target.lanes - first_row, rows)
