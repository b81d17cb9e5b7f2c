"""Values of the vector language. Python's operators on them emit instructions.

Numbers and scalars are broadcast to the other operand's type. Integers wrap, and floats follow IEEE 754 with no
fast-math flag, so an expression has the same bits on every target.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lanewise.compiler.emitter import current
from lanewise.compiler.types import BOOL, I32, Type

_KINDS = ("signed", "unsigned", "float")
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "shl": 0, "ashr": 0}  # not emitting these saves compile time


def _arithmetic(*opcodes: str) -> Callable[[Value, Value | float], Value]:
    by_kind = dict(zip(_KINDS, opcodes, strict=False))

    def operator(left: Value, right: Value | float) -> Value:
        if (
            not isinstance(right, Value)
            and (opcodes[0] == "mul" or not left.type.is_float)
            and right == _NEUTRAL.get(opcodes[0])
        ):
            return left
        left, right = _match(left, right)
        return emit(left.type, f"{by_kind[left.type.kind]} {left}, {right.name}")

    return operator


def _comparison(*predicates: str) -> Callable[[Value, Value | float], Value]:
    by_kind = dict(zip(_KINDS, predicates, strict=True))

    def operator(left: Value, right: Value | float) -> Value:
        left, right = _match(left, right)
        opcode = "fcmp" if left.type.is_float else "icmp"
        return emit(BOOL[left.type.length], f"{opcode} {by_kind[left.type.kind]} {left}, {right.name}")

    return operator


class Value:
    __slots__ = ("name", "type")

    def __init__(self, type: Type, name: str) -> None:
        self.type, self.name = type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is traced: use `when` or `select`")

    __add__ = __radd__ = _arithmetic("add", "add", "fadd")
    __sub__ = _arithmetic("sub", "sub", "fsub")
    __mul__ = __rmul__ = _arithmetic("mul", "mul", "fmul")
    __truediv__ = _arithmetic("", "", "fdiv")
    __floordiv__ = _arithmetic("udiv", "udiv")  # for counts and indices, which are never negative
    __mod__ = _arithmetic("urem", "urem")
    __and__ = __rand__ = _arithmetic("and", "and")
    __or__ = __ror__ = _arithmetic("or", "or")
    __xor__ = __rxor__ = _arithmetic("xor", "xor")
    __lshift__ = _arithmetic("shl", "shl")
    __rshift__ = _arithmetic("ashr", "lshr")
    __lt__ = _comparison("slt", "ult", "olt")
    __le__ = _comparison("sle", "ule", "ole")
    __gt__ = _comparison("sgt", "ugt", "ogt")
    __ge__ = _comparison("sge", "uge", "oge")
    equals = _comparison("eq", "eq", "oeq")
    differs = _comparison("ne", "ne", "une")

    def __rsub__(self, left: float) -> Value:
        return constant(self.type, left) - self

    def __rtruediv__(self, left: float) -> Value:
        return constant(self.type, left) / self

    def __rfloordiv__(self, left: int) -> Value:
        return constant(self.type, left) // self

    def __neg__(self) -> Value:
        return emit(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __getitem__(self, lane: int) -> Value:
        return emit(self.type.element, f"extractelement {self}, i32 {lane}")

    def view(self, element: Type) -> Value:
        """The same bits, cut into other elements."""
        result = element[self.type.bits * self.type.length // element.bits]
        return (
            Value(result, self.name) if str(result) == str(self.type) else emit(result, f"bitcast {self} to {result}")
        )

    def to(self, element: Type) -> Value:
        """Each element converted. Integers are truncated or extended; a float must be in the integer's range."""
        source, result = self.type, element[self.type.length]
        sign = "s" if source.kind == "signed" else "u"
        if source.is_float != result.is_float:
            opcode = "fptosi" if source.is_float else f"{sign}itofp"
        elif source.bits == result.bits:
            return Value(result, self.name)
        elif source.is_float:
            opcode = "fpext" if source.bits < result.bits else "fptrunc"
        else:
            opcode = "trunc" if source.bits > result.bits else "sext" if sign == "s" else "zext"
        return emit(result, f"{opcode} {self} to {result}")

    def splat(self, length: int) -> Value:
        vector = self.type[length]
        return emit(vector, f"insertelement {vector} poison, {self}, i32 0").shuffle([0] * length)

    def shuffle(self, order: Iterable[int], following: Value | None = None) -> Value:
        """The elements at `order`, counting on into `following`."""
        positions = list(order)
        if len(positions) == 1 and following is None:
            return self[positions[0]]
        indices = constant(I32, positions)
        second = f"{self.type} poison" if following is None else following
        return emit(self.type[indices.type.length], f"shufflevector {self}, {second}, {indices}")


Index = Value | int  # a count or an offset, known either when the kernel runs or when it is traced


def emit(type: Type, text: str) -> Value:
    return Value(type, current().expression(text))


def constant(type: Type, numbers: float | Sequence[float]) -> Value:
    """One number in every element of `type`, or a vector as long as `numbers`."""
    element = type.element
    if isinstance(numbers, Sequence):
        prefix = f"{element} "
        return Value(type[len(numbers)], f"<{', '.join(prefix + type.literal(number) for number in numbers)}>")
    literal = type.literal(numbers)
    return Value(type, literal if type.length == 1 else f"splat ({element} {literal})")


def coerce(type: Type, value: Value | float) -> Value:
    if not isinstance(value, Value):
        return constant(type, value)
    if value.type.length == 1 < type.length:
        value = value.splat(type.length)
    assert value.type == type, f"expected {type!r}, found {value.type!r}"
    return value


def _match(left: Value, right: Value | float) -> tuple[Value, Value]:
    type = right.type if isinstance(right, Value) and right.type.length > left.type.length else left.type
    return coerce(type, left), coerce(type, right)


def select(condition: Value, chosen: Value, otherwise: Value | float) -> Value:
    chosen, otherwise = _match(chosen, otherwise)
    return emit(chosen.type, f"select {condition}, {chosen}, {otherwise}")


def intrinsic(name: str, result: Type | None, *operands: Any) -> Value:
    """Calls `llvm.<name>`. With no `result`, what it returns is not a value."""
    types = ", ".join(str(operand.type) for operand in operands)
    current().declarations.add(f"declare {result or 'void'} @llvm.{name}({types})")
    call = f"call {result or 'void'} @llvm.{name}({', '.join(map(str, operands))})"
    if result is None:
        current().statement(call)
        return Value(BOOL, "poison")
    return emit(result, call)


def minimum(left: Value, right: Value | float) -> Value:
    left, right = _match(left, right)
    return select(left < right, left, right)


def maximum(left: Value, right: Value | float) -> Value:
    left, right = _match(left, right)
    return select(left > right, left, right)


def square_root(x: Value) -> Value:
    return intrinsic(f"sqrt.{x.type.suffix}", x.type, x)


def concatenate(vectors: Sequence[Value]) -> Value:
    """A power of two of equal vectors, end to end."""
    while len(vectors) > 1:
        order = range(2 * vectors[0].type.length)
        vectors = [first.shuffle(order, second) for first, second in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]


def add_neighbours(vector: Value) -> Value:
    """Half as many elements: the sum of each pair."""
    length = vector.type.length
    return vector.shuffle(range(0, length, 2)) + vector.shuffle(range(1, length, 2))


def interleave(first: Value, second: Value, half: int) -> Value:
    """Alternates the elements of the low (0) or high (1) half of every 128 bits: one instruction on any CPU."""
    length, run = first.type.length, 128 // first.type.bits
    return first.shuffle((i - i % run + half * run // 2 + i % run // 2 + i % 2 * length for i in range(length)), second)


def deinterleave(first: Value, second: Value, parity: int) -> Value:
    """The inverse of `interleave`: from its two halves, the first (0) or the second (1) operand."""
    length, run = first.type.length, 128 // first.type.bits
    order = (i - i % run + (2 * i + parity) % run + (2 * (i % run) // run) * length for i in range(length))
    return first.shuffle(order, second)
