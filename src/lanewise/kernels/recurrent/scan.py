"""The scan of Gated DeltaNet and of Mamba-2, which keeps a matrix S for each head.

For each token, `S = decay * S`, then `S += k delta`, and the output is `q S`. DeltaNet's delta is `beta * (v - k S)`,
and Mamba's is `beta * v`. There is only this stepwise form, and each column of S has a lane to itself, so the bits do
not depend on how a text is cut into passes.

A head's *part* of a recurrent state has S, in strips of columns, and then the `Entry` of each guess.
"""

from typing import NamedTuple

from lanewise.compiler import (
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
    when,
)
from lanewise.kernels.across import WIDTH
from lanewise.kernels.recurrent.rules import Entry, Head, Norm, Operands, Rule
from lanewise.kernels.rows import copy_row, normalize_row
from lanewise.kernels.tokens import MOST_GUESSES, Span

_TILE = 2 * (MOST_GUESSES + 1)  # tokens for which a strip of S stays in the L1 cache
_STRIP = 32  # columns: enough running sums to hide their latency, and few enough for the registers
_UNROLLED = 4  # lines of a strip


@Kernel
def scan(
    target: Target,
    rule: Rule,
    *,
    begin: Value,
    end: Value,
    spans: Pointer,
    count: Value,
    offset: Value,
    heads: Pointer,
    convolved: Pointer,
    convolved_size: Value,
    projected: Pointer,
    projected_size: Value,
    norm: Pointer,
    epsilon: Float,
    out: Pointer,
    out_size: Value,
) -> None:
    """An item is a head and a span, by head: spans differ in length, and each thread should have some of all.

    The sizes are those of rows, in floats.
    """
    tile, spare = scratch(_TILE * rule.entry_size), scratch(4 * rule.key_size * _STRIP)

    def operands(head: Head, row: Value) -> Operands:
        return Operands(head, convolved + row * 4 * convolved_size, projected + row * 4 * projected_size)

    for item in loop(begin, end):
        number, span = item // count, Span.load(spans, item % count)
        head = Head.load(heads, number)
        source, destination = _parts(rule, span, offset + number * rule.part_size)
        # Steps count from the first token that is replayed.
        steps, settled = span.replay + span.count, span.replay + span.settled
        first_row, tiles = span.first - span.replay, (steps + _TILE - 1) // _TILE
        for index in loop(tiles):
            stop = steps - (tiles - 1 - index) * _TILE  # the last tile is a whole one, so it has all the guesses
            start = maximum(stop - _TILE, 0)
            for step in loop(start, stop):
                entry = rule.entry(tile, step - start)
                with when(step < span.replay):
                    _copy(rule, rule.entry(source + rule.matrix_size, step), entry)
                with when(step >= span.replay):
                    rule.prepare(target, operands(head, first_row + step), entry)
                with when(step >= settled):
                    _copy(rule, entry, rule.entry(destination + rule.matrix_size, step - settled))
            for column, width in pieces(rule.value_size, _STRIP):
                place = 4 * rule.key_size * column
                homes = _Homes(source + place, destination + place, spare, settled)
                _Strip(target, rule, column, width).advance(tile, start, stop, homes)
            for step in loop(maximum(start, span.replay), stop):
                row = first_row + step
                result = out + 4 * (row * out_size + number * rule.value_size)
                rule.finish(operands(head, row), rule.entry(tile, step - start).value, Norm(norm, epsilon), result)


def _parts(rule: Rule, span: Span, place: Value) -> tuple[Pointer, Pointer]:
    """The one to read and the one to write. At a sequence's start they are the same, with an S of zeros."""
    destination, is_new = span.destination + place, span.source.address.equals(0)
    with when(is_new):
        for first, length in pieces(rule.matrix_size // 4, WIDTH):
            (destination + 4 * first).store(constant(F32[length], 0))
    return (span.source + place).unless(is_new, destination), destination


def _copy(rule: Rule, entry: Entry, to: Entry) -> None:
    copy_row(rule.entry_floats, entry.query, to.query)


class _Homes(NamedTuple):
    """Of a strip. Guesses must change neither the state that is read nor the one that is written."""

    source: Pointer
    destination: Pointer
    spare: Pointer
    settled: Value

    def before(self, step: Value) -> Pointer:
        return self.destination.unless(step.equals(0), self.source).unless(step > self.settled, self.spare)


class _Strip:
    """Some columns of S. One sweep over its lines makes a token's change, and reads it for the next token."""

    def __init__(self, target: Target, rule: Rule, column: Index, width: int) -> None:
        self._target, self._rule, self._column = target, rule, column
        self._vector = F32[width]
        self._zero = constant(self._vector, 0)
        self._by_key, self._by_query = Variable(self._zero), Variable(self._zero)

    def advance(self, tile: Pointer, start: Value, stop: Value, homes: _Homes) -> None:
        first, home = self._rule.entry(tile, 0), homes.before(start)
        for lines, length in pieces(self._rule.key_size, _UNROLLED):
            for index in (lines + each for each in range(length)):
                self._read((home + index * self._vector.size).load(self._vector), first, index)
        for step in loop(start, stop):
            entry, old, new = self._rule.entry(tile, step - start), homes.before(step), homes.before(step + 1)
            delta = self._answer(entry)
            with when(step + 1 < stop):
                self._sweep(entry, delta, old, new, self._rule.entry(tile, step + 1 - start))
            with when((step + 1).equals(stop) & (step < homes.settled)):  # nothing reads the last guess's change
                self._sweep(entry, delta, old, new, None)

    def _read(self, line: Value, entry: Entry, index: Index) -> None:
        fma = self._target.fma
        if self._rule.recalls:
            self._by_key.value = fma(line, (entry.key + 4 * index).load(F32), self._by_key.value)
        self._by_query.value = fma(line, (entry.query + 4 * index).load(F32), self._by_query.value)

    def _answer(self, entry: Entry) -> Value:
        """Stores the token's output, which follows from what was read before its change. Returns its delta."""
        value, decay = entry.value + 4 * self._column, entry.decay.load(F32)
        delta = value.load(self._vector)
        if self._rule.recalls:
            delta -= self._by_key.value * decay
        delta *= entry.beta.load(F32)
        value.store(self._by_query.value * decay + delta * entry.overlap.load(F32))
        self._by_key.value = self._by_query.value = self._zero
        return delta

    def _sweep(self, entry: Entry, delta: Value, old: Pointer, new: Pointer, following: Entry | None) -> None:
        decay = entry.decay.load(F32)
        for lines, length in pieces(self._rule.key_size, _UNROLLED):
            for index in (lines + each for each in range(length)):
                place = index * self._vector.size
                line = (old + place).load(self._vector) * decay
                line = self._target.fma(delta, (entry.key + 4 * index).load(F32), line)
                (new + place).store(line)
                if following:
                    self._read(line, following, index)


@Kernel
def normalize_groups(
    target: Target,
    size: int,
    groups: int,
    *,
    begin: Value,
    end: Value,
    x: Pointer,
    weight: Pointer,
    epsilon: Float,
    out: Pointer,
) -> None:
    """An item is one of a row's groups of `size` floats. Each has its own RMS norm, with its own weights."""
    for item in loop(begin, end):
        place = item * 4 * size
        normalize_row(size, x + place, weight + item % groups * 4 * size, epsilon, out + place)
