"""The ways from a group's codebook indices to its levels: through registers, gathers, or scalar loads.

Each gives two vectors of nibbles. Byte k of the first has the levels of weights 4k and 4k + 1, and of the second, those
of weights 4k + 2 and 4k + 3. Narrow levels also have a *dense* form: one vector, with the second's two bits up.
"""

from functools import cached_property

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
    select,
    table,
)
from lanewise.formats import Codebook
from lanewise.kernels.panels.alias import HEAD_BITS, Alias, deal
from lanewise.kernels.panels.layout import GROUP, STEP, BlockLayout, has_narrow_levels

GROUPS_IN_STEP = STEP // GROUP


def nibble_pairs(codebook: Codebook) -> NDArray[np.uint8]:
    """[entries, 2, entry_size / 4]: the bytes that each entry puts into the two vectors."""
    levels = codebook.levels.reshape(len(codebook.levels), -1, 2, 2)
    assert levels.max() < 8, "a nibble's top bit is for the sign"
    return (levels[..., 0] | levels[..., 1] << 4).astype(np.uint8).swapaxes(1, 2)


def dense_pairs(codebook: Codebook) -> NDArray[np.uint8]:
    """[entries, 2]: the bytes that each entry of eight levels puts into a dense vector."""
    assert has_narrow_levels(codebook), "eight levels fit in two bytes only at two bits each"
    pairs = nibble_pairs(codebook)
    return pairs[:, 0] | pairs[:, 1] << 2


def to_dense(planes: list[Value]) -> Value:
    first, second = planes
    return first | (second.view(U32) << 2).view(U8)


def _from_dense(both: Value) -> list[Value]:
    return [both.view(U8) & 0x33, (both.view(U32) >> 2).view(U8) & 0x33]


class Lookup:
    def __init__(self, target: Target, layout: BlockLayout, codebook: Codebook) -> None:
        self.target, self.layout, self.codebook = target, layout, codebook
        self.entries_in_group = GROUP // codebook.entry_size
        self.groups_in_vector = 4 // self.entries_in_group  # that one vector of indices serves

    @property
    def entries(self) -> NDArray[np.intp] | None:
        """The file's index for each stored one, if this way renumbers them."""
        return None

    def start(self, block: Pointer) -> None:
        """Called once, with the first block."""

    def open(self, block: Pointer, following: Pointer) -> None:
        high = self.layout.high_indices
        self.low = self.layout.low_indices.by_step(self.target, block, self.layout.steps)
        self.high = high.by_step(self.target, block, self.layout.steps) if high else None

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
            index = [self.low(step, vector), *high]
            self.planes = [self.target.look_up(table, [index])[0] for table in self._tables()]
        if self.groups_in_vector == 1:
            return self.planes
        first, second = self.planes
        width = self.target.width
        both = first.shuffle((i - i % 4 + 2 * part + i % 4 // 2 + i % 2 * width for i in range(width)), second)
        return _from_dense(both)

    def _tables(self) -> list[list[int]]:
        pairs = nibble_pairs(self.codebook)[..., 0] if self.groups_in_vector == 1 else dense_pairs(self.codebook)
        return [column.tolist() for column in pairs.T]


class AliasLookup(Lookup):
    """For a codebook of 256 entries with 4 levels each, where registers have room for only one table of bytes."""

    @cached_property
    def _alias(self) -> Alias:
        return deal(nibble_pairs(self.codebook)[:, 1, 0] & np.uint8(HEAD_BITS))

    @property
    def entries(self) -> NDArray[np.intp]:
        return self._alias.entries

    def levels(self, step: Index, group: int) -> list[Value]:
        target, alias = self.target, self._alias
        if group % 2 == 0:  # two groups share each load of the table
            first, second = nibble_pairs(self.codebook)[alias.entries, :, 0].T
            tails = (first | (second & 0x11) << 3).tolist()
            self.tails = target.look_up(tails, [[self.low(step, group + i)] for i in range(2)])
        index, tail = self.low(step, group), self.tails[group % 2]
        limit, early, late = (
            target.translate(index, 0, dict(enumerate(table))) for table in (alias.last_early, alias.early, alias.late)
        )
        return [tail & 0x77, (tail.view(U32) >> 3).view(U8) & 0x11 | select(index <= limit, early, late)]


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
            first.view(U16)
            .shuffle((i - i % 2 + plane + i % 2 * words for i in range(words)), second.view(U16))
            .view(U8)
            for plane in range(2)
        ]


class ScalarLookup(Lookup):
    """Ready indices are loaded two at a time, and a lookup is one load-and-or. Vectors widen those over 8 bits.

    It runs a block ahead of its user. That keeps the scalar units busy beside the vector ones, and gives the narrow
    stores time to land before a wide load wants them.
    """

    def start(self, block: Pointer) -> None:
        self.staged = scratch(2 * len(self.codebook.indices) * self.target.lanes)
        self.wide = scratch(2 * len(self.codebook.indices) * self.target.lanes)
        self.open(block, block)
        for vector in loop(self.codebook.count // GROUP // self.groups_in_vector):
            for part in range(self.groups_in_vector):
                self._stage(vector, part)

    def open(self, block: Pointer, following: Pointer) -> None:
        target, low, high = self.target, self.layout.low_indices, self.layout.high_indices
        self.indices = self.wide if high else low.locate(target, following)
        for vector in range(len(high.bits) if high else 0):
            parts = [stream.read(target, following, vector) for stream in (low, high) if stream]
            for half in range(2):
                (self.wide + (2 * vector + half) * target.width).store(interleave(parts[0], parts[1], half))

    def levels(self, step: Index, group: int) -> list[Value]:
        target, (index, part) = self.target, divmod(group, self.groups_in_vector)
        vector = step * (GROUPS_IN_STEP // self.groups_in_vector) + index
        if part == 0:
            staged = self.staged + vector * (2 * target.width)
            first, second = ((staged + half * target.width).load(target.vector(U32)) for half in range(2))
            self.halves = [deinterleave(first, second, half).view(U8) for half in range(2)]
        planes = self.halves if self.groups_in_vector == 1 else _from_dense(self.halves[part])
        self._stage(vector, part)
        return planes

    def _entries(self) -> tuple[Pointer, int]:
        """A table of 64-bit entries, and how many bytes further up each of a row's four goes than the one before.

        Entries have the first place in the register, with zeros round them: loading one early moves it up.
        """
        if self.groups_in_vector == 1:
            return table(np.pad(nibble_pairs(self.codebook), [(1, 0), (0, 0), (0, 3)])), 1
        return table(np.pad(dense_pairs(self.codebook), [(1, 0), (0, 6)])), 2

    def _stage(self, vector: Index, part: int) -> None:
        """Looks up a group's share of a vector of indices. A row's four entries are joined in one 64-bit register."""
        target, (entries, size) = self.target, self._entries()
        bits, two_indices = (16, U32) if self.layout.high_indices else (8, U16)
        indices = self.indices + vector * (bits // 8 * target.width)
        staged = self.staged + vector * (2 * target.width)
        rows = [row for half in range(2) for row in range(target.lanes) if row // 2 % 2 == half]  # as `interleave` has
        share = target.lanes // self.groups_in_vector
        slots = range(part * share, (part + 1) * share)

        def fetch(slot: int) -> list[Value]:
            source = indices + (8 * slot if bits == 16 else 4 * rows[slot])
            return [(source + k * bits // 8).load(two_indices).to(U32) for k in (0, 2)]

        following = fetch(slots[0])
        for slot in slots:
            fetched, following = following, fetch(slot + 1) if slot + 1 in slots else []  # hides its latency
            found = [index.to(I64) for two in fetched for index in (two & (1 << bits) - 1, two >> bits)]
            words = [(entries + index * 8 + (8 - k * size)).load(U64) for k, index in enumerate(found)]
            (staged + 8 * slot).store((words[0] | words[1]) | (words[2] | words[3]))


class StoredLevels(Lookup):
    """An expanded block has had its lookups done."""

    def open(self, block: Pointer, following: Pointer) -> None:
        self.stored = self.layout.levels.by_step(self.target, block, self.layout.steps)

    def levels(self, step: Index, group: int) -> list[Value]:
        return _from_dense(self.stored(step, group))


def fits_in_registers(target: Target, codebook: Codebook) -> bool:
    return 2 << int(codebook.indices.shape[1]) <= target.schedule.register_table_size


def choose_lookup(target: Target, layout: BlockLayout) -> Lookup:
    codebook = layout.format.weights
    assert isinstance(codebook, Codebook)
    entries = 1 << codebook.indices.shape[1]
    if layout.expanded:
        return StoredLevels(target, layout, codebook)
    if target.gathers:
        return GatherLookup(target, layout, codebook)
    if fits_in_registers(target, codebook):
        return RegisterLookup(target, layout, codebook)
    if entries == target.schedule.register_table_size == 256 and codebook.entry_size == 4 and not layout.mapped:
        return AliasLookup(target, layout, codebook)
    return ScalarLookup(target, layout, codebook)
