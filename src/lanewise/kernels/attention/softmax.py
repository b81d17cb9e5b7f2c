"""Queries meet the cache, a page at a time, with a running softmax. Scores are powers of two, not of e.

A query's result depends on nothing but its own numbers: each score and each output is one chain of sums, pages sit at
absolute positions, and a masked position adds exactly nothing.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, partial, reduce
from itertools import product
from operator import add

import numpy as np

from lanewise.compiler import (
    CACHE_LINE,
    F32,
    I32,
    I64,
    U32,
    Array,
    Index,
    Pointer,
    Target,
    Type,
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
from lanewise.kernels.elementary import round_to_even, softmax_weight, tanh

QUERIES_TOGETHER = 24  # that use a part while it is in the first-level cache

type Sums = list[list[Value]]  # vectors, for each query of a batch


class RunningSoftmax(ABC):
    """The state of some queries of one KV head. A `cap` other than 0 is a soft one, on the scores.

    There is a subclass for each type of cache. A *step* of a sum takes two bytes of the cache for each lane.
    """

    sum_type: Type

    def __init__(self, target: Target, heads: Heads, cap: float) -> None:
        self.target, self.heads, self.cap = target, heads, cap
        self.batch = target.schedule.float_tokens  # the most queries that advance together
        self.partials = Partial(heads, scratch(QUERIES_TOGETHER * partial_size(heads)))
        self._firsts, self._lasts = Array(I64, QUERIES_TOGETHER), Array(I64, QUERIES_TOGETHER)
        self._query_size = -(-4 * heads.size // CACHE_LINE) * CACHE_LINE
        self._queries = scratch(QUERIES_TOGETHER * self._query_size)
        self._scores, self._shrinks = (
            scratch(target.schedule.float_tokens * 4 * PAGE),
            Array(F32, target.schedule.float_tokens),
        )

    def start(self, index: Value, query: Pointer, first: Value, last: Value) -> None:
        """The query sees these positions, and those between."""
        self._firsts[index], self._lasts[index] = first, last
        self._keep_query(index, query, self._queries + index * self._query_size)

    def values_of(self, part: Pointer) -> Pointer:
        return part + self.heads.keys_size

    def advance(
        self, first: Value, count: int, part: Pointer, values: Pointer, origin: Value, following: Pointer
    ) -> None:
        """`count` queries take in the part whose first position is `origin`, and prefetch the `following` one."""
        heads, lanes, vector = self.heads, self.target.lanes, self.target.vector(self.sum_type)
        depth = 2 // heads.element_size  # the products in a step
        key_steps, value_steps = heads.size // depth, PAGE // depth
        start = maximum(reduce(minimum, (self._firsts[first + i] for i in range(count))) - origin, 0)
        stop = minimum(reduce(maximum, (self._lasts[first + i] for i in range(count))) + 1 - origin, PAGE)
        span = min(PAGE, lanes * (8 if count == 1 else 4))  # enough sums to hide the FMA's latency
        scores = [self._scores + i * 4 * PAGE for i in range(count)]
        with when(start < stop):
            first_query = self._queries + first * self._query_size
            queries = [first_query + i * self._query_size for i in range(count)]
            for piece in loop(start // span, (stop + span - 1) // span):
                sums = [[constant(vector, 0)] * (span // lanes) for _ in range(count)]
                keys, ahead = part + 2 * span * piece, following + span * key_steps * piece
                sums = self._add_products(sums, queries, keys, 2 * PAGE, (0, key_steps), ahead)
                self._store(sums, [row + 4 * span * piece for row in scores])
            for offset in range(heads.scales_offset, heads.part_size, CACHE_LINE):
                (following + offset).prefetch()
            for i in loop(count):
                self._weigh(first, i, part, origin)
            steps = start // depth, (stop + depth - 1) // depth
            for column, length in pieces(heads.padded_size, span):
                outputs = [self.partials.after(first).after(i).start + 4 * column for i in range(count)]
                ahead = following + value_steps * (heads.size + column)
                add_values = partial(
                    self._add_products,
                    factors=scores,
                    cached=values + 2 * column,
                    stride=2 * heads.padded_size,
                    steps=steps,
                    ahead=ahead,
                )
                self._store(self._new_outputs(outputs, length // lanes, add_values), outputs)

    @abstractmethod
    def _keep_query(self, index: Value, query: Pointer, out: Pointer) -> None:
        """As factors, of four bytes for each step."""

    @abstractmethod
    def _read(self, source: Pointer) -> Value:
        """A step of the cache, for each lane."""

    @abstractmethod
    def _multiply_add(self, cached: Value, factor: Value, total: Value) -> Value:
        """`factor` has the same four bytes in each lane."""

    @abstractmethod
    def _weigh(self, first: Value, i: Value, part: Pointer, origin: Value) -> None:
        """Turns the sums with the keys into the factors of the values, for the query `first + i`."""

    @abstractmethod
    def _new_outputs(self, outputs: list[Pointer], vectors: int, add_values: Callable[[Sums], Sums]) -> Sums:
        """Some columns of each query's outputs, shrunk, with the part's values added."""

    def _shrunk(self, outputs: list[Pointer], vectors: int) -> Sums:
        rows = [Array(self.target.vector(F32), 0, row) for row in outputs]
        return [[row[v] * self._shrinks[i] for v in range(vectors)] for i, row in enumerate(rows)]

    def _add_products(
        self,
        initial: Sums,
        factors: list[Pointer],
        cached: Pointer,
        stride: int,
        steps: tuple[Index, Index],
        ahead: Pointer,
    ) -> Sums:
        """`sums[row] += factors[row][step] * cached[step]`, in order.

        It prefetches as much, as two streams: from `ahead` on among a part's keys, and likewise among its values.
        """
        target, sums, vectors = self.target, [Array.of(row) for row in initial], range(len(initial[0]))
        share = target.lanes * len(vectors)
        for step in loop(*steps):
            for stream, offset in product((0, self.heads.keys_size), range(0, share, CACHE_LINE)):
                (ahead + step * share + (stream + offset)).prefetch()
            factor = cache(lambda row: target.broadcast(factors[row] + 4 * step, self.sum_type))
            source = cached + step * stride
            column = cache(lambda v: self._read(source + 2 * target.lanes * v))
            # Whichever there are fewer of stay in registers, while the others pass through one.
            pairs = [(row, v) for v in vectors for row in range(len(sums))]
            for row, v in pairs if len(sums) <= len(vectors) else sorted(pairs):
                sums[row][v] = self._multiply_add(column(v), factor(row), sums[row][v])
        return [[row[v] for v in vectors] for row in sums]

    def _store(self, sums: Sums, rows: list[Pointer]) -> None:
        for vectors, row in zip(sums, rows, strict=True):
            for index, vector in enumerate(vectors):
                (row + index * self.target.width).store(vector)

    def _row(self, i: Value) -> Array:
        """The scores of a batch's query, and then its weights."""
        return Array(F32[WIDTH], 0, self._scores + i * 4 * PAGE)

    def _exponentiate(self, index: Value, scores: Array, origin: Value) -> Value:
        """Turns a query's scores into weights. Returns the factor by which its earlier weights must shrink."""
        parts = range(PAGE // WIDTH)
        if self.cap:
            for part in parts:
                scores[part] = tanh(scores[part] / self.cap) * self.cap
        first, last = self._firsts[index] - origin, self._lasts[index] - origin
        with when((last < PAGE - 1) | (first > 0)):
            for part in parts:
                past_first = (constant(I32, range(part * WIDTH, (part + 1) * WIDTH)) - first.to(I32)).view(U32)
                scores[part] = select(past_first <= (last - first).to(U32), scores[part], -np.inf)
        so_far = self.partials.after(index)
        before = so_far.peak[0]
        peak = maximum(round_to_even(largest(reduce(maximum, (scores[part] for part in parts)))), before)
        shrink = shrinking(before, peak)
        for part in parts:
            scores[part] = softmax_weight(self.target, scores[part] - peak)
        so_far.peak[0] = peak
        so_far.totals[0] = so_far.totals[0] * shrink + reduce(add, (scores[part] for part in parts))
        return shrink
