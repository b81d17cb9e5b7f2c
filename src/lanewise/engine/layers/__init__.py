"""The layers that architectures are made of. Each is a function from `Rows` to `Rows`."""

from lanewise.engine.graph.rows import Rows
from lanewise.engine.layers.attention import attention, attention_heads, head_norms, partial_rope, sliding_window
from lanewise.engine.layers.delta_net import delta_net
from lanewise.engine.layers.embedding import embed, unembed
from lanewise.engine.layers.feed_forward import feed_forward, mixture, mlp, shared_expert
from lanewise.engine.layers.linear import linear
from lanewise.engine.layers.norm import rms_norm
from lanewise.engine.layers.rope import NO_ROPE, Rope
from lanewise.engine.layers.scope import Scope

__all__ = [
    "NO_ROPE", "Rope", "Rows", "Scope",
    "attention", "attention_heads", "delta_net", "embed", "feed_forward", "head_norms", "linear", "mixture", "mlp",
    "partial_rope", "rms_norm", "shared_expert", "sliding_window", "unembed",
]  # fmt: skip
