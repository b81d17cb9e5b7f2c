"""`activation(gate) * up`, for products that are in memory already."""

from lanewise.compiler import F32, Kernel, Pointer, Target, Value, loop, pieces
from lanewise.kernels.across import WIDTH
from lanewise.kernels.elementary import ACTIVATIONS


@Kernel
def gate_rows(
    target: Target, size: int, activation: str, *, begin: Value, end: Value, both: Pointer, out: Pointer
) -> None:
    """An item is a row of `both`, which has the gate's results and then the up's."""
    for row in loop(begin, end):
        for first, length in pieces(size, WIDTH):
            gate, up = ((both + 4 * ((2 * row + side) * size + first)).load(F32[length]) for side in range(2))
            (out + 4 * (row * size + first)).store(ACTIVATIONS[activation](gate) * up)
