"""The types of the vector language: scalars such as `I32`, and vectors of them such as `U8[32]`."""

import struct
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Type:
    kind: Literal["signed", "unsigned", "float"]
    bits: int
    length: int = 1

    def __getitem__(self, length: int) -> Type:
        return Type(self.kind, self.bits, length)

    def __str__(self) -> str:
        """LLVM's spelling."""
        element = {16: "half", 32: "float", 64: "double"}[self.bits] if self.is_float else f"i{self.bits}"
        return element if self.length == 1 else f"<{self.length} x {element}>"

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def element(self) -> Type:
        return self[1]

    @property
    def size(self) -> int:
        """Bytes in memory."""
        return self.bits * self.length // 8

    @property
    def suffix(self) -> str:
        """How this type is spelt in the name of an overloaded intrinsic."""
        return (f"v{self.length}" if self.length > 1 else "") + ("f" if self.is_float else "i") + str(self.bits)

    def literal(self, number: float) -> str:
        """One element, as LLVM writes it."""
        if self.is_float:
            rounded = struct.unpack("f", struct.pack("f", number))[0] if self.bits == 32 else number
            return "0x" + struct.pack(">d", rounded).hex()
        assert number == int(number), f"{number} is not an integer"
        assert -(1 << self.bits - 1) <= number < 1 << self.bits, f"{number} does not fit in {self.bits} bits"
        return str(int(number))


BOOL = Type("unsigned", 1)
I8, I16, I32, I64 = (Type("signed", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Type("unsigned", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Type("float", bits) for bits in (16, 32, 64))
