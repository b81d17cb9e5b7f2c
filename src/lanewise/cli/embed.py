"""`lanewise embed`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import numpy as np
from cyclopts import Parameter

from lanewise.cli.options import Flag, Loading
from lanewise.cli.reading import decode


def embed(
    model: str,
    /,
    *texts: str,
    file: Path | None = None,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    query: str | None = None,
    prompt_name: str | None = None,
    prompt: str | None = None,
    truncate: Flag = False,
    loading: Loading = Loading(),
) -> None:
    """Embed texts, or score them for a query. It prints a line of JSON for each.

    Args:
        model: A .gguf file, a Hugging Face folder, or a hub name such as sentence-transformers/all-MiniLM-L6-v2.
        texts: By default, the lines of standard input.
        file: A UTF-8 file with a text on each line.
        output: A .npy file to write the results to, in place of printing them.
        query: For a reranker: what to score each text against.
        prompt_name: One of the model's own prompts, such as query, to put before each text.
        prompt: What to put before each text.
        truncate: Cut the texts that are too long, which are otherwise an error.
    """
    if texts and file:
        raise ValueError("give the texts either as arguments or in --file, and not both")
    if query is not None and (prompt_name, prompt) != (None, None):
        raise ValueError("--prompt and --prompt-name are for embedding, so they cannot go with --query")
    if output and not output.parent.is_dir():
        raise ValueError(f"there is no folder {output.parent} to write {output.name} in")
    inputs, loaded = texts or _lines(file), loading.load(model)
    if query is None:
        results = loaded.embed(inputs, prompt_name=prompt_name, prompt=prompt, truncate=truncate)
    else:
        results = loaded.rerank(query, inputs, truncate=truncate)
    if not np.isfinite(results).all():
        raise ValueError("the model's results are not finite")
    if output:
        with output.open("wb") as stream:  # given a name, NumPy would add to it
            np.save(stream, results)
        return
    for result in results:
        print(json.dumps(result.tolist()))


def _lines(file: Path | None) -> list[str]:
    """An empty line is a text too, so that the results keep in step with the lines."""
    if file:
        content = decode(file.read_bytes(), str(file))
    elif sys.stdin is None or sys.stdin.isatty():
        raise ValueError("give some texts, or --file, or pipe in a text on each line")
    else:
        content = decode(sys.stdin.buffer.read(), "standard input")
    return content.removesuffix("\n").split("\n") if content else []
