"""Vector passes over a row of logits."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf, log

from lanewise.compiler import (
    F32,
    F64,
    I32,
    I64,
    Index,
    Pointer,
    Target,
    Value,
    Variable,
    coerce,
    constant,
    maximum,
    pieces,
    scratch,
    select,
)
from lanewise.kernels.across import WIDTH, add_lanes, largest
from lanewise.kernels.elementary import softmax_weight


def is_finite(x: Value) -> Value:
    return (x > -inf) & (x < inf)


def logarithm(x: Value) -> Value:
    """Of a positive, normal float64, within 1e-12. It is 2 atanh((m - 1) / (m + 1)) for the mantissa m."""
    exponent = (x.view(I64) >> 52) - 1023
    mantissa = (x.view(I64) - (exponent << 52)).view(F64)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square, series = ratio * ratio, constant(F64, 0)
    for order in range(23, 0, -2):
        series = series * square + 2 / order
    return series * ratio + exponent.to(F64) * log(2)


def ids_from(first: Index) -> Value:
    return constant(I32, range(WIDTH)) + coerce(I64, first).to(I32)


@dataclass(frozen=True)
class Logits:
    start: Pointer
    size: int

    def vectors(self) -> Iterator[tuple[Index, Value]]:
        """Each one's first id, and its logits. The last is filled up with tokens that cannot be drawn."""
        for first, length in pieces(self.size, WIDTH):
            source = self.start + 4 * first
            if length < WIDTH:
                rest, source = source.load(F32[length]), scratch(4 * WIDTH)
                source.store(constant(F32[WIDTH], -inf))
                source.store(rest)
            yield first, source.load(F32[WIDTH])

    def peak(self) -> Value:
        """It passes over a NaN."""
        peaks = Variable(constant(F32[WIDTH], -inf))
        for _, vector in self.vectors():
            peaks.value = maximum(vector, peaks.value)
        return largest(peaks.value)

    def first_with(self, logit: Value) -> Value:
        """The lowest id that has this logit, or the size if none has."""
        from_end = Variable(constant(I32[WIDTH], 0))
        for first, vector in self.vectors():
            from_end.value = maximum(select(vector.equals(logit), self.size - ids_from(first), 0), from_end.value)
        return self.size - largest(from_end.value).to(I64)

    def total_weight(self, target: Target, peak: Value, factor: Value | float, out: Pointer | None = None) -> Value:
        """The sum of `2 ** ((logit - peak) * factor)`, in float64. `out` gets its terms, and may be the row itself."""
        sums = Variable(constant(F64[WIDTH], 0))
        for first, vector in self.vectors():
            weights = softmax_weight(target, (vector - peak) * factor)
            sums.value += weights.to(F64)
            if out is not None:
                (out + 4 * first).store(weights)
        return add_lanes(sums.value)
