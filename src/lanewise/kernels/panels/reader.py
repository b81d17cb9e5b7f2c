"""Decodes packed blocks into vectors of weights and their scales."""

from collections.abc import Iterable, Iterator, Mapping

from lanewise.compiler import I16, U8, U16, U32, Array, Index, Target, Value, constant, loop
from lanewise.formats import Codebook, Codes, Trits
from lanewise.kernels.panels.codebooks import choose_lookup
from lanewise.kernels.panels.encoding import stored_offset
from lanewise.kernels.panels.floats import load_floats, widen
from lanewise.kernels.panels.layout import BlockLayout, has_narrow_levels
from lanewise.kernels.panels.regroup import shifted
from lanewise.kernels.panels.sources import JustInTimeSource, MappedSource, Operand, PackedSource, Place
from lanewise.kernels.panels.trits import decode_trits


class Reader:
    """`open` each block, then call `weights` for its groups in order."""

    def __init__(self, target: Target, layout: BlockLayout, matrix: Operand, first: Place, once: bool = False) -> None:
        """`once` says that each weight meets one token. Then mapped codes are unrolled, and regrouped just in time."""
        self.target, self.layout, self.format = target, layout, layout.format
        self._unrolled = once and layout.mapped and isinstance(self.format.weights, Codes)
        source = JustInTimeSource if self._unrolled else MappedSource if layout.mapped else PackedSource
        self._source = source(target, layout, matrix)
        self.walk = self._source.walk
        weights = self.format.weights
        has_room = isinstance(weights, Codebook) and has_narrow_levels(weights) and not layout.mapped
        self._signs_beside_levels = has_room and target.schedule.signs_beside_levels
        if layout.signs:
            self._lookup = choose_lookup(target, layout)
            self._lookup.start(self._source.start(first))

    def open(self, place: Place, following: Place, ahead: Place | None = None) -> None:
        """`following` will be opened next; at the end, it can be any block.

        It prefetches the block `ahead`, or by default what lies further on in memory.
        """
        target, layout = self.target, self.layout
        (self.block, self._aside), next_block = self._source.open(place, following, ahead)
        if layout.signs:
            self._lookup.open(self.block, next_block)
            self._signs = [stream.by_step(target, self.block, layout.steps) for stream in layout.signs]
        elif isinstance(self.format.weights, Trits):
            self._digits = Array.of(decode_trits(target, layout, self.format.weights, self.block))

    def steps(self) -> Iterable[Index]:
        """A loop over the block's steps."""
        steps = self.layout.steps
        for step in range(steps) if steps == 1 or self._unrolled else loop(steps):
            self._source.prefetch(step)
            yield step

    def floats(self) -> list[list[Value]]:
        """The block's `d`, and its `dmin` if it has one: a vector for each part of the block."""
        target, layout = self.target, self.layout
        if layout.d:
            halves = layout.d.read(target, self.block, 0).to(U8).view(U16)
            return [[widen(target, self.format.d.kind, halves) * self.format.d.factor]]
        source, parts = self._aside, []
        for part in self.format.floats:
            size = part.bits.shape[1] // 8 * target.lanes
            parts.append(
                [load_floats(target, part.kind, source + size * i) * part.factor for i in range(len(part.bits))]
            )
            source += size * len(part.bits)
        return parts

    def integers(self) -> list[list[Value]]:
        """For each of `floats`, the scales or the mins: vectors of int16, two sub-blocks to a lane."""
        pairs = []
        for stream, part in zip(self.layout.integers, self.format.integers, strict=True):
            codes = [code.view(I16) for code in stream.read_all(self.target, self.block)]
            spare = 16 - stream.width if part.signed else 0
            pairs.append([(code << spare >> spare) * part.step + part.offset for code in codes])
        ones = [constant(self.target.vector(I16), 1)] * -(-self.format.block // self.format.sub_block // 2)
        return pairs or [ones] * len(self.format.floats)

    def levels(self, step: Index, group: int) -> list[Value]:
        """A group's levels, two to a byte, where the layout keeps the signs apart."""
        return self._lookup.levels(step, group)

    def nibbles(self, step: Index, group: int) -> list[Value]:
        """A group's 4-bit codes, two to a byte."""
        target, layout = self.target, self.layout
        if not layout.signs:
            start = layout.codes.at_step(target, self.block, layout.steps, step)
            return [layout.codes.stored(target, start, 4 * group + index)[0] for index in (0, 2)]
        masks = self._masks_from_fours(step, group) if layout.signs[0].element is U8 else self._masks(step, group)
        return [plane ^ mask for plane, mask in zip(self.levels(step, group), masks, strict=True)]

    def _masks(self, step: Index, group: int) -> Iterator[Value]:
        """For each vector of levels, nibbles of 7 where the sign is set, and of 8 where it is not."""
        return (self.target.mirror_masks(signs, group) for signs in self._signs_of(step, group))

    def _signs_of(self, step: Index, group: int) -> list[Value]:
        """For each vector of levels, nibbles that have the sign at the bit of the group."""
        if group == 0:
            self._step_signs = self._unpack_signs([read(step, 0) for read in self._signs])
        return self._step_signs

    def _translate_with_signs(self, step: Index, group: int, byte: Mapping[int, int]) -> list[Value]:
        """A nibble has room for a narrow level and two groups' signs. The table heeds only this group's."""
        signs, own = self._signs_of(step, group), 4 << group % 2
        two_signs = [(each.view(U32) << (2 if group < 2 else 0)).view(U8) & 0xCC for each in signs]
        planes = [plane | pair for plane, pair in zip(self.levels(step, group), two_signs, strict=True)]
        table = {nibble: byte.get(7 - nibble % 4 if nibble & own else 8 + nibble % 4, 0) for nibble in range(16)}
        return [self.target.translate(plane, shift, table) for plane in planes for shift in (0, 4)]

    def _masks_from_fours(self, step: Index, group: int) -> Iterator[Value]:
        """The same, where each byte has four signs."""
        target, signs = self.target, self._signs[0](step, group)
        if (self.layout.signs[0].bits < 0).any():  # every eighth makes the number of minus signs even
            words = signs.view(U16)
            odd = target.translate((words ^ words << 8).view(U8), 0, {n: n.bit_count() % 2 * 8 for n in range(16)})
            signs |= (odd.view(U16) & 0xFF00).view(U8)
        masks = 0x88, 0x87, 0x78, 0x77
        return (target.translate(signs, 0, {n: masks[n >> first & 3] for n in range(16)}) for first in (0, 2))

    def _unpack_signs(self, stored: list[Value]) -> list[Value]:
        """A bit for every weight of a step."""
        first, last = stored[0], stored[-1]
        match self.layout.signs[-1].width:
            case 1:
                own = first * constant(U16, [0x3333, 0xCCCC] * self.target.lanes)
                first = last = own | own.shuffle(i ^ 1 for i in range(own.type.length))
            case 4:
                first = last = first * 0x1111
            case 12:
                parity = first ^ last
                parity ^= parity << 8
                last |= (parity ^ parity << 4) & 0xF000
        return [first, last]

    def weights(self, step: Index, group: int, byte: Mapping[int, int]) -> list[Value]:
        """A group's four vectors of bytes: `byte[code]` for each weight."""
        target, layout = self.target, self.layout
        self._source.require(step, group)
        if self._signs_beside_levels:
            return self._translate_with_signs(step, group, byte)
        offset = stored_offset(target, layout)
        differences = {(value - code - offset) % 256 for code, value in byte.items()}
        if isinstance(self.format.weights, Trits):
            codes = [self._digits[(step * layout.groups_in_step + group) * 4 + j] for j in range(4)]
        elif layout.signs or layout.codes.width == 4:
            nibbles = [(vector, shift) for vector in self.nibbles(step, group) for shift in (0, 4)]
            if differences != {0}:
                return [target.translate(vector, shift, byte) for vector, shift in nibbles]
            codes = [target.bit_field(vector, shift, 4) for vector, shift in nibbles]
        else:
            start = layout.codes.at_step(target, self.block, layout.steps, step)
            codes = [layout.codes.read(target, start, 4 * group + j) for j in range(4)]
            if high := layout.high_codes:
                start = high.at_step(target, self.block, layout.steps, step)
                low_bits = len(byte).bit_length() - 1 - high.width
                mask = ((1 << high.width) - 1) << low_bits
                for j in range(4):
                    stored, shift = high.stored(target, start, 4 * group + j)
                    codes[j] |= shifted(stored.view(U32), low_bits - shift).view(U8) & mask
        if len(differences) > 1:
            return [target.translate(vector, 0, byte) for vector in codes]
        return [vector + min(differences) for vector in codes]
