"""Qwen 3.5's text model and Qwen3-Next. Most blocks have a Gated DeltaNet, and the others gated attention."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from lanewise.engine.layers import (
    Rows,
    Scope,
    attention,
    delta_net,
    embed,
    feed_forward,
    head_norms,
    partial_rope,
    rms_norm,
    shared_expert,
    unembed,
)
from lanewise.engine.layers.prediction import predict_further
from lanewise.engine.layers.recurrent import scan_sizes
from lanewise.engine.loading.settings import Settings
from lanewise.engine.models.architecture import COMMON_CONFIG, FIXED_IN_GGUF, Architecture, Order, Values, in_order

_RECURRENT = "attention.recurrent_layers"
_IS_RECURRENT = {"linear_attention": True, "full_attention": False}
_INTERVAL = 4
_norm = partial(rms_norm, plus_one=True)


def forward(model: Scope, tiled_in_gguf: bool = True) -> Rows:
    """The converter reorders Qwen 3.5's value heads, and not Qwen3-Next's."""
    recurrent = partial(delta_net, tiled=tiled_in_gguf and model.is_gguf)
    x = embedded = embed(model)
    for block in model.blocks():
        model.hidden_states.append(x)
        x = _block(recurrent if _is_recurrent(block) else _attention, block, x)
    logits = unembed(model, _norm(model, "output_norm", x))
    predict_further(model, embedded, logits, _norm, partial(_block, _attention))
    return logits


def _block(mixer: Callable[[Scope, Rows], Rows], block: Scope, x: Rows) -> Rows:
    x += mixer(block, _norm(block, "attn_norm", x))
    normed = _norm(block, "post_attention_norm", x)
    if "ffn_gate_inp.weight" in block:
        x += shared_expert(block, normed)
    return x + feed_forward(block, normed)


def _is_recurrent(block: Scope) -> bool:
    if _RECURRENT in block.settings:
        return block.count(_RECURRENT, least=0, most=1) == 1
    return (block.index + 1) % block.settings.count("full_attention_interval", _INTERVAL) != 0


def _attention(block: Scope, x: Rows) -> Rows:
    """An image's rows and columns have rotary sections of their own. Text has one position for them all."""
    return attention(block, x, norms=head_norms(block, plus_one=True), rope=partial_rope(block), window=0, gated=True)


def _value_heads_in_turn(settings: Settings, block: int, name: str, shape: tuple[int, ...]) -> Order | None:
    if not name.startswith(("attn_qkv", "attn_gate", "ssm_")):
        return None
    sizes, axis = scan_sizes(settings), int(name == "ssm_out")
    indices = np.arange(shape[axis])
    of_values = indices[-sizes.width :]  # which is all of them, but for the queries and keys
    if len(of_values) % sizes.heads:
        return None  # the model is about to be refused
    of_values[:] = of_values.reshape(sizes.groups, sizes.in_a_group, -1).transpose(1, 0, 2).flatten()
    return Order(indices, axis)


def _settings_from_config(config: Values) -> Values:
    count, kinds = Settings(config).count, config["layer_types"]
    return {
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.group_count": config["linear_num_key_heads"],
        "ssm.time_step_rank": config["linear_num_value_heads"],
        "ssm.inner_size": count("linear_num_value_heads") * count("linear_value_head_dim"),
        "full_attention_interval": config["full_attention_interval"],
        _RECURRENT: kinds and [_IS_RECURRENT.get(kind, kind) for kind in kinds],
    }


_CONFIG = COMMON_CONFIG | {
    "intermediate_size": 12_288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32_768,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "full_attention_interval": _INTERVAL,
    "layer_types": None,
}
_MOE_CONFIG = {name: default for name, default in _CONFIG.items() if name != "intermediate_size"} | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_NEXT_CONFIG = _MOE_CONFIG | {
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
}

QWEN35 = Architecture(
    "qwen35",
    forward,
    {"qwen3_5": _CONFIG, "qwen3_5_text": _CONFIG},
    fixed_in_gguf={key: values for key, values in FIXED_IN_GGUF.items() if key != "nextn_predict_layers"},
    tensor_names={
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_qkvz": "ssm_in",
        "linear_attn.in_proj_ba": "ssm_ba",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.A_log": "ssm_a.log",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    },
    settings_from_config=_settings_from_config,
    gguf_order=_value_heads_in_turn,
    predicts_further=True,
)
QWEN35_MOE = replace(
    QWEN35, name="qwen35moe", model_types=dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), _MOE_CONFIG)
)
QWEN3_NEXT = replace(
    QWEN35,
    name="qwen3next",
    forward=partial(forward, tiled_in_gguf=False),
    model_types={"qwen3_next": _NEXT_CONFIG},
    gguf_order=in_order,
)
