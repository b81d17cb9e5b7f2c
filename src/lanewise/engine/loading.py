"""`load`."""

import os
from numbers import Integral

from lanewise.compiler.targets import choose_target
from lanewise.engine.checkpoint import read_gguf
from lanewise.engine.generation.options import check_number
from lanewise.engine.huggingface import read_folder
from lanewise.engine.model import Model
from lanewise.engine.settings import MAX_COUNT
from lanewise.engine.storage import Storage
from lanewise.files.sources import find_source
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
    format = None if quantize is None else check_quantizable(quantize)
    storage = Storage(choose_target(target), thread_count(threads), layout)
    if context is not None:
        check_number("context", context, Integral, 1, MAX_COUNT)
    path, named_format = find_source(source)
    storage.quantize = format or (check_quantizable(named_format) if named_format else None)
    checkpoint = read_folder(path) if path.is_dir() else read_gguf(path)
    return Model(str(source), checkpoint, storage, context, threads)
