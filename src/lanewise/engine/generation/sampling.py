"""Picks the next token. A draw depends only on the logits, the seed and the position."""

import secrets
from collections.abc import Sequence
from hashlib import blake2b
from math import isfinite

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import Target
from lanewise.engine.generation.options import Options
from lanewise.engine.softmax import exponentiate_in_place

PENALTY_WINDOW = 64


class Sampler:
    def __init__(self, options: Options, target: Target) -> None:
        self._options, self._target = options, target
        self._seed = secrets.randbits(64) if options.seed is None else int(options.seed)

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
        sums = np.cumsum(logits if candidates is None else logits[candidates], dtype=np.float64)
        index = int(sums.searchsorted(share * sums[-1], side="right"))
        return index if candidates is None else int(candidates[index])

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
        ids = np.flatnonzero(weights >= np.float32(max(least, 1e-30)))
        ids = ids[np.argsort(-weights[ids], kind="stable")][: options.top_k or None]
        if options.top_p < 1:
            sums = np.cumsum(weights[ids], dtype=np.float64)
            ids = ids[: sums.searchsorted(options.top_p * (sums[-1] if limited else total)) + 1]
        return np.sort(ids[weights[ids] >= np.float32(options.min_p)])
