"""Granite, dense or with experts. It has factors on its embeddings, scores, residuals and logits."""

from collections.abc import Callable

from lanewise.engine.layers import Rope, Rows, Scope, attention, embed, feed_forward, rms_norm, shared_expert, unembed
from lanewise.engine.models.architecture import (
    COMMON_CONFIG,
    EXPERTS_CONFIG,
    FIXED_IN_GGUF,
    Architecture,
    pairs_side_by_side,
)
from lanewise.files.errors import ModelFileError

SHARED_SIZE = "expert_shared_feed_forward_length"
USES_ROPE = "rope.scaling.finetuned"  # which is what the key means for Granite


def scaled_attention(block: Scope, x: Rows, rope: Rope | None = None) -> Rows:
    scale = block.settings.number("attention.scale", 0.0)
    return attention(block, x, interleaved=block.is_gguf, scale=scale, rope=rope)


def forward(model: Scope, mixer: Callable[[Scope, Rows], Rows] = scaled_attention) -> Rows:
    number = model.settings.number
    residual_scale = number("residual_scale", 1.0)
    x = embed(model, scale=number("embedding_scale", 1.0))
    for block in model.blocks():
        model.hidden_states.append(x)
        x += mixer(block, rms_norm(block, "attn_norm", x)) * residual_scale
        normed = rms_norm(block, "ffn_norm", x)
        if _has_shared_expert(block):
            x += shared_expert(block, normed) * residual_scale
        x += feed_forward(block, normed) * residual_scale
    return unembed(model, rms_norm(model, "output_norm", x), scale=1 / number("logit_scale", 1.0))


def _has_shared_expert(block: Scope) -> bool:
    """A dense Granite 4 has the setting too, for what is then its only feed-forward layer."""
    if "ffn_gate_inp.weight" not in block or not (size := block.count(SHARED_SIZE, 0, least=0)):
        return False
    if "ffn_up_shexp.weight" not in block:
        raise ModelFileError(f"its setting {SHARED_SIZE} is {size}, but {block.prefix[:-1]} has no shared expert")
    return True


_FACTORS = "embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"
CONFIG = COMMON_CONFIG | dict.fromkeys(_FACTORS, 1.0)

GRANITE = Architecture(
    "granite",
    forward,
    {"granite": CONFIG},
    fixed_in_gguf=FIXED_IN_GGUF | {USES_ROPE: (True,)},
    gguf_order=pairs_side_by_side,
)
GRANITE_MOE = Architecture(
    "granitemoe",
    forward,
    {"granitemoe": CONFIG | EXPERTS_CONFIG},
    tensor_names={
        "block_sparse_moe.router.layer": "ffn_gate_inp",
        "block_sparse_moe.router": "ffn_gate_inp",
        "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps",
        "block_sparse_moe.experts.down_proj": "ffn_down_exps",
        "block_sparse_moe.input_linear": "ffn_gate_up_exps",
        "block_sparse_moe.output_linear": "ffn_down_exps",
    },
    gguf_order=pairs_side_by_side,
)
