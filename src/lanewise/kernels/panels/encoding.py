"""How a format's values become the bytes that a target's dot instruction takes."""

from collections.abc import Mapping
from math import gcd
from typing import NamedTuple

from lanewise.compiler import Run, Target
from lanewise.formats import BlockFormat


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
    for run in target.centred_runs if format.activation_block == 256 else ():
        limit = run.bias * 127 // target.largest_activation
        fits = all(-limit <= value < run.bias for value in values.values())
        if fits and plain.run.vectors <= run.vectors <= format.sub_block // 4:
            return Encoding({code: value + run.bias for code, value in values.items()}, step, 0, run)
    return plain
