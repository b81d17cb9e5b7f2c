"""The scales and the offsets that a format can store."""

from abc import ABC, abstractmethod

from lanewise.compiler import I32, U16, Array, Index, Target, Value, constant, maximum, minimum, select
from lanewise.formats.format import Floats, Integers
from lanewise.kernels.elementary import HALF_INFINITY, ROUNDER, to_half
from lanewise.kernels.panels.floats import widen


def nearest_integer(x: Value, lowest: float, highest: float) -> Value:
    return minimum(maximum(x, lowest), highest) + ROUNDER - ROUNDER


def inverse(x: Value) -> Value:
    """Or zero, where it would be vast."""
    return select(maximum(x, -x) > 2.0**-90, 1.0 / x, 0)


class Ladder(ABC):
    """The numbers that a sub-block's scale, or its offset, can be. They are searched a rung at a time."""

    def __init__(self, target: Target, unit: Floats) -> None:
        self.target, self.unit = target, unit
        self._unit_bits = Array(target.vector(I32), 1)

    @abstractmethod
    def place(self, wanted: list[Value]) -> None:
        """Takes what each of a block's sub-blocks would like."""

    @abstractmethod
    def take(self, sub_block: Index, wanted: Value, rungs: Value) -> Value:
        """Gives the sub-block the number that is so many rungs from the nearest to the `wanted` one."""

    @property
    def unit_bits(self) -> Value:
        return self._unit_bits[0]

    @property
    def overflows(self) -> Value:
        return (self.unit_bits & 0x7FFF) >= HALF_INFINITY

    def _take_half(self, wanted: Value) -> Value:
        self._unit_bits[0] = to_half(wanted * (1 / self.unit.factor))
        return self._half

    @property
    def _half(self) -> Value:
        return self.target.widen_halves(self.unit_bits.to(U16)) * self.unit.factor


class Halves(Ladder):
    """A float16 for the whole block. A rung is a share of it."""

    def __init__(self, target: Target, unit: Floats, rung: float) -> None:
        super().__init__(target, unit)
        self._rung = rung

    def place(self, wanted: list[Value]) -> None:
        pass

    def take(self, sub_block: Index, wanted: Value, rungs: Value) -> Value:
        return self._take_half(wanted * (rungs * self._rung + 1.0))


class PowersOfTwo(Ladder):
    def place(self, wanted: list[Value]) -> None:
        pass

    def take(self, sub_block: Index, wanted: Value, rungs: Value) -> Value:
        exponent = (wanted.view(I32) + (1 << 22)) >> 23  # rounded, and with a bias of 127 where E8M0's is 128
        self._unit_bits[0] = maximum(exponent + 1 + rungs.to(I32), 2)
        return widen(self.target, "E8M0", self.unit_bits)


class Multiples(Ladder):
    """An integer for each sub-block, times the block's float16."""

    def __init__(self, target: Target, unit: Floats, integers: Integers) -> None:
        super().__init__(target, unit)
        self.integers = integers
        count, bits = integers.bits.shape
        lowest = -(1 << (bits - 1)) if integers.signed else 0
        self._range = lowest, lowest + (1 << bits) - 1
        self.codes = Array(target.vector(I32), count)

    def place(self, wanted: list[Value]) -> None:
        """The one that is furthest from zero gets the integer that is."""
        peak = constant(wanted[0].type, 0)
        for each in wanted:
            peak = select(each * each > peak * peak, each, peak)
        furthest = max((self.integers.step * code + self.integers.offset for code in self._range), key=abs)
        self._take_half(peak / float(furthest))

    def take(self, sub_block: Index, wanted: Value, rungs: Value) -> Value:
        unit, step, offset = self._half, self.integers.step, self.integers.offset
        code = nearest_integer((wanted * inverse(unit) - offset) * (1 / step) + rungs, *self._range)
        self.codes[sub_block] = code.to(I32)
        return unit * (code * step + offset)


def ladder_of(target: Target, unit: Floats, integers: Integers | None, rung: float) -> Ladder:
    if integers:
        return Multiples(target, unit, integers)
    return PowersOfTwo(target, unit) if unit.kind == "E8M0" else Halves(target, unit, rung)
