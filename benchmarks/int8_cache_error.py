"""The KL divergence that the 8-bit cache causes, over the positions that llama-perplexity scores.

python benchmarks/int8_cache_error.py FLOATS.gguf TEXT [CHUNKS]

The weights should be F32. With any others, rounding the activations differently would hide what the cache does.
"""

import sys
from pathlib import Path

import numpy as np

import lanewise as lw

CHUNK = 512


def log_softmax(logits):
    logits = logits.astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def main(source, text, chunks=6):
    models = [lw.load(source, cache=cache) for cache in ("F16", "Q8_0")]
    tokens, divergences = models[0].tokenize(Path(text).read_text(encoding="utf-8")), []
    for start in range(0, int(chunks) * CHUNK, CHUNK):
        exact, rounded = (log_softmax(model.logits(tokens[start : start + CHUNK])[CHUNK // 2 : -1]) for model in models)
        divergences.append((np.exp(exact) * (exact - rounded)).sum(axis=1).mean())
    print(f"{np.mean(divergences):.6f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
