"""The table that tells a forward pass's kernels about its tokens."""

from typing import NamedTuple

from lanewise.compiler import I64, Pointer, Value

TOKEN_SIZE = 24


class Token(NamedTuple):
    """Three int64. Those of one sequence come in the order of their positions."""

    id: Value
    position: Value
    sequence: Value  # the same word as `states`, to compare
    states: Pointer  # the address of each layer's state for this token's sequence

    @staticmethod
    def load(table: Pointer, index: Value) -> "Token":
        id, position, states = (table + index * TOKEN_SIZE + 8 * field for field in range(3))
        return Token(id.load(I64), position.load(I64), states.load(I64), states.load_pointer())

    def state(self, layer: Value) -> Pointer:
        return (self.states + 8 * layer).load_pointer()
