"""Activations as Q10 integers, cut into signed bytes. Each plane of bytes is multiplied as a token of its own."""

from functools import reduce

import numpy as np

from lanewise.compiler import (
    F32,
    F64,
    I32,
    Array,
    Kernel,
    Pointer,
    Target,
    Value,
    Variable,
    constant,
    each,
    loop,
    maximum,
    select,
    when,
)
from lanewise.kernels.across import add_lanes, largest
from lanewise.kernels.activations.records import (
    INFINITY,
    RECORD_SIZE,
    load_block,
    peak_bits,
    source_of,
    store_record,
    to_bytes,
)
from lanewise.kernels.elementary import round_to_even

BLOCK = 256
ONE = 1024
PLANES = 260  # where a record has the call's number of planes, as int64


def planes_for(peak: float) -> int:
    """Digits run from -128 to 127, so n of them reach 127 * (256 ** n - 1) / 255 either way."""
    planes, top = 1, round(peak * ONE)
    while top > 127 * (256**planes - 1) // 255:
        planes += 1
    return planes


@Kernel
def survey(target: Target, *, begin: Value, end: Value, x: Pointer, cols: Value, out: Pointer) -> None:
    """An item is a token. Writes two float64 for it: its largest magnitude, and the sum of its magnitudes.

    A token that is not finite counts as zeros. The sum is within a part in a million.
    """
    for token in loop(begin, end):
        peak, total = Variable(constant(target.vector(I32), 0)), Variable(constant(F64[target.lanes], 0))
        for block in loop(cols // BLOCK):
            bits = [v.view(I32) & 0x7FFFFFFF for v in load_block(target, x + (token * cols + block * BLOCK) * 4, BLOCK)]
            peak.value = reduce(maximum, bits, peak.value)
            sizes = [vector.view(F32) for vector in bits]
            while len(sizes) > 1:  # an overflow here is harmless: such input is refused
                sizes = [first + second for first, second in zip(sizes[::2], sizes[1::2], strict=True)]
            total.value += sizes[0].to(F64)
        top = largest(peak.value)
        for index, number in enumerate((top.view(F32).to(F64), add_lanes(total.value))):
            (out + token * 16 + 8 * index).store(select(top < INFINITY, number, 0))


def _take_three_digits(rest: Array, digits: Array, count: int, are_last: Value) -> None:
    """From whole numbers in float32, which keep what is above them. Each digit is a byte, with 128 added."""
    with when(are_last):
        for index in each(count):
            digits[index] = rest[index].to(I32) + 0x808080
    with when(~are_last):
        for index in loop(count):
            above = round_to_even(rest[index] * 2.0**-24)
            digits[index] = (rest[index] - above * 2.0**24).to(I32) + 0x808080
            rest[index] = above + (digits[index] >> 24).to(F32)  # exact: only a small `above` gets a carry


@Kernel
def cut_into_planes(
    target: Target,
    *,
    begin: Value,
    end: Value,
    x: Pointer,
    cols: Value,
    order: Pointer,
    tokens: Value,
    records: Pointer,
    planes: Value,
) -> None:
    """An item is a block of a token, and gives `planes` records, the lowest digits first.

    A record's scale is 0, or NaN where the block is not finite.
    """
    count = BLOCK // target.lanes
    rest, digits = Array(target.vector(F32), count), Array(target.vector(I32), count)
    for item in loop(begin, end):
        source = source_of(item, BLOCK, x, cols, order, tokens)
        finite = peak_bits(load_block(target, source, BLOCK)) < INFINITY
        for index in loop(count):
            rest[index] = round_to_even(select(finite, (source + index * target.width).load(rest.type), 0) * ONE)
        for plane in loop(planes):
            with when((plane % 3).equals(0)):
                _take_three_digits(rest, digits, count, plane + 3 >= planes)
            shift, record = (plane % 3 * 8).to(I32), records + (item * planes + plane) * RECORD_SIZE[BLOCK]
            values = [to_bytes([digits[first + i] >> shift for i in range(4)]) ^ -128 for first in range(0, count, 4)]
            store_record(target, record, values, select(finite, constant(F32, 0), np.nan))
            (record + PLANES).store(planes)
