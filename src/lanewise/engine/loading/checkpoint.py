"""A model as its files have it, in GGUF's terms whatever kind they are."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lanewise.engine.layers.scope import PREDICTION_INPUT, prediction_blocks
from lanewise.engine.loading.pooling import RANKING_HEAD
from lanewise.engine.loading.settings import Settings, refuse_other_values
from lanewise.engine.models import ARCHITECTURES, Architecture
from lanewise.files.errors import ModelFileError
from lanewise.files.gguf import GGUFFile
from lanewise.files.shards import read_shards
from lanewise.files.stored import Stored, without_repeats
from lanewise.text import Tokenizer, tokenizer_from_gguf

HEADER = "header.gguf"
ASSISTANTS = "gemma4-assistant", "gemma4_assistant", "gemma4_unified_assistant"  # an architecture, and model_types
_NOT_FOR_TEXT = "v.", "a.", "mm."  # towers for vision and audio, and their projector


class Checkpoint(NamedTuple):
    architecture: Architecture
    settings: Mapping[str, Any]
    tensors: Mapping[str, Stored]
    is_gguf: bool
    tokenizer: Callable[..., Tokenizer] | None  # takes chat_template and pretokenizer
    text_files: Mapping[str, bytes]  # that the tokenizer is made from: a GGUF file's HEADER, or a folder's files


def read_gguf(path: Path) -> Checkpoint:
    file, stored = read_shards(path)
    checkpoint = gguf_checkpoint(path, file.metadata, stored)
    return checkpoint._replace(text_files={HEADER: file.header()}) if checkpoint.tokenizer else checkpoint


def gguf_checkpoint(source: object, metadata: Mapping[str, Any], stored: Mapping[str, Stored]) -> Checkpoint:
    """From what a GGUF file has, or is to have. `source` names it in errors."""
    settings, tensors = _language_model(source, metadata, stored, keeps_ranking_head=True)
    refuse_assistant(name := metadata["general.architecture"])
    if name not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise ModelFileError(f"{source} has the architecture {name!r:.60}, and lanewise runs {known}")
    try:
        tensors = as_forward_takes(ARCHITECTURES[name], settings, tensors)
    except ModelFileError as error:
        raise ModelFileError(f"cannot run {source}: {error}") from None
    tokenizer = partial(tokenizer_from_gguf, metadata) if "tokenizer.ggml.tokens" in metadata else None
    return Checkpoint(ARCHITECTURES[name], settings, tensors, True, tokenizer, {})


def refuse_assistant(kind: object) -> None:
    if kind in ASSISTANTS:
        raise ModelFileError("this only guesses for a Gemma 4 model: give it as that one's assistant, or --assistant")


def as_forward_takes(
    architecture: Architecture, settings: Mapping[str, Any], stored: Mapping[str, Stored]
) -> dict[str, Stored]:
    further = prediction_blocks(Settings(settings))
    is_first_used = architecture.predicts_further and f"blk.{further.start}.{PREDICTION_INPUT}.weight" in stored
    skipped = tuple(f"blk.{index}." for index in further[is_first_used:])
    tensors = {name: tensor for name, tensor in stored.items() if not name.startswith(skipped)}
    architecture.rearrange(tensors, Settings(settings))
    return tensors


def read_language_model(path: Path) -> tuple[GGUFFile, dict[str, Any], dict[str, Stored]]:
    """The settings and tensors that matter for text, in a GGUF file of any architecture."""
    file, stored = read_shards(path)
    return file, *_language_model(path, file.metadata, stored, keeps_ranking_head=False)


def _language_model(
    source: object, metadata: Mapping[str, Any], stored: Mapping[str, Stored], keeps_ranking_head: bool
) -> tuple[dict[str, Any], dict[str, Stored]]:
    name = metadata.get("general.architecture")
    try:
        if not isinstance(name, str):
            raise ModelFileError("it is not a language model: it lacks general.architecture")
        if metadata.get("general.type") == "adapter":
            raise ModelFileError("it is an adapter: load its base model, and give it as that one's adapter")
        if "prism.hadamard.version" in metadata:
            raise ModelFileError("its weights are rotated (prism.hadamard), which lanewise does not undo")
        own = {key.removeprefix(f"{name}."): value for key, value in metadata.items() if key.startswith(f"{name}.")}
        settings = gguf_settings(name, own)
    except ModelFileError as error:
        raise ModelFileError(f"cannot run {source}: {error}") from None
    skipped = _NOT_FOR_TEXT if keeps_ranking_head else (*_NOT_FOR_TEXT, RANKING_HEAD)
    for_text = (each for each in stored.items() if not each[0].startswith(skipped))
    return settings, without_repeats(pair for each in for_text for pair in split_gate_from_up(*each))


def gguf_settings(name: str, stored: Mapping[str, Any]) -> dict[str, Any]:
    """What a GGUF file of this architecture means by its settings."""
    settings = dict(stored)
    # The converter writes this for transformers' `attention_factor`, which is the magnitude, and also for
    # `attn_factor`, which is not. llama.cpp reads it for none of the architectures that load here.
    settings.pop("rope.scaling.yarn_attn_factor", None)
    if architecture := ARCHITECTURES.get(name):
        refuse_other_values(settings, architecture.fixed_in_gguf)
        settings = architecture.settings_from_gguf(settings) | settings
    return settings


def split_gate_from_up(name: str, tensor: Stored) -> Iterator[tuple[str, Stored]]:
    """The tensor as it is; or if each expert in it has its gate's rows and then its up's, the two stacks."""
    if not re.search(r"\.ffn_gate_up_exps\.weight$", name) or len(tensor.shape) != 3 or tensor.shape[1] % 2:
        yield name, tensor
        return
    half = tensor.shape[1] // 2
    yield name.replace("gate_up", "gate"), tensor.rows(0, half)
    yield name.replace("gate_up", "up"), tensor.rows(half, 2 * half)
