"""`lanewise inspect`."""

import reprlib
from collections import Counter
from pathlib import Path
from typing import Any

from lanewise.cli.terminal import console, print_table, printable
from lanewise.files.gguf import open_gguf


def inspect(file: Path, /) -> None:
    """Show a GGUF file's metadata and tensors.

    Args:
        file: A .gguf file.
    """
    with open_gguf(file) as gguf:
        say, tensors = console().print, gguf.tensors.values()
        say(f"{printable(str(file))}: GGUF version {gguf.version}, {len(gguf.metadata)} keys, {len(tensors)} tensors")
        print_table(["key", "value"], [(key, _brief(value)) for key, value in gguf.metadata.items()], text_columns=2)
        rows = [(t.name, t.format, " x ".join(map(str, t.shape)), f"{t.nbytes:,}") for t in tensors]
        print_table(["tensor", "format", "shape", "bytes"], rows, text_columns=2)

        counts, sizes = Counter(tensor.format for tensor in tensors), Counter[str]()
        for tensor in tensors:
            sizes[tensor.format] += tensor.nbytes
        totals = [(format, str(counts[format]), f"{size:,}") for format, size in sizes.most_common()]
        print_table(["format", "tensors", "bytes"], totals, text_columns=1)
        for tensor in tensors:
            if tensor.problem:
                say(printable(f"{tensor.name} cannot be read: it {tensor.problem}"))


def _brief(value: Any) -> str:
    if isinstance(value, list):
        return f"{len(value):,} items: {reprlib.repr(value)}"
    text = f"{value:.7g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 100 else f"{text[:100]}... ({len(text):,} characters)"
