"""Activations as Q10 integers, cut into signed bytes. Each plane of bytes is multiplied as a token of its own."""

import numpy as np

from lanewise.compiler import (
    F32,
    F64,
    I8,
    I32,
    Array,
    Kernel,
    Pointer,
    Target,
    Value,
    Variable,
    constant,
    loop,
    maximum,
    select,
)
from lanewise.kernels.activations.records import (
    INFINITY,
    RECORD_SIZE,
    load_block,
    peak_bits,
    source_of,
    store_record,
    to_bytes,
)
from lanewise.kernels.elementary import ROUNDER, round_to_even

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
        peak, total = Variable(constant(I32, 0)), Variable(constant(F64[target.lanes], 0))
        for block in loop(cols // BLOCK):
            vectors = load_block(target, x + (token * cols + block * BLOCK) * 4, BLOCK)
            sizes = [(vector.view(I32) & 0x7FFFFFFF).view(F32) for vector in vectors]
            while len(sizes) > 1:  # an overflow here is harmless: such input is refused
                sizes = [first + second for first, second in zip(sizes[::2], sizes[1::2], strict=True)]
            peak.value = maximum(peak.value, peak_bits(vectors))
            total.value += sizes[0].to(F64)
        found = peak.value.view(F32).to(F64), sum((total.value[i] for i in range(1, target.lanes)), total.value[0])
        for index, number in enumerate(found):
            (out + token * 16 + 8 * index).store(select(peak.value < INFINITY, number, 0))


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
    rest = Array(target.vector(F32), BLOCK // target.lanes)
    for item in loop(begin, end):
        source = source_of(item, BLOCK, x, cols, order, tokens)
        finite = peak_bits(load_block(target, source, BLOCK)) < INFINITY
        for index in loop(BLOCK // target.lanes):
            rest[index] = round_to_even(select(finite, (source + index * target.width).load(rest.type), 0) * ONE)
        for plane in loop(planes):
            parts = Array(target.vector(I8), BLOCK // target.width)
            for part in loop(BLOCK // target.width):
                digits = []
                for index in (part * 4 + i for i in range(4)):
                    above = round_to_even(rest[index] * (1 / 256))
                    digit = rest[index] - above * 256.0  # exact, from -128 to 128; as a byte, 128 is -128
                    rest[index] = select(digit < 128, above, above + 1.0)
                    digits.append((digit + ROUNDER).view(I32))
                parts[part] = to_bytes(digits)
            record = records + (item * planes + plane) * RECORD_SIZE[BLOCK]
            values = [parts[part] for part in range(BLOCK // target.width)]
            store_record(target, record, values, select(finite, constant(F32, 0), np.nan))
            (record + PLANES).store(planes)
