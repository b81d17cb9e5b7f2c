"""A Hugging Face folder as a checkpoint, with its tensors under GGUF's names."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from lanewise.engine.loading.checkpoint import Checkpoint, as_forward_takes, refuse_assistant, split_gate_from_up
from lanewise.engine.loading.config import config_settings
from lanewise.engine.loading.modules import read_modules
from lanewise.engine.loading.pooling import HAS_LOGITS, read_pooling
from lanewise.engine.loading.settings import Settings
from lanewise.engine.models import MODEL_TYPES, Architecture
from lanewise.engine.models.encoders.embedding_gemma import BIDIRECTIONAL_GEMMA
from lanewise.files.choosing import MODULES, vocabulary_files
from lanewise.files.configs import model_type
from lanewise.files.errors import ModelFileError
from lanewise.files.json import read_json, read_small
from lanewise.files.safetensors import read_safetensors
from lanewise.files.sources import tokenizer_files
from lanewise.files.stored import Stored, without_repeats
from lanewise.text import tokenizer_from_folder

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
    **{f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "mlp.gate": "ffn_gate_inp",
    "block_sparse_moe.gate": "ffn_gate_inp",
    **{f"block_sparse_moe.experts.w{i}": f"ffn_{part}_exps" for i, part in enumerate(("gate", "down", "up"), 1)},
}
_PREDICTION_LAYER = "mtp.layers.0."
_IN_EVERY_PREDICTION = {"mtp.fc.weight", f"{_PREDICTION_LAYER}input_layernorm.weight"}
_AROUND_PREDICTION = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}
_TENSOR = re.compile(
    r"(?:(?:language_model|model|backbone|bert|roberta|encoder)\.)*(?:layers?\.(?P<block>\d+)\.)?"
    r"(?:(?P<group>.*experts\.)(?P<expert>\d{1,9})\.)?(?P<part>.*?)(?P<kind>\.weight|\.bias)?",
    re.DOTALL,
)
_NOT_FOR_TEXT = re.compile(
    r"(model\.)?((vision|audio)_tower|embed_(vision|audio)|vision_embedder|visual|multi_modal_projector|mtp)\..*"
    r"|.*\.rotary_emb\.inv_freq"
)


def read_folder(folder: Path) -> Checkpoint:
    path = folder / "config.json"
    config = read_json(path)
    refuse_assistant(type := model_type(config, path))
    if not isinstance(type, str) or type not in MODEL_TYPES:
        raise ModelFileError(f"{path} has the model_type {type!r:.60}, and lanewise runs {', '.join(MODEL_TYPES)}")
    architecture = MODEL_TYPES[type]
    if type == "gemma3_text" and config.get("use_bidirectional_attention") and (folder / MODULES).exists():
        architecture = BIDIRECTIONAL_GEMMA
    settings, is_tied = config_settings(architecture, type, config, path)
    stored = read_safetensors(folder)
    tensors = in_gguf_terms(stored, architecture)
    try:
        if architecture.predicts_further and stored.keys() >= _IN_EVERY_PREDICTION:
            tensors |= _prediction_block(stored, architecture, Settings(settings).count("block_count"))
        tensors = as_forward_takes(architecture, settings, tensors)
        added = read_modules(folder, config, tensors, settings.get("attention.causal", True))
    except ModelFileError as error:
        raise ModelFileError(f"cannot run {folder}: {error}") from None
    settings |= added.settings
    tensors |= added.tensors
    if not is_tied and "output.weight" not in tensors:
        if not read_pooling(architecture.name, settings, tensors):
            raise ModelFileError(f"{folder} lacks the tensor 'lm_head.weight', and its tie_word_embeddings is false")
        settings[HAS_LOGITS] = False
    tokenizer = partial(tokenizer_from_folder, folder) if vocabulary_files(tokenizer_files(folder)) else None
    files = {name: read_small(folder / name) for name in tokenizer_files(folder) if tokenizer}
    return Checkpoint(architecture, settings, tensors, False, tokenizer, files)


def in_gguf_terms(stored: Mapping[str, Stored], architecture: Architecture) -> dict[str, Stored]:
    """A name with no translation is kept, to be refused as unused."""
    names = _NAMES | architecture.tensor_names
    tensors: list[tuple[str, Stored]] = []
    experts: dict[str, list[tuple[int, Stored]]] = {}
    for name, tensor in stored.items():
        if _NOT_FOR_TEXT.fullmatch(name):
            continue
        match = _TENSOR.fullmatch(name)
        assert match
        if part := names.get((match["group"] or "") + match["part"]):
            kind = match["kind"] or ("" if "." in part else ".weight")
            name = (f"blk.{match['block']}." if match["block"] else "") + part + kind
        if part and match["expert"]:
            experts.setdefault(name, []).append((int(match["expert"]), tensor))
        else:
            tensors += split_gate_from_up(name, tensor)
    return without_repeats(tensors + [(name, _stack(without_repeats(each))) for name, each in experts.items()])


def _prediction_block(stored: Mapping[str, Stored], architecture: Architecture, index: int) -> dict[str, Stored]:
    """As the block after the last, which is where the converter puts it."""
    renamed = {
        f"layers.{index}.{name.removeprefix(_PREDICTION_LAYER)}": tensor
        for name, tensor in stored.items()
        if name.startswith(_PREDICTION_LAYER)
    }
    tensors = in_gguf_terms(renamed, architecture)
    for part, name in _AROUND_PREDICTION.items():
        if tensor := stored.get(f"mtp.{part}.weight"):
            tensors[f"blk.{index}.nextn.{name}.weight"] = tensor
    return tensors


def _stack(experts: Mapping[int, Stored]) -> Stored:
    first = experts[min(experts)]
    for index in range(len(experts)):
        if index not in experts or (experts[index].format, experts[index].shape) != (first.format, first.shape):
            raise ModelFileError(f"expert {index} is missing, or is not like {first.name!r}")
    return first._replace(shape=(len(experts), *first.shape), parts=[experts[i].parts[0] for i in range(len(experts))])
