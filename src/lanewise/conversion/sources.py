"""`convert`: from a folder or a GGUF file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gguf import GGUFValue, GGUFValueType

from lanewise.compiler.targets import choose_target
from lanewise.conversion.adapters import merge_adapter
from lanewise.conversion.converted import Converted, typed
from lanewise.conversion.description import description
from lanewise.conversion.rotary import rotary_divisors
from lanewise.conversion.settings import architecture_name, file_settings
from lanewise.conversion.tensors import file_tensors, with_fused_inputs
from lanewise.conversion.tokenizer import tokenizer_metadata, with_choices
from lanewise.engine.layers.scaling import longest_context
from lanewise.engine.loading.assembly import trace
from lanewise.engine.loading.checkpoint import Checkpoint, gguf_checkpoint
from lanewise.engine.loading.huggingface import read_folder
from lanewise.engine.loading.settings import Settings
from lanewise.engine.loading.storage import Storage
from lanewise.engine.rounding import rounding_to_nearest
from lanewise.files.choosing import ADAPTER, CONFIG
from lanewise.files.errors import ModelFileError
from lanewise.files.json import read_json
from lanewise.files.shards import read_shards

_STALE = "split.", "quantize.imatrix."


@rounding_to_nearest()
def convert(
    path: Path,
    adapter: str | os.PathLike[str] | None = None,
    *,
    chat_template: str | None = None,
    pretokenizer: str | None = None,
) -> Converted:
    """A folder, or a GGUF file or any one of its shards. No matrix is made until its parts are asked for.

    The options are as for `load`. What a GGUF file cannot say raises `ModelFileError`.
    """
    checkpoint, converted = _from_folder(path, pretokenizer) if path.is_dir() else _from_gguf(path)
    with _blamed(path):
        metadata = with_choices(converted, chat_template, pretokenizer)
    if adapter is None and (path / ADAPTER).exists():
        adapter = path
    tensors = converted.tensors if adapter is None else merge_adapter(converted, checkpoint, adapter)
    if checkpoint.architecture.name == "qwen35" and not checkpoint.is_gguf:
        tensors = with_fused_inputs(tensors)  # only now, since adapters are for the separate matrices
    return Converted(metadata, {name: tensor._replace(name=name) for name, tensor in tensors.items()})


def _from_gguf(path: Path) -> tuple[Checkpoint, Converted]:
    file, tensors = read_shards(path)
    checkpoint = gguf_checkpoint(path, file.metadata, tensors)
    with _blamed(path):
        _check_that_it_runs(checkpoint)
    metadata = {
        key: GGUFValue(value, *map(GGUFValueType, file.metadata_types[key]))
        for key, value in file.metadata.items()
        if not key.startswith(_STALE)
    }
    return checkpoint, Converted(metadata, tensors)


def _from_folder(folder: Path, pretokenizer: str | None) -> tuple[Checkpoint, Converted]:
    checkpoint, config = read_folder(folder), read_json(folder / CONFIG)
    config |= config.get("text_config") or {}
    with _blamed(folder):
        _check_that_it_runs(checkpoint)
        name = architecture_name(checkpoint)
        settings = file_settings(name, checkpoint, config)
        tensors = rotary_divisors(checkpoint) | file_tensors(checkpoint, folder)
        values = description(name, folder, tensors) | {f"{name}.{key}": value for key, value in settings.items()}
        if checkpoint.tokenizer:
            values |= tokenizer_metadata(name, checkpoint, folder, config, pretokenizer)
        else:
            values["tokenizer.ggml.model"] = "none"
    return checkpoint, Converted(typed(values), tensors)


def _check_that_it_runs(checkpoint: Checkpoint) -> None:
    """Tracing checks each setting and each tensor's shape, and reads no matrix."""
    storage = Storage(choose_target(None), threads=1, layout=None)
    trace(checkpoint, storage, longest_context(Settings(checkpoint.settings)))


@contextmanager
def _blamed(path: Path) -> Iterator[None]:
    try:
        yield
    except ModelFileError as error:
        raise ModelFileError(f"cannot convert {path}: {error}") from None
