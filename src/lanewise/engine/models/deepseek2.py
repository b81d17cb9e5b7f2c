"""DeepSeek V2 and V3, and GLM-4.7-Flash: latent attention, and experts beside shared ones."""

import re

from lanewise.engine.decimals import logarithm
from lanewise.engine.layers import Rows, Scope, embed, feed_forward, rms_norm, shared_expert, unembed
from lanewise.engine.layers.feed_forward import SIGMOID, SOFTMAX
from lanewise.engine.layers.latent import LatentSizes, latent_attention
from lanewise.engine.loading.settings import Settings
from lanewise.engine.models.architecture import Architecture, Tensors, Values
from lanewise.files.stored import Stored

_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"


def forward(model: Scope) -> Rows:
    count, number = model.settings.count, model.settings.number
    growth = 1 + number(_LOG_MULTIPLIER, 0.0) * logarithm(max(number("rope.scaling.factor", 1.0), 1))
    interleaved = model.settings.choice("rope.interleaved", True, False)
    x = embed(model)
    for block in model.blocks():
        model.hidden_states.append(x)
        x += latent_attention(block, rms_norm(block, "attn_norm", x), interleaved, sharpness=growth * growth)
        normed = rms_norm(block, "ffn_norm", x)
        if "ffn_up_shexp.weight" in block:
            size = block.count("expert_feed_forward_length") * count("expert_shared_count")
            x += shared_expert(block, normed, size=size)
        x += feed_forward(block, normed)
    return unembed(model, rms_norm(model, "output_norm", x))


def _rearrange(tensors: Tensors, settings: Settings) -> None:
    """Drops a folder's blocks for guessing further tokens, and cuts each head's keys from its values."""
    blocks = settings.count("block_count")
    for name, tensor in list(tensors.items()):
        if (block := re.match(r"model\.layers\.(\d{1,9})\.", tensor.name)) and int(block[1]) >= blocks:
            del tensors[name]
        elif name.endswith(".attn_kv_b.weight"):
            keys, values = _keys_and_values(tensors.pop(name), LatentSizes.of(settings))
            tensors.setdefault(name.replace("kv_b", "k_b"), keys)
            tensors.setdefault(name.replace("kv_b", "v_b"), values)


def _keys_and_values(both: Stored, sizes: LatentSizes) -> tuple[Stored, Stored]:
    rows = sizes.plain + sizes.value
    raw = both.require_shape(sizes.heads * rows, sizes.rank).parts[0].reshape(sizes.heads, rows, -1)
    stack = Stored.of(both.name, both.format, (sizes.heads, rows, sizes.rank), raw)
    return stack.rows(0, sizes.plain).transposed(), stack.rows(sizes.plain, rows)


def _settings_from_gguf(settings: Values) -> Values:
    """With a multiplier, YaRN's magnitude is all in the scores."""
    magnitude = {"rope.scaling.yarn_attn_factor": 1.0} if settings.get(_LOG_MULTIPLIER) else {}
    return magnitude | {"expert_weights_norm": False}


def _settings_from_config(config: Values) -> Values:
    count, is_v2 = Settings(config).count, "topk_method" in config
    has_groups = not is_v2 or Settings(config).choice("topk_method", "greedy", "group_limited_greedy") != "greedy"
    return {
        "attention.q_lora_rank": config["q_lora_rank"],
        "attention.kv_lora_rank": config["kv_lora_rank"],
        "attention.key_length_mla": count("qk_nope_head_dim") + count("qk_rope_head_dim"),
        "attention.value_length_mla": config["v_head_dim"],
        "rope.dimension_count": config["qk_rope_head_dim"],
        "rope.interleaved": config.get("rope_interleave"),
        _LOG_MULTIPLIER: 0.1 * (config["rope"].get("mscale_all_dim") or 0),
        "expert_count": config["n_routed_experts"],
        "expert_shared_count": config["n_shared_experts"],
        "expert_weights_scale": config["routed_scaling_factor"],
        "expert_weights_norm": bool(config.get("norm_topk_prob")),  # which transformers does not read for V2
        "expert_gating_func": SOFTMAX if is_v2 else SIGMOID,
        "expert_group_count": config["n_group"] if has_groups else None,
        "expert_group_used_count": config["topk_group"],
    }


_COMMON = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "n_routed_experts": 64,
    "n_shared_experts": 1,
    "tie_word_embeddings": False,
}
_V2 = _COMMON | {
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "moe_intermediate_size": 1407,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "n_shared_experts": 2,
    "num_experts_per_tok": None,
    "routed_scaling_factor": 1.0,
    "topk_method": "greedy",
    "n_group": None,
    "topk_group": None,
}
_V3 = _COMMON | {
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "rope_interleave": True,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
    "n_group": 8,
    "topk_group": 4,
}
_GLM = _V3 | {
    "hidden_size": 2048,
    "intermediate_size": 10_240,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 47,
    "num_attention_heads": 20,
    "max_position_embeddings": 202_752,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "rms_norm_eps": 1e-5,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.8,
    "n_group": 1,
    "topk_group": 1,
}

DEEPSEEK2 = Architecture(
    "deepseek2",
    forward,
    {"deepseek_v2": _V2, "deepseek_v3": _V3, "glm4_moe_lite": _GLM},
    fixed_in_gguf={"attention.causal": (True,), "attention.temperature_scale": (0,)},
    tensor_names={
        **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q_a", "q_b", "kv_b")},
        **{f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in ("q_a", "kv_a")},
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    },
    settings_from_gguf=_settings_from_gguf,
    settings_from_config=_settings_from_config,
    rearrange=_rearrange,
)
