"""Prints a hash of the results of each format, and of each model file that is named.

CI compares them between architectures, which one process cannot do.
"""

import hashlib
import sys
from itertools import product

import numpy as np

import lanewise as lw
from lanewise.formats import FORMATS
from lanewise.gates.catalogue import layouts_of
from lanewise.gates.weights import random_weights
from lanewise.ops.precisions import precisions_of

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
    model, tokens = lw.load(path), np.random.default_rng(0).integers(298, size=length)
    text = "".join(model.generate(tokens, max_tokens=10, temperature=0.8, top_p=0.9, repetition_penalty=1.2, seed=0))
    results = model.logits(tokens).tobytes() + model.log_probabilities(tokens).tobytes() + text.encode()
    print(path, hashlib.sha256(results).hexdigest(), flush=True)
