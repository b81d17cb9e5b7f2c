"""Gated DeltaNet: a short convolution, and then a scan that keeps a matrix for each value head.

For each token, `S = decay * S`, then `S += k (beta * (v - k S))`, and the output is `q S`. There is only this stepwise
form, and each column of S has a lane to itself, so the bits do not depend on how a text is cut into passes.

A head's *part* of a recurrent state has S, in strips of columns, and then a log of `Entry`s: those that the
convolution still needs of the settled tokens, and those of the guesses.
"""

from math import e, log2, sqrt
from typing import NamedTuple

from lanewise.compiler import (
    CACHE_LINE,
    F32,
    Float,
    Index,
    Kernel,
    Pointer,
    Target,
    Value,
    Variable,
    constant,
    loop,
    maximum,
    pieces,
    scratch,
    square_root,
    when,
)
from lanewise.kernels.across import WIDTH
from lanewise.kernels.elementary import sigmoid, silu, softmax_weight, softplus
from lanewise.kernels.rows import copy_row, dot, normalize_row
from lanewise.kernels.tokens import MOST_GUESSES, Span

MAX_HEAD_SIZE, MAX_TAPS = 256, 8  # which bound what the scan keeps on the stack
_STRIP = 32  # columns of S, which stay in the L1 cache for a tile of tokens
_TILE = MOST_GUESSES + 1
_LENGTH_EPSILON = 1e-6  # whatever the norms' epsilon is


class DeltaHeads(NamedTuple):
    keys: int  # and as many queries
    values: int
    key_size: int
    value_size: int
    taps: int  # of the convolution
    tiled: bool  # whether value heads take the key heads in turn, or else in groups

    def key_head(self, head: Index) -> Index:
        return head % self.keys if self.tiled else head // (self.values // self.keys)

    @property
    def channels(self) -> int:
        """Floats in a token's queries, keys and values. Its gates, betas and alphas follow them."""
        return 2 * self.keys * self.key_size + self.values * self.value_size

    @property
    def row(self) -> int:
        return self.channels + self.values * (self.value_size + 2)

    @property
    def own_channels(self) -> int:
        """Those that one value head reads."""
        return 2 * self.key_size + self.value_size

    def columns(self, head: Index) -> tuple[Index, Index, Index]:
        """Where a value head's query, key and value are among the channels."""
        query, keys = self.key_head(head) * self.key_size, self.keys * self.key_size
        return query, query + keys, head * self.value_size + 2 * keys

    @property
    def matrix_size(self) -> int:
        return 4 * self.key_size * self.value_size

    @property
    def entry_size(self) -> int:
        return -(-4 * (self.own_channels + 2) // CACHE_LINE) * CACHE_LINE

    @property
    def log_length(self) -> int:
        return self.taps - 1 + MOST_GUESSES

    @property
    def part_size(self) -> int:
        return self.matrix_size + self.log_length * self.entry_size


class Entry(NamedTuple):
    """What one value head takes from one token."""

    query: Pointer
    key: Pointer
    value: Pointer
    beta: Pointer
    decay: Pointer  # or alpha, until it is prepared

    @staticmethod
    def at(heads: DeltaHeads, array: Pointer, index: Index) -> "Entry":
        start, end = array + index * heads.entry_size, heads.own_channels
        return Entry(*(start + 4 * first for first in (0, heads.key_size, 2 * heads.key_size, end, end + 1)))


@Kernel
def scan(
    target: Target,
    heads: DeltaHeads,
    *,
    begin: Value,
    end: Value,
    spans: Pointer,
    count: Value,
    offset: Value,
    rows: Pointer,
    filters: Pointer,
    rates: Pointer,
    biases: Pointer,
    norm: Pointer,
    epsilon: Float,
    out: Pointer,
) -> None:
    """An item is a value head and a span, by head: spans differ in length, and each thread should have some of all.

    `filters` is `[head, tap, own channel]`. A head's decay is `exp(rate * softplus(alpha + bias))`.
    """
    past, ring_length = heads.taps - 1, heads.log_length + 1
    ring, tile = scratch(ring_length * heads.entry_size), scratch(_TILE * heads.entry_size)
    spare = scratch(4 * heads.key_size * _STRIP)

    def recent(step: Index) -> Entry:
        """Steps count from the first token that is replayed."""
        return Entry.at(heads, ring, (step + past) % ring_length)

    for item in loop(begin, end):
        head, span = item // count, Span.load(spans, item % count)
        place, is_new = offset + head * heads.part_size, span.source.address.equals(0)
        destination = span.destination + place
        source = (span.source + place).unless(is_new, destination)
        with when(is_new):
            for first, length in pieces(heads.part_size // 4, WIDTH):
                (destination + 4 * first).store(constant(F32[length], 0))
        with when(span.replay + past > 0):
            for index in loop(span.replay + past):
                _copy(heads, Entry.at(heads, source + heads.matrix_size, index), recent(index - past))

        steps, settled = span.replay + span.count, span.replay + span.settled
        first_row, tiles = span.first - span.replay, (steps + _TILE - 1) // _TILE
        for index in loop(tiles):
            stop = steps - (tiles - 1 - index) * _TILE  # the last tile is a whole one, so it has all the guesses
            start = maximum(stop - _TILE, 0)
            for step in loop(start, stop):
                with when(step >= span.replay):
                    _fetch(heads, head, rows + (first_row + step) * 4 * heads.row, recent(step))
                window, entry = (
                    [recent(step - back) for back in range(past, -1, -1)],
                    Entry.at(heads, tile, step - start),
                )
                _convolve(target, heads, window, filters + head * 4 * heads.taps * heads.own_channels, entry)
                _prepare(target, heads, window[-1], (rates + 4 * head).load(F32), (biases + 4 * head).load(F32), entry)
            for column, width in pieces(heads.value_size, _STRIP):
                strip = 4 * heads.key_size * column
                for step in loop(start, stop):
                    old = (destination + strip).unless(step.equals(0), source + strip).unless(step > settled, spare)
                    new = (destination + strip).unless(step >= settled, spare)
                    _advance(target, heads, Entry.at(heads, tile, step - start), column, width, old, new)
            for step in loop(start, stop):
                with when(step >= span.replay):
                    gate = rows + 4 * ((first_row + step) * heads.row + heads.channels + head * heads.value_size)
                    result = out + ((first_row + step) * heads.values + head) * 4 * heads.value_size
                    _finish(heads, Entry.at(heads, tile, step - start).value, norm, epsilon, gate, result)

        with when(steps - settled + past > 0):
            for index in loop(steps - settled + past):
                _copy(heads, recent(settled - past + index), Entry.at(heads, destination + heads.matrix_size, index))


def _copy(heads: DeltaHeads, entry: Entry, to: Entry) -> None:
    copy_row(heads.own_channels + 2, entry.query, to.query)


def _fetch(heads: DeltaHeads, head: Value, row: Pointer, to: Entry) -> None:
    beta = head + heads.channels + heads.values * heads.value_size
    columns = *heads.columns(head), beta, beta + heads.values
    for column, size, field in zip(columns, (heads.key_size, heads.key_size, heads.value_size, 1, 1), to, strict=True):
        copy_row(size, row + 4 * column, field)


def _convolve(target: Target, heads: DeltaHeads, window: list[Entry], filters: Pointer, to: Entry) -> None:
    for first, length in pieces(heads.own_channels, _STRIP):
        total = constant(F32[length], 0)
        for tap, entry in enumerate(window):
            weight = (filters + 4 * (first + tap * heads.own_channels)).load(F32[length])
            total = target.fma((entry.query + 4 * first).load(F32[length]), weight, total)
        (to.query + 4 * first).store(silu(total))


def _prepare(target: Target, heads: DeltaHeads, raw: Entry, rate: Value, bias: Value, entry: Entry) -> None:
    for side, scale in (entry.query, 1 / sqrt(heads.key_size)), (entry.key, 1.0):
        factor = scale / square_root(dot(heads.key_size, side, side) + _LENGTH_EPSILON)
        for first, length in pieces(heads.key_size, WIDTH):
            (side + 4 * first).store((side + 4 * first).load(F32[length]) * factor)
    entry.beta.store(sigmoid(raw.beta.load(F32)))
    entry.decay.store(softmax_weight(target, softplus(raw.decay.load(F32) + bias) * rate * log2(e)))


def _advance(
    target: Target, heads: DeltaHeads, entry: Entry, column: Index, width: int, old: Pointer, new: Pointer
) -> None:
    """One token's change to a strip of S. Its output takes the place of its value."""
    vector, value, decay = F32[width], entry.value + 4 * column, entry.decay.load(F32)
    recalled, output = Variable(constant(vector, 0)), Variable(constant(vector, 0))
    for index in loop(heads.key_size):
        line = (old + index * 4 * width).load(vector)
        recalled.value = target.fma(line, (entry.key + 4 * index).load(F32), recalled.value)
        output.value = target.fma(line, (entry.query + 4 * index).load(F32), output.value)
    delta = (value.load(vector) - recalled.value * decay) * entry.beta.load(F32)
    value.store(output.value * decay + delta * dot(heads.key_size, entry.query, entry.key))
    for index in loop(heads.key_size):
        line = (old + index * 4 * width).load(vector) * decay
        (new + index * 4 * width).store(target.fma(delta, (entry.key + 4 * index).load(F32), line))


def _finish(heads: DeltaHeads, output: Pointer, norm: Pointer, epsilon: Value, gate: Pointer, out: Pointer) -> None:
    normalize_row(heads.value_size, output, norm, epsilon, output)
    for first, length in pieces(heads.value_size, _STRIP):
        x, z = ((each + 4 * first).load(F32[length]) for each in (output, gate))
        (out + 4 * first).store(x * silu(z))
