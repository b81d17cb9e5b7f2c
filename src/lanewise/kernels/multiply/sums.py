"""A block's exact integer sums with int8 activations. Weights are decoded 32 at a time, once for all the tokens."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import NamedTuple

from lanewise.compiler import (
    F32,
    I16,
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
from lanewise.kernels.activations.records import RECORD_SIZE, SCALE, SUMS
from lanewise.kernels.multiply.call import MAX_TOKENS, Call
from lanewise.kernels.multiply.dots import Dot, SubBlock, Weights, choose_dot
from lanewise.kernels.panels.encoding import choose_encoding
from lanewise.kernels.panels.layout import BlockLayout, Layout
from lanewise.kernels.panels.reader import Reader
from lanewise.kernels.panels.sources import Place


def unrolled_tokens(target: Target, layout: Layout) -> int:
    """Regrouping is long to compile, and hides most of what unrolling would gain."""
    return 1 if layout.mapped else target.schedule.unrolled_tokens


class Sums(NamedTuple):
    """Over some of a token's columns: `S = sum(scale * value * activation)` and `M = sum(min * activation)`.

    They are int32, or float32 where that holds them exactly.
    """

    terms: list[Value]  # S, and M if the format has it
    floats: list[Value]  # d, and dmin
    scale: Value  # the activations'

    def added_to(self, target: Target, result: Value) -> Value:
        """The `int8` precision's step."""
        (values, *offsets), (d, *dmin), scale = self
        result = target.fma(values.to(F32), d * scale, result)
        return target.fma(-offsets[0].to(F32), dmin[0] * scale, result) if dmin else result


class Summer:
    def __init__(self, target: Target, layout: BlockLayout, call: Call, count: Index) -> None:
        self.target, self.format, self.call, self.count = target, layout.format, call, count
        self.reader = Reader(
            target, layout, call.matrix, Place(call.begin, 0), once=isinstance(count, int) and count == 1
        )
        self.encoding = choose_encoding(self.target, self.format)
        self.dot = choose_dot(target, self.format, is_looped=isinstance(count, Value))
        self._totals = Array(self.dot.zero.type, MAX_TOKENS if isinstance(count, Value) else count)
        for token in each(count):
            self._totals[token] = self.dot.zero

    def panel(self, panel: Value) -> Iterator[tuple[Index, Sums]]:
        """Each token with its sums, in column order."""
        return self.stretch(Place(panel, 0), self.call.matrix.blocks, Place(minimum(panel + 1, self.call.end - 1), 0))

    def stretch(self, start: Place, stop: Value, then: Place, jumps: bool = False) -> Iterator[tuple[Index, Sums]]:
        """The same for a panel's blocks up to `stop`. `then` is read next, and with `jumps` is elsewhere in memory."""
        for block in self.open_each(start, stop, then, jumps):
            records = self.records_of(block)
            yield from self._large_block(records) if self.format.activation_block == 256 else self._small_block(records)

    def open_each(self, start: Place, stop: Value, then: Place, jumps: bool) -> Iterator[Value]:
        """A loop that opens each of those blocks, and gives its number."""
        for place in self.reader.walk(start, stop):
            block = coerce(I64, place.block)
            goes_on = block + 1 < stop
            following = Place(
                select(goes_on, coerce(I64, start.panel), then.panel), select(goes_on, block + 1, then.block)
            )
            self.reader.open(place, following, Place(then.panel, block - start.block + then.block) if jumps else None)
            yield block

    def records_of(self, block: Value) -> Pointer:
        """The first token's."""
        length = self.format.activation_block
        return self.call.records + block * (self.format.block // length) * (self.count * RECORD_SIZE[length])

    def _chunks(self) -> Iterator[tuple[Index, list[Sequence[Weights]]]]:
        """`decode`, with the weights of each of a chunk's sub-blocks."""
        for chunk, vectors in self.decode():
            yield chunk, [*batched(map(self.dot.prepare, vectors), self.format.sub_block // 4, strict=True)]

    def decode(self) -> Iterator[tuple[Index, Iterator[Value]]]:
        """A loop over the open block's chunks, with the vectors of each."""
        chunks = self.reader.layout.groups_in_step // 2
        for step in self.reader.steps():
            for chunk in range(chunks):
                groups = (self.reader.weights(step, 2 * chunk + i, self.encoding.byte) for i in range(2))
                yield step * chunks + chunk, (vector for group in groups for vector in group)

    def _add(
        self, totals: list[Value], records: Sequence[Pointer], chunk: Index, part: int, sub_block: SubBlock
    ) -> list[Value]:
        """`Dot.add`, for one panel."""
        added = self.dot.add([[total] for total in totals], [[record] for record in records], chunk, part, [sub_block])
        return [total for (total,) in added]

    def _large_block(self, records: Pointer) -> Iterator[tuple[Index, Sums]]:
        totals = self._totals
        scale_pairs, *min_pairs = self.reader.integers()
        scales = Array.of([self.target.scale_operand(pair, which) for pair in scale_pairs for which in range(2)])
        for chunk, weights in self._chunks():
            sub_blocks = [SubBlock(own, scales[chunk * len(weights) + part]) for part, own in enumerate(weights)]
            for tokens in in_batches(self.count, self.dot.interleaved_tokens):
                sums = [totals[token] for token in tokens]
                own = [records + token * RECORD_SIZE[256] for token in tokens]
                for part, sub_block in enumerate(sub_blocks):
                    sums = self._add(sums, own, chunk, part, sub_block)
                for token, total in zip(tokens, sums, strict=True):
                    totals[token] = total

        floats = [part[0] for part in self.reader.floats()]
        corrections = self.corrections(scale_pairs)
        for token in each(self.count):
            record = records + token * RECORD_SIZE[256]
            finished = self.large_sums(record, totals[token], corrections, min_pairs, floats)
            totals[token] = self.dot.zero
            yield token, finished

    def corrections(self, scale_pairs: list[Value]) -> list[Value]:
        """What each sub-block's sum of activations is worth, since its bytes count from the lowest value."""
        return [pair * self.encoding.lowest for pair in scale_pairs] if self.encoding.lowest else []

    def large_sums(
        self,
        record: Pointer,
        total: Value,
        corrections: Iterable[Value],
        min_pairs: Iterable[Iterable[Value]],
        floats: Iterable[Value],
    ) -> Sums:
        """From a large block's total."""
        sums = record + SUMS[256][self.format.sub_block]
        values = self._weigh(total * self.encoding.step, corrections, sums)
        offsets = [self._weigh(self.dot.zero, pairs, sums) for pairs in min_pairs]
        return Sums([values, *offsets], [*floats], self.target.broadcast(record + SCALE[256], F32))

    def _small_block(self, records: Pointer) -> Iterator[tuple[Index, Sums]]:
        floats = self.reader.floats()
        for chunk, weights in self._chunks():
            start = self.dot.first_total(weights[0])
            for tokens in in_batches(self.count, self.dot.interleaved_tokens):
                own = [records + (chunk * self.count + token) * RECORD_SIZE[32] for token in tokens]
                for part, sub_block in enumerate(map(SubBlock, weights)):
                    which = chunk * len(weights) + part if len(floats[0]) > 1 else 0
                    assert isinstance(which, int), "a block with several float scales must be one step"
                    totals = self._add([start] * len(own), own, 0, part, sub_block)
                    for token, record, total in zip(tokens, own, totals, strict=True):
                        yield token, self.small_sums(self.dot, [record], total, part, [d[which] for d in floats])

    def small_sums(self, dot: Dot, records: Sequence[Pointer], total: Value, part: int, floats: list[Value]) -> Sums:
        """From a group of tokens' total for this one of a chunk's sub-blocks, and in the same lanes."""
        values, lowest = (total * self.encoding.step).to(F32), self.encoding.lowest
        activations = dot.by_token([record + SUMS[32][self.format.sub_block] + 4 * part for record in records])
        if lowest:
            values = self.target.add_exact_product(activations, constant(values.type, lowest), values)
        scale = dot.by_token([record + SCALE[32] for record in records])
        return Sums([values, activations][: len(floats)], floats, scale)

    def _weigh(self, total: Value, pairs: Iterable[Value], sums: Pointer) -> Value:
        """Adds each sub-block's integer times the sum of its activations."""
        for index, pair in enumerate(pairs):
            total = self.target.multiply_words(total, pair, self.target.broadcast(sums + 4 * index, I16))
        return total
