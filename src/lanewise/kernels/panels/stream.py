"""Streams: how small numbers are stored in a panel so that a shift and a mask fetch a vector of them."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import or_

from lanewise.compiler import U8, U16, U32, Array, Index, Pointer, Target, Type, Value
from lanewise.formats import Bits


@dataclass(frozen=True, eq=False)
class Stream:
    """Vectors of bytes or of 16-bit words. Each element's numbers are stored end to end, through successive vectors."""

    start: int  # in vectors, from the start of the block
    bits: Bits  # [vectors, elements in a lane, bits in a number]

    @property
    def element(self) -> Type:
        return {4: U8, 2: U16}[self.bits.shape[1]]

    @property
    def stored_bits(self) -> Bits:
        """[stored vectors, 32]: what each bit of a lane holds."""
        elements = self.bits.shape[1]
        return self.bits.swapaxes(0, 1).reshape(elements, -1, self.element.bits).swapaxes(0, 1).reshape(-1, 32)

    def locate(self, target: Target, block: Pointer, bit: Index) -> Pointer:
        """The stored vector that has this bit of each element's run."""
        return block + (self.start * target.width + bit // self.element.bits * target.width)

    def read(self, target: Target, block: Pointer, index: int) -> Value:
        unit, width = self.element.bits, self.bits.shape[2]
        shift = index * width % unit
        here = min(width, unit - shift)
        stored = self.locate(target, block, index * width).load(target.vector(self.element))
        number = stored if here == unit else target.bit_field(stored, shift, here)
        if here < width:
            rest = self.locate(target, block, index * width + here).load(target.vector(self.element))
            number |= (target.bit_field(rest, 0, width - here).view(U32) << here).view(self.element)
        return number

    def read_all(self, target: Target, block: Pointer) -> list[Value]:
        return [self.read(target, block, index) for index in range(len(self.bits))]

    def write_all(self, target: Target, block: Pointer, numbers: list[Value]) -> None:
        unit, width = self.element.bits, self.bits.shape[2]
        parts: dict[int, list[Value]] = defaultdict(list)
        for index, number in enumerate(numbers):
            vector, shift = divmod(index * width, unit)
            parts[vector].append(number << shift)
            if shift + width > unit:
                parts[vector + 1].append(number >> unit - shift)
        for vector, pieces in parts.items():
            self.locate(target, block, vector * unit).store(reduce(or_, pieces))

    def by_step(self, target: Target, block: Pointer, steps: int) -> Callable[[Index, int], Value]:
        """Gives `read(step, index within the step)`, for a loop over the block in equal steps."""
        count = len(self.bits) // steps
        stored, spill = divmod(count * self.bits.shape[2], self.element.bits)
        if spill:  # the shifts would differ from step to step, so do them all before the loop
            unpacked = Array.of(self.read_all(target, block))
            return lambda step, index: unpacked[step * count + index]
        return lambda step, index: self.read(target, block + step * (stored * target.width), index)
