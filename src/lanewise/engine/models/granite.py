"""Granite, dense or with experts. It has factors on its embeddings, scores, residuals and logits."""

from lanewise.engine.layers import Rows, Scope, attention, embed, feed_forward, rms_norm, unembed
from lanewise.engine.models.architecture import COMMON_CONFIG, EXPERTS_CONFIG, FIXED_IN_GGUF, Architecture


def forward(model: Scope) -> Rows:
    number = model.settings.number
    score_scale, residual_scale = number("attention.scale", 0.0), number("residual_scale", 1.0)
    x = embed(model, scale=number("embedding_scale", 1.0))
    for block in model.blocks():
        model.hidden_states.append(x)
        normed = rms_norm(block, "attn_norm", x)
        x += attention(block, normed, interleaved=model.is_gguf, scale=score_scale) * residual_scale
        x += feed_forward(block, rms_norm(block, "ffn_norm", x)) * residual_scale
    return unembed(model, rms_norm(model, "output_norm", x), scale=1 / number("logit_scale", 1.0))


_FACTORS = "embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"
_CONFIG = COMMON_CONFIG | dict.fromkeys(_FACTORS, 1.0)
_FIXED = FIXED_IN_GGUF | {"expert_shared_feed_forward_length": (0,)}

GRANITE = Architecture(
    "granite",
    forward,
    {"granite": _CONFIG},
    fixed_in_gguf=_FIXED | {"rope.scaling.finetuned": (True,)},  # which here means that it uses rotary positions
)
GRANITE_MOE = Architecture(
    "granitemoe",
    forward,
    {"granitemoe": _CONFIG | EXPERTS_CONFIG},
    fixed_in_gguf=_FIXED,
    tensor_names={
        "block_sparse_moe.router.layer": "ffn_gate_inp",
        "block_sparse_moe.router": "ffn_gate_inp",
        "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps",
        "block_sparse_moe.experts.down_proj": "ffn_down_exps",
        "block_sparse_moe.input_linear": "ffn_gate_up_exps",
        "block_sparse_moe.output_linear": "ffn_down_exps",
    },
)
