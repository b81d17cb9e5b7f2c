"""Gemma 3's text model: mostly sliding windows, a norm after each part as well as before, and GELU."""

from dataclasses import replace
from math import sqrt
from typing import Any, ClassVar

from lanewise.engine.layers import Norm, Residual, Rope
from lanewise.engine.models.llama import Llama
from lanewise.engine.network import Layers
from lanewise.kernels.attention.heads import Heads

_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "query_pre_attn_scalar": 256,
    "rope_theta": 1e6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_BLOCKS_IN_27B = 62  # the one size whose scores are not scaled by the head's size, which its GGUF file does not say


class Gemma3(Llama):
    name = "gemma3"
    model_types: ClassVar[dict[str, dict[str, Any]]] = {"gemma3": _DEFAULTS, "gemma3_text": _DEFAULTS}
    config_keys: ClassVar[dict[str, str]] = Llama.config_keys | {
        "attn_logit_softcapping": "attn_logit_softcapping",
        "final_logit_softcapping": "final_logit_softcapping",
        "query_pre_attn_scalar": "attention.query_scalar",
        "rope_local_base_freq": "rope.freq_base_swa",
        "sliding_window_pattern": "attention.sliding_window_pattern",
    }
    tensor_names: ClassVar[dict[str, str]] = {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    activation = "gelu"
    permuted_in_gguf = False
    normalizes_heads = True
    window_period = 6

    @classmethod
    def settings_from_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        return {"attention.causal": not config.get("use_bidirectional_attention")}

    def layers(self) -> Layers:
        layers = super().layers()
        layers.embedding.scale = sqrt(self.size)
        layers.head.cap = self.settings.number("final_logit_softcapping", 0.0)
        return layers

    def block(self, index: int, name: str) -> list[Residual]:
        parts = zip(super().block(index, name), ("post_attention_norm", "post_ffw_norm"), strict=True)
        return [replace(residual, after=self.norm(f"{name}.{norm}")) for residual, norm in parts]

    def norm(self, name: str, size: int | None = None) -> Norm:
        norm = super().norm(name, size)
        return norm if self.is_gguf else replace(norm, weight=norm.weight + 1)

    def attention_scale(self, heads: Heads) -> float:
        usual = self.size / heads.queries if self.block_count == _BLOCKS_IN_27B else heads.size
        return 1 / sqrt(self.settings.number("attention.query_scalar", usual))

    def rope(self, heads: Heads, window: int) -> Rope:
        local = Rope.plain(heads.size, self.settings.number("rope.freq_base_swa", 1e4))
        scaled = super().rope(heads, window)
        return local if window else scaled
