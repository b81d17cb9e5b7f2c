"""What a model is made of, in terms that any CPU and any later version can read. It is what a pickle holds."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from lanewise.engine.loading.checkpoint import HEADER, Checkpoint, gguf_settings
from lanewise.engine.loading.layouts import as_shares
from lanewise.engine.loading.weights import Held
from lanewise.engine.models import ARCHITECTURES
from lanewise.files.gguf_header import parse_header
from lanewise.files.stored import Stored
from lanewise.runtime import thread_count
from lanewise.text import Tokenizer, tokenizer_from_folder, tokenizer_from_gguf

VERSION = 1


@dataclass(frozen=True)
class Contents:
    architecture: str
    settings: Mapping[str, Any]
    is_gguf: bool
    text_files: Mapping[str, bytes]
    tensors: Mapping[str, Held]

    def formats(self) -> str:
        """Those that the matrices have, each with its share of the weights, such as "88.5% Q8_0 + 11.5% Q4_K"."""
        counts = Counter[str]()
        for shape, content in self.tensors.values():
            if isinstance(content, list):
                counts[content[0].layout.format.name] += prod(shape)
        return as_shares(counts)

    def save(self) -> dict[str, Any]:
        """Only built-in types and arrays. Each tensor is its format, its shape and GGUF's own bytes."""
        tensors = {name: _save_tensor(held) for name, held in self.tensors.items()}
        return vars(self) | {"version": VERSION, "settings": dict(self.settings), "tensors": tensors}


def _save_tensor(held: Held) -> tuple[str, tuple[int, ...], np.ndarray]:
    if isinstance(held.content, np.ndarray):
        return "F32", held.shape, held.content.view(np.uint8)
    raw = np.stack([panels.to_bytes(thread_count(None)) for panels in held.content])
    return held.content[0].layout.format.name, held.shape, raw


def restore(saved: Mapping[str, Any]) -> Checkpoint:
    if saved["version"] != VERSION:
        raise ValueError(f"this model was pickled in version {saved['version']} of the format: upgrade lanewise")
    tensors = {name: Stored.of(name, *tensor) for name, tensor in saved["tensors"].items()}
    files = saved["text_files"]
    tokenizer = partial(_tokenizer, files) if files else None
    name, is_gguf = saved["architecture"], saved["is_gguf"]
    settings = gguf_settings(name, saved["settings"]) if is_gguf else saved["settings"]
    return Checkpoint(ARCHITECTURES[name], settings, tensors, is_gguf, tokenizer, files)


def _tokenizer(files: Mapping[str, bytes], **choices: str | None) -> Tokenizer:
    if HEADER in files:
        return tokenizer_from_gguf(parse_header(files[HEADER]).metadata, **choices)
    with TemporaryDirectory() as folder:
        for name, content in files.items():
            (path := Path(folder, name)).parent.mkdir(exist_ok=True)
            path.write_bytes(content)
        return tokenizer_from_folder(Path(folder), **choices)
