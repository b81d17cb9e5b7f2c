"""Nemotron-H, dense or with experts. A block has one layer: Mamba-2, attention with no positions, or feed-forward."""

from dataclasses import replace

from lanewise.engine.layers import (
    NO_ROPE,
    Rows,
    Scope,
    attention,
    embed,
    linear,
    mixture,
    mlp,
    rms_norm,
    shared_expert,
    unembed,
)
from lanewise.engine.layers.feed_forward import SIGMOID
from lanewise.engine.layers.mamba import mamba
from lanewise.engine.loading.settings import Settings
from lanewise.engine.models.architecture import Architecture, Values, pairs_side_by_side
from lanewise.engine.models.hybrids.common import (
    ATTENTION,
    KEY_HEADS,
    MAMBA,
    NO_LIMIT,
    attends,
    block_kinds,
    key_heads,
    mamba_names,
)

_ACTIVATION = "relu2"
_KINDS = {"M": MAMBA, "E": "moe", "*": ATTENTION, "-": "mlp"}  # by their letters in an older config's pattern


def forward(model: Scope) -> Rows:
    x = embed(model)
    for block in model.blocks():
        model.hidden_states.append(x)
        normed = rms_norm(block, "attn_norm", x)
        if not block.count("feed_forward_length", least=0):
            x += attention(block, normed, rope=NO_ROPE, window=0) if attends(block) else mamba(block, normed)
        elif "ffn_gate_inp.weight" in block:
            x += shared_expert(block, normed, _ACTIVATION)
            x += _experts(block, normed)
        else:
            x += mlp(block, normed, _ACTIVATION)
    return unembed(model, rms_norm(model, "output_norm", x))


def _experts(block: Scope, x: Rows) -> Rows:
    """They may work on a narrower projection of the rows."""
    if not (size := block.settings.count("moe_latent_size", 0, least=0)):
        return mixture(block, x, _ACTIVATION)
    latent = linear(block, x, {"ffn_latent_down": size})
    return linear(block, mixture(block, latent, _ACTIVATION, routed_by=x), {"ffn_latent_up": x.size})


def _settings_from_gguf(_: Values) -> Values:
    return {"expert_gating_func": SIGMOID}


def _settings_from_config(config: Values) -> Values:
    count = Settings(config).count
    listed = config["layers_block_type"] or config["layer_types"]
    from_pattern = [_KINDS.get(letter, letter) for letter in config["hybrid_override_pattern"] or "ME*-"]
    name = "layers_block_type" if listed else "hybrid_override_pattern"
    kinds = block_kinds(name, listed or from_pattern, _KINDS.values())
    widths = {"mlp": "intermediate_size", "moe": "moe_intermediate_size"}
    return {
        "block_count": len(kinds),
        KEY_HEADS: key_heads(config, kinds),
        "feed_forward_length": [count(widths[kind]) if kind in widths else 0 for kind in kinds],
        "attention.layer_norm_rms_epsilon": config["layer_norm_epsilon"],
        "ssm.conv_kernel": config["mamba_d_conv"] or config["conv_kernel"],
        "ssm.state_size": config["ssm_state_size"],
        "ssm.group_count": config["mamba_n_groups"] or config["n_groups"],
        "ssm.time_step_rank": config["mamba_num_heads"],
        "ssm.inner_size": count("mamba_num_heads") * count("mamba_head_dim"),
        "expert_count": config["n_routed_experts"],
        "expert_shared_feed_forward_length": config["moe_shared_expert_intermediate_size"],
        "expert_gating_func": SIGMOID,
        "expert_weights_scale": config["routed_scaling_factor"],
        "expert_group_count": config["n_group"],
        "expert_group_used_count": config["topk_group"],
        "moe_latent_size": config["moe_latent_size"],
    }


_CONFIG: Values = {
    "hidden_size": 4096,
    "intermediate_size": 21_504,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "layer_norm_epsilon": 1e-5,
    "tie_word_embeddings": False,
    "layers_block_type": None,
    "ssm_state_size": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "conv_kernel": 4,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
    "moe_latent_size": None,
    "routed_scaling_factor": 1.0,
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
    **dict.fromkeys(("layer_types", "hybrid_override_pattern", "mamba_d_conv", "mamba_n_groups")),  # other spellings
}

NEMOTRON_H = Architecture(
    "nemotron_h",
    forward,
    {"nemotron_h": _CONFIG},
    fixed_in_gguf={"attention.causal": (True,)},
    fixed_in_config={"time_step_limit": NO_LIMIT, "mamba_dt_limit": NO_LIMIT, "mamba_hidden_act": ("silu", "swish")},
    tensor_names={
        "embeddings": "token_embd",
        "embedding": "token_embd",
        "norm_f": "output_norm",
        "norm": "attn_norm",
        **mamba_names("mixer"),
        **{f"mixer.{part}_proj": f"attn_{part}" for part in "qkv"},
        "mixer.o_proj": "attn_output",
        **{f"mixer.{part}_proj": f"ffn_{part}" for part in ("up", "down")},
        **{f"mixer.experts.{part}_proj": f"ffn_{part}_exps" for part in ("up", "down")},
        **{f"mixer.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("up", "down")},
        "mixer.gate": "ffn_gate_inp",
        "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
        "mixer.fc1_latent_proj": "ffn_latent_down",
        "mixer.fc2_latent_proj": "ffn_latent_up",
    },
    settings_from_gguf=_settings_from_gguf,
    settings_from_config=_settings_from_config,
    gguf_order=pairs_side_by_side,
    activation=_ACTIVATION,
    activation_in_config="mlp_hidden_act",
)
NEMOTRON_H_MOE = replace(NEMOTRON_H, name="nemotron_h_moe", model_types={})
