"""`lanewise inspect`."""

import reprlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lanewise.cli.terminal import console, print_table, printable
from lanewise.files.gguf import open_gguf
from lanewise.files.json import read_json
from lanewise.files.safetensors import read_safetensors
from lanewise.files.shards import SHARD_NAME
from lanewise.files.sources import find_source


class _Row(NamedTuple):
    name: str
    format: str
    shape: tuple[int, ...]
    nbytes: int


def inspect(model: str, /, *, revision: str | None = None) -> None:
    """Show a model's metadata and tensors.

    Args:
        model: A .gguf file, a Hugging Face folder, or a hub name such as owner/repo:Q4_K_M.
        revision: For a hub name: a branch, a tag or a commit.
    """
    is_shard = revision is None and SHARD_NAME.fullmatch(model) and Path(model).is_file()
    path = Path(model) if is_shard else find_source(model, revision).path
    if path.is_dir():
        stored = read_safetensors(path).values()
        rows = [_Row(each.name, each.format, each.shape, sum(part.nbytes for part in each.parts)) for each in stored]
        _show(f"{path}: safetensors", read_json(path / "config.json"), rows)
        return
    with open_gguf(path) as gguf:
        tensors = gguf.tensors.values()
        rows = [_Row(each.name, each.format, each.shape, each.nbytes) for each in tensors]
        _show(f"{path}: GGUF version {gguf.version}", gguf.metadata, rows)
        for tensor in tensors:
            if tensor.problem:
                console().print(printable(f"{tensor.name} cannot be read: it {tensor.problem}"))


def _show(title: str, metadata: Mapping[str, Any], tensors: list[_Row]) -> None:
    console().print(printable(f"{title}, {len(metadata)} keys, {len(tensors)} tensors"), soft_wrap=True)
    print_table(["key", "value"], [(key, _brief(value)) for key, value in metadata.items()], text_columns=2)
    rows = [(t.name, t.format, " x ".join(map(str, t.shape)), f"{t.nbytes:,}") for t in tensors]
    print_table(["tensor", "format", "shape", "bytes"], rows, text_columns=2)

    counts, sizes = Counter(tensor.format for tensor in tensors), Counter[str]()
    for tensor in tensors:
        sizes[tensor.format] += tensor.nbytes
    totals = [(format, str(counts[format]), f"{size:,}") for format, size in sizes.most_common()]
    print_table(["format", "tensors", "bytes"], totals, text_columns=1)


def _brief(value: Any) -> str:
    if isinstance(value, list):
        return f"{len(value):,} items: {reprlib.repr(value)}"
    text = f"{value:.7g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 100 else f"{text[:100]}... ({len(text):,} characters)"
