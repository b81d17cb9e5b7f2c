"""A GGUF model's transformers config: what transformers reads from the file, and what it overlooks there."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import numpy as np
from transformers import AutoConfig, PreTrainedConfig
from transformers.integrations.gguf.gguf_config_mapping import GGUF_CONFIG_ARCHS

from lanewise.engine.layers.attention import SAME_AS_HEAD_SIZE, sliding_window
from lanewise.engine.layers.scaling import longest_context, yarn_magnitude
from lanewise.engine.loading.filling import as_floats
from lanewise.engine.loading.settings import Settings, refuse_other_values
from lanewise.engine.models import ARCHITECTURES
from lanewise.files.errors import ModelFileError
from lanewise.files.stored import Stored

LIKE_LLAMA = "llama", "granite", "granitemoe"  # transformers reads only the first, but has models for them all
_PLAIN_ATTENTION = *LIKE_LLAMA, "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "gemma3"
_OVERLOOKED = {
    "feed_forward_length": "n_inner",
    "context_length": "n_positions",
    "attention.key_length": "head_dim",
    "attention.scale": "attention_multiplier",
    "attention.layer_norm_epsilon": "norm_eps",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "expert_count": "num_local_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_used_count": "num_experts_per_tok",
    "expert_weights_norm": "norm_topk_prob",
    "final_logit_softcapping": "final_logit_softcapping",
    "logit_scale": "logits_scaling",
    "residual_scale": "residual_multiplier",
}
_GEMMA4 = {
    "attention.key_length_swa": "head_dim",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "final_logit_softcapping": "final_logit_softcapping",
}
_ROPE = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
_BLOCKS_IN_27B = {"gemma2": 46, "gemma3": 62}  # the one size whose scores are not scaled by the head's size


def read_config(metadata: Mapping[str, Any], settings: dict[str, Any], tensors: dict[str, Stored]) -> Any:
    """Takes out of `tensors` those that become settings."""
    architecture = metadata["general.architecture"]
    if "token_embd.weight" not in tensors:
        raise ModelFileError("it is not a language model: it lacks 'token_embd.weight'")
    if not architecture.startswith("t5"):  # whose encoder does look ahead
        refuse_other_values(settings, {"attention.causal": (True,)})
    if architecture.startswith("granite"):  # Granite 4 is another class in transformers
        refuse_other_values(settings, {"expert_shared_feed_forward_length": (0,)})
    values = _as_transformers_reads(
        "llama" if architecture in LIKE_LLAMA else architecture, settings, metadata, tensors
    )
    values["vocab_size"] = tensors["token_embd.weight"].shape[0]
    for name in "bos_token_id", "eos_token_id", "pad_token_id":
        token = values.get(name)  # a class's default is an id in some other vocabulary
        values[name] = None if isinstance(token, int) and not 0 <= token < values["vocab_size"] else token
    if architecture not in GGUF_CONFIG_ARCHS:
        _correct(values, architecture, settings, tensors)
    return AutoConfig.for_model(**values)


def _as_transformers_reads(
    architecture: str, settings: dict[str, Any], metadata: Mapping[str, Any], tensors: Mapping[str, Stored]
) -> dict[str, Any]:
    """From a stand-in for the file. Its reader takes seconds over a vocabulary, and sees only one shard."""
    keys = {f"{architecture}.{key}": value for key, value in settings.items() if value not in ("", [])}
    keys |= {key: value for key, value in metadata.items() if key.endswith("_token_id")}
    keys["tokenizer.ggml.tokens"] = ["a", "b"]
    if architecture.startswith("t5") and "general.name" in metadata:  # which tells UMT5 from T5
        keys["general.name"] = metadata["general.name"]
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        writer = gguf.GGUFWriter(Path(folder, "settings.gguf"), architecture)
        for key, value in keys.items():
            writer.add_key_value(key, value, _type(value))
        for name in tensors:
            writer.add_tensor(name, np.zeros(1, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        try:
            return PreTrainedConfig.get_config_dict(folder, gguf_file="settings.gguf")[0]
        except KeyError as error:
            raise ModelFileError(f"it lacks the setting {error}") from None
        except ValueError as error:
            raise ModelFileError(f"transformers cannot read it: {error}") from None


def _correct(values: dict[str, Any], architecture: str, settings: dict[str, Any], tensors: dict[str, Stored]) -> None:
    """Without these, transformers runs a model with its class's defaults, and so gives wrong results."""
    if architecture in _PLAIN_ATTENTION:
        values["attention_bias"] = "blk.0.attn_q.bias" in tensors
    if architecture in LIKE_LLAMA:
        values["model_type"] = "mixtral" if architecture == "llama" and settings.get("expert_count") else architecture
        values["mlp_bias"] = "blk.0.ffn_up.bias" in tensors
        if values["model_type"] == "llama" and settings.get("attention.sliding_window"):
            values["model_type"] = "mistral"
    if architecture == "gemma4":
        tensors.pop("rope_freqs.weight", None)  # it says what transformers' "proportional" rope does
        values |= {name: settings[key] for key, name in _GEMMA4.items() if key in settings}
        values["vocab_size_per_layer_input"] = values["vocab_size"]
        if isinstance(pattern := settings.get("attention.sliding_window_pattern"), list):
            values["layer_types"] = ["sliding_attention" if slides else "full_attention" for slides in pattern]
        if any(isinstance(values.get(name), list) for name in ("intermediate_size", "num_key_value_heads")):
            raise ModelFileError("its widths or head counts differ by layer, which transformers does not read")
        return
    if architecture.startswith("t5"):
        values["is_gated_act"] = gated = "enc.blk.0.ffn_gate.weight" in tensors
        values["feed_forward_proj"] = "gated-gelu" if gated else "relu"
        return
    defaults = AutoConfig.for_model(values["model_type"])
    for key, name in _OVERLOOKED.items():
        if key in settings and (hasattr(defaults, name) or name == "head_dim"):
            values[name] = settings[key]
    if values.get("sliding_window") == 0:
        values["sliding_window"] = None
    if architecture == "stablelm":
        values["use_parallel_residual"] = "blk.0.ffn_norm.weight" not in tensors
    if architecture == "falcon":
        values["new_decoder_architecture"] = "blk.0.attn_norm_2.weight" in tensors
        values["num_kv_heads"] = settings.get("attention.head_count_kv", 1)
    if architecture in _BLOCKS_IN_27B:
        is_27b = values["num_hidden_layers"] == _BLOCKS_IN_27B[architecture]
        width = values["hidden_size"] // values["num_attention_heads"]
        values["query_pre_attn_scalar"] = width if is_27b else values.get("head_dim", defaults.head_dim)
    if architecture in _PLAIN_ATTENTION:
        refuse_other_values(settings, dict.fromkeys(SAME_AS_HEAD_SIZE, (_head_size(values),)))
    if architecture == "gemma3":
        windows = (
            sliding_window(Settings(settings), i, ARCHITECTURES[architecture].window_period)
            for i in range(values["num_hidden_layers"])
        )
        values["layer_types"] = ["sliding_attention" if window else "full_attention" for window in windows]
        values["sliding_window"] = values.get("sliding_window") or defaults.sliding_window  # it must have one
    if getattr(defaults, "rope_parameters", None):
        rope = _rope(values, settings, tensors)
        if architecture == "gemma3":
            local = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", 1e4)}
            rope = {"full_attention": rope, "sliding_attention": local}
        values["rope_parameters"] = rope


def _head_size(values: dict[str, Any]) -> int:
    return int(values.get("head_dim") or values["hidden_size"] // values["num_attention_heads"])


def _rope(values: dict[str, Any], settings: dict[str, Any], tensors: dict[str, Stored]) -> dict[str, Any]:
    for name in "rope_theta", "rope_scaling":
        values.pop(name, None)
    rope = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base", 1e4)}
    size = _head_size(values)
    if (rotated := settings.get("rope.dimension_count", size)) != size or values["model_type"] == "stablelm":
        rope["partial_rotary_factor"] = values["partial_rotary_factor"] = rotated / size
    scaling = {name: settings[full] for key, name in _ROPE.items() if (full := f"rope.scaling.{key}") in settings}
    kind = settings.get("rope.scaling.type", "linear")
    factor = scaling.get("factor") or settings.get("rope.scale_linear") or 1.0
    magnitude = settings.get("rope.scaling.attn_factor", 1.0)
    if "rope_factors_long.weight" in tensors and "rope_factors_short.weight" in tensors:
        for length in "long", "short":
            factors = tensors.pop(f"rope_factors_{length}.weight")
            rope[f"{length}_factor"] = as_floats(factors.parts[0][0], factors.format).tolist()
        values["original_max_position_embeddings"] = original = scaling["original_max_position_embeddings"]
        factor = values["max_position_embeddings"] / original
        return rope | scaling | {"rope_type": "longrope", "factor": factor, "attention_factor": magnitude}
    if kind == "yarn":
        scaling["original_max_position_embeddings"] = (
            scaling.get("original_max_position_embeddings") or values["max_position_embeddings"]
        )
        values["max_position_embeddings"] = longest_context(Settings(settings))
        magnitude *= yarn_magnitude(factor)
        return rope | scaling | {"rope_type": kind, "factor": float(factor), "attention_factor": magnitude}
    refuse_other_values(settings, {"rope.scaling.type": ("none", "linear", "yarn"), "rope.scaling.attn_factor": (1,)})
    return rope if kind == "none" or factor == 1 else rope | {"rope_type": kind, "factor": float(factor)}


def _type(value: Any) -> gguf.GGUFValueType:
    return gguf.GGUFValueType.INT64 if type(value) is int else gguf.GGUFValueType.get_type(value)
