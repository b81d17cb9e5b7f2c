"""The formats of weights: one declaration each, a file to a family."""

from lanewise.formats import floating, i_quants, k_quants, legacy, ternary
from lanewise.formats.format import Bits, BlockFormat, Codebook, Codes, FloatFormat, FloatKind, Floats, Format, Trits

FORMATS: dict[str, Format] = {
    format.name: format for family in (legacy, k_quants, i_quants, ternary, floating) for format in family.FORMATS
}

__all__ = [
    "FORMATS", "Bits", "BlockFormat", "Codebook", "Codes", "FloatFormat", "FloatKind", "Floats", "Format", "Trits",
    "find_format",
]  # fmt: skip


def find_format(name: str) -> Format:
    if not isinstance(name, str):
        raise TypeError(f"format must be a name such as 'IQ3_S', not {type(name).__name__}")
    if name not in FORMATS:
        raise ValueError(f"no kernel for the format {name!r}: the formats are {', '.join(FORMATS)}")
    return FORMATS[name]
