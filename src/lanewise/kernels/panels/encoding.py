"""How a format's signed values become the unsigned bytes that a target's dot instruction takes."""

from collections.abc import Mapping
from math import gcd
from typing import NamedTuple

from lanewise.compiler import Run, Target
from lanewise.formats import Format


class Encoding(NamedTuple):
    """`value = step * (unsigned[code] - run.bias) + lowest`."""

    unsigned: Mapping[int, int]
    step: int
    lowest: int
    run: Run


def from_zero(target: Target, format: Format) -> Encoding:
    """The smallest bytes. They are often the codes themselves, but each block must be corrected for `lowest`."""
    values = format.weights.values
    lowest = min(values.values())
    step = gcd(*(value - lowest for value in values.values()))
    unsigned = {code: (value - lowest) // step for code, value in values.items()}
    longest = target.longest_run(max(unsigned.values()))
    assert longest > 0, f"a pair of {format.name}'s products could saturate"
    return Encoding(unsigned, step, lowest, Run(min(format.sub_block // 4, 1 << longest.bit_length() - 1)))


def choose_encoding(target: Target, format: Format) -> Encoding:
    """Centring needs no correction, and halves a sum's worst case: so use it wherever the runs are no shorter."""
    plain, values = from_zero(target, format), format.weights.values
    step = gcd(*values.values())
    reach = max(abs(value) for value in values.values()) // step
    for run in target.centred_runs:
        if plain.lowest and reach < run.bias and plain.run.vectors <= run.vectors <= format.sub_block // 4:
            return Encoding({code: value // step + run.bias for code, value in values.items()}, step, 0, run)
    return plain
