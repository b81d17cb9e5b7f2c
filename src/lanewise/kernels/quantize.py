"""Rounds activations to int8, a block of 256 at a time.

The result is [blocks, tokens] records, which every format and target reads alike.
"""

from functools import reduce

import numpy as np

from lanewise.compiler import (
    F32,
    I8,
    I16,
    I32,
    Kernel,
    Pointer,
    Target,
    Value,
    add_neighbours,
    concatenate,
    constant,
    loop,
    maximum,
    select,
)
from lanewise.formats import BLOCK
from lanewise.kernels.elementary import ROUNDER
from lanewise.kernels.panels.layout import lane_order

# A record: the int8 values in lane order, their int16 sums by 16 and by 32, and the float32 scale.
SUMS = {16: 256, 32: 288}
SCALE = 304
RECORD_SIZE = 320

_INFINITY = 0x7F800000


def peak_bits(vectors: list[Value]) -> Value:
    """The bits of the largest magnitude. Compared as integers, a NaN is larger than any number: it is not lost."""
    peak = reduce(maximum, (vector.view(I32) & 0x7FFFFFFF for vector in vectors))
    while (half := peak.type.length // 2) > 1:
        peak = maximum(peak.shuffle(range(half)), peak.shuffle(range(half, 2 * half)))
    return maximum(peak[0], peak[1])


@Kernel
def quantize(target: Target, *, begin: Value, end: Value, x: Pointer, x_stride: Value, tokens: Value, records: Pointer):
    """An item is a record."""
    for item in loop(begin, end):
        source = x + item % tokens * x_stride + item // tokens * (4 * BLOCK)
        record = records + item * RECORD_SIZE

        def load(first: int, count: int, source: Pointer = source) -> list[Value]:
            return [(source + 4 * i).load(target.vector(F32)) for i in range(first, first + count, target.lanes)]

        peak = peak_bits(load(0, BLOCK))
        inverse = 127.0 / peak.view(F32)
        # Where `inverse` overflows, the scale is zero, and so is the block.
        (record + SCALE).store(select(peak < _INFINITY, 1.0 / inverse, np.nan))
        usable = (peak < _INFINITY) & (inverse.view(I32) < _INFINITY)
        keep = select(usable, constant(I8, -1), 0)

        sums = []
        order = lane_order(np.arange(target.width)).ravel().tolist()
        for first in range(0, BLOCK, target.width):
            rounded = [(vector * inverse + ROUNDER).view(I32) for vector in load(first, target.width)]
            values = concatenate(rounded).to(I8).shuffle(order) & keep
            (record + first).store(values)
            sums.append(target.multiply_bytes(constant(target.vector(I8), 1), values))
        by_16 = add_neighbours(add_neighbours(add_neighbours(concatenate(sums))))  # at most 16 * 127
        (record + SUMS[16]).store(by_16)
        (record + SUMS[32]).store(add_neighbours(by_16))
        assert by_16.type == I16[16]
