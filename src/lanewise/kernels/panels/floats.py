"""Each kind of stored float, widened exactly to float32."""

import numpy as np

from lanewise.compiler import F32, I8, I16, I32, U8, U16, U32, Pointer, Target, Type, Value, select
from lanewise.formats import FloatKind
from lanewise.formats.format import FLOAT_BITS

UNSIGNED = {8: U8, 16: U16, 32: U32}


def bits_of(kind: FloatKind) -> Type:
    return UNSIGNED[FLOAT_BITS[kind]]


def load_floats(target: Target, kind: FloatKind, source: Pointer) -> Value:
    """One for each lane."""
    type = bits_of(kind)[target.lanes]
    return widen(target, kind, source.reload(type) if kind == "F32" else source.load(type))


def widen(target: Target, kind: FloatKind, bits: Value) -> Value:
    match kind:
        case "F32":
            return bits.view(F32)
        case "F16":
            return target.widen_halves(bits)
        case "BF16":
            return target.high_halves(bits).view(F32)
        case "E8M0":  # 2 ** (bits - 128), which for the lowest two is subnormal
            exponent = bits.to(I32)
            return select(exponent < 2, exponent + 1 << 21, exponent - 1 << 23).view(F32)
        case "UE4M3":  # as a float16, its exponent is 8 too low; ggml reads its NaN as 0
            words = bits.to(U16)
            return target.widen_halves(select(words.differs(0x7F), (words & 0x7F) << 7, 0)) * 256.0
        case "F8_E4M3":
            words = bits.view(I8).to(I16) << 7 & ~0x4000
            not_a_number = int(np.float16("nan").view(np.int16))
            return target.widen_halves(select((words & 0x3F80).differs(0x3F80), words, not_a_number).view(U16)) * 256.0
