"""Qwen 3, dense or with experts. Each query and key is normalised."""

from lanewise.engine.layers import Rows, Scope, attention, embed, feed_forward, head_norms, rms_norm, unembed
from lanewise.engine.models.architecture import Architecture, Values
from lanewise.engine.models.qwen2 import QWEN2_CONFIG, QWEN_CONFIG, windows_on_later_blocks


def forward(model: Scope) -> Rows:
    x = embed(model)
    for block in model.blocks():
        model.hidden_states.append(x)
        x += attention(block, rms_norm(block, "attn_norm", x), norms=head_norms(block))
        x += feed_forward(block, rms_norm(block, "ffn_norm", x))
    return unembed(model, rms_norm(model, "output_norm", x))


def _window_on_all_blocks_or_none(config: Values) -> Values:
    return {} if config["use_sliding_window"] else {"attention.sliding_window": 0}


_CONFIG = QWEN2_CONFIG | {"head_dim": 128}
_MOE_CONFIG = QWEN_CONFIG | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
}

QWEN3 = Architecture("qwen3", forward, {"qwen3": _CONFIG}, settings_from_config=windows_on_later_blocks)
QWEN3_MOE = Architecture(
    "qwen3moe", forward, {"qwen3_moe": _MOE_CONFIG}, settings_from_config=_window_on_all_blocks_or_none
)
