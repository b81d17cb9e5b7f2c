"""The table that tells a forward pass's kernels about its tokens."""

from lanewise.compiler import Pointer, Struct, Value


class Token(Struct):
    """Those of one sequence lie together, in the order of their positions."""

    id: Value
    position: Value
    row: Value  # its place among all the tokens of the pass
    page_table: Pointer  # its sequence's
