"""`lanewise demo`."""

from functools import partial

import numpy as np

from lanewise.cli.terminal import console, print_table
from lanewise.files.gguf import open_gguf
from lanewise.gates.speed.timing import alternate, best_time
from lanewise.gates.weights import SAMPLE
from lanewise.ops.linear import linear
from lanewise.ops.matrix import Matrix

_LAYER_ROWS = 8192


def demo() -> None:
    """Multiply real IQ3_S weights by real activations, and show the error and the speed."""
    with open_gguf(SAMPLE) as sample:
        raw, x = sample.raw("IQ3_S.gate"), sample.array("input.gate")
    w = Matrix(np.resize(raw, (_LAYER_ROWS, raw.shape[1])), "IQ3_S")
    floats = w.dequantize()
    say = console().print
    say(f"{len(raw)} rows of SmolLM2-1.7B's layer 11, repeated to the layer's size: {w}")
    say(f"It takes {w.nbytes / 1e6:.1f} MB, and as float32 it would take {floats.nbytes / 1e6:.1f} MB.")

    rows = []
    for tokens in (1, 2, 4, 8, 16):
        exact = np.einsum("tc,rc->tr", x[:tokens], floats[: len(raw)], dtype=np.float64)
        error = np.linalg.norm(linear(x[:tokens], w)[:, : len(raw)] - exact) / np.linalg.norm(exact)
        (seconds,) = alternate([partial(best_time, partial(linear, x[:tokens], w))], rounds=3)
        rate = tokens * floats.size / seconds / 1e9
        rows.append((str(tokens), f"{seconds * 1e6:,.0f}", f"{rate:.0f}", f"{error:.1%}"))
    print_table(["tokens", "microseconds", "G multiply-adds/s", "error against float64"], rows, text_columns=0)
    say("The error comes from rounding the activations to 8 bits, as llama.cpp does.")
