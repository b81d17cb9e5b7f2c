"""A token's log probability, beside those of the likeliest."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.rounding import rounding_to_nearest

MAX_TOP_LOGPROBS = 20


class Logprob(NamedTuple):
    token: int
    logprob: float
    top: Mapping[int, float]  # the likeliest first


@rounding_to_nearest()
def top_logprobs(logits: NDArray[np.float32], count: int, token: int, logprob: float) -> dict[int, float]:
    """They follow from one token's, since log probabilities differ as logits do. Among equals, lower ids come first."""
    count = min(count, len(logits))
    candidates = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    likeliest = candidates[np.argsort(-logits[candidates], kind="stable")[:count]]
    with np.errstate(invalid="ignore"):
        values = logits[likeliest].astype(np.float64) - float(logits[token]) + logprob
    return dict(zip(likeliest.tolist(), values.astype(np.float32).tolist(), strict=True))
