"""Floats to blocks of Q8_0, Q4_0 or Q4_K, with the least squared error that a short search finds.

Each lane has a block of its own. There is no FMA here, so the bytes are the same on every CPU.
"""

from collections.abc import Callable, Iterator
from itertools import product

import numpy as np

from lanewise.compiler import (
    CACHE_LINE,
    F32,
    I32,
    I64,
    U16,
    U32,
    Array,
    Index,
    Kernel,
    Pointer,
    Target,
    Value,
    Variable,
    constant,
    loop,
    maximum,
    minimum,
    select,
    table,
    when,
)
from lanewise.formats import BlockFormat, Codes
from lanewise.kernels.across import largest
from lanewise.kernels.elementary import HALF_INFINITY, ROUNDER, to_half
from lanewise.kernels.panels.regroup import write_rows
from lanewise.kernels.panels.transpose import four_words

_STRETCHES = np.linspace(14.2, 16.2, 9, dtype=np.float32)  # how many steps to try to span a sub-block's range with


def _nearest(x: Value, lowest: int, highest: int) -> Value:
    return minimum(maximum(x, lowest), highest) + ROUNDER - ROUNDER


def _inverse(x: Value) -> Value:
    return select(x.differs(0), 1.0 / x, 0)


def _as_half(target: Target, x: Value) -> tuple[Value, Value]:
    """The bits of the nearest float16, and its value."""
    bits = to_half(x)
    return bits, target.widen_halves(bits.to(U16))


def _round_block(target: Target, x: Array, codes: Array, d: Value, values: range, first_code: int) -> list[Value]:
    """Each weight gets the value nearest to it under `d` as it will be stored."""
    bits, stored = _as_half(target, d)
    inverse = _inverse(stored)
    for i in _unrolled(32):
        codes[i] = _nearest(x[i] * inverse, values[0], values[-1]).to(I32) + (first_code - values[0])
    return [bits]


def _unrolled(count: int) -> Iterator[Index]:
    return (4 * run + i for run in loop(count // 4) for i in range(4))


def _range(x: Array) -> tuple[Value, Value]:
    """Of 32 weights and of zero."""
    low, high = (Variable(constant(x.type, 0)) for _ in range(2))
    for run in loop(8):
        a, b, c, d = (x[4 * run + i] for i in range(4))
        low.value = minimum(low.value, minimum(minimum(a, b), minimum(c, d)))
        high.value = maximum(high.value, maximum(maximum(a, b), maximum(c, d)))
    return low.value, high.value


def _q8_0(target: Target, x: Array, codes: Array) -> list[Value]:
    low, high = _range(x)
    return _round_block(target, x, codes, maximum(-low, high) / 127.0, range(-127, 128), -127)


def _q4_0(target: Target, x: Array, codes: Array) -> list[Value]:
    """The weight that is furthest from zero gets -8, the value that has no opposite."""
    low, high = _range(x)
    return _round_block(target, x, codes, select(-low > high, low, high) / -8.0, range(-8, 8), 0)


def _sums(x: Array, terms: Callable[[Value], list[Value]], count: int) -> list[Value]:
    totals = Array.of([constant(x.type, 0)] * count)
    for run in loop(8):
        for index, (a, b, c, d) in enumerate(zip(*(terms(x[4 * run + i]) for i in range(4)), strict=True)):
            totals[index] += (a + b) + (c + d)
    return [totals[index] for index in range(count)]


def _keep_better(best: Array, *found: Value) -> None:
    """The first number is the error."""
    better = found[0] < best[0]
    for index, number in enumerate(found):
        best[index] = select(better, number, best[index])


def _fit_line(x: Array) -> tuple[Value, Value]:
    """A scale, and an offset to subtract, for 32 weights: least squares on the codes that each stretch gives them."""
    (low, high), (sum_x,) = _range(x), _sums(x, lambda weight: [weight], 1)
    best = Array.of([constant(x.type, np.inf), (high - low) / 15.0, -low])
    for index in loop(len(_STRETCHES)):
        inverse = _inverse(high - low) * (table(_STRETCHES) + 4 * index).load(F32)

        def terms(weight: Value) -> list[Value]:
            code = _nearest((weight - low) * inverse, 0, 15)
            return [code, code * code, code * weight]

        sum_q, sum_qq, sum_qx = _sums(x, terms, 3)
        spread = sum_qq * 32.0 - sum_q * sum_q
        offset = maximum((sum_q * sum_qx - sum_qq * sum_x) * _inverse(spread), 0)
        scale = (sum_qx + offset * sum_q) * _inverse(sum_qq)
        error = select(spread > 0, offset * sum_x - scale * sum_qx, np.inf)  # less the sum of squared weights
        _keep_better(best, error, scale, offset)
    return best[1], best[2]


def _q4_k(target: Target, x: Array, codes: Array) -> list[Value]:
    lines, integers = [Array(x.type, 8) for _ in range(2)], [Array(codes.type, 8) for _ in range(2)]
    peaks = Array.of([constant(x.type, 0)] * 2)
    for sub_block in loop(8):
        for which, number in enumerate(_fit_line(x.after(32 * sub_block))):
            lines[which][sub_block], peaks[which] = number, maximum(peaks[which], number)
    (d_bits, d), (dmin_bits, dmin) = (_as_half(target, peaks[which] / 63.0) for which in range(2))

    for sub_block in loop(8):
        own, zero = x.after(32 * sub_block), constant(x.type, 0)
        best = Array.of([zero + np.inf, zero, zero])
        for nudge in loop(9):  # the 6-bit scale and min, each as rounded, one lower and one higher
            scale, lowered = (
                _nearest(line[sub_block] * _inverse(unit) + (step - 1).to(I32).to(F32), 0, 63)
                for line, unit, step in zip(lines, (d, dmin), (nudge // 3, nudge % 3), strict=True)
            )
            size, offset, inverse = d * scale, dmin * lowered, _inverse(d * scale)

            def squared_miss(weight: Value) -> list[Value]:
                miss = _nearest((weight + offset) * inverse, 0, 15) * size - (weight + offset)
                return [miss * miss]

            _keep_better(best, *_sums(own, squared_miss, 1), scale, lowered)
        offset, inverse = dmin * best[2], _inverse(d * best[1])
        for i in _unrolled(32):
            codes[32 * sub_block + i] = _nearest((own[i] + offset) * inverse, 0, 15).to(I32)
        integers[0][sub_block], integers[1][sub_block] = best[1].to(I32), best[2].to(I32)
    return [d_bits, dmin_bits, *(integers[which][i] for which, i in product(range(2), range(8)))]


# Each fills in the codes, and returns the block's other numbers.
QUANTIZERS = {"Q8_0": _q8_0, "Q4_0": _q4_0, "Q4_K": _q4_k}


@Kernel
def quantize(
    target: Target,
    format: BlockFormat,
    *,
    begin: Value,
    end: Value,
    floats: Pointer,
    blocks: Value,
    raw: Pointer,
    failed: Pointer,
) -> None:
    """An item is a block for each lane. Sets `failed` if a weight is not finite, or a scale does not fit float16."""
    assert isinstance(format.weights, Codes)
    numbers = [bits for part in (*format.floats, *format.integers, format.weights) for bits in part.bits]  # type: ignore[attr-defined]
    held = np.array([np.pad(bits, (0, 32 - len(bits)), constant_values=-1) for bits in numbers])
    x, codes = Array(target.vector(F32), format.block), Array(target.vector(I32), format.block)
    for item in loop(begin, end):
        first, peak = item * target.lanes, Variable(constant(codes.type, 0))
        rows = [floats + minimum(first + lane, blocks - 1) * (4 * format.block) for lane in range(target.lanes)]
        for run in loop(format.block // 4):
            for line in range(0, 4 * target.width, CACHE_LINE):  # the next item's blocks, as one stream
                (rows[0] + (format.block + 4 * run) * target.width + (2048 + line)).prefetch()
            for i, column in enumerate(four_words([row + 16 * run for row in rows])):
                x[4 * run + i], peak.value = column.view(F32), maximum(peak.value, column.view(I32) & 0x7FFFFFFF)
        others = QUANTIZERS[format.name](target, x, codes)

        halves = [bits & 0x7FFF for bits in others[: len(format.floats)]]
        too_large = largest(maximum(halves[0], halves[-1])) >= HALF_INFINITY
        with when(too_large | (largest(peak.value) >= int(np.float32(2**32).view(np.int32)))):
            failed.store(constant(I64, 1))
        write_rows(
            target,
            lambda word: (others[word] if word < len(others) else codes[word - len(others)]).view(U32),
            held,
            lambda lane: raw + (first + lane) * format.block_bytes,
            minimum(blocks - first, target.lanes),
        )
