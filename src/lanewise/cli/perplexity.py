"""`lanewise perplexity`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from cyclopts import Parameter, validators
from numpy.typing import NDArray

from lanewise.cli.options import Count, Flag, Loading
from lanewise.cli.reading import decode
from lanewise.cli.terminal import print_json, progress_bar
from lanewise.engine.divergence import (
    Divergence,
    check_same_vocabulary,
    log_probabilities_of,
    logits_for,
    standard_error,
)
from lanewise.engine.loading.sizes import parse_size
from lanewise.engine.model import Model


def perplexity(
    model: str,
    text: Path,
    /,
    *,
    against: str | None = None,
    chunk_size: Annotated[int, Parameter(validator=validators.Number(gte=4))] = 512,
    chunks: Count | None = None,
    json: Flag = False,
    loading: Loading = Loading(),
) -> None:
    """Measure perplexity as llama-perplexity does: on the second half of each chunk of the text.

    Args:
        model: A .gguf file, a Hugging Face folder, or a hub name such as owner/repo:Q4_K_M.
        text: A UTF-8 text file.
        against: The original model, from which to measure KL divergence and top-1 agreement. It takes --threads,
            --context, --pretokenizer and half of --memory. The rest, such as --quantize, --adapter, --cache and
            --revision, are for MODEL alone.
        chunk_size: Tokens in a chunk. Each starts from an empty context.
        chunks: The most chunks to score.
        json: Print JSON, for scripts.
    """
    content = decode(text.read_bytes(), str(text)).removesuffix("\n")
    loaded, original = (loading.load(model), None) if against is None else _load_both(model, against, loading)
    tokens = loaded.tokenizer.encode(content, eos=False, most=chunks and chunks * chunk_size)
    if len(tokens) < chunk_size:
        raise ValueError(f"{text} has {len(tokens):,} tokens, which is less than one chunk of {chunk_size:,}")
    each_chunk = _each_chunk(tokens, chunk_size, opening=loaded.tokenize("", eos=False))
    first = chunk_size // 2 + 1
    figures = _score(loaded, each_chunk, first) if original is None else _compare(loaded, original, each_chunk, first)
    (print_json if json else _print_figures)(figures)


def _load_both(source: str, original_source: str, loading: Loading) -> tuple[Model, Model]:
    share = None if loading.memory is None else max(parse_size("memory", loading.memory) // 2, 1)
    plain = Loading(threads=loading.threads, context=loading.context)
    if not plain.find(original_source).path.is_dir():
        plain = replace(plain, pretokenizer=loading.pretokenizer)
    model = loading.load(source, share)
    original = plain.load(original_source, share)
    check_same_vocabulary(model, original)
    return model, original


def _each_chunk(tokens: list[int], size: int, opening: list[int]) -> Iterator[list[int]]:
    starts = range(0, len(tokens) - size + 1, size)
    with progress_bar() as progress:
        bar = progress.add_task("Scoring", total=len(starts))
        for start in starts:
            yield opening + tokens[start + len(opening) : start + size]  # a BOS replaces the first token
            progress.update(bar, advance=1, refresh=True)


def _score(model: Model, chunks: Iterator[list[int]], first: int) -> dict[str, Any]:
    scores = [model.log_probabilities(chunk, first) for chunk in chunks]
    return _perplexity(model, scores) | _extent(scores)


def _compare(model: Model, original: Model, chunks: Iterator[list[int]], first: int) -> dict[str, Any]:
    divergence = Divergence()
    scores, original_scores = [], []
    for chunk in chunks:
        logits = logits_for(model, chunk, first)
        original_logits = logits_for(original, chunk, first)
        divergence.add(original_logits, logits)
        scores.append(log_probabilities_of(chunk[first:], logits))
        original_scores.append(log_probabilities_of(chunk[first:], original_logits))
        del logits, original_logits  # before the next are made
    return {
        **_perplexity(model, scores),
        **_extent(scores),
        "original": _perplexity(original, original_scores),
        "kl_divergence": {
            "mean": divergence.mean,
            "standard_error": divergence.standard_error,
            "median": divergence.percentile(50),
            "percentile_99": divergence.percentile(99),
            "maximum": divergence.percentile(100),
        },
        "top_agreement": divergence.top_agreement,
    }


def _perplexity(model: Model, scores: list[NDArray[np.float32]]) -> dict[str, float]:
    losses = -np.concatenate(scores, dtype=np.float64)
    with np.errstate(all="ignore"):
        value = float(np.exp(losses.mean()))
        error = value * standard_error(losses)
    if not np.isfinite([value, error]).all():
        raise ValueError(f"the perplexity is {value}: the logits of {model.source} are not finite, or are vast")
    return {"perplexity": value, "standard_error": error}


def _extent(scores: list[NDArray[np.float32]]) -> dict[str, int]:
    return {"tokens": sum(map(len, scores)), "chunks": len(scores)}


def _print_figures(figures: dict[str, Any]) -> None:
    estimate = "{perplexity:.4f} +/- {standard_error:.4f}".format_map
    print(f"Perplexity {estimate(figures)}, on {figures['tokens']:,} tokens of {figures['chunks']:,} chunks")
    if "original" in figures:
        mean = "{mean:.6f} +/- {standard_error:.6f}".format_map
        spread = "median {median:.6f}, 99th percentile {percentile_99:.6f}, maximum {maximum:.6f}".format_map
        print(f"The original's perplexity {estimate(figures['original'])}")
        print(f"KL divergence {mean(figures['kl_divergence'])}: {spread(figures['kl_divergence'])}")
        print(f"Top-1 agreement {figures['top_agreement']:.2%}")
