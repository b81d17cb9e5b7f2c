"""Qwen 2 and 2.5."""

from lanewise.engine.layers import Rows, Scope, attention, embed, feed_forward, rms_norm, unembed
from lanewise.engine.layers.scope import MAX_BLOCKS
from lanewise.engine.models.architecture import COMMON_CONFIG, Architecture, Values


def forward(model: Scope) -> Rows:
    x = embed(model)
    for block in model.blocks():
        model.hidden_states.append(x)
        x += attention(block, rms_norm(block, "attn_norm", x))
        x += feed_forward(block, rms_norm(block, "ffn_norm", x))
    return unembed(model, rms_norm(model, "output_norm", x))


def windows_on_later_blocks(config: Values) -> Values:
    if not config["use_sliding_window"]:
        return {"attention.sliding_window": 0}
    if config["layer_types"]:
        return {}
    blocks = range(min(config["num_hidden_layers"], MAX_BLOCKS))
    return {"attention.sliding_window_pattern": [index >= config["max_window_layers"] for index in blocks]}


QWEN_CONFIG = COMMON_CONFIG | {
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "use_sliding_window": False,
}
QWEN2_CONFIG = QWEN_CONFIG | {"max_window_layers": 28, "layer_types": None}

QWEN2 = Architecture("qwen2", forward, {"qwen2": QWEN2_CONFIG}, settings_from_config=windows_on_later_blocks)
