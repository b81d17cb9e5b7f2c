"""The IQ family: indices into a codebook under odd scales, and 4-bit codes that are unevenly spaced."""

from lanewise.formats.format import Bits, BlockFormat, Codebook, Codes, Floats, Integers, fields, join, planes

_IQ2_LEVELS = (8, 25, 43)
_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _odd(bits: Bits) -> Integers:
    return Integers(bits, step=2, offset=1)


def _iq1_codebook(indices: Bits, shifts: Bits) -> Codebook:
    """The levels are -1, 0 and 1, and a sign bit shifts them all by plus or minus an eighth."""
    return Codebook("IQ1_S", (-7, 1, 9), indices, shifts, minus=(-9, -1, 7))


def iq1_s() -> BlockFormat:
    """Each 32 weights share a word: the high bits of four indices, a scale, and a shift."""
    d, low, words = fields(2, 32, 16)
    words = words.reshape(8, 16)
    codebook = _iq1_codebook(join(low, words[:, :12].reshape(32, 3)), words[:, 15:])
    return BlockFormat("IQ1_S", codebook, Floats(d, 1 / 8), _odd(words[:, 12:15]))


def iq1_m() -> BlockFormat:
    """Each index has its own shift. Four words have four scales each, and a nibble of `d`."""
    low, nibbles, words = fields(32, 16, 8)
    nibbles, words = nibbles.reshape(32, 4), words.reshape(4, 16)
    codebook = _iq1_codebook(join(low, nibbles[:, :3]), nibbles[:, 3:])
    return BlockFormat("IQ1_M", codebook, Floats(words[:, 12:], 1 / 8), _odd(words[:, :12].reshape(16, 3)))


def iq2_xxs() -> BlockFormat:
    """Each 32 weights have four indices, four sets of 7 signs, and a scale."""
    d, words = fields(2, 64)
    words = words.reshape(8, 64)
    codebook = Codebook("IQ2_XXS", _IQ2_LEVELS, words[:, :32].reshape(32, 8), words[:, 32:60].reshape(32, 7))
    return BlockFormat("IQ2_XXS", codebook, Floats(d, 1 / 8), _odd(words[:, 60:]))


def iq2_xs() -> BlockFormat:
    d, words, scales = fields(2, 64, 8)
    words = words.reshape(32, 16)
    codebook = Codebook("IQ2_XS", _IQ2_LEVELS, words[:, :9], words[:, 9:])
    return BlockFormat("IQ2_XS", codebook, Floats(d, 1 / 8), _odd(scales.reshape(16, 4)))


def iq2_s() -> BlockFormat:
    d, low, signs, high, scales = fields(2, 32, 32, 8, 8)
    codebook = Codebook("IQ2_S", _IQ2_LEVELS, join(low, high.reshape(32, 2)), signs)
    return BlockFormat("IQ2_S", codebook, Floats(d, 1 / 8), _odd(scales.reshape(16, 4)))


def iq3_xxs() -> BlockFormat:
    """Each 32 weights share a word: four sets of 7 signs, and a scale."""
    d, indices, words = fields(2, 64, 32)
    words = words.reshape(8, 32)
    codebook = Codebook("IQ3_XXS", (4, 12, 20, 28, 36, 44, 52, 62), indices, words[:, :28].reshape(32, 7))
    return BlockFormat("IQ3_XXS", codebook, Floats(d, 1 / 4), _odd(words[:, 28:]))


def iq3_s() -> BlockFormat:
    d, low, high, signs, scales = fields(2, 64, 8, 32, 4)
    codebook = Codebook("IQ3_S", (1, 3, 5, 7, 9, 11, 13, 15), join(low, high.reshape(64, 1)), signs)
    return BlockFormat("IQ3_S", codebook, Floats(d), _odd(scales.reshape(8, 4)))


def iq4_nl() -> BlockFormat:
    d, codes = fields(2, 16)
    return BlockFormat("IQ4_NL", Codes(planes(codes, 16, 4), _IQ4_VALUES), Floats(d))


def iq4_xs() -> BlockFormat:
    d, high_scales, low_scales, codes = fields(2, 2, 4, 128)
    scales = Integers(join(low_scales.reshape(8, 4), high_scales.reshape(8, 2)), offset=-32)
    return BlockFormat("IQ4_XS", Codes(planes(codes, 16, 4), _IQ4_VALUES), Floats(d), scales)


FORMATS = [iq1_s(), iq1_m(), iq2_xxs(), iq2_xs(), iq2_s(), iq3_xxs(), iq3_s(), iq4_nl(), iq4_xs()]
