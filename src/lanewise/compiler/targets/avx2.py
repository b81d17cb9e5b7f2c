"""x86 with 256-bit vectors: nothing newer than Haswell."""

from collections.abc import Mapping, Sequence

import numpy as np

from lanewise.compiler.memory import Pointer
from lanewise.compiler.targets.portable import Target
from lanewise.compiler.targets.schedule import Schedule
from lanewise.compiler.types import BOOL, F16, F32, I8, I16, I32, U8, U32
from lanewise.compiler.values import Value, concatenate, constant, intrinsic, select


def choose_part(parts: list[Value], low: Value, *high: Value) -> Value:
    """Among the results from each 128 entries of a table, the one that the index's upper bits pick."""
    for mask in (low.view(I8) < 0, *high):
        parts = [select(mask, one, zero) for zero, one in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


class Avx2(Target):
    name = "avx2"
    architecture = "x86_64"
    features: tuple[str, ...] = ("avx", "avx2", "fma", "f16c")
    tuning = ("fast-variable-perlane-shuffle", "fast-variable-crosslane-shuffle")
    lanes = 8
    schedule = Schedule(
        unrolled_tokens=8,
        interleaved_tokens=4,
        float_tokens=3,
        prefetch_distance=1536,
        register_table_size=256,
        signs_beside_levels=True,
    )

    def shuffle_bytes(self, table: Sequence[int], indices: Value) -> Value:
        """`table[index % 16]`, or 0 where the index is 128 or more."""
        return intrinsic("x86.avx2.pshuf.b", self.vector(U8), constant(U8, [*table] * 2), indices)

    def high_halves(self, words: Value) -> Value:
        order = [byte for lane in range(self.lanes) for byte in (128, 128, 2 * lane, 2 * lane + 1)]
        return intrinsic("x86.avx2.pshuf.b", self.vector(U8), concatenate([words, words]).view(U8), constant(U8, order))

    def translate(self, vector: Value, shift: int, mapping: Mapping[int, int]) -> Value:
        return self.shuffle_bytes([mapping.get(code, 0) for code in range(16)], self.bit_field(vector, shift, 4))

    def look_up(self, table: Sequence[int], indices: Sequence[Sequence[Value]]) -> list[Value]:
        # A shuffle reads 16 entries, and gives 0 for a negative index. So count each index down by 16, and store
        # each 16 entries as their change from those before: the exclusive or of all eight shuffles is the entry.
        runs = np.reshape(table, (-1, 8, 16))
        changes = (runs ^ np.pad(runs, [(0, 0), (1, 0), (0, 0)])[:, :-1]).swapaxes(0, 1).tolist()
        remainders = [low & 0x7F for low, *_ in indices]
        found = [[constant(self.vector(U8), 0)] * len(runs) for _ in indices]
        for run, parts in enumerate(changes):
            for i, remainder in enumerate(remainders):
                shuffled = (self.shuffle_bytes(part, remainder - 16 * run) for part in parts)
                found[i] = [so_far ^ change for so_far, change in zip(found[i], shuffled, strict=True)]
        return [choose_part(parts, *index) for parts, index in zip(found, indices, strict=True)]

    def multiply_bytes(self, unsigned: Value, signed: Value) -> Value:
        return intrinsic("x86.avx2.pmadd.ub.sw", self.vector(I16), unsigned, signed)

    def multiply_words(self, total: Value, left: Value, right: Value) -> Value:
        return total + intrinsic("x86.avx2.pmadd.wd", self.vector(I32), left.view(I16), right.view(I16))

    def signed_operand(self, weights: Value) -> list[Value]:
        return [weights, intrinsic(f"abs.{weights.type.suffix}", weights.type, weights, constant(BOOL, 0))]

    def accumulate_signed(self, partial: Value, operand: Sequence[Value], signed: Value) -> Value:
        """Moves each weight's sign to its activation."""
        weights, magnitudes = operand
        return self.accumulate(partial, magnitudes, intrinsic("x86.avx2.psign.b", self.vector(I8), signed, weights))

    def widen_halves(self, halves: Value) -> Value:
        # Without the fence, LLVM 22 can move a later shuffle ahead of the conversion, and mix up the upper lanes.
        widened = halves.view(F16).to(F32)
        return intrinsic(f"arithmetic.fence.{widened.type.suffix}", widened.type, widened)

    def gather(self, table: Pointer, indices: Value) -> Value:
        lanes = self.vector(U32)
        untouched, every_lane, stride = constant(lanes, 0), constant(lanes, -1), constant(I8, 4)
        return intrinsic("x86.avx2.gather.d.d.256", lanes, untouched, table, indices, every_lane, stride)


class Avx2Gather(Avx2):
    """Reads codebooks with gather instructions, which pays only on recent Intel P-cores."""

    name = "avx2-gather"
    gathers = True
