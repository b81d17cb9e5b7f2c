"""Records from activations that ggml has rounded already."""

from typing import NamedTuple

from lanewise.compiler import F32, I8, U16, Kernel, Pointer, Target, Value, loop
from lanewise.formats import BlockFormat
from lanewise.kernels.activations.records import RECORD_SIZE, store_record, to_bytes


class Rounded(NamedTuple):
    """One of ggml's blocks of activations. It starts with its scale."""

    name: str
    length: int
    size: int
    values_at: int


Q8_K, Q8_0, Q8_1 = Rounded("Q8_K", 256, 292, 4), Rounded("Q8_0", 32, 34, 2), Rounded("Q8_1", 32, 36, 4)


def rounded_for(format: BlockFormat) -> Rounded:
    """What ggml multiplies this format by."""
    return Q8_K if format.activation_block == 256 else Q8_1 if format.dmin else Q8_0


@Kernel
def from_ggml(
    target: Target, kind: Rounded, *, begin: Value, end: Value, x: Pointer, cols: Value, tokens: Value, records: Pointer
) -> None:
    """An item is a record."""
    for item in loop(begin, end):
        block = x + (item % tokens * (cols // kind.length) + item // tokens) * kind.size
        length = min(kind.length, target.width)
        parts = [
            to_bytes([(block + kind.values_at + first).load(I8[length])]) for first in range(0, kind.length, length)
        ]
        scale = block.load(F32) if kind is Q8_K else target.widen_halves(block.load(U16).splat(target.lanes))[0]
        store_record(target, records + item * RECORD_SIZE[kind.length], parts, scale)
