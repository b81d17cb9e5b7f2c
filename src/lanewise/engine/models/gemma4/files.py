"""Gemma 4's settings and tensors, as its files have them."""

from math import sqrt

import numpy as np

from lanewise.engine.layers.scope import MAX_BLOCKS
from lanewise.engine.loading.filling import PLAIN_FLOATS, as_floats
from lanewise.engine.loading.settings import Settings
from lanewise.engine.models.architecture import Tensors, Values
from lanewise.engine.models.gemma3 import GEMMA3
from lanewise.engine.models.gemma4.forward import PER_BLOCK, SHARING_BLOCKS, TURNING
from lanewise.files.errors import ModelFileError

CONFIG = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": None,
    "num_global_key_value_heads": None,
    "per_layer_config": None,
    "max_position_embeddings": 131_072,
    "final_logit_softcapping": None,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    "sliding_window": 512,
    "layer_types": None,
    "hidden_size_per_layer_input": 256,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "num_experts": None,
    "top_k_experts": None,
    "moe_intermediate_size": None,
    "tie_word_embeddings": True,
}
UNIFIED_CONFIG = CONFIG | {
    "hidden_size_per_layer_input": None,
    "sliding_window": 1024,
    "max_position_embeddings": 262_144,
}
TENSOR_NAMES = GEMMA3.tensor_names | {
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm_{side}": f"post_ffw_norm_{side}" for side in "12"},
    **{f"experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "gate_up", "down")},
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}


def settings_from_config(config: Values) -> Values:
    count, rope = Settings(config).count, config["rope"]
    blocks, sharing = count("num_hidden_layers", most=MAX_BLOCKS), count("num_kv_shared_layers", least=0)
    kinds = config["layer_types"] or ["sliding_attention" if (i + 1) % 6 else "" for i in range(blocks)]
    slides = [kind == "sliding_attention" for kind in kinds[:-1]] + [False]  # transformers insists on the last
    full = config | _for_full_blocks(config, slides)
    widening = 2 if config["use_double_wide_mlp"] else 1
    widths = [count("intermediate_size") * (widening if i >= blocks - sharing else 1) for i in range(blocks)]
    settings = {
        "attention.sliding_window_pattern": slides,
        "attention.key_length": full["head_dim"],
        "attention.key_length_swa": config["head_dim"],
        "attention.head_count_kv": [(config if each else full)["num_key_value_heads"] for each in slides],
        "feed_forward_length": widths,
        "expert_used_count": config["top_k_experts"],
        SHARING_BLOCKS: sharing,
        PER_BLOCK: config["hidden_size_per_layer_input"],
    }
    if rope.get("rope_type") == "proportional":
        settings |= {TURNING: rope.get("partial_rotary_factor"), "rope.scaling.factor": rope.get("factor")}
    return settings


def _for_full_blocks(config: Values, slides: list[bool]) -> Values:
    """The settings in which the blocks with no window differ."""
    if config["per_layer_config"] is None:
        keys = config["attention_k_eq_v"] and config["num_global_key_value_heads"]
        return {"head_dim": config["global_head_dim"] or 512} | ({"num_key_value_heads": keys} if keys else {})
    given = {int(index): own for index, own in config["per_layer_config"].items() if own}
    last: Values = given.get(len(slides) - 1, {})
    expected = {index: last for index, each in enumerate(slides) if last and not each}
    if given != expected or last.keys() - {"head_dim", "num_key_value_heads"}:
        raise ModelFileError("its per_layer_config must give all full_attention layers the same heads, and no more")
    return last


def rearrange(tensors: Tensors, settings: Settings) -> None:
    """Each block gets its own rows of the projection, and a router's scales become the norm that they are."""
    blocks, size = settings.count("block_count"), settings.count("embedding_length")
    if (name := "per_layer_model_proj.weight") in tensors and len(tensors[name].shape) == 2:
        whole = tensors.pop(name)
        for index in range(blocks):
            start, stop = (whole.shape[0] * each // blocks for each in (index, index + 1))
            tensors[f"blk.{index}.{name}"] = whole.rows(start, stop)
    for index in range(blocks):
        if (name := f"blk.{index}.ffn_gate_inp.scale") in tensors and tensors[name].format in PLAIN_FLOATS:
            scales = tensors.pop(name)
            weights = as_floats(scales.parts[0], scales.format) * np.float32(1 / sqrt(size))
            norm = scales._replace(format="F32", parts=[weights.view(np.uint8)])
            tensors[f"blk.{index}.ffn_gate_inp_norm.weight"] = norm
