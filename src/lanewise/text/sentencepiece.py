"""A SentencePiece vocabulary as BPE: any two tokens that spell a third may merge, the best score first."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

_LONGEST = 256  # characters; trying every cut of a token takes quadratic time, and real ones stay under 64


def merges_by_score(
    tokens: Sequence[str], ids: Mapping[str, int], scores: Sequence[float], mergeable: NDArray[np.bool_]
) -> list[tuple[str, str]]:
    spellings = np.array(tokens, object)
    lengths = np.fromiter(map(len, tokens), np.int32)

    def look_up(wholes: NDArray[np.intp], part: slice) -> NDArray[np.int32]:
        # A large vocabulary has over a million cuts, so the loop over them stays in C.
        return np.fromiter(map(ids.get, map(itemgetter(part), spellings[wholes].tolist()), repeat(-1)), np.int32)

    found = []
    for cut in range(1, min(_LONGEST, lengths.max()) + 1):
        wholes = np.flatnonzero(mergeable & (cut < lengths) & (lengths <= _LONGEST))
        lefts = look_up(wholes, slice(cut))
        wholes, lefts = wholes[lefts >= 0], lefts[lefts >= 0]
        rights = look_up(wholes, slice(cut, None))
        found.append(np.stack([wholes, lefts, rights], dtype=np.int32)[:, rights >= 0])
    merged, lefts, rights = np.concatenate(found, axis=1)
    order = np.lexsort((-lengths[lefts], merged, -np.array(scores, np.float64)[merged]))
    return list(zip(spellings[lefts[order]].tolist(), spellings[rights[order]].tolist(), strict=True))
