"""Queries meet the cache, a tile at a time, with a running softmax.

A query's result depends on nothing but its own numbers: each score and each output is one chain of FMAs, tiles sit at
absolute positions, and a masked position adds exactly nothing.
"""

from collections.abc import Sequence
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
    Kernel,
    Pointer,
    Target,
    Value,
    Variable,
    constant,
    forever,
    in_batches,
    loop,
    maximum,
    minimum,
    pieces,
    scratch,
    select,
    when,
)
from lanewise.kernels.across import WIDTH, add_lanes, largest
from lanewise.kernels.attention.heads import TILE, Heads
from lanewise.kernels.elementary import NEGLIGIBLE, ROUNDER, round_to_even, softmax_weight, two_to_the_whole
from lanewise.kernels.tokens import Token

QUERIES_TOGETHER = 24  # that use a tile while it is in the first-level cache


@Kernel
def attend(
    target: Target,
    heads: Heads,
    *,
    begin: Value,
    end: Value,
    tokens: Pointer,
    count: Value,
    layer: Value,
    rows: Pointer,
    window: Value,
    out: Pointer,
) -> None:
    """An item is a query: by key head, then token, then member of the group. Scores are powers of two, not of e.

    A query sees the last `window` positions, its own among them.
    """
    queries, done = _Queries(target, heads, window), Variable(begin)
    with forever() as break_if:
        first = done.value
        break_if(first >= end)
        key_head, leader = first // (count * heads.group), Token.load(tokens, first // heads.group % count)
        stop = minimum(minimum(end, first + QUERIES_TOGETHER), (key_head + 1) * count * heads.group)
        with forever() as enough_if:
            item = done.value
            enough_if(item >= stop)
            index, head = item // heads.group % count, key_head * heads.group + item % heads.group
            token = Token.load(tokens, index)
            enough_if(token.sequence.differs(leader.sequence))
            query, place = rows + 4 * (index * heads.row + head * heads.size), index * heads.queries + head
            queries.start(item - first, query, token.position, place)
            done.value = item + 1

        taken, cached = done.value - first, leader.state(layer)
        oldest, newest = maximum(leader.position - window + 1, 0) // TILE, queries.positions[taken - 1] // TILE
        for tile in loop(oldest, newest + 1):
            following = heads.part(cached, tile + 1, key_head)
            following = following.unless(tile.equals(newest), heads.part(cached, oldest, key_head + 1))
            for batch in in_batches(taken, target.float_tokens):
                queries.advance(batch, heads.part(cached, tile, key_head), tile * TILE, following)
        for query_index in loop(taken):
            queries.finish(query_index, out)


class _Queries:
    """The running state of some queries that read the same keys."""

    def __init__(self, target: Target, heads: Heads, window: Value) -> None:
        self.target, self.heads, self.window = target, heads, window
        self.positions, self.places = Array(I64, QUERIES_TOGETHER), Array(I64, QUERIES_TOGETHER)
        self.peaks, self.totals = Array(F32, QUERIES_TOGETHER), Array(F32[WIDTH], QUERIES_TOGETHER)
        self._queries, self._outputs = (scratch(QUERIES_TOGETHER * 4 * heads.padded_size) for _ in range(2))
        self._scores, self._shrinks = scratch(target.float_tokens * 4 * TILE), Array(F32, target.float_tokens)

    def _row(self, rows: Pointer, index: Index) -> Pointer:
        return rows + index * (4 * self.heads.padded_size)

    def start(self, index: Value, query: Pointer, position: Value, place: Value) -> None:
        self.positions[index], self.places[index] = position, place
        self.peaks[index], self.totals[index] = float(np.finfo(np.float32).min), 0
        for first, length in pieces(self.heads.size, WIDTH):
            (self._row(self._queries, index) + 4 * first).store((query + 4 * first).load(F32[length]))
            (self._row(self._outputs, index) + 4 * first).store(constant(F32[WIDTH], 0))

    def finish(self, index: Value, out: Pointer) -> None:
        total, own = add_lanes(self.totals[index]), out + self.places[index] * 4 * self.heads.size
        for first, length in pieces(self.heads.size, WIDTH):
            # A masked position can turn -0 into 0, so no -0 is let out.
            (own + 4 * first).store((self._row(self._outputs, index) + 4 * first).load(F32[length]) / total + 0.0)

    def advance(self, batch: Sequence[Index], part: Pointer, origin: Value, following: Pointer) -> None:
        """Takes in the tile whose first position is `origin`, and prefetches the `following` one."""
        heads, lanes, vector = self.heads, self.target.lanes, self.target.vector(F32)
        start = maximum(self.positions[batch[0]] - self.window + 1 - origin, 0)
        stop = minimum(self.positions[batch[-1]] + 1 - origin, TILE)
        span = min(TILE, lanes * (8 if len(batch) == 1 else 4))  # enough sums to hide the FMA's latency
        scores, values = [self._scores + i * 4 * TILE for i in range(len(batch))], part + heads.keys_size
        with when(start < stop):
            queries = [self._row(self._queries, batch[0]) + i * 4 * heads.padded_size for i in range(len(batch))]
            for piece in loop(start // span, (stop + span - 1) // span):
                sums = [[constant(vector, 0)] * (span // lanes) for _ in batch]
                halves, ahead = part + 2 * span * piece, following + span * heads.size * piece
                sums = self._add_products(sums, queries, halves, 2 * TILE, (0, heads.size), ahead)
                self._store(sums, [row + 4 * span * piece for row in scores])
            for i in loop(len(batch)):
                self._shrinks[i] = self._weigh(batch[0] + i, self._scores + i * 4 * TILE, origin)
            for first, length in pieces(heads.padded_size, span):
                outputs = [self._row(self._outputs, index) + 4 * first for index in batch]
                sums = [
                    [(row + 4 * column).load(vector) * self._shrinks[i] for column in range(0, length, lanes)]
                    for i, row in enumerate(outputs)
                ]
                halves, ahead = values + 2 * first, following + TILE * (heads.size + first)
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
        scores, age, parts = Array(F32[WIDTH], 0, row), self.positions[index] - origin, range(TILE // WIDTH)
        with when((age < TILE - 1) | (age >= self.window)):
            for part in parts:
                ages = (age.to(I32) - constant(I32, range(part * WIDTH, (part + 1) * WIDTH))).view(U32)
                scores[part] = select(ages < self.window.to(U32), scores[part], -np.inf)
        # The peak is a whole number, so the shrinking is by a power of two, and exact.
        before = self.peaks[index]
        peak = maximum(round_to_even(largest(reduce(maximum, (scores[part] for part in parts)))), before)
        shrink = select(before - peak >= NEGLIGIBLE, two_to_the_whole(before - peak + ROUNDER), 0)
        for part in parts:
            scores[part] = softmax_weight(self.target, scores[part] - peak)
        self.peaks[index] = peak
        self.totals[index] = self.totals[index] * shrink + reduce(add, (scores[part] for part in parts))
        return shrink
