"""Qwen 3 with experts."""

from typing import Any, ClassVar

from lanewise.engine.models.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    name = "qwen3moe"
    model_types: ClassVar[dict[str, dict[str, Any]]] = {"qwen3_moe": {"sliding_window": 4096, "norm_topk_prob": False}}
    config_keys: ClassVar[dict[str, str]] = Qwen3.config_keys | {
        "num_experts": "expert_count",
        "moe_intermediate_size": "expert_feed_forward_length",
        "norm_topk_prob": "expert_weights_norm",
    }

    @classmethod
    def settings_from_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """A window is on every block, or on none."""
        return {} if config.get("use_sliding_window") else {"attention.sliding_window": 0}
