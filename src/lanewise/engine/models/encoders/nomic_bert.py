"""Nomic BERT: BERT with rotary positions and a gated feed-forward layer."""

from lanewise.engine.layers import Rows, Scope, attention, embed, mlp
from lanewise.engine.layers.embedding import add_types
from lanewise.engine.layers.norm import layer_norm
from lanewise.engine.models.architecture import Architecture, Values
from lanewise.engine.models.encoders.bert import BOTH_WAYS, CONFIG, EMBEDDING_NAMES, both_ways, drop_spare_heads

# Nomic's own code has these names, and transformers has others. The first files have only these.
_OWN_KEYS = {
    "n_embd": "embedding_length",
    "n_inner": "feed_forward_length",
    "n_layer": "block_count",
    "n_head": "attention.head_count",
    "max_trained_positions": "context_length",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
    "rotary_emb_base": "rope.freq_base",
}
_OWN_FIXED = {
    "activation_function": ("swiglu",),
    "causal": (False,),
    "prenorm": (False,),
    "parallel_block": (False,),
    "use_rms_norm": (False,),
    "moe_every_n_layers": (0,),
    "rotary_emb_fraction": (1.0,),
    "rotary_emb_interleaved": (False,),
    "rotary_emb_scale_base": (None,),
}


def forward(model: Scope) -> Rows:
    x = layer_norm(model, "token_embd_norm", add_types(model, embed(model)))
    for block in model.blocks():
        model.hidden_states.append(x)
        x = layer_norm(block, "attn_output_norm", x + attention(block, x))
        x = layer_norm(block, "layer_output_norm", x + mlp(block, x))
    model.hidden_states.append(x)
    return x


def _settings(config: Values) -> Values:
    own = {key: config[name] for name, key in _OWN_KEYS.items() if config[name] is not None}
    return BOTH_WAYS | {"attention.layer_norm_epsilon": config["layer_norm_eps"]} | own


_CONFIG = CONFIG | {"max_position_embeddings": 2048, "rope_theta": 1000.0, "head_dim": None}

NOMIC_BERT = Architecture(
    "nomic-bert",
    forward,
    {"nomic_bert": _CONFIG | dict.fromkeys(_OWN_KEYS)},
    fixed_in_gguf={"attention.causal": (False,), "moe_every_n_layers": (0,)},
    fixed_in_config=_OWN_FIXED,
    tensor_names={
        **EMBEDDING_NAMES,
        "emb_ln": "token_embd_norm",
        "attn.Wqkv": "attn_qkv",
        "attn.out_proj": "attn_output",
        "mlp.fc11": "ffn_up",
        "mlp.fc12": "ffn_gate",
        "mlp.fc2": "ffn_down",
        "norm1": "attn_output_norm",
        "norm2": "layer_output_norm",
        "post_attention_layernorm": "attn_output_norm",
        "post_mlp_layernorm": "layer_output_norm",
        "pooler.dense": "cls",
    },
    settings_from_gguf=both_ways,
    settings_from_config=_settings,
    rearrange=drop_spare_heads,
)
