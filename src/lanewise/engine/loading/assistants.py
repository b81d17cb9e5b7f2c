"""Adds Gemma 4's assistant to a checkpoint. It guesses from the model's own cache, so it is a part of the model."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lanewise.engine.loading.checkpoint import ASSISTANTS, Checkpoint, read_language_model
from lanewise.engine.loading.config import config_settings
from lanewise.engine.loading.huggingface import in_gguf_terms
from lanewise.engine.models.gemma4 import GEMMA4
from lanewise.engine.models.gemma4.forward import ASSISTANT, SHARING_BLOCKS
from lanewise.files.errors import ModelFileError
from lanewise.files.json import read_json
from lanewise.files.safetensors import read_safetensors
from lanewise.files.sources import find_source
from lanewise.files.stored import Stored

_PROJECTIONS = "pre_projection.weight", "post_projection.weight"
_UNUSED = "masked_embedding.", "rope_freqs.", "output."  # a way to skip most of the logits, and two copies


def with_assistant(checkpoint: Checkpoint, source: str | os.PathLike[str]) -> Checkpoint:
    if checkpoint.architecture is not GEMMA4:
        raise ValueError(f"an assistant is for Gemma 4, and not {checkpoint.architecture.name}: use a draft model")
    path, named_format = find_source(source, check=_check_kind)
    if named_format:
        raise ValueError(f"an assistant is quantised only with its model, so leave :{named_format} out of its name")
    try:
        settings, tensors = _read_folder(path) if path.is_dir() else _read_gguf(path)
    except ModelFileError as error:
        raise ModelFileError(f"cannot use the assistant {source}: {error}") from None
    if _vocabulary(tensors) != _vocabulary(checkpoint.tensors):
        raise ModelFileError(f"the assistant {source} does not have the model's vocabulary")
    settings |= {SHARING_BLOCKS: settings.get("block_count"), "nextn_predict_layers": 0}
    used = {ASSISTANT + name: tensor for name, tensor in tensors.items() if not name.startswith(_UNUSED)}
    prefixed = {ASSISTANT + key: value for key, value in settings.items()}
    return checkpoint._replace(settings={**checkpoint.settings, **prefixed}, tensors={**checkpoint.tensors, **used})


def _vocabulary(tensors: Mapping[str, Stored]) -> tuple[int, ...]:
    return tensors["token_embd.weight"].shape[:1] if "token_embd.weight" in tensors else ()


def _check_kind(name: object) -> None:
    if name not in ASSISTANTS:
        raise ModelFileError(f"it has the architecture {name!r:.60}, and an assistant's is {ASSISTANTS[0]}")


def _read_gguf(path: Path) -> tuple[dict[str, Any], dict[str, Stored]]:
    file, settings, tensors = read_language_model(path)
    _check_kind(file.metadata["general.architecture"])
    return settings, tensors


def _read_folder(folder: Path) -> tuple[dict[str, Any], dict[str, Stored]]:
    config = read_json(path := folder / "config.json")
    _check_kind(config.get("model_type"))
    model_type = "gemma4_unified" if "unified" in config["model_type"] else "gemma4"
    settings, _ = config_settings(GEMMA4, model_type, config, path)
    tensors = in_gguf_terms(read_safetensors(folder), GEMMA4)
    return settings, {f"nextn.{name}" if name in _PROJECTIONS else name: each for name, each in tensors.items()}
