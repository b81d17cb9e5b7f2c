"""`lanewise perplexity`."""

from pathlib import Path
from typing import Annotated

import numpy as np
from cyclopts import Parameter, validators

from lanewise.cli.options import Count, Flag, Loading
from lanewise.cli.reading import decode
from lanewise.cli.terminal import print_json, progress_bar


def perplexity(
    model: str,
    text: Path,
    /,
    *,
    chunk_size: Annotated[int, Parameter(validator=validators.Number(gte=4))] = 512,
    chunks: Count | None = None,
    json: Flag = False,
    loading: Loading = Loading(),
) -> None:
    """Measure perplexity as llama-perplexity does: on the second half of each chunk of the text.

    Args:
        model: A .gguf file, a Hugging Face folder, or a hub name such as owner/repo:Q4_K_M.
        text: A UTF-8 text file.
        chunk_size: Tokens in a chunk. Each starts from an empty context.
        chunks: The most chunks to score.
        json: Print JSON, for scripts.
    """
    content, loaded = decode(text.read_bytes(), str(text)).removesuffix("\n"), loading.load(model)
    tokens = loaded.tokenizer.encode(content, eos=False, most=chunks and chunks * chunk_size)
    opening = loaded.tokenize("", eos=False)
    if len(tokens) < chunk_size:
        raise ValueError(f"{text} has {len(tokens):,} tokens, which is less than one chunk of {chunk_size:,}")
    starts, scores = range(0, len(tokens) - chunk_size + 1, chunk_size), []
    with progress_bar() as progress:
        bar = progress.add_task("Scoring", total=len(starts))
        for start in starts:
            chunk = opening + tokens[start + len(opening) : start + chunk_size]  # a BOS replaces the first token
            scores.append(loaded.log_probabilities(chunk, first=chunk_size // 2 + 1))
            progress.update(bar, advance=1, refresh=True)
    losses = -np.concatenate(scores, dtype=np.float64)
    with np.errstate(all="ignore"):
        value = float(np.exp(losses.mean()))
        error = value * float(losses.std()) / max(len(losses) - 1, 1) ** 0.5
    if not np.isfinite([value, error]).all():
        raise ValueError(f"the perplexity is {value}: the model's logits are not finite, or are vast")
    if json:
        print_json({"perplexity": value, "standard_error": error, "tokens": len(losses), "chunks": len(starts)})
    else:
        print(f"Perplexity {value:.4f} +/- {error:.4f}, on {len(losses):,} tokens of {len(starts):,} chunks")
