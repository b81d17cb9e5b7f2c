"""What sets one kind of scan apart from another: how a token's `Entry` is made, and what becomes of its output."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import e, log2, sqrt
from typing import ClassVar, NamedTuple

from lanewise.compiler import CACHE_LINE, F32, Float, Index, Pointer, Struct, Target, Value, pieces, square_root
from lanewise.kernels.across import WIDTH
from lanewise.kernels.elementary import sigmoid, silu, softmax_weight, softplus
from lanewise.kernels.rows import copy_row, dot, normalize_row
from lanewise.kernels.tokens import MOST_GUESSES

MAX_HEAD_SIZE = 256  # which bounds what the scan keeps on the stack
_LENGTH_EPSILON = 1e-6  # whatever the norms' epsilon is


class Head(Struct):
    """Where its operands are in a token's rows, and its own weights. Files differ in the order of their columns."""

    query: Value  # this and the next two are convolved
    key: Value
    value: Value
    gate: Value  # this and the next two are as they were projected
    beta: Value
    alpha: Value
    rate: Float  # the decay is `exp(rate * softplus(alpha + bias))`
    bias: Float
    skip: Float  # how much of the value goes straight to the output


class Operands(NamedTuple):
    """One head's, for one token."""

    head: Head
    convolved: Pointer
    projected: Pointer

    @property
    def query(self) -> Pointer:
        return self.convolved + 4 * self.head.query

    @property
    def key(self) -> Pointer:
        return self.convolved + 4 * self.head.key

    @property
    def value(self) -> Pointer:
        return self.convolved + 4 * self.head.value

    @property
    def gate(self) -> Pointer:
        return self.projected + 4 * self.head.gate

    def scalar(self, column: Value) -> Value:
        return (self.projected + 4 * column).load(F32)


class Entry(NamedTuple):
    """What one head takes from one token, ready for the scan."""

    query: Pointer
    key: Pointer
    value: Pointer  # the output takes its place
    beta: Pointer
    decay: Pointer
    overlap: Pointer  # of the query with the key


class Norm(NamedTuple):
    weight: Pointer
    epsilon: Value


@dataclass(frozen=True)
class Rule(ABC):
    key_size: int
    value_size: int
    recalls: ClassVar[bool]  # whether what S already has for a key is taken from the value that is added

    @property
    def matrix_size(self) -> int:
        return 4 * self.key_size * self.value_size

    @property
    def entry_floats(self) -> int:
        return 2 * self.key_size + self.value_size + 3

    @property
    def entry_size(self) -> int:
        return -(-4 * self.entry_floats // CACHE_LINE) * CACHE_LINE

    @property
    def part_size(self) -> int:
        """A head's bytes in a state."""
        return self.matrix_size + MOST_GUESSES * self.entry_size

    def entry(self, array: Pointer, index: Index) -> Entry:
        start, scalars = array + index * self.entry_size, 2 * self.key_size + self.value_size
        firsts = 0, self.key_size, 2 * self.key_size, scalars, scalars + 1, scalars + 2
        return Entry(*(start + 4 * first for first in firsts))

    def prepare(self, target: Target, token: Operands, entry: Entry) -> None:
        time_step = softplus(token.scalar(token.head.alpha) + token.head.bias)
        entry.decay.store(softmax_weight(target, time_step * token.head.rate * log2(e)))
        entry.beta.store(self._beta(token, time_step))
        copy_row(self.value_size, token.value, entry.value)
        self._prepare_keys(token, entry)
        entry.overlap.store(dot(self.key_size, entry.query, entry.key))

    @abstractmethod
    def _beta(self, token: Operands, time_step: Value) -> Value: ...

    @abstractmethod
    def _prepare_keys(self, token: Operands, entry: Entry) -> None: ...

    @abstractmethod
    def _before_gate(self, token: Operands, output: Pointer, norm: Norm) -> None: ...

    def finish(self, token: Operands, output: Pointer, norm: Norm, out: Pointer) -> None:
        self._before_gate(token, output, norm)
        for first, length in pieces(self.value_size, WIDTH):
            x, gate = ((each + 4 * first).load(F32[length]) for each in (output, token.gate))
            (out + 4 * first).store(x * silu(gate))


class DeltaRule(Rule):
    """Gated DeltaNet. Its queries and keys have fixed lengths, and each head's output has a norm."""

    recalls = True

    def _beta(self, token: Operands, time_step: Value) -> Value:
        return sigmoid(token.scalar(token.head.beta))

    def _prepare_keys(self, token: Operands, entry: Entry) -> None:
        for side, scale, out in (token.query, 1 / sqrt(self.key_size), entry.query), (token.key, 1.0, entry.key):
            factor = scale / square_root(dot(self.key_size, side, side) + _LENGTH_EPSILON)
            for first, length in pieces(self.key_size, WIDTH):
                (out + 4 * first).store((side + 4 * first).load(F32[length]) * factor)

    def _before_gate(self, token: Operands, output: Pointer, norm: Norm) -> None:
        normalize_row(self.value_size, output, norm.weight, norm.epsilon, output)


class MambaRule(Rule):
    """Mamba-2, whose C, B, x and dt are the query, the key, the value and alpha. Its norm is a later step."""

    recalls = False

    def _beta(self, token: Operands, time_step: Value) -> Value:
        return time_step

    def _prepare_keys(self, token: Operands, entry: Entry) -> None:
        copy_row(self.key_size, token.query, entry.query)
        copy_row(self.key_size, token.key, entry.key)

    def _before_gate(self, token: Operands, output: Pointer, norm: Norm) -> None:
        for first, length in pieces(self.value_size, WIDTH):
            x, value = ((each + 4 * first).load(F32[length]) for each in (output, token.value))
            (output + 4 * first).store(x + value * token.head.skip)
