"""Queries meet the cache, a page at a time, with a running softmax. Scores are powers of two, not of e.

A query's result depends on nothing but its own numbers: each score and each output is one chain of FMAs, pages sit at
absolute positions, and a masked position adds exactly nothing.
"""

from functools import cache, reduce
from itertools import product
from operator import add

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
    Pointer,
    Target,
    Value,
    constant,
    loop,
    maximum,
    minimum,
    pieces,
    scratch,
    select,
    when,
)
from lanewise.kernels.across import WIDTH, largest
from lanewise.kernels.attention.heads import PAGE, Heads
from lanewise.kernels.attention.partials import Partial, partial_size, shrinking
from lanewise.kernels.elementary import HALF_INFINITY, round_to_even, softmax_weight, tanh
from lanewise.kernels.panels.transpose import transpose
from lanewise.kernels.rows import copy_row

QUERIES_TOGETHER = 24  # that use a part while it is in the first-level cache


class RunningSoftmax:
    """The state of some queries of one KV head. A `cap` other than 0 is a soft one, on the scores."""

    def __init__(self, target: Target, heads: Heads, cap: float) -> None:
        self.target, self.heads, self.cap = target, heads, cap
        self.partials = Partial(heads, scratch(QUERIES_TOGETHER * partial_size(heads)))
        self._firsts, self._lasts = Array(I64, QUERIES_TOGETHER), Array(I64, QUERIES_TOGETHER)
        self._query_size = -(-4 * heads.size // CACHE_LINE) * CACHE_LINE
        self._queries = scratch(QUERIES_TOGETHER * self._query_size)
        self._scores, self._shrinks = scratch(target.float_tokens * 4 * PAGE), Array(F32, target.float_tokens)

    def start(self, index: Value, query: Pointer, first: Value, last: Value) -> None:
        """The query sees these positions, and those between."""
        self._firsts[index], self._lasts[index] = first, last
        copy_row(self.heads.size, query, self._queries + index * self._query_size)

    def values_of(self, part: Pointer) -> Pointer:
        """Latents are turned round on the stack. One that is not finite becomes zero there, as `store_heads` has it."""
        heads = self.heads
        if not heads.latent:
            return part + heads.keys_size
        values, latents = scratch(2 * PAGE * heads.latent), part + 2 * PAGE * (heads.size - heads.latent)
        for dimension, _ in pieces(heads.latent, 8):
            for place, _ in pieces(PAGE, 8):
                square = [(latents + 2 * ((dimension + i) * PAGE + place)).load(U16[8]) for i in range(8)]
                for i, line in enumerate(transpose(square)):
                    finite = select((line & 0x7FFF) < HALF_INFINITY, line, 0)
                    (values + 2 * ((place + i) * heads.latent + dimension)).store(finite)
        return values

    def advance(
        self, first: Value, count: int, part: Pointer, values: Pointer, origin: Value, following: Pointer
    ) -> None:
        """`count` queries take in the part whose first position is `origin`, and prefetch the `following` one."""
        heads, lanes, vector = self.heads, self.target.lanes, self.target.vector(F32)
        start = maximum(reduce(minimum, (self._firsts[first + i] for i in range(count))) - origin, 0)
        stop = minimum(reduce(maximum, (self._lasts[first + i] for i in range(count))) + 1 - origin, PAGE)
        span = min(PAGE, lanes * (8 if count == 1 else 4))  # enough sums to hide the FMA's latency
        scores = [self._scores + i * 4 * PAGE for i in range(count)]
        with when(start < stop):
            first_query = self._queries + first * self._query_size
            queries = [first_query + i * self._query_size for i in range(count)]
            for piece in loop(start // span, (stop + span - 1) // span):
                sums = [[constant(vector, 0)] * (span // lanes) for _ in range(count)]
                halves, ahead = part + 2 * span * piece, following + span * heads.size * piece
                sums = self._add_products(sums, queries, halves, 2 * PAGE, (0, heads.size), ahead)
                self._store(sums, [row + 4 * span * piece for row in scores])
            for i in loop(count):
                self._shrinks[i] = self._weigh(first + i, self._scores + i * 4 * PAGE, origin)
            for column, length in pieces(heads.padded_size, span):
                outputs = [self.partials.after(first).after(i).start + 4 * column for i in range(count)]
                sums = [
                    [(row + 4 * offset).load(vector) * self._shrinks[i] for offset in range(0, length, lanes)]
                    for i, row in enumerate(outputs)
                ]
                halves, ahead = values + 2 * column, following + PAGE * (heads.size + column)
                sums = self._add_products(sums, scores, halves, 2 * heads.padded_size, (start, stop), ahead)
                self._store(sums, outputs)

    def _add_products(
        self,
        initial: list[list[Value]],
        factors: list[Pointer],
        halves: Pointer,
        stride: int,
        steps: tuple[Index, Index],
        ahead: Pointer,
    ) -> list[list[Value]]:
        """`sums[row] += factors[row][step] * halves[step]`, in order.

        It prefetches as much, as two streams: from `ahead` on among a part's keys, and likewise among its values.
        """
        target, sums, vectors = self.target, [Array.of(row) for row in initial], range(len(initial[0]))
        share = target.lanes * len(vectors)
        for step in loop(*steps):
            for stream, offset in product((0, self.heads.keys_size), range(0, share, CACHE_LINE)):
                (ahead + step * share + (stream + offset)).prefetch()
            factor = cache(lambda row: target.broadcast(factors[row] + 4 * step, F32))
            source = halves + step * stride
            column = cache(lambda v: target.widen_halves((source + 2 * target.lanes * v).load(U16[target.lanes])))
            # Whichever there are fewer of stay in registers, while the others pass through one.
            pairs = [(row, v) for v in vectors for row in range(len(sums))]
            for row, v in pairs if len(sums) <= len(vectors) else sorted(pairs):
                sums[row][v] = target.fma(column(v), factor(row), sums[row][v])
        return [[row[v] for v in vectors] for row in sums]

    def _store(self, sums: list[list[Value]], rows: list[Pointer]) -> None:
        for vectors, row in zip(sums, rows, strict=True):
            for index, vector in enumerate(vectors):
                (row + index * self.target.width).store(vector)

    def _weigh(self, index: Value, row: Pointer, origin: Value) -> Value:
        """Turns a query's scores into weights. Returns the factor by which its earlier weights must shrink."""
        scores, parts = Array(F32[WIDTH], 0, row), range(PAGE // WIDTH)
        if self.cap:
            for part in parts:
                scores[part] = tanh(scores[part] / self.cap) * self.cap
        first, last = self._firsts[index] - origin, self._lasts[index] - origin
        with when((last < PAGE - 1) | (first > 0)):
            for part in parts:
                past_first = (constant(I32, range(part * WIDTH, (part + 1) * WIDTH)) - first.to(I32)).view(U32)
                scores[part] = select(past_first <= (last - first).to(U32), scores[part], -np.inf)
        partial = self.partials.after(index)
        before = partial.peak[0]
        peak = maximum(round_to_even(largest(reduce(maximum, (scores[part] for part in parts)))), before)
        shrink = shrinking(before, peak)
        for part in parts:
            scores[part] = softmax_weight(self.target, scores[part] - peak)
        partial.peak[0] = peak
        partial.totals[0] = partial.totals[0] * shrink + reduce(add, (scores[part] for part in parts))
        return shrink
