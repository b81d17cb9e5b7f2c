"""Recipes for tiny models with recurrent layers."""

from recipes import recipe, rope

ATTENTION, MAMBA = "full_attention", "linear_attention"
QWEN3_NEXT = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "rope_parameters": rope(partial_rotary_factor=0.25),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
LFM2 = {"num_hidden_layers": 4, "layer_types": ["conv", "conv", ATTENTION, "conv"], "norm_eps": 0.02}
LFM2_EXPERTS = {"num_dense_layers": 1, "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.18,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.5,
    "num_hidden_layers": 3,
    "layer_types": [MAMBA, ATTENTION, MAMBA],
    "position_embedding_type": "nope",
    "mamba_n_heads": 2,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
}
GRANITE_DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96}
GRANITE_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "shared_intermediate_size": 32}
NO_MAMBA = {"layer_types": [ATTENTION] * 3, "position_embedding_type": "rope"}
NEMOTRON = {
    "head_dim": 32,
    "layer_norm_epsilon": 0.02,
    "mamba_num_heads": 12,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 16,
    "chunk_size": 32,
}
NEMOTRON_EXPERTS = {
    "layers_block_type": [MAMBA, "moe", ATTENTION, "moe"],
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
}


def without(settings, *names):
    return {name: value for name, value in settings.items() if name not in names}


def lfm2(model_type, **settings):
    return without(recipe(model_type, **LFM2 | settings), "rms_norm_eps")


def nemotron(**settings):
    return without(recipe("nemotron_h", **NEMOTRON | settings), "rms_norm_eps", "rope_parameters", "num_hidden_layers")


VARIANTS = {
    "qwen3next": recipe("qwen3_next", **QWEN3_NEXT),
    "qwen3next_uneven": recipe(
        "qwen3_next", **QWEN3_NEXT | {"linear_key_head_dim": 21}, mlp_only_layers=[1], norm_topk_prob=False
    ),
    "lfm2": lfm2("lfm2", intermediate_size=160, block_multiple_of=32, tie_word_embeddings=True),  # 128 wide
    "lfm2_biased": lfm2("lfm2", conv_bias=True, conv_L_cache=4, block_auto_adjust_ff_dim=False),
    "lfm2moe": lfm2("lfm2_moe", **LFM2_EXPERTS, tie_word_embeddings=True),
    "lfm2moe_scaled": lfm2(
        "lfm2_moe", **LFM2_EXPERTS, use_expert_bias=False, norm_topk_prob=False, routed_scaling_factor=1.5
    ),
    "granite4": recipe("granitemoehybrid", **GRANITE | GRANITE_DENSE, tie_word_embeddings=True),
    "granite4moe": recipe("granitemoehybrid", **GRANITE | GRANITE_EXPERTS | {"mamba_n_heads": 4}, mamba_n_groups=2),
    "granite4_attention": recipe("granitemoehybrid", **GRANITE | GRANITE_DENSE | NO_MAMBA),
    "granite4moe_attention": recipe("granitemoehybrid", **GRANITE | GRANITE_EXPERTS | NO_MAMBA),
    "nemotron_h": nemotron(layers_block_type=[MAMBA, "mlp", MAMBA, ATTENTION, "mlp"]),
    "nemotron_h_moe": nemotron(**NEMOTRON_EXPERTS),
    "nemotron_h_latent": nemotron(**NEMOTRON_EXPERTS, moe_latent_size=32),
    "nemotron_h_mixed": nemotron(
        **NEMOTRON_EXPERTS
        | {"layers_block_type": [MAMBA, "moe", "mlp", ATTENTION], "mamba_head_dim": 37, "ssm_state_size": 21},
        n_group=4,
        topk_group=2,
        use_bias=True,
        mlp_bias=True,
        use_conv_bias=False,
    ),
}


def in_older_spelling(config):
    """A saved config of Granite 4 or Nemotron-H, as the published ones have it."""
    older = config | {"time_step_limit": [0.0, float("inf")]}
    if config["model_type"] == "granitemoehybrid":
        return older | {"layer_types": ["mamba" if kind == MAMBA else "attention" for kind in config["layer_types"]]}
    letters = {MAMBA: "M", ATTENTION: "*", "mlp": "-", "moe": "E"}
    pattern = "".join(letters[kind] for kind in older.pop("layers_block_type"))
    older |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
    return (
        older if "E" in pattern else without(older, "num_experts_per_tok", "n_routed_experts", "n_group", "topk_group")
    )
