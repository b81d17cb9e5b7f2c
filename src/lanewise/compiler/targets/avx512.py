"""x86 with 512-bit vectors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from lanewise.compiler.targets.avx2 import Avx2, choose_part
from lanewise.compiler.targets.vnni import Vnni
from lanewise.compiler.types import I8, I16, I32, U8, U32
from lanewise.compiler.values import Index, Value, constant, intrinsic, select


class Avx512Bw(Avx2):
    """Skylake: AVX2's operations at twice the width."""

    name = "avx512bw"
    features: tuple[str, ...] = (*Avx2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl")
    lanes = 16
    schedule = replace(
        Avx2.schedule, float_tokens=6, prefetch_distance=3072, register_table_size=1024, signs_beside_levels=False
    )

    def shuffle_bytes(self, table: Sequence[int], indices: Value) -> Value:
        return intrinsic("x86.avx512.pshuf.b.512", self.vector(U8), constant(U8, [*table] * 4), indices)

    def high_halves(self, words: Value) -> Value:
        return words.to(U32) << 16

    def multiply_bytes(self, unsigned: Value, signed: Value) -> Value:
        return intrinsic("x86.avx512.pmaddubs.w.512", self.vector(I16), unsigned, signed)

    def multiply_words(self, total: Value, left: Value, right: Value) -> Value:
        return total + intrinsic("x86.avx512.pmaddw.d.512", self.vector(I32), left.view(I16), right.view(I16))

    def accumulate_signed(self, partial: Value, operand: Sequence[Value], signed: Value) -> Value:
        weights, magnitudes = operand
        return self.accumulate(partial, magnitudes, select(weights.view(I8) < 0, -signed, signed))


class Avx512Vnni(Vnni, Avx512Bw):
    """Cascade Lake."""

    name = "avx512vnni"
    features = (*Avx512Bw.features, "avx512vnni")


class Avx512(Avx512Vnni):
    """Ice Lake, Zen 4 and later, whose byte permutes hold whole codebooks in registers."""

    name = "avx512"
    features = (*Avx512Vnni.features, "avx512vbmi", "gfni")
    schedule = replace(Avx512Vnni.schedule, register_table_size=4096)

    def permute_bytes(self, table: Sequence[int], indices: Value) -> Value:
        """`table[index % len(table)]`, for a table of 64 or 128."""
        if len(table) == 64:
            return intrinsic("x86.avx512.permvar.qi.512", self.vector(U8), constant(U8, table), indices)
        first, second = constant(U8, table[:64]), constant(U8, table[64:])
        return intrinsic("x86.avx512.vpermi2var.qi.512", self.vector(U8), first, indices, second)

    def map_bits(self, vector: Value, images: Mapping[int, int], base: int = 0) -> Value:
        """In each byte, the exclusive or of `base` and of `images[bit]` for every bit that is set."""
        rows = [sum((image >> out & 1) << bit for bit, image in images.items()) for out in reversed(range(8))]
        return intrinsic("x86.vgf2p8affineqb.512", self.vector(U8), vector, constant(U8, rows * 8), constant(I8, base))

    def bit_field(self, vector: Value, shift: Index, bits: int) -> Value:
        if vector.type.bits == 8 and isinstance(shift, int) and shift > 0:
            return self.map_bits(vector, {shift + bit: 1 << bit for bit in range(bits)})
        return super().bit_field(vector, shift, bits)

    def mirror_masks(self, vector: Value, bit: int) -> Value:
        return self.map_bits(vector.view(U8), {bit: 0x0F, 4 + bit: 0xF0}, 0x88)

    def translate(self, vector: Value, shift: int, mapping: Mapping[int, int]) -> Value:
        if len(mapping) == 16:
            images = {bit: mapping[1 << bit] ^ mapping[0] for bit in range(4)}
            if all(mapping[code ^ 1 << bit] == mapping[code] ^ images[bit] for code in mapping for bit in images):
                return self.map_bits(vector, {shift + bit: image for bit, image in images.items()}, mapping[0])
        # The table repeats, so the bits above the nibble need no mask.
        table = [mapping.get(code % 16, 0) for code in range(64)]
        return self.permute_bytes(table, (vector.view(U32) >> shift).view(U8))

    def look_up(self, table: Sequence[int], indices: Sequence[Sequence[Value]]) -> list[Value]:
        parts = [table[first : first + 128] for first in range(0, len(table), 128)]
        return [choose_part([self.permute_bytes(part, index[0]) for part in parts], *index) for index in indices]
