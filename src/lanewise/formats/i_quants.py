"""The IQ family: indices into a codebook of magnitudes, with separate signs and odd scales."""

from lanewise.formats.format import Codebook, Format, Integers, fields, join


def iq3_s() -> Format:
    """A 9-bit index for each 4 weights, and a scale for each 32."""
    d, low, high, signs, scales = fields(2, 64, 8, 32, 4)
    return Format(
        "IQ3_S",
        d=d,
        scales=Integers(scales.reshape(8, 4), step=2, offset=1),
        weights=Codebook("IQ3_S", (1, 3, 5, 7, 9, 11, 13, 15), join(low, high.reshape(64, 1)), signs),
    )


def iq3_xxs() -> Format:
    """An 8-bit index for each 4 weights. Each 32 share a word that holds four sets of 7 signs, then their scale."""
    d, indices, words = fields(2, 64, 32)
    words = words.reshape(8, 32)
    return Format(
        "IQ3_XXS",
        d=d,
        d_factor=1 / 4,
        scales=Integers(words[:, 28:], step=2, offset=1),
        weights=Codebook("IQ3_XXS", (4, 12, 20, 28, 36, 44, 52, 62), indices, words[:, :28].reshape(32, 7)),
    )


def iq2_s() -> Format:
    """A 10-bit index for each 8 weights, and a scale for each 16."""
    d, low, signs, high, scales = fields(2, 32, 32, 8, 8)
    return Format(
        "IQ2_S",
        d=d,
        d_factor=1 / 8,
        scales=Integers(scales.reshape(16, 4), step=2, offset=1),
        weights=Codebook("IQ2_S", (8, 25, 43), join(low, high.reshape(32, 2)), signs),
    )
