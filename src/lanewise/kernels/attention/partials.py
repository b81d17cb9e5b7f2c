"""A query's softmax over some of its positions, before the division. Those of its segments are merged in order."""

from typing import NamedTuple

import numpy as np

from lanewise.compiler import (
    CACHE_LINE,
    F32,
    Array,
    Index,
    Pointer,
    Target,
    Value,
    constant,
    maximum,
    pieces,
    select,
    when,
)
from lanewise.kernels.across import WIDTH, add_lanes
from lanewise.kernels.attention.heads import Heads
from lanewise.kernels.elementary import NEGLIGIBLE, ROUNDER, round_to_even, softmax_weight, two_to_the_whole
from lanewise.kernels.rows import copy_row


def partial_size(heads: Heads) -> int:
    return 4 * heads.padded_size + 4 * WIDTH + CACHE_LINE


def shrinking(peak: Value, higher: Value) -> Value:
    """The factor that takes weights from one peak to another. Peaks are whole numbers, so it is a power of two."""
    return select(peak - higher >= NEGLIGIBLE, two_to_the_whole(peak - higher + ROUNDER), 0)


class Partial(NamedTuple):
    """In memory: the weighted sum of the values, the weights' running sums, and the peak that they are relative to."""

    heads: Heads
    start: Pointer

    def after(self, count: Index) -> Partial:
        return Partial(self.heads, self.start + count * partial_size(self.heads))

    @property
    def totals(self) -> Array:
        return Array(F32[WIDTH], 0, self.start + 4 * self.heads.padded_size)

    @property
    def peak(self) -> Array:
        return Array(F32, 0, self.start + 4 * (self.heads.padded_size + WIDTH))

    def clear(self) -> None:
        for first, _ in pieces(self.heads.padded_size + WIDTH, WIDTH):
            (self.start + 4 * first).store(constant(F32[WIDTH], 0))
        self.peak[0] = float(np.finfo(np.float32).min)

    def open(self, target: Target, sinks: Pointer, query: Value) -> None:
        """Clears it but for its head's sink, which is a score with no value. `sinks` may be null."""
        self.clear()
        with when(sinks.address.differs(0)):
            sink = (sinks + 4 * (query % self.heads.queries)).load(F32)
            self.peak[0] = peak = round_to_even(sink)
            self.totals.start.store(softmax_weight(target, sink - peak))

    def copy(self, other: Partial) -> None:
        copy_row(partial_size(self.heads) // 4, other.start, self.start)

    def merge(self, later: Partial) -> None:
        """Merging one that is clear, or into one, changes no bit."""
        peak = maximum(later.peak[0], self.peak[0])
        own_factor, later_factor = shrinking(self.peak[0], peak), shrinking(later.peak[0], peak)
        for first, _ in pieces(self.heads.padded_size + WIDTH, WIDTH):
            own, other = ((each.start + 4 * first).load(F32[WIDTH]) for each in (self, later))
            (self.start + 4 * first).store(own * own_factor + other * later_factor)
        self.peak[0] = peak

    def divide_into(self, out: Pointer) -> None:
        total = add_lanes(self.totals[0])
        for first, length in pieces(self.heads.value_size, WIDTH):
            # A masked position can turn -0 into 0, so no -0 is let out.
            (out + 4 * first).store((self.start + 4 * first).load(F32[length]) / total + 0.0)
