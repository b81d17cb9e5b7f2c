"""The TQ family: 256 weights of -1, 0 or 1 under one float16 scale."""

from lanewise.formats.format import BlockFormat, Codes, Floats, Trits, fields, planes


def tq1_0() -> BlockFormat:
    first, second, last, d = fields(32, 16, 4, 2)
    return BlockFormat("TQ1_0", Trits([(first, 5), (second, 5), (last, 4)]), Floats(d))


def tq2_0() -> BlockFormat:
    codes, d = fields(64, 2)
    return BlockFormat("TQ2_0", Codes(planes(codes, 32, 2), range(-1, 3)), Floats(d))


FORMATS = [tq1_0(), tq2_0()]
