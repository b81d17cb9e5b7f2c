"""The usual attention layer, and its settings."""

from dataclasses import dataclass
from math import sqrt

from lanewise.engine.graph.recorder import Recorder
from lanewise.engine.graph.rows import Rows
from lanewise.engine.layers.cache import Cache, HeadNorms, attend
from lanewise.engine.layers.linear import fused_or_separate, linear
from lanewise.engine.layers.norm import norm_weight
from lanewise.engine.layers.rope import Rope, rotations
from lanewise.engine.layers.scaling import query_warming, scaled_rope
from lanewise.engine.layers.scope import Scope
from lanewise.engine.loading.settings import Settings
from lanewise.files.errors import ModelFileError
from lanewise.kernels.attention.heads import MAX_HEAD_SIZE, Heads
from lanewise.kernels.attention.store import Preparation, gate_heads
from lanewise.runtime import Input, Step

SAME_AS_HEAD_SIZE = (
    *("attention.value_length", "rope.dimension_count"),
    *("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"),
)


@dataclass(frozen=True, eq=False, repr=False)
class Gated(Rows):
    x: Rows
    projected: Rows
    heads: Heads
    how: Preparation

    def record(self, run: Recorder, out: Input) -> None:
        call = gate_heads.bind(run.target, self.heads, self.how, x=run[self.x], rows=run[self.projected], out=out)
        run.add(Step(call, run.count * self.heads.queries, 64 * self.heads.size))


def attention_heads(block: Scope, size_key: str = "attention.key_length") -> Heads:
    queries = block.count("attention.head_count")
    keys = block.count("attention.head_count_kv", queries)
    size = block.settings.count(size_key, block.size // queries)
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


def partial_rope(block: Scope) -> Rope:
    """For as much of a head as the settings say."""
    size = attention_heads(block).size
    if (rotated := block.settings.count("rope.dimension_count", size, most=size)) % 2:
        raise ModelFileError(f"its setting rope.dimension_count is {rotated}, and must be even")
    return scaled_rope(block.settings, block.weights, rotated, block.context)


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
    cap: float = 0.0,
) -> Rows:
    """With `interleaved`, each rotary pair is side by side. What is left as None follows the usual settings.

    A `rope` may be for only the first part of a head. With `gated`, each query has a gate for its output.
    A `cap` is a soft one, on the scores.
    """
    heads = attention_heads(block)
    angles = rotations(block, rope or scaled_rope(block.settings, block.weights, heads.size, block.context))
    rotated = angles.size if angles else 0
    for key in SAME_AS_HEAD_SIZE:
        if expected := rotated if key.startswith("rope.") else heads.size:
            block.settings.choice(key, expected)
    warming, period = query_warming(block.settings)
    how = Preparation(rotated, interleaved, norms is not None, gated, period=period)
    key_width = heads.keys * heads.size
    sizes = {"attn_q": heads.queries * how.query_stride(heads), "attn_k": key_width, "attn_v": key_width}
    projected = linear(block, x, fused_or_separate(block, "attn_qkv", sizes))
    cache = Cache.add(block, heads, sliding_window(block.settings, block.index) if window is None else window)
    scale = scale or 1 / sqrt(heads.size)
    attended = attend(block, projected, angles, cache, how, scale, norms=norms, warming=warming, cap=cap)
    if gated:
        attended = Gated(attended.size, attended, projected, heads, how)
    return linear(block, attended, {"attn_output": x.size})
