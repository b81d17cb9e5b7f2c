"""`lanewise compare`."""

import sys
from pathlib import Path

import numpy as np

from lanewise.cli.options import Count, Rounds, parse_shape
from lanewise.cli.terminal import console, print_table
from lanewise.files.gguf import open_gguf
from lanewise.formats import find_format
from lanewise.gates import fidelity
from lanewise.gates.speed import head_to_head
from lanewise.gates.speed.bench import ROW, cached_slice, model_matrices
from lanewise.gates.weights import Weights, random_weights


def compare(
    a: str,
    b: str,
    file: Path | None = None,
    /,
    *,
    format: str = "Q4_K",
    tokens: Count = 1,
    shape: str = "1024x4096",
    threads: Count | None = None,
    rounds: Rounds = 5,
) -> None:
    """Time two routes head to head, once they are shown to compute the same function.

    Args:
        a: A precision, layout or target, or several joined by colons (float:avx2). Or a peer's folder, which may end
            in :plain, :repacked or :blas.
        b: The other side.
        file: A .gguf file to take the matrix from. Without it, a random one is timed.
        format: The weights' format.
        tokens: How many in a call.
        shape: ROWSxCOLUMNS of the random matrix.
        threads: Also time both sides on this many threads, from RAM.
        rounds: How many turns each side has.
    """
    weights, say = _weights(find_format(format).name, file, shape), console().print
    proof, alone, pooled = head_to_head.compare([a, b], weights, tokens, threads, rounds)
    say(f"{format}, {weights.rows:,} x {weights.cols:,}, {tokens} token{'s' * (tokens > 1)}, best of {rounds} rounds.")
    say(f"Same function: {proof}. With one weight corrupted, that check fails, as it must.")
    _print_times("One pinned thread, weights in cache", alone)
    if threads:
        _print_times(f"{threads} thread{'s' * (threads > 1)}, weights from RAM", pooled)

    if measured := list(fidelity.measure(format)):
        say("Fidelity on real weights and activations, as relative L2 error from float64:")
        rows = [
            (f.tensor, *(f"{error:.3%}" for error in f.errors.values()), "yes" if f.holds else "NO") for f in measured
        ]
        print_table(["matrix", *measured[0].errors, "within limits"], rows, text_columns=1)
        if not all(each.holds for each in measured):
            sys.exit(1)


def _weights(format: str, path: Path | None, shape: str) -> Weights:
    if path is None:
        return random_weights(format, *parse_shape(shape), np.random.default_rng(0))
    with open_gguf(path) as file:
        by_format = model_matrices(file)
    if format not in by_format:
        raise ValueError(f"{path} has no matrix in {format}; pass --format with one of: {', '.join(by_format)}")
    return cached_slice(by_format[format])


def _print_times(title: str, timings: list[head_to_head.Timing]) -> None:
    first, second = timings[:2]
    console().print(f"\n{title}: {first.side} is {second.ns_per_row / first.ns_per_row:.2f}x as fast as {second.side}.")
    rows = [(timing.side, timing.kernel, f"{timing.ns_per_row:.1f}") for timing in timings]
    print_table(["side", "kernel that ran", f"ns per row of {ROW:,}"], rows, text_columns=2)
