"""Picks the next token. A draw depends only on the logits, the seed and the position."""

import secrets
from collections.abc import Sequence
from hashlib import blake2b
from math import isfinite
from types import SimpleNamespace

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import Target
from lanewise.engine.generation.options import GREEDY, Options
from lanewise.engine.rounding import rounding_to_nearest
from lanewise.engine.softmax import exponentiate_in_place

PENALTY_WINDOW = 64
_RUN = 1024


class Sampler:
    def __init__(self, options: Options, target: Target) -> None:
        self._options, self._target = SimpleNamespace(**vars(options.with_defaults(GREEDY))), target
        self._seed = secrets.randbits(64) if options.seed is None else int(options.seed)

    @rounding_to_nearest()
    def draw(self, logits: NDArray[np.float32], tokens: Sequence[int]) -> int:
        """The token to follow these. It overwrites the logits."""
        options = self._options
        if options.repetition_penalty != 1:
            recent, penalty = list(tokens[-PENALTY_WINDOW:]), np.float32(options.repetition_penalty)
            with np.errstate(all="ignore"):  # an overflow is refused below
                logits[recent] = np.where(logits[recent] > 0, logits[recent] / penalty, logits[recent] * penalty)
        best = int(logits.argmax())  # which is a NaN if there is one
        if not isfinite(logits[best]):
            raise ValueError(
                f"the logits after {len(tokens)} tokens are not finite: the model is damaged, or overflows"
            )
        if options.temperature == 0 or options.top_k == 1:
            return best
        _, total = exponentiate_in_place(self._target, logits, options.temperature)
        candidates = self._candidates(logits, total)
        digest = blake2b(f"{self._seed:x} {len(tokens)}".encode(), digest_size=8).digest()
        share = (int.from_bytes(digest, "little") >> 11) / 2**53
        return _find(logits, share) if candidates is None else int(candidates[_find(logits[candidates], share)])

    def _candidates(self, weights: NDArray[np.float32], total: float) -> NDArray[np.intp] | None:
        """The tokens to draw from, in order, or None for all. The best has weight 1. A tie goes to the lower id."""
        options, least = self._options, float(self._options.min_p)
        limited = 0 < options.top_k < len(weights)
        if limited:
            least = float(np.partition(weights, -options.top_k)[-options.top_k])
        elif options.top_p < 1:  # all the tokens below this have too little between them to be reached
            least = min(1.0, max(least, (1 - options.top_p) * total / len(weights)))
        elif not least:
            return None
        ranked = np.sort(weights[weights >= np.float32(max(least, 1e-30))])[::-1][: options.top_k or None]
        count = int(np.count_nonzero(ranked >= np.float32(options.min_p)))
        if options.top_p < 1:
            sums = np.cumsum(ranked.astype(np.float64))
            count = min(count, int(sums.searchsorted(options.top_p * (sums[-1] if limited else total))) + 1)
        ids = np.flatnonzero(weights >= ranked[count - 1])
        if surplus := len(ids) - count:
            return np.delete(ids, np.flatnonzero(weights[ids] == ranked[count - 1])[-surplus:])
        return ids


def _find(weights: NDArray[np.float32], share: float) -> int:
    """Where their running sum passes this share of the whole. It finds the run first, as a long sum is slow."""
    before = np.cumsum([0.0, *np.add.reduceat(weights, range(0, len(weights), _RUN), dtype=np.float64).tolist()])
    first = int(before.searchsorted(wanted := share * before[-1], side="right")) - 1
    sums = np.cumsum(weights[first * _RUN :][:_RUN], dtype=np.float64)
    return first * _RUN + int(sums.searchsorted(min(wanted - before[first], np.nextafter(sums[-1], 0)), side="right"))
