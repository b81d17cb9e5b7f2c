"""Rotary frequencies and their scalings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import ceil, floor, tau

import numpy as np

from lanewise.engine.decimals import exponential, logarithm
from lanewise.engine.graph.recorder import Recorder
from lanewise.engine.graph.rows import Rows
from lanewise.engine.layers.scope import Scope
from lanewise.kernels.attention import rotary
from lanewise.runtime import Input


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # of each pair of dimensions, in turns for each position
    magnitude: float = 1.0

    @staticmethod
    @lru_cache(maxsize=16)
    def plain(size: int, base: float) -> Rope:
        return Rope(tuple(exponential(-logarithm(base) * i / size) / tau for i in range(0, size, 2)))

    def slowed(self, divisors: Sequence[float]) -> Rope:
        return Rope(tuple(each / by for each, by in zip(self.frequencies, divisors, strict=True)), self.magnitude)

    def _blended(self, factor: float, shares: Sequence[float]) -> Rope:
        """Each frequency goes its share of the way to being divided by `factor`."""
        return self.slowed([1 / (1 - share + share / factor) for share in (min(max(s, 0), 1) for s in shares)])

    def linear(self, factor: float) -> Rope:
        return self.slowed([factor] * len(self.frequencies))

    def llama3(self, factor: float, context: int, low: float, high: float) -> Rope:
        """Slows the pairs that turn fewer than `low` times in the original context, and none that pass `high`."""
        return self._blended(factor, [(high - each * context) / max(high - low, 1e-9) for each in self.frequencies])

    def yarn(self, factor: float, context: int, base: float, slow: float, fast: float, truncate: bool) -> Rope:
        """The same idea as `llama3`, but the blend is linear in the pair's index."""
        pairs = len(self.frequencies)
        low, high = (pairs * logarithm(context / turns / tau) / max(logarithm(base), 1e-9) for turns in (fast, slow))
        low, high = (floor(low), ceil(high)) if truncate else (low, high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        return self._blended(factor, [(pair - low) / max(high - low, 0.001) for pair in range(pairs)])


NO_ROPE = Rope(())


@dataclass(frozen=True, eq=False, repr=False)
class Rotations(Rows):
    """Each pair's cosine, and then each sine."""

    rope: Rope

    def record(self, run: Recorder, out: Input) -> None:
        frequencies, magnitude = run.constant(np.array(self.rope.frequencies)), self.rope.magnitude
        pairs = self.size // 2
        run.for_each_row(
            rotary.rotations, pairs, 16, tokens=run.tokens, frequencies=frequencies, magnitude=magnitude, out=out
        )


def rotations(scope: Scope, rope: Rope) -> Rows | None:
    """They are worked out once, for all the layers that have this `rope`."""
    if rope == NO_ROPE:
        return None
    rows: Rows = scope.shared.setdefault(rope, Rotations(2 * len(rope.frequencies), rope))
    return rows
