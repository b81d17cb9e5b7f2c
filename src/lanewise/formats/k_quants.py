"""The K family: evenly spaced codes, with integer scales under a float16 one."""

import numpy as np

from lanewise.formats.format import Codes, Format, Integers, fields, join


def q4_k() -> Format:
    """Eight sub-blocks, each with a 6-bit scale and min. A run of 32 bytes holds two, in its low and high nibbles."""
    d, dmin, scales, mins, nibbles, codes = fields(2, 2, 4, 4, 4, 128)
    return Format(
        "Q4_K",
        d=d,
        dmin=dmin,
        scales=Integers(np.vstack([scales[:, :6], join(nibbles[:, :4], scales[:, 6:])])),
        mins=Integers(np.vstack([mins[:, :6], join(nibbles[:, 4:], mins[:, 6:])])),
        weights=Codes(codes.reshape(4, 32, 2, 4).swapaxes(1, 2).reshape(256, 4)),
    )
