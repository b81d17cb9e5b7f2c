"""A causal convolution, with a few taps for each channel.

Its state is a log of its inputs: those that it still needs of the settled tokens, and then those of the guesses.
"""

from collections.abc import Sequence
from functools import reduce
from operator import mul
from typing import NamedTuple

from lanewise.compiler import F32, Index, Kernel, Pointer, Target, Value, constant, loop, pieces, scratch, when
from lanewise.kernels.across import WIDTH
from lanewise.kernels.elementary import silu
from lanewise.kernels.rows import copy_row
from lanewise.kernels.tokens import MOST_GUESSES, Span

MAX_TAPS = 8  # they are unrolled
BAND = 512  # channels in a work item


class Convolution(NamedTuple):
    """Where its operands are in each token's row of floats."""

    channels: int
    taps: int
    row_size: int
    factors: tuple[int, ...]  # the first column of each; their product is the input
    gate: int | None = None  # the first column of what multiplies the result; with none, SiLU is applied

    @property
    def bands(self) -> int:
        return -(-self.channels // BAND)

    @property
    def entry_size(self) -> int:
        """A token's bytes in the log."""
        return 4 * self.channels * len(self.factors)

    @property
    def state_size(self) -> int:
        return (self.taps - 1 + MOST_GUESSES) * self.entry_size

    def logged(self, log: Pointer, index: Index) -> list[Pointer]:
        return [log + index * self.entry_size + 4 * self.channels * place for place in range(len(self.factors))]


@Kernel
def convolve(
    target: Target,
    shape: Convolution,
    *,
    begin: Value,
    end: Value,
    spans: Pointer,
    count: Value,
    offset: Value,
    rows: Pointer,
    filters: Pointer,
    out: Pointer,
) -> None:
    """An item is a band and a span, by band. `filters` has a row for each tap, the oldest first, and then the bias."""
    whole, rest = divmod(shape.channels, BAND)
    zeros = scratch(4 * BAND)
    for first, length in pieces(BAND, WIDTH):
        (zeros + 4 * first).store(constant(F32[length], 0))
    for item in loop(begin, end):
        band, span = item // count, Span.load(spans, item % count)
        skip = band * 4 * BAND
        operands = _Band(shape, span, offset + skip, rows + skip, zeros)
        for width, applies in (BAND if whole else 0, band < whole), (rest, band.equals(whole)):
            if width:
                with when(applies):
                    _filter(target, operands, width, filters + skip, out + skip)
                    _log(operands, width)


class _Band(NamedTuple):
    """Some channels of one span's tokens."""

    shape: Convolution
    span: Span
    offset: Value  # in a state
    rows: Pointer
    zeros: Pointer

    def row(self, step: Value) -> Pointer:
        return self.rows + (self.span.first + step) * 4 * self.shape.row_size

    def factors(self, step: Value) -> list[Pointer]:
        """Steps count from the span's first token. Earlier ones are in the log, or are before the text's start."""
        shape, span = self.shape, self.span
        logged = shape.logged(span.source + self.offset, span.replay + shape.taps - 1 + step)
        earlier = [each.unless(span.source.address.equals(0), self.zeros) for each in logged]
        fed = [self.row(step) + 4 * column for column in shape.factors]
        return [new.unless(step < 0, old) for new, old in zip(fed, earlier, strict=True)]


def _product(factors: Sequence[Pointer], first: Index, length: int) -> Value:
    return reduce(mul, [(each + 4 * first).load(F32[length]) for each in factors])


def _filter(target: Target, band: _Band, width: int, filters: Pointer, out: Pointer) -> None:
    shape = band.shape
    for step in loop(band.span.count):
        window = [band.factors(step - back) for back in reversed(range(shape.taps))]
        result = out + (band.span.first + step) * 4 * shape.channels
        for first, length in pieces(width, 2 * target.lanes):
            weights = [(filters + 4 * (first + i * shape.channels)).load(F32[length]) for i in range(shape.taps + 1)]
            total = weights.pop()
            for factors, weight in zip(window, weights, strict=True):
                total = target.fma(_product(factors, first, length), weight, total)
            if shape.gate is None:
                total = silu(total)
            else:
                total *= (band.row(step) + 4 * (first + shape.gate)).load(F32[length])
            (result + 4 * first).store(total)


def _log(band: _Band, width: int) -> None:
    shape, span = band.shape, band.span
    oldest = span.settled - (shape.taps - 1)
    with when(oldest < span.count):
        for step in loop(oldest, span.count):
            places = shape.logged(span.destination + band.offset, step - oldest)
            for factor, place in zip(band.factors(step), places, strict=True):
                copy_row(width, factor, place)
