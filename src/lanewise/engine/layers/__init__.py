"""The layers that architectures are made of. Each records its kernels into a `Pass`."""

from lanewise.engine.layers.attention import Attention
from lanewise.engine.layers.base import Mixer, Pass, Rows, State
from lanewise.engine.layers.basic import Embedding, Head, Linear, Norm, Residual
from lanewise.engine.layers.feed_forward import Experts, FeedForward
from lanewise.engine.layers.rope import Rope

__all__ = [
    "Attention", "Embedding", "Experts", "FeedForward", "Head", "Linear", "Mixer", "Norm", "Pass", "Residual", "Rope",
    "Rows", "State",
]  # fmt: skip
