"""Qwen 2 and 2.5."""

from typing import Any, ClassVar

from lanewise.engine.models.llama import MAX_BLOCKS, Llama


class Qwen2(Llama):
    name = "qwen2"
    model_types: ClassVar[dict[str, dict[str, Any]]] = {"qwen2": {"sliding_window": 4096, "max_window_layers": 28}}
    permuted_in_gguf = False

    @classmethod
    def settings_from_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        if not config.get("use_sliding_window"):
            return {"attention.sliding_window": 0}
        if config.get("layer_types"):
            return {}
        blocks = range(min(config["num_hidden_layers"], MAX_BLOCKS))
        return {"attention.sliding_window_pattern": [index >= config["max_window_layers"] for index in blocks]}
