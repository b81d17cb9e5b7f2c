"""Probabilities from logits, with the same bits on every CPU. NumPy's `exp` and `log` do not have them."""

from functools import lru_cache
from math import e, log2

import numpy as np
from numpy.typing import NDArray

from lanewise.compiler import Target
from lanewise.engine.decimals import logarithm
from lanewise.kernels.rows import exponentiate
from lanewise.runtime import Input, Plan, Step, address


@lru_cache(maxsize=64)
def _plan(target: Target, rows: int, size: int, factor: float) -> Plan:
    return Plan(
        [Step(exponentiate.address(target, size), 0, rows, 32 * size, (Input(0), factor, Input(0), Input(1)))], 2
    )


def exponentiate_in_place(
    target: Target, logits: NDArray[np.float32], temperature: float = 1.0, threads: int = 1
) -> NDArray[np.float64]:
    """Turns contiguous logits into `exp((logit - peak) / temperature)`. Returns each row's peak and sum."""
    found, size = np.empty((*logits.shape[:-1], 2)), logits.shape[-1]
    factor = min(max(log2(e) / temperature, 1e-30), 1e30)
    _plan(target, logits.size // size, size, factor).run(threads, address(logits), address(found))
    return found


def log_probabilities(
    target: Target, logits: NDArray[np.float32], tokens: list[int], threads: int
) -> NDArray[np.float32]:
    """Of one token for each row of logits, which it overwrites."""
    chosen = logits[np.arange(len(tokens)), tokens]
    peaks, totals = exponentiate_in_place(target, logits, threads=threads).T
    with np.errstate(all="ignore"):  # logits that are not finite give results that are not
        return np.asarray(chosen - peaks - [*map(logarithm, totals.tolist())], np.float32)
