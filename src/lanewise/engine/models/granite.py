"""Granite: Llama, with factors on its embeddings, scores, residuals and logits."""

from dataclasses import replace
from typing import Any, ClassVar

from lanewise.engine.layers import Residual
from lanewise.engine.models.llama import LLAMA_CONFIG, Llama
from lanewise.engine.network import Layers
from lanewise.kernels.attention.heads import Heads

_FACTORS = "embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"


class Granite(Llama):
    name = "granite"
    model_types: ClassVar[dict[str, dict[str, Any]]] = {"granite": LLAMA_CONFIG | dict.fromkeys(_FACTORS, 1.0)}
    fixed_in_gguf: ClassVar[dict[str, tuple[Any, ...]]] = Llama.fixed_in_gguf | {
        "expert_shared_feed_forward_length": (0,),
        "rope.scaling.finetuned": (True,),  # which here means that it uses rotary positions
    }

    def layers(self) -> Layers:
        layers = super().layers()
        layers.embedding.scale = self.settings.number("embedding_scale", 1.0)
        layers.head.scale = 1 / self.settings.number("logit_scale", 1.0)
        return layers

    def block(self, index: int, name: str) -> list[Residual]:
        return [replace(each, scale=self.settings.number("residual_scale", 1.0)) for each in super().block(index, name)]

    def attention_scale(self, heads: Heads) -> float:
        return self.settings.number("attention.scale", super().attention_scale(heads))
