"""From a vector's elements to one number, in an order that does not depend on the target."""

from collections.abc import Callable
from operator import add

from lanewise.compiler import Value, maximum

WIDTH = 16  # floats are added up as this many running sums on every target, so that the bits are the same


def _fold(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    while half := vector.type.length // 2:
        vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector


def largest(vector: Value) -> Value:
    return _fold(maximum, vector)


def add_lanes(vector: Value) -> Value:
    return _fold(add, vector)
