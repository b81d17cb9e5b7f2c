"""A block's exact integer sums with int8 activations. Weights are decoded 32 at a time, once for all the tokens."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from lanewise.compiler import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Array,
    Index,
    Pointer,
    Target,
    Value,
    coerce,
    constant,
    each,
    in_batches,
    minimum,
    select,
)
from lanewise.kernels.activations.records import RECORD_SIZE, SCALE, STARTS, SUMS
from lanewise.kernels.multiply.call import MAX_TOKENS, Call
from lanewise.kernels.panels.encoding import choose_encoding
from lanewise.kernels.panels.layout import BlockLayout, Layout
from lanewise.kernels.panels.reader import Reader
from lanewise.kernels.panels.sources import Place

CHUNK = 32
# A vector of them. It takes each token's partial sum and activations, and gives the sums with its products added.
Weights = Callable[[Iterator[tuple[Value, Value]]], list[Value]]


def unrolled_tokens(target: Target, layout: Layout) -> int:
    """Regrouping is long to compile, and hides most of what unrolling would gain."""
    return 1 if layout.mapped else target.unrolled_tokens


class Sums(NamedTuple):
    """Over some of a token's columns: `S = sum(scale * value * activation)` and `M = sum(min * activation)`.

    They are int32, or float32 where that holds them exactly.
    """

    token: Index
    terms: list[Value]  # S, and M if the format has it
    floats: list[Value]  # d, and dmin
    scale: Value  # the activations'


class Summer:
    def __init__(self, target: Target, layout: BlockLayout, call: Call, count: Index) -> None:
        self.target, self.format, self.call, self.count = target, layout.format, call, count
        self.reader = Reader(
            target, layout, call.matrix, Place(call.begin, 0), once=isinstance(count, int) and count == 1
        )
        self.encoding = choose_encoding(self.target, self.format)
        self.zero = constant(self.target.vector(I32), 0)
        lone_products = isinstance(count, Value) and self.encoding.run.vectors == 1
        # Inverting costs a correction, worth about a token, for each block.
        self.inverts = lone_products and self.encoding.signed and self.format.sub_block == self.format.block == CHUNK
        self.batch = min(target.interleaved_tokens, max(2, self.encoding.run.vectors))
        if lone_products:
            self.batch = target.interleaved_tokens if self.inverts else 1  # the loop's turns overlap by themselves
        elif layout.has_indices and count == 8:
            self.batch = min(self.batch, 3)  # two batches of 4 spill what the lookups keep in registers
        self.totals = Array(self.zero.type, MAX_TOKENS if isinstance(count, Value) else count)
        for token in each(count):
            self.totals[token] = self.zero

    def panel(self, panel: Value) -> Iterator[Sums]:
        """Each token's sums, in column order."""
        return self.stretch(Place(panel, 0), self.call.matrix.blocks, Place(minimum(panel + 1, self.call.end - 1), 0))

    def stretch(self, start: Place, stop: Value, then: Place, jumps: bool = False) -> Iterator[Sums]:
        """The same for a panel's blocks up to `stop`. `then` is read next, and with `jumps` is elsewhere in memory."""
        for records in self.open_each(start, stop, then, jumps):
            yield from self._large_block(records) if self.format.activation_block == 256 else self._small_block(records)

    def open_each(self, start: Place, stop: Value, then: Place, jumps: bool) -> Iterator[Pointer]:
        """A loop that opens each of those blocks, and gives its first token's record."""
        length = self.format.activation_block
        for place in self.reader.walk(start, stop):
            block = coerce(I64, place.block)
            goes_on = block + 1 < stop
            following = Place(
                select(goes_on, coerce(I64, start.panel), then.panel), select(goes_on, block + 1, then.block)
            )
            self.reader.open(place, following, Place(then.panel, block - start.block + then.block) if jumps else None)
            yield self.call.records + block * (self.format.block // length) * (self.count * RECORD_SIZE[length])

    def _chunks(self) -> Iterator[tuple[Index, list[Weights]]]:
        return ((chunk, [*map(self._operand, vectors)]) for chunk, vectors in self.decode())

    def decode(self) -> Iterator[tuple[Index, Iterator[Value]]]:
        """A loop over the open block's chunks, with the vectors of each."""
        chunks = self.reader.layout.groups_in_step // 2
        for step in self.reader.steps():
            for chunk in range(chunks):
                groups = (self.reader.weights(step, 2 * chunk + i, self.encoding.byte) for i in range(2))
                yield step * chunks + chunk, (vector for group in groups for vector in group)

    def _operand(self, vector: Value) -> Weights:
        target = self.target
        if not self.encoding.signed:
            return lambda tokens: [target.accumulate(partial, vector, x) for partial, x in tokens]
        if self.inverts:
            return self._inverting(vector.view(I8))
        operand = cache(lambda: target.signed_operand(vector))  # made late, it holds registers for less long
        if isinstance(self.count, Value):
            operand()  # but not inside the loop over tokens
        return lambda tokens: [target.accumulate_signed(partial, operand(), x) for partial, x in tokens]

    def _inverting(self, vector: Value) -> Weights:
        """A negative weight's magnitude meets `~x`, which is `-x - 1`: negating would take the multipliers' ports.

        So the sum is off by the same amount for any activations. A pair is at least 2 * 128 * -128, which fits int16.
        """
        negative = select(vector < 0, constant(vector.type, -1), 0)
        staged = Array.of([negative, (vector ^ negative) - negative])

        def add(tokens: Iterator[tuple[Value, Value]]) -> list[Value]:
            mask, magnitudes = staged.reload(0), staged.reload(1)
            return [self.target.accumulate(partial, magnitudes, x ^ mask) for partial, x in tokens]

        return add

    def _large_block(self, records: Pointer) -> Iterator[Sums]:
        target, totals, vectors = self.target, self.totals, self.format.sub_block // 4
        scale_pairs, *min_pairs = self.reader.integers()
        scales = Array.of([target.scale_operand(pair, which) for pair in scale_pairs for which in range(2)])
        for chunk, weights in self._chunks():
            own_scales = {first: scales[chunk * (8 // vectors) + first // vectors] for first in range(0, 8, vectors)}
            for tokens in in_batches(self.count, self.batch):
                sums = [totals[token] for token in tokens]
                own = [records + token * RECORD_SIZE[256] for token in tokens]
                for first, scale in own_scales.items():
                    sums = self._add(sums, own, chunk, first, weights[first : first + vectors], scale)
                for token, total in zip(tokens, sums, strict=True):
                    totals[token] = total

        floats = [part[0] for part in self.reader.floats()]
        corrections = self.corrections(scale_pairs)
        for token in each(self.count):
            record = records + token * RECORD_SIZE[256]
            terms = self.terms(totals[token], record, corrections, min_pairs)
            totals[token] = self.zero
            yield Sums(token, terms, floats, target.broadcast(record + SCALE[256], F32))

    def corrections(self, scale_pairs: list[Value]) -> list[Value]:
        """What each sub-block's sum of activations is worth, since its bytes count from the lowest value."""
        return [pair * self.encoding.lowest for pair in scale_pairs] if self.encoding.lowest else []

    def terms(
        self, total: Value, record: Pointer, corrections: Iterable[Value], min_pairs: Iterable[Iterable[Value]]
    ) -> list[Value]:
        """Those of `Sums`, from a large block's total."""
        sums = record + SUMS[256][self.format.sub_block]
        values = self._weigh(total * self.encoding.step, corrections, sums)
        return [values, *(self._weigh(self.zero, pairs, sums) for pairs in min_pairs)]

    def _small_block(self, records: Pointer) -> Iterator[Sums]:
        target, encoding, size = self.target, self.encoding, self.format.sub_block
        floats = self.reader.floats()
        for chunk, weights in self._chunks():
            start = self.zero
            if self.inverts:
                for vector in weights:  # this sum is small enough for one run
                    (start,) = vector(iter([(start, self.zero.view(I8))]))
                start = -target.add_unscaled(self.zero, start)
            for tokens in in_batches(self.count, self.batch):
                own = [records + (chunk * self.count + token) * RECORD_SIZE[32] for token in tokens]
                for part in range(CHUNK // size):
                    which = chunk * (CHUNK // size) + part if len(floats[0]) > 1 else 0
                    assert isinstance(which, int), "a block with several float scales must be one step"
                    first = part * size // 4
                    totals = self._add([start] * len(own), own, 0, first, weights[first : first + size // 4])
                    for token, record, total in zip(tokens, own, totals, strict=True):
                        values = (total * encoding.step).to(F32)
                        activations = target.broadcast(record + SUMS[32][size] + 4 * part, F32)
                        if encoding.lowest:
                            values = target.add_exact_product(
                                activations, constant(values.type, encoding.lowest), values
                            )
                        scale = target.broadcast(record + SCALE[32], F32)
                        yield Sums(token, [values, activations][: len(floats)], [f[which] for f in floats], scale)

    def _add(
        self,
        totals: list[Value],
        records: Sequence[Pointer],
        chunk: Index,
        first: int,
        weights: list[Weights],
        scale: Value | None = None,
    ) -> list[Value]:
        """Adds `scale * weight * activation` to each token's total, for the chunk's vectors from `first` on."""
        target, run = self.target, self.encoding.run
        values = [record + chunk * CHUNK + 4 * first for record in records]
        for start in range(0, len(weights), run.vectors):
            partials = [self.run_start(record, chunk, first + start) for record in records]
            for i in range(start, start + run.vectors):
                partials = weights[i](zip(partials, (target.activations(source, i) for source in values), strict=True))
            totals = [
                target.add_unscaled(total, partial) if scale is None else target.add_scaled(total, partial, scale)
                for total, partial in zip(totals, partials, strict=True)
            ]
        return totals

    def run_start(self, record: Pointer, chunk: Index, first: int) -> Value:
        """The partial sum before the run that begins with this vector of a chunk."""
        if not (run := self.encoding.run).bias:
            return self.zero
        offset = STARTS[self.target.centred_runs.index(run)] + first // run.vectors * 4
        return self.target.broadcast(record + chunk * (CHUNK // run.vectors) + offset, I32)

    def _weigh(self, total: Value, pairs: Iterable[Value], sums: Pointer) -> Value:
        """Adds each sub-block's integer times the sum of its activations."""
        for index, pair in enumerate(pairs):
            total = self.target.multiply_words(total, pair, self.target.broadcast(sums + 4 * index, I16))
        return total
