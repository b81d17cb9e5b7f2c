"""A SentencePiece vocabulary as BPE: any two tokens that spell a third may merge, the best score first."""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

_LONGEST = 256  # characters; trying every cut of a token takes quadratic time, and real ones stay under 64


class _Shelf:
    """The tokens of one length, sorted. A large vocabulary has over a million cuts: too many to try in a dict."""

    def __init__(self, spellings: NDArray[np.str_], ids: NDArray[np.int32]) -> None:
        order = spellings.argsort()
        self._spellings, self.ids = spellings[order], ids[order]
        self.letters = self._spellings.view(np.uint32).reshape(len(ids), -1)

    def find(self, letters: NDArray[np.uint32]) -> NDArray[np.int32]:
        """The token that each row spells, or -1."""
        wanted = np.ascontiguousarray(letters).view(self._spellings.dtype)[:, 0]
        places = self._spellings.searchsorted(wanted).clip(max=len(self.ids) - 1)
        return np.where(self._spellings[places] == wanted, self.ids[places], -1)


def merges_by_score(
    tokens: Sequence[str], ids: Mapping[str, int], scores: Sequence[float], mergeable: NDArray[np.bool_]
) -> list[tuple[str, str]]:
    spellings, known = np.array(tokens, object), np.fromiter(ids.values(), np.int32)
    lengths = np.fromiter(map(len, ids), np.int32)
    groups = {length: known[lengths == length] for length in range(1, _LONGEST + 1)}
    shelves = {n: _Shelf(spellings[group].astype(f"U{n}"), group) for n, group in groups.items() if len(group)}

    found = [np.empty((3, 0), np.int32)]
    for length, cut in product(shelves, reversed(shelves)):
        if length - cut in shelves:
            wholes = shelves[length]
            lefts = shelves[cut].find(wholes.letters[:, :cut])
            rows = np.flatnonzero((lefts >= 0) & mergeable[wholes.ids])
            rights = shelves[length - cut].find(wholes.letters[rows, cut:])
            found.append(np.stack([wholes.ids[rows], lefts[rows], rights])[:, rights >= 0])
    merged, lefts, rights = np.concatenate(found, axis=1)
    order = np.lexsort((merged, -np.array(scores, np.float64)[merged]))
    return list(zip(spellings[lefts[order]].tolist(), spellings[rights[order]].tolist(), strict=True))
