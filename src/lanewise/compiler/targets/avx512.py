"""x86 with 512-bit vectors, VNNI, VBMI and GFNI: Ice Lake, Zen 4 and later."""

from collections.abc import Mapping, Sequence

from lanewise.compiler.memory import Pointer
from lanewise.compiler.targets.avx2 import Avx2
from lanewise.compiler.types import I8, I16, I32, U8, U32
from lanewise.compiler.values import Index, Value, constant, intrinsic, select


class Avx512(Avx2):
    name = "avx512"
    features = (*Avx2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni", "avx512vbmi", "gfni")
    lanes = 16
    unrolled_tokens = 8
    register_table_size = 1024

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

    def dot_bytes(self, total: Value, unsigned: Value, signed: Value) -> Value:
        """`total` plus each lane's four products."""
        return intrinsic("x86.avx512.vpdpbusd.512", self.vector(I32), total, unsigned, signed)

    def multiply_words(self, total: Value, left: Value, right: Value) -> Value:
        return intrinsic("x86.avx512.vpdpwssd.512", self.vector(I32), total, left.view(I16), right.view(I16))

    def bit_field(self, vector: Value, shift: Index, bits: int) -> Value:
        if vector.type.bits == 8 and isinstance(shift, int) and shift > 0:
            return self.map_bits(vector, {shift + bit: 1 << bit for bit in range(bits)})
        return super().bit_field(vector, shift, bits)

    def mirror_masks(self, vector: Value, bit: int) -> Value:
        return self.map_bits(vector.view(U8), {bit: 0x0F, 4 + bit: 0xF0}, 0x88)

    def translate(self, vector: Value, shift: int, mapping: Mapping[int, int]) -> Value:
        # The table repeats, so the bits above the nibble need no mask.
        table = [mapping.get(code % 16, 0) for code in range(64)]
        return self.permute_bytes(table, (vector.view(U32) >> shift).view(U8))

    def look_up(self, tables: Sequence[Sequence[int]], low: Value, high: Sequence[Value]) -> list[Value]:
        results = []
        for table in tables:
            parts = [self.permute_bytes(table[first : first + 128], low) for first in range(0, len(table), 128)]
            for mask in [low.view(I8) < 0, *high]:
                parts = [select(mask, one, zero) for zero, one in zip(parts[::2], parts[1::2], strict=True)]
            results += parts
        return results

    def scale_operand(self, pair: Value, which: int) -> Value:
        return (pair.view(U32) >> 16 if which else pair.view(U32) & 0xFFFF).view(I32)

    def scaled_dot(self, total: Value, scale: Value, codes: Sequence[Value], top: int, values: Pointer) -> Value:
        products = constant(self.vector(I32), 0)
        for i, vector in enumerate(codes):
            products = self.dot_bytes(products, vector, self.broadcast(values + 4 * i, I8))
        return total + products * scale
