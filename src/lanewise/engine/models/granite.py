"""Granite: Llama, with factors on its embeddings, scores, residuals and logits."""

from dataclasses import replace
from typing import Any, ClassVar

from lanewise.engine.layers import Residual
from lanewise.engine.models.llama import Llama
from lanewise.engine.network import Layers
from lanewise.kernels.attention.heads import Heads


class Granite(Llama):
    name = "granite"
    model_types: ClassVar[dict[str, dict[str, Any]]] = {"granite": {"attention_multiplier": 1.0}}
    config_keys: ClassVar[dict[str, str]] = {
        "embedding_multiplier": "embedding_scale",
        "attention_multiplier": "attention.scale",
        "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
    }

    def layers(self) -> Layers:
        self.settings.choice("rope.scaling.finetuned", True)  # which here means that it uses rotary positions
        layers = super().layers()
        layers.embedding.scale = self.settings.number("embedding_scale", 1.0)
        layers.head.scale = 1 / self.settings.number("logit_scale", 1.0)
        return layers

    def block(self, index: int, name: str) -> list[Residual]:
        return [replace(each, scale=self.settings.number("residual_scale", 1.0)) for each in super().block(index, name)]

    def attention_scale(self, heads: Heads) -> float:
        return self.settings.number("attention.scale", super().attention_scale(heads))
