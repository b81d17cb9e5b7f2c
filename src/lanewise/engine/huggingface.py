"""Translates a Hugging Face folder's settings and tensor names to GGUF's."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from lanewise.engine.checkpoint import Checkpoint, split_gate_from_up
from lanewise.engine.models import ARCHITECTURES, Llama
from lanewise.files.errors import ModelFileError
from lanewise.files.json import read_json, read_small
from lanewise.files.safetensors import read_safetensors
from lanewise.files.sources import tokenizer_files
from lanewise.files.stored import Stored, without_repeats
from lanewise.text import tokenizer_from_folder

_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": False}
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
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "tie_word_embeddings": "tied",
}
_ROPE_KEYS = {  # any other becomes rope.scaling.KEY
    "rope_theta": "rope.freq_base",
    "rope_type": "rope.scaling.type",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
_ACTIVATIONS = {"silu": ("silu", "swish"), "gelu": ("gelu_pytorch_tanh", "gelu_new")}
_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "gate_up", "down")},
    "mlp.gate": "ffn_gate_inp",
    "block_sparse_moe.gate": "ffn_gate_inp",
    **{f"block_sparse_moe.experts.w{i}": f"ffn_{part}_exps" for i, part in enumerate(("gate", "down", "up"), 1)},
}
_TENSOR = re.compile(
    r"(?:(?:language_model|model)\.)*(?:layers\.(?P<block>\d+)\.)?"
    r"(?:(?P<group>.*experts\.)(?P<expert>\d{1,9})\.)?(?P<part>.*?)(?P<kind>\.weight|\.bias)?",
    re.DOTALL,
)
_NOT_FOR_TEXT = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*|.*\.rotary_emb\.inv_freq")


def read_folder(folder: Path) -> Checkpoint:
    path = folder / "config.json"
    config, known = read_json(path), {type: each for each in ARCHITECTURES.values() for type in each.model_types}
    if not isinstance(type := config.get("model_type"), str) or type not in known:
        raise ModelFileError(f"{path} has the model_type {type!r:.60}, and lanewise runs {', '.join(known)}")
    if config.get("quantization_config"):
        raise ModelFileError(f"{path} has a quantization_config: use the unquantised model, or a GGUF file of it")
    try:
        settings = _settings(known[type], _DEFAULTS | known[type].model_types[type] | config.get("text_config", config))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelFileError(f"{path} has a setting that is missing or of the wrong type: {error}") from None
    tensors = _tensors(read_safetensors(folder), _NAMES | known[type].tensor_names)
    tokenizer = partial(tokenizer_from_folder, folder) if (folder / "tokenizer.json").exists() else None
    files = {name: read_small(folder / name) for name in tokenizer_files(folder) if tokenizer}
    return Checkpoint(known[type], settings, tensors, False, tokenizer, files)


def _settings(architecture: type[Llama], config: dict[str, Any]) -> dict[str, Any]:
    settings = {key: config[name] for name, key in (_KEYS | architecture.config_keys).items() if name in config}
    activation = config.get("hidden_activation") or config.get("hidden_act") or _ACTIVATIONS[architecture.activation][0]
    if activation not in _ACTIVATIONS[architecture.activation]:
        settings[f"hidden_act={activation}"] = True  # which nothing reads, so it is refused by name
    if kinds := config.get("layer_types"):
        slides = {"sliding_attention": True, "full_attention": False}
        settings["attention.sliding_window_pattern"] = [slides.get(kind, kind) for kind in kinds]

    rope = {"partial_rotary_factor": config.get("partial_rotary_factor")}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    local = dict(rope.pop("sliding_attention", None) or {})
    rope |= rope.pop("full_attention", None) or {}
    if "rope_theta" in local:
        settings["rope.freq_base_swa"] = local.pop("rope_theta")
    settings |= {f"rope.sliding_attention.{key}": value for key, value in local.items() if value != "default"}
    for key, value in rope.items():
        if (key, value) != ("partial_rotary_factor", 1):
            settings[_ROPE_KEYS.get(key, f"rope.scaling.{key}")] = "none" if value == "default" else value
    return {key: v for key, v in (settings | architecture.settings_from_config(config)).items() if v is not None}


def _tensors(stored: Mapping[str, Stored], names: Mapping[str, str]) -> dict[str, Stored]:
    """A name with no translation is kept, to be refused as unused."""
    tensors: list[tuple[str, Stored]] = []
    experts: dict[str, list[tuple[int, Stored]]] = {}
    for name, tensor in stored.items():
        if _NOT_FOR_TEXT.fullmatch(name):
            continue
        match = _TENSOR.fullmatch(name)
        assert match
        if part := names.get((match["group"] or "") + match["part"]):
            name = (f"blk.{match['block']}." if match["block"] else "") + part + (match["kind"] or ".weight")
        if part and match["expert"]:
            experts.setdefault(name, []).append((int(match["expert"]), tensor))
        else:
            tensors += split_gate_from_up(name, tensor)
    return without_repeats(tensors + [(name, _stack(without_repeats(each))) for name, each in experts.items()])


def _stack(experts: Mapping[int, Stored]) -> Stored:
    first = experts[min(experts)]
    for index in range(len(experts)):
        if index not in experts or (experts[index].format, experts[index].shape) != (first.format, first.shape):
            raise ModelFileError(f"expert {index} is missing, or is not like {first.name!r}")
    return first._replace(shape=(len(experts), *first.shape), parts=[experts[i].parts[0] for i in range(len(experts))])
