"""Projected queries meet the paged KV cache."""

from dataclasses import dataclass
from functools import lru_cache
from math import e, log2
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.decimals import logarithm
from lanewise.engine.graph.recorder import CONTEXT, SEQUENCES, Recorder
from lanewise.engine.graph.rows import Rows
from lanewise.engine.layers.scope import Scope
from lanewise.engine.state.layout import NO_WINDOW
from lanewise.kernels.attention.heads import PAGE, CacheSlot, Heads
from lanewise.kernels.attention.store import Preparation, store_heads
from lanewise.ops.attention import Scores, record_attention
from lanewise.runtime import Argument, Input, Step, address, derive


class HeadNorms(NamedTuple):
    """Of each query, and of each key and value that has one."""

    query: NDArray[np.float32]
    key: NDArray[np.float32] | None
    value: NDArray[np.float32] | None = None


class Cache(NamedTuple):
    """A layer's keys and values."""

    heads: Heads
    window: int
    group: int
    offset: int

    @staticmethod
    def add(block: Scope, heads: Heads, window: int) -> Cache:
        """A `window` of 0 is none."""
        window, heads = window or NO_WINDOW, heads._replace(is_int8=block.state.is_int8)
        if heads.is_int8 and heads.latent:
            raise ValueError("cache cannot be Q8_0 with latent attention, whose cache is small already")
        return Cache(heads, window, *block.state.add_attention(window, heads.size_in_page))

    def slot(self, run: Recorder) -> list[Argument]:
        return CacheSlot.words(group=self.group, groups=len(run.layout.groups), offset=self.offset)


@dataclass(frozen=True, eq=False, repr=False)
class Queries(Rows):
    """For a cache that an earlier layer has filled."""

    projected: Rows
    rotations: Rows | None
    cache: Cache
    how: Preparation
    scale: float
    warming: float  # the scale grows by this share of the logarithm of the periods so far
    norms: HeadNorms | None
    epsilon: float

    def record(self, run: Recorder, out: Input) -> None:
        heads, period = self.cache.heads, self.how.period
        periods = CONTEXT.at(run.largest) // period + 1 if period else 1
        query_norm, key_norm, value_norm = (0 if each is None else address(each) for each in self.norms or [None] * 3)
        call = store_heads.bind(
            run.target,
            heads,
            self.how,
            tokens=run.tokens,
            count=run.count,
            rows=run[self.projected],
            rotations=run[self.rotations] if self.rotations else 0,
            query_scales=run.constant(_query_scales(self.scale, self.warming, periods)),
            query_norm=query_norm,
            key_norm=key_norm,
            value_norm=value_norm,
            epsilon=self.epsilon,
            queries=out,
            rest=self.cache.slot(run),
        )
        # A line of keys has 32 positions, and only one thread should write to it.
        together = derive(min, run.count // SEQUENCES, PAGE // 2) if self.is_stateful else 1
        run.add(Step(call, run.count * heads.keys, 32 * heads.size * (heads.group + 4), together))


class StoringQueries(Queries):
    """Making them ready also puts the keys and values in the cache."""

    is_stateful = True


@lru_cache(maxsize=4)
def _query_scales(scale: float, warming: float, periods: int) -> NDArray[np.float32]:
    return np.array([scale * log2(e) * (1 + warming * logarithm(1 + past)) for past in range(periods)], np.float32)


@dataclass(frozen=True, eq=False, repr=False)
class Attended(Rows):
    queries: Queries
    is_causal: bool
    cap: float
    sinks: NDArray[np.float32] | None

    def record(self, run: Recorder, out: Input) -> None:
        cache, queries = self.queries.cache, run[self.queries]
        sinks = 0 if self.sinks is None else run.constant(self.sinks * np.float32(log2(e)))
        scores = Scores(cache.window, self.is_causal, self.cap * log2(e), sinks)
        record_attention(
            run, run.target, cache.heads, cache.slot(run), scores, run.tokens, run.count, CONTEXT, queries, out
        )


def attend(
    block: Scope,
    projected: Rows,
    angles: Rows | None,
    cache: Cache,
    how: Preparation,
    scale: float,
    *,
    norms: HeadNorms | None = None,
    warming: float = 0.0,
    cap: float = 0.0,
) -> Rows:
    """Each head's output, end to end."""
    heads, kind = cache.heads, StoringQueries if how.projected else Queries
    queries = kind(heads.queries * heads.size, projected, angles, cache, how, scale, warming, norms, block.epsilon)
    sinks = block.vector("attn_sinks.weight", heads.queries) if "attn_sinks.weight" in block else None
    return Attended(heads.queries * heads.value_size, queries, block.is_causal, cap, sinks)
