"""The search for a block's `d * scale * value - dmin * min`, with the least weighted squared error.

First each sub-block gets the real scale and offset that suit it, which settles `d` and `dmin`. Then each in turn tries
the ones near those that can be stored. With feedback, each weight also makes up for the errors of those before it.
"""

from collections.abc import Callable, Iterator, Sequence
from operator import add

import numpy as np

from lanewise.compiler import (
    F32,
    I64,
    WORD,
    Array,
    Index,
    Pointer,
    Target,
    Value,
    Variable,
    coerce,
    constant,
    loop,
    maximum,
    minimum,
    select,
    table,
    when,
)
from lanewise.formats import BlockFormat
from lanewise.kernels.quantize.effort import effort_for
from lanewise.kernels.quantize.grids import grid_of, keep_better
from lanewise.kernels.quantize.scales import Multiples, inverse, ladder_of

RUN = 8  # weights that stay together and in order, when a block's are rounded in another order than their own
_LEAST_SPREAD = 1e-5  # of the values, for a line through them to be more than rounding

type Terms = Callable[[list[Index]], list[list[Value]]]


class Search:
    """Fill `x` and any `importance`, and `run` it. Then `values` and the `ladders` have the block."""

    def __init__(self, target: Target, format: BlockFormat, is_weighted: bool, feedback: Pointer | None = None) -> None:
        self.target, self.format, self._feedback = target, format, feedback
        self.sub_blocks = len(format.scales.bits) if format.scales else 1
        self._size, self._grid = format.block // self.sub_blocks, grid_of(format)
        self._effort = effort_for(format, self._grid, has_feedback=feedback is not None)
        parts = (format.d, format.scales), (format.dmin, format.mins)
        self.ladders = [ladder_of(target, unit, integers, self._effort.rung) for unit, integers in parts if unit]
        floats = target.vector(F32)
        self.x, self.values, self.decoded = (Array(floats, format.block) for _ in range(3))
        self._tried, self._misses, self._kept_misses = (Array(floats, format.block) for _ in range(3))
        self.importance = Array(floats, format.block) if is_weighted else None
        self._zero = constant(floats, 0)

    def run(self) -> None:
        wanted = [Array(self.x.type, self.sub_blocks) for _ in self.ladders]
        for sub_block in loop(self.sub_blocks):
            first = sub_block * self._size
            fitted = self._fit_line(first) if self.format.dmin else [self._fit_scale(first)]
            for numbers, number in zip(wanted, fitted, strict=True):
                numbers[sub_block] = number
        for ladder, numbers in zip(self.ladders, wanted, strict=True):
            ladder.place([numbers[i] for i in range(self.sub_blocks)])
        for sub_block in loop(self.sub_blocks):
            self._choose(sub_block, [numbers[sub_block] for numbers in wanted])

    def move_to(self, places: Pointer) -> None:
        """Puts the results in the block's own order."""
        self._scatter(self.values, self.format.block, places)
        for ladder in self.ladders:
            if isinstance(ladder, Multiples):
                self._scatter(ladder.codes, self.sub_blocks, places)

    def _scatter(self, array: Array, count: int, places: Pointer) -> None:
        copy, size = Array(array.type, count), self.format.block // count
        for i in loop(count):
            copy[i] = array[i]
        for i in loop(count):
            array[(places + i * (size * WORD)).load(I64) // size] = copy[i]

    # Real scales

    def _runs(self, first: Index) -> Iterator[list[Index]]:
        """A sub-block's weights, a few at a time."""
        length = max(RUN, self._grid.together)
        for run in loop(self._size // length):
            yield [first + run * length + i for i in range(length)]

    def _weighted(self, index: Index, number: Value) -> Value:
        return number * self.importance[index] if self.importance else number

    def _nearest(self, indices: list[Index], x: list[Value]) -> list[Value]:
        return self._grid.nearest(x, [self._weighted(i, self._zero + 1.0) for i in indices])

    def _range(self, first: Index) -> tuple[Value, Value]:
        """Of a sub-block's weights and of zero."""
        low, high = Variable(self._zero), Variable(self._zero)
        for run in self._runs(first):
            low.value = minimum(low.value, _pairwise(minimum, [self.x[i] for i in run]))
            high.value = maximum(high.value, _pairwise(maximum, [self.x[i] for i in run]))
        return low.value, high.value

    def _totals(self, first: Index, count: int, terms: Terms) -> list[Value]:
        """Over a sub-block. `terms` gives a run's, for each total."""
        totals = Array.of([self._zero] * count)
        for run in self._runs(first):
            for index, own in enumerate(terms(run)):
                totals[index] += _pairwise(add, own)
        return [totals[index] for index in range(count)]

    def _moments(self, first: Index) -> list[Value]:
        """The weighted sums of 1 and of the weights."""

        def terms(run: list[Index]) -> list[list[Value]]:
            return [[self._weighted(i, self._zero + 1.0) for i in run], [self._weighted(i, self.x[i]) for i in run]]

        return self._totals(first, 2, terms)

    def _value_moments(self, first: Index, factor: Value, shift: Value | None = None) -> list[Value]:
        """The weighted sums of q, q * q and q * x, where q is the value nearest to `x * factor + shift`."""

        def terms(run: list[Index]) -> list[list[Value]]:
            scaled = [self.x[i] * factor for i in run]
            values = self._nearest(run, scaled if shift is None else [each + shift for each in scaled])
            weighted = [self._weighted(i, value) for i, value in zip(run, values, strict=True)]
            squares = [a * b for a, b in zip(weighted, values, strict=True)]
            return [weighted, squares, [each * self.x[i] for i, each in zip(run, weighted, strict=True)]]

        return self._totals(first, 3, terms)

    def _rows(self, rows: Sequence[Sequence[float]]) -> Iterator[list[Value]]:
        """A loop over a table."""
        start, width = table(np.array(rows, np.float32)), len(rows[0])
        for row in loop(len(rows)):
            yield [(start + (row * width + i) * 4).load(F32).splat(self.target.lanes) for i in range(width)]

    def _extent(self, first: Index) -> Value:
        """The weight that is furthest from zero. Its sign matters only if the values are lopsided."""
        low, high = self._range(first)
        return maximum(-low, high) if self._grid.is_symmetric else select(-low > high, low, high)

    def _fit_scale(self, first: Index) -> Value:
        """Least squares, on the values that each stretch gives."""
        extent = self._extent(first)
        if len(self._effort.stretches) == 1:
            return extent / self._effort.stretches[0][0]
        best, unit = Array.of([self._zero, self._zero]), inverse(extent)
        for (stretch,) in self._rows(self._effort.stretches):
            _, sum_qq, sum_qx = self._value_moments(first, unit * stretch)
            scale = sum_qx * inverse(sum_qq)
            keep_better(best, -scale * sum_qx, scale)  # the error, less the sum of squared weights
        return best[1]

    def _fit_line(self, first: Index) -> list[Value]:
        """A scale, and an offset to subtract."""
        (low, high), top = self._range(first), self._grid.values[-1]
        total, sum_x = self._moments(first)
        best, unit = Array.of([self._zero + np.inf, (high - low) / top, -low]), inverse(high - low)
        for stretch, phase in self._rows(self._effort.stretches):
            factor = unit * stretch
            shift = phase + top / 2 - (low + high) * 0.5 * factor
            sum_q, sum_qq, sum_qx = self._value_moments(first, factor, shift)
            spread = sum_qq * total - sum_q * sum_q
            offset = maximum((sum_q * sum_qx - sum_qq * sum_x) * inverse(spread), 0)
            scale = (sum_qx + offset * sum_q) * inverse(sum_qq)
            is_sound = (spread > sum_qq * total * _LEAST_SPREAD) & (scale > 0)
            keep_better(best, select(is_sound, offset * sum_x - scale * sum_qx, np.inf), scale, offset)
        return [best[1], best[2]]

    # Stored scales

    def _choose(self, sub_block: Value, wanted: list[Value]) -> None:
        first, moves = sub_block * self._size, self._effort.moves
        if self._feedback and self.sub_blocks > 1:
            for run in self._runs(first):
                for i, number in zip(run, self._caught_up(run, 0, first), strict=True):
                    self.x[i] = number
        if len(moves) == 1 and not self._feedback:  # there is nothing to compare
            self._round(first, *self._take(sub_block, wanted, [self._zero] * len(wanted)))
            self.values = self._tried
            return
        best = Array.of([self._zero + np.inf, *(self._zero for _ in wanted)])
        for rungs in self._rows(moves):
            error = self._round(first, *self._take(sub_block, wanted, rungs))
            self._keep_where(~(error >= best[0]), first)  # so that even a NaN leaves values that can be encoded
            keep_better(best, error, *rungs)
        numbers = self._take(sub_block, wanted, [best[1 + i] for i in range(len(wanted))])
        if self._feedback:
            for run in self._runs(first):
                for i in run:
                    decoded = self.values[i] * numbers[0]
                    self.decoded[i] = decoded - numbers[1] if self.format.dmin else decoded
                    self._misses[i] = self._kept_misses[i]

    def _take(self, sub_block: Value, wanted: list[Value], rungs: list[Value]) -> list[Value]:
        return [each.take(sub_block, *pair) for each, *pair in zip(self.ladders, wanted, rungs, strict=True)]

    def _keep_where(self, is_better: Value, first: Value) -> None:
        for run in self._runs(first):
            for i in run:
                self.values[i] = select(is_better, self._tried[i], self.values[i])
                if self._feedback:
                    self._kept_misses[i] = select(is_better, self._misses[i], self._kept_misses[i])

    def _round(self, first: Value, scale: Value, offset: Value | None = None) -> Value:
        """Returns the error."""
        factor, together = inverse(scale), self._grid.together

        def terms(run: list[Index]) -> list[list[Value]]:
            x = self._caught_up(run, first, run[0]) if self._feedback else [self.x[i] for i in run]
            x, errors = x if offset is None else [each + offset for each in x], []
            for start in range(0, len(run), together):
                own = range(start, start + together)
                values = self._nearest([run[i] for i in own], [x[i] * factor for i in own])
                for i, value in zip(own, values, strict=True):
                    self._tried[run[i]], miss = value, x[i] - value * scale
                    errors.append(self._weighted(run[i], miss * miss))
                    if self._feedback:
                        self._misses[run[i]] = miss
                        x[i + 1 :] = self._fed(x[i + 1 :], miss, run[i], run[0] + i + 1)
            return [errors]

        return self._totals(first, 1, terms)[0]

    # Feedback

    def _fed(self, x: list[Value], miss: Value, source: Index, first: Index) -> list[Value]:
        """The weights from `first` on, once they make up for the `source` one's miss."""
        assert self._feedback
        shares = self._feedback + (source * self.format.block + first) * 4
        return [self.target.fma(miss, (shares + 4 * i).load(F32), each) for i, each in enumerate(x)]

    def _caught_up(self, run: list[Index], start: Index, stop: Index) -> list[Value]:
        """A run's weights, once they make up for the misses of those from `start` up to `stop`."""
        x = Array.of([self.x[i] for i in run])
        with when(coerce(I64, stop) > start):
            for source in loop(start, stop):
                fed = self._fed([x[i] for i in range(len(run))], self._misses[source], source, run[0])
                for i, each in enumerate(fed):
                    x[i] = each
        return [x[i] for i in range(len(run))]


def _pairwise(combine: Callable[[Value, Value], Value], numbers: list[Value]) -> Value:
    if not (half := len(numbers) // 2):
        return numbers[0]
    return combine(_pairwise(combine, numbers[:half]), _pairwise(combine, numbers[half:]))
