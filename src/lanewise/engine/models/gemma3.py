"""Gemma 3's text model: mostly sliding windows, a norm after each part as well as before, and GELU."""

from dataclasses import replace
from math import sqrt
from typing import Any, ClassVar

from lanewise.engine.layers import Norm, Residual, Rope
from lanewise.engine.models.llama import Llama
from lanewise.engine.network import Layers
from lanewise.engine.settings import Settings
from lanewise.kernels.attention.heads import Heads

_CONFIG = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "query_pre_attn_scalar": 256,
    "final_logit_softcapping": None,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "layer_types": None,
    "use_bidirectional_attention": False,
    "tie_word_embeddings": True,
}
_EPSILON = "attention.layer_norm_rms_epsilon"
_STRETCHED_CONTEXT = 131_072  # of the sizes from 4B up, which all have linear scaling by 8
_BLOCKS_IN_27B = 62  # the one size whose scores are not scaled by the head's size, which its GGUF file does not say


class Gemma3(Llama):
    name = "gemma3"
    model_types: ClassVar[dict[str, dict[str, Any]]] = {"gemma3": _CONFIG, "gemma3_text": _CONFIG}
    same_as_head_size = (
        *Llama.same_as_head_size,
        "attention.key_length_swa",
        "attention.value_length_swa",
        "rope.dimension_count_swa",
    )
    tensor_names: ClassVar[dict[str, str]] = {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    activation = "gelu"
    activation_in_config = "hidden_activation"
    permuted_in_gguf = False
    normalizes_heads = True
    window_period = 6

    @classmethod
    def settings_from_gguf(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Ollama's files leave out what all of Google's models have in common, and name the bases in their own way."""
        if _EPSILON in settings and "rope.local.freq_base" not in settings and "rope.global.freq_base" not in settings:
            return {}
        is_stretched = Settings(settings).count("context_length") >= _STRETCHED_CONTEXT
        return {
            _EPSILON: 1e-6,
            "rope.freq_base": settings.get("rope.global.freq_base", 1e6),
            "rope.freq_base_swa": settings.get("rope.local.freq_base", 1e4),
            "rope.scaling.factor": 8.0 if is_stretched else 1.0,
        }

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
