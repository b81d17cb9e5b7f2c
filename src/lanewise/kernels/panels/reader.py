"""Decodes a run of packed blocks, in order, into vectors of unsigned weights and their scales."""

from collections.abc import Mapping

from lanewise.compiler import F32, I16, I64, U8, U16, Index, Pointer, Target, Value, Variable, coerce, minimum
from lanewise.kernels.panels.codebooks import choose_lookup
from lanewise.kernels.panels.layout import GROUPS_IN_STEP, STEPS, Layout

PREFETCH_DISTANCE = 3072


class Reader:
    """Reads blocks `first` up to `stop`. Call `advance` for each block, then `weights` for each of its groups."""

    def __init__(self, target: Target, layout: Layout, body: Pointer, halves: Pointer, first: Index, stop: Index):
        self.target, self.layout, self.format = target, layout, layout.format
        self._body, self._halves, self._last = body, halves, stop - 1
        self._position = Variable(coerce(I64, first))
        if layout.has_indices:
            self._lookup = choose_lookup(target, layout)
            self._lookup.start(body + first * layout.block_size(target))

    def advance(self) -> None:
        target, layout, position = self.target, self.layout, self._position.value
        self._position.value = position + 1
        self.block = self._body + position * layout.block_size(target)
        self._block_halves = self._halves + position * layout.halves_size(target)
        if layout.has_indices:
            self._lookup.open(self.block, self._body + minimum(position + 1, self._last) * layout.block_size(target))
            self._signs = [stream.by_step(target, self.block, STEPS) for stream in layout.signs]

    def prefetch(self, step: Index) -> None:
        """Asks for this step's share of the memory that lies ahead."""
        share = self.layout.block_size(self.target) // STEPS
        for offset in range(0, share, 64):
            (self.block + step * share + (PREFETCH_DISTANCE + offset)).prefetch()

    def floats(self) -> list[Value]:
        """The block's `d`, and its `dmin` if it has one."""
        target, format = self.target, self.format
        (self._block_halves + 8 * self.layout.halves_size(target)).prefetch()
        d, *dmin = (
            target.widen_halves((self._block_halves + 2 * target.lanes * i).load(U16[target.lanes]))
            for i in range(len(format.halves))
        )
        assert d.type == target.vector(F32)
        return [d if format.d_factor == 1 else d * format.d_factor, *dmin]

    def integers(self) -> list[list[Value]]:
        """The block's scales, and its mins if it has them: vectors of int16, two sub-blocks to a lane."""
        codes = iter(self.layout.integers.read_all(self.target, self.block))
        return [
            [next(codes).view(I16) * part.step + part.offset for _ in range(len(part.bits) // 2)]
            for part in self.format.integers
        ]

    def nibbles(self, step: Index, group: int) -> list[Value]:
        """A group's codes, as two vectors of nibbles."""
        target = self.target
        if not self.layout.has_indices:
            stored = (
                self.layout.codes.locate(target, self.block, 0) + (step * GROUPS_IN_STEP + group) * 2 * target.width
            )
            return [(stored + half * target.width).load(target.vector(U8)) for half in range(2)]
        if group == 0:
            first, second = (read(step, 0) for read in self._signs)
            if self.layout.signs[1].bits.shape[2] < 16:
                parity = first ^ second
                parity ^= parity << 8
                second |= (parity ^ parity << 4) & 0xF000
            self._step_signs = first, second
        levels = self._lookup.levels(step, group)
        return [
            plane ^ target.mirror_masks(signs, group) for plane, signs in zip(levels, self._step_signs, strict=True)
        ]

    def weights(self, step: Index, group: int, unsigned: Mapping[int, int]) -> list[Value]:
        """A group's four vectors of bytes: `unsigned[code]` for each weight."""
        target = self.target
        plain = all(code == weight for code, weight in unsigned.items())
        return [
            target.bit_field(nibbles, shift, 4) if plain else target.translate(nibbles, shift, unsigned)
            for nibbles in self.nibbles(step, group)
            for shift in (0, 4)
        ]
