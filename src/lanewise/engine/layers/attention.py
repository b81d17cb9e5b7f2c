"""Attention, over the paged KV cache."""

from dataclasses import dataclass
from math import e, log2, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.graph.recorder import CONTEXT, SEQUENCES, Recorder
from lanewise.engine.graph.rows import Rows
from lanewise.engine.layers.linear import fused_or_separate, linear
from lanewise.engine.layers.norm import norm_weight
from lanewise.engine.layers.rope import Rope, rotations
from lanewise.engine.layers.scaling import scaled_rope
from lanewise.engine.layers.scope import Scope
from lanewise.engine.loading.settings import Settings
from lanewise.engine.state.layout import NO_WINDOW
from lanewise.files.errors import ModelFileError
from lanewise.kernels.attention.heads import MAX_HEAD_SIZE, PAGE, CacheSlot, Heads
from lanewise.kernels.attention.store import Preparation, gate_heads, store_heads
from lanewise.ops.attention import record_attention
from lanewise.runtime import Argument, Input, Step, address, derive

SAME_AS_HEAD_SIZE = (
    *("attention.value_length", "rope.dimension_count"),
    *("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"),
)


class HeadNorms(NamedTuple):
    """Of each query and each key."""

    query: NDArray[np.float32]
    key: NDArray[np.float32]


@dataclass(frozen=True, eq=False, repr=False)
class Queries(Rows):
    """Making them ready also puts the keys and values in the cache."""

    is_stateful = True
    projected: Rows
    rotations: Rows
    heads: Heads
    how: Preparation
    scale: float
    norms: HeadNorms | None
    epsilon: float
    group: int
    offset: int

    def cache_slot(self, run: Recorder) -> list[Argument]:
        return CacheSlot.words(group=self.group, groups=len(run.layout.groups), offset=self.offset)

    def record(self, run: Recorder, out: Input) -> None:
        heads, norms = self.heads, self.norms
        call = store_heads.bind(
            run.target,
            heads,
            self.how,
            tokens=run.tokens,
            count=run.count,
            rows=run[self.projected],
            rotations=run[self.rotations],
            query_scale=self.scale * log2(e),
            query_norm=address(norms.query) if norms else 0,
            key_norm=address(norms.key) if norms else 0,
            epsilon=self.epsilon,
            queries=out,
            rest=self.cache_slot(run),
        )
        # A line of keys has 32 positions, and only one thread should write to it.
        together = derive(min, run.count // SEQUENCES, PAGE // 2)
        run.add(Step(call, run.count * heads.keys, 32 * heads.size * (heads.group + 4), together))


@dataclass(frozen=True, eq=False, repr=False)
class Attended(Rows):
    queries: Queries
    window: int

    def record(self, run: Recorder, out: Input) -> None:
        heads, slot, queries = self.queries.heads, self.queries.cache_slot(run), run[self.queries]
        record_attention(run, run.target, heads, slot, self.window, run.tokens, run.count, CONTEXT, queries, out)


@dataclass(frozen=True, eq=False, repr=False)
class Gated(Rows):
    x: Rows
    projected: Rows
    heads: Heads
    how: Preparation

    def record(self, run: Recorder, out: Input) -> None:
        call = gate_heads.bind(run.target, self.heads, self.how, x=run[self.x], rows=run[self.projected], out=out)
        run.add(Step(call, run.count * self.heads.queries, 64 * self.heads.size))


def attention_heads(block: Scope) -> Heads:
    queries = block.count("attention.head_count")
    keys = block.count("attention.head_count_kv", queries)
    size = block.settings.count("attention.key_length", block.size // queries)
    if queries % keys or size % 2 or not 0 < size <= MAX_HEAD_SIZE:
        raise ModelFileError(
            f"it has {queries} query heads and {keys} key heads of size {size}: the first must be a multiple of "
            f"the second, and the size even and at most {MAX_HEAD_SIZE}"
        )
    return Heads(queries, keys, size)


def sliding_window(settings: Settings, index: int, period: int = 0) -> int:
    """A block's, or 0 for none. The pattern says which blocks have it, or is a `period` whose last block has none."""
    key = "attention.sliding_window_pattern"
    pattern = settings.count(key, period, block=index, least=0)
    slides = pattern if settings.is_list(key) else pattern == 0 or (index + 1) % pattern
    window = settings.count("attention.sliding_window", 0, least=0)
    return window if slides else 0


def head_norms(block: Scope, plus_one: bool = False) -> HeadNorms:
    size = attention_heads(block).size
    return HeadNorms(*(norm_weight(block, name, size, plus_one) for name in ("attn_q_norm", "attn_k_norm")))


def attention(
    block: Scope,
    x: Rows,
    *,
    interleaved: bool = False,
    scale: float | None = None,
    norms: HeadNorms | None = None,
    rope: Rope | None = None,
    window: int | None = None,
    gated: bool = False,
) -> Rows:
    """With `interleaved`, each rotary pair is side by side. What is left as None follows the usual settings.

    A `rope` may be for only the first part of a head. With `gated`, each query has a gate for its output.
    """
    heads = attention_heads(block)
    angles = rotations(block, rope or scaled_rope(block.settings, block.weights, heads.size))
    for key in SAME_AS_HEAD_SIZE:
        block.settings.choice(key, angles.size if key.startswith("rope.") else heads.size)
    how = Preparation(angles.size, interleaved, norms is not None, gated)
    width, key_width = heads.queries * heads.size, heads.keys * heads.size
    sizes = {"attn_q": heads.queries * how.query_stride(heads), "attn_k": key_width, "attn_v": key_width}
    projected = linear(block, x, fused_or_separate(block, "attn_qkv", sizes))
    window = (sliding_window(block.settings, block.index) if window is None else window) or NO_WINDOW
    group, offset = block.state.add_attention(window, heads.size_in_page)
    scale = scale or 1 / sqrt(heads.size)
    queries = Queries(width, projected, angles, heads, how, scale, norms, block.epsilon, group, offset)
    attended = Attended(width, queries, window)
    return linear(block, Gated(width, attended, projected, heads, how) if gated else attended, {"attn_output": x.size})
