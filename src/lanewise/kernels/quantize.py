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

# A record: the int8 values in lane order, their int16 sums by 16 and by 32, the float32 scale, and then the start of
# every run, for each of the target's centred runs.
SUMS = {16: 256, 32: 288}
SCALE = 304
STARTS = (320, 384)
RECORD_SIZE = 576  # an odd number of cache lines, so that tokens do not compete for the same cache sets

_INFINITY = 0x7F800000


def peak_bits(vectors: list[Value]) -> Value:
    """The bits of the largest magnitude. Compared as integers, a NaN is larger than any number: it is not lost."""
    peak = reduce(maximum, (vector.view(I32) & 0x7FFFFFFF for vector in vectors))
    while (half := peak.type.length // 2) > 1:
        peak = maximum(peak.shuffle(range(half)), peak.shuffle(range(half, 2 * half)))
    return maximum(peak[0], peak[1])


@Kernel
def quantize(
    target: Target, *, begin: Value, end: Value, x: Pointer, x_stride: Value, tokens: Value, records: Pointer
) -> None:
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
        by_run = {1: concatenate(sums)}  # two int16 for each run of this many vectors, at most 16 * 127 each
        for vectors in (2, 4, 8):
            halves = by_run[vectors // 2].view(I32)
            even, odd = (halves.shuffle(range(i, halves.type.length, 2)).view(I16) for i in range(2))
            by_run[vectors] = even + odd
        for size, offset in SUMS.items():
            (record + offset).store(add_neighbours(by_run[size // 4]))
        for run, offset in zip(target.centred_runs, STARTS, strict=True):
            (record + offset).store(target.run_starts(by_run[run.vectors], run.bias))
