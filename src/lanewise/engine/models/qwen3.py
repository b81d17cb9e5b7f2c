"""Qwen 3: Qwen 2, with each query and key normalised."""

from typing import Any, ClassVar

from lanewise.engine.models.qwen2 import Qwen2


class Qwen3(Qwen2):
    name = "qwen3"
    model_types: ClassVar[dict[str, dict[str, Any]]] = {"qwen3": Qwen2.model_types["qwen2"] | {"head_dim": 128}}
    normalizes_heads = True
