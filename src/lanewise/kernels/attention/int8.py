"""The 8-bit cache. Queries and weights are rounded to 16 bits, so its sums are exact integers.

Keys have a few dimensions that are far larger than the rest, and would set their scale. So keys and queries are both
turned by a Hadamard matrix, which spreads those out and changes no product.
"""

from collections.abc import Callable
from functools import reduce

import numpy as np

from lanewise.compiler import (
    F32,
    I8,
    I16,
    I32,
    U16,
    Array,
    Pointer,
    Target,
    Value,
    Variable,
    constant,
    loop,
    maximum,
    minimum,
    pieces,
    scratch,
    select,
    square_root,
)
from lanewise.kernels.across import WIDTH, add_lanes, largest
from lanewise.kernels.attention.heads import PAGE, SCALES_SIZE, Heads
from lanewise.kernels.attention.softmax import QUERIES_TOGETHER, RunningSoftmax, Sums
from lanewise.kernels.elementary import ROUNDER
from lanewise.kernels.rows import copy_row

_LARGEST_CACHED = 127
_LARGEST_FACTOR = 16383  # so that the longest head's sum fits int32
_LEAST_PEAK = 2.0**-100  # so that a scale has a finite inverse
_SCALES_TRIED = 8
_LONGEST_TURN = 128  # dimensions
_BFLOAT_NAN = 0x7FC0


def _turn_length(heads: Heads) -> int:
    """The largest power of two that divides a head."""
    return min(heads.size & -heads.size, _LONGEST_TURN)


def _hadamard(vector: Value) -> Value:
    """Its squared length grows by as many times as it has elements."""
    places = range(vector.type.length)
    for distance in (1 << level for level in range(len(places).bit_length() - 1)):
        signs = constant(F32, [-1.0 if place & distance else 1.0 for place in places])
        vector = vector * signs + vector.shuffle(place ^ distance for place in places)
    return vector


class _Head:
    """A copy of a key, a value or a query, padded with zeros."""

    def __init__(self, heads: Heads, source: Pointer, turned: bool) -> None:
        self._size, self._start = heads.padded_size, scratch(4 * heads.padded_size)
        (self._start + 4 * (self._size - WIDTH)).store(constant(F32[WIDTH], 0))
        if turned:
            for first, length in pieces(heads.size, _turn_length(heads)):
                (self._start + 4 * first).store(_hadamard((source + 4 * first).load(F32[length])))
        else:
            copy_row(heads.size, source, self._start)

    def peak(self) -> Value:
        """The largest magnitude. As bits, so that a NaN is the largest of all."""
        peaks = Variable(constant(F32[WIDTH], _LEAST_PEAK).view(I32))
        for first, _ in pieces(self._size, WIDTH):
            peaks.value = maximum(peaks.value, (self._start + 4 * first).load(I32[WIDTH]) & 0x7FFFFFFF)
        return largest(peaks.value).view(F32)

    def best_scale(self, peak: Value) -> Value:
        """Of a few bfloat16 from the least that cannot overflow, the one that rounds with the least error."""
        least = ((peak / _LARGEST_CACHED).view(I32) + 0xFFFF) >> 16
        best, least_error = Variable(least), Variable(constant(F32, np.inf))
        for step in loop(_SCALES_TRIED):
            bits = least + step.to(I32)
            error = self._error(_widened(bits))
            best.value = select(error < least_error.value, bits, best.value)
            least_error.value = minimum(error, least_error.value)
        return best.value.to(U16)

    def _error(self, scale: Value) -> Value:
        inverse, squares = 1.0 / scale, Variable(constant(F32[WIDTH], 0))
        for first, _ in pieces(self._size, WIDTH):
            x = (self._start + 4 * first).load(F32[WIDTH]) * inverse
            lost = x + ROUNDER - ROUNDER - x
            squares.value += lost * lost
        return square_root(add_lanes(squares.value)) * scale

    def round_into(self, integers: Array, scale: Value) -> None:
        inverse = 1.0 / scale
        for first, _ in pieces(self._size, WIDTH):
            rounded = _nearest((self._start + 4 * first).load(F32[WIDTH]) * inverse)
            integers.after(first).start.store(rounded.to(integers.type))


def _nearest(x: Value) -> Value:
    """In the low 16 bits."""
    return (x + ROUNDER).view(I32)


def _widened(bfloats: Value) -> Value:
    return (bfloats.to(I32) << 16).view(F32)


def store_int8(target: Target, heads: Heads, key: Pointer, value: Pointer, part: Pointer, place: Value) -> None:
    """If either is not finite, the key's scale is NaN, which reaches just the queries that see this position."""

    def rounded(head: _Head) -> tuple[Array, Value, Value]:
        peak, integers = head.peak(), Array(I8, heads.padded_size)
        scale = head.best_scale(peak)
        head.round_into(integers, _widened(scale))
        return integers, scale, peak < np.inf

    keys, key_scale, is_key_finite = rounded(_Head(heads, key, turned=True))
    values, value_scale, is_value_finite = rounded(_Head(heads, value, turned=False))
    scales = part + heads.scales_offset + 2 * place
    scales.store(select(is_key_finite & is_value_finite, key_scale, _BFLOAT_NAN))
    (scales + SCALES_SIZE).store(select(is_value_finite, value_scale, 0))
    pairs = Array(U16, 0, keys.start)
    for first, length in pieces(heads.size // 2, 8):
        for offset in range(length):
            (part + 2 * (first * PAGE + place) + 2 * offset * PAGE).store(pairs.after(first)[offset])
    line = part + heads.keys_size + place // 2 * (2 * heads.padded_size) + place % 2
    for first, length in pieces(heads.padded_size, 8):  # by bytes, since another thread may have the next position
        for offset in range(length):
            (line + 2 * first + 2 * offset).store(values.after(first)[offset])


class Int8Softmax(RunningSoftmax):
    sum_type = I32

    def __init__(self, target: Target, heads: Heads, cap: float) -> None:
        super().__init__(target, heads, cap)
        self.batch = max(self.batch - 1, 1)  # a product needs a register of its own before it is added
        self._query_scales, self._weight_scales = Array(F32, QUERIES_TOGETHER), Array(F32, target.schedule.float_tokens)

    def _keep_query(self, index: Value, query: Pointer, out: Pointer) -> None:
        head = _Head(self.heads, query, turned=True)
        scale = head.peak() / _LARGEST_FACTOR
        head.round_into(Array(I16, 0, out), scale)
        self._query_scales[index] = select(scale < np.inf, scale / _turn_length(self.heads), np.nan)

    def _read(self, source: Pointer) -> Value:
        return source.load(I8[2 * self.target.lanes]).to(I16)

    def _multiply_add(self, cached: Value, factor: Value, total: Value) -> Value:
        return self.target.multiply_words(total, cached, factor)

    def _weigh(self, first: Value, i: Value, part: Pointer, origin: Value) -> None:
        row, vectors = self._row(i), range(PAGE // WIDTH)
        key_scales = Array(U16[WIDTH], 0, part + self.heads.scales_offset)
        value_scales = key_scales.after(len(vectors))
        for v in vectors:
            row[v] = row[v].view(I32).to(F32) * _widened(key_scales[v]) * self._query_scales[first + i]
        self._shrinks[i] = self._exponentiate(first + i, row, origin)
        # A masked position's scale may never have been written.
        weights = [select(row[v] > 0, row[v] * _widened(value_scales[v]), 0) for v in vectors]
        peak = maximum(largest(reduce(maximum, weights)), _LEAST_PEAK)
        self._weight_scales[i] = peak / _LARGEST_FACTOR
        inverse, factors = _LARGEST_FACTOR / peak, Array(I16[WIDTH], 0, row.start)
        for v in vectors:
            factors[v] = _nearest(weights[v] * inverse).to(I16)

    def _new_outputs(self, outputs: list[Pointer], vectors: int, add_values: Callable[[Sums], Sums]) -> Sums:
        sums = add_values([[constant(self.target.vector(I32), 0)] * vectors for _ in outputs])
        shrunk, scales = self._shrunk(outputs, vectors), self._weight_scales
        return [
            [self.target.fma(sums[i][v].to(F32), scales[i], shrunk[i][v]) for v in range(vectors)]
            for i in range(len(outputs))
        ]
