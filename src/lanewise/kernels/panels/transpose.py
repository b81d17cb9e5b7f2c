"""From rows in memory to a row in each lane."""

from collections.abc import Sequence

from lanewise.compiler import U8, U32, Pointer, Target, Type, Value, concatenate, interleave

RUN = 16  # bytes, within which every CPU shuffles quickly


def transpose(vectors: list[Value]) -> list[Value]:
    """Within each run: from a vector for each row, to the rows' first elements, then their second ones, and so on."""
    middle = len(vectors) // 2
    for _ in range(middle.bit_length()):
        vectors = [interleave(vectors[i], vectors[middle + i], half) for i in range(middle) for half in range(2)]
    return vectors


def four_words(rows: Sequence[Pointer], order: Sequence[int] = range(RUN)) -> list[Value]:
    """Loads a run from each row, puts its bytes in `order`, and gives each word a vector of its own."""
    loaded = (concatenate([row.load(U8[RUN]) for row in rows[i::4]]) for i in range(4))
    everywhere = [first + byte for first in range(0, 4 * len(rows), RUN) for byte in order]
    return transpose([vector.shuffle(everywhere).view(U32) for vector in loaded])


def tile_shape(target: Target, element: Type) -> tuple[int, int]:
    """The rows and the columns of floats that `store_tile` takes."""
    return min(target.lanes, RUN // element.size), 2 * RUN // element.size


def store_tile(target: Target, element: Type, rows: Sequence[Pointer], first: Pointer) -> None:
    """Copies floats into a panel, in which the first row's first one is at `first`."""
    length, (_, columns) = RUN // element.size, tile_shape(target, element)
    vectors = transpose([row.load(element[columns]) for row in rows])
    runs = (vector.shuffle(range(start, start + length)) for start in (0, length) for vector in vectors)
    for index, run in enumerate(runs):
        (first + index * RUN * target.lanes // len(rows)).store(run)
