"""A codebook as a graph, in which finding the cheapest entry takes far fewer steps than there are entries.

An entry's cost is that of its start plus that of its ending. So each start needs only the cheapest of the endings that
can follow it, and starts that have endings in common share the work of comparing them.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from lanewise.formats import Codebook

type Levels = tuple[int, ...]


class Trellis(NamedTuple):
    """The nodes are the endings, and then the merges, each of which is the cheaper of two earlier nodes."""

    endings: list[Levels]
    merges: list[tuple[int, int]]
    starts: dict[Levels, list[int]]  # the nodes that have each one's endings


@cache
def trellis_of(codebook: Codebook) -> Trellis:
    """Again and again, it merges the two nodes that most starts have both of."""
    first_halves, second_halves = np.hsplit(codebook.levels, 2)
    starts, start_of = np.unique(first_halves, axis=0, return_inverse=True)
    endings, ending_of = np.unique(second_halves, axis=0, return_inverse=True)
    has = np.zeros((len(starts), len(endings)), np.float32)
    has[start_of, ending_of] = 1
    merges = []
    while (shared := np.triu(has.T @ has, 1)).max() > 1:
        first, second = divmod(int(shared.argmax()), len(shared))
        has_both = has[:, [first]] * has[:, [second]]
        has[:, [first, second]] -= has_both
        has = np.hstack([has, has_both])
        merges.append((first, second))
    nodes = {tuple(start): np.flatnonzero(row).tolist() for start, row in zip(starts.tolist(), has, strict=True)}
    return Trellis([*map(tuple, endings.tolist())], merges, nodes)
