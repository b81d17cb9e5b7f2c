"""Memory in the vector language: pointers, stack space, variables and constant tables."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler.emitter import current
from lanewise.compiler.types import BOOL, I32, I64, Type
from lanewise.compiler.values import Index, Value, coerce, constant, emit, intrinsic

CACHE_LINE = 64


class Pointer:
    """An address. Offsets are in bytes, and nothing need be aligned."""

    __slots__ = ("name",)
    type = "ptr"

    def __init__(self, name: str) -> None:
        self.name = name

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, offset: Index) -> Pointer:
        return Pointer(current().expression(f"getelementptr i8, {self}, {coerce(I64, offset)}"))

    @property
    def address(self) -> Value:
        return emit(I64, f"ptrtoint {self} to i64")

    def distance_to(self, other: Pointer) -> Value:
        return other.address - self.address

    def unless(self, condition: Value, other: Pointer) -> Pointer:
        return Pointer(current().expression(f"select {condition}, {other}, {self}"))

    def opaque(self) -> Pointer:
        """The same address, hidden from LLVM, which would keep a loop counter for each one that follows from it."""
        return Pointer(current().expression(f'call ptr asm "", "=r,0"({self})'))

    def load(self, type: Type) -> Value:
        return emit(type, f"load {type}, {self}, align 1")

    def reload(self, type: Type) -> Value:
        """A load that stays where it is written. LLVM merges and hoists others, which can take too many registers."""
        return emit(type, f"load volatile {type}, {self}, align 1")

    def load_pointer(self) -> Pointer:
        return Pointer(current().expression(f"load ptr, {self}, align 1"))

    def store(self, value: Value | Pointer) -> None:
        current().statement(f"store {value}, {self}, align 1")

    def prefetch(self) -> None:
        """A hint, which never faults."""
        intrinsic("prefetch.p0", None, self, *(constant(I32, flag) for flag in (0, 3, 1)))

    def call(self, *operands: Value | Pointer) -> None:
        """Calls the function at this address, and drops its result."""
        current().statement(f"call void {self.name}({', '.join(map(str, operands))})")

    def call_for(self, result: Type) -> Value:
        """Calls the function at this address, which takes nothing."""
        return emit(result, f"call {result} {self.name}()")

    def atomic_load(self) -> Value:
        return emit(I64, f"load atomic i64, {self} seq_cst, align 8")

    def publish(self, word: Index) -> None:
        """Stores it so that a thread which sees it also sees every earlier store."""
        current().statement(f"store atomic {coerce(I64, word)}, {self} release, align 8")

    def atomic_update(self, operation: Literal["xchg", "add", "sub"], operand: Index) -> Value:
        """Returns what was there before."""
        return emit(I64, f"atomicrmw {operation} {self}, {coerce(I64, operand)} seq_cst")

    def compare_and_swap(self, expected: Index, replacement: Index) -> Value:
        """Returns whether it swapped."""
        pair = current().expression(
            f"cmpxchg {self}, {coerce(I64, expected)}, {coerce(I64, replacement)} seq_cst seq_cst"
        )
        return emit(BOOL, f"extractvalue {{i64, i1}} {pair}, 1")


def scratch(size: int) -> Pointer:
    """Uninitialised stack space, aligned to a cache line."""
    emitter = current()
    name = "%" + emitter.name()
    emitter.frame.append(f"{name} = alloca [{size} x i8], align {CACHE_LINE}")
    return Pointer(name)


def table(array: NDArray[np.generic]) -> Pointer:
    """Constant data, stored with the kernel."""
    emitter = current()
    return Pointer(emitter.tables.setdefault(array.tobytes(), "@" + emitter.name()))


class Array:
    """Values on the stack. Where every index is a Python integer, they live in registers."""

    def __init__(self, type: Type, length: int, start: Pointer | None = None) -> None:
        self.type, self.start = type, start or scratch(type.size * length)

    def after(self, index: Index) -> Array:
        """The same array, counted from this index."""
        return Array(self.type, 0, self.start + index * self.type.size)

    def reload(self, index: Index) -> Value:
        return (self.start + index * self.type.size).reload(self.type)

    def __getitem__(self, index: Index) -> Value:
        return (self.start + index * self.type.size).load(self.type)

    def __setitem__(self, index: Index, value: Value | float) -> None:
        (self.start + index * self.type.size).store(coerce(self.type, value))

    @staticmethod
    def of(values: list[Value]) -> Array:
        array = Array(values[0].type, len(values))
        for index, value in enumerate(values):
            array[index] = value
        return array


class Variable:
    """A value that loops and branches can change."""

    def __init__(self, initial: Value) -> None:
        self._slot = Array.of([initial])

    @property
    def value(self) -> Value:
        return self._slot[0]

    @value.setter
    def value(self, value: Value) -> None:
        self._slot[0] = value
