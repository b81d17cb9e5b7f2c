"""A model as its files have it, in GGUF's terms whatever kind they are."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lanewise.engine.models import ARCHITECTURES, Llama
from lanewise.files.errors import ModelFileError
from lanewise.files.shards import read_shards
from lanewise.files.stored import Stored, without_repeats
from lanewise.text import Tokenizer, tokenizer_from_gguf

HEADER = "header.gguf"


class Checkpoint(NamedTuple):
    architecture: type[Llama]
    settings: Mapping[str, Any]
    tensors: Mapping[str, Stored]
    is_gguf: bool
    tokenizer: Callable[..., Tokenizer] | None  # takes chat_template and pretokenizer
    text_files: Mapping[str, bytes]  # that the tokenizer is made from: a GGUF file's HEADER, or a folder's files


def read_gguf(path: Path) -> Checkpoint:
    file, tensors = read_shards(path)
    metadata, name = file.metadata, file.metadata.get("general.architecture")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise ModelFileError(f"{path} has the architecture {name!r:.60}, and lanewise runs {', '.join(ARCHITECTURES)}")
    prefixes = f"{name}.", "prism.hadamard."  # the second says that the weights are rotated, which is to be refused
    settings = {key.removeprefix(f"{name}."): value for key, value in metadata.items() if key.startswith(prefixes)}
    tensors = without_repeats(pair for name, tensor in tensors.items() for pair in split_gate_from_up(name, tensor))
    tokenizer = partial(tokenizer_from_gguf, metadata) if "tokenizer.ggml.tokens" in metadata else None
    return Checkpoint(
        ARCHITECTURES[name], settings, tensors, True, tokenizer, {HEADER: file.header()} if tokenizer else {}
    )


def split_gate_from_up(name: str, tensor: Stored) -> Iterator[tuple[str, Stored]]:
    """The tensor as it is; or if each expert in it has its gate's rows and then its up's, the two stacks."""
    if not re.search(r"\.ffn_gate_up_exps\.weight$", name) or len(tensor.shape) != 3 or tensor.shape[1] % 2:
        yield name, tensor
        return
    experts, half, cols = tensor.shape[0], tensor.shape[1] // 2, tensor.shape[2]
    for side, rows in ("gate", slice(half)), ("up", slice(half, None)):
        parts: Any = np.asarray(tensor.parts)[:, rows]
        yield name.replace("gate_up", side), tensor._replace(shape=(experts, half, cols), parts=parts)
