"""What a plan is made of: kernel calls, with numbers and addresses that need not be known until it runs."""

import ctypes
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import Call

WORKSPACE = -1  # as an input's number: aligned memory that is the plan's own while it runs


class Input(NamedTuple):
    """An address that is given to `Plan.run`, plus an offset."""

    number: int
    offset: int = 0

    def plus(self, size: int) -> Input:
        return Input(self.number, self.offset + size)


class Symbol:
    """An integer that follows from the shape that a plan is run with, such as its count of tokens."""

    def at(self, shape: Sequence[int]) -> int:
        raise NotImplementedError

    def __add__(self, other: Count) -> Count:
        return derive(operator.add, self, other)

    def __mul__(self, other: Count) -> Count:
        return derive(operator.mul, self, other)

    def __floordiv__(self, other: Count) -> Count:
        return derive(operator.floordiv, self, other)

    def __rfloordiv__(self, other: int) -> Count:
        return derive(operator.floordiv, other, self)

    __radd__, __rmul__ = __add__, __mul__


Count = int | Symbol
Argument = Count | float | Input


@dataclass(frozen=True)
class Axis(Symbol):
    """One of the numbers in a shape."""

    index: int

    def at(self, shape: Sequence[int]) -> int:
        return shape[self.index]


@dataclass(frozen=True)
class _Derived(Symbol):
    function: Callable[..., int]
    operands: tuple[Hashable, ...]

    def at(self, shape: Sequence[int]) -> int:
        return self.function(*(each.at(shape) if isinstance(each, Symbol) else each for each in self.operands))


def derive(function: Callable[..., int], *operands: Hashable) -> Count:
    """`function(*operands)`: at once, or if one of them is a symbol, for each shape."""
    is_symbolic = any(isinstance(each, Symbol) for each in operands)
    return _Derived(function, operands) if is_symbolic else function(*operands)


def value_at(count: Count, shape: Sequence[int]) -> int:
    return count.at(shape) if isinstance(count, Symbol) else count


def divide_up(total: int, size: int) -> int:
    return -(-total // size)


class Step(NamedTuple):
    """A call on the items from `begin` up to `end`. Threads take them in multiples of `together`.

    An item is this much `work`: the bytes that it handles, where multiplying by one more token handles them again.
    """

    call: Call
    end: Count
    work: Count
    together: Count = 1
    begin: int = 0


def as_word(number: float) -> int:
    """An integer as it is, and a float as the bits of a float32, which may be infinite."""
    return int.from_bytes(ctypes.c_float(number), "little") if isinstance(number, float) else operator.index(number)


def as_words(numbers: Iterable[float]) -> NDArray[np.int64]:
    """As a kernel's arguments would be."""
    return np.array([number if type(number) is int else as_word(number) for number in numbers], np.int64)
