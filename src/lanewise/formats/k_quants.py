"""The K family: 256 evenly spaced codes, with integer scales under a float16 one."""

import numpy as np

from lanewise.formats.format import Bits, BlockFormat, Codes, Floats, Integers, fields, join, planes


def q2_k() -> BlockFormat:
    scales, codes, d, dmin = fields(16, 64, 2, 2)
    weights = Codes(planes(codes, 32, 2), range(4))
    return BlockFormat("Q2_K", weights, Floats(d), Integers(scales[:, :4]), Floats(dmin), Integers(scales[:, 4:]))


def q3_k() -> BlockFormat:
    high, low, low_scales, high_scales, d = fields(32, 64, 8, 4, 2)
    scales = Integers(join(planes(low_scales, 8, 4), planes(high_scales, 4, 2)), offset=-32)
    return BlockFormat("Q3_K", Codes(join(planes(low, 32, 2), planes(high, 32, 1)), range(-4, 4)), Floats(d), scales)


def _six_bits(whole: Bits, nibbles: Bits) -> Integers:
    """Four numbers have a byte each, and lend its top two bits to the other four."""
    return Integers(np.vstack([whole[:, :6], join(nibbles, whole[:, 6:])]))


def q4_k() -> BlockFormat:
    d, dmin, scales, mins, rest, codes = fields(2, 2, 4, 4, 4, 128)
    weights = Codes(planes(codes, 32, 4), range(16))
    return BlockFormat(
        "Q4_K", weights, Floats(d), _six_bits(scales, rest[:, :4]), Floats(dmin), _six_bits(mins, rest[:, 4:])
    )


def q5_k() -> BlockFormat:
    d, dmin, scales, mins, rest, high, low = fields(2, 2, 4, 4, 4, 32, 128)
    weights = Codes(join(planes(low, 32, 4), planes(high, 32, 1)), range(32))
    return BlockFormat(
        "Q5_K", weights, Floats(d), _six_bits(scales, rest[:, :4]), Floats(dmin), _six_bits(mins, rest[:, 4:])
    )


def q6_k() -> BlockFormat:
    low, high, scales, d = fields(128, 64, 16, 2)
    weights = Codes(join(planes(low, 64, 4), planes(high, 32, 2)), range(-32, 32))
    return BlockFormat("Q6_K", weights, Floats(d), Integers(scales, signed=True))


FORMATS = [q2_k(), q3_k(), q4_k(), q5_k(), q6_k()]
