"""The tokens that may still be drawn. They stay in the order of their ids, and are never sorted."""

from collections.abc import Callable

from lanewise.compiler import (
    F32,
    F64,
    I32,
    I64,
    U16,
    Array,
    Pointer,
    Value,
    Variable,
    constant,
    loop,
    maximum,
    minimum,
    select,
    when,
)
from lanewise.kernels.across import WIDTH, add_lanes, largest
from lanewise.kernels.sampling.logits import ids_from

_WEIGHT_BITS = 30  # that a float32 from 0 to 1 can have set
_TINY = 1e-30  # less than any weight but 0


def _threshold(amount_from: Callable[[Value], Value], wanted: Value) -> tuple[Value, Value]:
    """The highest weight from which up there is the amount wanted, and how much of that must come from its ties.

    Weights are ordered as their bits are, so it finds a bit at a time.
    """
    bits, above = Variable(constant(I32, 0)), Variable(constant(F64, 0))
    for step in loop(_WEIGHT_BITS):
        trial = bits.value | constant(I32, 1 << _WEIGHT_BITS - 1) >> step.to(I32)
        amount = amount_from(trial.view(F32))
        is_enough = amount >= wanted
        bits.value = select(is_enough, trial, bits.value)
        above.value = select(is_enough, above.value, amount)  # the last trial to fail is the next weight up
    return bits.value.view(F32), wanted - above.value


def _find(count: Value | int, term: Callable[[Value], Value], point: Value) -> tuple[Value, Value]:
    """The term in which a running sum passes this point, and how far into it. However sums round, it is not a zero."""
    found, before, total = Variable(constant(I64, 0)), Variable(constant(F64, 0)), Variable(constant(F64, 0))
    for index in loop(count):
        own = term(index)
        is_reached = (total.value <= point) & (own > 0)
        found.value = select(is_reached, index, found.value)
        before.value = select(is_reached, total.value, before.value)
        total.value += own
    return found.value, point - before.value


class Candidates:
    """The best has a weight of 1, and is never dropped. Weights of 0 fill up the last vector."""

    def __init__(self, weights: Pointer, ids: Pointer, vocabulary: int) -> None:
        """At first, every token."""
        self._weights, self._ids = Array(F32, 0, weights), Array(I32, 0, ids)
        self._vectors = Array(F32[WIDTH], 0, weights)
        self._vector_count = Variable(constant(I64, vocabulary + WIDTH - 1) // WIDTH)
        for index in loop(self._vector_count.value):
            Array(I32[WIDTH], 0, ids)[index] = ids_from(index * WIDTH)

    def _weights_from(self, least: Value, index: Value) -> Value:
        vector = self._vectors[index]
        return select(vector >= least, vector, 0).to(F64)

    def mass_from(self, least: Value) -> Value:
        sums = Variable(constant(F64[WIDTH], 0))
        for index in loop(self._vector_count.value):
            sums.value += self._weights_from(least, index)
        return add_lanes(sums.value)

    def _count_from(self, least: Value) -> Value:
        counts = Variable(constant(I32[WIDTH], 0))
        for index in loop(self._vector_count.value):
            counts.value += (self._vectors[index] >= least).to(I32)
        return add_lanes(counts.value).to(F64)

    def floor_of_top(self, k: Value) -> Value:
        """A weight that `k` of them reach: it deals them into that many hands, and takes the worst of the bests."""
        stride = (k + WIDTH - 1) // WIDTH
        floors = Variable(constant(F32[WIDTH], 1))
        for first in loop(stride):
            bests = Variable(constant(F32[WIDTH], 0))
            for turn in loop((self._vector_count.value - first + stride - 1) // stride):
                bests.value = maximum(self._vectors[first + turn * stride], bests.value)
            floors.value = minimum(bests.value, floors.value)
        return maximum(-largest(-floors.value), _TINY)

    def keep_from(self, least: Value, ties: Value | None = None) -> None:
        """Drops those below this weight. Of those at it, the first `ties` stay, rounded up; by default, all."""
        kept, tied = Variable(constant(I64, 0)), Variable(constant(I64, 0))
        for index in loop(self._vector_count.value):
            with when((self._vectors[index] >= least).view(U16).differs(0)):
                for place in loop(index * WIDTH, (index + 1) * WIDTH):
                    weight = self._weights[place]
                    stays = weight >= least
                    if ties is not None:
                        is_tie = weight.equals(least)
                        stays &= ~is_tie | (tied.value.to(F64) < ties)
                        tied.value += is_tie.to(I64)
                    self._weights[kept.value], self._ids[kept.value] = weight, self._ids[place]
                    kept.value += stays.to(I64)
        self._weights.after(kept.value).start.store(constant(F32[WIDTH], 0))
        self._vector_count.value = (kept.value + WIDTH - 1) // WIDTH

    def keep_top(self, k: Value) -> None:
        least, ties = _threshold(self._count_from, k.to(F64))
        self.keep_from(least, ties)

    def keep_mass(self, mass: Value) -> None:
        """The fewest whose weights add up to this."""
        least, lacking = _threshold(self.mass_from, maximum(mass, 1.0))
        self.keep_from(least, lacking / least.to(F64))

    def pick(self, share: Value, least: Value) -> Value:
        """Among those from this weight up, the id at which their running sum passes this share of the whole."""
        point = share * self.mass_from(least)
        vector, rest = _find(self._vector_count.value, lambda index: add_lanes(self._weights_from(least, index)), point)
        lanes = Array(F64, WIDTH)
        lanes.start.store(self._weights_from(least, vector))
        lane, _ = _find(WIDTH, lambda index: lanes[index], rest)
        return self._ids[vector * WIDTH + lane].to(I64)
