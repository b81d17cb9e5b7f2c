"""The innermost loop, in which decoded weights meet activations, and the forms that its dot products take."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from lanewise.compiler import F32, I8, I32, I64, U8, Array, Index, Pointer, Target, Value, constant, select
from lanewise.formats import BlockFormat
from lanewise.kernels.activations.records import STARTS
from lanewise.kernels.panels.encoding import choose_encoding

CHUNK = 32  # weights of a row that are decoded together
VECTORS = CHUNK // 4  # of weights, in a chunk

type Weights = Callable[[], Sequence[Value]]  # gives one product's operand, where it is to be used
type Totals = list[list[Value]]  # for each group of tokens, for each panel


class SubBlock(NamedTuple):
    """Of one panel."""

    weights: Sequence[Weights]
    scale: Value | None = None


class Dot:
    """Unsigned weights. A sum has a lane for each row."""

    size = 1  # tokens in a group, and also vectors of weights in a product

    def __init__(self, target: Target, format: BlockFormat, is_looped: bool) -> None:
        """`is_looped` says that the tokens are a loop of the kernel's."""
        self.target, self.format, self.is_looped = target, format, is_looped
        self.run = choose_encoding(target, format).run
        self.zero = constant(I32[self.size * target.lanes], 0)

    def add(
        self, totals: Totals, groups: Sequence[Sequence[Pointer]], chunk: Index, part: int, panels: Sequence[SubBlock]
    ) -> Totals:
        """Adds `scale * weight * activation` for this one of a chunk's sub-blocks.

        `groups` has the tokens' records, and `chunk` counts within those.
        """
        sources = [[record + chunk * CHUNK for record in records] for records in groups]
        length = self.format.sub_block // 4
        first = part * length
        for start in range(first, first + length, self.run.vectors):
            partials = [[self._run_start(records[0], chunk, start)] * len(panels) for records in groups]
            for index in range(start, start + self.run.vectors, self.size):
                operands = [panel.weights[(index - first) // self.size]() for panel in panels]
                for sums, own in zip(partials, sources, strict=True):
                    activations = self._activations(own, index)
                    sums[:] = [self._accumulate(*each, activations) for each in zip(sums, operands, strict=True)]
            totals = [
                [self._add_run(*each) for each in zip(before, sums, panels, strict=True)]
                for before, sums in zip(totals, partials, strict=True)
            ]
        return totals

    def _run_start(self, record: Pointer, chunk: Index, first: int) -> Value:
        """The partial sum before the run that begins with this vector of a chunk."""
        run, block = self.run, self.format.activation_block
        if not run.bias:
            return self.zero
        starts = record + STARTS[block][self.target.centred_runs[block].index(run)]
        start = starts + chunk * (CHUNK // run.vectors) + first // run.vectors * 4
        return self.spread(self.target.broadcast(start, I32))

    def _add_run(self, total: Value, partial: Value, panel: SubBlock) -> Value:
        if panel.scale is not None:
            return self.target.add_scaled(total, partial, panel.scale)
        return self.target.add_unscaled(total, partial)

    @property
    def interleaved_tokens(self) -> int:
        if self.is_looped and self.run.vectors == 1:
            return 1  # the loop's turns overlap by themselves
        return min(self.target.schedule.interleaved_tokens, max(2, self.run.vectors))

    def join(self, vectors: Sequence[Value]) -> Value:
        """The weights of one product."""
        return vectors[0].view(U8)

    def prepare(self, weights: Value) -> Weights:
        return lambda: [weights]

    def first_total(self, sub_block: Sequence[Weights]) -> Value:
        """What the sums of a small block start from."""
        return self.zero

    def _activations(self, sources: Sequence[Pointer], index: int) -> Value:
        """Those that meet the weights from this vector on."""
        return self.target.activations(sources[0], index)

    def _accumulate(self, partial: Value, operand: Sequence[Value], activations: Value) -> Value:
        return self.target.accumulate(partial, operand[0], activations)

    def spread(self, by_row: Value) -> Value:
        """To every lane of a sum."""
        return by_row

    def by_token(self, sources: Sequence[Pointer]) -> Value:
        """A float for each of a group's tokens, in all that token's lanes of a sum."""
        return self.target.broadcast(sources[0], F32)

    def of_group(self, tokens: Sequence[Value]) -> Value:
        """The inverse of `of_token`."""
        return tokens[0]

    def of_token(self, sums: Value, index: int) -> Value:
        return sums


class SignedDot(Dot):
    def prepare(self, weights: Value) -> Weights:
        operand = cache(lambda: self.target.signed_operand(weights))  # made late, it holds registers for less long
        if self.is_looped:
            operand()  # but not inside the loop over tokens
        return operand

    def _accumulate(self, partial: Value, operand: Sequence[Value], activations: Value) -> Value:
        return self.target.accumulate_signed(partial, operand, activations)


class InvertingDot(Dot):
    """A negative weight's magnitude meets `~x`, which is `-x - 1`: negating would take the multipliers' ports.

    So the sum is off by the same amount for any activations. A pair is at least 2 * 128 * -128, which fits int16.
    """

    @property
    def interleaved_tokens(self) -> int:
        return self.target.schedule.interleaved_tokens

    def prepare(self, weights: Value) -> Weights:
        signed = weights.view(I8)
        negative = select(signed < 0, constant(signed.type, -1), 0)
        staged = Array.of([negative, (signed ^ negative) - negative])
        return lambda: [staged.reload(0), staged.reload(1)]

    def first_total(self, sub_block: Sequence[Weights]) -> Value:
        error = self.zero
        for weights in sub_block:  # this sum is small enough for one run
            error = self._accumulate(error, weights(), self.zero.view(I8))
        return -self.target.add_unscaled(self.zero, error)

    def _accumulate(self, partial: Value, operand: Sequence[Value], activations: Value) -> Value:
        negative, magnitudes = operand
        return self.target.accumulate(partial, magnitudes, activations ^ negative)


class PairedDot(Dot):
    """A sum has two lanes for each row, one for each token. A group of one token counts it twice."""

    size = 2

    def join(self, vectors: Sequence[Value]) -> Value:
        return self.of_group([vector.view(I32) for vector in vectors]).view(U8)

    def _activations(self, sources: Sequence[Pointer], index: int) -> Value:
        first, second = ((source + index // 4 * 16).load(I64[2]) for source in (sources[0], sources[-1]))
        half = index // 2 % 2
        return first.shuffle([half, 2 + half] * (self.target.lanes // 2), second).view(I8)

    def _accumulate(self, partial: Value, operand: Sequence[Value], activations: Value) -> Value:
        return self.target.accumulate_pairs(partial, operand[0], activations)

    def spread(self, by_row: Value) -> Value:
        return by_row.shuffle(place // 2 for place in range(2 * self.target.lanes))

    def by_token(self, sources: Sequence[Pointer]) -> Value:
        return self.of_group([self.target.broadcast(source, F32) for source in sources])

    def of_group(self, tokens: Sequence[Value]) -> Value:
        lanes = self.target.lanes
        return tokens[0].shuffle((place // 2 + place % 2 * lanes for place in range(2 * lanes)), tokens[-1])

    def of_token(self, sums: Value, index: int) -> Value:
        return sums.shuffle(range(index, 2 * self.target.lanes, 2))


def choose_dot(target: Target, format: BlockFormat, is_looped: bool) -> Dot:
    """One that takes a token at a time."""
    encoding = choose_encoding(target, format)
    if not encoding.signed:
        return Dot(target, format, is_looped)
    # Inverting costs a correction, worth about a token, for each block.
    inverts = is_looped and encoding.run.vectors == 1 and format.sub_block == format.block == CHUNK
    return (InvertingDot if inverts else SignedDot)(target, format, is_looped)
