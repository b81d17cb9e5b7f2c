"""From rows in memory to a row in each lane."""

from collections.abc import Callable, Sequence

from lanewise.compiler import U32, U64, Pointer, Type, Value, concatenate, interleave


def four_columns(rows: Sequence[Pointer], type: Type, to_words: Callable[[Value], Value]) -> list[Value]:
    """Loads a `type` from each row, has `to_words` make four words of it, and gives each word a vector of its own.

    `to_words` sees several rows' loads at once, end to end.
    """
    a, b, c, d = (to_words(concatenate([row.load(type) for row in rows[i::4]])).view(U32) for i in range(4))
    pairs = [(interleave(a, b, half).view(U64), interleave(c, d, half).view(U64)) for half in range(2)]
    return [interleave(first, second, half).view(U32) for first, second in pairs for half in range(2)]
