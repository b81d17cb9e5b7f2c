"""AArch64 with dot-product instructions: Apple silicon, Graviton 2 and later, the Raspberry Pi 5.

A vector is two registers, so that each load of activations serves eight rows.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import ClassVar

from lanewise.compiler.memory import Pointer
from lanewise.compiler.targets.portable import Run, Target
from lanewise.compiler.targets.schedule import Schedule, TileShape
from lanewise.compiler.targets.wide_sums import WideSums
from lanewise.compiler.types import F16, F32, I8, I16, I32, U8
from lanewise.compiler.values import Index, Value, concatenate, constant, intrinsic


def _by_register(operation: Callable[..., Value], *vectors: Value) -> Value:
    count = vectors[0].type.size // 16
    parts = (
        [v.shuffle(range(i * v.type.length // count, (i + 1) * v.type.length // count)) for v in vectors]
        for i in range(count)
    )
    return concatenate([operation(*operands) for operands in parts])


class Neon(WideSums):
    name = "neon"
    architecture = "aarch64"
    features: tuple[str, ...] = ("neon", "dotprod")
    schedule = Schedule(unrolled_tokens=4, interleaved_tokens=4, float_tokens=3, register_table_size=256)
    signed_run = 8  # `sdot` takes signed weights as they are
    centred_runs: ClassVar[Mapping[int, tuple[Run, ...]]] = {256: (), 32: ()}

    def bit_field(self, vector: Value, shift: Index, bits: int) -> Value:
        assert isinstance(shift, int)
        return vector >> shift & (1 << bits) - 1

    def _table(self, table: Sequence[int], indices: Value) -> Value:
        """`table[index]`, or 0 past its end, for a table of one to four registers."""
        registers = [constant(U8, table[first : first + 16]) for first in range(0, len(table), 16)]
        return _by_register(
            lambda half: intrinsic(f"aarch64.neon.tbl{len(registers)}.v16i8", U8[16], *registers, half), indices
        )

    def translate(self, vector: Value, shift: int, mapping: Mapping[int, int]) -> Value:
        return self._table([mapping.get(code, 0) for code in range(16)], self.bit_field(vector, shift, 4))

    def look_up(self, table: Sequence[int], indices: Sequence[Sequence[Value]]) -> list[Value]:
        assert len(table) == 256
        return [reduce(or_, (self._table(table[i : i + 64], low - i) for i in range(0, 256, 64))) for (low,) in indices]

    def activations(self, source: Pointer, index: int) -> Value:
        """As one lane of a loaded register, which `sdot` can take without a broadcast."""
        return (source + index // 4 * 16).load(I32[4]).shuffle([index % 4] * self.lanes).view(I8)

    def multiply_words(self, total: Value, left: Value, right: Value) -> Value:
        """The even words, and then the odd ones: `smlal` adds each to its own lane."""
        for parity in range(2):
            first, second = (side.view(I16).shuffle(range(parity, 2 * self.lanes, 2)) for side in (left, right))
            total += first.to(I32) * second.to(I32)
        return total

    def longest_run(self, top: int) -> int:
        return self.signed_run if top < 128 else 0

    def accumulate(self, partial: Value, unsigned: Value, signed: Value) -> Value:
        return _by_register(
            lambda *halves: intrinsic("aarch64.neon.sdot.v4i32.v16i8", I32[4], *halves), partial, unsigned, signed
        )

    def signed_operand(self, weights: Value) -> list[Value]:
        return [weights]

    def accumulate_signed(self, partial: Value, operand: Sequence[Value], signed: Value) -> Value:
        return self.accumulate(partial, operand[0], signed)

    def widen_halves(self, halves: Value) -> Value:
        return halves.view(F16).to(F32)


class I8mm(Neon):
    """Graviton 3, Apple's M2 and later."""

    name = "i8mm"
    features = (*Neon.features, "i8mm")
    schedule = replace(Neon.schedule, tiles=dict.fromkeys((256, 32), TileShape(panels=1, tokens=4, in_pairs=True)))

    def accumulate_pairs(self, partial: Value, weights: Value, activations: Value) -> Value:
        return _by_register(
            lambda *parts: intrinsic("aarch64.neon.smmla.v4i32.v16i8", I32[4], *parts), partial, weights, activations
        )


class Atomics(Target):
    """For the pool. LSE does an atomic update in one instruction, where a loop would fail more the more cores try."""

    name = "lse"
    architecture = "aarch64"
    features = ("neon", "lse")
