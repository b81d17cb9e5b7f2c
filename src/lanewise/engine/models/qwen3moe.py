"""Qwen 3 with experts."""

from typing import Any, ClassVar

from lanewise.engine.models.qwen2 import QWEN_CONFIG
from lanewise.engine.models.qwen3 import Qwen3

_CONFIG = QWEN_CONFIG | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
}


class Qwen3Moe(Qwen3):
    name = "qwen3moe"
    model_types: ClassVar[dict[str, dict[str, Any]]] = {"qwen3_moe": _CONFIG}

    @classmethod
    def settings_from_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """A window is on every block, or on none."""
        return {} if config["use_sliding_window"] else {"attention.sliding_window": 0}
