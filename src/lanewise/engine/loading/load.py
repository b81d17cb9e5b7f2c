"""`load`."""

import os
from collections import Counter
from math import prod
from numbers import Integral

from lanewise.compiler.targets import choose_target
from lanewise.engine.loading.adapters import with_adapter
from lanewise.engine.loading.assembly import Choices
from lanewise.engine.loading.assistants import with_assistant
from lanewise.engine.loading.checkpoint import Checkpoint, read_gguf, refuse_assistant
from lanewise.engine.loading.filling import PLAIN_FLOATS
from lanewise.engine.loading.huggingface import read_folder
from lanewise.engine.loading.settings import MAX_COUNT
from lanewise.engine.loading.sizes import parse_size
from lanewise.engine.loading.storage import Storage
from lanewise.engine.model import Model
from lanewise.engine.models import ARCHITECTURES, MODEL_TYPES
from lanewise.engine.sampling.options import check_number
from lanewise.files.choosing import ADAPTER
from lanewise.files.errors import ModelFileError
from lanewise.files.sources import find_source
from lanewise.ops.quantize import check_quantizable_on_load
from lanewise.runtime import thread_count


def load(
    source: str | os.PathLike[str],
    threads: int | None = None,
    context: int | None = None,
    *,
    quantize: str | None = None,
    layout: str | None = None,
    target: str | None = None,
    memory: float | str | None = None,
    revision: str | None = None,
    chat_template: str | None = None,
    pretokenizer: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    cache: str | None = None,
    assistant: str | os.PathLike[str] | None = None,
) -> Model:
    """Loads a language model.

    Args:
        source: a .gguf file or any one of its shards, a Hugging Face folder, or a hub name such as "owner/repo" or
            "owner/repo:Q4_K_M".
        threads: the most to use. By default LANEWISE_THREADS, or else the usable cores.
        context: the most tokens in a sequence. By default the model's own limit. It costs nothing until it is used.
        quantize: "Q8_0", "Q4_K" or "Q4_0", for a model that is stored as floats.
        layout: "compact", "expanded" or "mapped". By default, each matrix has the fastest that fits in memory.
        target: the instruction set. By default LANEWISE_TARGET, or else the best that this CPU has.
        memory: the most for the weights, the workspace and the cache together, such as "8G". By default, what is free.
        revision: a branch, tag or commit, for a hub name.
        chat_template: the source of a Jinja template, in place of the model's own.
        pretokenizer: a name that llama.cpp has for one, in place of a GGUF file's `tokenizer.ggml.pre`.
        adapter: a LoRA adapter to apply: a PEFT folder, a .gguf file, or a hub name. By default, the folder's own.
        cache: the type of the keys and values: "F16", which is the default, or "Q8_0" for half the memory.
        assistant: for Gemma 4, the small model that guesses its next tokens. It changes the speed, and never the text.
    """
    format = None if quantize is None else check_quantizable_on_load(quantize)
    storage = Storage(choose_target(target), thread_count(threads), layout)
    if context is not None:
        context = check_number("context", context, Integral, 1, MAX_COUNT)
    cache = check_cache(cache)
    limit = None if memory is None else parse_size("memory", memory)
    path, named_format = find_source(source, revision, check_architecture)
    if format and named_format and format.name != named_format:
        raise ValueError(f"{source} asks for {named_format}, and quantize for {format.name}: give only one")
    storage.quantize = check_quantizable_on_load(named_format) if named_format else format
    checkpoint = read_folder(path) if path.is_dir() else read_gguf(path)
    if format and (stored := main_format(checkpoint)) not in PLAIN_FLOATS:
        raise ValueError(f"{source} is quantised already, mostly to {stored}: leave quantize out, or load its floats")
    if adapter is None and (path / ADAPTER).exists():
        adapter = path
    if adapter is not None:
        checkpoint = with_adapter(checkpoint, adapter)
    if assistant is not None:
        checkpoint = with_assistant(checkpoint, assistant)
    return Model(str(source), checkpoint, storage, Choices(context, threads, limit, chat_template, pretokenizer, cache))


def check_cache(name: str | None) -> str | None:
    """Gives None for the default."""
    kind = "F16" if name is None else str(name).upper()
    if kind not in ("F16", "Q8_0"):
        raise ValueError(f"cache must be F16 or Q8_0, not {name!r:.40}")
    return None if kind == "F16" else kind


def check_architecture(name: str) -> None:
    """`name` is a GGUF file's architecture, or a folder's model_type."""
    refuse_assistant(name)
    if name not in (known := ARCHITECTURES | MODEL_TYPES):
        raise ModelFileError(f"the model has the architecture {name!r:.60}, and lanewise runs {', '.join(known)}")


def main_format(checkpoint: Checkpoint) -> str:
    """That of the most weights."""
    weights = Counter[str]()
    for tensor in checkpoint.tensors.values():
        weights[tensor.format] += prod(tensor.shape)
    return max(weights, key=weights.__getitem__, default="F32")
