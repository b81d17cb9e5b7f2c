"""Qwen 2 and 2.5."""

from typing import Any, ClassVar

from lanewise.engine.models.llama import LLAMA_CONFIG, MAX_BLOCKS, Llama

QWEN_CONFIG = LLAMA_CONFIG | {
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "use_sliding_window": False,
}


class Qwen2(Llama):
    name = "qwen2"
    model_types: ClassVar[dict[str, dict[str, Any]]] = {
        "qwen2": QWEN_CONFIG | {"max_window_layers": 28, "layer_types": None}
    }
    permuted_in_gguf = False

    @classmethod
    def settings_from_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        if not config["use_sliding_window"]:
            return {"attention.sliding_window": 0}
        if config["layer_types"]:
            return {}
        blocks = range(min(config["num_hidden_layers"], MAX_BLOCKS))
        return {"attention.sliding_window_pattern": [index >= config["max_window_layers"] for index in blocks]}
