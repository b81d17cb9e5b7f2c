"""Times a model as its context grows, and what the keys and values add, beside the speed of RAM.

python benchmarks/context.py MODEL.gguf [LONGEST]
"""

import sys
from functools import partial

import numpy as np
from common import once

import lanewise as lw
from lanewise.compiler.targets import choose_target
from lanewise.gates.speed.limits import read_bandwidth

GENERATED = 32

if __name__ == "__main__":
    model, longest = lw.load(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 16_384
    depth, fed, first = 64, 0, None
    tokens = np.random.default_rng(0).integers(model.vocabulary, size=longest).tolist()
    state = model._graph.layout

    def generate(count):
        """Whatever the last call fed is still cached."""
        return once(
            partial(list, model.generate(tokens[:depth], max_tokens=count, temperature=0, ignore_eos=True, draft=None))
        )

    while depth <= min(longest, model.context - GENERATED):
        prompt, each = (depth - fed) / generate(1), min(generate(GENERATED) for _ in range(3)) / GENERATED
        if first:
            rate = (state.size_for(depth, 1) - state.size_for(64, 1)) / (each - first)
            limit = read_bandwidth(choose_target(), 1 << 29, 2, model.threads)
            print(
                f"tokens {fed:,} to {depth:,}: {prompt:.0f} a second; then generating {1 / each:.1f} a second, "
                f"reading the cache at {rate / 1e9:.0f} GB/s, of {limit / 1e9:.0f}"
            )
        first, fed, depth = first or each, depth, max(1024, 4 * depth)
