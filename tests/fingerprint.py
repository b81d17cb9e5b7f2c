"""Prints a hash of the results of each format, and of each model that is named.

CI compares them between architectures, which one process cannot do.
"""

import hashlib
import sys
from itertools import product
from pathlib import Path

import numpy as np

import lanewise as lw
from lanewise.formats import FORMATS
from lanewise.gates.catalogue import layouts_of
from lanewise.gates.weights import random_weights
from lanewise.ops.precisions import precisions_of


def in_full(path, length):
    model, tokens = lw.load(path), np.random.default_rng(0).integers(298, size=length)
    text = "".join(model.generate(tokens, max_tokens=10, temperature=0.8, top_p=0.9, repetition_penalty=1.2, seed=0))
    return model.logits(tokens).tobytes() + model.log_probabilities(tokens).tobytes() + text.encode()


def briefly(folder):
    """One pass, which reaches a family's own kernels. It is a little longer than the tiny models' windows."""
    model = lw.load(folder, quantize="Q8_0")
    is_embedder = (folder / "modules.json").exists()
    return (model.embed(["Hello world"]) if is_embedder else model.logits(list(range(10, 33)))).tobytes()


for name, format in FORMATS.items():
    rng, digest = np.random.default_rng(0), hashlib.sha256()
    cols = 525 // format.block * format.block  # floats' rows end in part of a tile
    weights, x = random_weights(name, 37, cols, rng), rng.standard_normal((15, cols), np.float32)
    for layout in layouts_of(format):
        w = lw.Matrix(*weights, layout)
        digest.update(w.to_bytes().tobytes() + (w.dequantize() + 0).tobytes())
        for precision, tokens in product(precisions_of(format), (*range(1, 9), 15)):
            digest.update(lw.linear(x[:tokens], w, precision=precision).tobytes())
        digest.update(lw.swiglu(x, w, w).tobytes())
    print(name, digest.hexdigest(), flush=True)

for index, path in enumerate(sys.argv[1:]):
    length = 70 if index else 260  # the first goes on into a second segment of attention
    results = briefly(Path(path)) if Path(path).is_dir() else in_full(path, length)
    print(path, hashlib.sha256(results).hexdigest(), flush=True)
