"""Llama 2 and 3, Mistral, Ministral 8B, Mixtral and SmolLM."""

from lanewise.engine.layers import Rows, Scope, attention, embed, feed_forward, rms_norm, unembed
from lanewise.engine.models.architecture import COMMON_CONFIG, EXPERTS_CONFIG, Architecture, pairs_side_by_side


def forward(model: Scope) -> Rows:
    x = embed(model)
    for block in model.blocks():
        model.hidden_states.append(x)
        x += attention(block, rms_norm(block, "attn_norm", x), interleaved=model.is_gguf)
        x += feed_forward(block, rms_norm(block, "ffn_norm", x))
    return unembed(model, rms_norm(model, "output_norm", x))


MISTRAL_CONFIG = COMMON_CONFIG | {
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}

LLAMA = Architecture(
    "llama",
    forward,
    model_types={
        "llama": COMMON_CONFIG,
        **dict.fromkeys(("mistral", "ministral"), MISTRAL_CONFIG | {"sliding_window": 4096, "layer_types": None}),
        "mixtral": MISTRAL_CONFIG | EXPERTS_CONFIG | {"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
    },
    gguf_order=pairs_side_by_side,
)
