"""The values that a format's weights can have, and the nearest of them to some numbers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, reduce
from itertools import pairwise
from operator import add, xor

from lanewise.compiler import F32, I32, U32, Array, Value, constant, loop, maximum, minimum, new_block, select
from lanewise.formats import BlockFormat, Codebook
from lanewise.kernels.quantize.scales import inverse, nearest_integer
from lanewise.kernels.quantize.trellis import trellis_of

_SIGN = -(1 << 31)
_DEAREST_MISS = 8  # in squared gaps between levels: a codebook's search tells no larger misses apart


class Grid(ABC):
    together = 1  # weights that are rounded at once

    def __init__(self, values: Sequence[int]) -> None:
        self.values = sorted(set(values))
        self.is_symmetric = self.values == [-value for value in reversed(self.values)]

    @abstractmethod
    def nearest(self, x: list[Value], importance: list[Value]) -> list[Value]: ...


class EvenGrid(Grid):
    def nearest(self, x: list[Value], importance: list[Value]) -> list[Value]:
        return [nearest_integer(each, self.values[0], self.values[-1]) for each in x]


class UnevenGrid(Grid):
    def nearest(self, x: list[Value], importance: list[Value]) -> list[Value]:
        return [self._nearest(each, self.values) for each in x]

    def _nearest(self, x: Value, values: list[int]) -> Value:
        if len(values) == 1:
            return constant(x.type, values[0])
        half = len(values) // 2
        is_above = x > (values[half - 1] + values[half]) / 2
        return select(is_above, self._nearest(x, values[half:]), self._nearest(x, values[:half]))


class CodebookGrid(Grid):
    """Every entry is tried, by way of the `Trellis`.

    A cost is an integer whose low bits have the levels that it is the cost of, so the least one names its entry.
    """

    def __init__(self, codebook: Codebook) -> None:
        super().__init__(list(codebook.values.values()))
        self.codebook, self.size = codebook, codebook.entry_size
        self.together = codebook.count // len(codebook.signs)
        self.level_bits = level_bits(codebook)

    def _nearest_entry(self, x: list[Value], importance: list[Value], values: list[Value]) -> list[Value]:
        """`values` has that of each level."""
        least = self._least_cost(self._level_costs(x, importance, values))
        levels = [(least >> (i * self.level_bits)).view(I32) & ((1 << self.level_bits) - 1) for i in range(self.size)]
        return [_choose(level, values) for level in levels]

    def _level_costs(self, x: list[Value], importance: list[Value], values: list[Value]) -> list[list[Value]]:
        tag_bits = self.size * self.level_bits
        dearest = (1 << (32 - tag_bits)) // self.size - 1
        gap = min(above - below for below, above in pairwise(self.codebook.plus))
        unit = inverse(reduce(add, importance)) * (self.size * dearest / (_DEAREST_MISS * gap**2))
        costs = []
        for i, (number, weight) in enumerate(zip(x, importance, strict=True)):
            squares = [(number - value) * (number - value) for value in values]
            least, scale = reduce(minimum, squares), weight * unit
            whole = [minimum((square - least) * scale, dearest).to(I32).view(U32) for square in squares]
            costs.append([(cost << tag_bits) + (level << (i * self.level_bits)) for level, cost in enumerate(whole)])
        return costs

    def _least_cost(self, costs: list[list[Value]]) -> Value:
        @cache
        def cost_of(first: int, levels: tuple[int, ...]) -> Value:
            if not (half := len(levels) // 2):
                return costs[first][levels[0]]
            return cost_of(first, levels[:half]) + cost_of(first + half, levels[half:])

        half, trellis = self.size // 2, trellis_of(self.codebook)

        @cache
        def least_of(node: int) -> Value:
            if node < len(trellis.endings):
                return cost_of(half, trellis.endings[node])
            first, second = trellis.merges[node - len(trellis.endings)]
            return minimum(least_of(first), least_of(second))

        least = constant(costs[0][0].type, -1)
        for start, nodes in trellis.starts.items():
            least = minimum(least, cost_of(0, start) + reduce(minimum, map(least_of, nodes)))
            new_block()
        return least

    def _each_entry(self, x: list[Value], importance: list[Value], values: list[Value]) -> list[Value]:
        """In a loop, since the search is a lot of code."""
        numbers, weights = Array.of(x), Array.of(importance)
        for entry in loop(len(x) // self.size):
            own = [entry * self.size + i for i in range(self.size)]
            found = self._nearest_entry([numbers[i] for i in own], [weights[i] for i in own], values)
            for i, value in zip(own, found, strict=True):
                numbers[i] = value
        return [numbers[i] for i in range(len(x))]


class SignedCodebook(CodebookGrid):
    def nearest(self, x: list[Value], importance: list[Value]) -> list[Value]:
        signs = [each.view(I32) & _SIGN for each in x]
        if self.codebook.signs.shape[1] < self.together:
            signs = _with_even_parity(signs, [maximum(a, -a) * b for a, b in zip(x, importance, strict=True)])
        values = [constant(x[0].type, value) for value in self.codebook.plus]
        return _flipped(self._each_entry(_flipped(x, signs), importance, values), signs)


class ShiftedCodebook(CodebookGrid):
    """Several weights share a bit, which picks the values of all their levels."""

    def nearest(self, x: list[Value], importance: list[Value]) -> list[Value]:
        type, pairs = x[0].type, list(zip(self.codebook.minus, self.codebook.plus, strict=True))
        best = Array.of([constant(type, float("inf")), *x])
        for bit in loop(2):
            values = [select(bit > 0, constant(type, minus), plus) for minus, plus in pairs]
            found = self._each_entry(x, importance, values)
            error = reduce(add, ((a - b) * (a - b) * weight for a, b, weight in zip(x, found, importance, strict=True)))
            keep_better(best, error, *found)
        return [best[1 + i] for i in range(len(x))]


def keep_better(best: Array, error: Value, *others: Value) -> None:
    is_better = error < best[0]
    for index, number in enumerate((error, *others)):
        best[index] = select(is_better, number, best[index])


def level_bits(codebook: Codebook) -> int:
    return (len(codebook.plus) - 1).bit_length()


def _choose(index: Value, values: list[Value]) -> Value:
    chosen = values[0]
    for place, value in enumerate(values[1:], 1):
        chosen = select(index.equals(place), value, chosen)
    return chosen


def _flipped(x: list[Value], signs: list[Value]) -> list[Value]:
    return [(each.view(I32) ^ sign).view(F32) for each, sign in zip(x, signs, strict=True)]


def _with_even_parity(signs: list[Value], harms: list[Value]) -> list[Value]:
    """Where an odd number are minus, the one that does least harm changes."""
    tagged = [(harm.view(I32) & 0x7FFFFFF8) | i for i, harm in enumerate(harms)]
    least, parity = reduce(minimum, tagged), reduce(xor, signs)
    return [sign ^ select(own.equals(least), parity, 0) for sign, own in zip(signs, tagged, strict=True)]


def grid_of(format: BlockFormat) -> Grid:
    if isinstance(codebook := format.weights, Codebook):
        return ShiftedCodebook(codebook) if codebook.minus else SignedCodebook(codebook)
    values = sorted(set(format.weights.values.values()) - {-128})  # kernels that move signs about cannot negate that
    is_even = values[-1] - values[0] == len(values) - 1
    return EvenGrid(values) if is_even else UnevenGrid(values)
