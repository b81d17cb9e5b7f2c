"""How many tokens one dot instruction takes, and how its operands are then arranged."""

from collections.abc import Sequence

from lanewise.compiler import I8, I32, I64, U8, Pointer, Target, Value


class Singly:
    """A sum has a lane for each row."""

    size = 1  # tokens in a group, and also vectors of weights in a product

    def __init__(self, target: Target) -> None:
        self.target = target

    def weights(self, vectors: Sequence[Value]) -> Value:
        return vectors[0].view(U8)

    def activations(self, sources: Sequence[Pointer], index: int) -> Value:
        """Those that meet the weights from this vector on."""
        return self.target.activations(sources[0], index)

    def accumulate(self, partial: Value, weights: Value, activations: Value) -> Value:
        return self.target.accumulate(partial, weights, activations)

    def spread(self, by_row: Value) -> Value:
        """To every lane of a sum."""
        return by_row

    def of_token(self, sums: Value, index: int) -> Value:
        return sums


class InPairs(Singly):
    """A sum has two lanes for each row, one for each token. A group of one token counts it twice."""

    size = 2

    def weights(self, vectors: Sequence[Value]) -> Value:
        first, second = (vector.view(I32) for vector in vectors)
        lanes = self.target.lanes
        return first.shuffle((place // 2 + place % 2 * lanes for place in range(2 * lanes)), second).view(U8)

    def activations(self, sources: Sequence[Pointer], index: int) -> Value:
        first, second = ((source + index // 4 * 16).load(I64[2]) for source in (sources[0], sources[-1]))
        half = index // 2 % 2
        return first.shuffle([half, 2 + half] * (self.target.lanes // 2), second).view(I8)

    def accumulate(self, partial: Value, weights: Value, activations: Value) -> Value:
        return self.target.accumulate_pairs(partial, weights, activations)

    def spread(self, by_row: Value) -> Value:
        return by_row.shuffle(place // 2 for place in range(2 * self.target.lanes))

    def of_token(self, sums: Value, index: int) -> Value:
        return sums.shuffle(range(index, 2 * self.target.lanes, 2))
