"""Recipes for tiny models of the families that have only attention, each with the real one's kind of settings."""

from recipes import TOKENS, recipe, rope

_GEMMA = {"head_dim": 32, "sliding_window": 20, "tie_word_embeddings": True, "final_logit_softcapping": 4.0}
_GEMMA4 = _GEMMA | {
    "head_dim": 16,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": len(TOKENS),
    "rope_parameters": {
        "full_attention": rope("proportional", 50000.0, partial_rotary_factor=0.25),
        "sliding_attention": rope(base=500.0),
    },
}
_WINDOWS = ["sliding_attention", "full_attention"]
_YARN = rope("yarn", factor=4.0, original_max_position_embeddings=128)
_LONGROPE = {"short_factor": [1.0, 1.1, 1.3, 1.5, 2.0, 2.5], "long_factor": [1.0, 2.0, 4.0, 8.0, 12.0, 16.0]}
_LATENT = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-6,  # llama.cpp gives this to the latents' norms too
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
    "moe_intermediate_size": 32,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "first_k_dense_replace": 1,
}

VARIANTS = {
    "gemma2": recipe(
        "gemma2", **_GEMMA, query_pre_attn_scalar=32, attn_logit_softcapping=3.0, rope_parameters=rope(base=1e4)
    ),
    "gemma4": recipe(
        "gemma4_text",
        **_GEMMA4,
        num_hidden_layers=4,
        layer_types=_WINDOWS * 2,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=32,
    ),
    "gemma4moe": recipe(
        "gemma4_text",
        **_GEMMA4,
        layer_types=_WINDOWS,
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        enable_moe_block=True,
        num_experts=6,
        top_k_experts=2,
        moe_intermediate_size=32,
    ),
    "gemma4_unified": recipe("gemma4_unified_text", **_GEMMA4, layer_types=_WINDOWS, attention_k_eq_v=True),
    "gpt_oss": recipe(
        "gpt_oss",
        head_dim=32,
        sliding_window=20,
        num_local_experts=6,
        num_experts_per_tok=2,
        rope_parameters=_YARN | {"truncate": False},
    ),
    "phi3": recipe("phi3", sliding_window=20, original_max_position_embeddings=512),
    "phi3_long": recipe(
        "phi3",
        original_max_position_embeddings=256,
        max_position_embeddings=1024,
        rope_parameters=rope("longrope", partial_rotary_factor=0.75, **_LONGROPE),
    ),
    "ministral": recipe("ministral", head_dim=16, sliding_window=20, layer_types=_WINDOWS),
    "ministral3": recipe(
        "ministral3",
        head_dim=32,
        rope_parameters=rope(
            "yarn",
            factor=16.0,
            original_max_position_embeddings=32,
            mscale=1,
            mscale_all_dim=1,
            llama_4_scaling_beta=0.1,
        ),
    ),
    "smollm3": recipe("smollm3", num_hidden_layers=4),
    "deepseek_v2": recipe(
        "deepseek_v2",
        **_LATENT | {"q_lora_rank": None},
        rope_parameters=_YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    ),
    "deepseek_v2_groups": recipe(
        "deepseek_v2", **_LATENT, topk_method="group_limited_greedy", n_group=4, topk_group=2, routed_scaling_factor=4.0
    ),
    "deepseek_v3": recipe(
        "deepseek_v3",
        **_LATENT | {"n_routed_experts": 16},
        n_group=4,
        topk_group=2,
        scoring_func="sigmoid",
        rope_parameters=_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    ),
    "glm4_moe_lite": recipe("glm4_moe_lite", **_LATENT, scoring_func="sigmoid"),
}
