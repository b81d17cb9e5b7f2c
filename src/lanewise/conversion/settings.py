"""A folder's settings as a GGUF file has them, with those that llama.cpp needs and lanewise does not."""

from collections.abc import Callable, Mapping
from typing import Any

from lanewise.conversion.keys import inexpressible, with_their_types
from lanewise.conversion.rotary import head_size, rotary_settings
from lanewise.engine.layers import sliding_window
from lanewise.engine.layers.latent import LatentSizes
from lanewise.engine.layers.scope import PREDICTION_INPUT
from lanewise.engine.loading.checkpoint import Checkpoint, gguf_settings
from lanewise.engine.loading.pooling import DENSE_LAYERS, PROMPTS, PoolingType, read_pooling
from lanewise.engine.loading.settings import Settings
from lanewise.engine.models import gemma2, gemma3, smollm3
from lanewise.engine.models.architecture import Values
from lanewise.engine.models.gemma4.forward import PER_BLOCK
from lanewise.engine.models.granite import USES_ROPE
from lanewise.engine.models.hybrids.common import KEY_HEADS

_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
_RECURRENT, _SCALAR = "attention.recurrent_layers", "attention.query_scalar"
_GROUPS, _GROUPS_USED = "expert_group_count", "expert_group_used_count"
_HEAD_SIZES = "attention.key_length", "attention.value_length", "rope.dimension_count"
_USUAL_SECTIONS = [11, 11, 10]  # Qwen 3.5's, of the rotary pairs: for time, rows and columns


def architecture_name(checkpoint: Checkpoint) -> str:
    """Where a folder has one model_type, llama.cpp may have several architectures."""
    name, settings = checkpoint.architecture.name, checkpoint.settings
    has_experts = bool(_routed_blocks(checkpoint))
    if name == "granitehybrid" and all(settings[KEY_HEADS]) and settings[USES_ROPE]:
        return "granitemoe" if has_experts else "granite"
    return "nemotron_h_moe" if name == "nemotron_h" and has_experts else name


def file_settings(name: str, checkpoint: Checkpoint, config: Mapping[str, Any]) -> Values:
    """Each step gives its changes, in which None removes a setting."""
    settings = _sizes(checkpoint) | dict(checkpoint.settings)
    for step in rotary_settings, _windows, _experts, _prediction, _pooling, *_OWN_STEPS.get(name, ()):
        settings |= step(checkpoint)
    if name.startswith("qwen35"):
        settings["rope.dimension_sections"] = _sections(config)
    written = with_their_types({key: value for key, value in settings.items() if value is not None})
    # A file that is silent may be taken to mean something other than the folder's silence does.
    if implied := sorted(gguf_settings(name, written).keys() - settings.keys()):
        raise inexpressible(implied[0])
    return written


def _sizes(checkpoint: Checkpoint) -> Values:
    return {
        "vocab_size": checkpoint.tensors["token_embd.weight"].shape[0],
        KEY_HEADS: checkpoint.settings["attention.head_count"],
        **dict.fromkeys(_HEAD_SIZES, head_size(checkpoint)),
    }


def _blocks(checkpoint: Checkpoint) -> range:
    return range(Settings(checkpoint.settings).count("block_count"))


def _routed_blocks(checkpoint: Checkpoint) -> list[int]:
    return [index for index in _blocks(checkpoint) if f"blk.{index}.ffn_gate_inp.weight" in checkpoint.tensors]


def _windows(checkpoint: Checkpoint) -> Values:
    """A pattern is left out if it is the architecture's own, since older readers take none."""
    settings, period = Settings(checkpoint.settings), checkpoint.architecture.window_period
    windows = [sliding_window(settings, index, period) for index in _blocks(checkpoint)]
    usual = [sliding_window(settings.replaced(_PATTERN, period), index) for index in _blocks(checkpoint)]
    if not any(windows) and not period:
        return dict.fromkeys((_WINDOW, _PATTERN))
    return {_PATTERN: None if windows == usual else windows}


def _experts(checkpoint: Checkpoint) -> Values:
    """llama.cpp refuses groups that make no difference, and takes a count of experts to mean that there are some."""
    settings = checkpoint.settings
    if not _routed_blocks(checkpoint) and checkpoint.architecture.name != "deepseek2":
        return {key: None for key in settings if key.startswith("expert_")}
    groups = settings.get(_GROUPS) or 1
    uses_all = groups == 1 or settings.get(_GROUPS_USED, groups) == groups
    return dict.fromkeys((_GROUPS, _GROUPS_USED)) if uses_all else {}


def _prediction(checkpoint: Checkpoint) -> Values:
    count = len(_blocks(checkpoint))
    if f"blk.{count}.{PREDICTION_INPUT}.weight" not in checkpoint.tensors:
        return {}
    recurrent = checkpoint.settings.get(_RECURRENT)
    return {"block_count": count + 1, "nextn_predict_layers": 1, _RECURRENT: recurrent and [*recurrent, False]}


def _pooling(checkpoint: Checkpoint) -> Values:
    settings, tensors = checkpoint.settings, checkpoint.tensors
    if not (pooling := read_pooling(checkpoint.architecture.name, settings, tensors)):
        return {key: None for key in settings if key.startswith("pooling")}
    changes: Values = {"pooling_type": pooling.type, PROMPTS: None}
    changes |= {f"{PROMPTS}.{name}": text for name, text in pooling.prompts.items()}
    if pooling.type is PoolingType.RANK and settings.get("attention.causal", True):
        changes["classifier.output_labels"] = ["yes", "no"]
    for name in DENSE_LAYERS:
        if dense := tensors.get(f"{name}.weight"):
            changes[f"{name}_feat_out"], changes[f"{name}_feat_in"] = dense.shape
            changes[f"{name}.tanh"] = settings[f"{name}.tanh"] or None
    return changes


def _sections(config: Mapping[str, Any]) -> list[Any]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    sections = rope.get("mrope_section")
    return [*(sections if isinstance(sections, list) else _USUAL_SECTIONS), 0, 0, 0, 0][:4]


def _leading_dense_blocks(checkpoint: Checkpoint) -> Values:
    return {"leading_dense_block_count": min(_routed_blocks(checkpoint), default=len(_blocks(checkpoint)))}


def _latent(checkpoint: Checkpoint) -> Values:
    """The usual keys describe the cache, which has one head."""
    sizes = LatentSizes.of(Settings(checkpoint.settings))
    changes = {KEY_HEADS: 1, "attention.key_length": sizes.rank + sizes.rotated, "attention.value_length": sizes.rank}
    return changes | {"rope.interleaved": None if checkpoint.settings.get("rope.interleaved", True) else False}


def _query_scalar(blocks_in_27b: int) -> Callable[[Checkpoint], Values]:
    """A file has no key for it, so it must be the one that readers take a model of that size to have."""

    def step(checkpoint: Checkpoint) -> Values:
        settings, size = checkpoint.settings, head_size(checkpoint)
        is_27b = settings["block_count"] == blocks_in_27b
        usual = settings["embedding_length"] / settings["attention.head_count"] if is_27b else size
        return {_SCALAR: None} if settings.get(_SCALAR) == usual else {}

    return step


def _gemma4(checkpoint: Checkpoint) -> Values:
    settings = checkpoint.settings
    size = head_size(checkpoint, "attention.key_length_swa")
    in_windows = {f"{key}_swa": size for key in _HEAD_SIZES}
    return in_windows | {
        _WINDOW: settings.get(_WINDOW, 0),
        _PATTERN: settings[_PATTERN],
        PER_BLOCK: settings.get(PER_BLOCK, 0),
    }


def _smollm3(checkpoint: Checkpoint) -> Values:
    rotates = [smollm3.rotates(Settings(checkpoint.settings), index) for index in _blocks(checkpoint)]
    return {smollm3.ROTATES: rotates, smollm3.INTERVAL: None}


def _phi3(checkpoint: Checkpoint) -> Values:
    return {_WINDOW: checkpoint.settings.get(_WINDOW, 0)}  # by which llama.cpp tells Phi-4 from older files


def _gpt_oss(checkpoint: Checkpoint) -> Values:
    settings, truncates = checkpoint.settings, "rope.scaling.yarn_truncate"
    return {"expert_feed_forward_length": settings["feed_forward_length"], truncates: settings.get(truncates, True)}


def _nemotron(checkpoint: Checkpoint) -> Values:
    shared = 1 if _routed_blocks(checkpoint) else None
    epsilon = checkpoint.settings["attention.layer_norm_rms_epsilon"]
    return {"attention.layer_norm_epsilon": epsilon, "expert_shared_count": shared}


def _bert(_: Checkpoint) -> Values:
    """The tables are cut instead."""
    return dict.fromkeys(("position_offset", "has_token_types", "rope.dimension_count"))


_OWN_STEPS: dict[str, list[Callable[[Checkpoint], Values]]] = {
    "bert": [_bert],
    "deepseek2": [_latent, _leading_dense_blocks],
    "gemma2": [_query_scalar(gemma2.BLOCKS_IN_27B)],
    "gemma3": [_query_scalar(gemma3.BLOCKS_IN_27B)],
    "gemma-embedding": [_query_scalar(gemma3.BLOCKS_IN_27B)],
    "gemma4": [_gemma4],
    "gpt-oss": [_gpt_oss],
    "lfm2moe": [_leading_dense_blocks],
    "nemotron_h": [_nemotron],
    "nemotron_h_moe": [_nemotron],
    "phi3": [_phi3],
    "smollm3": [_smollm3],
}
