"""x86 with 256-bit vectors: nothing newer than Haswell."""

from collections.abc import Mapping, Sequence

from lanewise.compiler.memory import Pointer
from lanewise.compiler.targets.portable import Target
from lanewise.compiler.types import F16, F32, I8, I16, I32, U8, U32
from lanewise.compiler.values import Value, constant, intrinsic


class Avx2(Target):
    name = "avx2"
    features: tuple[str, ...] = ("avx", "avx2", "fma", "f16c")
    lanes = 8
    unrolled_tokens = 4

    def shuffle_bytes(self, table: Sequence[int], indices: Value) -> Value:
        """`table[index % 16]`, or 0 where the index is 128 or more."""
        return intrinsic("x86.avx2.pshuf.b", self.vector(U8), constant(U8, [*table] * 2), indices)

    def translate(self, vector: Value, shift: int, mapping: Mapping[int, int]) -> Value:
        return self.shuffle_bytes([mapping.get(code, 0) for code in range(16)], self.bit_field(vector, shift, 4))

    def multiply_bytes(self, unsigned: Value, signed: Value) -> Value:
        return intrinsic("x86.avx2.pmadd.ub.sw", self.vector(I16), unsigned, signed)

    def multiply_words(self, total: Value, left: Value, right: Value) -> Value:
        return total + intrinsic("x86.avx2.pmadd.wd", self.vector(I32), left.view(I16), right.view(I16))

    def widen_halves(self, halves: Value) -> Value:
        return halves.view(F16).to(F32)


class Avx2Gather(Avx2):
    """Reads codebooks with gather instructions, which pays only on recent Intel P-cores."""

    name = "avx2-gather"
    gathers = True

    def gather(self, table: Pointer, indices: Value) -> Value:
        lanes = self.vector(U32)
        untouched, every_lane, stride = constant(lanes, 0), constant(lanes, -1), constant(I8, 4)
        return intrinsic("x86.avx2.gather.d.d.256", lanes, untouched, table, indices, every_lane, stride)
