"""Decodes bytes that hold base-3 digits."""

from lanewise.compiler import I8, U8, U16, Pointer, Target, Value, constant, select
from lanewise.formats import Trits
from lanewise.kernels.panels.layout import BlockLayout


def _leading_digit(fraction: Value) -> Value:
    """`fraction` has 128 added, so that signed comparisons, which every CPU has, can place it among the thirds."""
    below = [select(fraction.view(I8) < third - 128, constant(fraction.type, -1), 0) for third in (86, 171)]
    return below[0] + below[1] + 2


def decode_trits(target: Target, layout: BlockLayout, trits: Trits, block: Pointer) -> list[Value]:
    """All the block's vectors of digits. Tripling a fraction, modulo 256, drops its leading digit."""
    vectors: list[Value] = []
    for stream, (_, digits) in zip(layout.trits, trits.runs, strict=True):
        fractions = [stored + 128 for stored in stream.read_all(target, block)]
        if len(fractions) > 1:
            for _ in range(digits):
                vectors += map(_leading_digit, fractions)
                fractions = [fraction + fraction + fraction for fraction in fractions]
            continue
        # Four bytes of four digits are one group: its vector j has the digits of byte j.
        for j in range(4):
            words = fractions[0].shuffle(i - i % 4 + j for i in range(target.width)).view(U16)
            even, odd = (constant(U16, [3**digit, 3 ** (digit + 2)] * target.lanes) for digit in range(2))
            vectors.append(_leading_digit((words * even & 0xFF | (words & 0xFF00) * odd).view(U8)))
    return vectors
