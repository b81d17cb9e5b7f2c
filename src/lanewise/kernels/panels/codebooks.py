"""Three ways from a group's codebook indices to its levels: registers, gathers, and scalar loads.

Each gives two vectors of nibbles. Byte k of the first has the levels of weights 4k and 4k + 1, and of the second, those
of weights 4k + 2 and 4k + 3.
"""

from functools import reduce
from operator import or_

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import (
    I64,
    U8,
    U16,
    U32,
    U64,
    Index,
    Pointer,
    Target,
    Value,
    constant,
    deinterleave,
    interleave,
    loop,
    scratch,
    table,
)
from lanewise.formats import BLOCK, Codebook
from lanewise.kernels.panels.layout import GROUP, GROUPS_IN_STEP, STEPS, Layout

K = dict(pairs=False, slide=False)


def nibble_pairs(codebook: Codebook) -> NDArray[np.uint8]:
    """[entries, 2, entry_size / 4]: the bytes that each entry puts into the two vectors."""
    levels = codebook.levels.reshape(len(codebook.levels), -1, 2, 2)
    assert levels.max() < 8, "a nibble's top bit is for the sign"
    return (levels[..., 0] | levels[..., 1] << 4).swapaxes(1, 2)


class Lookup:
    def __init__(self, target: Target, layout: Layout, codebook: Codebook) -> None:
        self.target, self.layout, self.codebook = target, layout, codebook
        self.entries_in_group = GROUP // codebook.entry_size
        self.groups_in_vector = 4 // self.entries_in_group  # that one vector of indices serves

    def start(self, block: Pointer) -> None:
        """Called once, with the first block."""

    def open(self, block: Pointer, following: Pointer) -> None:
        high = self.layout.high_indices
        self.low = self.layout.low_indices.by_step(self.target, block, STEPS)
        self.high = high.by_step(self.target, block, STEPS) if high else None

    def levels(self, step: Index, group: int) -> list[Value]:
        """To be called for each group of each step, in order."""
        raise NotImplementedError


class RegisterLookup(Lookup):
    """The codebook is two tables of bytes, held in vector registers."""

    def levels(self, step: Index, group: int) -> list[Value]:
        vector, part = divmod(group, self.groups_in_vector)
        if part == 0:
            high_bits = range(self.codebook.indices.shape[1] - 8)
            high = [(self.high(step, vector) & 1 << bit).differs(0) for bit in high_bits] if self.high else []
            self.planes = self.target.look_up(self._tables(), self.low(step, vector), high)
        if self.groups_in_vector == 1:
            return self.planes
        first, second = self.planes
        width = self.target.width
        both = first.shuffle((i - i % 4 + 2 * part + i % 4 // 2 + i % 2 * width for i in range(width)), second)
        return [both & 0x33, (both.view(U32) >> 2).view(U8) & 0x33]

    def _tables(self) -> list[list[int]]:
        pairs = nibble_pairs(self.codebook)
        if self.groups_in_vector == 1:
            return [pairs[:, plane, 0].tolist() for plane in range(2)]
        assert self.codebook.levels.max() < 4, "eight levels fit in two bytes only at two bits each"
        return [(pairs[:, 0, half] | pairs[:, 1, half] << 2).tolist() for half in range(2)]


class GatherLookup(Lookup):
    def levels(self, step: Index, group: int) -> list[Value]:
        target, pairs = self.target, nibble_pairs(self.codebook)
        entries = table(np.pad(pairs, [(0, 0), (0, 0), (0, 2 - pairs.shape[2])]))
        vector, part = divmod(group, self.groups_in_vector)
        low = self.low(step, vector).view(U16)
        high = self.high(step, vector).view(U16) if self.high else constant(low.type, 0)
        even_and_odd = [(low & 0xFF | high << 8).view(U32), (low >> 8 | high & 0xFF00).view(U32)]
        found = [
            target.gather(entries, target.bit_field(even_and_odd[k % 2], k // 2 * 16, 16))
            for k in range(part * self.entries_in_group, (part + 1) * self.entries_in_group)
        ]
        first, second = found if len(found) == 2 else (found[0] | found[1] << 8, found[2] | found[3] << 8)
        words = 2 * target.lanes
        return [
            first.view(U16).shuffle((i - i % 2 + plane + i % 2 * words for i in range(words)), second.view(U16)).view(U8)
            for plane in range(2)
        ]


class ScalarLookup(Lookup):
    """A lookup is one load of a ready index, and one load-and-or. Indices over 8 bits are widened in vectors first.

    It runs a block ahead of its user. That keeps the scalar units busy beside the vector ones, and gives the narrow
    stores time to land before a wide load wants them.
    """

    def start(self, block: Pointer) -> None:
        self.staged = scratch(BLOCK // 2 * self.target.lanes)
        self.wide = scratch(2 * len(self.codebook.indices) * self.target.lanes)
        self.open(block, block)
        for vector in loop(BLOCK // GROUP // self.groups_in_vector):
            for part in range(self.groups_in_vector):
                self._stage(vector, part)

    def open(self, block: Pointer, following: Pointer) -> None:
        target, low, high = self.target, self.layout.low_indices, self.layout.high_indices
        self.indices = self.wide if high else low.locate(target, following, 0)
        for vector in range(len(high.bits) if high else 0):
            parts = [stream.read(target, following, vector) for stream in (low, high) if stream]
            for half in range(2):
                (self.wide + (2 * vector + half) * target.width).store(interleave(parts[0], parts[1], half))

    def levels(self, step: Index, group: int) -> list[Value]:
        target = self.target
        staged = self.staged + (step * GROUPS_IN_STEP + group) * (2 * target.width)
        first, second = ((staged + half * target.width).load(target.vector(U32)) for half in range(2))
        vector, part = divmod(group, self.groups_in_vector)
        self._stage(step * (GROUPS_IN_STEP // self.groups_in_vector) + vector, part)
        return [deinterleave(first, second, plane).view(U8) for plane in range(2)]

    def _stage(self, vector: Index, part: int) -> None:
        """Looks up one group of every row. A row's two lanes are built in one 64-bit register."""
        target, count, pairs = self.target, self.entries_in_group, nibble_pairs(self.codebook)
        index_type = U16 if self.layout.high_indices else U8
        indices = self.indices + vector * (index_type.size * target.width)
        staged = self.staged + (vector * self.groups_in_vector + part) * (2 * target.width)
        size = pairs.shape[2]
        tables = [table(np.pad(pairs, [(0, 0), (0, 0), (k * size, 4 - (k + 1) * size)])) for k in range(count)]
        if K["slide"]:
            one = table(np.pad(pairs, [(8, 0), (0, 0), (0, 4 - size)]))
            tables = [one + (64 - k * size) for k in range(count)]
        for row in range(target.lanes):
            slot = row // 2 % 2 * target.width + row // 4 * 16 + row % 2 * 8  # where `interleave` puts the row
            source = indices + ((slot if index_type == U16 else 4 * row) + part * count * index_type.size)
            if K["pairs"]:
                double = U32 if index_type == U16 else U16
                both = [(source + k * index_type.size).load(double).to(U32) for k in range(0, count, 2)]
                found = [i.to(I64) for b in both for i in (b & (1 << index_type.bits) - 1, b >> index_type.bits)]
            else:
                found = [(source + k * index_type.size).load(index_type).to(I64) for k in range(count)]
            (staged + slot).store(reduce(or_, ((tables[k] + found[k] * 8).load(U64) for k in range(count))))


def choose_lookup(target: Target, layout: Layout, codebook: Codebook) -> Lookup:
    if target.gathers:
        return GatherLookup(target, layout, codebook)
    if 1 << codebook.indices.shape[1] <= target.register_table_size:
        return RegisterLookup(target, layout, codebook)
    return ScalarLookup(target, layout, codebook)
