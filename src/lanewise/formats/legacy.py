"""The small blocks: evenly spaced codes under one float16 scale."""

from lanewise.formats.format import BlockFormat, Codes, Floats, fields, join, planes


def q4_0() -> BlockFormat:
    d, codes = fields(2, 16)
    return BlockFormat("Q4_0", Codes(planes(codes, 16, 4), range(-8, 8)), Floats(d))


def q4_1() -> BlockFormat:
    d, lowest, codes = fields(2, 2, 16)
    return BlockFormat("Q4_1", Codes(planes(codes, 16, 4), range(16)), Floats(d), dmin=Floats(lowest, -1))


def q5_0() -> BlockFormat:
    d, high, low = fields(2, 4, 16)
    return BlockFormat("Q5_0", Codes(join(planes(low, 16, 4), high.reshape(32, 1)), range(-16, 16)), Floats(d))


def q5_1() -> BlockFormat:
    d, lowest, high, low = fields(2, 2, 4, 16)
    codes = Codes(join(planes(low, 16, 4), high.reshape(32, 1)), range(32))
    return BlockFormat("Q5_1", codes, Floats(d), dmin=Floats(lowest, -1))


def q8_0() -> BlockFormat:
    d, codes = fields(2, 32)
    return BlockFormat("Q8_0", Codes(codes, [*range(128), *range(-128, 0)]), Floats(d))


def q1_0() -> BlockFormat:
    d, codes = fields(2, 16)
    return BlockFormat("Q1_0", Codes(codes.reshape(128, 1), (-1, 1)), Floats(d))


def q2_0() -> BlockFormat:
    d, codes = fields(2, 16)
    return BlockFormat("Q2_0", Codes(codes.reshape(64, 2), range(-1, 3)), Floats(d))


FORMATS = [q4_0(), q4_1(), q5_0(), q5_1(), q8_0(), q1_0(), q2_0()]
