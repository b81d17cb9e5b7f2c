"""The block formats, one declaration each."""

from lanewise.formats import i_quants, k_quants
from lanewise.formats.format import BLOCK, Bits, Codebook, Codes, Format, Integers

FORMATS = {format.name: format for format in (i_quants.iq3_s(), i_quants.iq3_xxs(), i_quants.iq2_s(), k_quants.q4_k())}

__all__ = ["BLOCK", "FORMATS", "Bits", "Codebook", "Codes", "Format", "Integers", "find_format"]


def find_format(name: str) -> Format:
    if not isinstance(name, str):
        raise TypeError(f"format must be a name such as 'IQ3_S', not {type(name).__name__}")
    if name not in FORMATS:
        raise ValueError(f"no kernel for the format {name!r}: the formats are {', '.join(FORMATS)}")
    return FORMATS[name]
