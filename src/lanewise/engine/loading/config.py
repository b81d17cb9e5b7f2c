"""Translates a Hugging Face config.json to GGUF's settings, reading it as transformers does."""

from pathlib import Path
from typing import Any

from lanewise.engine.layers.scaling import yarn_magnitude
from lanewise.engine.loading.settings import Settings, refuse_other_values
from lanewise.engine.models import Architecture
from lanewise.files.errors import ModelFileError

_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "rope_local_base_freq": "rope.freq_base_swa",
    "sliding_window": "attention.sliding_window",
    "sliding_window_pattern": "attention.sliding_window_pattern",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "norm_topk_prob": "expert_weights_norm",
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "query_pre_attn_scalar": "attention.query_scalar",  # GGUF has no name for this, nor for Llama 3's two factors
}
_ROPE_KEYS = {
    "rope_theta": "rope.freq_base",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "low_freq_factor": "rope.scaling.low_freq_factor",
    "high_freq_factor": "rope.scaling.high_freq_factor",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
_UNSCALED = "default", "dynamic"  # the second starts only past max_position_embeddings, where a sequence ends
_ACTIVATIONS = {
    "silu": ("silu", "swish"),
    "gelu": ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python_tanh"),
    "gelu_erf": ("gelu", "gelu_python"),
    "relu2": ("relu2",),
}
_FIXED = {  # for any model_type
    "is_causal": (True,),
    "per_layer_config": ({},),
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
}
_PARTIAL = "partial_rotary_factor"
_SLIDES = {"sliding_attention": True, "full_attention": False}


def config_settings(
    architecture: Architecture, model_type: str, whole: dict[str, Any], path: Path
) -> tuple[dict[str, Any], bool]:
    """The settings, and whether the embeddings may serve as the output matrix."""
    try:
        return _translate(architecture, model_type, whole)
    except ModelFileError as error:
        raise ModelFileError(f"cannot run {path.parent}: {error}") from None
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise ModelFileError(f"{path} has a setting of the wrong type: {error}") from None


def _translate(architecture: Architecture, model_type: str, whole: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    config, defaults = whole.get("text_config") or whole, architecture.model_types[model_type]
    refuse_other_values(whole | config, {key: values for key, values in _FIXED.items() if key not in defaults})
    refuse_other_values(config, {architecture.activation_in_config: _ACTIVATIONS[architecture.activation]})
    if "num_experts" in config:
        config = {"num_local_experts": config["num_experts"]} | config
    read: dict[str, Any] = {name: config.get(name, default) for name, default in defaults.items()}
    refuse_other_values(config, architecture.fixed_in_config)

    settings = {key: read[name] for name, key in _KEYS.items() if name in read}
    if "sliding_window" in read and (kinds := read.get("layer_types")):
        settings["attention.sliding_window_pattern"] = [_SLIDES.get(kind, kind) for kind in kinds]
    read_rope = _two_ropes if "rope_local_base_freq" in read else _one_rope
    rope, rope_settings = read_rope(config, read)
    if _kind(rope) in architecture.own_rope_types:
        settings |= rope_settings | _base(rope)
    else:
        settings |= rope_settings | _rope(rope, read["max_position_embeddings"])
    settings |= architecture.settings_from_config(read | {"rope": rope})
    is_tied = bool(read.get("tie_word_embeddings") or whole.get("tie_word_embeddings"))
    return {key: value for key, value in settings.items() if value is not None}, is_tied


def _one_rope(config: dict[str, Any], read: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its parameters, and any settings besides theirs."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or read.get("rope_parameters") or {}
    if original := config.get("original_max_position_embeddings"):
        rope = rope | {"original_max_position_embeddings": original}
    rope, settings = {_PARTIAL: (config | read).get(_PARTIAL)} | rope, {}
    if _PARTIAL in read:
        share = Settings({_PARTIAL: rope.pop(_PARTIAL)}).number(_PARTIAL)
        count = Settings(read).count
        size = count("head_dim") if read["head_dim"] else count("hidden_size") // count("num_attention_heads")
        settings["rope.dimension_count"] = int(size * share)
    return rope, settings


def _two_ropes(config: dict[str, Any], read: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """One for the blocks that have a window, and one for the others."""
    both = config.get("rope_parameters") or read.get("rope_parameters") or {}
    local = both.get("sliding_attention") or {}
    refuse_other_values({"sliding_attention.rope_type": _kind(local)}, {"sliding_attention.rope_type": _UNSCALED})
    full = (both.get("full_attention") or {}) | (config.get("rope_scaling") or {})
    return full, {"rope.freq_base_swa": local["rope_theta"]} if "rope_theta" in local else {}


def _base(rope: dict[str, Any]) -> dict[str, Any]:
    return {"rope.freq_base": rope["rope_theta"]} if "rope_theta" in rope else {}


def _kind(rope: dict[str, Any]) -> Any:
    return rope.get("rope_type") or rope.get("type") or "default"


def _rope(rope: dict[str, Any], longest: int) -> dict[str, Any]:
    rope = {name: value for name, value in rope.items() if value is not None} | {"rope_type": _kind(rope)}
    given = Settings(rope)
    kind = given.choice("rope_type", *_UNSCALED, "linear", "yarn", "llama3")
    if kind != "default":
        given.choice(_PARTIAL, 1)
    if kind in _UNSCALED:
        return _base(rope)
    implied = longest / given.count("original_max_position_embeddings", longest) if kind == "yarn" else None
    rope["factor"] = factor = given.number("factor", implied)
    if kind == "yarn" and rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (yarn_magnitude(factor, given.number(name)) for name in ("mscale", "mscale_all_dim"))
        rope.setdefault("attention_factor", above / below)
    return {key: rope[name] for name, key in _ROPE_KEYS.items() if name in rope} | {"rope.scaling.type": kind}
