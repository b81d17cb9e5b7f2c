"""How a format's values become the bytes that a target's dot instruction takes."""

from collections.abc import Mapping
from math import gcd
from typing import NamedTuple

from lanewise.compiler import Run, Target
from lanewise.formats import BlockFormat, Codes
from lanewise.kernels.panels.layout import BlockLayout


class Encoding(NamedTuple):
    """`value = step * (byte[code] - run.bias) + lowest`, where the byte is unsigned unless it is `signed`."""

    byte: Mapping[int, int]
    step: int
    lowest: int
    run: Run
    signed: bool = False


def from_zero(target: Target, format: BlockFormat) -> Encoding:
    """The smallest bytes. They are often the codes themselves, but each block must be corrected for `lowest`.

    The run has no vectors where even one pair of products could saturate.
    """
    values = format.weights.values
    lowest = min(values.values())
    step = gcd(*(value - lowest for value in values.values()))
    byte = {code: (value - lowest) // step for code, value in values.items()}
    longest = min(format.sub_block // 4, target.longest_run(max(byte.values())))
    return Encoding(byte, step, lowest, Run(1 << longest.bit_length() >> 1))


def choose_encoding(target: Target, format: BlockFormat) -> Encoding:
    plain, step = from_zero(target, format), gcd(*format.weights.values.values())
    if plain.lowest == 0:
        return plain
    values = {code: value // step for code, value in format.weights.values.items()}
    if (target.signed_run >= plain.run.vectors and target.signed_run > 1) or plain.run.vectors == 0:
        run = Run(min(target.signed_run, format.sub_block // 4))
        return Encoding({code: value % 256 for code, value in values.items()}, step, 0, run, signed=True)
    # Centring needs no correction, and halves a sum's worst case: so use it wherever the runs are no shorter.
    # A small block's correction is one FMA, which is less than changing bytes that are the codes themselves.
    keeps_bytes = format.activation_block == 32 and all(byte == code for code, byte in plain.byte.items())
    for run in target.centred_runs[format.activation_block]:
        limit = run.bias * 127 // target.largest_activation
        fits = all(-limit <= value < run.bias for value in values.values())
        byte = {code: value + run.bias for code, value in values.items()}
        if keeps_bytes and byte != plain.byte:
            continue
        if fits and plain.run.vectors <= run.vectors <= format.sub_block // 4:
            return Encoding(byte, step, 0, run)
    return plain


def stored_offset(target: Target, layout: BlockLayout) -> int:
    """What packing adds to codes that are whole bytes, so that the int8 product can take them as they lie."""
    weights = layout.format.weights
    if layout.mapped or not isinstance(weights, Codes) or weights.bits.shape[1] < 8:
        return 0
    return choose_encoding(target, layout.format).byte[0]
