"""What the benchmarks share."""

from functools import partial
from time import perf_counter

import numpy as np

from lanewise.gates.speed.timing import alternate, best_time
from lanewise.gates.weights import random_weights

rng = np.random.default_rng(0)


def once(call):
    start = perf_counter()
    call()
    return perf_counter() - start


def seconds(*calls, rounds=5):
    """Each one's best time. The first call, which may compile, is not counted."""
    for call in calls:
        call()
    return alternate([partial(best_time, call) for call in calls], rounds)


def raw_weights(format, rows, cols):
    raw = random_weights(format, min(rows, 64), cols, rng).raw
    return np.resize(raw, (rows, raw.shape[1]))
