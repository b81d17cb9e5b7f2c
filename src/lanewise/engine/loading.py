"""`load`."""

import os
from numbers import Integral

from lanewise.compiler.targets import choose_target
from lanewise.engine.checkpoint import read_gguf
from lanewise.engine.generation.options import check_number
from lanewise.engine.huggingface import read_folder
from lanewise.engine.model import Description, Model
from lanewise.engine.network import Network
from lanewise.engine.settings import MAX_COUNT, Settings
from lanewise.engine.storage import Storage
from lanewise.engine.weights import Weights
from lanewise.files.errors import ModelFileError
from lanewise.files.sources import find_source
from lanewise.kernels.panels.layout import LAYOUTS
from lanewise.ops.quantize import check_quantizable
from lanewise.runtime import thread_count


def load(
    source: str | os.PathLike[str],
    threads: int | None = None,
    context: int | None = None,
    *,
    quantize: str | None = None,
    layout: str | None = None,
    target: str | None = None,
) -> Model:
    """Loads a language model.

    Args:
        source: a .gguf file or any one of its shards, a Hugging Face folder, or a hub name such as "owner/repo" or
            "owner/repo:Q4_K_M".
        threads: the most to use. By default LANEWISE_THREADS, or else the usable cores.
        context: the most tokens in a sequence. By default the model's own limit. It costs nothing until it is used.
        quantize: "Q8_0", "Q4_K" or "Q4_0", for the matrices that are stored as floats.
        layout: "compact", "expanded" or "mapped". By default, the fastest that fits in memory.
        target: the instruction set. By default LANEWISE_TARGET, or else the best that this CPU has.
    """
    chosen, threads, format = choose_target(target), thread_count(threads), quantize and check_quantizable(quantize)
    if layout is not None and layout not in LAYOUTS:
        raise ValueError(f"unknown layout {layout!r}: the layouts are {', '.join(LAYOUTS)}")
    if context is not None:
        check_number("context", context, Integral, 1, MAX_COUNT)
    path, named_format = find_source(source)
    storage = Storage(chosen, threads, format or (check_quantizable(named_format) if named_format else None), layout)

    checkpoint = read_folder(path) if path.is_dir() else read_gguf(path)
    settings, weights = Settings(checkpoint.settings), Weights(checkpoint.tensors, storage)
    try:
        layers = checkpoint.architecture(settings, weights, checkpoint.is_gguf).layers()
        longest = settings.count("context_length")
        settings.refuse_unread()
        weights.refuse_unused()
        tokenizer = checkpoint.tokenizer() if checkpoint.tokenizer else None
    except ModelFileError as error:
        raise ModelFileError(f"cannot run {path}: {error}") from None
    if context is not None and context > longest:
        raise ValueError(f"context is {context:,}, and {source} was made for at most {longest:,} tokens")
    layout = storage.fill()
    description = Description(
        str(source), checkpoint.architecture.name, layout, storage.nbytes, int(context or longest)
    )
    return Model(Network(layers, chosen, threads), tokenizer, description)
