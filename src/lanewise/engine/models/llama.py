"""Llama 2 and 3, Mistral, Mixtral and SmolLM; and the base of the other architectures."""

from math import sqrt
from typing import Any, ClassVar

import numpy as np

from lanewise.engine.layers import Attention, Embedding, Experts, FeedForward, Head, Linear, Mixer, Norm, Residual, Rope
from lanewise.engine.models.scaling import scaled_rope
from lanewise.engine.network import Layers
from lanewise.engine.settings import MAX_COUNT, Settings
from lanewise.engine.weights import Weights
from lanewise.files.errors import ModelFileError
from lanewise.kernels.attention.heads import MAX_HEAD_SIZE, Heads

MAX_BLOCKS = 1024
MAX_EXPERTS = 4096


class Llama:
    name = "llama"  # in a GGUF file
    # Each `model_type` of a config.json, with what transformers assumes where that file is silent.
    model_types: ClassVar[dict[str, dict[str, Any]]] = {
        "llama": {},
        "mistral": {"sliding_window": 4096},
        "mixtral": {"rope_theta": 1e6, "rms_norm_eps": 1e-5},
    }
    config_keys: ClassVar[dict[str, str]] = {"sliding_window": "attention.sliding_window"}  # besides the common ones
    tensor_names: ClassVar[dict[str, str]] = {}  # likewise
    activation = "silu"
    permuted_in_gguf = True  # so that each rotary pair is side by side
    normalizes_heads = False
    window_period = 0  # every this many blocks, one has no window

    def __init__(self, settings: Settings, weights: Weights, is_gguf: bool) -> None:
        self.settings, self.weights, self.is_gguf = settings, weights, is_gguf
        self.size = settings.count("embedding_length")
        self.epsilon = settings.number("attention.layer_norm_rms_epsilon")
        self.block_count = settings.count("block_count", most=MAX_BLOCKS)
        settings.ignore("vocab_size", "pooling_type", "rope.scaling.finetuned", "feed_forward_length")
        settings.choice("attention.causal", True)

    @classmethod
    def settings_from_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Those that are more than a renaming."""
        return {}

    def layers(self) -> Layers:
        shape = self.weights.rows("token_embd"), self.size
        table = self.weights.matrix("token_embd", *shape, role="vocabulary")
        blocks = [self.block(index, f"blk.{index}") for index in range(self.block_count)]
        is_tied = "output.weight" not in self.weights and self.settings.choice("tied", True, False)
        output = table if is_tied else self.weights.matrix("output", *shape, role="vocabulary")
        self.settings.ignore("tied")
        return Layers(Embedding(table, 1.0), blocks, self.norm("output_norm"), Head(output))

    def block(self, index: int, name: str) -> list[Residual]:
        return [
            Residual(self.norm(f"{name}.attn_norm"), self.attention(index, name)),
            Residual(self.norm(f"{name}.ffn_norm"), self.feed_forward(index, name)),
        ]

    def norm(self, name: str, size: int | None = None) -> Norm:
        return Norm(self.weights.vector(f"{name}.weight", size or self.size), self.epsilon)

    def linear(self, cols: int, rows: dict[str, int], role: str = "layer") -> Linear:
        """`rows` has each matrix's name and count of rows."""
        matrices = [self.weights.matrix(name, count, cols, role=role) for name, count in rows.items()]
        if not any(f"{name}.bias" in self.weights for name in rows):
            return Linear(matrices)
        return Linear(matrices, np.concatenate([self.weights.vector(f"{name}.bias", n) for name, n in rows.items()]))

    def heads(self, index: int) -> Heads:
        count = self.settings.count
        queries = count("attention.head_count", block=index)
        keys = count("attention.head_count_kv", queries, block=index)
        size = count("attention.key_length", self.size // queries)
        if queries % keys or size % 2 or not 0 < size <= MAX_HEAD_SIZE:
            raise ModelFileError(
                f"it has {queries} query heads and {keys} key heads of size {size}: the first must be a multiple of "
                f"the second, and the size even and at most {MAX_HEAD_SIZE}"
            )
        for key in "attention.value_length", "rope.dimension_count":
            count(key, size, least=size, most=size)
        return Heads(queries, keys, size)

    def attention(self, index: int, name: str) -> Attention:
        heads, window = self.heads(index), self.window(index)
        width, key_width = heads.queries * heads.size, heads.keys * heads.size
        parts = {f"{name}.attn_q": width, f"{name}.attn_k": key_width, f"{name}.attn_v": key_width}
        layer = Attention(
            heads,
            self.linear(
                self.size, {f"{name}.attn_qkv": heads.row} if f"{name}.attn_qkv.weight" in self.weights else parts
            ),
            self.linear(width, {f"{name}.attn_output": self.size}),
            self.rope(heads, window),
            self.is_gguf and self.permuted_in_gguf,
            self.attention_scale(heads),
            window or MAX_COUNT,
        )
        if self.normalizes_heads:
            layer.norms = self.norm(f"{name}.attn_q_norm", heads.size), self.norm(f"{name}.attn_k_norm", heads.size)
        return layer

    def attention_scale(self, heads: Heads) -> float:
        return 1 / sqrt(heads.size)

    def window(self, index: int) -> int:
        """0 for none. The pattern is a period, or says for each block whether it has the window."""
        key = "attention.sliding_window_pattern"
        pattern = self.settings.count(key, self.window_period, block=index, least=0)
        slides = pattern if self.settings.is_list(key) else pattern == 0 or (index + 1) % pattern
        window = self.settings.count("attention.sliding_window", 0, least=0)
        return window if slides else 0

    def rope(self, heads: Heads, window: int) -> Rope:
        return scaled_rope(self.settings, self.weights, heads.size, self.settings.number("rope.freq_base", 1e4))

    def feed_forward(self, index: int, name: str) -> Mixer:
        experts = self.settings.count("expert_count", 0, least=0, most=MAX_EXPERTS)
        used = self.settings.count("expert_used_count", 0, least=min(experts, 1), most=experts or MAX_COUNT)
        if f"{name}.ffn_gate_inp.weight" not in self.weights:
            hidden = self.settings.count("feed_forward_length", block=index)
            gate, up = (self.weights.matrix(f"{name}.ffn_{part}", hidden, self.size) for part in ("gate", "up"))
            return FeedForward(gate, up, self.linear(hidden, {f"{name}.ffn_down": self.size}), self.activation)
        if not used or self.activation != "silu":
            raise ModelFileError(f"{name} has a router, but its settings give it no experts to use")
        own_key = "expert_feed_forward_length"
        hidden = self.settings.count(own_key if own_key in self.settings else "feed_forward_length", block=index)
        router = self.linear(self.size, {f"{name}.ffn_gate_inp": experts}, role="router")
        shapes = {"gate": (hidden, self.size), "up": (hidden, self.size), "down": (self.size, hidden)}
        stacks = [self.weights.matrix(f"{name}.ffn_{part}_exps", experts, *shape) for part, shape in shapes.items()]
        return Experts(router, stacks, used, self.settings.choice("expert_weights_norm", True, False))
