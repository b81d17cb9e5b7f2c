"""Tiny random models built by transformers: the reference for whole models, as folders and as GGUF files."""

import copy
import functools
import json
import re
import sys
import zlib
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import tiny_families
import tiny_hybrids
import tokenizers
import torch
import transformers
from recipes import BOS, CONTROLS, EOS, MERGES, TEMPLATE, TOKENS, recipe, rope

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "head_dim": 32}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.18, "residual_multiplier": 0.6, "logits_scaling": 2.5}
GEMMA = {
    "hidden_size": 96,
    "intermediate_size": 128,
    "head_dim": 32,
    "sliding_window": 20,
    "tie_word_embeddings": True,
    "rope_parameters": {"full_attention": rope("linear", 50000.0, factor=8.0), "sliding_attention": rope(base=500.0)},
}
QWEN35 = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "rope_parameters": rope(partial_rotary_factor=0.25, mrope_section=[2, 1, 1], mrope_interleaved=True),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
VARIANTS = {
    "llama": recipe("llama", hidden_size=128, intermediate_size=96, num_hidden_layers=3),
    "llama_tied": recipe("llama", hidden_size=96, tie_word_embeddings=True, attention_bias=True),  # heads of 24
    "llama_biased": recipe("llama", mlp_bias=True),
    "llama3_rope": recipe(
        "llama",
        head_dim=32,
        rope_parameters=rope(
            "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
        ),
    ),
    "linear_rope": recipe("llama", num_key_value_heads=4, rope_parameters=rope("linear", factor=4.0)),
    "mistral": recipe("mistral", sliding_window=20),
    "mixtral": recipe("mixtral", **EXPERTS),
    "qwen2": recipe("qwen2", rope_parameters=rope("yarn", factor=4.0, original_max_position_embeddings=128)),
    "qwen2_window": recipe(
        "qwen2", num_hidden_layers=3, use_sliding_window=True, sliding_window=20, max_window_layers=1
    ),
    "qwen3": recipe("qwen3", head_dim=32, num_key_value_heads=1),
    "qwen3moe": recipe("qwen3_moe", **QWEN_EXPERTS, norm_topk_prob=True),
    "qwen3moe_mixed": recipe(
        "qwen3_moe", **QWEN_EXPERTS, norm_topk_prob=False, num_hidden_layers=3, mlp_only_layers=[1]
    ),
    "qwen35": recipe("qwen3_5_text", **QWEN35),
    "qwen35moe": recipe("qwen3_5_moe_text", **QWEN35 | QWEN_EXPERTS, shared_expert_intermediate_size=64),
    "qwen35_uneven": recipe(
        "qwen3_5_text",
        **QWEN35 | {"linear_key_head_dim": 21, "linear_value_head_dim": 74, "linear_conv_kernel_dim": 3},
        layer_types=["full_attention", "linear_attention", "full_attention", "linear_attention"],
        attention_bias=True,
    ),
    "granite": recipe("granite", **GRANITE, tie_word_embeddings=True),
    "granitemoe": recipe("granitemoe", **GRANITE, **EXPERTS),
    # A GGUF file implies that every sixth layer is a full one.
    "gemma3": recipe(
        "gemma3_text", **GEMMA, num_hidden_layers=6, query_pre_attn_scalar=32, final_logit_softcapping=4.0
    ),
    "gemma3_scalar": recipe(
        "gemma3_text",
        **GEMMA,
        num_hidden_layers=3,
        query_pre_attn_scalar=56,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
    ),
    "wide": recipe("llama", hidden_size=256, intermediate_size=512),
}
# The converter drops the windows of Mistral and Qwen2, norm_topk_prob, and Gemma's query scale and layer types.
# It refuses a dense layer among mixtures, and llama.cpp takes DeltaNet's keys and values to have one size.
_NOT_IN_GGUF = "mistral", "qwen2_window", "qwen3moe_mixed", "gemma3_scalar", "qwen35_uneven"
IN_GGUF = [name for name in VARIANTS if name not in _NOT_IN_GGUF]
# The GGUF files of these come only from the real converter, in checks/converted_models.py.
VARIANTS |= tiny_families.VARIANTS | tiny_hybrids.VARIANTS

# Changes to a variant's GGUF settings, for the engine and for PyTorch alike. None removes one.
HARMLESS = [
    ("llama", {"attention.max_alibi_bias": 8.0, "logit_scale": 3.0, "expert_count": 0, "expert_group_count": 0}),
    ("llama", {"attention.causal": True, "nextn_predict_layers": 0, "rope.scaling.original_context_length": 0}),
    ("qwen2", {"rope.scaling.yarn_attn_factor": 0.878}),  # DeepSeek-R1-0528-Qwen3-8B
    ("qwen2", {"rope.scaling.yarn_log_multiplier": 0.1, "rope.scaling.yarn_ext_factor": 0.5}),
    ("qwen3moe", {"expert_shared_feed_forward_length": 0}),  # Qwen3-Coder
    ("granitemoe", {"expert_shared_feed_forward_length": 0, "rope.scaling.finetuned": False}),
    ("gemma3", {"mm.tokens_per_image": 256, "vision.block_count": 27, "attn_logit_softcapping": 1.0}),  # Google's QAT
]
UNSUPPORTED = [
    ("llama", {"attention.causal": False}),
    ("llama", {"nextn_predict_layers": 1}),
    ("mixtral", {"expert_group_count": 2}),
    ("granite", {"rope.scaling.finetuned": False}),
    ("granitemoe", {"expert_shared_feed_forward_length": 64}),
    ("qwen3", {"rope.dimension_count": 8}),
    ("gemma3", {"rope.dimension_count_swa": 8}),
]
_EPSILON = "attention.layer_norm_rms_epsilon"
_UNSTATED = dict.fromkeys(
    (_EPSILON, "rope.freq_base", "rope.freq_base_swa", "rope.scaling.type", "rope.scaling.factor")
)
OLLAMA_GEMMAS = [  # each as llama.cpp's converter has it, and as Ollama's does
    (
        {_EPSILON: 1e-6, "rope.scaling.factor": 1.0},
        _UNSTATED | {"rope.global.freq_base": 50000.0, "rope.local.freq_base": 500.0},
    ),
    ({_EPSILON: 1e-6, "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4}, _UNSTATED | {"context_length": 131_072}),
]
VISION_TOWER = {
    "v.patch_embedding.weight": np.zeros((8, 3, 2, 2), np.float16),
    "v.blk.0.attn_q.weight": np.zeros((8, 8), np.float32),
    "mm.mm_input_projection.weight": np.zeros((8, 96), np.float32),
}

ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
ARCHITECTURES |= {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"}
LLAMA_LIKE = ("llama", "granite", "granitemoe")
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
    "gate": "ffn_gate_inp",
    "router": "ffn_gate_inp",
}
GEMMA_NAMES = NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
QWEN35_NAMES = NAMES | {"post_attention_layernorm": "post_attention_norm"}
OWN_NAMES = {"gemma3": GEMMA_NAMES, "qwen35": QWEN35_NAMES, "qwen35moe": QWEN35_NAMES}
DELTA_NAMES = {
    "in_proj_qkv.weight": "attn_qkv.weight",
    "in_proj_z.weight": "attn_gate.weight",
    "in_proj_b.weight": "ssm_beta.weight",
    "in_proj_a.weight": "ssm_alpha.weight",
    "conv1d.weight": "ssm_conv1d.weight",
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "norm.weight": "ssm_norm.weight",
    "out_proj.weight": "ssm_out.weight",
}


def adds_one(config, key):
    """Whether the model adds 1 to this weight itself."""
    is_centred = config.model_type.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next"))
    return is_centred and key.endswith("norm.weight") and "linear_attn" not in key


@functools.cache
def reference(name):
    """The float32 model. It is shared, so copy it before changing it."""
    config = transformers.AutoConfig.for_model(**copy.deepcopy(VARIANTS[name]))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    learnt = [(key, buffer) for key, buffer in model.named_buffers() if key.endswith(("bias", "layer_scalar"))]
    for key, parameter in [*model.requires_grad_(False).named_parameters(), *learnt]:
        # Seeded by name, so that weights depend on neither torch's generator nor the order of the modules.
        noise = np.random.default_rng(zlib.crc32(f"{name} {key}".encode())).standard_normal(parameter.shape)
        if config.model_type.startswith("gemma4") and key.endswith("q_norm.weight"):
            values = 0.1 * noise + 0.4  # its scores are not scaled down
        elif re.search(r"(norm(_\d)?\.weight|scale|scalar)$", key):
            values = 0.25 * noise + (0 if adds_one(config, key) else 1)
        elif key.endswith("sinks"):
            values = 2 * noise + 2
        elif config.model_type == "gpt_oss" and key.endswith("gate_up_proj"):
            values = 0.5 * noise  # so that some pass the limit
        elif key.endswith("A_log"):
            values = 1.5 * noise - 3  # so that some heads remember for hundreds of tokens
        elif key.endswith("bias"):
            values = 0.3 * noise
        else:
            # Scores with a spread of about 2 make attention selective, but not so sharp that rounding shows.
            gain = 1.3 if key.endswith(("q_proj.weight", "k_proj.weight")) else 2 if "embed_tokens" in key else 1
            values = gain * noise / np.sqrt(parameter.shape[-1])
        parameter.copy_(torch.from_numpy(values))
    return model.eval()


def save_folder(name, folder, dtype=torch.float32, **save_options):
    """Saves the model and its tokenizer as the hub would hold them."""
    folder = Path(folder)
    copy.deepcopy(reference(name)).to(dtype).save_pretrained(folder, **save_options)
    vocabulary = {token: i for i, token in enumerate(TOKENS) if token not in CONTROLS}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, MERGES))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": TOKENS[BOS],
        "eos_token": TOKENS[EOS],
        "add_bos_token": False,
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    return folder


def save_adapter(name, folder, **settings):
    """Saves a random adapter with PEFT. Returns the model that has it."""
    import peft

    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(copy.deepcopy(reference(name)), config).requires_grad_(False)
    for key, parameter in model.named_parameters():
        if "lora_" in key:
            noise = np.random.default_rng(zlib.crc32(key.encode())).standard_normal(parameter.shape)
            parameter.copy_(torch.from_numpy(0.4 * noise / np.sqrt(parameter.shape[-1])))
    model.save_pretrained(folder, save_embedding_layers="lm_head" in config.target_modules)
    return model.eval()


def gguf_parts(name):
    """The architecture, metadata and tensors that llama.cpp's converter writes, less its `general.*` keys."""
    model = reference(name)
    config = model.config.to_dict()
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    metadata = {f"{architecture}.{key}": value for key, value in _settings(architecture, config).items()} | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": list(TOKENS),
        "tokenizer.ggml.token_type": [int(gguf.TokenType["CONTROL" if t in CONTROLS else "NORMAL"]) for t in TOKENS],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in MERGES],
        "tokenizer.ggml.bos_token_id": BOS,
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": TEMPLATE,
    }
    return architecture, metadata, {key: values.copy() for key, values in _tensors(architecture, model)}


def _settings(architecture, config):
    settings = {key: config[source] for source, key in KEYS.items() if source in config}
    settings["attention.key_length"] = settings["attention.value_length"] = config.get("head_dim")
    if architecture in LLAMA_LIKE:
        settings["vocab_size"] = config["vocab_size"]
        head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        settings["rope.dimension_count"] = head_size
    rotation = config["rope_parameters"]
    if architecture == "gemma3":
        settings["attention.sliding_window"] = config["sliding_window"]
        settings["rope.freq_base_swa"] = rotation["sliding_attention"]["rope_theta"]
        rotation = rotation["full_attention"]
    if "linear_value_head_dim" in config:
        settings["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        settings["attention.recurrent_layers"] = [kind == "linear_attention" for kind in config["layer_types"]]
        settings["full_attention_interval"] = 4
        settings["rope.dimension_count"] = int(config["head_dim"] * rotation["partial_rotary_factor"])
        settings["rope.dimension_sections"] = [*rotation["mrope_section"], 0]
    settings["rope.freq_base"] = rotation["rope_theta"]
    if rotation["rope_type"] in ("linear", "yarn"):
        settings["rope.scaling.type"] = rotation["rope_type"]
        settings["rope.scaling.factor"] = rotation["factor"]
        settings["rope.scaling.original_context_length"] = rotation.get("original_max_position_embeddings")
    return {key: value for key, value in settings.items() if value is not None}


def _tensors(architecture, model):
    config = model.config
    if config.rope_parameters.get("rope_type") == "llama3":
        # Stored as what each unscaled frequency is divided by.
        scaled = model.model.rotary_emb.inv_freq.numpy()
        unscaled = config.rope_parameters["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled))
        yield "rope_freqs.weight", (unscaled / scaled).astype(np.float32)
    for key, parameter in model.named_parameters():  # which lists a tied matrix once
        values, path = parameter.numpy(), key.split(".")
        block = f"blk.{path[2]}." if path[1] == "layers" else ""
        module, kind = path[-2:]
        if part := key.partition("linear_attn.")[2]:
            yield block + DELTA_NAMES[part], _delta_tensor(config, part, values)
            continue
        if module == "shared_expert_gate":
            yield f"{block}ffn_gate_inp_shexp.weight", values[0]
            continue
        if "shared_expert" in path:
            yield f"{block}{NAMES[module]}_shexp.weight", values
            continue
        if module == "experts":
            roles = kind.removesuffix("_proj").split("_")  # gate and up share a tensor
            for role, part in zip(roles, np.split(values, len(roles), axis=1), strict=True):
                yield f"{block}ffn_{role}_exps.weight", part
            continue
        if architecture in LLAMA_LIKE and module in ("q_proj", "k_proj"):
            # These rotate neighbours in a GGUF file, where transformers pairs the halves of a head.
            heads = config.num_attention_heads if module == "q_proj" else config.num_key_value_heads
            values = values[np.arange(len(values)).reshape(heads, 2, -1).transpose(0, 2, 1).ravel()]
        if adds_one(config, key):
            values = values + 1
        yield f"{block}{OWN_NAMES.get(architecture, NAMES)[module]}.{kind}", values


def _delta_tensor(config, part, values):
    """In a GGUF file the value heads take the key heads in turn, where transformers has them in groups."""
    if part == "norm.weight":
        return values
    if part == "A_log":
        values = -np.exp(values, dtype=np.float64).astype(np.float32)  # NumPy's float32 bits vary by CPU
    elif part == "conv1d.weight":
        values = values[:, 0]
    axis, keys, heads = int(part == "out_proj.weight"), config.linear_num_key_heads, config.linear_num_value_heads
    order = np.arange(values.shape[axis])
    of_values = order[-heads * config.linear_value_head_dim :]
    of_values[:] = of_values.reshape(keys, heads // keys, -1).transpose(1, 0, 2).flatten()
    return values.take(order, axis)


def write_gguf(path, architecture, metadata, tensors, formats=None, **writer_options):
    """Writes the parts, and returns the path of the file or of its first shard.

    A tensor is a float32 array, or a pair of raw bytes (the last axis holding a row) and a format's name.
    `formats` takes a matrix's name to a format, or to None for float32. Vectors and convolutions stay float32.
    """
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    for key, value in metadata.items():
        # llama.cpp insists on unsigned counts, and the package would write them signed.
        unsigned = type(value) is int and value >= 0
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=gguf.GGMLQuantizationType[tensor[1]])
        elif formats and tensor.ndim > 1 and "conv1d" not in name and (format_name := formats(name)):
            kind = gguf.GGMLQuantizationType[format_name]
            writer.add_tensor(name, gguf.quantize(tensor, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, tensor)
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return writer.format_shard_names(Path(path))[0]


if __name__ == "__main__":  # writes the variants that are named after a folder
    transformers.logging.disable_progress_bar()
    for variant in sys.argv[2:]:
        if variant in IN_GGUF:
            write_gguf(Path(sys.argv[1], f"{variant}.gguf"), *gguf_parts(variant), formats=lambda _: "Q8_0")
        elif variant in VARIANTS:
            save_folder(variant, Path(sys.argv[1], variant))
        else:
            import tiny_encoders

            tiny_encoders.save_folder(variant, sys.argv[1])
