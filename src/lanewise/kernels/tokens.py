"""The tables that tell a forward pass's kernels about its tokens."""

from lanewise.compiler import Pointer, Struct, Value

MOST_GUESSES = 7  # for a sequence, in a pass


class Token(Struct):
    """Those of one sequence lie together, in the order of their positions."""

    id: Value
    position: Value
    row: Value  # its place among all the tokens of the pass
    page_table: Pointer  # its sequence's
    last: Value  # the last position that it may see: its own, unless it looks both ways
    type: Value  # which text of a pair it is in


class Span(Struct):
    """A sequence's tokens in a pass, for the layers that scan them.

    A pass never changes the state that it reads. It writes a new one, as it is after the `settled` tokens, with a log
    of the guesses that follow them. The next pass is told how many of those were right, and replays them first.
    """

    first: Value  # row
    count: Value
    settled: Value
    replay: Value
    source: Pointer  # null at the start of a sequence
    destination: Pointer
