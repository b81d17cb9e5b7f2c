"""Llama 2 and 3, Mistral, Mixtral and SmolLM; and the base of the other architectures."""

from math import sqrt
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from lanewise.engine.layers import Attention, Embedding, Experts, FeedForward, Head, Linear, Mixer, Norm, Residual, Rope
from lanewise.engine.models.scaling import longest_context, scaled_rope
from lanewise.engine.network import Layers
from lanewise.engine.settings import MAX_COUNT, Settings
from lanewise.engine.weights import Weights
from lanewise.files.errors import ModelFileError
from lanewise.kernels.attention.heads import MAX_HEAD_SIZE, TILE, Heads

MAX_BLOCKS = 1024
MAX_EXPERTS = 4096
LLAMA_CONFIG = {
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "tie_word_embeddings": False,
}
EXPERTS_CONFIG = {"num_local_experts": 8, "num_experts_per_tok": 2}
_MISTRAL_CONFIG = LLAMA_CONFIG | {
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}


class Llama:
    name = "llama"  # in a GGUF file
    # Each `model_type` of a config.json, with the settings that transformers reads for it, and their defaults.
    model_types: ClassVar[dict[str, dict[str, Any]]] = {
        "llama": LLAMA_CONFIG,
        "mistral": _MISTRAL_CONFIG | {"sliding_window": 4096, "layer_types": None},
        "mixtral": _MISTRAL_CONFIG | EXPERTS_CONFIG | {"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
    }
    # The settings that llama.cpp reads and `layers` does not, with the values that make no difference.
    fixed_in_gguf: ClassVar[dict[str, tuple[Any, ...]]] = {
        "attention.causal": (True,),
        "expert_group_count": (0, 1),
        "nextn_predict_layers": (0,),
    }
    same_as_head_size: tuple[str, ...] = "attention.value_length", "rope.dimension_count"
    tensor_names: ClassVar[dict[str, str]] = {}  # in safetensors, besides the common ones
    activation = "silu"
    activation_in_config = "hidden_act"
    permuted_in_gguf = True  # so that each rotary pair is side by side
    normalizes_heads = False
    window_period = 0  # every this many blocks, one has no window

    def __init__(self, settings: Settings, weights: Weights, is_gguf: bool) -> None:
        self.settings, self.weights, self.is_gguf = settings, weights, is_gguf
        self.size = settings.count("embedding_length")
        self.epsilon = settings.number("attention.layer_norm_rms_epsilon")
        self.block_count = settings.count("block_count", most=MAX_BLOCKS)
        self.longest_context = longest_context(settings)

    @classmethod
    def settings_from_gguf(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Those that some converter leaves out, or names in its own way."""
        return {}

    @classmethod
    def settings_from_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Those that are more than a renaming."""
        return {}

    def layers(self) -> Layers:
        shape = self.weights.rows("token_embd"), self.size
        table = self.weights.matrix("token_embd", *shape, role="vocabulary")
        blocks = [self.block(index, f"blk.{index}") for index in range(self.block_count)]
        is_tied = "output.weight" not in self.weights
        output = table if is_tied else self.weights.matrix("output", *shape, role="vocabulary")
        return Layers(Embedding(table, 1.0), blocks, self.norm("output_norm"), Head(output))

    def cache_size(self, tokens: int) -> int:
        """In bytes, for one sequence."""
        return -(-tokens // TILE) * sum(self.heads(index).tile_size for index in range(self.block_count))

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
        return Linear(matrices, np.concatenate([self.bias(f"{name}.bias", count) for name, count in rows.items()]))

    def bias(self, name: str, size: int) -> NDArray[np.float32]:
        return self.weights.vector(name, size) if name in self.weights else np.zeros(size, np.float32)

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
        for key in self.same_as_head_size:
            self.settings.choice(key, size)
        return Heads(queries, keys, size)

    def attention(self, index: int, name: str) -> Attention:
        heads, window = self.heads(index), self.window(self.settings, index)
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

    @classmethod
    def window(cls, settings: Settings, index: int) -> int:
        """0 for none. The pattern is a period, or says for each block whether it has the window."""
        key = "attention.sliding_window_pattern"
        pattern = settings.count(key, cls.window_period, block=index, least=0)
        slides = pattern if settings.is_list(key) else pattern == 0 or (index + 1) % pattern
        window = settings.count("attention.sliding_window", 0, least=0)
        return window if slides else 0

    def rope(self, heads: Heads, window: int) -> Rope:
        return scaled_rope(self.settings, self.weights, heads.size, self.settings.number("rope.freq_base", 1e4))

    def feed_forward(self, index: int, name: str) -> Mixer:
        return (self.experts if f"{name}.ffn_gate_inp.weight" in self.weights else self.dense)(index, name)

    def dense(self, index: int, name: str) -> FeedForward:
        hidden = self.settings.count("feed_forward_length", block=index)
        gate_and_up = self.linear(self.size, {f"{name}.ffn_gate": hidden, f"{name}.ffn_up": hidden})
        return FeedForward(gate_and_up, self.linear(hidden, {f"{name}.ffn_down": self.size}), self.activation)

    def experts(self, index: int, name: str) -> Experts:
        count = self.settings.count
        experts = count("expert_count", 0, least=0, most=MAX_EXPERTS)
        if not experts or self.activation != "silu":
            raise ModelFileError(f"{name} has a router, but its settings give it no experts to use")
        used = count("expert_used_count", block=index, most=experts)
        hidden = count("expert_feed_forward_length", 0, block=index, least=0)
        hidden = hidden or count("feed_forward_length", block=index)
        router = self.linear(self.size, {f"{name}.ffn_gate_inp": experts}, role="router")
        shapes = {"gate": (hidden, self.size), "up": (hidden, self.size), "down": (self.size, hidden)}
        stacks = [self.weights.matrix(f"{name}.ffn_{part}_exps", experts, *shape) for part, shape in shapes.items()]
        return Experts(router, stacks, used, self.settings.choice("expert_weights_norm", True, False))
