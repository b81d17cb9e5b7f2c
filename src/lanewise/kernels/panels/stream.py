"""Streams: how small numbers are stored in a panel so that a shift and a mask fetch a vector of them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np

from lanewise.compiler import U8, U16, U32, Array, Index, Pointer, Target, Type, Value
from lanewise.formats import Bits


@dataclass(frozen=True, eq=False)
class Stream:
    """Vectors of bytes or of 16-bit words. An element's numbers lie end to end, on through the block's next vectors."""

    start: int  # in bits of an element, from the start of the block
    bits: Bits  # [vectors, elements in a lane, bits in a number]

    @property
    def element(self) -> Type:
        return {4: U8, 2: U16}[self.bits.shape[1]]

    @property
    def width(self) -> int:
        return int(self.bits.shape[2])

    @property
    def places(self) -> Bits:
        """Where each of `bits` is stored: 32 times the vector, plus the bit in the lane."""
        index, element, bit = np.indices(self.bits.shape)
        vector, shift = np.divmod(self.start + index * self.width + bit, self.element.bits)
        return np.asarray(32 * vector + element * self.element.bits + shift)

    def locate(self, target: Target, block: Pointer, vector: Index = 0) -> Pointer:
        """One of the stored vectors, counting from the stream's first."""
        return block + (self.start // self.element.bits + vector) * target.width

    def stored(self, target: Target, block: Pointer, index: int) -> tuple[Value, int]:
        """The stored vector in which a number starts, and at which bit."""
        vector, shift = divmod(self.start + index * self.width, self.element.bits)
        return (block + vector * target.width).load(target.vector(self.element)), shift

    def read(self, target: Target, block: Pointer, index: int) -> Value:
        stored, shift = self.stored(target, block, index)
        here = min(self.width, self.element.bits - shift)
        number = stored if here == self.element.bits else target.bit_field(stored, shift, here)
        if here < self.width:
            rest, _ = self.stored(target, block + target.width, index)
            number |= (rest.view(U32) << here).view(self.element) & (1 << self.width) - (1 << here)
        return number

    def read_all(self, target: Target, block: Pointer) -> list[Value]:
        return [self.read(target, block, index) for index in range(len(self.bits))]

    def at_step(self, target: Target, block: Pointer, steps: int, step: Index) -> Pointer:
        """What stands for `block` when numbers are counted from the start of one of its equal steps."""
        vectors, spill = divmod(len(self.bits) // steps * self.width, self.element.bits)
        assert not spill, "the shifts differ from step to step"
        return block + step * (vectors * target.width)

    def by_step(self, target: Target, block: Pointer, steps: int) -> Callable[[Index, int], Value]:
        """Gives `read(step, index within the step)`, for a loop over the block in equal steps."""
        count = len(self.bits) // steps
        if count * self.width % self.element.bits:  # the shifts differ from step to step: do them before the loop
            unpacked = Array.of(self.read_all(target, block))
            return lambda step, index: unpacked[step * count + index]
        return lambda step, index: self.read(target, self.at_step(target, block, steps, step), index)


def write_streams(target: Target, block: Pointer, contents: Iterable[tuple[Stream, list[Value]]]) -> None:
    """Streams may share a vector, so they are written together."""
    parts: dict[int, list[Value]] = defaultdict(list)
    for stream, numbers in contents:
        for index, number in enumerate(numbers):
            vector, shift = divmod(stream.start + index * stream.width, stream.element.bits)
            parts[vector].append(number << shift)
            if shift + stream.width > stream.element.bits:
                parts[vector + 1].append(number >> stream.element.bits - shift)
    for vector, pieces in parts.items():
        (block + vector * target.width).store(reduce(or_, pieces))
