"""Weights that are floats: of 4 bits under a shared scale, or of 8 to 32 on their own."""

from lanewise.formats.format import BlockFormat, Codes, FloatFormat, Floats, Format, fields, planes

_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def mxfp4() -> BlockFormat:
    exponent, codes = fields(1, 16)
    return BlockFormat("MXFP4", Codes(planes(codes, 16, 4), _TWICE_E2M1), Floats(exponent, kind="E8M0"))


def nvfp4() -> BlockFormat:
    scales, codes = fields(4, 32)
    return BlockFormat("NVFP4", Codes(planes(codes, 8, 4), _TWICE_E2M1), Floats(scales, 1 / 2, "UE4M3"))


FORMATS: list[Format] = [
    mxfp4(),
    nvfp4(),
    FloatFormat("F8_E4M3"),
    FloatFormat("F16"),
    FloatFormat("BF16"),
    FloatFormat("F32"),
]
