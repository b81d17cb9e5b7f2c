"""LFM2, dense or with experts. Most blocks have a gated short convolution, and the others attention."""

from dataclasses import replace

from lanewise.engine.layers import Rows, Scope, attention, embed, feed_forward, head_norms, rms_norm, unembed
from lanewise.engine.layers.feed_forward import SIGMOID
from lanewise.engine.layers.short_convolution import short_convolution
from lanewise.engine.loading.settings import Settings
from lanewise.engine.models.architecture import Architecture, Values
from lanewise.engine.models.hybrids.common import ATTENTION, KEY_HEADS, attends, block_count, block_kinds, key_heads

_CONVOLUTION = "conv"
_OUTPUT_NORM = "token_embd_norm"  # it is the last norm, whatever its name


def forward(model: Scope) -> Rows:
    x = embed(model)
    for block in model.blocks():
        model.hidden_states.append(x)
        normed = rms_norm(block, "attn_norm", x)
        x += attention(block, normed, norms=head_norms(block)) if attends(block) else short_convolution(block, normed)
        x += feed_forward(block, rms_norm(block, "ffn_norm", x))
    return unembed(model, rms_norm(model, _OUTPUT_NORM, x))


def _common_settings(config: Values) -> Values:
    blocks, kinds, attending = block_count(config), config["layer_types"], config.get("full_attn_idxs")
    if kinds is None:
        kinds = [ATTENTION if attending is None or index in attending else _CONVOLUTION for index in range(blocks)]
    return {
        KEY_HEADS: key_heads(config, block_kinds("layer_types", kinds, (ATTENTION, _CONVOLUTION), blocks)),
        "attention.layer_norm_rms_epsilon": config["norm_eps"],
        "shortconv.l_cache": config["conv_L_cache"],
    }


def _dense_settings(config: Values) -> Values:
    """The config's width is that of a layer with no gate and as many weights."""
    settings = Settings(config)
    width = settings.count("intermediate_size" if config["block_ff_dim"] is None else "block_ff_dim")
    if config["block_auto_adjust_ff_dim"]:
        width = 2 * width // 3
        if config["block_ffn_dim_multiplier"] is not None:
            width = int(settings.number("block_ffn_dim_multiplier") * width)
            width += -width % settings.count("block_multiple_of")
    return _common_settings(config) | {"feed_forward_length": width}


def _mixture_settings(config: Values) -> Values:
    routing = {"expert_gating_func": SIGMOID, "expert_weights_scale": config["routed_scaling_factor"]}
    return _common_settings(config) | routing


_CONFIG: Values = {
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": None,
    "max_position_embeddings": 128_000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "layer_types": None,
}
_DENSE_CONFIG = _CONFIG | {
    "hidden_size": 2560,
    "intermediate_size": 12_288,
    "block_ff_dim": None,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
    "full_attn_idxs": None,
}
_MOE_CONFIG = _CONFIG | {
    "hidden_size": 2048,
    "intermediate_size": 7168,
    "moe_intermediate_size": 1792,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}
_PARTS = {"w1": "gate", "w2": "down", "w3": "up"}

LFM2 = Architecture(
    "lfm2",
    forward,
    {"lfm2": _DENSE_CONFIG},
    tensor_names={
        "embedding_norm": _OUTPUT_NORM,
        "operator_norm": "attn_norm",
        "ffn_norm": "ffn_norm",
        "self_attn.out_proj": "attn_output",
        **{f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in "qk"},
        **{f"conv.{part}": f"shortconv.{part}" for part in ("in_proj", "conv", "out_proj")},
        **{f"feed_forward.{name}": f"ffn_{part}" for name, part in _PARTS.items()},
        **{f"feed_forward.experts.{name}": f"ffn_{part}_exps" for name, part in _PARTS.items()},
        **{f"feed_forward.experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate_up", "down")},
        "feed_forward.gate": "ffn_gate_inp",
        "feed_forward.expert_bias": "exp_probs_b.bias",
    },
    settings_from_config=_dense_settings,
)
LFM2_MOE = replace(
    LFM2,
    name="lfm2moe",
    model_types={"lfm2_moe": _MOE_CONFIG},
    settings_from_config=_mixture_settings,
)
